//! Dropping a table, and bringing it back.
//!
//! A drop first hides the table, while its logs are sealed. If it can be undone, the table then keeps all that it has
//! but gives up its name, until its mutation ends.

use eddyline_api::{Error, Result, fold_case};

use crate::database::values;
use crate::garbage::{retire_files, retire_fragments};
use crate::leases::end_lease;
use crate::views::{check_is_no, lock_names};
use crate::{Catalog, Mutation, Table, TableId, Verdict, mutations};

impl Catalog {
    /// The tables that wait for `finish_drop`.
    pub async fn dropping_tables(&self) -> Result<Vec<TableId>> {
        let rows = self.database.rows("SELECT id FROM tables WHERE dropping = 1", values![]).await?;
        rows.iter().map(|row| row.get("id")).collect()
    }

    /// The dropped tables that can be brought back, the last dropped first.
    pub async fn dropped_tables(&self) -> Result<Vec<Table>> {
        let sql = "SELECT tables.* FROM tables JOIN mutations ON table_id = tables.id \
                   WHERE kind = 'drop' AND undo_until > $1 ORDER BY mutations.id DESC";
        self.database.rows(sql, values![self.now().await?]).await?.iter().map(Table::from_row).collect()
    }

    /// Hides the table, and refuses new streamlets for it. The caller must then seal the table's open streamlets and
    /// call `finish_drop`. Without a `mutation` to undo it by, the drop is for good, also of a table that was dropped
    /// before.
    pub async fn begin_drop(&self, table: &Table, mutation: Option<&Mutation>) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table.id).await? else { return Ok(()) };
        let sql = "UPDATE tables SET dropping = 1, due_bytes = 0 WHERE id = $1 AND dropping = 0";
        match (mutation, transaction.execute(sql, values![table.id]).await?) {
            (None, _) => mutations::end_where(&mut transaction, table.id, "id >= $2", 0).await?,
            (Some(_), 0) => {}
            (Some(mutation), _) => drop(mutations::record(&mut transaction, mutation, &table.definition.spec).await?),
        }
        transaction.commit().await
    }

    /// Frees the name of a table that is being dropped. Unless the drop can be undone, also retires the table's files
    /// and fragments, and deletes its metadata.
    pub async fn finish_drop(&self, table: TableId) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(()) };
        if transaction.row("SELECT id FROM tables WHERE id = $1 AND dropping = 1", values![table]).await?.is_none() {
            return Ok(());
        }
        if transaction.row("SELECT id FROM streamlets WHERE table_id = $1", values![table]).await?.is_some() {
            return Err(Error::unavailable("the table's writers are not fenced yet; retry"));
        }
        for lease in transaction.rows("SELECT id FROM leases WHERE table_id = $1", values![table]).await? {
            end_lease(&mut transaction, table, lease.get("id")?, 0).await?;
        }
        transaction.execute("DELETE FROM reads WHERE table_id = $1", values![table]).await?;
        let sql = "UPDATE tables SET dropping = 2, folded_name = $2 WHERE id = $1 \
                   AND EXISTS (SELECT 1 FROM mutations WHERE table_id = $1 AND kind = 'drop')";
        // No table's name starts with a digit.
        if transaction.execute(sql, values![table, table.to_string()]).await? == 0 {
            retire_fragments(&mut transaction, "table_id = $1", table.0).await?;
            retire_files(&mut transaction, "table_id = $1", table.0).await?;
            transaction.execute("DELETE FROM mutations WHERE table_id = $1", values![table]).await?;
            transaction.execute("DELETE FROM streams WHERE table_id = $1", values![table]).await?;
            transaction.execute("DELETE FROM tables WHERE id = $1", values![table]).await?;
        }
        transaction.commit().await
    }

    /// Brings back a table whose drop has finished. `Outdated` if that can no longer be done. Fails if its name is
    /// taken.
    pub async fn undrop(&self, table: &Table) -> Result<Verdict> {
        let Some(mut transaction) = self.database.write_table(table.id).await? else { return Ok(Verdict::Outdated) };
        let sql = "DELETE FROM mutations WHERE table_id = $1 AND kind = 'drop' AND undo_until > $2";
        let now = transaction.now().await?;
        if transaction.execute(sql, values![table.id, now]).await? == 0 {
            return Ok(Verdict::Outdated);
        }
        lock_names(&mut transaction).await?;
        check_is_no(&mut transaction, "table", &table.name).await?;
        check_is_no(&mut transaction, "view", &table.name).await?;
        let sql = "UPDATE tables SET dropping = 0, folded_name = $2 WHERE id = $1";
        transaction.execute(sql, values![table.id, fold_case(&table.name)]).await?;
        transaction.commit().await.map(|()| Verdict::Applied)
    }
}
