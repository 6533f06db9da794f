//! The read-optimized store: Parquet files with small pages, each with an index of our own.
//!
//! The index is a tree whose root, the summary, lies in the catalog. Each level holds the checksums and the
//! value ranges of the next: file, row group, then granule and page. A reader loads only the branches it needs.

mod additions;
mod bloom;
mod encoding;
mod index;
mod pages;
mod projection;
mod reader;
mod selection;
mod text;
mod values;
mod writer;
mod zone;

use std::any::Any;
use std::sync::Arc;

pub use bloom::Probes;
use bytes::Bytes;
use eddyline_api::ColumnType;
use eddyline_catalog::FileId;
use pages::LeafDecoder;
pub use pages::Text;
pub use projection::{ProjectedRows, ProjectionReader};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
pub use reader::FileReader;
pub use selection::{Granules, Selection, mask_of};
pub use text::Words;
pub use zone::{Zone, Zones};

use crate::Store;
use crate::store::Backend;

/// The rows that share one zone at the lowest level, and the most rows in a page. Part of the index format.
pub const GRANULE_ROWS: usize = 2_048;
const MAX_DECODERS: usize = 1_024;

/// All the files of a store. Their indexes and pages never change, so they are cached.
pub struct Files {
    store: Store,
    sections: Cache<(FileId, u64), Cached, BySize>,
    /// For a bucket; the kernel caches a directory.
    pages: Option<Cache<(FileId, u64), Bytes, BySize>>,
    /// By type, whether it is nullable, and leaf.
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
        let page_bytes = if matches!(store.backend, Backend::Bucket(_)) { cache_bytes / 2 } else { 0 };
        let pages = (page_bytes > 0).then(|| Cache::with_weighter(10_000, page_bytes, BySize));
        let sections = Cache::with_weighter(10_000, cache_bytes - page_bytes, BySize);
        Self { store, sections, pages, decoders: Cache::new(MAX_DECODERS) }
    }
}

#[cfg(test)]
mod tests;
