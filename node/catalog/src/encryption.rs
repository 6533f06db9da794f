//! Encrypts the user data that the catalog stores for an encrypted table: column defaults, checkpoints, and the SQL of
//! bulk reads, views and mutations.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use eddyline_api::{Error, Result};

use crate::database::{Row, Transaction, Value, select, unreadable, values};
use crate::tables::redefine;
use crate::{
    Catalog, ENCRYPTED_PREFIX, Purpose, Read, Stream, Table, TableDefinition, TableId, TableState, TextCipher,
};

/// Each column's `ColumnSpec::default` and [`StoredColumn::fill`](crate::StoredColumn::fill).
type Defaults = Vec<(Option<serde_json::Value>, Option<String>)>;

impl TableDefinition {
    /// Encrypts each column's `default` and `fill`, and moves them into `encrypted_defaults`. Does nothing if
    /// `encrypted_defaults` is already set.
    pub fn encrypted(mut self, cipher: &dyn TextCipher) -> Result<Self> {
        if self.encrypted_defaults.is_none() {
            let columns = self.spec.columns.iter_mut().zip(&mut self.columns);
            let defaults: Defaults =
                columns.map(|(column, stored)| (column.default.take(), stored.fill.take())).collect();
            self.encrypted_defaults = Some(match defaults.iter().all(|column| *column == (None, None)) {
                true => String::new(),
                false => {
                    cipher.encrypt(Purpose::Defaults, &serde_json::to_string(&defaults).map_err(Error::internal)?)?
                }
            });
        }
        Ok(self)
    }

    /// Whether some column's `default` or `fill` is encrypted, so that [`Self::decrypted`] is needed to restore it.
    pub fn needs_key(&self) -> bool {
        self.encrypted_defaults.as_ref().is_some_and(|defaults| !defaults.is_empty())
    }

    /// Undoes [`Self::encrypted`].
    pub fn decrypted(mut self, cipher: &dyn TextCipher) -> Result<Self> {
        if let Some(text) = self.encrypted_defaults.take().filter(|text| !text.is_empty()) {
            let defaults = serde_json::from_str(&cipher.decrypt(Purpose::Defaults, &text)?);
            let defaults: Defaults = defaults.map_err(|error| unreadable("a table's defaults", error))?;
            for ((column, stored), values) in self.spec.columns.iter_mut().zip(&mut self.columns).zip(defaults) {
                (column.default, stored.fill) = values;
            }
        }
        Ok(self)
    }
}

impl Read {
    /// The read with its SQL and its table's defaults encrypted.
    pub fn encrypted(&self, cipher: &dyn TextCipher) -> Result<Self> {
        let TableState { table, files, fragments, .. } = &*self.state;
        let table = Table { definition: table.definition.clone().encrypted(cipher)?, ..table.clone() };
        let sql = cipher.encrypt(Purpose::Read, &cipher.decrypt(Purpose::Read, &self.sql)?)?;
        Ok(Self { state: Arc::new(TableState::frozen(table, files.clone(), fragments.clone())), sql, ..*self })
    }
}

/// Stands in for the key of a table whose values are still in clear. What it writes cannot be decrypted.
struct Withheld;

impl TextCipher for Withheld {
    fn encrypt(&self, _: Purpose, _: &str) -> Result<String> {
        Ok(ENCRYPTED_PREFIX.to_owned())
    }

    fn decrypt(&self, _: Purpose, _: &str) -> Result<String> {
        Err(Error::internal("a withheld value cannot be decrypted"))
    }
}

pub(crate) async fn encrypted_tables(transaction: &mut Transaction) -> Result<HashSet<TableId>> {
    let rows = transaction.rows("SELECT id FROM tables WHERE wrapped_key IS NOT NULL", values![]).await?;
    rows.iter().map(|row| row.get("id")).collect()
}

/// What to copy out of the catalog in place of those values of a row that should be encrypted and are not yet. Once a
/// node that has the key encrypts them, the row is copied again.
pub(crate) fn withheld_values(
    relation: &str,
    row: &Row,
    encrypted: &HashSet<TableId>,
) -> Result<HashMap<&'static str, Value>> {
    let mut withheld = HashMap::new();
    if relation == "tables" && row.optional::<Vec<u8>>("wrapped_key")?.is_some() {
        let definition = Table::from_row(row)?.definition.encrypted(&Withheld)?;
        withheld.extend(["spec", "stored_columns"].into_iter().zip(definition.values()?));
    } else if relation == "streams" && encrypted.contains(&row.get("table_id")?) {
        let clear = Stream::from_row(row)?.position.checkpoint.filter(|text| !text.starts_with(ENCRYPTED_PREFIX));
        withheld.extend(clear.map(|_| ("last_checkpoint", Value::Bytes(Some(ENCRYPTED_PREFIX.into())))));
    }
    Ok(withheld)
}

impl Catalog {
    /// The encrypted tables whose column defaults or checkpoints are still unencrypted, as version 2 of the catalog's
    /// format stored them.
    pub async fn tables_with_clear_values(&self) -> Result<Vec<Table>> {
        let sql = "SELECT *, (SELECT COUNT(*) FROM streams WHERE table_id = tables.id \
                   AND substr(last_checkpoint, 1, length($1)) <> $1) AS clear_checkpoints \
                   FROM tables WHERE wrapped_key IS NOT NULL AND dropping = 0";
        let mut tables = Vec::new();
        for row in self.database.rows(sql, values![Some(ENCRYPTED_PREFIX.as_bytes().to_vec())]).await? {
            let table = Table::from_row(&row)?;
            if table.definition.encrypted_defaults.is_none() || row.get("clear_checkpoints")? {
                tables.push(table);
            }
        }
        Ok(tables)
    }

    /// Encrypts those of the table's column defaults, checkpoints and bulk reads that are still unencrypted. Safe to
    /// repeat.
    pub async fn encrypt_clear_values(&self, table: &Table, cipher: &dyn TextCipher) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table.id).await? else { return Ok(()) };
        if table.definition.encrypted_defaults.is_none() {
            // `redefine` returns `Outdated` if someone else has changed the definition meanwhile. That result can be
            // ignored, because every change to the definition also encrypts the defaults.
            redefine(&mut transaction, table, &table.definition.clone().encrypted(cipher)?).await?;
        }
        let sql = "SELECT * FROM streams WHERE table_id = $1";
        for Stream { id, position, .. } in select(&mut transaction, sql, table.id, Stream::from_row).await? {
            if let Some(clear) = position.checkpoint.filter(|text| !text.starts_with(ENCRYPTED_PREFIX)) {
                let values = values![Some(cipher.encrypt(Purpose::Checkpoint(id), &clear)?.into_bytes()), id];
                transaction.execute("UPDATE streams SET last_checkpoint = $1 WHERE id = $2", values).await?;
            }
        }
        for row in transaction.rows("SELECT id, record FROM reads WHERE table_id = $1", values![table.id]).await? {
            let read = Read::decode(&row.get::<Vec<u8>>("record")?, table.clone())?.encrypted(cipher)?;
            let values = values![Some(read.encode()?), row.get::<String>("id")?];
            transaction.execute("UPDATE reads SET record = $1 WHERE id = $2", values).await?;
        }
        transaction.commit().await
    }
}
