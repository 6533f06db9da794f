//! The garbage list: retired objects, which no new snapshot includes. Only objects on this list are ever deleted from
//! the store.

use std::ops::Range;
use std::time::Duration;

use eddyline_api::Result;

use crate::database::{Transaction, values};
use crate::{Catalog, FileId, StreamletId, TableId};

/// If an object cannot be deleted, its `retired_at` is set this far into the future, which delays the next attempt.
const POSTPONE_MILLIS: u64 = 10_000;

/// A retired file, or the log entries of a retired fragment.
#[derive(Debug, Clone, PartialEq)]
pub enum Garbage {
    File { table: TableId, file: FileId },
    Entries { table: TableId, streamlet: StreamletId, entries: Range<u64> },
}

/// Names a file or a log entry for [`Catalog::is_in_use`]. A reader that finds an object missing from the store calls
/// that method to learn whether the object was retired or is lost.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Object {
    File(FileId),
    Entry(StreamletId, u64),
}

/// An item of the garbage list. `at` is its `retired_at` at the time when `collectable` read it.
#[derive(Debug, Clone, PartialEq)]
pub struct Retired {
    pub object: Garbage,
    at: u64,
}

impl Retired {
    /// The most items that one call of `collectable` returns.
    pub const BATCH: usize = 1_000;
}

impl Catalog {
    /// Whether a table or a running job still references the object. If not, it may have been garbage-collected.
    pub async fn is_in_use(&self, object: Object) -> Result<bool> {
        let rows = match object {
            Object::File(file) => {
                let sql = "SELECT id FROM files WHERE id = $1 UNION ALL SELECT id FROM outputs WHERE id = $1";
                self.database.rows(sql, values![file]).await?
            }
            Object::Entry(streamlet, number) => {
                let sql = "SELECT id FROM streamlets WHERE id = $1 AND closed_entries <= $2 UNION ALL \
                           SELECT streamlet_id FROM fragments \
                           WHERE streamlet_id = $1 AND first_entry <= $2 AND $2 < end_entry";
                self.database.rows(sql, values![streamlet, number]).await?
            }
        };
        Ok(!rows.is_empty())
    }

    /// Returns a batch of objects that are safe to delete. An object is safe once it was retired at least `grace`
    /// before each of these times: now, every node's oldest pin, the start of every running backup, and the opening of
    /// every open bulk read of its table.
    pub async fn collectable(&self, grace: Duration) -> Result<Vec<Retired>> {
        let cutoff = self.database.now().await?.saturating_sub(grace.as_millis() as u64);
        let sql = "SELECT * FROM garbage WHERE retired_at <= $1 \
                   AND NOT EXISTS (SELECT 1 FROM servers WHERE pinned_since <= retired_at + $2) \
                   AND NOT EXISTS (SELECT 1 FROM reads WHERE reads.table_id = garbage.table_id \
                   AND pinned_since <= retired_at + $2) \
                   AND NOT EXISTS (SELECT 1 FROM backups WHERE pinned_since <= retired_at + $2 \
                   AND expires_at > $1 + $2) \
                   ORDER BY retired_at LIMIT $3";
        // The query adds `grace` (`$2`) to `retired_at` when it compares that time with a pin. The margin is needed
        // because `retired_at` is set shortly before the retiring transaction commits. A reader that began just after
        // `retired_at` may therefore still have seen the object.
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

    /// Takes objects off the garbage list once they are deleted from the store. An object stays listed if it was
    /// retired again after `collectable` returned it. That happens when a stalled job finishes writing the file late,
    /// possibly after the deletion, so the file must be deleted once more.
    pub async fn collected(&self, garbage: &[Retired]) -> Result<()> {
        self.change_each("DELETE FROM garbage", garbage).await
    }

    /// Moves objects that could not be deleted to the end of the list, so that they do not hold up the others.
    pub async fn postpone(&self, garbage: &[Retired]) -> Result<()> {
        let later = self.database.now().await? + POSTPONE_MILLIS;
        self.change_each(&format!("UPDATE garbage SET retired_at = {later}"), garbage).await
    }

    async fn change_each(&self, statement: &str, garbage: &[Retired]) -> Result<()> {
        let mut transaction = self.database.write().await?;
        let sql = format!("{statement} WHERE object_id = $1 AND first_entry = $2 AND retired_at = $3");
        for Retired { object, at } in garbage {
            let values = match object {
                Garbage::File { file, .. } => values![*file, 0_u64, *at],
                Garbage::Entries { streamlet, entries, .. } => values![*streamlet, entries.start, *at],
            };
            transaction.execute(&sql, values).await?;
        }
        transaction.commit().await
    }
}

/// Retires the fragments that meet the SQL `condition`. `id` is bound to its `$1`.
pub(crate) async fn retire_fragments(transaction: &mut Transaction, condition: &'static str, id: u64) -> Result<()> {
    retire(transaction, "fragments", "streamlet_id, first_entry, end_entry", condition, id).await
}

/// Retires the files that meet the SQL `condition`. `id` is bound to its `$1`.
pub(crate) async fn retire_files(transaction: &mut Transaction, condition: &'static str, id: u64) -> Result<()> {
    retire(transaction, "files", "id, 0, 0", condition, id).await
}

async fn retire(transaction: &mut Transaction, from: &str, key: &str, condition: &str, id: u64) -> Result<()> {
    let now = transaction.now().await?;
    let sql = format!("INSERT INTO garbage SELECT {key}, table_id, $2 FROM {from} WHERE {condition}");
    transaction.execute(&sql, values![id, now]).await?;
    transaction.execute(&format!("DELETE FROM {from} WHERE {condition}"), values![id]).await.map(drop)
}

/// Retires a lease's output file, unless it was published.
///
/// If the file is already on the garbage list, this increments its `retired_at`, so that [`Catalog::collected`] leaves
/// the file listed and it is deleted once more. One deletion may not be enough: a stalled job can finish writing the
/// file just after the collector has deleted it.
pub(crate) async fn retire_unpublished(transaction: &mut Transaction, table: TableId, file: FileId) -> Result<()> {
    let now = transaction.now().await?;
    let sql = "INSERT INTO garbage SELECT $1, 0, 0, $2, $3 WHERE NOT EXISTS (SELECT 1 FROM files WHERE id = $1) \
               ON CONFLICT (object_id, first_entry) DO UPDATE SET retired_at = garbage.retired_at + 1";
    transaction.execute(sql, values![file, table, now]).await.map(drop)
}
