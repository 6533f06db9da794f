//! Which rows of a table are visible right now, and where they lie.

use std::sync::Arc;

use eddyline_api::wire::{StreamType, TableInfo, TableStatus};
use eddyline_api::{Error, ErrorCode, Result, fold_case};
use eddyline_catalog::{File, Fragment, Read, Snapshot, Streamlet};
use eddyline_storage::Meter;
use eddyline_storage::wos::{BlockRef, Entry};
use futures::future::try_join_all;

use crate::routing::{MAX_ATTEMPTS, keeps_changing};
use crate::{Pin, StreamServer};

/// Each visible row is in exactly one of the snapshot's files, `fragments` and `tail`. None of them is collected
/// while the view lives.
pub struct View {
    pub snapshot: Arc<Snapshot>,
    /// Cut to their visible rows.
    pub fragments: Vec<Fragment>,
    pub tail: Vec<BlockRef>,
    /// The same rows as `tail`.
    tail_fragments: Vec<Fragment>,
    _pin: Pin,
}

impl View {
    /// Exact unless there are unsettled rows.
    pub fn rows(&self) -> u64 {
        self.snapshot.files.iter().map(File::visible_rows).sum::<u64>() + self.log_rows()
    }

    /// The rows of a table with a primary key that may replace others, or be replaced, with no mask saying so yet.
    pub fn unsettled_rows(&self) -> u64 {
        if self.snapshot.table.definition.spec.primary_key.is_empty() {
            return 0;
        }
        self.snapshot.files.iter().filter(|file| !file.settled).map(File::live_rows).sum::<u64>() + self.log_rows()
    }

    /// A read of these rows.
    pub fn to_read(&self, sql: String, parts: u64, opened_at: u64) -> Read {
        let tail = self.tail_fragments.iter().filter(|fragment| fragment.live_rows() > 0);
        Read::new(&self.snapshot, self.fragments.iter().chain(tail).cloned().collect(), sql, parts, opened_at)
    }

    /// `pin` must be older than the look-up of the read.
    pub fn of_read(read: &Read, pin: Pin) -> Self {
        let (snapshot, fragments) = (read.snapshot.clone(), read.snapshot.fragments.clone());
        Self { snapshot, fragments, tail: Vec::new(), tail_fragments: Vec::new(), _pin: pin }
    }

    /// The stored size of the fragments and tails that hold visible rows.
    pub fn log_bytes(&self) -> u64 {
        self.fragments.iter().chain(&self.tail_fragments).map(|fragment| fragment.stored_bytes).sum()
    }

    pub fn log_rows(&self) -> u64 {
        let in_fragments: u64 = self.fragments.iter().map(Fragment::live_rows).sum();
        in_fragments + self.tail.iter().map(|block| block.rows() as u64).sum::<u64>()
    }
}

impl StreamServer {
    /// Holds every row that was visible anywhere before the call.
    pub async fn view(&self, name: &str, meter: &Meter) -> Result<View> {
        let pin = self.membership.pin();
        for _ in 0..MAX_ATTEMPTS {
            let Some(snapshot) = self.catalog.snapshot(name, self.snapshots.get(&fold_case(name))).await? else {
                self.snapshots.remove(&fold_case(name));
                return Err(Error::table_not_found(name));
            };
            self.snapshots.insert(fold_case(name), snapshot.clone());
            let is_readable = |streamlet: &&Streamlet| match streamlet.stream {
                Some(id) => snapshot.holders.get(&id).is_some_and(|stream| stream.stream_type == StreamType::Buffered),
                None => true,
            };
            let streamlets: Vec<_> = snapshot.streamlets.iter().filter(is_readable).cloned().collect();
            let tails = try_join_all(streamlets.iter().map(|streamlet| self.tail(streamlet, meter))).await?;
            if let Some(tails) = tails.into_iter().collect::<Option<Vec<_>>>() {
                return Ok(assemble(snapshot, streamlets.iter().zip(tails).collect(), pin));
            }
        }
        Err(keeps_changing())
    }

    pub async fn table_info(&self, name: &str) -> Result<TableInfo> {
        let view = self.view(name, &Meter::default()).await?;
        let Snapshot { table, files, fragments, .. } = &*view.snapshot;
        let status = TableStatus {
            schema_version: table.definition.schema_version,
            rows: view.rows(),
            wos_bytes: fragments.iter().chain(&view.tail_fragments).map(|fragment| fragment.stored_bytes).sum(),
            ros_bytes: files.iter().map(|file| file.stored_bytes).sum(),
            ros_files: files.len() as u64,
            error: None,
        };
        let spec = serde_json::to_value(&table.definition.spec).map_err(Error::internal)?;
        Ok(TableInfo { name: table.name.clone(), spec, status })
    }

    /// The entries after the streamlet's closed fragments. `None` if `streamlet` is too old to tell.
    pub(crate) async fn tail(&self, streamlet: &Streamlet, meter: &Meter) -> Result<Option<Vec<Arc<Entry>>>> {
        let length = match self.membership.live(streamlet.server) {
            _ if streamlet.server == self.membership.id => self.storage.log.length(streamlet.id).await,
            Some(owner) if !streamlet.sealing => self.peers.log_length(&owner, streamlet.id).await,
            _ => None,
        };
        let entries = match length {
            Some(length) => self.storage.log.entries(streamlet.into(), streamlet.closed_entries..length, meter).await,
            None => self.storage.log.probe(streamlet, meter).await,
        };
        // An entry that was converted and collected looks like damage, or to a probe like the end of the log.
        let first_missing = match &entries {
            Ok(_) if length.is_some() => return entries.map(Some),
            Ok(entries) => streamlet.closed_entries + entries.len() as u64,
            Err(error) if error.code == ErrorCode::DataDamaged => streamlet.closed_entries,
            Err(_) => return entries.map(Some),
        };
        match self.catalog.streamlet(streamlet.id).await? {
            Some(now) if now.closed_entries <= first_missing => entries.map(Some),
            _ => Ok(None),
        }
    }
}

fn assemble(snapshot: Arc<Snapshot>, tails: Vec<(&Streamlet, Vec<Arc<Entry>>)>, pin: Pin) -> View {
    let flushed_rows = |stream| {
        let own_tails = tails.iter().filter(|(streamlet, _)| streamlet.stream == Some(stream));
        let logged = own_tails.flat_map(|(_, entries)| entries).flat_map(|entry| &entry.header.positions);
        let reported = snapshot.holders.get(&stream).map(|stream| &stream.position);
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
    View {
        fragments: snapshot.fragments.iter().filter_map(visible).collect(),
        tail: tails.iter().flat_map(blocks).collect(),
        tail_fragments: tails.iter().map(as_fragment).collect(),
        snapshot: snapshot.clone(),
        _pin: pin,
    }
}
