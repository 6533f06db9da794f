//! Loads the user's keys, and uses them to wrap (encrypt) and unwrap the data key that each encrypted table has.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Table, TableDefinition, TableId};

use crate::encryption::cipher::{KEY_BYTES, Key};
use crate::encryption::text::TextKey;

/// A directory with one file per key. A file is read each time it is needed, so changes take effect at once.
#[derive(Clone, Default)]
pub struct Keyring {
    directory: Option<PathBuf>,
}

fn key_error(name: &str, fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::KeyUnavailable, format!("the encryption key {name:?} {fault}"))
}

impl Keyring {
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory }
    }

    /// Generates the key for `table`'s data, and returns it encrypted with the user's key `name`.
    pub async fn create(&self, table: TableId, name: &str) -> Result<Vec<u8>> {
        self.wrap(table, name, &Key::random()?).await
    }

    /// Decrypts the table's data key with the user's current key, and returns it encrypted with the user's key `name`.
    pub async fn rewrap(&self, table: &Table, name: &str) -> Result<Vec<u8>> {
        let data_key = self.data_key(table).await?.ok_or_else(|| Error::internal("the table is not encrypted"))?;
        self.wrap(table.id, name, &data_key).await
    }

    /// The key that encrypts the table's column defaults, its streams' checkpoints and the SQL of its bulk reads.
    /// `None` if the table is not encrypted.
    pub async fn text_key(&self, table: &Table) -> Result<Option<TextKey>> {
        Ok(self.data_key(table).await?.map(TextKey))
    }

    /// Returns `table` with its column defaults decrypted. If no column has an encrypted default, this works even when
    /// the encryption key is unavailable.
    pub async fn decrypted(&self, table: Table) -> Result<Table> {
        let key = if table.definition.needs_key() { self.text_key(&table).await? } else { None };
        let definition = match key {
            Some(key) => table.definition.decrypted(&key)?,
            None => TableDefinition { encrypted_defaults: None, ..table.definition },
        };
        Ok(Table { definition, ..table })
    }

    /// Returns `definition` as the catalog stores it. For an encrypted table, that means with the column defaults
    /// encrypted.
    pub async fn encrypted(&self, id: TableId, name: &str, definition: TableDefinition) -> Result<TableDefinition> {
        let table = Table { id, name: name.to_owned(), definition, spec_version: 0, dropping: false };
        match self.text_key(&table).await? {
            Some(key) => table.definition.encrypted(&key),
            None => Ok(table.definition),
        }
    }

    pub(crate) async fn data_key(&self, table: &Table) -> Result<Option<Key>> {
        let Some(encryption) = &table.definition.spec.encryption else { return Ok(None) };
        let wrapped = table.definition.wrapped_key.as_deref().unwrap_or_default();
        let plain = self.user_key(&encryption.key).await?.cipher().decrypt(&table.id.0.to_le_bytes(), wrapped);
        let key = plain.and_then(|plain| plain.try_into().ok()).ok_or_else(|| {
            key_error(
                &encryption.key,
                format!("is not the one that encrypts table {:?}; put that one back", table.name),
            )
        })?;
        Ok(Some(Key(key)))
    }

    async fn wrap(&self, table: TableId, name: &str, data_key: &Key) -> Result<Vec<u8>> {
        self.user_key(name).await?.cipher().encrypt(&table.0.to_le_bytes(), &data_key.0)
    }

    async fn user_key(&self, name: &str) -> Result<Key> {
        let directory =
            self.directory.as_ref().ok_or_else(|| key_error(name, "is missing; start the node with --keys"))?;
        let text = tokio::fs::read(directory.join(name))
            .await
            .map_err(|error| key_error(name, format!("cannot be read from the --keys directory: {error}")))?;
        let key = STANDARD.decode(text.trim_ascii()).ok().and_then(|bytes| bytes.try_into().ok());
        key.map(Key).ok_or_else(|| key_error(name, format!("must be {KEY_BYTES} bytes in base64")))
    }
}
