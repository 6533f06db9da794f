//! Hands small entries from a log's writer to readers on other nodes.
//!
//! In a bucket, each entry is an object, so reading many small appends takes many requests. The writer therefore keeps
//! the stored bytes of its small entries in a cache, and another node can ask for all of them in one call. An entry
//! that the writer no longer has is read from the bucket as usual.

use std::ops::Range;

use bytes::Bytes;
use eddyline_catalog::StreamletId;

use super::{Entry, Log, LogId};
use crate::store::paths;

/// A larger entry is worth a request of its own.
const MAX_ENTRY_BYTES: usize = 128 << 10;
/// The bounds on one call's reply.
const MAX_REPLY_BYTES: usize = 4 << 20;
const MAX_REPLY_ENTRIES: usize = 4_096;

impl Log {
    pub(super) fn keep_if_small(&self, entry: &Entry, object: Bytes) {
        if self.store.is_remote() && object.len() <= MAX_ENTRY_BYTES {
            self.objects.insert((entry.header.streamlet, entry.header.number), object);
        }
    }

    /// The part of `numbers` from the first entry that this node has not read yet.
    pub fn unread(&self, streamlet: StreamletId, numbers: Range<u64>) -> Range<u64> {
        let first = numbers.clone().find(|number| !self.entries.contains_key(&(streamlet, *number)));
        first.unwrap_or(numbers.end)..numbers.end
    }

    /// The number and the stored bytes of each entry in `numbers` that is in the cache of small entries.
    pub fn recent(&self, streamlet: StreamletId, numbers: Range<u64>) -> Vec<(u64, Bytes)> {
        let cached = |number| Some((number, self.objects.get(&(streamlet, number))?));
        let mut bytes = 0;
        let fits = |(_, object): &(u64, Bytes)| {
            bytes += object.len();
            bytes <= MAX_REPLY_BYTES
        };
        numbers.take(MAX_REPLY_ENTRIES).filter_map(cached).take_while(fits).collect()
    }

    /// Caches an entry that the log's writer returned from [`Self::recent`]. Ignores it if it is damaged.
    pub fn adopt(&self, log: LogId, number: u64, object: Bytes) {
        if let Ok(entry) = Entry::parse(&object, log, number, paths::entry(log, number), 0) {
            self.keep_if_small(&self.remember(entry), object);
        }
    }
}
