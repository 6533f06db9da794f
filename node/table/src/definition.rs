//! Creating and evolving tables.

use eddyline_api::{Result, TableSpec};
use eddyline_catalog::{StoredColumn, Table, TableDefinition, TableId, Verdict};
use eddyline_formats::decode::default_value;
use eddyline_storage::encode_fill;

use crate::{MAX_ATTEMPTS, Tables, keeps_changing};

/// The outcome of [`Tables::define`].
pub enum Defined {
    /// The table now has the requested spec. Logs that were opened under an earlier spec may still be open.
    Done(Box<Table>),
    /// A table of that name is being dropped. Finish the drop, and try again.
    Dropping(TableId),
}

/// Validates a spec, including its column defaults. Does not check that an existing table can evolve to it.
pub fn check_spec(spec: &TableSpec) -> Result<()> {
    spec.validate()?;
    spec.columns.iter().try_for_each(|column| default_value(column).map(drop))
}

impl Tables {
    /// Creates the table, or evolves it to `spec`. Safe to repeat.
    pub async fn define(&self, name: &str, spec: &TableSpec) -> Result<Defined> {
        // After creating or updating the table, loop again to read the result back. The write does nothing if another
        // request changed the table first, and in that case the next iteration tries again.
        for _ in 0..MAX_ATTEMPTS {
            let keys = &self.storage.keys;
            let Some(table) = self.catalog.table(name).await? else {
                self.create(name, spec).await?;
                continue;
            };
            if table.dropping {
                return Ok(Defined::Dropping(table.id));
            }
            let table = keys.decrypted(table).await?;
            if table.definition.spec == *spec {
                return Ok(Defined::Done(Box::new(table)));
            }
            self.evolve(&table, spec).await?;
        }
        Err(keeps_changing())
    }

    /// Returns the new table's id, or `None` if another table has the name, even one that is being dropped.
    pub async fn create(&self, name: &str, spec: &TableSpec) -> Result<Option<TableId>> {
        let id = TableId(self.catalog.new_id().await?);
        let definition = self.storage.keys.encrypted(id, name, self.first_definition(id, spec.clone()).await?).await?;
        Ok((self.catalog.create_table(id, name, &definition).await? == Verdict::Applied).then_some(id))
    }

    /// Gives `table` a new spec, unless it has changed since it was read. Its defaults must be decrypted.
    pub async fn evolve(&self, table: &Table, spec: &TableSpec) -> Result<Verdict> {
        let definition = self.evolved(table, spec.clone()).await?;
        self.catalog.update_table(table, &self.storage.keys.encrypted(table.id, &table.name, definition).await?).await
    }

    async fn first_definition(&self, id: TableId, spec: TableSpec) -> Result<TableDefinition> {
        let wrapped_key = match &spec.encryption {
            Some(encryption) => Some(self.storage.keys.create(id, &encryption.key).await?),
            None => None,
        };
        let columns = (0..spec.columns.len() as u32).map(|id| StoredColumn { id, fill: None }).collect();
        Ok(TableDefinition { spec, columns, schema_version: 1, wrapped_key, encrypted_defaults: None })
    }

    async fn evolved(&self, table: &Table, spec: TableSpec) -> Result<TableDefinition> {
        let old = &table.definition;
        old.spec.check_evolves_to(&spec)?;
        // Columns are never removed, so the number of columns is the first unused id.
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
        Ok(TableDefinition { spec, columns, schema_version, wrapped_key, encrypted_defaults: None })
    }
}
