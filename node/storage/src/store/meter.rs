//! Counts the bytes, requests and rows that one reader, such as a query, has read.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eddyline_catalog::FileId;
use parking_lot::Mutex;
use quick_cache::DefaultHashBuilder;

/// A reader's counters. `bytes` counts the stored bytes that the reader needed, even if a cache supplied them.
/// `requests` counts only the requests that reached the store.
#[derive(Debug, Default)]
pub struct Meter {
    bytes: AtomicU64,
    requests: AtomicU64,
    rows: AtomicU64,
    sections: Mutex<HashSet<(FileId, u64), DefaultHashBuilder>>,
}

impl Meter {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// The number of rows examined, as reported through `add_rows`.
    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    pub fn add_rows(&self, rows: usize) {
        self.rows.fetch_add(rows as u64, Relaxed);
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn add_requests(&self, requests: usize) {
        self.requests.fetch_add(requests as u64, Relaxed);
    }

    /// Adds the sizes of `sections`, which are byte ranges of the file's index. Each range counts once, however often
    /// the reader uses it.
    pub(crate) fn add_sections(&self, file: FileId, sections: impl Iterator<Item = Range<u64>>) {
        let mut seen = self.sections.lock();
        let new = sections.filter(|section| seen.insert((file, section.start)));
        self.add_bytes(new.map(|section| section.end - section.start).sum());
    }
}
