//! The writing end of one log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use eddyline_api::{Error, Result};
use eddyline_catalog::StreamletId;
use tokio::sync::Mutex;

use super::{Draft, Entry, Log, LogId, files, objects};
use crate::store::Backend;
use crate::{Layout, paths};

/// Once a query has had to decode a block of a log, this many new entries go straight into the cache.
const ENTRIES_CACHED_PER_MISS: u64 = 256;

#[derive(Default)]
pub(super) struct OpenLog {
    /// Held while an entry is being written.
    writing: Mutex<()>,
    length: AtomicU64,
    /// The blocks of the entries below this number are cached as they are written.
    cached_until: AtomicU64,
    /// The log was fenced, or a write has an unknown outcome. Only the store knows its length then.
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
    /// Begins a new log. Call this before the catalog hears of the streamlet, so that no reader takes it for one
    /// whose writer is gone.
    pub fn writer(self: &Arc<Self>, streamlet: StreamletId, layout: Arc<Layout>) -> LogWriter {
        let open = Arc::new(OpenLog::default());
        self.open.lock().insert(streamlet, open.clone());
        LogWriter { log: self.clone(), id: LogId { table: layout.table, streamlet }, layout, open, last: None }
    }

    /// Whether this process has a writer for the log.
    pub fn is_written_here(&self, streamlet: StreamletId) -> bool {
        self.open.lock().contains_key(&streamlet)
    }

    /// A log that is queried while it is written will be queried again, and one that is not should take no cache.
    pub(super) fn expect_readers(&self, streamlet: StreamletId) {
        if let Some(open) = self.open.lock().get(&streamlet) {
            open.cached_until.store(open.length.load(SeqCst) + ENTRIES_CACHED_PER_MISS, SeqCst);
        }
    }

    /// The length of a log that this process writes; `None` for any other.
    pub async fn length(&self, streamlet: StreamletId) -> Option<u64> {
        let open = self.open.lock().get(&streamlet).cloned()?;
        if matches!(self.store.backend, Backend::Bucket(_)) {
            // A reader that probes the store may have seen the entry in flight, and a later one must see no less.
            drop(open.writing.lock().await);
        }
        (!open.stopped.load(SeqCst)).then(|| open.length.load(SeqCst))
    }
}

impl LogWriter {
    /// Writes the next entry, as the first of a new fragment if `new_fragment`. After an error the entry may or may
    /// not be in the log, and the log must be fenced.
    pub async fn append(&mut self, mut draft: Draft, new_fragment: bool) -> Result<Appended> {
        draft.batches =
            draft.batches.into_iter().map(|batch| self.log.stamp(&self.layout, batch)).collect::<Result<_>>()?;
        let (id, layout, number) = (self.id, self.layout.clone(), self.open.length.load(SeqCst));
        let previous = self.last.as_ref().filter(|_| !new_fragment);
        let (fragment, end) = previous.map_or((number, 0), |last| (last.header.fragment, last.end()));
        let (bytes, blocks) =
            tokio::task::spawn_blocking(move || draft.encode(&layout, id.streamlet, number, fragment)).await??;

        let (path, offset) = match self.log.store.backend {
            Backend::Directory(_) => (paths::fragment(id, fragment), end),
            Backend::Bucket(_) => (paths::entry(id, number), 0),
        };
        let entry = Entry::parse(&bytes, id, number, path.clone(), offset).map_err(Error::internal)?;
        let _writing = self.open.writing.lock().await;
        if self.open.stopped.load(SeqCst) {
            return Ok(Appended::Fenced);
        }
        let stored = match &self.log.store.backend {
            Backend::Directory(directory) => files::append(directory, &path, offset, bytes).await.map(|()| true),
            Backend::Bucket(bucket) => objects::append(bucket, &path, bytes).await,
        };
        if stored != Ok(true) {
            self.open.stopped.store(true, SeqCst);
            return stored.map(|_| Appended::Fenced);
        }
        if number < self.open.cached_until.load(SeqCst) {
            for (index, rows) in blocks.into_iter().enumerate() {
                self.log.blocks.insert((id.streamlet, number, index), (rows.get_array_memory_size() as u64, rows));
            }
        }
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
