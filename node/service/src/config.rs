//! A service's configuration, and the location of its catalog and store.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use eddyline_catalog::Catalog;
use eddyline_cluster::Role;
use eddyline_memory::Limits;
use eddyline_query::Spill;
use eddyline_storage::ros::DiskCacheConfig;
use eddyline_storage::{Store, create_directories};

/// Most fields mirror the `eddyline serve` flags of the same names, which the manual describes.
#[derive(Debug, Clone)]
pub struct Config {
    pub role: Role,
    /// Empty if the node has none.
    pub cluster_name: String,
    /// Where other nodes reach this one.
    pub url: String,
    pub settings_file: Option<PathBuf>,
    /// If `None`, every caller has all rights.
    pub tokens_file: Option<PathBuf>,
    pub keys_directory: Option<PathBuf>,
    pub spill: Spill,
    pub disk_cache: DiskCacheConfig,
    pub fragment_bytes: u64,
    pub fragment_age: Duration,
    pub idle_after: Duration,
    pub garbage_grace: Duration,
    pub server_timeout: Duration,
    /// The pause after a round of compaction that found nothing to do.
    pub compaction_poll: Duration,
    /// How many conversions may run at once. If this is 1, a second conversion may run while no merge is running.
    pub conversions: usize,
    pub max_body_bytes: u64,
    pub memory: Limits,
    pub max_backlog: u64,
    pub backlog_grace: Duration,
}

/// Where the catalog and the store are. Without a catalog URL, the node is *embedded*: it runs alone, with a SQLite
/// catalog in `data_dir`.
pub struct Location {
    data_dir: PathBuf,
    catalog_url: Option<String>,
    catalog_connections: usize,
    store_url: Option<String>,
    /// Keep other processes out of an embedded node's directory, and of the scratch directory.
    locks: Vec<File>,
}

impl Location {
    /// For an embedded node, locks `data_dir` until the `Location` is dropped.
    pub fn new(
        data_dir: PathBuf,
        catalog_url: Option<String>,
        catalog_connections: usize,
        store_url: Option<String>,
    ) -> Result<Self> {
        let lock = catalog_url.is_none().then(|| lock_directory(&data_dir)).transpose();
        let lock = lock.with_context(|| format!("cannot use the data directory {}", data_dir.display()))?;
        Ok(Self { data_dir, catalog_url, catalog_connections, store_url, locks: Vec::from_iter(lock) })
    }

    pub fn is_embedded(&self) -> bool {
        self.catalog_url.is_none()
    }

    /// The directory that queries spill to. If it is within `scratch` or an embedded node's directory, this deletes
    /// whatever an earlier process left there.
    pub fn spill_directory(&mut self, scratch: Option<PathBuf>) -> Result<PathBuf> {
        let directory = match scratch {
            Some(scratch) => {
                let lock = lock_directory(&scratch);
                self.locks.push(lock.with_context(|| format!("cannot use --scratch-dir {}", scratch.display()))?);
                scratch.join("spill")
            }
            None if self.is_embedded() => self.data_dir.join("spill"),
            None => return Ok(std::env::temp_dir()),
        };
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir(&directory)?;
        Ok(directory)
    }

    /// Opens the catalog and the store, which may not belong together.
    pub(crate) async fn open(&self) -> Result<(Catalog, Store)> {
        let store = match &self.store_url {
            Some(url) => Store::bucket(url).await?,
            None => Store::directory(&self.data_dir.join("store"))?,
        };
        let catalog = match &self.catalog_url {
            Some(url) => Catalog::open_postgres(url, self.catalog_connections).await?,
            None => Catalog::open_sqlite(&self.data_dir.join("catalog.db")).await?,
        };
        Ok((catalog, store))
    }
}

fn lock_directory(directory: &std::path::Path) -> Result<File> {
    create_directories(&std::path::absolute(directory)?)?;
    let lock = File::create(directory.join("lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(anyhow!("another eddyline process has locked it")),
        outcome => Ok(outcome.map(|()| lock)?),
    }
}
