//! Objects that no new snapshot holds. Only what is listed here is ever deleted from the store.

use std::ops::Range;
use std::time::Duration;

use eddyline_api::Result;

use crate::database::{Transaction, values};
use crate::{Catalog, FileId, StreamletId, TableId};

#[derive(Debug, Clone, PartialEq)]
pub enum Garbage {
    File { table: TableId, file: FileId },
    Entries { table: TableId, streamlet: StreamletId, entries: Range<u64> },
}

/// Garbage as `collectable` found it.
#[derive(Debug, Clone, PartialEq)]
pub struct Retired {
    pub object: Garbage,
    at: u64,
}

impl Retired {
    /// The most that `collectable` returns.
    pub const BATCH: usize = 100;
}

impl Catalog {
    /// Some objects that were retired at least `grace` ago, and before every running reader and open read began.
    pub async fn collectable(&self, grace: Duration) -> Result<Vec<Retired>> {
        let cutoff = self.database.now().await?.saturating_sub(grace.as_millis() as u64);
        let sql = "SELECT * FROM garbage WHERE retired_at <= $1 \
                   AND NOT EXISTS (SELECT 1 FROM servers WHERE pinned_since <= retired_at + $2) \
                   AND NOT EXISTS (SELECT 1 FROM reads WHERE reads.table_id = garbage.table_id \
                   AND pinned_since <= retired_at + $2) \
                   ORDER BY retired_at LIMIT $3";
        // The grace also applies to pins: `retired_at` is read a moment before the retiring transaction commits.
        let rows = self.database.rows(sql, values![cutoff, grace.as_millis() as u64, Retired::BATCH as u64]).await?;
        let mut garbage = Vec::new();
        for row in rows {
            let (table, id) = (row.get("table_id")?, row.get("object_id")?);
            let entries = row.get("first_entry")?..row.get("end_entry")?;
            let object = match Range::is_empty(&entries) {
                true => Garbage::File { table, file: FileId(id) },
                false => Garbage::Entries { table, streamlet: StreamletId(id), entries },
            };
            garbage.push(Retired { object, at: row.get("retired_at")? });
        }
        Ok(garbage)
    }

    /// Forgets garbage that has been deleted from the store. What was retired again meanwhile stays, since it may
    /// have been written after its deletion.
    pub async fn collected(&self, garbage: &[Retired]) -> Result<()> {
        let mut transaction = self.database.write().await?;
        for Retired { object, at } in garbage {
            let values = match object {
                Garbage::File { file, .. } => values![*file, 0_u64, *at],
                Garbage::Entries { streamlet, entries, .. } => values![*streamlet, entries.start, *at],
            };
            let sql = "DELETE FROM garbage WHERE object_id = $1 AND first_entry = $2 AND retired_at = $3";
            transaction.execute(sql, values).await?;
        }
        transaction.commit().await
    }
}

/// Retires the fragments that meet `condition`, in which `$1` is `id`.
pub(crate) async fn retire_fragments(transaction: &mut Transaction, condition: &'static str, id: u64) -> Result<()> {
    retire(transaction, "fragments", "streamlet_id, first_entry, end_entry", condition, id).await
}

/// Retires the files that meet `condition`, in which `$1` is `id`.
pub(crate) async fn retire_files(transaction: &mut Transaction, condition: &'static str, id: u64) -> Result<()> {
    retire(transaction, "files", "id, 0, 0", condition, id).await
}

async fn retire(transaction: &mut Transaction, from: &str, key: &str, condition: &str, id: u64) -> Result<()> {
    let now = transaction.now().await?;
    let sql = format!("INSERT INTO garbage SELECT {key}, table_id, $2 FROM {from} WHERE {condition}");
    transaction.execute(&sql, values![id, now]).await?;
    transaction.execute(&format!("DELETE FROM {from} WHERE {condition}"), values![id]).await.map(drop)
}

/// Retires a lease's output, unless it was published. A repeat moves its time on, whatever the clock says.
pub(crate) async fn retire_unpublished(transaction: &mut Transaction, table: TableId, file: FileId) -> Result<()> {
    let now = transaction.now().await?;
    let sql = "INSERT INTO garbage SELECT $1, 0, 0, $2, $3 WHERE NOT EXISTS (SELECT 1 FROM files WHERE id = $1) \
               ON CONFLICT (object_id, first_entry) DO UPDATE SET retired_at = garbage.retired_at + 1";
    transaction.execute(sql, values![file, table, now]).await.map(drop)
}
