//! The stream metadata service: which tables, streams, streamlets, fragments and files exist, which server
//! writes what, and which objects are garbage. It runs the same SQL on SQLite and PostgreSQL.
//!
//! Each method is one transaction, durable on return. Changes under a table take that table's lock first, so
//! they are serial. After an `unavailable` error a change may or may not have happened.

mod audit;
mod backlog;
mod database;
mod files;
mod garbage;
mod identity;
mod ids;
mod leases;
pub mod link;
mod publish;
mod reads;
mod record;
mod servers;
mod snapshot;
mod streamlets;
mod streams;
mod tables;

use std::path::Path;

pub use audit::Audit;
pub use backlog::Backlog;
use database::Database;
use eddyline_api::Result;
pub use files::{File, Mask};
pub use garbage::{Garbage, Retired};
pub use identity::Identity;
pub use ids::{FileId, LeaseId, ServerId, StreamId, StreamletId, TableId};
pub use leases::{Inputs, Lease};
pub use publish::Outcome;
pub use reads::Read;
pub use servers::{Heartbeat, Server};
pub use snapshot::{Fragment, Snapshot};
pub use streamlets::{ClosedFragment, Progress, Streamlet};
pub use streams::{Attempt, Position, Stream};
pub use tables::{StoredColumn, Table, TableDefinition, TableVersion, TablesDigest};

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

    /// Milliseconds since 1970 on the database's clock, which all nodes go by.
    pub async fn now(&self) -> Result<u64> {
        self.database.now().await
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

#[cfg(test)]
mod tests;
