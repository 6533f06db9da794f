//! Where objects lie: a directory or a bucket.

mod bucket;
mod directory;
mod open_files;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};

pub(crate) use bucket::Bucket;
use bytes::Bytes;
pub use directory::create_directories;
pub(crate) use directory::{Directory, sync_parent};
use eddyline_api::{Error, Result};
use object_store::ObjectStore;
use prometheus::{IntCounterVec, register_int_counter_vec};

use crate::Meter;

const MAX_JOINED_BYTES: u64 = 8 << 20;

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!("eddyline_store_requests_total", "Requests to the store.", &["operation"])
        .expect("the metric is registered once")
});

pub(crate) fn count_requests(operation: &str, requests: usize) {
    REQUESTS.with_label_values(&[operation]).inc_by(requests as u64);
}

/// Whatever a method has written is durable when it returns.
#[derive(Clone)]
pub struct Store {
    pub(crate) backend: Backend,
    /// Two writers of the marker's file would trip over each other.
    pub(crate) marker_turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
pub(crate) enum Backend {
    Directory(Arc<Directory>),
    Bucket(Arc<Bucket>),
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

    /// A bucket by its `s3://`, `gs://` or `az://` URL, with credentials from the environment. Refuses one that
    /// lets a create-only PUT overwrite an object.
    pub async fn bucket(url: &str) -> Result<Self> {
        let bucket = Bucket::from_url(url)?;
        bucket.probe().await?;
        Ok(Self::new(Backend::Bucket(Arc::new(bucket))))
    }

    /// A bucket behind any client, which must honour create-only PUTs. Messages call it `url`.
    pub fn of_objects(objects: Arc<dyn ObjectStore>, url: &str) -> Self {
        Self::new(Backend::Bucket(Arc::new(Bucket::new(objects, Default::default(), url))))
    }

    fn new(backend: Backend) -> Self {
        Self { backend, marker_turn: Arc::default() }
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

    /// Reads ascending ranges that the object must hold, joining neighbours where that is cheaper.
    pub(crate) async fn read(&self, path: &str, ranges: &[Range<u64>], meter: &Meter) -> Result<Vec<Bytes>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        // About as many bytes as the store delivers in the time that one more request takes.
        let gap = if matches!(self.backend, Backend::Directory(_)) { 4 << 10 } else { 256 << 10 };
        let joined = join(ranges, gap);
        meter.add_requests(joined.len());
        let parts = match &self.backend {
            Backend::Directory(directory) => directory.read(path, joined.clone()).await?,
            Backend::Bucket(bucket) => bucket.read(path, joined.clone()).await?,
        };
        let parts = parts.ok_or_else(|| Error::damaged(self.name(path), "it is missing"))?;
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

    /// Writes the object unless it exists.
    pub(crate) async fn create(&self, path: &str, bytes: Bytes) -> Result<()> {
        match &self.backend {
            Backend::Directory(directory) if directory.path(path).exists() => Ok(()),
            Backend::Directory(directory) => directory.put(path, bytes).await,
            Backend::Bucket(bucket) => bucket.create(path, bytes).await.map(drop),
        }
    }

    /// An object that is missing already is no error.
    pub(crate) async fn delete(&self, paths: Vec<String>) -> Result<()> {
        match &self.backend {
            Backend::Directory(directory) => directory.delete(paths).await,
            Backend::Bucket(bucket) => bucket.delete(paths).await,
        }
    }

    /// Whether any log or file is there.
    pub(crate) async fn has_data(&self) -> Result<bool> {
        match &self.backend {
            Backend::Directory(directory) => directory.has_data(),
            Backend::Bucket(bucket) => bucket.has_data().await,
        }
    }
}

fn join(ranges: &[Range<u64>], gap: u64) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end + gap && range.end - last.start <= MAX_JOINED_BYTES => {
                last.end = range.end;
            }
            _ => joined.push(range.clone()),
        }
    }
    joined
}
