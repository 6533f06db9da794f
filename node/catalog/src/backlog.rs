//! The compaction backlog: the fragments and files that wait for a job.

use std::collections::HashSet;
use std::time::Duration;

use eddyline_api::Result;
use eddyline_api::wire::StreamType;

use crate::database::{first_row, values};
use crate::state::holders;
use crate::{Catalog, FileId, Fragment, TableId};

/// Which of a table's fragments and files a job may lease.
#[derive(Debug, Default)]
pub struct Backlog {
    /// The fragments to convert, ordered by streamlet and then by entry. Those of a buffered stream are trimmed to
    /// their flushed rows and have no `held_by`. Those of an uncommitted pending stream are whole, and keep theirs.
    pub fragments: Vec<Fragment>,
    /// The files that cannot be leased now: they are leased already, or in back-off after a failed job.
    pub busy_files: HashSet<FileId>,
}

impl Catalog {
    /// Reads the table's backlog. The inputs of a failed job cannot be leased until their back-off ends;
    /// `ignore_back_off` treats it as over.
    pub async fn backlog(&self, table: TableId, ignore_back_off: bool) -> Result<Backlog> {
        let mut transaction = self.database.read().await?;
        let due = if ignore_back_off { u64::MAX } else { transaction.now().await? };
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
        let sql = "SELECT id FROM files WHERE table_id = $1 AND (lease_id IS NOT NULL OR retry_at > $2)";
        for row in transaction.rows(sql, values![table, due]).await? {
            backlog.busy_files.insert(row.get("id")?);
        }
        transaction.commit().await.map(|()| backlog)
    }

    /// Records the stored size of the table's files that wait for a merge or an expiry.
    pub async fn set_due_bytes(&self, table: TableId, bytes: u64) -> Result<()> {
        let unchanged = "SELECT id FROM tables WHERE id = $1 AND due_bytes = $2";
        if !self.database.rows(unchanged, values![table, bytes]).await?.is_empty() {
            return Ok(());
        }
        let mut transaction = self.database.write().await?;
        transaction.execute("UPDATE tables SET due_bytes = $1 WHERE id = $2", values![bytes, table]).await?;
        transaction.commit().await
    }

    /// Returns, over all tables, the stored bytes that wait for compaction or are being compacted, and the age of the
    /// oldest fragment that can be converted.
    pub async fn total_backlog(&self) -> Result<(u64, Duration)> {
        let sql = "SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) AS bytes, COALESCE(MIN(closed_at), $1) AS oldest \
                   FROM fragments WHERE NOT EXISTS (SELECT 1 FROM streams WHERE id = held_by \
                   AND stream_type = 'buffered' AND flushed_rows <= from_offset)";
        let now = self.database.now().await?;
        let row = first_row(self.database.rows(sql, values![now]).await?)?;
        let sql = "SELECT CAST((SELECT COALESCE(SUM(due_bytes), 0) FROM tables) + COALESCE(SUM(stored_bytes), 0) AS BIGINT) \
                   AS bytes FROM files WHERE held_by IS NULL AND (settled = 0 OR lease_id IS NOT NULL)";
        let in_files: u64 = first_row(self.database.rows(sql, values![]).await?)?.get("bytes")?;
        Ok((row.get::<u64>("bytes")? + in_files, Duration::from_millis(now.saturating_sub(row.get("oldest")?))))
    }
}
