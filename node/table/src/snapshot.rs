//! Snapshots: which rows of a table are visible at one moment, and where they are stored.

use std::sync::Arc;

use eddyline_api::wire::StreamType;
use eddyline_api::{Cause, Error, ErrorCode, Result, fold_case};
use eddyline_catalog::{Fragment, Read, Server, Streamlet, TableState};
use eddyline_cluster::Pin;
use eddyline_storage::Meter;
use eddyline_storage::wos::{BlockRef, Entry};
use futures::future::try_join_all;

use crate::{MAX_ATTEMPTS, Tables, keeps_changing};

/// The result of reading a tail: the entries of an open log that follow its closed fragments.
pub enum Tail {
    Entries(Vec<Arc<Entry>>),
    /// The caller's copy of the `Streamlet` is stale: the log has since closed more fragments, or was sealed. Read the
    /// streamlet from the catalog again, and retry.
    Outdated,
}

impl Tail {
    pub fn entries(self) -> Option<Vec<Arc<Entry>>> {
        if let Self::Entries(entries) = self { Some(entries) } else { None }
    }
}

/// A table's visible rows at one moment. Each row is in exactly one of `state.files`, `fragments` and `tail`.
///
/// The snapshot holds a pin, so garbage collection deletes none of these objects while it lives.
pub struct Snapshot {
    pub state: Arc<TableState>,
    /// The closed fragments, trimmed to their visible rows.
    pub fragments: Vec<Fragment>,
    /// The visible rows in the tails of all open logs.
    pub tail: Vec<BlockRef>,
    /// One `Fragment` for each open log's tail, except the tails of pending streams. For a buffered stream, the
    /// fragment's `offsets` cover only the flushed rows.
    tail_fragments: Vec<Fragment>,
    _pin: Pin,
}

impl Snapshot {
    /// The number of visible rows. If there are unsettled rows, it may also count replaced versions and tombstones.
    pub fn rows(&self) -> u64 {
        self.state.totals.visible_rows + self.log_rows()
    }

    /// The number of rows not yet compared with the other versions of their primary key; 0 if the table has no primary
    /// key.
    pub fn unsettled_rows(&self) -> u64 {
        if self.state.table.definition.spec.primary_key.is_empty() {
            return 0;
        }
        self.state.totals.unsettled_rows + self.log_rows()
    }

    /// Describes a bulk read of this snapshot.
    pub fn to_read(&self, sql: String, parts: u64, opened_at: u64) -> Read {
        let tail = self.tail_fragments.iter().filter(|fragment| fragment.live_rows() > 0);
        Read::new(&self.state, self.fragments.iter().chain(tail).cloned().collect(), sql, parts, opened_at)
    }

    /// The snapshot that a bulk read was opened on. Take `pin` before loading `read` from the catalog, so that the
    /// files and fragments are not garbage-collected even if the read is closed meanwhile.
    pub fn of_read(read: &Read, pin: Pin) -> Self {
        Self::of_state(read.state.clone(), pin)
    }

    /// The snapshot of a fixed state, whose fragments are all visible and which has no open logs.
    pub fn of_state(state: Arc<TableState>, pin: Pin) -> Self {
        let fragments = state.fragments.clone();
        Self { state, fragments, tail: Vec::new(), tail_fragments: Vec::new(), _pin: pin }
    }

    /// The stored size of the logs that a query may read: the closed fragments that have a visible row, plus the whole
    /// tails. The tails of pending streams are not counted.
    pub fn log_bytes(&self) -> u64 {
        self.fragments.iter().chain(&self.tail_fragments).map(|fragment| fragment.stored_bytes).sum()
    }

    /// Like [`Self::log_bytes`], but also counts the closed fragments that have no visible row.
    pub fn wos_bytes(&self) -> u64 {
        self.state.fragments.iter().chain(&self.tail_fragments).map(|fragment| fragment.stored_bytes).sum()
    }

    pub fn log_rows(&self) -> u64 {
        let in_fragments: u64 = self.fragments.iter().map(Fragment::live_rows).sum();
        in_fragments + self.tail.iter().map(|block| block.rows() as u64).sum::<u64>()
    }
}

impl Tables {
    /// Takes a snapshot that includes every row that was visible on any node before the call.
    pub async fn snapshot(&self, name: &str, meter: &Meter) -> Result<Snapshot> {
        let pin = self.membership.pin();
        for _ in 0..MAX_ATTEMPTS {
            let Some(state) = self.catalog.table_state(name, self.states.get(&fold_case(name))).await? else {
                self.states.remove(&fold_case(name));
                return Err(Error::table_not_found(name));
            };
            self.states.insert(fold_case(name), state.clone());
            let is_readable = |streamlet: &&Streamlet| match streamlet.stream {
                Some(id) => state.holders.get(&id).is_some_and(|stream| stream.stream_type == StreamType::Buffered),
                None => true,
            };
            let streamlets: Vec<_> = state.streamlets.iter().filter(is_readable).cloned().collect();
            let tails =
                try_join_all(streamlets.iter().map(|streamlet| self.fresh_tail(&state, streamlet, meter))).await?;
            if let Some(tails) = tails.into_iter().map(Tail::entries).collect::<Option<Vec<_>>>() {
                return Ok(assemble(state, streamlets.iter().zip(tails).collect(), pin));
            }
        }
        Err(keeps_changing())
    }

    /// Like [`Self::tail`], but also asks the log's writer for the entries of the log's closed fragments, which the
    /// snapshot's reader is about to need.
    async fn fresh_tail(&self, state: &TableState, streamlet: &Streamlet, meter: &Meter) -> Result<Tail> {
        let closed = state.fragments.iter().find(|fragment| fragment.streamlet == streamlet.id);
        self.tail_from(streamlet, closed.map_or(streamlet.closed_entries, |fragment| fragment.entries.start), meter)
            .await
    }

    /// Reads the tail of an open log. Asks the log's writer how many entries there are. Without an answer, looks for
    /// the log's end in the store.
    pub async fn tail(&self, streamlet: &Streamlet, meter: &Meter) -> Result<Tail> {
        self.tail_from(streamlet, streamlet.closed_entries, meter).await
    }

    /// Asks `owner`, the server that writes the log, for its length. Also caches the small entries from number `first`
    /// on that this node has not read yet, which saves a request to the store for each.
    async fn ask_writer(&self, owner: &Server, streamlet: &Streamlet, first: u64) -> Option<u64> {
        let (log, length) = (&self.storage.log, self.peers.log_length(owner, streamlet.id).await?);
        let unread = log.unread(streamlet.id, first..length);
        if !unread.is_empty() {
            for (number, object) in self.peers.log_entries(owner, streamlet.id, unread).await {
                log.adopt(streamlet.into(), number, object);
            }
        }
        Some(length)
    }

    async fn tail_from(&self, streamlet: &Streamlet, first: u64, meter: &Meter) -> Result<Tail> {
        let length = match self.membership.live(streamlet.server) {
            _ if streamlet.server == self.membership.id => self.storage.log.length(streamlet.id).await,
            Some(owner) if !streamlet.sealing => self.ask_writer(&owner, streamlet, first).await,
            _ => None,
        };
        let entries = match length {
            Some(length) => self.storage.log.entries(streamlet.into(), streamlet.closed_entries..length, meter).await,
            None => self.storage.log.probe(streamlet, meter).await,
        };
        // Check that `streamlet` is not outdated. Since it was read, some of its tail may have been closed, converted
        // and deleted. `probe` would mistake a deleted entry for the end of the log, and a directory store would report
        // damage. So ask the catalog whether the first missing entry now belongs to a closed fragment.
        let first_missing = match &entries {
            Ok(_) if length.is_some() => return entries.map(Tail::Entries),
            Ok(entries) => streamlet.closed_entries + entries.len() as u64,
            Err(error) if error.cause == Some(Cause::Collected) => return Ok(Tail::Outdated),
            Err(error) if error.code == ErrorCode::DataDamaged => streamlet.closed_entries,
            Err(_) => return entries.map(Tail::Entries),
        };
        match self.catalog.streamlet(streamlet.id).await? {
            Some(now) if now.closed_entries <= first_missing => entries.map(Tail::Entries),
            _ => Ok(Tail::Outdated),
        }
    }
}

/// Combines the catalog's state with the tails, leaving out the rows that are not flushed or committed yet.
fn assemble(state: Arc<TableState>, tails: Vec<(&Streamlet, Vec<Arc<Entry>>)>, pin: Pin) -> Snapshot {
    let flushed_rows = |stream| {
        let own_tails = tails.iter().filter(|(streamlet, _)| streamlet.stream == Some(stream));
        let logged = own_tails.flat_map(|(_, entries)| entries).flat_map(|entry| &entry.header.positions);
        let reported = state.holders.get(&stream).map(|stream| &stream.position);
        logged.map(|(_, position)| position).chain(reported).map(|position| position.flushed_rows).max().unwrap_or(0)
    };
    let visible = |fragment: &Fragment| fragment.visible_part(fragment.held_by.map_or(0, flushed_rows));
    let blocks = |(streamlet, entries): &(&Streamlet, Vec<_>)| {
        BlockRef::within(entries, streamlet.stream.map(|stream| 0..flushed_rows(stream)))
    };
    let as_fragment = |(streamlet, entries): &(&Streamlet, Vec<Arc<Entry>>)| {
        let rows = entries.iter().map(|entry| entry.rows()).sum();
        let first = entries.iter().find_map(|entry| entry.header.runs.first()).map_or(0, |run| run.first_offset);
        Fragment {
            streamlet: streamlet.id,
            entries: streamlet.closed_entries..streamlet.closed_entries + entries.len() as u64,
            rows,
            stored_bytes: entries.iter().map(|entry| entry.stored_bytes()).sum(),
            decoded_bytes: entries.iter().map(|entry| entry.decoded_bytes()).sum(),
            offsets: streamlet.stream.map(|stream| first..flushed_rows(stream).clamp(first, first + rows)),
            held_by: None,
        }
    };
    Snapshot {
        fragments: state.fragments.iter().filter_map(visible).collect(),
        tail: tails.iter().flat_map(blocks).collect(),
        tail_fragments: tails.iter().map(as_fragment).collect(),
        state: state.clone(),
        _pin: pin,
    }
}
