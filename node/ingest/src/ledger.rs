//! Derives a log's fragments and stream positions from its entries. The writer and a takeover share this code, so both
//! get the same result.

use std::collections::HashMap;

use eddyline_catalog::{ClosedFragment, Position, Progress, StreamId};
use eddyline_storage::wos::Entry;

pub struct Ledger {
    entries: u64,
    open: Option<ClosedFragment>,
    /// Closed fragments that the catalog has not acknowledged yet.
    closed: Vec<ClosedFragment>,
    /// Each stream's latest position, if the catalog has not acknowledged it yet. The `u64` is the log's length, in
    /// entries, just after the position was written. `reported` drops the position once the catalog has accepted a
    /// report of at least that length.
    moved: HashMap<StreamId, (u64, Position)>,
    reported_entries: u64,
}

impl Ledger {
    /// A ledger whose next entry is `number`, which must be the first entry of a fragment.
    pub fn starting_at(number: u64) -> Self {
        Self { entries: number, open: None, closed: Vec::new(), moved: HashMap::new(), reported_entries: number }
    }

    pub fn record(&mut self, entry: &Entry) {
        let header = &entry.header;
        if header.fragment == header.number {
            self.close_fragment();
        }
        self.entries = header.number + 1;
        let empty =
            ClosedFragment { entries: header.number..0, rows: 0, stored_bytes: 0, decoded_bytes: 0, first_offset: 0 };
        let fragment = self.open.get_or_insert(empty);
        if let (0, Some(run)) = (fragment.rows, header.runs.first()) {
            fragment.first_offset = run.first_offset;
        }
        fragment.entries.end = self.entries;
        fragment.rows += entry.rows();
        fragment.stored_bytes += entry.stored_bytes();
        fragment.decoded_bytes += entry.decoded_bytes();
        self.moved
            .extend(header.positions.iter().map(|(stream, position)| (*stream, (self.entries, position.clone()))));
    }

    pub fn open_fragment(&self) -> Option<&ClosedFragment> {
        self.open.as_ref()
    }

    pub fn close_fragment(&mut self) {
        self.closed.extend(self.open.take());
    }

    pub fn has_unreported(&self) -> bool {
        self.entries > self.reported_entries || !self.closed.is_empty()
    }

    pub fn progress(&self) -> Progress {
        let streams = self.moved.iter().map(|(stream, (_, position))| (*stream, position.clone())).collect();
        Progress { entries: self.entries, fragments: self.closed.clone(), streams }
    }

    /// Notes that the catalog has accepted `progress`, so that later reports leave out its fragments and positions.
    pub fn reported(&mut self, progress: &Progress) {
        let closed_until = progress.fragments.last().map_or(0, |fragment| fragment.entries.end);
        self.closed.retain(|fragment| fragment.entries.end > closed_until);
        self.moved.retain(|_, (moved_at, _)| *moved_at > progress.entries);
        self.reported_entries = self.reported_entries.max(progress.entries);
    }
}
