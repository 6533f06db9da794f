//! Views: named queries. A view and a table never share a name.

use eddyline_api::{Error, Result, fold_case, sqlstate};
use serde::{Deserialize, Serialize};

use crate::database::{Row, Transaction, first_row, unreadable, values};
use crate::{Catalog, TableId};

const MAX_VIEWS: u64 = 2_000;

#[derive(Debug, Clone, PartialEq)]
pub struct View {
    pub id: u64,
    pub name: String,
    pub definition: ViewDefinition,
}

/// Stored as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ViewDefinition {
    pub query: String,
    pub columns: Vec<ViewColumn>,
    /// The tables and views that the query reads, also through other views, in lower case.
    pub reads: Vec<String>,
    /// The time zone in which the query's constants are read, unless it is UTC.
    pub zone: Option<String>,
    /// The table whose key encrypts `query`.
    pub encrypted_with: Option<(TableId, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ViewColumn {
    pub name: String,
    /// The name of the query's column, which tells it from those that a `*` gains later.
    pub source: String,
    /// PostgreSQL's number and modifier for the type that the column had when the view was created.
    pub type_oid: u32,
    pub type_modifier: i32,
}

impl View {
    fn from_row(row: &Row) -> Result<Self> {
        let definition = serde_json::from_str(&row.get::<String>("definition")?);
        let definition = definition.map_err(|error| unreadable("a view's definition", error))?;
        Ok(Self { id: row.get("id")?, name: row.get("name")?, definition })
    }
}

/// Serializes the transactions that take a name.
pub(crate) async fn lock_names(transaction: &mut Transaction) -> Result<()> {
    transaction.execute("UPDATE identity SET last_id = last_id", values![]).await.map(drop)
}

/// Fails if there is a `kind`, which is `table` or `view`, of this name.
pub(crate) async fn check_is_no(transaction: &mut Transaction, kind: &str, name: &str) -> Result<()> {
    let sql = format!("SELECT id FROM {kind}s WHERE folded_name = $1");
    match transaction.row(&sql, values![fold_case(name)]).await? {
        Some(_) => Err(Error::sql(sqlstate::DUPLICATE_TABLE, format!("there is already a {kind} {name:?}"))),
        None => Ok(()),
    }
}

impl Catalog {
    pub async fn view(&self, name: &str) -> Result<Option<View>> {
        let rows = self.database.rows("SELECT * FROM views WHERE folded_name = $1", values![fold_case(name)]).await?;
        rows.first().map(View::from_row).transpose()
    }

    /// All views, sorted by name.
    pub async fn views(&self) -> Result<Vec<View>> {
        let rows = self.database.rows("SELECT * FROM views ORDER BY folded_name", values![]).await?;
        rows.iter().map(View::from_row).collect()
    }

    /// Fails if a table has the name, or if a view has it and `may_replace` is false.
    pub async fn put_view(&self, name: &str, definition: &ViewDefinition, may_replace: bool) -> Result<()> {
        let definition = serde_json::to_string(definition).map_err(Error::internal)?;
        let mut transaction = self.database.write().await?;
        lock_names(&mut transaction).await?;
        check_is_no(&mut transaction, "table", name).await?;
        if !may_replace {
            check_is_no(&mut transaction, "view", name).await?;
        }
        let others = "SELECT COUNT(*) AS others FROM views WHERE folded_name <> $1";
        if first_row(transaction.rows(others, values![fold_case(name)]).await?)?.get::<u64>("others")? >= MAX_VIEWS {
            return Err(Error::too_large("the number of views", MAX_VIEWS, "drop some"));
        }
        let id = transaction.new_id().await?;
        let sql = "INSERT INTO views VALUES ($1, $2, $3, $4) ON CONFLICT (folded_name) DO UPDATE SET definition = $4";
        transaction.execute(sql, values![id, name, fold_case(name), definition]).await?;
        transaction.commit().await
    }

    pub async fn drop_view(&self, view: &View) -> Result<()> {
        let mut transaction = self.database.write().await?;
        transaction.execute("DELETE FROM views WHERE id = $1", values![view.id]).await?;
        transaction.commit().await
    }
}
