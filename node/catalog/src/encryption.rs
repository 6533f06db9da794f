//! Encrypts the values of an encrypted table that the catalog stores: defaults, checkpoints and the SQL of reads.

use std::sync::Arc;

use eddyline_api::{Error, Result};

use crate::database::{select, unreadable, values};
use crate::tables::redefine;
use crate::{Catalog, Read, Stream, StreamId, Table, TableDefinition, TableState};

/// Marks encrypted text. Catalog version 2 stored these values in clear, so text without it is read as it is.
pub const ENCRYPTED_PREFIX: &str = "\u{1}eddyline-encrypted:";

/// What a text is. Each purpose has a key of its own.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Defaults,
    Read,
    Checkpoint(StreamId),
}

/// Encrypts text with one table's data key.
pub trait TextCipher: Sync {
    /// The result starts with [`ENCRYPTED_PREFIX`].
    fn encrypt(&self, purpose: Purpose, text: &str) -> Result<String>;
    /// Text without [`ENCRYPTED_PREFIX`] is returned unchanged.
    fn decrypt(&self, purpose: Purpose, text: &str) -> Result<String>;
}

/// Each column's default and fill.
type Defaults = Vec<(Option<serde_json::Value>, Option<String>)>;

impl TableDefinition {
    /// Moves the defaults and fills into `encrypted_defaults`, unless they are there already.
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

    /// Whether the definition is incomplete without [`Self::decrypted`].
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

impl Catalog {
    /// The encrypted tables that still have values in clear, as catalog version 2 stored them.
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

    /// Encrypts whichever of the table's values are in clear. Safe to repeat.
    pub async fn encrypt_clear_values(&self, table: &Table, cipher: &dyn TextCipher) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table.id).await? else { return Ok(()) };
        if table.definition.encrypted_defaults.is_none() {
            // If another change came first, that one encrypted the defaults.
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
