//! The compaction backlog: the fragments and files that wait for a job.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use eddyline_api::Result;
use eddyline_api::wire::StreamType;

use crate::database::{first_row, values};
use crate::state::holders;
use crate::{Catalog, FileId, Fragment, TableId};

/// Which of a table's fragments and files a job may lease.
#[derive(Debug, Default)]
pub struct Backlog {
    /// The fragments to convert, ordered by streamlet and then by entry.
    ///
    /// - A buffered stream's fragments are trimmed to their flushed rows. Those rows are visible, so `held_by` is
    ///   `None`.
    /// - An uncommitted pending stream's fragments keep their `held_by`, so that the files made from them stay hidden
    ///   until the commit.
    pub fragments: Vec<Fragment>,
    /// The files that cannot be leased now: they are leased already, or in back-off after a failed job.
    pub busy_files: HashSet<FileId>,
}

/// How far a table's conversion and settling are behind its appends.
#[derive(Debug)]
pub struct Lag {
    /// The table's name, in lower case.
    pub table: String,
    /// The decoded size of the fragments that can be converted, and of the visible files that are not settled.
    pub bytes: u64,
    /// How long the oldest fragment or file that counts towards `bytes` has waited.
    pub age: Duration,
}

/// What one table has in the store.
#[derive(Debug)]
pub struct TableSize {
    pub name: String,
    /// Its files and closed fragments, including those that are kept for undo.
    pub stored_bytes: u64,
    /// The stored size of the fragments that can be converted.
    pub backlog_bytes: u64,
    /// How long the oldest of those has waited.
    pub backlog_age: Duration,
}

/// An SQL condition that selects the rows of `fragments` that can be converted. A buffered stream's fragment qualifies
/// once its first unconverted row is flushed. Every other fragment always qualifies.
const IS_CONVERTIBLE: &str = "NOT EXISTS (SELECT 1 FROM streams WHERE id = held_by AND stream_type = 'buffered' AND flushed_rows <= from_offset)";

const IS_NOT_DROPPED: &str = "table_id NOT IN (SELECT id FROM tables WHERE dropping > 0)";

impl Catalog {
    /// The [`Lag`] of each table in which more than `bytes` wait to be converted or settled.
    pub async fn lags_over(&self, bytes: u64) -> Result<Vec<Lag>> {
        let sql = format!(
            "SELECT folded_name, CAST(SUM(bytes) AS BIGINT) AS bytes, MIN(since) AS oldest FROM ( \
             SELECT table_id, decoded_bytes AS bytes, closed_at AS since FROM fragments WHERE {IS_CONVERTIBLE} UNION ALL \
             SELECT table_id, decoded_bytes, converted_at FROM files WHERE settled = 0 AND held_by IS NULL \
             ) AS waiting JOIN tables ON id = table_id AND dropping = 0 \
             GROUP BY folded_name HAVING SUM(bytes) > $1"
        );
        let mut lags = Vec::new();
        for row in self.database.rows(&sql, values![bytes]).await? {
            let age = Duration::from_millis(self.database.now().await?.saturating_sub(row.get("oldest")?));
            lags.push(Lag { table: row.get("folded_name")?, bytes: row.get("bytes")?, age });
        }
        Ok(lags)
    }

    /// The names of the tables that are not dropped.
    pub async fn table_names(&self) -> Result<HashMap<TableId, String>> {
        let rows = self.database.rows("SELECT id, name FROM tables WHERE dropping = 0", values![]).await?;
        rows.iter().map(|row| Ok((row.get("id")?, row.get("name")?))).collect()
    }

    pub async fn table_sizes(&self) -> Result<Vec<TableSize>> {
        let sum = |rows: &str| {
            format!("(SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) FROM {rows} table_id = tables.id)")
        };
        let waiting = format!("fragments WHERE {IS_CONVERTIBLE} AND");
        let sql = format!(
            "SELECT name, {} + {} AS stored, {} AS backlog, \
             (SELECT COALESCE(MIN(closed_at), $1) FROM {waiting} table_id = tables.id) AS oldest \
             FROM tables WHERE dropping = 0",
            sum("files WHERE"),
            sum("fragments WHERE"),
            sum(&waiting)
        );
        let (now, mut sizes) = (self.database.now().await?, Vec::new());
        for row in self.database.rows(&sql, values![now]).await? {
            sizes.push(TableSize {
                name: row.get("name")?,
                stored_bytes: row.get("stored")?,
                backlog_bytes: row.get("backlog")?,
                backlog_age: Duration::from_millis(now.saturating_sub(row.get("oldest")?)),
            });
        }
        Ok(sizes)
    }

    /// When the oldest of the table's fragments was closed that has visible rows for certain.
    pub async fn oldest_fragment(&self, table: TableId) -> Result<Option<u64>> {
        let sql = "SELECT MIN(closed_at) AS oldest FROM fragments WHERE table_id = $1 AND held_by IS NULL";
        first_row(self.database.rows(sql, values![table]).await?)?.optional("oldest")
    }

    /// Reads the table's backlog. The inputs of a failed job are normally withheld until their back-off ends. With
    /// `ignore_back_off`, they are offered at once.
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
        let sql = "SELECT id FROM files WHERE lease_id IN (SELECT id FROM leases WHERE table_id = $1) \
                   UNION SELECT id FROM files WHERE table_id = $1 AND retry_at > $2";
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

    /// Returns two figures that cover all tables. The first is the stored size of the fragments and files that await or
    /// undergo a compaction job. The second is the age of the oldest fragment that can be converted.
    pub async fn total_backlog(&self) -> Result<(u64, Duration)> {
        let sql = format!(
            "SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) AS bytes, COALESCE(MIN(closed_at), $1) AS oldest \
             FROM fragments WHERE {IS_CONVERTIBLE} AND {IS_NOT_DROPPED}"
        );
        let now = self.database.now().await?;
        let row = first_row(self.database.rows(&sql, values![now]).await?)?;
        let sql = format!(
            "SELECT CAST((SELECT COALESCE(SUM(due_bytes), 0) FROM tables WHERE dropping = 0) \
             + COALESCE(SUM(stored_bytes), 0) AS BIGINT) AS bytes FROM files \
             WHERE held_by IS NULL AND (settled = 0 OR lease_id IS NOT NULL) AND {IS_NOT_DROPPED}"
        );
        let in_files: u64 = first_row(self.database.rows(&sql, values![]).await?)?.get("bytes")?;
        Ok((row.get::<u64>("bytes")? + in_files, Duration::from_millis(now.saturating_sub(row.get("oldest")?))))
    }
}
