//! Follows a table from snapshot to snapshot, and tells which rows are new in each.
//!
//! A stream's rows become visible in the order of their offsets, and keep stream and offset through every rewrite. So a
//! row is new if its offset is beyond the last one seen of its stream, whatever its timestamp and wherever it is stored.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::datatypes::UInt64Type;
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Fragment, Table};
use eddyline_cluster::Pin;
use eddyline_storage::Meter;
use eddyline_storage::ros::Selection;
use eddyline_storage::wos::BlockRef;

use crate::{Snapshot, Tables};

const MAX_STREAMS: usize = 100_000;

/// The rows of a snapshot that earlier ones had too.
#[derive(Debug, Clone, Default)]
pub struct Seen {
    /// These files have no other rows.
    pub files: HashSet<FileId>,
    /// By stream id.
    next_offsets: HashMap<u64, u64>,
}

impl Seen {
    /// Which rows are new, given their streams and their offsets.
    pub fn are_new(&self, streams: &dyn Array, offsets: &dyn Array) -> BooleanArray {
        identities(streams, offsets).map(|(stream, offset)| Some(self.is_new(stream, offset))).collect()
    }

    fn is_new(&self, stream: u64, offset: u64) -> bool {
        self.next_offsets.get(&stream).is_none_or(|next| offset >= *next)
    }

    fn has_all_of(&self, block: &BlockRef) -> bool {
        block.offsets().all(|(stream, offsets)| !self.is_new(stream, offsets.end - 1))
    }

    fn add(&mut self, rows: impl Iterator<Item = (u64, u64)>) -> Result<()> {
        for (stream, offset) in rows {
            let next = self.next_offsets.entry(stream).or_default();
            *next = (offset + 1).max(*next);
        }
        match self.next_offsets.len() > MAX_STREAMS {
            true => Err(Error::too_large("the number of streams in a tail", MAX_STREAMS as u64, "open another")),
            false => Ok(()),
        }
    }
}

fn identities<'a>(streams: &'a dyn Array, offsets: &'a dyn Array) -> impl Iterator<Item = (u64, u64)> {
    let values = |array: &'a dyn Array| array.as_primitive::<UInt64Type>().values().iter().copied();
    values(streams).zip(values(offsets))
}

/// What a follower knows of the last snapshot.
pub struct Follower {
    table: Table,
    files: Arc<[File]>,
    fragments: Vec<Fragment>,
    seen: Arc<Seen>,
    /// The first snapshot's files whose offsets are not in `seen`. They are read only once their rows may have moved,
    /// so that following a large table starts at once.
    unread: HashSet<FileId>,
    /// Keeps those files readable.
    _pin: Pin,
}

impl Tables {
    /// Starts after the rows that are visible now. Also returns their snapshot, and a `Seen` that covers it all.
    pub async fn follow(&self, name: &str) -> Result<(Follower, Snapshot, Arc<Seen>)> {
        let pin = self.membership.pin();
        let mut snapshot = self.snapshot(name, &Meter::default()).await?;
        let (table, files) = (snapshot.state.table.clone(), snapshot.state.files.clone());
        let mut seen = Seen { files: files.iter().map(|file| file.id).collect(), ..Seen::default() };
        self.see_logs(&mut seen, &snapshot, &[]).await?;
        let (unread, seen, fragments) = (seen.files.clone(), Arc::new(seen), std::mem::take(&mut snapshot.fragments));
        Ok((Follower { table, files, fragments, seen: seen.clone(), unread, _pin: pin }, snapshot, seen))
    }

    /// Moves `follower` on to the present, and returns that snapshot unless it has no new row. After an error, the
    /// follower has missed nothing.
    pub async fn advance(&self, follower: &mut Follower) -> Result<Option<(Snapshot, Arc<Seen>)>> {
        let pin = self.membership.pin();
        let mut snapshot = self.snapshot(&follower.table.name, &Meter::default()).await?;
        let state = snapshot.state.clone();
        if state.table.id != follower.table.id {
            return Err(Error::table_not_found(&follower.table.name));
        }
        if state.files == follower.files
            && snapshot.fragments == follower.fragments
            && snapshot.tail.iter().all(|block| follower.seen.has_all_of(block))
        {
            follower._pin = pin;
            return Ok(None);
        }
        let mut before = Seen::clone(&follower.seen);
        let present: HashSet<_> = state.files.iter().map(|file| (file.id, file.revision)).collect();
        let has_moved =
            |file: &&File| follower.unread.contains(&file.id) && !present.contains(&(file.id, file.revision));
        let moved = Vec::from_iter(follower.files.iter().filter(has_moved).cloned());
        self.see_files(&mut before, &state.table, &moved).await?;

        let mut after = Seen { files: state.files.iter().map(|file| file.id).collect(), ..before.clone() };
        let added = Vec::from_iter(state.files.iter().filter(|file| !before.files.contains(&file.id)).cloned());
        self.see_files(&mut after, &state.table, &added).await?;
        self.see_logs(&mut after, &snapshot, &follower.fragments).await?;

        let has_new_rows = after.next_offsets != before.next_offsets;
        let earlier = std::mem::replace(&mut follower.fragments, snapshot.fragments.clone());
        follower.unread.retain(|id| moved.iter().all(|file| file.id != *id));
        (follower.files, follower.seen, follower._pin) = (state.files.clone(), Arc::new(after), pin);
        // With a primary key, the earlier versions decide whether a new one is visible.
        if state.table.definition.spec.primary_key.is_empty() {
            snapshot.fragments.retain(|fragment| !earlier.contains(fragment));
            snapshot.tail.retain(|block| !before.has_all_of(block));
        }
        Ok(has_new_rows.then(|| (snapshot, Arc::new(before))))
    }

    async fn see_logs(&self, seen: &mut Seen, snapshot: &Snapshot, known: &[Fragment]) -> Result<()> {
        let (mut blocks, meter) = (snapshot.tail.clone(), Meter::default());
        for fragment in &snapshot.fragments {
            if !known.contains(fragment) {
                blocks.extend(self.storage.log.fragment_blocks(snapshot.state.table.id, fragment, &meter).await?);
            }
        }
        seen.add(blocks.iter().flat_map(BlockRef::offsets).map(|(stream, offsets)| (stream, offsets.end - 1)))
    }

    async fn see_files(&self, seen: &mut Seen, table: &Table, files: &[File]) -> Result<()> {
        let layout = self.storage.layout(table).await?;
        for file in files {
            let reader = self.storage.files.open_once(&layout, file)?;
            for (row_group, rows) in reader.row_groups().iter().enumerate() {
                let read = reader.read_all(&layout.identity(), row_group, &Selection::of_range(0..*rows)).await?;
                seen.add(identities(&read[0], &read[1]))?;
            }
        }
        Ok(())
    }
}
