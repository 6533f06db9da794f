//! Deletes and replaces rows in a table's files, in one transaction. Used by DELETE, UPDATE and the expire job.
//!
//! While a change can be undone, the rows that it removed are *saved* in hidden files.

mod begin;
mod count;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, new_null_array};
use eddyline_api::{Error, Result};
use eddyline_catalog::{Author, File, FileId, JobOutput, LockState, MutationId, MutationKind, TableState, Verdict};
use eddyline_storage::versions::with_tombstones;
use eddyline_storage::{Expiry, Layout, PrimaryKey};
use roaring::RoaringBitmap;

use super::input::{RunReader, live_positions};
use super::output::FileWriter;
use super::{Job, revoked};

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

impl Mutation {
    pub(crate) fn new(job: Job) -> Self {
        Self { job, output: FileWriter::default(), edits: BTreeMap::new(), spared: BTreeMap::new() }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    /// The files that a statement must read as its table. Rows that are elsewhere count as written after it.
    pub fn state(&self) -> Arc<TableState> {
        self.job.state.clone()
    }

    /// Whether the mutation applies to this row of `file`: true if the row was there when the mutation began.
    pub fn covers(&self, file: &File, row: u32) -> bool {
        self.spared.get(&file.id).is_none_or(|spared| !spared.contains(row))
    }

    /// Deletes the rows at these positions in `file`, which must be one of [`Self::state`].
    pub fn delete(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) {
        self.edit(file).deleted.extend(rows);
    }

    /// Like `delete`, but for updated rows, whose new values the caller passes to `insert`.
    pub fn replace(&mut self, file: &File, rows: impl IntoIterator<Item = u32>) -> Result<()> {
        let replaced = &mut self.edit(file).replaced;
        let are_new = rows.into_iter().all(|row| replaced.insert(row));
        if are_new { Ok(()) } else { Err(Error::invalid_query("SET gives one row several values")) }
    }

    /// Adds the new values of replaced rows. `rows` must have the `file_columns` of a layout for writing, and each row must keep the stream,
    /// the offset and the version of the row that it replaces.
    pub async fn insert(&mut self, rows: RecordBatch) -> Result<()> {
        self.output.add(&mut self.job, [rows]).await
    }

    /// Makes the mutation also remove the rows that had expired at `now`. The DELETE or UPDATE could not see
    /// those rows. If they stayed, lengthening the retention would bring them back without the statement's changes.
    pub async fn remove_expired(&mut self, now: u64) -> Result<()> {
        let Some(rule) = Expiry::of_rows(&self.job.layout, now) else { return Ok(()) };
        for file in self.state().files.iter() {
            let rows = self.job.compactor.rows_below_cutoff(&rule, &self.job.layout, file).await?;
            self.expire(file, rows - &file.mask.removed - &file.mask.tombstones);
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
            let mut rows = live_positions(file);
            if let Some(spared) = self.spared.get(&file.id) {
                rows -= spared;
            }
            self.drop_rows(file, rows);
        }
    }

    /// Returns once the changes are in the journal.
    pub async fn commit(self, kind: MutationKind, author: Author) -> Result<()> {
        self.job.compactor.journal.clone().durably(self.commit_in_catalog(kind, author)).await
    }

    async fn commit_in_catalog(self, kind: MutationKind, author: Author) -> Result<()> {
        if self.edits.is_empty() {
            // No row matched. That result can be trusted only if the lock was held throughout. Otherwise a merge may
            // have moved matching rows to new files, which the mutation does not cover.
            let lock = self.job.compactor.catalog.lock_state(&self.job.lease).await?;
            self.job.release().await;
            return if lock == LockState::Revoked { Err(revoked()) } else { Ok(()) };
        }
        if self.publish(Some((kind, author))).await? == Verdict::Applied { Ok(()) } else { Err(revoked()) }
    }

    /// `statement` is the one to be undone, if any.
    pub(crate) async fn publish(mut self, statement: Option<(MutationKind, Author)>) -> Result<Verdict> {
        let outcome = self.outcome(statement).await;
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

    async fn outcome(&mut self, statement: Option<(MutationKind, Author)>) -> Result<JobOutput> {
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
        let state = self.state();
        let shortening = state.spec_changes.iter().rfind(|change| change.kind == MutationKind::Retention);
        if let Some(shortening) = shortening {
            let expired = edits.iter().map(|edit| (&edit.file, edit.expired.clone()));
            self.save(Some(shortening.id), expired.collect(), describe, &mut outcome).await?;
        }
        let Some((kind, author)) = statement.filter(|_| layout.spec.undo_period().millis() > 0) else {
            return Ok(outcome);
        };
        let removed = Vec::from_iter(edits.iter().map(|it| (&it.file, &it.deleted | &it.replaced | &it.dropped)));
        if removed.iter().any(|(_, rows)| !rows.is_empty()) {
            let rows = count::visible_rows(&self.job, kind, &removed).await?;
            self.save(None, removed, describe, &mut outcome).await?;
            let record = eddyline_catalog::Mutation::new(layout.table, kind, author, rows);
            outcome.mutation = Some((record.encrypted(layout.text_key().as_ref())?, state.table.clone()));
        }
        Ok(outcome)
    }

    /// Saves rows of files for the mutation `holder`. A file that loses all its rows is kept as it is.
    async fn save(
        &mut self,
        holder: Option<MutationId>,
        removed: Vec<(&File, RoaringBitmap)>,
        describe: impl Fn(File) -> File,
        outcome: &mut JobOutput,
    ) -> Result<()> {
        let mut output = FileWriter::default();
        for (file, rows) in removed.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            if rows.len() == file.live_rows() {
                outcome.saved.push((holder, file.clone()));
                continue;
            }
            let mut reader = RunReader::new([file.without(&(live_positions(file) - rows))], 1);
            while let Some(batch) = reader.next(&self.job).await? {
                output.add(&mut self.job, [batch]).await?;
            }
        }
        outcome.saved.extend(output.finish(&mut self.job).await?.into_iter().map(|file| (holder, describe(file))));
        Ok(())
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
        for (row_group, rows) in reader.rows_at(rows) {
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
