//! The start of a DELETE or an UPDATE: brings the rows that it covers into files, and takes the mutation lock.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use eddyline_api::{Error, Result};
use eddyline_catalog::{FileId, Table, TableState};
use eddyline_storage::wos::LogId;
use eddyline_storage::{Layout, Meter};
use roaring::RoaringBitmap;

use super::Mutation;
use crate::Compactor;
use crate::jobs::Job;
use crate::jobs::input::{identities_at, live_positions};

const MAX_ATTEMPTS: usize = 8;

impl Compactor {
    /// Converts the table's closed fragments, since a row can be masked only in a file. If the table has patches, also
    /// settles it, since a row that is yet to be composed is in no file. Then waits for the mutation lock.
    pub async fn begin_mutation(&self, table: &Table) -> Result<Mutation> {
        for _ in 0..MAX_ATTEMPTS {
            let is_settled = self.prepare(table, true).await?;
            let mut job = self.lock_table(table).await?;
            let (committed, mut spared) = (newly_visible_streams(&job).await?, BTreeMap::new());
            if !committed.is_empty() {
                // The streams in `committed` became visible during the wait for the lock, and may be only partly
                // converted. A mutation must cover all rows of a commit or none, so convert the rest. That may also
                // convert new rows of other streams, which go into `spared` so that the mutation leaves them alone.
                self.prepare(table, false).await?;
                let earlier = std::mem::replace(&mut job.state, self.state_of(table).await?);
                job.layout = self.storage.layout_for_writing(&job.state).await?;
                spared = new_rows_of_others(&job, &earlier, &committed).await?;
            }
            let has_patches = self.has_patches(&job.state, &job.layout)?;
            if has_patches && !(is_settled && committed.is_empty()) {
                job.release().await;
                continue;
            }
            // What is unsettled in a table that was just settled came after the mutation began.
            job.state = Arc::new(job.state.only_files(|file| file.settled || !has_patches));
            return Ok(Mutation { spared, ..Mutation::new(job) });
        }
        Err(Error::unavailable("streams with patches keep being committed to the table; retry"))
    }

    /// Returns whether it has settled the table. It runs in a task of its own, so that a client that disconnects does
    /// not cancel a job halfway.
    async fn prepare(&self, table: &Table, may_settle: bool) -> Result<bool> {
        let (compactor, table) = (self.clone(), table.clone());
        let preparing = async move {
            compactor.convert_all(&table).await?;
            if !may_settle || table.definition.spec.primary_key.is_empty() {
                return Ok(false);
            }
            let state = compactor.state_of(&table).await?;
            match compactor.has_patches(&state, &compactor.storage.layout(&state.table).await?)? {
                true => compactor.settle_all(&table).await.map(|()| true),
                false => Ok(false),
            }
        };
        tokio::spawn(preparing).await?
    }

    fn has_patches(&self, state: &TableState, layout: &Arc<Layout>) -> Result<bool> {
        let mut files = state.files.iter().filter(|_| layout.primary_key.is_some());
        files.try_fold(false, |found, file| Ok(found || self.storage.files.open_once(layout, file)?.has_patches()))
    }
}

/// The ids of the committed pending streams and the ended buffered streams that still have fragments to convert.
async fn newly_visible_streams(job: &Job) -> Result<HashSet<u64>> {
    let mut streams = HashSet::new();
    for fragment in
        job.state.fragments.iter().filter(|fragment| fragment.offsets.is_some() && fragment.held_by.is_none())
    {
        let log = LogId { table: job.layout.table, streamlet: fragment.streamlet };
        let entries = job.compactor.storage.log.entries(log, fragment.entries.clone(), &Meter::default()).await?;
        streams.extend(entries.iter().flat_map(|entry| &entry.header.runs).map(|run| run.stream.0));
    }
    Ok(streams)
}

/// For each file that is new since `earlier`, the positions of the rows that are not from `streams`.
async fn new_rows_of_others(
    job: &Job,
    earlier: &TableState,
    streams: &HashSet<u64>,
) -> Result<BTreeMap<FileId, RoaringBitmap>> {
    let mut found = BTreeMap::new();
    for file in job.state.files.iter().filter(|file| earlier.files.binary_search_by_key(&file.id, |it| it.id).is_err())
    {
        let rows = identities_at(job, file, &live_positions(file)).await?.into_iter();
        found.insert(file.id, rows.filter(|(_, (stream, _))| !streams.contains(stream)).map(|(row, _)| row).collect());
    }
    Ok(found)
}
