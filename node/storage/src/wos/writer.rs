//! Appends entries to a log, and tracks the logs that this process is writing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use eddyline_api::{Error, Result};
use eddyline_catalog::StreamletId;
use tokio::sync::Mutex;

use super::{Draft, Entry, Log, LogId, Piece};
use crate::Layout;
use crate::store::Created;

/// When a reader misses the block cache on a log that this process writes, the writer starts to cache new blocks as it
/// writes them. It does so for this many entries.
const ENTRIES_CACHED_PER_MISS: u64 = 256;

#[derive(Default)]
pub(super) struct OpenLog {
    /// Held while an entry is being written.
    writing: Mutex<()>,
    length: AtomicU64,
    /// The blocks of the entries below this number are cached as they are written.
    cached_until: AtomicU64,
    /// Set once the log is fenced or a write has an unknown outcome. From then on, only the store knows the log's
    /// length.
    stopped: AtomicBool,
}

impl OpenLog {
    pub async fn stop(&self) {
        let _writing = self.writing.lock().await;
        self.stopped.store(true, SeqCst);
    }
}

#[derive(Debug)]
pub enum Appended {
    Durable(Arc<Entry>),
    /// The log was taken over, and the entry is not in it.
    Fenced,
}

pub struct LogWriter {
    log: Arc<Log>,
    id: LogId,
    layout: Arc<Layout>,
    open: Arc<OpenLog>,
    last: Option<Arc<Entry>>,
}

impl Log {
    /// Starts a new log. Call this before registering the streamlet in the catalog. Otherwise a reader could find the
    /// streamlet without a writer, and treat it as abandoned.
    pub fn writer(self: &Arc<Self>, streamlet: StreamletId, layout: Arc<Layout>) -> LogWriter {
        let open = Arc::new(OpenLog::default());
        self.open.lock().insert(streamlet, open.clone());
        LogWriter { log: self.clone(), id: LogId { table: layout.table, streamlet }, layout, open, last: None }
    }

    /// Whether this process has a writer for the log.
    pub fn is_written_here(&self, streamlet: StreamletId) -> bool {
        self.open.lock().contains_key(&streamlet)
    }

    /// Starts caching the log's new blocks as they are written. A log that was queried once is likely to be queried
    /// again, while one that is never queried should use no cache.
    pub(super) fn expect_readers(&self, streamlet: StreamletId) {
        if let Some(open) = self.open.lock().get(&streamlet) {
            open.cached_until.store(open.length.load(SeqCst) + ENTRIES_CACHED_PER_MISS, SeqCst);
        }
    }

    /// The number of entries in a log that this process writes. `None` for any other log, or if the writer has stopped.
    pub async fn length(&self, streamlet: StreamletId) -> Option<u64> {
        let open = self.open.lock().get(&streamlet).cloned()?;
        if self.store.is_remote() {
            // Wait for the entry that is being written, so that the length includes it. A reader on another node may
            // already have found that entry in the bucket, and a later reader must not see fewer rows.
            drop(open.writing.lock().await);
        }
        (!open.stopped.load(SeqCst)).then(|| open.length.load(SeqCst))
    }
}

impl LogWriter {
    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Writes the next entry, as the first of a new fragment if `new_fragment`. After an error the entry may or may
    /// not be in the log, and the log must be fenced.
    pub async fn append(&mut self, mut draft: Draft, new_fragment: bool) -> Result<Appended> {
        for piece in &mut draft.pieces {
            if let Piece::Loose(batch) = piece {
                *batch = self.log.stamp(&self.layout, batch.clone())?;
            }
        }
        let (id, layout, number) = (self.id, self.layout.clone(), self.open.length.load(SeqCst));
        let previous = self.last.as_ref().filter(|_| !new_fragment);
        let (fragment, end) = previous.map_or((number, 0), |last| (last.header.fragment, last.end()));
        let (bytes, blocks) =
            tokio::task::spawn_blocking(move || draft.encode(&layout, id.streamlet, number, fragment)).await??;

        let (path, offset) = self.log.store.entry_location(id, number, fragment, end);
        let entry = Entry::parse(&bytes, id, number, path, offset).map_err(Error::internal)?;
        let _writing = self.open.writing.lock().await;
        if self.open.stopped.load(SeqCst) {
            return Ok(Appended::Fenced);
        }
        let stored = self.log.store.append_entry(&entry, bytes.clone()).await;
        if stored != Ok(Created::Stored) {
            self.open.stopped.store(true, SeqCst);
            return stored.map(|_| Appended::Fenced);
        }
        if number < self.open.cached_until.load(SeqCst) {
            for (index, rows) in blocks.into_iter().enumerate() {
                self.log.blocks.insert((id.streamlet, number, index), (rows.get_array_memory_size() as u64, rows));
            }
        }
        self.log.keep_if_small(&entry, bytes);
        let entry = self.log.remember(entry);
        self.open.length.store(number + 1, SeqCst);
        self.last = Some(entry.clone());
        Ok(Appended::Durable(entry))
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.log.open.lock().remove(&self.id.streamlet);
    }
}
