//! Deleting and replacing rows of files, all in one transaction.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, new_null_array};
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Outcome, Snapshot, Table};
use eddyline_storage::versions::with_tombstones;
use eddyline_storage::wos::LogId;
use eddyline_storage::{Layout, Meter, PrimaryKey};
use roaring::RoaringBitmap;

use crate::Optimizer;
use crate::job::{Job, revoked};
use crate::output::Output;
use crate::source::{identities, live_rows, rows_at};

/// While it lives, it holds the table's turn: no file is merged away and no mask changes. Dropping it changes nothing.
pub struct Change {
    job: Job,
    output: Output,
    edits: BTreeMap<FileId, Edit>,
    /// Rows that count as coming after the change, though they are in its files.
    spared: BTreeMap<FileId, RoaringBitmap>,
}

struct Edit {
    file: File,
    /// With a primary key, these leave tombstones, or an older version could come back.
    deleted: RoaringBitmap,
    /// These leave nothing.
    dropped: RoaringBitmap,
    replaced: RoaringBitmap,
}

impl Optimizer {
    /// Converts the table's closed fragments, since only files have masks, and waits for the table's turn.
    pub async fn begin_change(&self, table: &Table) -> Result<Change> {
        // On a task of its own, so that a client that hangs up leaves no conversion half done.
        let convert = async || {
            let (optimizer, table) = (self.clone(), table.clone());
            tokio::spawn(async move { optimizer.convert_all(&table).await }).await?
        };
        convert().await?;
        let mut job = self.take_turn(table).await?;
        let committed = streams_shown_meanwhile(&job).await?;
        if committed.is_empty() {
            return Ok(Change::new(job));
        }
        // A commit must not be changed in part. Those that have happened get converted. Waiting for later ones too
        // might never end, so whatever else reaches files meanwhile is spared.
        convert().await?;
        let earlier = std::mem::replace(&mut job.snapshot, self.snapshot_of(table).await?);
        let spared = new_rows_of_others(&job, &earlier, &committed).await?;
        Ok(Change { spared, ..Change::new(job) })
    }
}

/// The streams with fragments whose rows were hidden at first, and are visible for good now.
async fn streams_shown_meanwhile(job: &Job) -> Result<HashSet<u64>> {
    let mut streams = HashSet::new();
    for fragment in
        job.snapshot.fragments.iter().filter(|fragment| fragment.offsets.is_some() && fragment.held_by.is_none())
    {
        let log = LogId { table: job.layout.table, streamlet: fragment.streamlet };
        let entries = job.optimizer.storage.log.entries(log, fragment.entries.clone(), &Meter::default()).await?;
        streams.extend(entries.iter().flat_map(|entry| &entry.header.runs).map(|run| run.stream.0));
    }
    Ok(streams)
}

/// In the files that `earlier` lacks, the rows that are not from `streams`.
async fn new_rows_of_others(
    job: &Job,
    earlier: &Snapshot,
    streams: &HashSet<u64>,
) -> Result<BTreeMap<FileId, RoaringBitmap>> {
    let mut found = BTreeMap::<_, RoaringBitmap>::new();
    for file in job.snapshot.files.iter().filter(|file| !holds(earlier, file)) {
        let reader = job.open(file)?;
        for (row_group, rows) in live_rows(file, &reader) {
            let columns = reader.read_all(&job.layout.identity(), row_group, &rows).await?;
            let others = identities(&columns).zip(rows.rows()).filter(|((stream, _), _)| !streams.contains(stream));
            found.entry(file.id).or_default().extend(others.map(|(_, row)| (reader.first_row(row_group) + row) as u32));
        }
    }
    Ok(found)
}

fn holds(snapshot: &Snapshot, file: &File) -> bool {
    snapshot.files.binary_search_by_key(&file.id, |known| known.id).is_ok()
}

impl Change {
    pub(crate) fn new(job: Job) -> Self {
        Self { job, output: Output::default(), edits: BTreeMap::new(), spared: BTreeMap::new() }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    /// Whether the file's row at this position was there when the change began.
    pub fn covers(&self, file: &File, row: u32) -> bool {
        holds(&self.job.snapshot, file) && self.spared.get(&file.id).is_none_or(|spared| !spared.contains(row))
    }

    /// `file` is as a snapshot has it that was taken after the change began, and `rows` are positions in it.
    pub fn delete(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) {
        self.edit(file).deleted.extend(rows);
    }

    /// Like `delete`, for rows whose new values go to `insert`.
    pub fn replace(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) -> Result<()> {
        let replaced = &mut self.edit(file).replaced;
        let are_new = rows.into_iter().all(|row| replaced.insert(row));
        if are_new { Ok(()) } else { Err(Error::invalid_query("SET gives one row several values")) }
    }

    /// The rows, in the `file_columns` of `layout`, keep the identity and the version of those they replace.
    pub async fn insert(&mut self, layout: &Arc<Layout>, rows: RecordBatch) -> Result<()> {
        self.job.layout = layout.clone();
        self.output.add(&mut self.job, [rows]).await
    }

    /// Removes rows without leaving tombstones.
    pub(crate) fn drop_rows(&mut self, file: &File, rows: RoaringBitmap) {
        self.edit(file).dropped |= rows;
    }

    pub async fn commit(self) -> Result<()> {
        if self.edits.is_empty() {
            // Once the turn is lost, a merge can move matching rows to files that the change does not cover.
            let turn = self.job.optimizer.catalog.has_turn(&self.job.lease).await?;
            self.job.release().await;
            return turn.map(drop).ok_or_else(revoked);
        }
        if self.publish().await? { Ok(()) } else { Err(revoked()) }
    }

    pub(crate) async fn publish(mut self) -> Result<bool> {
        let outcome = self.outcome().await;
        self.job.finish(outcome).await
    }

    fn edit(&mut self, file: &File) -> &mut Edit {
        let (deleted, dropped, replaced) = Default::default();
        self.edits.entry(file.id).or_insert_with(|| Edit { file: file.clone(), deleted, dropped, replaced })
    }

    async fn outcome(&mut self) -> Result<Outcome> {
        let (layout, mut outcome) = (self.job.layout.clone(), Outcome::default());
        let edits = Vec::from_iter(std::mem::take(&mut self.edits).into_values());
        for Edit { file, deleted, dropped, replaced } in &edits {
            match &layout.primary_key {
                Some(key) => self.write_tombstones(&layout, key, file, deleted).await?,
                None => outcome.removed_rows += deleted.len(),
            }
            outcome.removed_rows += dropped.len();
            outcome.changed.push((file.clone(), file.without(&(deleted | dropped | replaced))));
        }
        let sources = || edits.iter().map(|edit| &edit.file);
        let describe = |file| File {
            // A row that takes the place of a settled one is as settled.
            settled: sources().all(|source| source.settled),
            writes: sources().map(|source| source.writes + 1).max().unwrap_or(1),
            converted_at: sources().map(|source| source.converted_at).max().unwrap_or_default(),
            ..file
        };
        outcome.written =
            std::mem::take(&mut self.output).finish(&mut self.job).await?.into_iter().map(describe).collect();
        Ok(outcome)
    }

    async fn write_tombstones(
        &mut self,
        layout: &Layout,
        key: &PrimaryKey,
        file: &File,
        rows: &RoaringBitmap,
    ) -> Result<()> {
        let reader = self.job.open(file)?;
        let kept = [&key.columns[..], &key.order, &layout.identity()].concat();
        for (row_group, rows) in rows_at(rows, &reader) {
            let (fields, count) = (layout.file_schema.fields().iter(), rows.count());
            let mut columns: Vec<_> = fields.map(|field| new_null_array(field.data_type(), count)).collect();
            for (column, values) in kept.iter().zip(reader.read_all(&kept, row_group, &rows).await?) {
                columns[*column] = values;
            }
            columns[key.deleted_at] = with_tombstones(layout, key, &[], &BooleanArray::from(vec![true; count]))?.1;
            let tombstones = RecordBatch::try_new(layout.file_schema.clone(), columns).map_err(Error::internal)?;
            self.output.add(&mut self.job, [tombstones]).await?;
        }
        Ok(())
    }
}
