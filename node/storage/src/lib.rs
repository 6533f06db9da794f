//! The stored formats and the places that hold them. The write-optimized store ([`wos`]) is one log per
//! streamlet; the read-optimized store ([`ros`]) is Parquet with an index beside it. Both lie in a directory or a
//! bucket, both may be encrypted, and every byte read from either is checked against a checksum first.
//! `docs/formats.md` describes the bytes.

mod cipher;
pub mod hints;
mod keys;
mod layout;
pub mod marker;
mod meter;
mod paths;
pub mod ros;
mod store;
pub mod tokens;
mod types;
pub mod versions;
pub mod wos;

use std::sync::Arc;

use eddyline_api::Result;
use eddyline_catalog::{Garbage, Table};
pub use keys::Keyring;
pub use layout::{Column, Layout, PrimaryKey, Projection, encode_fill};
pub use meter::Meter;
pub use paths::parquet as parquet_path;
pub use store::{Store, create_directories};
pub use types::{arrow_field, arrow_type, batch_bytes, is_json};

/// What a row takes in memory beside its values while it is converted: its identity, and its place in the order.
pub const ROW_OVERHEAD_BYTES: u64 = 32;

/// A store with its keys and caches. Clones share them.
#[derive(Clone)]
pub struct Storage {
    pub store: Store,
    pub keys: Keyring,
    pub log: Arc<wos::Log>,
    pub files: Arc<ros::Files>,
}

impl Storage {
    /// `cache_bytes` is shared out between decoded log blocks and the files' indexes and pages.
    pub fn new(store: Store, keys: Keyring, cache_bytes: u64) -> Self {
        let log = Arc::new(wos::Log::new(store.clone(), cache_bytes / 2));
        let files = Arc::new(ros::Files::new(store.clone(), cache_bytes / 2));
        Self { store, keys, log, files }
    }

    /// Fails if the table is encrypted and this node lacks its key.
    pub async fn layout(&self, table: &Table) -> Result<Arc<Layout>> {
        Layout::new(table, self.keys.data_key(table).await?).map(Arc::new)
    }

    /// Safe to repeat.
    pub async fn delete(&self, garbage: &Garbage) -> Result<()> {
        match *garbage {
            Garbage::File { table, file } => {
                self.store.delete(vec![paths::parquet(table, file), paths::index(table, file)]).await
            }
            Garbage::Entries { table, streamlet, ref entries } => {
                self.log.delete(wos::LogId { table, streamlet }, entries.clone()).await
            }
        }
    }
}

#[cfg(test)]
mod tests;
