//! A table's accounts: the rows that its logs took, the rows that were removed, and where the rest lie.

use eddyline_api::Result;

use crate::database::{Transaction, only, values};
use crate::snapshot::select;
use crate::{Catalog, File, Fragment, StreamId, TableId};

/// One consistent state. It leaves out the rows of fragments that are still open.
#[derive(Debug)]
pub struct Audit {
    /// Hidden ones too.
    pub files: Vec<File>,
    pub fragments: Vec<Fragment>,
    pub acknowledged_rows: u64,
    /// Rows that were masked, or discarded with their stream.
    pub removed_rows: u64,
}

impl Catalog {
    /// `None` if the table is gone.
    pub async fn audit(&self, table: TableId) -> Result<Option<Audit>> {
        let mut transaction = self.database.read().await?;
        let sql = "SELECT acknowledged_rows, removed_rows FROM tables WHERE id = $1 AND dropping = 0";
        let Some(row) = transaction.row(sql, values![table]).await? else { return Ok(None) };
        let (files, fragments) =
            ("SELECT * FROM files WHERE table_id = $1", "SELECT * FROM fragments WHERE table_id = $1");
        let audit = Audit {
            files: select(&mut transaction, files, table, File::from_row).await?,
            fragments: select(&mut transaction, fragments, table, Fragment::from_row).await?,
            acknowledged_rows: row.get("acknowledged_rows")?,
            removed_rows: row.get("removed_rows")?,
        };
        transaction.commit().await.map(|()| Some(audit))
    }
}

/// The rows in the fragments and files that the stream still holds.
pub(crate) async fn held_rows(transaction: &mut Transaction, stream: StreamId) -> Result<u64> {
    let sql = "SELECT CAST((SELECT COALESCE(SUM(to_offset - from_offset), 0) FROM fragments WHERE held_by = $1) \
               + (SELECT COALESCE(SUM(row_count), 0) FROM files WHERE held_by = $1) AS BIGINT) AS held";
    only(transaction.rows(sql, values![stream]).await?)?.get("held")
}
