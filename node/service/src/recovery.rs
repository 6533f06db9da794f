//! Restoring a backup, and rebuilding a lost catalog from its store. Neither needs a node.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use eddyline_api::ErrorCode;
use eddyline_compaction::verify_table;
use eddyline_storage::{Backups, Journal, Keyring};

use crate::Location;

/// What a catalog holds after a restore.
pub struct Recovered {
    pub tables: Vec<String>,
    /// The encrypted tables whose rows could not be read for lack of their key.
    pub unread: Vec<String>,
}

impl Location {
    /// Restores the backup `name` of `source`, or else its last, and verifies every table. Also returns that name.
    pub async fn restore(
        &self,
        source: &str,
        name: Option<&str>,
        keys: Option<PathBuf>,
    ) -> Result<(String, Recovered)> {
        let backup = Backups::open(source)?.pick(name).await?;
        let ((catalog, store), keys) = (self.open().await?, Keyring::new(keys));
        backup.copy_into(&store, &catalog).await?;
        let mut recovered = Recovered { tables: Vec::new(), unread: Vec::new() };
        for table in catalog.tables().await? {
            let name = table.name.clone();
            match verify_table(catalog.clone(), store.clone(), keys.clone(), table).await {
                Err(error) if error.code == ErrorCode::KeyUnavailable => recovered.unread.push(name.clone()),
                outcome => {
                    let problems = outcome?.problems.join("; ");
                    ensure!(problems.is_empty(), "the table {name} was damaged when it was backed up: {problems}");
                }
            }
            recovered.tables.push(name);
        }
        let name = backup.finish(&store, &catalog).await?;
        catalog.close().await;
        Ok((name, recovered))
    }

    /// Whether a node has used the store, or a restore into it has finished.
    pub async fn is_in_use(&self) -> Result<bool> {
        let (catalog, store) = self.open().await?;
        catalog.close().await;
        Ok(store.is_in_use().await?)
    }

    /// Rebuilds the store's catalog, and returns the names of its tables. Safe to repeat.
    pub async fn recover(&self) -> Result<Vec<String>> {
        let (catalog, store) = self.open().await?;
        Journal::recover(store, &catalog).await?;
        let tables = catalog.tables().await?.into_iter().map(|table| table.name).collect();
        catalog.close().await;
        Ok(tables)
    }
}
