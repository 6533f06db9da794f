//! Table definitions, and snapshots of the rows that a table holds.
//!
//! A *definition* is a table's spec, plus its column ids and, if the table is encrypted, its key in encrypted form.
//! [`Tables::define`] creates or evolves a definition. [`Tables`] also caches each table that it has read, so that an
//! append needs no catalog request.
//!
//! A [`Snapshot`] locates every visible row exactly once. The catalog lists the Parquet files and the closed log
//! fragments. The entries of an open log that follow its closed fragments are its *tail*, which is read from the log
//! itself.

mod definition;
mod follower;
mod snapshot;

use std::sync::Arc;

pub use definition::{Defined, check_spec};
use eddyline_api::{Error, Result, fold_case};
use eddyline_catalog::{Catalog, Table, TableState};
use eddyline_cluster::{Membership, Peers};
use eddyline_storage::Storage;
pub use follower::{Follower, Seen};
use quick_cache::sync::Cache;
pub use snapshot::{Snapshot, Tail};

const CACHED_TABLES: usize = 1_000;
/// The most attempts that a request makes while the table or a stream's writer keeps changing concurrently.
pub const MAX_ATTEMPTS: usize = 8;

/// The error for a request that has used up its [`MAX_ATTEMPTS`].
pub fn keeps_changing() -> Error {
    Error::unavailable("the table or the stream's writer keeps changing; retry")
}

/// Looks up, defines and takes snapshots of tables.
pub struct Tables {
    catalog: Catalog,
    storage: Storage,
    membership: Arc<Membership>,
    peers: Peers,
    /// `tables` and `states` are both keyed by the table's name in lower case.
    tables: Cache<String, Arc<Table>>,
    states: Cache<String, Arc<TableState>>,
}

impl Tables {
    pub fn new(catalog: Catalog, storage: Storage, membership: Arc<Membership>, peers: Peers) -> Self {
        Self {
            catalog,
            storage,
            membership,
            peers,
            tables: Cache::new(CACHED_TABLES),
            states: Cache::new(CACHED_TABLES),
        }
    }

    /// Reads the table from the catalog, decrypts its column defaults, and caches it. A table that is being dropped
    /// counts as not found.
    pub async fn get(&self, name: &str) -> Result<Arc<Table>> {
        let Some(table) = self.catalog.table(name).await?.filter(|table| !table.dropping) else {
            self.tables.remove(&fold_case(name));
            return Err(Error::table_not_found(name));
        };
        Ok(self.remember(self.storage.keys.decrypted(table).await?))
    }

    /// Caches `table`, whose column defaults must already be decrypted.
    pub fn remember(&self, table: Table) -> Arc<Table> {
        let table = Arc::new(table);
        self.tables.insert(fold_case(&table.name), table.clone());
        table
    }

    /// The table as [`Self::get`] or [`Self::remember`] last cached it, which may be stale.
    pub fn cached(&self, name: &str) -> Option<Arc<Table>> {
        self.tables.get(&fold_case(name))
    }
}
