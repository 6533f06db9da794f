//! Creating and evolving tables.

use eddyline_api::{Error, Result, Retention, TableSpec, sqlstate};
use eddyline_catalog::{
    Author, DroppedColumn, Mutation, SpecChange, StoredColumn, Table, TableDefinition, TableId, Verdict,
};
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
    pub async fn define(&self, name: &str, spec: &TableSpec, author: &Author) -> Result<Defined> {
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
            if table.definition.spec == spec.settled() {
                table.definition.spec.check_evolves_to(spec)?;
                return Ok(Defined::Done(Box::new(table)));
            }
            self.evolve(&table, spec, author).await?;
        }
        Err(keeps_changing())
    }

    /// Returns the new table's id, or `None` if another table has the name, even one that is being dropped.
    pub async fn create(&self, name: &str, spec: &TableSpec) -> Result<Option<TableId>> {
        let id = TableId(self.catalog.new_id().await?);
        let definition =
            self.storage.keys.encrypted(id, name, self.first_definition(id, spec.settled()).await?).await?;
        Ok((self.catalog.create_table(id, name, &definition).await? == Verdict::Applied).then_some(id))
    }

    /// Gives `table` a new spec, unless it has changed since it was read. Its defaults must be decrypted.
    pub async fn evolve(&self, table: &Table, spec: &TableSpec, author: &Author) -> Result<Verdict> {
        let (keys, definition) = (&self.storage.keys, self.evolved(table, spec).await?);
        let mutation = match Mutation::of_spec(table.id, author.clone(), &losses(&table.definition, &definition))? {
            Some(mutation) => Some(mutation.encrypted(keys.text_key(table).await?.as_ref())?),
            None => None,
        };
        let definition = keys.encrypted(table.id, &table.name, definition).await?;
        self.catalog.update_table(table, &definition, mutation.as_ref()).await
    }

    /// The definition that undoes a change of spec, as the catalog stores it. The defaults of `table` must be decrypted.
    pub async fn before(&self, table: &Table, mutation: &Mutation) -> Result<TableDefinition> {
        let (keys, mut definition) = (&self.storage.keys, table.definition.clone());
        let SpecChange { dropped, retention } = mutation.spec_change(keys.text_key(table).await?.as_ref())?;
        definition.schema_version += u64::from(!dropped.is_empty());
        for DroppedColumn { position, mut spec, stored, indexes } in dropped {
            if definition.spec.position(&spec.name).is_some() {
                let fault = format!("the table has a new column {:?}; rename or drop that first", spec.name);
                return Err(Error::sql(sqlstate::DUPLICATE_COLUMN, fault));
            }
            // The rows that were appended meanwhile have no value.
            spec.nullable = true;
            let position = position.min(definition.columns.len());
            definition.spec.columns.insert(position, spec);
            definition.columns.insert(position, stored);
            definition.spec.indexes.extend(indexes);
        }
        // A retention that was set anew since then stays.
        if let Some([before, _]) = retention.filter(|[_, after]| *after == retention_of(&table.definition)) {
            let named = |(id, period)| {
                let position = definition.columns.iter().position(|column| column.id == id)?;
                Some(Retention { column: definition.spec.columns[position].name.clone(), period })
            };
            definition.spec.retention = before.and_then(named);
        }
        check_spec(&definition.spec)?;
        keys.encrypted(table.id, &table.name, definition).await
    }

    async fn first_definition(&self, id: TableId, spec: TableSpec) -> Result<TableDefinition> {
        let wrapped_key = match &spec.encryption {
            Some(encryption) => Some(self.storage.keys.create(id, &encryption.key).await?),
            None => None,
        };
        let next_column_id = spec.columns.len() as u32;
        let columns = (0..next_column_id).map(|id| StoredColumn { id, fill: None }).collect();
        Ok(TableDefinition { spec, columns, next_column_id, schema_version: 1, wrapped_key, encrypted_defaults: None })
    }

    async fn evolved(&self, table: &Table, spec: &TableSpec) -> Result<TableDefinition> {
        let old = &table.definition;
        let (origins, spec) = (old.spec.origins(spec)?, spec.settled());
        let (mut columns, mut next_id) = (Vec::new(), old.next_column_id);
        for (column, origin) in spec.columns.iter().zip(origins) {
            columns.push(match origin {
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
        let schema_version = old.schema_version + u64::from(spec.columns != old.spec.columns || columns != old.columns);
        Ok(TableDefinition {
            spec,
            columns,
            next_column_id: next_id,
            schema_version,
            wrapped_key,
            encrypted_defaults: None,
        })
    }
}

/// The id of the retention's column, and its period.
fn retention_of(definition: &TableDefinition) -> Option<(u32, eddyline_api::Period)> {
    let Retention { column, period } = definition.spec.retention.as_ref()?;
    Some((definition.columns[definition.spec.position(column)?].id, *period))
}

/// What a table loses when `new` replaces `old`.
fn losses(old: &TableDefinition, new: &TableDefinition) -> SpecChange {
    let is_dropped = |position: &usize| new.columns.iter().all(|kept| kept.id != old.columns[*position].id);
    let describe = |position: usize| {
        let indexes = old.spec.indexes.iter().filter(|index| old.spec.position(&index.column) == Some(position));
        let (spec, stored) = (old.spec.columns[position].clone(), old.columns[position].clone());
        DroppedColumn { position, spec, stored, indexes: indexes.cloned().collect() }
    };
    let (before, after) = (retention_of(old), retention_of(new));
    let is_shorter = after
        .is_some_and(|after| before.is_none_or(|before| before.0 != after.0 || after.1.millis() < before.1.millis()));
    SpecChange {
        dropped: (0..old.columns.len()).filter(is_dropped).map(describe).collect(),
        retention: is_shorter.then_some([before, after]),
    }
}
