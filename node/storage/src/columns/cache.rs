//! The column cache: whole chunks, decoded, within a bounded amount of memory.
//!
//! Decoding a whole chunk costs more than reading a few of its rows, and is wasted if no query comes back. So the cache
//! adds up what the reads of each chunk have cost, and admits the chunk once that sum exceeds what admitting it would add
//! to the current read. A chunk that is scanned whole is thus cached by its second scan, and never by its first.

use std::sync::LazyLock;

use eddyline_api::{Error, Result};
use eddyline_catalog::{FileId, StreamletId};
use prometheus::{IntCounterVec, IntGauge, register_int_counter_vec, register_int_gauge};
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use super::Encoded;

/// Each read is charged this many bytes on top of those that it decodes, for opening the pages and setting up a
/// decoder.
const READ_OVERHEAD_BYTES: u64 = 16 << 10;
/// The memory of one entry, apart from its arrays.
const ENTRY_BYTES: u64 = 256;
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
    /// in the type that the column has under `schema_version`.
    OfLog { streamlet: StreamletId, first: (u64, u64), rows: usize, schema_version: u64, column: u32 },
}

/// What one read of a chunk needs, in stored bytes.
#[derive(Clone, Copy)]
pub struct Cost {
    pub needed: u64,
    pub whole: u64,
}

pub enum Lookup {
    Hit(Encoded),
    /// Read only the wanted rows.
    Miss,
    /// Read the whole chunk, and pass it to [`ColumnCache::insert`].
    Admit,
}

pub struct ColumnCache {
    chunks: Cache<ChunkId, Encoded, BySize>,
    /// For each chunk that is not cached, the summed cost of its reads so far.
    spent: Cache<ChunkId, u64>,
    hits: prometheus::IntCounter,
    misses: prometheus::IntCounter,
}

#[derive(Clone)]
struct BySize;

impl Weighter<ChunkId, Encoded> for BySize {
    fn weight(&self, _: &ChunkId, chunk: &Encoded) -> u64 {
        ENTRY_BYTES + chunk.memory_bytes()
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

    pub fn look_up(&self, id: ChunkId, cost: Cost) -> Lookup {
        if let Some(chunk) = self.chunks.get(&id) {
            self.hits.inc();
            return Lookup::Hit(chunk);
        }
        self.misses.inc();
        let spent = self.spent.get(&id).unwrap_or(0);
        let has_room = || cost.needed == cost.whole || eddyline_memory::available() >= SPARE_BYTES;
        // Copying a chunk into new memory costs about half as much as decoding it.
        if spent > cost.whole + cost.whole / 2 - cost.needed && has_room() {
            // Start the count over. The chunk may be evicted soon, or be too large to be cached at all.
            self.spent.remove(&id);
            return Lookup::Admit;
        }
        self.spent.insert(id, spent + cost.needed + READ_OVERHEAD_BYTES);
        Lookup::Miss
    }

    /// Caches a whole chunk, and returns it in its cached form.
    pub fn insert(&self, id: ChunkId, chunk: &Encoded) -> Result<Encoded> {
        let chunk = eddyline_memory::for_cache(|| chunk.compact()).map_err(Error::internal)?;
        self.chunks.insert(id, chunk.clone());
        BYTES.set(self.chunks.weight().cast_signed());
        Ok(chunk)
    }
}
