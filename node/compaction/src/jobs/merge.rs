//! The merge job: rewrites several runs as one. It streams, so memory depends on the number of runs, not their size.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::row::{RowConverter, Rows};
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Inputs, JobOutput, Table, TableState, Verdict};

use super::input::{IdentitySet, RunReader, identities_at};
use super::output::FileWriter;
use super::{Job, revoked};
use crate::policy::{Effort, MergeCandidates};
use crate::{Compactor, JobKind};

const MEMORY_PER_FURTHER_FILE: u64 = 2 << 30;
const MAX_FILES_AT_ONCE: usize = 5;

impl Compactor {
    /// Collects the files that a merge may take: those that are settled and pass [`Effort::covers`].
    pub(crate) async fn survey<'a>(&self, state: &'a TableState, effort: Effort) -> Result<MergeCandidates<'a>> {
        let layout = self.storage.layout_for_writing(state).await?;
        let busy = self.catalog.backlog(layout.table, effort.is_full()).await?.busy_files;
        let files = state.files.iter().filter(|file| file.settled && effort.covers(file));
        // Removed rows must be erased within the erasure period. Wait only half of it, to leave time for rewriting the
        // file and deleting the old one.
        let wait = state.table.definition.spec.erasure_period().millis() / 2;
        let erase_before = self.catalog.now().await?.saturating_sub(wait);
        MergeCandidates::new(&self.storage, &layout, files, &busy, self.file_bytes, erase_before)
    }

    pub(crate) async fn merge_in_background(&self, table: &Table, files: Vec<FileId>) -> Result<()> {
        self.run(JobKind::Merge, table, Inputs::Files(files), |job| merge(Job { gives_way: true, ..job }))
            .await
            .map(drop)
    }

    /// Merges for someone who is waiting, so on several cores if the node has the memory for that.
    pub(crate) async fn merge_now(&self, table: &Table, files: Vec<FileId>) -> Result<()> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable = 1 + (self.memory.limits().total / MEMORY_PER_FURTHER_FILE) as usize;
        let files_at_once = affordable.min(cores).min(MAX_FILES_AT_ONCE);
        self.run(JobKind::Merge, table, Inputs::Files(files), move |job| merge(Job { files_at_once, ..job }))
            .await
            .map(drop)
    }
}

async fn merge(mut job: Job) -> Result<Verdict> {
    let merged = async {
        let mut written = rewrite(&mut job).await?;
        let lock = job.compactor.lock_table(&job.state.table).await?;
        carry_masks_over(&mut job, &lock.state, &mut written).await?;
        Ok((lock, JobOutput { written, ..JobOutput::default() }))
    };
    match merged.await {
        Ok((lock, outcome)) => {
            let published = job.finish(Ok(outcome)).await;
            lock.release().await;
            published
        }
        Err(error) => job.finish(Err(error)).await,
    }
}

async fn rewrite(job: &mut Job) -> Result<Vec<File>> {
    let (inputs, mut output) = (job.lease.files.clone(), FileWriter::default());
    let mut runs = BTreeMap::<_, Vec<File>>::new();
    for file in &inputs {
        runs.entry(file.run).or_default().push(file.clone());
    }
    runs.values_mut().for_each(|run| run.sort_by_key(|file| (file.run_position, file.id)));
    let is_sorted =
        job.layout.cluster_by.is_empty() || inputs.iter().all(|file| file.sorted_by == job.layout.sorted_by());
    if is_sorted && !job.layout.cluster_by.is_empty() {
        let count = runs.len();
        interleave(job, runs.into_values().map(|run| RunReader::new(run, count)).collect(), &mut output).await?;
    } else {
        let mut reader = RunReader::new(runs.into_values().flatten(), 1);
        while let Some(batch) = reader.next(job).await? {
            output.add(job, [batch]).await?;
        }
    }
    let mut written = output.finish(job).await?;
    let (first, count) = (written.first().map(|file| file.id), written.len());
    for (file, position) in written.iter_mut().zip(0..) {
        file.writes = inputs.iter().map(|input| input.writes + 1).max().unwrap_or(1);
        file.converted_at = inputs.iter().map(|input| input.converted_at).max().unwrap_or_default();
        match (&inputs[..], first) {
            ([input], _) if is_sorted && count == 1 => (file.run, file.run_position) = (input.run, input.run_position),
            (_, Some(first)) if is_sorted => (file.run, file.run_position) = (first, position),
            _ => {}
        }
    }
    Ok(written)
}

/// The merge cursor of one run: its current batch, and that batch's sort keys.
struct RunCursor {
    reader: RunReader,
    batch: RecordBatch,
    keys: Rows,
    /// How many of the batch's rows have been output.
    taken: usize,
}

impl RunCursor {
    async fn read(mut reader: RunReader, job: &Job, converter: &RowConverter) -> Result<Option<Self>> {
        let Some(batch) = reader.next(job).await? else { return Ok(None) };
        let keys = batch.project(&job.layout.cluster_by).and_then(|keys| converter.convert_columns(keys.columns()));
        Ok(Some(Self { reader, keys: keys.map_err(Error::internal)?, batch, taken: 0 }))
    }

    fn last_key(&self) -> &[u8] {
        self.keys.row(self.batch.num_rows() - 1).data()
    }

    fn take_up_to(&mut self, bound: &[u8]) -> RecordBatch {
        let count = (self.taken..self.batch.num_rows()).take_while(|row| self.keys.row(*row).data() <= bound).count();
        self.taken += count;
        self.batch.slice(self.taken - count, count)
    }
}

/// Merges sorted runs, with one batch of each run in memory. In each round, `bound` is the smallest of the batches'
/// last keys. No unread row sorts before `bound`, so the round outputs all rows up to `bound`. It need not sort those
/// rows, because `output` sorts each file when it writes it.
async fn interleave(job: &mut Job, mut drained: Vec<RunReader>, output: &mut FileWriter) -> Result<()> {
    let (converter, mut heads) = (job.layout.ascending(&job.layout.cluster_by)?, Vec::new());
    loop {
        for reader in drained {
            heads.extend(RunCursor::read(reader, job, &converter).await?);
        }
        let Some(bound) = heads.iter().map(RunCursor::last_key).min().map(<[u8]>::to_vec) else { return Ok(()) };
        let rows: Vec<_> = heads.iter_mut().map(|head| head.take_up_to(&bound)).collect();
        output.add(job, rows).await?;
        drained = heads.extract_if(.., |head| head.taken == head.batch.num_rows()).map(|head| head.reader).collect();
    }
}

/// Finds the rows that were removed from the input files while the merge ran, and masks them in the merge's output
/// files, `written`. The alternative is to restart the merge, but then it might never finish while deletes keep coming.
async fn carry_masks_over(job: &mut Job, now: &TableState, written: &mut [File]) -> Result<()> {
    let mut removed = IdentitySet::default();
    for (position, leased) in job.lease.files.clone().into_iter().enumerate() {
        let present = &now.files[now.files.binary_search_by_key(&leased.id, |file| file.id).map_err(|_| revoked())?];
        let rows = identities_at(job, present, &(&present.mask.removed - &leased.mask.removed)).await?;
        removed.extend(rows.into_iter().map(|(_, identity)| identity));
        job.lease.files[position] = present.clone();
    }
    for file in written.iter_mut().filter(|_| !removed.is_empty()) {
        *file = file.without(&removed.find_in(job, file).await?);
    }
    Ok(())
}
