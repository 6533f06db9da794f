//! The stream metadata service: which tables, streams, streamlets, fragments and files exist, which server
//! writes what, and which objects are garbage. It runs the same SQL on SQLite and PostgreSQL.
//!
//! Each method is one transaction, durable on return. Changes under a table take that table's lock first, so
//! they are serial. After an `unavailable` error a change may or may not have happened.

mod audit;
mod database;
mod garbage;
mod identity;
mod ids;
mod leases;
mod servers;
mod snapshot;
mod streamlets;
mod streams;
mod tables;

use std::path::Path;

pub use audit::Audit;
use database::Database;
use eddyline_api::Result;
pub use garbage::Garbage;
pub use identity::Identity;
pub use ids::{FileId, ServerId, StreamId, StreamletId, TableId};
pub use leases::{Backlog, FileSize, Inputs, Lease, NewFile};
pub use servers::{Heartbeat, Server};
pub use snapshot::{File, Fragment, Snapshot};
pub use streamlets::{ClosedFragment, Progress, Streamlet};
pub use streams::{Attempt, Position, Stream};
pub use tables::{StoredColumn, Table, TableDefinition};

/// A handle on the catalog. Clones share its connections.
#[derive(Clone)]
pub struct Catalog {
    database: Database,
}

impl Catalog {
    /// Opens or creates the SQLite catalog at `path`.
    pub async fn open_sqlite(path: &Path) -> Result<Self> {
        Self::migrated(Database::sqlite(path).await?).await
    }

    /// Connects to PostgreSQL, and creates or upgrades the catalog's tables.
    pub async fn open_postgres(url: &str) -> Result<Self> {
        Self::migrated(Database::postgres(url).await?).await
    }

    async fn migrated(database: Database) -> Result<Self> {
        identity::migrate(&database).await?;
        Ok(Self { database })
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

#[cfg(test)]
mod tests;
