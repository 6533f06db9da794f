//! Merging runs into one. The rows stream through, so memory depends on the number of runs and not on their size.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use arrow::row::{RowConverter, Rows};
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Inputs, Outcome, Snapshot, Table};
use roaring::{RoaringBitmap, RoaringTreemap};

use crate::job::{Job, revoked};
use crate::output::Output;
use crate::plan::{Effort, Survey};
use crate::source::{Source, identities, live_rows, rows_at};
use crate::{Lane, Optimizer};

impl Optimizer {
    /// The files that a merge with this effort may take.
    pub(crate) async fn survey<'a>(&self, snapshot: &'a Snapshot, effort: Effort) -> Result<Survey<'a>> {
        let layout = self.storage.layout(&snapshot.table).await?;
        let busy = self.catalog.backlog(layout.table, effort.is_full()).await?.busy_files;
        let files = snapshot.files.iter().filter(|file| file.settled && effort.covers(file));
        Survey::new(&self.storage, &layout, files, &busy)
    }

    pub(crate) async fn merge(&self, table: &Table, files: Vec<FileId>) -> Result<()> {
        self.run(Lane::Merge, table, Inputs::Files(files), merge).await.map(drop)
    }
}

async fn merge(mut job: Job) -> Result<bool> {
    let merged = async {
        let mut written = rewrite(&mut job).await?;
        let turn = job.optimizer.take_turn(&job.snapshot.table).await?;
        carry_masks_over(&mut job, &turn.snapshot, &mut written).await?;
        Ok((turn, Outcome { written, ..Outcome::default() }))
    };
    match merged.await {
        Ok((turn, outcome)) => {
            let published = job.finish(Ok(outcome)).await;
            turn.release().await;
            published
        }
        Err(error) => job.finish(Err(error)).await,
    }
}

async fn rewrite(job: &mut Job) -> Result<Vec<File>> {
    let (inputs, mut output) = (job.lease.files.clone(), Output::default());
    let mut runs = BTreeMap::<_, Vec<File>>::new();
    for file in &inputs {
        runs.entry(file.run).or_default().push(file.clone());
    }
    runs.values_mut().for_each(|run| run.sort_by_key(|file| (file.run_position, file.id)));
    let is_sorted =
        job.layout.cluster_by.is_empty() || inputs.iter().all(|file| file.sorted_by == job.layout.sorted_by());
    if is_sorted && !job.layout.cluster_by.is_empty() {
        interleave(job, runs.into_values().map(Source::new).collect(), &mut output).await?;
    } else {
        let mut source = Source::new(runs.into_values().flatten());
        while let Some(batch) = source.next(job).await? {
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

/// A run's next rows.
struct Head {
    source: Source,
    batch: RecordBatch,
    keys: Rows,
    /// How many of the batch's rows are gone.
    taken: usize,
}

impl Head {
    async fn read(mut source: Source, job: &Job, converter: &RowConverter) -> Result<Option<Self>> {
        let Some(batch) = source.next(job).await? else { return Ok(None) };
        let keys = batch.project(&job.layout.cluster_by).and_then(|keys| converter.convert_columns(keys.columns()));
        Ok(Some(Self { source, keys: keys.map_err(Error::internal)?, batch, taken: 0 }))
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

/// Each round passes on the rows that no unread row can precede. A file sorts what it gets, so that is enough.
async fn interleave(job: &mut Job, mut hungry: Vec<Source>, output: &mut Output) -> Result<()> {
    let (converter, mut heads) = (job.layout.ascending(&job.layout.cluster_by)?, Vec::new());
    loop {
        for source in hungry {
            heads.extend(Head::read(source, job, &converter).await?);
        }
        let Some(bound) = heads.iter().map(Head::last_key).min().map(<[u8]>::to_vec) else { return Ok(()) };
        let rows: Vec<_> = heads.iter_mut().map(|head| head.take_up_to(&bound)).collect();
        output.add(job, rows).await?;
        hungry = heads.extract_if(.., |head| head.taken == head.batch.num_rows()).map(|head| head.source).collect();
    }
}

/// Removes from `written` the rows that were removed from the inputs while the merge ran, so that a stream of
/// deletes cannot make a long merge start over for ever.
async fn carry_masks_over(job: &mut Job, now: &Snapshot, written: &mut [File]) -> Result<()> {
    let (identity, mut removed) = (job.layout.identity(), HashMap::<u64, RoaringTreemap>::new());
    for (position, leased) in job.lease.files.clone().into_iter().enumerate() {
        let present = &now.files[now.files.binary_search_by_key(&leased.id, |file| file.id).map_err(|_| revoked())?];
        let reader = job.open(present)?;
        for (row_group, rows) in rows_at(&(&present.mask.removed - &leased.mask.removed), &reader) {
            for (stream, offset) in identities(&reader.read_all(&identity, row_group, &rows).await?) {
                removed.entry(stream).or_default().insert(offset);
            }
        }
        job.lease.files[position] = present.clone();
    }
    for file in written.iter_mut().filter(|_| !removed.is_empty()) {
        let (reader, mut positions) = (job.open(file)?, RoaringBitmap::new());
        for (row_group, rows) in live_rows(file, &reader) {
            let columns = reader.read_all(&identity, row_group, &rows).await?;
            let numbered = identities(&columns).zip(reader.first_row(row_group) as u32..);
            let gone = numbered
                .filter(|((stream, offset), _)| removed.get(stream).is_some_and(|offsets| offsets.contains(*offset)));
            positions.extend(gone.map(|(_, position)| position));
        }
        *file = file.without(&positions);
    }
    Ok(())
}
