//! The column cache: whole chunks, decoded, within a bounded amount of memory.
//!
//! Decoding a whole chunk costs more than reading a few of its rows, and is wasted if no query comes back. So the first
//! read never caches a chunk. A later read does if it needs a quarter of the chunk anyway, or if the reads so far have
//! together cost as much as caching it will, which is about twice the cost of decoding it.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use eddyline_api::{Error, Result};
use eddyline_catalog::{FileId, StreamletId};
use prometheus::{IntCounterVec, IntGauge, register_int_counter_vec, register_int_gauge};
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use super::Encoded;
use crate::index::records::PageList;

/// Each read is charged this many bytes on top of those that it decodes, for opening the pages and setting up a
/// decoder.
const READ_OVERHEAD_BYTES: u64 = 1 << 10;
/// The memory of one entry, apart from its arrays.
const ENTRY_BYTES: u64 = 384;
/// An entry must fit in one shard of the cache, so a small cache has a single shard.
const SHARD_BYTES: u64 = 256 << 20;
/// A query with less free memory than this decodes no rows beyond those that it needs.
const SPARE_BYTES: u64 = 256 << 20;

static READS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Reads of one column in one row group, or in a few log blocks.";
    register_int_counter_vec!("eddyline_column_cache_reads_total", help, &["outcome"])
        .expect("the metric is registered once")
});
static BYTES: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("eddyline_column_cache_bytes", "Memory held by cached columns.")
        .expect("the metric is registered once")
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChunkId {
    /// The chunk is cached in the type that the file stores it in. `column` is the column's id in the file.
    OfFile { file: FileId, row_group: usize, column: u32 },
    /// `rows` consecutive rows of a log, starting at `first`, which is `(entry, row in the entry)`. The chunk is cached
    /// in the type that the column has under `schema`.
    OfLog { streamlet: StreamletId, first: (u64, u64), rows: usize, schema: crate::SchemaKey, column: u32 },
}

/// What one read of a chunk needs, in stored bytes.
#[derive(Clone, Copy)]
pub struct Cost {
    pub needed: u64,
    pub whole: u64,
}

pub struct CachedChunk {
    pub values: Encoded,
    /// `None` for a chunk of a log.
    pub index: Option<ChunkIndex>,
}

/// What a file's index says about a chunk. With it, a cached read can count the stored bytes that it stands for.
pub struct ChunkIndex {
    pub pages: Arc<PageList>,
    /// The byte ranges of the index that lead to `pages`.
    pub sections: [Range<u64>; 2],
}

pub struct ColumnCache {
    chunks: Cache<ChunkId, Arc<CachedChunk>, BySize>,
    /// For each chunk that is not cached, the summed cost of its reads so far.
    spent: Cache<ChunkId, u64>,
    hits: prometheus::IntCounter,
    misses: prometheus::IntCounter,
}

#[derive(Clone)]
struct BySize;

impl Weighter<ChunkId, Arc<CachedChunk>> for BySize {
    fn weight(&self, _: &ChunkId, chunk: &Arc<CachedChunk>) -> u64 {
        let pages = chunk.index.as_ref().map_or(0, |index| size_of_val(&index.pages.pages[..]));
        ENTRY_BYTES + chunk.values.memory_bytes() + pages as u64
    }
}

impl ColumnCache {
    pub fn new(bytes: u64) -> Self {
        // An entry of `spent` takes about 128 bytes, so that cache stays within 1/128 of `bytes`.
        let counted = (bytes >> 14) as usize;
        let options = OptionsBuilder::new()
            .shards((bytes / SHARD_BYTES).clamp(1, 16) as usize)
            .estimated_items_capacity(counted / 4 + 1)
            .weight_capacity(bytes - bytes / 128)
            .build()
            .expect("the options are complete");
        LazyLock::force(&BYTES);
        Self {
            chunks: Cache::with_options(options, BySize, Default::default(), Default::default()),
            spent: Cache::new(counted),
            hits: READS.with_label_values(&["hit"]),
            misses: READS.with_label_values(&["miss"]),
        }
    }

    pub fn get(&self, id: ChunkId) -> Option<Arc<CachedChunk>> {
        self.chunks.get(&id).inspect(|_| self.hits.inc())
    }

    /// Records a read of a chunk that is not cached. Returns whether the caller should read the whole chunk, and pass
    /// it to [`Self::insert`].
    pub fn admits(&self, id: ChunkId, Cost { needed, whole }: Cost) -> bool {
        self.misses.inc();
        let spent = self.spent.get(&id).unwrap_or(0);
        let is_due = spent > 2 * whole || (spent > 0 && needed >= whole / 4);
        if is_due && (needed == whole || eddyline_memory::available() >= SPARE_BYTES) {
            // Start the count over. The chunk may be evicted soon, or be too large to be cached at all.
            self.spent.remove(&id);
            return true;
        }
        self.spent.insert(id, spent + needed + READ_OVERHEAD_BYTES);
        false
    }

    /// Caches a whole chunk, and returns it in its cached form.
    pub fn insert(&self, id: ChunkId, values: &Encoded, index: Option<ChunkIndex>) -> Result<Encoded> {
        let values = eddyline_memory::for_cache(|| values.compact()).map_err(Error::internal)?;
        self.chunks.insert(id, Arc::new(CachedChunk { values: values.clone(), index }));
        BYTES.set(self.chunks.weight().cast_signed());
        Ok(values)
    }
}
