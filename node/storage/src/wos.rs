//! The write-optimized store: each streamlet's log of numbered entries.

mod block;
mod entry;
mod files;
mod objects;
mod stamp;
mod writer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
pub use block::{Block, BlockRef};
use eddyline_api::{Error, Result};
use eddyline_catalog::{Fragment, Streamlet, StreamletId, TableId};
pub use entry::{Draft, Entry, Header, Run};
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
pub use writer::{Appended, LogWriter};

use crate::store::Backend;
use crate::{Meter, Store, paths};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogId {
    pub table: TableId,
    pub streamlet: StreamletId,
}

impl From<&Streamlet> for LogId {
    fn from(streamlet: &Streamlet) -> Self {
        Self { table: streamlet.table, streamlet: streamlet.id }
    }
}

/// All the logs of a store. Entries never change, so they are cached.
pub struct Log {
    store: Store,
    /// The logs that this process writes.
    open: Mutex<HashMap<StreamletId, Arc<writer::OpenLog>>>,
    entries: Cache<(StreamletId, u64), Arc<Entry>, BySize>,
    /// Each with its size.
    blocks: Cache<(StreamletId, u64, usize), (u64, RecordBatch), BySize>,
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

impl Log {
    pub(crate) fn new(store: Store, cache_bytes: u64) -> Self {
        Self {
            store,
            open: Mutex::default(),
            arrivals: stamp::Arrivals::default(),
            entries: Cache::with_weighter(50_000, cache_bytes / 4, BySize),
            blocks: Cache::with_weighter(1_000, cache_bytes / 4 * 3, BySize),
        }
    }

    /// The entries in `range`, which starts at a fragment's first entry. One that is missing is an error.
    pub async fn entries(&self, log: LogId, range: Range<u64>, meter: &Meter) -> Result<Vec<Arc<Entry>>> {
        let mut entries: Vec<_> =
            range.clone().map_while(|number| self.entries.get(&(log.streamlet, number))).collect();
        let rest = range.start + entries.len() as u64..range.end;
        if !rest.is_empty() {
            meter.add_requests(rest.clone().count());
            let read = match &self.store.backend {
                Backend::Directory(directory) => files::read(directory, log, entries.last().cloned(), rest).await?,
                Backend::Bucket(bucket) => objects::read(bucket, log, rest).await?,
            };
            entries.extend(read.into_iter().map(|entry| self.remember(entry)));
        }
        meter.add_bytes(entries.iter().map(|entry| entry.body_offset - entry.offset).sum());
        Ok(entries)
    }

    /// The entries of an open streamlet that are in no closed fragment, by what the store holds. For when the
    /// writer cannot say how long the log is.
    pub async fn probe(&self, streamlet: &Streamlet, meter: &Meter) -> Result<Vec<Arc<Entry>>> {
        let Backend::Bucket(bucket) = &self.store.backend else {
            // Only this process writes the directory, so a log whose writer is silent has none.
            return self.fence(streamlet).await;
        };
        let log = LogId::from(streamlet);
        let mut entries = self.entries(log, streamlet.closed_entries..streamlet.entries, meter).await?;
        for number in streamlet.entries.. {
            if let Some(entry) = self.entries.get(&(log.streamlet, number)) {
                entries.push(entry);
                continue;
            }
            meter.add_requests(1);
            match objects::find(bucket, log, number).await? {
                Some(entry) if !entry.header.seal => entries.push(self.remember(entry)),
                _ => break,
            }
        }
        Ok(entries)
    }

    /// Ends the log for good: no writer can add to it afterwards. Returns the entries in no closed fragment.
    pub async fn fence(&self, streamlet: &Streamlet) -> Result<Vec<Arc<Entry>>> {
        let log = LogId::from(streamlet);
        let later = match &self.store.backend {
            Backend::Directory(directory) => {
                let open = self.open.lock().get(&streamlet.id).cloned();
                if let Some(open) = open {
                    open.stop().await;
                }
                let entries = files::recover(directory, log, streamlet.closed_entries..streamlet.entries).await?;
                return Ok(entries.into_iter().map(|entry| self.remember(entry)).collect());
            }
            Backend::Bucket(bucket) => objects::seal(bucket, log, streamlet.entries).await?,
        };
        let mut entries = self.entries(log, streamlet.closed_entries..streamlet.entries, &Meter::default()).await?;
        entries.extend(later.into_iter().map(|entry| self.remember(entry)));
        Ok(entries)
    }

    /// The blocks that hold the fragment's live rows.
    pub async fn fragment_blocks(&self, table: TableId, fragment: &Fragment, meter: &Meter) -> Result<Vec<BlockRef>> {
        let log = LogId { table, streamlet: fragment.streamlet };
        let entries = self.entries(log, fragment.entries.clone(), meter).await?;
        let blocks = BlockRef::within(&entries, fragment.offsets.clone());
        let (found, expected) = (blocks.iter().map(|block| block.rows() as u64).sum::<u64>(), fragment.live_rows());
        if found != expected {
            let name = format!("the log of streamlet {}", fragment.streamlet);
            return Err(Error::damaged(name, format!("a fragment holds {found} rows instead of {expected}")));
        }
        Ok(blocks)
    }

    pub(crate) async fn delete(&self, log: LogId, entries: Range<u64>) -> Result<()> {
        match &self.store.backend {
            Backend::Directory(_) => self.store.delete(vec![paths::fragment(log, entries.start)]).await,
            Backend::Bucket(_) => self.store.delete(entries.map(|number| paths::entry(log, number)).collect()).await,
        }
    }

    fn remember(&self, entry: Entry) -> Arc<Entry> {
        let entry = Arc::new(entry);
        self.entries.insert((entry.header.streamlet, entry.header.number), entry.clone());
        entry
    }
}

#[cfg(test)]
mod tests;
