//! The read-optimized store: Parquet files with small pages, each with an [index](crate::index) beside it.
//!
//! A file is divided into row groups, and a row group into *granules* of 2,048 rows. A page holds at most that many
//! rows, so reading one granule decodes little else. A *leaf* is one Parquet column: a scalar column has one, and a
//! nested column has one for each scalar inside it.
//!
//! An [`Encoding`] sorts and encodes batches. A [`FileReader`] reads and decodes only the pages that hold a
//! [`Selection`] of rows.

mod disk_cache;
mod encoding;
mod field_ids;
mod pages;
mod reader;
mod selection;
mod values;
mod writer;

use std::any::Any;
use std::sync::Arc;

use disk_cache::DiskCache;
pub use disk_cache::DiskCacheConfig;
use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::FileId;
use pages::LeafDecoder;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
pub use reader::FileReader;
pub use selection::{Granules, Selection, mask_of};
pub use writer::Encoding;

use crate::Store;
use crate::columns::cache::ColumnCache;

/// The number of rows in a granule, the smallest unit with its own zone. It is also the most rows in a page. Part of
/// the index format.
pub const GRANULE_ROWS: usize = 2_048;
const MAX_DECODERS: usize = 1_024;

/// All the files of a store. Their indexes and pages never change, so they are cached.
pub struct Files {
    pub(crate) store: Store,
    /// The decoded parts of the files' indexes, keyed by file and byte offset.
    sections: Cache<(FileId, u64), Cached, BySize>,
    /// `None` if the store is a directory, or if no disk cache is configured.
    disk: Option<DiskCache>,
    columns: Arc<ColumnCache>,
    /// The page decoders, keyed by `(column type, is nullable, leaf)`. `leaf` says which of the type's Parquet columns
    /// the decoder reads.
    decoders: Cache<(ColumnType, bool, usize), Arc<LeafDecoder>>,
}

#[derive(Clone)]
struct Cached {
    value: Arc<dyn Any + Send + Sync>,
    memory_bytes: u64,
}

#[derive(Clone)]
struct BySize;

impl<K> Weighter<K, Cached> for BySize {
    fn weight(&self, _: &K, cached: &Cached) -> u64 {
        cached.memory_bytes
    }
}

/// Which caches a reader's values pass through. Every reader caches the parts of the index that it reads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Caching {
    /// For a one-time scan, which should not evict what queries use.
    None,
    /// The disk cache only.
    Stored,
    /// The disk cache and the column cache.
    Columns,
}

impl Files {
    /// `cache_bytes` is the memory for the files' indexes. In a bucket, the disk cache's index may take a quarter of
    /// it.
    pub(crate) fn new(
        store: Store,
        cache_bytes: u64,
        columns: Arc<ColumnCache>,
        disk: Option<&DiskCacheConfig>,
    ) -> Result<Self> {
        let disk = disk.filter(|disk| store.is_remote() && disk.max_bytes > 0);
        let disk_index_bytes = disk.map_or(0, |_| cache_bytes / 4);
        let open = |config: &DiskCacheConfig| {
            let failure = |error| format!("cannot create a cache in {}: {error}", config.directory.display());
            DiskCache::new(config, disk_index_bytes).map_err(|error| Error::unavailable(failure(error)))
        };
        let sections = Cache::with_weighter(10_000, cache_bytes - disk_index_bytes, BySize);
        Ok(Self { store, sections, disk: disk.map(open).transpose()?, columns, decoders: Cache::new(MAX_DECODERS) })
    }

    /// Erases from the disk cache what no query has read since the previous call.
    pub async fn erase_unused_copies(self: Arc<Self>) -> Result<()> {
        let erased = tokio::task::spawn_blocking(move || self.disk.as_ref().map_or(Ok(()), DiskCache::erase_unused));
        erased.await?.map_err(|error| Error::unavailable(error.to_string()))
    }
}

#[cfg(test)]
mod tests;
