//! The catalog: all of Eddyline's metadata, in SQLite or PostgreSQL. Both run the same SQL.
//!
//! A *stream* is a sequence of rows in a table. A server appends the rows of its streams to a *streamlet*, which is a
//! log of numbered *entries*. The writer groups entries into *fragments*, and reports each one when it closes. The
//! entries after the last closed fragment are the log's *tail*. A streamlet is *sealed* when its log ends; only its
//! fragments then remain in the catalog.
//!
//! A compaction job takes a *lease* on fragments or files, writes Parquet *files*, and *publishes* them in place of its
//! inputs. Files never change; a file's *mask* lists its removed rows and tombstones. Replaced objects are *retired*:
//! they are listed as garbage, and deleted from the store once no reader can need them.
//!
//! Fragments and files are *held* by a buffered or pending stream while its flush or commit still decides which of
//! their rows are visible. That stream is their *holder*.
//!
//! A table's *revision* is a counter that rises with each change to it, so one small read shows whether a cached state
//! is still current.
//!
//! The store holds a *journal* of the catalog's rows, from which a lost or rolled-back catalog is *mended*.
//!
//! Each change is one transaction, durable on return. A change to a table's streamlets, fragments or files first locks
//! that table's row in `tables`, so such changes are serialized. After an `unavailable` error, the change may or may
//! not have happened.

mod audit;
mod backlog;
mod backups;
mod cipher;
mod columns;
mod database;
mod drops;
mod encryption;
mod files;
mod fragments;
mod garbage;
mod identity;
mod ids;
mod image;
mod journal;
mod leases;
pub mod link;
mod managers;
mod mend;
mod mutations;
mod publish;
mod reads;
pub mod record;
mod servers;
mod state;
mod streamlets;
mod streams;
mod tables;
mod views;

use std::path::Path;
use std::sync::Arc;

pub use audit::Audit;
pub use backlog::{Backlog, Lag, TableSize};
pub use backups::{Contents, Stored};
pub use cipher::{ENCRYPTED_PREFIX, Purpose, TextCipher};
pub use columns::StoredColumn;
use database::{Database, first_row};
use eddyline_api::{Error, Result};
pub use files::{File, Mask};
pub use fragments::Fragment;
pub use garbage::{Garbage, Object, Retired};
pub use identity::CatalogIdentity;
pub use ids::{FileId, LeaseId, MutationId, ServerId, StreamId, StreamletId, TableId};
pub use image::Image;
pub use journal::{Confirmation, EntryKind, JournalEntry, JournalState};
pub use leases::{Inputs, Lease, LockState};
pub use mutations::{Author, DroppedColumn, Mutation, MutationKind, SpecChange};
pub use publish::{JobOutput, Undone};
pub use reads::Read;
pub use servers::{Heartbeat, Server};
pub use state::{FileTotals, TableState};
pub use streamlets::{ClosedFragment, Progress, Streamlet};
pub use streams::{Attempt, Position, Stream};
pub use tables::{Table, TableDefinition, TableVersion, TablesDigest};
pub use views::{View, ViewColumn, ViewDefinition};

/// The outcome of a conditional change, which applies only if what the caller read earlier is still current.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Applied,
    /// What the caller read is stale, and nothing was changed.
    Outdated,
}

impl Verdict {
    /// The verdict of a conditional statement, from the number of rows that it changed.
    fn of_rows(changed: u64) -> Self {
        if changed == 1 { Self::Applied } else { Self::Outdated }
    }
}

/// A handle on the catalog. Clones share its connections.
#[derive(Clone)]
pub struct Catalog {
    database: Database,
}

impl Catalog {
    /// Opens or creates the SQLite catalog at `path`.
    pub async fn open_sqlite(path: &Path) -> Result<Self> {
        Self::migrated(Database::sqlite(path)?).await
    }

    /// Connects to PostgreSQL, and creates or upgrades the catalog's tables. Opens at most `connections` connections; a
    /// value below 3 counts as 3.
    pub async fn open_postgres(url: &str, connections: usize) -> Result<Self> {
        Self::migrated(Database::postgres(url, connections)?).await
    }

    async fn migrated(mut database: Database) -> Result<Self> {
        identity::migrate(&database).await?;
        database.gate = Some(Arc::default());
        Ok(Self { database })
    }

    /// Milliseconds since 1970 on the database's clock, which is the shared clock of all nodes.
    pub async fn now(&self) -> Result<u64> {
        self.database.now().await
    }

    /// Empties SQLite's write-ahead log, to erase the old versions of deleted and changed catalog rows. Does nothing on
    /// PostgreSQL.
    pub async fn scrub(&self) -> Result<()> {
        if !self.database.dialect.is_embedded {
            return Ok(());
        }
        match first_row(self.database.maintain("PRAGMA wal_checkpoint(TRUNCATE)").await?)?.get("busy")? {
            true => Err(Error::unavailable("a reader holds on to the catalog's log")),
            false => Ok(()),
        }
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

#[cfg(test)]
mod tests;
