//! Log operations for both back ends. A directory has one append-only file per fragment ([`files`]). A bucket has one
//! create-only object per entry ([`objects`]).
//!
//! The back ends also differ in how they fence a log, that is, end it so that its writer can add nothing more. In a
//! bucket, an empty entry called a *seal* is written at the next entry number, so the writer's next create-only PUT
//! fails. No other process writes to a directory, so ending a log there only has to recover it from a crash.

mod files;
pub(crate) mod objects;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::Result;
use eddyline_catalog::TableId;
use futures::{StreamExt, TryStreamExt, stream};

use super::paths::{self, LogId};
use super::{Backend, Created, Store};
use crate::Meter;
use crate::wos::entry::{Entry, Fault};

const CONCURRENT_IMPORTS: usize = 16;

impl Store {
    /// The path and byte offset at which to store entry `number`. `fragment` is the number of the fragment's first
    /// entry, and `fragment_bytes` is the size of the fragment so far.
    pub(crate) fn entry_location(&self, log: LogId, number: u64, fragment: u64, fragment_bytes: u64) -> (String, u64) {
        match self.backend {
            Backend::Directory(_) => (paths::fragment(log, fragment), fragment_bytes),
            Backend::Bucket(_) => (paths::entry(log, number), 0),
        }
    }

    /// Stores an entry durably. After an error, it may or may not be stored.
    pub(crate) async fn append_entry(&self, entry: &Entry, bytes: Bytes) -> Result<Created> {
        match &self.backend {
            Backend::Directory(directory) => {
                files::append(directory, &entry.path, entry.offset, bytes).await.map(|()| Created::Stored)
            }
            Backend::Bucket(bucket) => objects::append(bucket, &entry.path, bytes).await,
        }
    }

    /// Reads the headers of the entries in `numbers`. `previous` is the entry just before them; if it is `None`, they
    /// must start a fragment. A missing entry is an error.
    pub(crate) async fn read_entries(
        &self,
        log: LogId,
        previous: Option<Arc<Entry>>,
        numbers: Range<u64>,
    ) -> Result<Vec<Entry>> {
        match &self.backend {
            Backend::Directory(directory) => files::read(directory, log, previous, numbers).await,
            Backend::Bucket(bucket) => objects::read(self, bucket, log, numbers).await,
        }
    }

    /// Reads the entries in `numbers`, each with all its bytes, to save requests to a bucket. Returns `None` for a
    /// directory, where it is just as cheap to read the blocks one by one.
    pub(crate) async fn read_whole_entries(
        &self,
        log: LogId,
        numbers: Range<u64>,
    ) -> Result<Option<Vec<(Entry, Bytes)>>> {
        match &self.backend {
            Backend::Directory(_) => Ok(None),
            Backend::Bucket(bucket) => objects::read_whole(self, bucket, log, numbers).await.map(Some),
        }
    }

    /// The entries of one fragment, end to end.
    pub(crate) async fn export_entries(&self, log: LogId, numbers: Range<u64>) -> Result<Bytes> {
        if let Some(entries) = self.read_whole_entries(log, numbers.clone()).await? {
            return Ok(Vec::from_iter(entries.into_iter().map(|(_, object)| object)).concat().into());
        }
        let Some(last) = self.read_entries(log, None, numbers).await?.pop() else { return Ok(Bytes::new()) };
        let whole = 0..last.end();
        Ok(self.read(&last.path, &[whole], &Meter::default()).await?.remove(0))
    }

    /// Stores what [`Self::export_entries`] returned, from either back end.
    pub(crate) async fn import_entries(&self, log: LogId, numbers: Range<u64>, mut bytes: Bytes) -> Result<()> {
        let Backend::Bucket(bucket) = &self.backend else {
            return self.put(&paths::fragment(log, numbers.start), bytes).await;
        };
        let mut puts = Vec::new();
        for number in numbers {
            let path = paths::entry(log, number);
            let length = Entry::parse(&bytes, log, number, path.clone(), 0).map(|entry| entry.end() as usize);
            let length = length.and_then(|length| if length > bytes.len() { Err(Fault::CutShort) } else { Ok(length) });
            let object = bytes.split_to(length.map_err(|fault| fault.error("a log in the backup", number))?);
            puts.push(async move { bucket.put(&path, object).await });
        }
        stream::iter(puts).buffer_unordered(CONCURRENT_IMPORTS).try_collect().await
    }

    /// The files to which crash recovery has moved a partly written entry, each with its table. A bucket has none,
    /// since its writes are atomic.
    pub async fn torn_entries(&self) -> Result<Vec<(TableId, String)>> {
        match &self.backend {
            Backend::Directory(directory) => files::torn(directory).await,
            Backend::Bucket(_) => Ok(Vec::new()),
        }
    }

    /// Looks for an entry that another process may have written. Always `None` in a directory, which no other process
    /// writes.
    pub(crate) async fn find_foreign_entry(&self, log: LogId, number: u64) -> Result<Option<Entry>> {
        match &self.backend {
            Backend::Directory(_) => Ok(None),
            Backend::Bucket(bucket) => objects::find(bucket, log, number).await,
        }
    }

    /// Ends the log, so that no other process can append to it. `known` is the range of the entries that the catalog
    /// knows of but that are in no closed fragment. For a bucket, returns only the entries after `known`. For a
    /// directory, returns the entries in `known` and those after it.
    pub(crate) async fn end_log(&self, log: LogId, known: Range<u64>) -> Result<Vec<Entry>> {
        match &self.backend {
            Backend::Directory(directory) => files::recover(directory, log, known).await,
            Backend::Bucket(bucket) => objects::seal(bucket, log, known.end).await,
        }
    }

    /// Deletes one fragment. `entries` must be the fragment's whole range.
    pub(crate) async fn delete_entries(&self, log: LogId, entries: Range<u64>) -> Result<()> {
        match self.backend {
            Backend::Directory(_) => self.delete(vec![paths::fragment(log, entries.start)]).await,
            Backend::Bucket(_) => self.delete(entries.map(|number| paths::entry(log, number)).collect()).await,
        }
    }
}
