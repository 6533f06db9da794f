//! The object store, whose back end is a local directory or a bucket. Only this module matches on the back end; the
//! rest of the crate at most asks `Store::is_remote`.
//!
//! [`paths`] names the objects, [`log`] lays out a log in each back end, and the [`marker`] ties a store to its
//! catalog. A [`Meter`] counts what one query reads.

mod bucket;
mod clients;
mod directory;
pub(crate) mod log;
pub(crate) mod marker;
pub(crate) mod meter;
mod open_files;
pub(crate) mod paths;
mod retry;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};

pub(crate) use bucket::Bucket;
use bytes::Bytes;
pub use directory::create_directories;
pub(crate) use directory::{Directory, read_cached, sync_parent};
use eddyline_api::{Cause, Error, Result};
use eddyline_catalog::Catalog;
use meter::Meter;
use object_store::ObjectStore;
use prometheus::{IntCounterVec, register_int_counter_vec};
pub use retry::patiently;

use crate::usage::Usage;

/// The pause between two writes to the same object. GCS and R2 allow only one such write a second.
const SAME_NAME_PAUSE: std::time::Duration = std::time::Duration::from_millis(1_100);
/// Variables with this prefix give a bucket of backups other credentials than the store's.
const BACKUP_PREFIX: &str = "EDDYLINE_BACKUP_";
/// The largest request that nearby ranges are coalesced into.
const MAX_COALESCED_BYTES: u64 = 8 << 20;

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!("eddyline_store_requests_total", "Requests to the store.", &["operation"])
        .expect("the metric is registered once")
});

pub(crate) fn count_requests(operation: &str, path: &str, requests: usize) {
    REQUESTS.with_label_values(&[operation]).inc_by(requests as u64);
    if let Some(table) = paths::table(path) {
        Usage::StoreRequests.add(table, requests as u64);
    }
}

/// A handle on a directory or a bucket. Every write is durable when its method returns.
#[derive(Clone)]
pub struct Store {
    backend: Backend,
    /// When an object is missing, the catalog tells whether it was lost or garbage-collected.
    catalog: Option<Catalog>,
}

#[derive(Clone)]
enum Backend {
    Directory(Arc<Directory>),
    Bucket(Arc<Bucket>),
}

/// The outcome of a create-only write.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Created {
    Stored,
    Exists,
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name("").trim_end_matches('/'))
    }
}

impl Store {
    /// A directory that only this process uses.
    pub fn directory(path: &Path) -> Result<Self> {
        Ok(Self::new(Backend::Directory(Arc::new(Directory::create(path)?))))
    }

    /// Opens a bucket by its `s3://`, `gs://` or `az://` URL, with credentials from the environment. Refuses a bucket
    /// that lets a create-only PUT overwrite an object.
    pub async fn bucket(url: &str) -> Result<Self> {
        let bucket = Bucket::from_url(url, "--store", None)?;
        bucket.probe().await?;
        Ok(Self::new(Backend::Bucket(Arc::new(bucket))))
    }

    /// A directory or a bucket's URL that holds backups. Opening it writes nothing.
    pub(crate) fn of_backups(location: &str) -> Result<Self> {
        Ok(Self::new(match location.contains("://") {
            true => Backend::Bucket(Arc::new(Bucket::from_url(location, "the backup's URL", Some(BACKUP_PREFIX))?)),
            false => Backend::Directory(Arc::new(Directory::open(Path::new(location))?)),
        }))
    }

    /// Wraps any `ObjectStore` as a bucket. It must honour create-only PUTs. `url` names it in messages.
    pub fn of_objects(objects: Arc<dyn ObjectStore>, url: &str) -> Self {
        Self::new(Backend::Bucket(Arc::new(Bucket::new(objects, Default::default(), url))))
    }

    fn new(backend: Backend) -> Self {
        Self { backend, catalog: None }
    }

    /// Lets the store recognize garbage-collected objects. Without a catalog, it reports every missing object as
    /// damage.
    pub fn with_catalog(self, catalog: Catalog) -> Self {
        Self { catalog: Some(catalog), ..self }
    }

    /// Fails if the store cannot be used.
    pub async fn check(&self) -> Result<()> {
        match &self.backend {
            Backend::Directory(directory) => {
                directory.get(paths::MARKER).await?.map(drop).ok_or_else(|| no_marker(self))
            }
            Backend::Bucket(bucket) => bucket.check().await,
        }
    }

    /// Whether the store is a bucket: other processes write to it too, and the kernel does not cache it.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.backend, Backend::Bucket(_))
    }

    /// Chooses the error for a missing object. Returns `damage` if the catalog still lists the object as in use, or if
    /// the store has no catalog. Otherwise the object was garbage-collected, and the error is retryable. A reader meets
    /// a collected object only if its node missed so many heartbeats that its pins stopped protecting the object.
    pub(crate) async fn missing(&self, path: &str, damage: Error) -> Error {
        let Some((catalog, object)) = self.catalog.as_ref().zip(paths::object(path)) else { return damage };
        match catalog.is_in_use(object).await {
            Ok(true) => damage,
            Ok(false) => {
                let message =
                    format!("{} was replaced and deleted while this node was out of touch; retry", self.name(path));
                Error::unavailable(message).caused_by(Cause::Collected)
            }
            Err(error) => error,
        }
    }

    /// The object's full name, for messages.
    pub(crate) fn name(&self, path: &str) -> String {
        match &self.backend {
            Backend::Directory(directory) => directory.path(path).display().to_string(),
            Backend::Bucket(bucket) => bucket.name(path),
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        match &self.backend {
            Backend::Directory(directory) => directory.get(path).await,
            Backend::Bucket(bucket) => bucket.get(path, None).await,
        }
    }

    /// Reads byte ranges, which must be in ascending order. Nearby ranges are coalesced into one request. It is an
    /// error if the object is missing or too short.
    pub(crate) async fn read(&self, path: &str, ranges: &[Range<u64>], meter: &Meter) -> Result<Vec<Bytes>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        // Ranges that are at most `gap` bytes apart are read with one request. Reading that many unwanted bytes takes
        // about as long as making another request.
        let gap = if self.is_remote() { 256 << 10 } else { 4 << 10 };
        let joined = join(ranges, gap);
        meter.add_requests(joined.len());
        let parts = match &self.backend {
            Backend::Directory(directory) => directory.read(path, joined.clone()).await?,
            Backend::Bucket(bucket) => bucket.read(path, joined.clone()).await?,
        };
        let Some(parts) = parts else {
            return Err(self.missing(path, Error::damaged(self.name(path), "it is missing")).await);
        };
        let cut = |range: &Range<u64>| {
            let part = joined.partition_point(|joined| joined.start <= range.start) - 1;
            let (start, end) = ((range.start - joined[part].start) as usize, (range.end - joined[part].start) as usize);
            let whole = (end <= parts[part].len()).then(|| parts[part].slice(start..end));
            whole.ok_or_else(|| Error::damaged(self.name(path), "it is cut short"))
        };
        ranges.iter().map(cut).collect()
    }

    pub(crate) async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        match &self.backend {
            Backend::Directory(directory) => directory.put(path, bytes).await,
            Backend::Bucket(bucket) => bucket.put(path, bytes).await,
        }
    }

    /// Writes the object unless it exists. After `Exists`, read the object to learn whose it is, and whether it is there.
    pub(crate) async fn create(&self, path: &str, bytes: Bytes) -> Result<Created> {
        match &self.backend {
            Backend::Directory(directory) => directory.ensure(path, bytes).await,
            Backend::Bucket(bucket) => bucket.ensure(path, bytes).await,
        }
    }

    /// The path and the size of every object under `folder`.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        match &self.backend {
            Backend::Directory(directory) => directory.list(folder).await,
            Backend::Bucket(bucket) => bucket.list(folder).await,
        }
    }

    /// Deletes the objects, ignoring any that do not exist.
    pub(crate) async fn delete(&self, paths: Vec<String>) -> Result<()> {
        match &self.backend {
            _ if paths.is_empty() => Ok(()),
            Backend::Directory(directory) => directory.delete(paths).await,
            Backend::Bucket(bucket) => bucket.delete(paths).await,
        }
    }

    /// Whether the store contains any log, file or journal.
    pub(crate) async fn has_data(&self) -> Result<bool> {
        match &self.backend {
            Backend::Directory(directory) => directory.has_data(),
            Backend::Bucket(bucket) => bucket.has_data().await,
        }
    }
}

fn no_marker(store: impl fmt::Display) -> Error {
    Error::unavailable(format!("the store {store} has no {}, so it was deleted or emptied", paths::MARKER))
}

/// Coalesces ascending ranges that are at most `gap` bytes apart, up to `MAX_COALESCED_BYTES` at a time.
fn join(ranges: &[Range<u64>], gap: u64) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end + gap && range.end - last.start <= MAX_COALESCED_BYTES => {
                last.end = range.end;
            }
            _ => joined.push(range.clone()),
        }
    }
    joined
}
