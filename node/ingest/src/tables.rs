//! Creating, evolving and dropping tables.

use std::sync::Arc;

use eddyline_api::{BadRows, ColumnSpec, ColumnType, Error, Result, TableSpec, check_table_name, fold_case};
use eddyline_catalog::{StoredColumn, Table, TableDefinition, TableId};
use eddyline_storage::encode_fill;

use crate::StreamServer;
use crate::input::default_value;
use crate::routing::{MAX_ATTEMPTS, keeps_changing};

const REJECTED_COLUMNS: [(&str, ColumnType); 4] = [
    ("at", ColumnType::Timestamp),
    ("reason", ColumnType::String),
    ("column", ColumnType::String),
    ("raw", ColumnType::String),
];

pub fn rejected_table_name(table: &str) -> String {
    format!("{table}_rejected")
}

impl StreamServer {
    /// The table as the catalog has it now.
    pub async fn table(&self, name: &str) -> Result<Arc<Table>> {
        let Some(table) = self.catalog.table(name).await?.filter(|table| !table.dropping) else {
            self.tables.remove(&fold_case(name));
            return Err(Error::table_not_found(name));
        };
        let table = Arc::new(table);
        self.tables.insert(fold_case(name), table.clone());
        Ok(table)
    }

    /// Creates or evolves the table. Once this returns, no server writes under an earlier spec.
    pub async fn put_table(&self, name: &str, spec: TableSpec) -> Result<()> {
        check_table_name(name)?;
        spec.validate()?;
        spec.columns.iter().try_for_each(|column| default_value(column).map(drop))?;
        if spec.input.bad_rows == BadRows::Divert {
            if let Some(old) = self.catalog.table(name).await?.filter(|old| !old.dropping) {
                old.definition.spec.check_evolves_to(&spec)?;
            }
            self.put_rejected_table(name, &spec).await?;
        }
        self.define(name, spec).await
    }

    /// The bad rows of an encrypted table are encrypted with the same key. What a user added to the table stays.
    pub(crate) async fn put_rejected_table(&self, table: &str, table_spec: &TableSpec) -> Result<()> {
        let name = rejected_table_name(table);
        check_table_name(&name)?;
        let existing = self.catalog.table(&name).await?.filter(|table| !table.dropping);
        let columns = REJECTED_COLUMNS.map(|(name, column_type)| ColumnSpec::new(name, column_type));
        let mut spec = existing.map_or_else(|| TableSpec::new(columns.to_vec()), |table| table.definition.spec);
        let context = format!("badRows: divert needs the table {name:?}");
        TableSpec::new(columns.to_vec())
            .check_evolves_to(&TableSpec::new(spec.columns.clone()))
            .map_err(|error| error.within(&context))?;
        if table_spec.encryption.is_some() {
            spec.encryption.clone_from(&table_spec.encryption);
        }
        self.define(&name, spec).await.map_err(|error| error.within(&context))
    }

    async fn define(&self, name: &str, spec: TableSpec) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            match self.catalog.table(name).await? {
                Some(table) if table.dropping => self.finish_drop(table.id).await?,
                Some(table) if table.definition.spec == spec => {
                    return self.seal_where(|old| old.table == table.id && old.spec_version < table.spec_version).await;
                }
                Some(table) => {
                    self.catalog.update_table(&table, &self.evolved(&table, spec.clone()).await?).await?;
                }
                None => {
                    let id = TableId(self.catalog.new_id().await?);
                    self.catalog.create_table(id, name, &self.first_definition(id, spec.clone()).await?).await?;
                }
            }
        }
        Err(keeps_changing())
    }

    async fn first_definition(&self, id: TableId, spec: TableSpec) -> Result<TableDefinition> {
        let wrapped_key = match &spec.encryption {
            Some(encryption) => Some(self.storage.keys.create(id, &encryption.key).await?),
            None => None,
        };
        let columns = (0..spec.columns.len() as u32).map(|id| StoredColumn { id, fill: None }).collect();
        Ok(TableDefinition { spec, columns, schema_version: 1, wrapped_key })
    }

    async fn evolved(&self, table: &Table, spec: TableSpec) -> Result<TableDefinition> {
        let old = &table.definition;
        old.spec.check_evolves_to(&spec)?;
        // Columns are never removed, so their count is an id that was never used.
        let (mut columns, mut next_id) = (Vec::new(), old.columns.len() as u32);
        for column in &spec.columns {
            columns.push(match old.spec.position(&column.name) {
                Some(position) => old.columns[position].clone(),
                None => {
                    next_id += 1;
                    StoredColumn { id: next_id - 1, fill: default_value(column)?.map(encode_fill).transpose()? }
                }
            });
        }
        let wrapped_key = match &spec.encryption {
            Some(new) if spec.encryption != old.spec.encryption => {
                Some(self.storage.keys.rewrap(table, &new.key).await?)
            }
            _ => old.wrapped_key.clone(),
        };
        let schema_version = old.schema_version + u64::from(spec.columns != old.spec.columns);
        Ok(TableDefinition { spec, columns, schema_version, wrapped_key })
    }

    pub async fn drop_table(&self, name: &str) -> Result<Table> {
        let table = self.catalog.table(name).await?.ok_or_else(|| Error::table_not_found(name))?;
        self.catalog.begin_drop(table.id).await?;
        self.finish_drop(table.id).await.map(|()| table)
    }

    pub(crate) async fn finish_drop(&self, table: TableId) -> Result<()> {
        self.seal_where(|streamlet| streamlet.table == table).await?;
        self.catalog.finish_drop(table).await
    }
}
