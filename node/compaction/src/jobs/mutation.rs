//! Deletes and replaces rows in a table's files, in one transaction. Used by DELETE, UPDATE and the expire job.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, new_null_array};
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, JobOutput, LockState, Table, TableState, Verdict};
use eddyline_storage::versions::with_tombstones;
use eddyline_storage::wos::LogId;
use eddyline_storage::{Expiry, Layout, Meter, PrimaryKey};
use roaring::RoaringBitmap;

use super::input::{identities, live_rows, rows_at};
use super::output::FileWriter;
use super::{Job, revoked};
use crate::Compactor;

/// A set of row changes in progress. It holds the table's mutation lock, so meanwhile no file is merged away and no
/// mask changes. Dropping it without a commit discards the changes.
pub struct Mutation {
    job: Job,
    output: FileWriter,
    edits: BTreeMap<FileId, Edit>,
    /// For each file, the positions of the rows that the mutation must leave alone because they arrived after it began.
    /// Such rows are normally still in logs, but `begin_mutation` may convert some along with a newly committed stream.
    spared: BTreeMap<FileId, RoaringBitmap>,
}

struct Edit {
    file: File,
    /// Deleted rows. With a primary key, each leaves a tombstone, so that an older version cannot resurface.
    deleted: RoaringBitmap,
    /// Expired rows. With a primary key, each leaves a tombstone. Unlike the tombstone of a `deleted` row, this one can
    /// be replaced by a row that arrives later with the same key and version.
    expired: RoaringBitmap,
    /// Rows removed without a tombstone.
    dropped: RoaringBitmap,
    replaced: RoaringBitmap,
}

impl Compactor {
    /// Converts the table's closed fragments, since a row can be masked only in a file. Then waits for the mutation
    /// lock.
    pub async fn begin_mutation(&self, table: &Table) -> Result<Mutation> {
        // Convert in a spawned task, so that a client that disconnects does not cancel the conversion halfway.
        let convert = async || {
            let (compactor, table) = (self.clone(), table.clone());
            tokio::spawn(async move { compactor.convert_all(&table).await }).await?
        };
        convert().await?;
        let mut job = self.lock_table(table).await?;
        let committed = newly_visible_streams(&job).await?;
        if committed.is_empty() {
            return Ok(Mutation::new(job));
        }
        // The streams in `committed` became visible during the wait for the lock, and may be only partly converted. A
        // mutation must cover all rows of a commit or none, so convert the rest. That may also convert new rows of
        // other streams, which go into `spared` so that the mutation leaves them alone.
        convert().await?;
        let earlier = std::mem::replace(&mut job.state, self.state_of(table).await?);
        let spared = new_rows_of_others(&job, &earlier, &committed).await?;
        Ok(Mutation { spared, ..Mutation::new(job) })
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
    let mut found = BTreeMap::<_, RoaringBitmap>::new();
    for file in job.state.files.iter().filter(|file| !holds(earlier, file)) {
        let reader = job.open(file)?;
        for (row_group, rows) in live_rows(file, &reader) {
            let columns = reader.read_all(&job.layout.identity(), row_group, &rows).await?;
            let others = identities(&columns).zip(rows.rows()).filter(|((stream, _), _)| !streams.contains(stream));
            found.entry(file.id).or_default().extend(others.map(|(_, row)| (reader.first_row(row_group) + row) as u32));
        }
    }
    Ok(found)
}

fn holds(state: &TableState, file: &File) -> bool {
    state.files.binary_search_by_key(&file.id, |known| known.id).is_ok()
}

impl Mutation {
    pub(crate) fn new(job: Job) -> Self {
        Self { job, output: FileWriter::default(), edits: BTreeMap::new(), spared: BTreeMap::new() }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    /// Whether the mutation applies to this row of `file`: true if the row was there when the mutation began.
    pub fn covers(&self, file: &File, row: u32) -> bool {
        holds(&self.job.state, file) && self.spared.get(&file.id).is_none_or(|spared| !spared.contains(row))
    }

    /// Deletes the rows at these positions in `file`, which must come from a snapshot taken after the mutation began.
    pub fn delete(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) {
        self.edit(file).deleted.extend(rows);
    }

    /// Like `delete`, but for updated rows, whose new values the caller passes to `insert`.
    pub fn replace(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) -> Result<()> {
        let replaced = &mut self.edit(file).replaced;
        let are_new = rows.into_iter().all(|row| replaced.insert(row));
        if are_new { Ok(()) } else { Err(Error::invalid_query("SET gives one row several values")) }
    }

    /// Adds the new values of replaced rows. `rows` must have `layout.file_columns`, and each row must keep the stream,
    /// the offset and the version of the row that it replaces.
    pub async fn insert(&mut self, layout: &Arc<Layout>, rows: RecordBatch) -> Result<()> {
        self.job.layout = layout.clone();
        self.output.add(&mut self.job, [rows]).await
    }

    /// Makes the mutation also remove the rows of `files` that had expired at `now`. The DELETE or UPDATE could not see
    /// those rows. If they stayed, lengthening the retention would bring them back without the statement's changes.
    /// `files` must come from the statement's snapshot.
    pub async fn remove_expired(&mut self, layout: &Arc<Layout>, files: &[File], now: u64) -> Result<()> {
        let Some(rule) = Expiry::of_rows(layout, now) else { return Ok(()) };
        for file in files {
            if holds(&self.job.state, file) {
                let rows = self.job.compactor.rows_below_cutoff(&rule, layout, file).await?;
                self.expire(file, rows - &file.mask.removed - &file.mask.tombstones);
            }
        }
        Ok(())
    }

    pub(crate) fn expire(&mut self, file: &File, rows: RoaringBitmap) {
        if !rows.is_empty() {
            self.edit(file).expired |= rows;
        }
    }

    /// Removes rows without leaving tombstones.
    pub(crate) fn drop_rows(&mut self, file: &File, rows: RoaringBitmap) {
        self.edit(file).dropped |= rows;
    }

    /// Removes every row that was there when the mutation began. Tombstones go too, so that any key can be added anew.
    pub fn truncate(&mut self) {
        for file in self.job.state.clone().files.iter() {
            let mut rows = RoaringBitmap::new();
            rows.insert_range(0..file.rows as u32);
            rows -= &file.mask.removed;
            if let Some(spared) = self.spared.get(&file.id) {
                rows -= spared;
            }
            self.drop_rows(file, rows);
        }
    }

    pub async fn commit(self) -> Result<()> {
        if self.edits.is_empty() {
            // No row matched. That result can be trusted only if the lock was held throughout. Otherwise a merge may
            // have moved matching rows to new files, which the mutation does not cover.
            let lock = self.job.compactor.catalog.lock_state(&self.job.lease).await?;
            self.job.release().await;
            return if lock == LockState::Revoked { Err(revoked()) } else { Ok(()) };
        }
        if self.publish().await? == Verdict::Applied { Ok(()) } else { Err(revoked()) }
    }

    pub(crate) async fn publish(mut self) -> Result<Verdict> {
        let outcome = self.outcome().await;
        self.job.finish(outcome).await
    }

    fn edit(&mut self, file: &File) -> &mut Edit {
        self.edits.entry(file.id).or_insert_with(|| Edit {
            file: file.clone(),
            deleted: RoaringBitmap::new(),
            expired: RoaringBitmap::new(),
            dropped: RoaringBitmap::new(),
            replaced: RoaringBitmap::new(),
        })
    }

    async fn outcome(&mut self) -> Result<JobOutput> {
        let (layout, mut outcome) = (self.job.layout.clone(), JobOutput::default());
        let edits = Vec::from_iter(std::mem::take(&mut self.edits).into_values());
        for Edit { file, deleted, expired, dropped, replaced } in &edits {
            match &layout.primary_key {
                Some(key) => {
                    self.write_tombstones(&layout, key, file, &(deleted | expired), deleted).await?;
                }
                None => outcome.removed_rows += deleted.len() + expired.len(),
            }
            outcome.removed_rows += dropped.len();
            outcome.changed.push((file.clone(), file.without(&(deleted | expired | dropped | replaced))));
        }
        let sources = || edits.iter().map(|edit| &edit.file);
        let describe = |file| File {
            // The new rows replace rows of the edited files, so they are settled if all those files are.
            settled: sources().all(|source| source.settled),
            writes: sources().map(|source| source.writes + 1).max().unwrap_or(1),
            converted_at: sources().map(|source| source.converted_at).max().unwrap_or_default(),
            ..file
        };
        outcome.written =
            std::mem::take(&mut self.output).finish(&mut self.job).await?.into_iter().map(describe).collect();
        Ok(outcome)
    }

    /// Writes a tombstone for each of `rows`. If the row is also in `deleted`, sets the tombstone's `is_final` column,
    /// which makes the tombstone win over a row with the same key and version.
    async fn write_tombstones(
        &mut self,
        layout: &Layout,
        key: &PrimaryKey,
        file: &File,
        rows: &RoaringBitmap,
        deleted: &RoaringBitmap,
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
            if let Some(is_final) = key.is_final {
                let positions = rows.rows().map(|row| (reader.first_row(row_group) + row) as u32);
                columns[is_final] = Arc::new(BooleanArray::from_iter(positions.map(|row| Some(deleted.contains(row)))));
            }
            let tombstones = RecordBatch::try_new(layout.file_schema.clone(), columns).map_err(Error::internal)?;
            self.output.add(&mut self.job, [tombstones]).await?;
        }
        Ok(())
    }
}
