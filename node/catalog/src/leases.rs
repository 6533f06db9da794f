//! The storage optimizer's work: leasing inputs, and swapping them for the file made of them.

use std::time::{Duration, Instant};

use eddyline_api::Result;
use eddyline_api::wire::StreamType;

use crate::database::{Transaction, only, values};
use crate::garbage::{retire_files, retire_fragments, retire_unpublished};
use crate::snapshot::{bump_files_revision, holders};
use crate::{Catalog, File, FileId, Fragment, ServerId, StreamId, TableId};

/// The work on one table that nobody has leased.
#[derive(Debug, Default)]
pub struct Backlog {
    /// Oldest first. A buffered stream's are cut to their flushed rows, so only a pending stream's are held.
    pub fragments: Vec<Fragment>,
    /// The visible files, oldest first.
    pub files: Vec<FileSize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FileSize {
    pub id: FileId,
    pub decoded_bytes: u64,
}

/// What one job turns into one file.
#[derive(Debug, Clone, PartialEq)]
pub enum Inputs {
    /// As `backlog` gave them, all with the same `held_by`.
    Fragments(Vec<Fragment>),
    Files(Vec<FileId>),
}

/// The right to replace some inputs with the file `output`.
#[derive(Debug)]
pub struct Lease {
    pub table: TableId,
    pub output: FileId,
    pub fragments: Vec<Fragment>,
    pub files: Vec<File>,
}

/// A file that is durable in the store.
#[derive(Debug, Clone)]
pub struct NewFile {
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    pub summary: Vec<u8>,
}

impl Catalog {
    /// Inputs that failed lately are left out until their pause is over, unless `even_failed`.
    pub async fn backlog(&self, table: TableId, even_failed: bool) -> Result<Backlog> {
        let mut transaction = self.database.read().await?;
        let due = if even_failed { u64::MAX } else { transaction.now().await? };
        let holders = holders(&mut transaction, table).await?;
        let mut backlog = Backlog::default();
        let sql = "SELECT * FROM fragments WHERE table_id = $1 AND lease_id IS NULL AND retry_at <= $2 \
                   ORDER BY streamlet_id, first_entry";
        for row in transaction.rows(sql, values![table, due]).await? {
            let fragment = Fragment::from_row(&row)?;
            match fragment.held_by.and_then(|id| holders.get(&id)) {
                Some(stream) if stream.stream_type == StreamType::Buffered => {
                    backlog.fragments.extend(fragment.visible_part(stream.position.flushed_rows));
                }
                _ => backlog.fragments.push(fragment),
            }
        }
        let sql = "SELECT id, decoded_bytes FROM files WHERE table_id = $1 AND lease_id IS NULL AND retry_at <= $2 \
                   AND held_by IS NULL ORDER BY id";
        for row in transaction.rows(sql, values![table, due]).await? {
            backlog.files.push(FileSize { id: row.get("id")?, decoded_bytes: row.get("decoded_bytes")? });
        }
        transaction.commit().await.map(|()| backlog)
    }

    /// The stored size of all the fragments that can be converted, and how long the oldest has waited.
    pub async fn conversion_backlog(&self) -> Result<(u64, Duration)> {
        let sql = "SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) AS bytes, COALESCE(MIN(closed_at), $1) AS oldest \
                   FROM fragments WHERE NOT EXISTS (SELECT 1 FROM streams WHERE id = held_by \
                   AND stream_type = 'buffered' AND flushed_rows <= from_offset)";
        let now = self.database.now().await?;
        let row = only(self.database.rows(sql, values![now]).await?)?;
        Ok((row.get("bytes")?, Duration::from_millis(now.saturating_sub(row.get("oldest")?))))
    }

    /// The outputs of the table's running jobs.
    pub async fn leases(&self, table: TableId) -> Result<Vec<FileId>> {
        let rows = self.database.rows("SELECT id FROM leases WHERE table_id = $1", values![table]).await?;
        rows.iter().map(|row| row.get("id")).collect()
    }

    /// `None` if an input is gone, has changed or is leased already.
    pub async fn lease(
        &self,
        table: TableId,
        inputs: Inputs,
        server: ServerId,
        term: Duration,
    ) -> Result<Option<Lease>> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(None) };
        let output = FileId(transaction.new_id().await?);
        let mut lease = Lease { table, output, fragments: Vec::new(), files: Vec::new() };
        match inputs {
            Inputs::Fragments(fragments) => lease.fragments = fragments,
            Inputs::Files(files) => {
                for id in files {
                    let sql = "UPDATE files SET lease_id = $1 WHERE id = $2 AND lease_id IS NULL RETURNING *";
                    let Some(row) = transaction.row(sql, values![output, id]).await? else { return Ok(None) };
                    lease.files.push(File::from_row(&row)?);
                }
            }
        }
        for fragment in &lease.fragments {
            let sql = "UPDATE fragments SET lease_id = $1 WHERE streamlet_id = $2 AND first_entry = $3 \
                       AND lease_id IS NULL AND COALESCE(from_offset, 0) = $4";
            let from_offset = fragment.offsets.as_ref().map_or(0, |offsets| offsets.start);
            let values = values![output, fragment.streamlet, fragment.entries.start, from_offset];
            if transaction.execute(sql, values).await? != 1 {
                return Ok(None);
            }
        }
        let expires_at = transaction.now().await? + term.as_millis() as u64;
        let sql = "INSERT INTO leases VALUES ($1, $2, $3, $4)";
        transaction.execute(sql, values![output, table, server, expires_at]).await?;
        let committed = transaction.commit().await;
        if committed.is_err() {
            // It may have landed, and nobody else revokes a live node's lease before its term.
            let catalog = self.clone();
            tokio::spawn(async move { catalog.keep_abandoning(table, output, Duration::ZERO, term).await });
        }
        committed.map(|()| Some(lease))
    }

    /// Tries `abandon` until it works, or until the lease has run out anyway.
    pub async fn keep_abandoning(&self, table: TableId, output: FileId, pause: Duration, term: Duration) {
        let started = Instant::now();
        while self.abandon(table, output, pause).await.is_err() && started.elapsed() < term {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Retires the lease's inputs and publishes `file` in their place, at once. Returns false if the lease was
    /// revoked or its rows were discarded; then call `abandon`.
    pub async fn publish(&self, lease: &Lease, file: NewFile) -> Result<bool> {
        let Some(mut transaction) = self.database.write_table(lease.table).await? else { return Ok(false) };
        if transaction.execute("DELETE FROM leases WHERE id = $1", values![lease.output]).await? != 1 {
            return Ok(false);
        }
        let mut held_by: Option<StreamId> = None;
        for fragment in &lease.fragments {
            let sql = "UPDATE fragments SET from_offset = $1 WHERE streamlet_id = $2 AND first_entry = $3 \
                       AND lease_id = $4 RETURNING held_by";
            let converted_to = fragment.offsets.as_ref().map(|offsets| offsets.end);
            let values = values![converted_to, fragment.streamlet, fragment.entries.start, lease.output];
            let Some(row) = transaction.row(sql, values).await? else { return Ok(false) };
            // A pending stream may have been committed while the job ran.
            held_by = fragment.held_by.and(row.optional("held_by")?);
        }
        let converted = "lease_id = $1 AND (from_offset IS NULL OR from_offset >= to_offset)";
        retire_fragments(&mut transaction, converted, lease.output.0).await?;
        retire_files(&mut transaction, "lease_id = $1", lease.output.0).await?;
        let sql = "UPDATE fragments SET lease_id = NULL WHERE table_id = $1 AND lease_id = $2";
        transaction.execute(sql, values![lease.table, lease.output]).await?;

        let NewFile { rows, stored_bytes, decoded_bytes, summary } = file;
        let sql = "INSERT INTO files (id, table_id, row_count, stored_bytes, decoded_bytes, held_by, summary) \
                   VALUES ($1, $2, $3, $4, $5, $6, $7)";
        let values = values![lease.output, lease.table, rows, stored_bytes, decoded_bytes, held_by, Some(summary)];
        transaction.execute(sql, values).await?;
        bump_files_revision(&mut transaction, lease.table).await?;
        transaction.commit().await.map(|()| true)
    }

    /// Ends a lease that was not published: its inputs are free again after `pause`, and its output is garbage.
    /// Harmless if a `publish` that reported failure did succeed.
    pub async fn abandon(&self, table: TableId, output: FileId, pause: Duration) -> Result<()> {
        let mut transaction = match self.database.write_table(table).await? {
            Some(transaction) => transaction,
            None => self.database.write().await?,
        };
        let retry_at = transaction.now().await? + pause.as_millis() as u64;
        end_lease(&mut transaction, table, output, retry_at).await?;
        transaction.commit().await
    }

    /// Abandons the leases that ran out, or whose node was silent for `timeout`.
    pub async fn revoke_stale_leases(&self, timeout: Duration) -> Result<()> {
        let now = self.database.now().await?;
        let sql = "SELECT id, table_id FROM leases WHERE expires_at <= $1 \
                   OR server_id NOT IN (SELECT id FROM servers WHERE heartbeat_at > $2)";
        for row in self.database.rows(sql, values![now, now.saturating_sub(timeout.as_millis() as u64)]).await? {
            self.abandon(row.get("table_id")?, row.get("id")?, Duration::ZERO).await?;
        }
        Ok(())
    }
}

pub(crate) async fn end_lease(
    transaction: &mut Transaction,
    table: TableId,
    output: FileId,
    retry_at: u64,
) -> Result<()> {
    transaction.execute("DELETE FROM leases WHERE id = $1", values![output]).await?;
    for inputs in ["fragments", "files"] {
        let sql = format!("UPDATE {inputs} SET lease_id = NULL, retry_at = $1 WHERE table_id = $2 AND lease_id = $3");
        transaction.execute(&sql, values![retry_at, table, output]).await?;
    }
    retire_unpublished(transaction, table, output).await
}
