//! Reads and writes table data: logs, Parquet files and their indexes.
//!
//! New rows go to the write-optimized store ([`wos`]), which has one log per streamlet. Compaction converts them to the
//! read-optimized store ([`ros`]), where each Parquet file has an [`index`] beside it. [`versions`] finds the rows that
//! a newer version of their primary key has replaced.
//!
//! Logs and files are kept in a [`Store`], which is a local directory or a bucket. They are read and written through
//! the table's [`Layout`], which maps its current columns to the stored ones and holds its encryption key, if it has
//! one. The store also holds the catalog's [`Journal`], and can be copied to [`Backups`]. All data is verified against a checksum when it is read. `docs/formats.md` describes the bytes.

mod backup;
mod columns;
mod encryption;
pub mod index;
mod journal;
pub mod ros;
mod schema;
mod store;
pub mod usage;
pub mod versions;
pub mod wos;

use std::sync::Arc;

pub use backup::{BackupOptions, BackupReport, Backups};
pub use columns::Encoded;
use columns::cache::ColumnCache;
use eddyline_api::Result;
use eddyline_catalog::{Garbage, Table, TableState};
pub use encryption::keyring::Keyring;
pub use encryption::text::TextKey;
pub use journal::Journal;
pub use schema::expiry::Expiry;
pub use schema::hints;
pub use schema::layout::{Column, Hint, Layout, PrimaryKey, Projection, SchemaKey, encode_fill};
pub use schema::types::{arrow_field, arrow_type, batch_bytes, is_json, is_uuid};
pub use store::meter::Meter;
use store::paths;
pub use store::paths::parquet as parquet_path;
pub use store::{Store, create_directories, patiently};

/// The memory that converting a row needs in addition to its values: its stream id, its offset and its sort position.
pub const ROW_OVERHEAD_BYTES: u64 = 32;
const MAX_STORED_CACHE_BYTES: u64 = 512 << 20;

/// A store with its encryption keys and caches. Clones share them.
#[derive(Clone)]
pub struct Storage {
    pub store: Store,
    pub keys: Keyring,
    pub log: Arc<wos::Log>,
    pub files: Arc<ros::Files>,
}

impl Storage {
    /// `cache_bytes` is the memory for all caches. A quarter of it goes to the logs' entries and blocks, and a quarter
    /// to the files' indexes, each up to `MAX_STORED_CACHE_BYTES`. The column cache gets the rest.
    pub fn new(store: Store, keys: Keyring, cache_bytes: u64, disk: Option<&ros::DiskCacheConfig>) -> Result<Self> {
        let quarter = (cache_bytes / 4).min(MAX_STORED_CACHE_BYTES);
        let columns = Arc::new(ColumnCache::new(cache_bytes - 2 * quarter));
        let log = Arc::new(wos::Log::new(store.clone(), quarter, columns.clone()));
        let files = Arc::new(ros::Files::new(store.clone(), quarter, columns, disk)?);
        Ok(Self { store, keys, log, files })
    }

    /// Builds the table's layout. Fails if the table is encrypted and this node lacks its key.
    pub async fn layout(&self, table: &Table) -> Result<Arc<Layout>> {
        Layout::new(table, &[], self.keys.data_key(table).await?).map(Arc::new)
    }

    /// The layout for whoever writes files. It also has the dropped columns that can still be brought back.
    pub async fn layout_for_writing(&self, state: &TableState) -> Result<Arc<Layout>> {
        Layout::new(&state.table, &state.spec_changes, self.keys.data_key(&state.table).await?).map(Arc::new)
    }

    /// Deletes a retired file or fragment from the store. Idempotent.
    pub async fn delete(&self, garbage: &Garbage) -> Result<()> {
        match *garbage {
            Garbage::File { table, file } => {
                self.store.delete(vec![paths::parquet(table, file), paths::index(table, file)]).await
            }
            Garbage::Entries { table, streamlet, ref entries } => {
                self.store.delete_entries(wos::LogId { table, streamlet }, entries.clone()).await
            }
        }
    }
}

/// A number that orders byte strings as they do themselves, except that it may tie.
fn first_bytes(bytes: &[u8]) -> u64 {
    let padded = || std::array::from_fn(|position| bytes.get(position).copied().unwrap_or_default());
    u64::from_be_bytes(bytes.first_chunk().copied().unwrap_or_else(padded))
}

#[cfg(test)]
mod tests;
