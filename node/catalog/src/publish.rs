//! Publishing: the transaction that atomically replaces a job's inputs with its outputs.

use std::collections::HashSet;

use eddyline_api::{Error, Result};

use crate::database::{Transaction, values};
use crate::files::bump_files_revision;
use crate::garbage::{retire_files, retire_fragments};
use crate::leases::end_lease;
use crate::tables::{count_removed, redefine};
use crate::{
    Catalog, File, FileId, Fragment, Lease, Mutation, MutationId, Table, TableDefinition, TableId, Verdict, mutations,
};

/// The result of a job, ready to publish.
#[derive(Debug, Default)]
pub struct JobOutput {
    /// New files, already durable in the store.
    pub written: Vec<File>,
    /// Existing files whose `mask` or `settled` changes, as `(before, after)`. `before` is the file as the job read it.
    pub changed: Vec<(File, File)>,
    /// The number of rows that the job removes from the table. If the job masks a row and writes a tombstone or an
    /// updated row in its place, that row is not counted.
    pub removed_rows: u64,
    /// The statement behind the job, if it can be undone, and the table as the job read it.
    pub mutation: Option<(Mutation, Table)>,
    /// The files that keep the job's removed rows for undo, each with the mutation that is to hold it; `None` is
    /// `mutation`. A file is either new, or one of `changed` as it was before all its rows were removed.
    pub saved: Vec<(Option<MutationId>, File)>,
    pub undone: Option<Undone>,
}

/// The mutation that a job undoes. The files that it holds become visible.
#[derive(Debug)]
pub struct Undone {
    pub mutation: MutationId,
    /// The number of live rows in those files.
    pub rows: u64,
    /// Whether their primary keys need not be compared with the table's.
    pub is_settled: bool,
    /// The table as the job read it, and the definition to give it.
    pub definition: Option<(Table, TableDefinition)>,
}

impl JobOutput {
    /// Guards against lost or duplicated rows: live rows before must equal live rows after plus `removed_rows`.
    fn check_balance(&self, lease: &Lease) -> Result<()> {
        let before = lease.files.iter().chain(self.changed.iter().map(|(before, _)| before));
        let before: u64 = before.map(File::live_rows).chain(lease.fragments.iter().map(Fragment::live_rows)).sum();
        let after: u64 =
            self.written.iter().chain(self.changed.iter().map(|(_, after)| after)).map(File::live_rows).sum();
        if before == after + self.removed_rows {
            return Ok(());
        }
        let removed = self.removed_rows;
        Err(Error::internal(format!(
            "a job kept {after} and removed {removed} of {before} rows, and was not published"
        )))
    }
}

impl Catalog {
    /// Atomically retires the lease's inputs, applies `output` and ends the lease. A fragment that was converted only
    /// in part is not retired, and keeps its remaining rows. Fails if the row counts do not balance.
    ///
    /// Returns `Outdated` if the lease was revoked, or if anything that the job read has changed. The caller must then
    /// call `abandon`.
    pub async fn publish(&self, lease: &Lease, output: &JobOutput) -> Result<Verdict> {
        output.check_balance(lease)?;
        let Some(mut transaction) = self.database.write_table(lease.table).await? else { return Ok(Verdict::Outdated) };
        if transaction.row("SELECT id FROM leases WHERE id = $1", values![lease.id]).await?.is_none() {
            return Ok(Verdict::Outdated);
        }
        let mut held_by: Option<u64> = None;
        for fragment in &lease.fragments {
            let sql = "UPDATE fragments SET from_offset = $1 WHERE streamlet_id = $2 AND first_entry = $3 \
                       AND lease_id = $4 RETURNING held_by";
            let converted_to = fragment.offsets.as_ref().map(|offsets| offsets.end);
            let values = values![converted_to, fragment.streamlet, fragment.entries.start, lease.id];
            let Some(row) = transaction.row(sql, values).await? else { return Ok(Verdict::Outdated) };
            // Take `held_by` from the fragment's current row: its pending stream may have been committed while the job
            // ran, and then the new files must be visible at once.
            held_by = fragment.held_by.and(row.optional("held_by")?);
        }
        for file in &lease.files {
            let sql = "SELECT id FROM files WHERE id = $1 AND revision = $2 AND lease_id = $3";
            if transaction.row(sql, values![file.id, file.revision, lease.id]).await?.is_none() {
                return Ok(Verdict::Outdated);
            }
        }
        let converted = "lease_id = $1 AND (from_offset IS NULL OR from_offset >= to_offset)";
        retire_fragments(&mut transaction, converted, lease.id.0).await?;
        retire_files(&mut transaction, "lease_id = $1", lease.id.0).await?;

        let revision = bump_files_revision(&mut transaction, lease.table).await?;
        let kept = save(&mut transaction, lease.table, output, revision).await?;
        if let Some(undone) = &output.undone
            && undo(&mut transaction, lease.table, undone, revision).await? == Verdict::Outdated
        {
            return Ok(Verdict::Outdated);
        }
        for (before, after) in output.changed.iter().filter(|(before, _)| !kept.contains(&before.id)) {
            if update(&mut transaction, before, after, revision).await? == Verdict::Outdated {
                return Ok(Verdict::Outdated);
            }
        }
        for file in output.written.iter().filter(|file| file.live_rows() > 0) {
            insert(&mut transaction, lease.table, file, held_by, revision).await?;
        }
        // `due_bytes` is the size of the files that wait for a merge or an expiry. This job may have done that work, so
        // reset the figure until the next `set_due_bytes` reports what is left.
        transaction.execute("UPDATE tables SET due_bytes = 0 WHERE id = $1", values![lease.table]).await?;
        count_removed(&mut transaction, lease.table, output.removed_rows).await?;
        end_lease(&mut transaction, lease.table, lease.id, 0).await?;
        transaction.commit().await.map(|()| Verdict::Applied)
    }
}

/// Records the job's mutation, and hides its `saved` files. Returns those that were visible files until now.
async fn save(
    transaction: &mut Transaction,
    table: TableId,
    output: &JobOutput,
    revision: u64,
) -> Result<HashSet<FileId>> {
    let own = match &output.mutation {
        Some((mutation, table)) => mutations::record(transaction, mutation, &table.definition.spec).await?,
        None => None,
    };
    let (existing, mut kept) =
        (HashSet::<_>::from_iter(output.changed.iter().map(|(file, _)| file.id)), HashSet::new());
    for (holder, file) in &output.saved {
        let holder = holder.or(own);
        if transaction.row("SELECT id FROM mutations WHERE id = $1", values![holder]).await?.is_none() {
            continue;
        }
        if !existing.contains(&file.id) {
            insert(transaction, table, file, holder.map(|holder| holder.0), revision).await?;
            continue;
        }
        // A merge that has leased the file loses it, and cannot publish.
        let sql = "UPDATE files SET held_by = $1, lease_id = NULL WHERE id = $2 AND revision = $3 AND held_by IS NULL";
        if transaction.execute(sql, values![holder, file.id, file.revision]).await? == 1 {
            kept.insert(file.id);
        }
    }
    Ok(kept)
}

/// `Outdated` if the mutation's window has ended, or if the table's definition has changed.
async fn undo(transaction: &mut Transaction, table: TableId, undone: &Undone, revision: u64) -> Result<Verdict> {
    let now = transaction.now().await?;
    let sql = "DELETE FROM mutations WHERE id = $1 AND undo_until > $2";
    if transaction.execute(sql, values![undone.mutation, now]).await? == 0 {
        return Ok(Verdict::Outdated);
    }
    let sql = "UPDATE files SET held_by = NULL, revision = $1, settled = $2 WHERE held_by = $3";
    transaction.execute(sql, values![revision, undone.is_settled, undone.mutation]).await?;
    let sql = "UPDATE tables SET removed_rows = removed_rows - $1 WHERE id = $2";
    transaction.execute(sql, values![undone.rows, table]).await?;
    match &undone.definition {
        Some((old, definition)) => redefine(transaction, old, definition).await,
        None => Ok(Verdict::Applied),
    }
}

/// Stores a file's new `mask` and `settled`, and retires the file if it has no live row left and is not leased. Returns
/// `Outdated` if the file is gone or has changed.
async fn update(transaction: &mut Transaction, before: &File, after: &File, revision: u64) -> Result<Verdict> {
    let sql = "UPDATE files SET mask = $1, settled = $2, revision = $3, removed_at = $4 WHERE id = $5 AND revision = $6 \
         AND held_by IS NULL";
    let removed_at =
        if before.mask.removed.is_empty() { removal_time(transaction, after).await? } else { before.removed_at };
    let values = values![after.mask.encode()?, after.settled, revision, removed_at, before.id, before.revision];
    let verdict = Verdict::of_rows(transaction.execute(sql, values).await?);
    if after.live_rows() == 0 {
        // A file that is being merged is left for the merge to retire.
        retire_files(transaction, "id = $1 AND lease_id IS NULL", after.id.0).await?;
    }
    Ok(verdict)
}

/// Returns the current time if `file` has removed rows, and 0 otherwise. Use this as the `removed_at` of a file that
/// had no removed rows before this transaction.
async fn removal_time(transaction: &mut Transaction, file: &File) -> Result<u64> {
    if file.mask.removed.is_empty() { Ok(0) } else { transaction.now().await }
}

async fn insert(
    transaction: &mut Transaction,
    table: TableId,
    file: &File,
    held_by: Option<u64>,
    revision: u64,
) -> Result<()> {
    let sql = "INSERT INTO files (id, table_id, row_count, stored_bytes, decoded_bytes, held_by, summary, mask, revision, \
               run_id, run_position, sorted_by, writes, converted_at, settled, removed_at) \
               VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)";
    let values = values![
        file.id,
        table,
        file.rows,
        file.stored_bytes,
        file.decoded_bytes,
        held_by,
        Some(file.summary.to_vec()),
        file.mask.encode()?,
        revision,
        file.run,
        file.run_position,
        file.sorted_by.as_str(),
        file.writes,
        file.converted_at,
        file.settled,
        removal_time(transaction, file).await?,
    ];
    transaction.execute(sql, values).await.map(drop)
}
