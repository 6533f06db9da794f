//! Leases. A lease gives a job the exclusive right to replace its inputs, or a place in the queue for the table's
//! mutation lock.

use std::time::Duration;

use eddyline_api::Result;
use tokio::time::Instant;

use crate::database::{Transaction, values};
use crate::garbage::retire_unpublished;
use crate::{Catalog, File, FileId, Fragment, LeaseId, ServerId, TableId};

/// The fragments, files or lock that a job asks to lease.
#[derive(Debug, Clone, PartialEq)]
pub enum Inputs {
    /// Fragments as `backlog` returned them. All must have the same `held_by`.
    Fragments(Vec<Fragment>),
    Files(Vec<FileId>),
    /// No inputs: the lease queues for the table's mutation lock. A job must hold that lock to change a mask or retire
    /// a visible file, so such jobs take turns instead of conflicting.
    MutationLock,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LockState {
    Held,
    /// An earlier lease holds the lock, or waits for it.
    Waiting,
    Revoked,
}

#[derive(Debug, Clone)]
pub struct Lease {
    pub id: LeaseId,
    pub table: TableId,
    pub fragments: Vec<Fragment>,
    pub files: Vec<File>,
    /// The ids of the files that the job may write, as registered by `add_output`.
    pub outputs: Vec<FileId>,
    term: Duration,
}

impl Catalog {
    /// Takes a lease that expires after `term` unless it is renewed. `None` if an input is gone, has changed or is
    /// already leased.
    pub async fn lease(
        &self,
        table: TableId,
        inputs: Inputs,
        server: ServerId,
        term: Duration,
    ) -> Result<Option<Lease>> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(None) };
        let (id, is_lock) = (LeaseId(transaction.new_id().await?), inputs == Inputs::MutationLock);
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
            Inputs::MutationLock => {}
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
        transaction.execute(sql, values![id, table, server, expires_at, is_lock]).await?;
        let committed = transaction.commit().await;
        if committed.is_err() {
            // The commit may have succeeded despite the error, leaving a lease that no job uses. Abandon it, or it
            // would block its inputs until it expires.
            tokio::spawn(self.clone().keep_abandoning(lease.clone(), Duration::ZERO));
        }
        committed.map(|()| Some(lease))
    }

    /// Whether a lease on [`Inputs::MutationLock`] holds the lock yet. Of the table's leases in the queue, the one with
    /// the lowest id holds it.
    pub async fn lock_state(&self, lease: &Lease) -> Result<LockState> {
        let sql = "SELECT id FROM leases WHERE table_id = $1 AND is_turn = 1 AND id <= $2 ORDER BY id DESC LIMIT 2";
        let queue = self.database.rows(sql, values![lease.table, lease.id]).await?;
        let last = queue.first().map(|row| row.get("id")).transpose()?;
        Ok(match queue.len() {
            _ if last != Some(lease.id) => LockState::Revoked,
            1 => LockState::Held,
            _ => LockState::Waiting,
        })
    }

    /// Extends the lease to a full term from now.
    pub async fn renew(&self, lease: &Lease) -> Result<()> {
        let mut transaction = self.database.write().await?;
        let expires_at = transaction.now().await? + lease.term.as_millis() as u64;
        transaction.execute("UPDATE leases SET expires_at = $1 WHERE id = $2", values![expires_at, lease.id]).await?;
        transaction.commit().await
    }

    /// Allocates the id of an output file before the file is written, so that even a partial file can be
    /// garbage-collected. `None` if the lease was revoked.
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

    /// Retries `abandon` until it succeeds, or until the lease would have expired anyway.
    pub async fn keep_abandoning(self, lease: Lease, back_off: Duration) {
        let started = Instant::now();
        while self.abandon(&lease, back_off).await.is_err() && started.elapsed() < lease.term {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Ends a lease without publishing: its inputs can be leased again after `back_off`, and its outputs become
    /// garbage. Safe to call after a failed `publish`, even one that did in fact commit.
    pub async fn abandon(&self, lease: &Lease, back_off: Duration) -> Result<()> {
        // Retire the last output even if it is retired already. If the lease was revoked while the job was writing that
        // file, the collector may have tried to delete the file before it existed. The finished file would then stay in
        // the store forever.
        self.end(lease.table, lease.id, lease.outputs.last().copied(), back_off).await
    }

    /// Revokes every lease that has expired, or whose node has sent no heartbeat for `timeout`.
    pub async fn revoke_stale_leases(&self, timeout: Duration) -> Result<()> {
        let now = self.database.now().await?;
        let sql = "SELECT id, table_id FROM leases WHERE expires_at <= $1 \
                   OR server_id NOT IN (SELECT id FROM servers WHERE heartbeat_at > $2)";
        for row in self.database.rows(sql, values![now, now.saturating_sub(timeout.as_millis() as u64)]).await? {
            self.end(row.get("table_id")?, row.get("id")?, None, Duration::ZERO).await?;
        }
        Ok(())
    }

    async fn end(&self, table: TableId, lease: LeaseId, late_output: Option<FileId>, back_off: Duration) -> Result<()> {
        let mut transaction = match self.database.write_table(table).await? {
            Some(transaction) => transaction,
            None => self.database.write().await?,
        };
        let retry_at = transaction.now().await? + back_off.as_millis() as u64;
        end_lease(&mut transaction, table, lease, retry_at).await?;
        if let Some(file) = late_output {
            retire_unpublished(&mut transaction, table, file).await?;
        }
        transaction.commit().await
    }
}

/// Deletes the lease and retires its unpublished outputs. Its remaining inputs can be leased again at `retry_at`.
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
