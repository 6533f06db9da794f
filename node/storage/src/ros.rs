//! The read-optimized store: Parquet files with small pages, each with an [index](crate::index) beside it.
//!
//! A file is divided into row groups, and a row group into *granules* of 2,048 rows. A page holds at most that many
//! rows, so reading one granule decodes little else. A *leaf* is one Parquet column: a scalar column has one, and a
//! nested column has one for each scalar inside it.
//!
//! [`Files::write`] sorts and encodes batches. A [`FileReader`] reads and decodes only the pages that hold a
//! [`Selection`] of rows.

mod encoding;
mod pages;
mod reader;
mod selection;
mod values;
mod writer;

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::ColumnType;
use eddyline_catalog::FileId;
use pages::LeafDecoder;
pub use pages::Text;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
pub use reader::FileReader;
pub use selection::{Granules, Selection, mask_of};

use crate::Store;

/// The number of rows in a granule, the smallest unit with its own zone. It is also the most rows in a page. Part of
/// the index format.
pub const GRANULE_ROWS: usize = 2_048;
const MAX_DECODERS: usize = 1_024;

/// All the files of a store. Their indexes and pages never change, so they are cached.
pub struct Files {
    pub(crate) store: Store,
    /// The decoded parts of the files' indexes, keyed by file and byte offset.
    sections: Cache<(FileId, u64), Cached, BySize>,
    /// Stored pages, keyed by file and byte offset. `None` if the store is a directory, since the kernel caches its
    /// files.
    pages: Option<Cache<(FileId, u64), Bytes, BySize>>,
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

impl<K> Weighter<K, Bytes> for BySize {
    fn weight(&self, _: &K, page: &Bytes) -> u64 {
        96 + page.len() as u64
    }
}

impl Files {
    pub(crate) fn new(store: Store, cache_bytes: u64) -> Self {
        let page_bytes = if store.is_remote() { cache_bytes / 2 } else { 0 };
        let pages = (page_bytes > 0).then(|| Cache::with_weighter(10_000, page_bytes, BySize));
        let sections = Cache::with_weighter(10_000, cache_bytes - page_bytes, BySize);
        Self { store, sections, pages, decoders: Cache::new(MAX_DECODERS) }
    }
}

#[cfg(test)]
mod tests;
