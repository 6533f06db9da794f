//! Creating and changing tables.

use eddyline_api::{Error, Result, TableSpec, fold_case};
use serde::{Deserialize, Serialize};

use crate::database::Transaction;
use crate::database::{Row, Value, first_row, unreadable, values};
use crate::views::{check_is_no, lock_names};
use crate::{Catalog, Mutation, StoredColumn, TableId, Verdict, mutations};

/// Everything that a PUT of the table sets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub spec: TableSpec,
    /// One for each of the spec's columns, in the same order.
    pub columns: Vec<StoredColumn>,
    /// Above the id of every column that the table has had, so that a new column never gets a dropped one's values.
    pub next_column_id: u32,
    pub schema_version: u64,
    /// The table's data key, encrypted with the user's key.
    pub wrapped_key: Option<Vec<u8>>,
    /// The columns' `default` and `fill` values, encrypted. While this is `Some`, those fields are `None` in `spec` and
    /// `columns`. An empty string means that no column has either value.
    pub encrypted_defaults: Option<String>,
}

/// The key under which `encrypted_defaults` is stored in the spec's JSON. It is stored there on purpose: a release too
/// old to decrypt the defaults refuses a spec with this unknown key, instead of using the table without its defaults.
const ENCRYPTED_DEFAULTS: &str = "encryptedDefaults";

/// Parses a stored spec. Also returns its `encrypted_defaults`.
pub(crate) fn parse_spec(text: &str) -> serde_json::Result<(TableSpec, Option<String>)> {
    let mut members: serde_json::Map<_, _> = serde_json::from_str(text)?;
    let encrypted_defaults = members.remove(ENCRYPTED_DEFAULTS).map(serde_json::from_value).transpose()?;
    Ok((serde_json::from_value(members.into())?, encrypted_defaults))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: TableId,
    pub name: String,
    pub definition: TableDefinition,
    /// Grows with each change of `definition`. All rows of a streamlet are written under the same version.
    pub spec_version: u64,
    /// Users no longer see the table, but its name stays taken until its streamlets are sealed and `finish_drop` has
    /// run. The stored value is 1 until then, and 2 for a dropped table that can still be brought back.
    pub dropping: bool,
}

/// A table's id and revision. The pair differs after any change to the table, and after the table is dropped and
/// recreated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TableVersion(TableId, u64);

/// The sum of all tables' ids, and the sum of their revisions. The digest changes when any table is created, changed or
/// dropped, unless creations and drops happen to cancel out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TablesDigest {
    ids: u64,
    revisions: u64,
}

impl Table {
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        let name: String = row.get("name")?;
        let (spec, encrypted_defaults) = parse_spec(&row.get::<String>("spec")?).map_err(|error| {
            Error::unavailable(format!("table {name:?} has a spec that this release cannot read ({error}); upgrade it"))
        })?;
        let columns = serde_json::from_str(&row.get::<String>("stored_columns")?);
        let columns: Vec<StoredColumn> = columns.map_err(|error| unreadable("stored_columns", error))?;
        let definition = TableDefinition {
            spec,
            next_column_id: row.get::<u64>("next_column_id")?.max(columns.len() as u64) as u32,
            columns,
            schema_version: row.get("schema_version")?,
            wrapped_key: row.optional("wrapped_key")?,
            encrypted_defaults,
        };
        let (spec_version, dropping) = (row.get("spec_version")?, row.get("dropping")?);
        Ok(Self { id: row.get("id")?, name, definition, spec_version, dropping })
    }
}

impl TableDefinition {
    /// The spec as it is stored.
    pub(crate) fn spec_text(&self) -> Result<String> {
        let mut spec = serde_json::to_value(&self.spec).map_err(Error::internal)?;
        if let Some(defaults) = &self.encrypted_defaults {
            spec[ENCRYPTED_DEFAULTS] = defaults.as_str().into();
        }
        Ok(spec.to_string())
    }

    pub(crate) fn values(&self) -> Result<Vec<Value>> {
        let columns = serde_json::to_string(&self.columns).map_err(Error::internal)?;
        Ok(values![self.spec_text()?, columns, self.wrapped_key.clone(), self.schema_version])
    }
}

impl Catalog {
    /// Looks up a table by name, ignoring case. Also finds a table that is being dropped.
    pub async fn table(&self, name: &str) -> Result<Option<Table>> {
        let rows = self.database.rows("SELECT * FROM tables WHERE folded_name = $1", values![fold_case(name)]).await?;
        rows.first().map(Table::from_row).transpose()
    }

    /// Also finds a table that is dropped, but can be brought back.
    pub async fn table_by_id(&self, id: TableId) -> Result<Option<Table>> {
        let rows = self.database.rows("SELECT * FROM tables WHERE id = $1", values![id]).await?;
        rows.first().map(Table::from_row).transpose()
    }

    /// The name and version of each table that is not being dropped, sorted by name.
    pub async fn table_versions(&self) -> Result<Vec<(String, TableVersion)>> {
        let sql = "SELECT name, id, revision FROM tables WHERE dropping = 0 ORDER BY folded_name";
        let rows = self.database.rows(sql, values![]).await?;
        rows.iter().map(|row| Ok((row.get("name")?, TableVersion(row.get("id")?, row.get("revision")?)))).collect()
    }

    /// The tables that are not being dropped, sorted by name.
    pub async fn tables(&self) -> Result<Vec<Table>> {
        let rows =
            self.database.rows("SELECT * FROM tables WHERE dropping = 0 ORDER BY folded_name", values![]).await?;
        rows.iter().map(Table::from_row).collect()
    }

    /// Lets a poller see whether any table has changed, at far less cost than `table_versions`.
    pub async fn tables_digest(&self) -> Result<TablesDigest> {
        let sql = "SELECT CAST(COALESCE(SUM(id), 0) AS BIGINT) AS ids, \
                   CAST(COALESCE(SUM(revision), 0) AS BIGINT) AS revisions FROM tables";
        let row = first_row(self.database.rows(sql, values![]).await?)?;
        Ok(TablesDigest { ids: row.get("ids")?, revisions: row.get("revisions")? })
    }

    /// Returns `Outdated` if another table has the name, and fails if a view has it.
    pub async fn create_table(&self, id: TableId, name: &str, definition: &TableDefinition) -> Result<Verdict> {
        let mut transaction = self.database.write().await?;
        lock_names(&mut transaction).await?;
        check_is_no(&mut transaction, "view", name).await?;
        let mut values = definition.values()?;
        values.extend(values![id, name, fold_case(name)]);
        let sql = "INSERT INTO tables (spec, stored_columns, wrapped_key, schema_version, id, name, folded_name, \
                   spec_version) VALUES ($1, $2, $3, $4, $5, $6, $7, 1) ON CONFLICT DO NOTHING";
        let verdict = Verdict::of_rows(transaction.execute(sql, values).await?);
        transaction.commit().await.map(|()| verdict)
    }

    /// Replaces the definition. Returns `Outdated` if it has changed since `old` was read, or if a drop has begun.
    /// `mutation` says how to undo the change, if it loses something.
    pub async fn update_table(
        &self,
        old: &Table,
        definition: &TableDefinition,
        mutation: Option<&Mutation>,
    ) -> Result<Verdict> {
        let Some(mut transaction) = self.database.write_table(old.id).await? else { return Ok(Verdict::Outdated) };
        let verdict = redefine(&mut transaction, old, definition).await?;
        if let (Verdict::Applied, Some(mutation)) = (verdict, mutation) {
            mutations::record(&mut transaction, mutation, &definition.spec).await?;
        }
        transaction.commit().await.map(|()| verdict)
    }
}

pub(crate) async fn redefine(
    transaction: &mut Transaction,
    old: &Table,
    definition: &TableDefinition,
) -> Result<Verdict> {
    let mut values = definition.values()?;
    values.extend(values![old.id, old.spec_version, u64::from(definition.next_column_id)]);
    let sql = "UPDATE tables SET spec = $1, stored_columns = $2, wrapped_key = $3, schema_version = $4, \
               next_column_id = $7, spec_version = spec_version + 1 \
               WHERE id = $5 AND spec_version = $6 AND dropping = 0";
    let verdict = Verdict::of_rows(transaction.execute(sql, values).await?);
    if verdict == Verdict::Applied {
        mutations::shorten_windows(transaction, old.id, &definition.spec).await?;
    }
    Ok(verdict)
}

pub(crate) async fn count_removed(transaction: &mut Transaction, table: TableId, rows: u64) -> Result<()> {
    let sql = "UPDATE tables SET removed_rows = removed_rows + $1 WHERE id = $2";
    transaction.execute(sql, values![rows, table]).await.map(drop)
}
