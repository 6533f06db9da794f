//! Row accounting for `verify`: how many rows a table acknowledged and removed, and which objects hold the rest.

use eddyline_api::Result;

use crate::database::select;
use crate::database::values;
use crate::{Catalog, File, Fragment, TableId};

/// A table's row counts and objects, read in one transaction. Rows in the tails of logs are left out.
#[derive(Debug)]
pub struct Audit {
    /// All files, including those whose rows are not visible because their pending stream is not committed yet.
    pub files: Vec<File>,
    /// The files that hold removed rows, for undo.
    pub saved: Vec<File>,
    pub fragments: Vec<Fragment>,
    /// The total number of rows in all fragments that the table has ever closed.
    pub acknowledged_rows: u64,
    /// The total number of rows that were masked, or discarded with their stream. If a job masked a row and wrote a
    /// tombstone or an updated row in its place, that row is not counted.
    pub removed_rows: u64,
}

impl Catalog {
    /// Returns `None` if the table is dropped or being dropped.
    pub async fn audit(&self, table: TableId) -> Result<Option<Audit>> {
        let mut transaction = self.database.read().await?;
        let sql = "SELECT acknowledged_rows, removed_rows FROM tables WHERE id = $1 AND dropping = 0";
        let Some(row) = transaction.row(sql, values![table]).await? else { return Ok(None) };
        let [files, saved] = ["NOT EXISTS", "EXISTS"].map(|exists| {
            format!("SELECT * FROM files WHERE table_id = $1 AND {exists} (SELECT 1 FROM mutations WHERE id = held_by)")
        });
        let fragments = "SELECT * FROM fragments WHERE table_id = $1";
        let audit = Audit {
            files: select(&mut transaction, &files, table, File::from_row).await?,
            saved: select(&mut transaction, &saved, table, File::from_row).await?,
            fragments: select(&mut transaction, fragments, table, Fragment::from_row).await?,
            acknowledged_rows: row.get("acknowledged_rows")?,
            removed_rows: row.get("removed_rows")?,
        };
        transaction.commit().await.map(|()| Some(audit))
    }
}
