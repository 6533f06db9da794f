//! The write-optimized store: one log for each streamlet.
//!
//! A log is a sequence of numbered *entries*. An entry is written atomically, and holds rows and the new positions of
//! their streams. Its rows are stored in *blocks*, each compressed and encrypted separately. A *fragment* is a range of
//! entries that are converted to Parquet together.
//!
//! A [`LogWriter`] appends entries. [`Log`] reads and caches them. It can also *fence* a log, which ends the log so
//! that its writer can append no more.

pub(crate) mod block;
mod compress;
mod draft;
pub(crate) mod entry;
mod recent;
mod span;
mod stamp;
mod writer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
pub use block::{Block, BlockRef};
use bytes::Bytes;
pub use compress::{Piece, prepare};
pub use draft::Draft;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Fragment, Streamlet, StreamletId, TableId};
pub use entry::{Entry, Header, StreamRows};
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
pub use span::Span;
pub use writer::{Appended, LogWriter};

use crate::columns::cache::ColumnCache;
pub use crate::store::paths::LogId;
use crate::{Meter, Store};

/// All the logs of a store. Entries never change, so they are cached.
pub struct Log {
    store: Store,
    /// The logs that this process writes.
    open: Mutex<HashMap<StreamletId, Arc<writer::OpenLog>>>,
    entries: Cache<(StreamletId, u64), Arc<Entry>, BySize>,
    /// Decoded blocks with their size in memory, keyed by streamlet, entry number and block index.
    blocks: Cache<(StreamletId, u64, usize), (u64, RecordBatch), BySize>,
    /// The stored bytes of small entries in a bucket, keyed by streamlet and entry number. See [`recent`].
    objects: Cache<(StreamletId, u64), Bytes, BySize>,
    columns: Arc<ColumnCache>,
    arrivals: stamp::Arrivals,
}

#[derive(Clone)]
struct BySize;

impl<K> Weighter<K, Arc<Entry>> for BySize {
    fn weight(&self, _: &K, entry: &Arc<Entry>) -> u64 {
        256 + 4 * (entry.body_offset - entry.offset)
    }
}

impl<K> Weighter<K, (u64, RecordBatch)> for BySize {
    fn weight(&self, _: &K, (bytes, _): &(u64, RecordBatch)) -> u64 {
        *bytes
    }
}

impl<K> Weighter<K, Bytes> for BySize {
    fn weight(&self, _: &K, object: &Bytes) -> u64 {
        128 + object.len() as u64
    }
}

impl Log {
    pub(crate) fn new(store: Store, cache_bytes: u64, columns: Arc<ColumnCache>) -> Self {
        let object_bytes = if store.is_remote() { cache_bytes / 4 } else { 0 };
        Self {
            store,
            columns,
            objects: Cache::with_weighter(10_000, object_bytes, BySize),
            open: Mutex::default(),
            arrivals: stamp::Arrivals::default(),
            entries: Cache::with_weighter(50_000, cache_bytes / 4, BySize),
            blocks: Cache::with_weighter(1_000, cache_bytes / 4 * 3 - object_bytes, BySize),
        }
    }

    /// Reads the entries in `range`, which must start at a fragment's first entry. A missing entry is an error.
    pub async fn entries(&self, log: LogId, range: Range<u64>, meter: &Meter) -> Result<Vec<Arc<Entry>>> {
        let mut entries: Vec<_> =
            range.clone().map_while(|number| self.entries.get(&(log.streamlet, number))).collect();
        let rest = range.start + entries.len() as u64..range.end;
        if !rest.is_empty() {
            meter.add_requests(rest.clone().count());
            let read = self.store.read_entries(log, entries.last().cloned(), rest).await?;
            entries.extend(read.into_iter().map(|entry| self.remember(entry)));
        }
        meter.add_bytes(entries.iter().map(|entry| entry.body_offset - entry.offset).sum());
        Ok(entries)
    }

    /// Finds the tail of an open log, that is, the entries after its closed fragments. Use this when the writer cannot
    /// report the log's length. In a bucket, it reads entries until one is missing, or is the seal that a takeover
    /// wrote to end the log. In a directory, it ends the log for good by calling [`Self::fence`].
    pub async fn probe(&self, streamlet: &Streamlet, meter: &Meter) -> Result<Vec<Arc<Entry>>> {
        if !self.store.is_remote() {
            // Only this process writes to a directory store. So if no writer here could report the length, the log has
            // no working writer at all, and fencing it is safe.
            return self.fence(streamlet).await;
        }
        let log = LogId::from(streamlet);
        let mut entries = self.entries(log, streamlet.closed_entries..streamlet.entries, meter).await?;
        for number in streamlet.entries.. {
            if let Some(entry) = self.entries.get(&(log.streamlet, number)) {
                entries.push(entry);
                continue;
            }
            meter.add_requests(1);
            match self.store.find_foreign_entry(log, number).await? {
                Some(entry) if !entry.header.seal => entries.push(self.remember(entry)),
                _ => break,
            }
        }
        Ok(entries)
    }

    /// Ends the log permanently, so that no writer can append to it. Returns the entries after its closed fragments.
    pub async fn fence(&self, streamlet: &Streamlet) -> Result<Vec<Arc<Entry>>> {
        let log = LogId::from(streamlet);
        let own_writer = self.open.lock().get(&streamlet.id).cloned();
        // In a bucket, `end_log` stops the writer by writing a seal at the writer's next entry number. In a directory,
        // `end_log` writes no seal, so this process's writer has to be stopped here.
        if let Some(writer) = own_writer.filter(|_| !self.store.is_remote()) {
            writer.stop().await;
        }
        let later = self.store.end_log(log, streamlet.closed_entries..streamlet.entries).await?;
        let earlier = streamlet.closed_entries..later.first().map_or(streamlet.entries, |first| first.header.number);
        let mut entries = self.entries(log, earlier, &Meter::default()).await?;
        entries.extend(later.into_iter().map(|entry| self.remember(entry)));
        Ok(entries)
    }

    /// The blocks that hold the fragment's rows. If `fragment.offsets` is set, they are trimmed to the rows at those
    /// offsets.
    pub async fn fragment_blocks(&self, table: TableId, fragment: &Fragment, meter: &Meter) -> Result<Vec<BlockRef>> {
        let log = LogId { table, streamlet: fragment.streamlet };
        let entries = self.entries(log, fragment.entries.clone(), meter).await?;
        complete(fragment, BlockRef::within(&entries, fragment.offsets.clone()))
    }

    /// Like `fragment_blocks`, for a caller that will read all the blocks. From a bucket, it fetches each entry whole,
    /// with one request.
    pub async fn prefetch_fragment(&self, table: TableId, fragment: &Fragment) -> Result<Vec<BlockRef>> {
        let log = LogId { table, streamlet: fragment.streamlet };
        let Some(entries) = self.store.read_whole_entries(log, fragment.entries.clone()).await? else {
            return self.fragment_blocks(table, fragment, &Meter::default()).await;
        };
        let blocks = entries.into_iter().flat_map(|(entry, object)| {
            let blocks = BlockRef::within(&[Arc::new(entry)], fragment.offsets.clone());
            blocks.into_iter().map(move |block| block.prefetched(&object))
        });
        complete(fragment, blocks.collect())
    }

    fn remember(&self, entry: Entry) -> Arc<Entry> {
        let entry = Arc::new(entry);
        self.entries.insert((entry.header.streamlet, entry.header.number), entry.clone());
        entry
    }
}

/// Returns `blocks` if they hold as many rows as the catalog lists for the fragment.
fn complete(fragment: &Fragment, blocks: Vec<BlockRef>) -> Result<Vec<BlockRef>> {
    let (found, expected) = (blocks.iter().map(|block| block.rows() as u64).sum::<u64>(), fragment.live_rows());
    if found != expected {
        let name = format!("the log of streamlet {}", fragment.streamlet);
        return Err(Error::damaged(name, format!("a fragment holds {found} rows instead of {expected}")));
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests;
