//! Creating, changing and dropping tables.

use eddyline_api::{Error, Result, TableSpec, fold_case};
use serde::{Deserialize, Serialize};

use crate::database::Transaction;
use crate::database::{Row, Value, first_row, unreadable, values};
use crate::garbage::{retire_files, retire_fragments};
use crate::leases::end_lease;
use crate::views::{check_is_no, lock_names};
use crate::{Catalog, TableId, Verdict};

/// What storage needs to know about a column beyond its spec.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredColumn {
    /// Logs and files refer to the column by this id.
    pub id: u32,
    /// The value for rows written before the column was added, encoded by the storage crate. `None` means NULL.
    pub fill: Option<String>,
}

/// Everything that a PUT of the table sets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub spec: TableSpec,
    /// One for each of the spec's columns, in the same order.
    pub columns: Vec<StoredColumn>,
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
    /// A drop has begun. Users no longer see the table, but its name stays taken until its streamlets are sealed and
    /// `finish_drop` has run.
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
        let definition = TableDefinition {
            spec,
            columns: columns.map_err(|error| unreadable("stored_columns", error))?,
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

    fn values(&self) -> Result<Vec<Value>> {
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

    pub async fn dropping_tables(&self) -> Result<Vec<TableId>> {
        let rows = self.database.rows("SELECT id FROM tables WHERE dropping = 1", values![]).await?;
        rows.iter().map(|row| row.get("id")).collect()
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
    pub async fn update_table(&self, old: &Table, definition: &TableDefinition) -> Result<Verdict> {
        let Some(mut transaction) = self.database.write_table(old.id).await? else { return Ok(Verdict::Outdated) };
        let verdict = redefine(&mut transaction, old, definition).await?;
        transaction.commit().await.map(|()| verdict)
    }

    /// Hides the table, and refuses new streamlets for it. The caller must then seal the table's open streamlets and
    /// call `finish_drop`.
    pub async fn begin_drop(&self, table: TableId) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(()) };
        transaction.execute("UPDATE tables SET dropping = 1 WHERE id = $1", values![table]).await?;
        transaction.commit().await
    }

    /// Retires all files and fragments of a table that is being dropped, deletes its metadata, and frees its name.
    pub async fn finish_drop(&self, table: TableId) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(()) };
        let sql = "SELECT id FROM tables WHERE id = $1 AND dropping = 1 \
                   AND NOT EXISTS (SELECT 1 FROM streamlets WHERE table_id = $1)";
        if transaction.row(sql, values![table]).await?.is_none() {
            return Err(Error::unavailable("the table's writers are not fenced yet; retry"));
        }
        for lease in transaction.rows("SELECT id FROM leases WHERE table_id = $1", values![table]).await? {
            end_lease(&mut transaction, table, lease.get("id")?, 0).await?;
        }
        retire_fragments(&mut transaction, "table_id = $1", table.0).await?;
        retire_files(&mut transaction, "table_id = $1", table.0).await?;
        transaction.execute("DELETE FROM reads WHERE table_id = $1", values![table]).await?;
        transaction.execute("DELETE FROM streams WHERE table_id = $1", values![table]).await?;
        transaction.execute("DELETE FROM tables WHERE id = $1", values![table]).await?;
        transaction.commit().await
    }
}

pub(crate) async fn redefine(
    transaction: &mut Transaction,
    old: &Table,
    definition: &TableDefinition,
) -> Result<Verdict> {
    let mut values = definition.values()?;
    values.extend(values![old.id, old.spec_version]);
    let sql = "UPDATE tables SET spec = $1, stored_columns = $2, wrapped_key = $3, schema_version = $4, \
               spec_version = spec_version + 1 WHERE id = $5 AND spec_version = $6 AND dropping = 0";
    transaction.execute(sql, values).await.map(Verdict::of_rows)
}

pub(crate) async fn count_removed(transaction: &mut Transaction, table: TableId, rows: u64) -> Result<()> {
    let sql = "UPDATE tables SET removed_rows = removed_rows + $1 WHERE id = $2";
    transaction.execute(sql, values![rows, table]).await.map(drop)
}
