//! Leases: the right to replace some inputs, or a place in the queue of those who change a table's masks.

use std::time::Duration;

use eddyline_api::Result;
use tokio::time::Instant;

use crate::database::{Transaction, values};
use crate::garbage::retire_unpublished;
use crate::{Catalog, File, FileId, Fragment, LeaseId, ServerId, TableId};

#[derive(Debug, Clone, PartialEq)]
pub enum Inputs {
    /// As `backlog` gave them, all with the same `held_by`.
    Fragments(Vec<Fragment>),
    Files(Vec<FileId>),
    /// None: the lease waits for the table's turn. Whoever changes a mask or retires a visible file holds the turn
    /// meanwhile, so that none of them has to start over.
    Turn,
}

#[derive(Debug, Clone)]
pub struct Lease {
    pub id: LeaseId,
    pub table: TableId,
    pub fragments: Vec<Fragment>,
    pub files: Vec<File>,
    /// The files that may be written.
    pub outputs: Vec<FileId>,
    term: Duration,
}

impl Catalog {
    /// `None` if an input is gone, has changed or is leased already. The lease runs out after `term`.
    pub async fn lease(
        &self,
        table: TableId,
        inputs: Inputs,
        server: ServerId,
        term: Duration,
    ) -> Result<Option<Lease>> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(None) };
        let (id, is_turn) = (LeaseId(transaction.new_id().await?), inputs == Inputs::Turn);
        let mut lease = Lease { id, table, fragments: Vec::new(), files: Vec::new(), outputs: Vec::new(), term };
        match inputs {
            Inputs::Fragments(fragments) => lease.fragments = fragments,
            Inputs::Files(files) => {
                for file in files {
                    let sql = "UPDATE files SET lease_id = $1 WHERE id = $2 AND lease_id IS NULL RETURNING *";
                    let Some(row) = transaction.row(sql, values![id, file]).await? else { return Ok(None) };
                    lease.files.push(File::from_row(&row)?);
                }
            }
            Inputs::Turn => {}
        }
        for fragment in &lease.fragments {
            let sql = "UPDATE fragments SET lease_id = $1 WHERE streamlet_id = $2 AND first_entry = $3 \
                       AND lease_id IS NULL AND COALESCE(from_offset, 0) = $4";
            let from_offset = fragment.offsets.as_ref().map_or(0, |offsets| offsets.start);
            let values = values![id, fragment.streamlet, fragment.entries.start, from_offset];
            if transaction.execute(sql, values).await? != 1 {
                return Ok(None);
            }
        }
        let expires_at = transaction.now().await? + term.as_millis() as u64;
        let sql = "INSERT INTO leases VALUES ($1, $2, $3, $4, $5)";
        transaction.execute(sql, values![id, table, server, expires_at, is_turn]).await?;
        let committed = transaction.commit().await;
        if committed.is_err() {
            // It may have landed, and nobody else revokes a live node's lease before its term.
            tokio::spawn(self.clone().keep_abandoning(lease.clone(), Duration::ZERO));
        }
        committed.map(|()| Some(lease))
    }

    /// Whether the lease is first in its table's queue; `None` if it was revoked.
    pub async fn has_turn(&self, lease: &Lease) -> Result<Option<bool>> {
        let sql = "SELECT id FROM leases WHERE table_id = $1 AND is_turn = 1 AND id <= $2 ORDER BY id DESC LIMIT 2";
        let queue = self.database.rows(sql, values![lease.table, lease.id]).await?;
        let last = queue.first().map(|row| row.get("id")).transpose()?;
        Ok((last == Some(lease.id)).then_some(queue.len() == 1))
    }

    /// Begins the lease's term anew.
    pub async fn renew(&self, lease: &Lease) -> Result<()> {
        let mut transaction = self.database.write().await?;
        let expires_at = transaction.now().await? + lease.term.as_millis() as u64;
        transaction.execute("UPDATE leases SET expires_at = $1 WHERE id = $2", values![expires_at, lease.id]).await?;
        transaction.commit().await
    }

    /// Registers the name of one more file before it is written. `None` if the lease was revoked.
    pub async fn add_output(&self, lease: &mut Lease) -> Result<Option<FileId>> {
        let Some(mut transaction) = self.database.write_table(lease.table).await? else { return Ok(None) };
        if transaction.row("SELECT id FROM leases WHERE id = $1", values![lease.id]).await?.is_none() {
            return Ok(None);
        }
        let file = FileId(transaction.new_id().await?);
        transaction.execute("INSERT INTO outputs VALUES ($1, $2)", values![file, lease.id]).await?;
        transaction.commit().await?;
        lease.outputs.push(file);
        Ok(Some(file))
    }

    /// Tries `abandon` until it works, or until the lease has run out anyway.
    pub async fn keep_abandoning(self, lease: Lease, pause: Duration) {
        let started = Instant::now();
        while self.abandon(&lease, pause).await.is_err() && started.elapsed() < lease.term {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Ends a lease that was not published: its inputs are free again after `pause`, and its outputs are garbage.
    /// Harmless if a `publish` that reported failure did succeed.
    pub async fn abandon(&self, lease: &Lease, pause: Duration) -> Result<()> {
        // The last output may have been written after the lease was revoked and its outputs were collected.
        self.end(lease.table, lease.id, lease.outputs.last().copied(), pause).await
    }

    /// Abandons the leases that ran out, or whose node was silent for `timeout`.
    pub async fn revoke_stale_leases(&self, timeout: Duration) -> Result<()> {
        let now = self.database.now().await?;
        let sql = "SELECT id, table_id FROM leases WHERE expires_at <= $1 \
                   OR server_id NOT IN (SELECT id FROM servers WHERE heartbeat_at > $2)";
        for row in self.database.rows(sql, values![now, now.saturating_sub(timeout.as_millis() as u64)]).await? {
            self.end(row.get("table_id")?, row.get("id")?, None, Duration::ZERO).await?;
        }
        Ok(())
    }

    async fn end(&self, table: TableId, lease: LeaseId, late_output: Option<FileId>, pause: Duration) -> Result<()> {
        let mut transaction = match self.database.write_table(table).await? {
            Some(transaction) => transaction,
            None => self.database.write().await?,
        };
        let retry_at = transaction.now().await? + pause.as_millis() as u64;
        end_lease(&mut transaction, table, lease, retry_at).await?;
        if let Some(file) = late_output {
            retire_unpublished(&mut transaction, table, file).await?;
        }
        transaction.commit().await
    }
}

/// Frees the inputs that the lease still has, and retires the outputs that it did not publish.
pub(crate) async fn end_lease(
    transaction: &mut Transaction,
    table: TableId,
    lease: LeaseId,
    retry_at: u64,
) -> Result<()> {
    transaction.execute("DELETE FROM leases WHERE id = $1", values![lease]).await?;
    for inputs in ["fragments", "files"] {
        let sql = format!("UPDATE {inputs} SET lease_id = NULL, retry_at = $1 WHERE table_id = $2 AND lease_id = $3");
        transaction.execute(&sql, values![retry_at, table, lease]).await?;
    }
    for output in transaction.rows("DELETE FROM outputs WHERE lease_id = $1 RETURNING id", values![lease]).await? {
        retire_unpublished(transaction, table, output.get("id")?).await?;
    }
    Ok(())
}
