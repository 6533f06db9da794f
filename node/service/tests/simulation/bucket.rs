//! An in-memory bucket, and the fault-injecting client through which each node uses it. A *seal* here is the log entry
//! that a takeover writes to fence a log.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use eddyline_storage::wos::Header;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::Sabotage;
use crate::faults::{Fault, NodeLink, Target};

/// The offset of the header within a log entry.
const PREFIX_BYTES: usize = 16;
pub const COLLECTED: &str = "was collected under a reader";

pub struct Bucket {
    objects: InMemory,
    sabotage: Option<Sabotage>,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    seals: HashSet<Path>,
    deleted: HashSet<Path>,
    /// Objects that were written after their path was garbage-collected. The value is the `NodeLink` of the node that
    /// wrote the object, or `None` if the write was a `Fault::LateWrite`.
    revived: HashMap<Path, Option<Arc<NodeLink>>>,
    /// Files requested after they were garbage-collected, each with the id of the requesting node.
    missed: Vec<(Path, u64)>,
    /// When a node's slow read of a file ends. The copies that it sends meanwhile are as slow.
    slow_until: HashMap<(Path, Option<u64>), Instant>,
}

fn is_entry(path: &Path) -> bool {
    path.extension() == Some("entry")
}

impl Bucket {
    pub fn new(sabotage: Option<Sabotage>) -> Arc<Self> {
        Arc::new(Self { objects: InMemory::new(), sabotage, history: Mutex::default() })
    }

    pub fn seals(&self) -> u64 {
        self.history.lock().seals.len() as u64
    }

    /// Checks that no file was deleted while a reader had it pinned. Nodes in `lapsed` lost their pins, and are exempt.
    pub fn check_pins_held(&self, lapsed: &[i64]) -> Result<(), String> {
        let history = self.history.lock();
        let missed = history.missed.iter().find(|(_, server)| !lapsed.contains(&server.cast_signed()));
        missed.map_or(Ok(()), |(path, server)| Err(format!("{path} {COLLECTED} of the live node {server}")))
    }

    async fn put(
        &self,
        path: &Path,
        payload: PutPayload,
        mode: PutMode,
        by: Option<Arc<NodeLink>>,
    ) -> Result<PutResult> {
        let mode = if self.sabotage == Some(Sabotage::NoFencing) && is_entry(path) { PutMode::Overwrite } else { mode };
        let is_garbled = self.sabotage == Some(Sabotage::GarbledFiles) && path.extension() == Some("parquet");
        let payload = if is_garbled {
            bytes::Bytes::from(payload).iter().rev().copied().collect::<Vec<_>>().into()
        } else {
            payload
        };
        let stored = self.objects.put_opts(path, payload.clone(), mode.into()).await?;
        let (mut history, bytes) = (self.history.lock(), bytes::Bytes::from(payload));
        if is_entry(path) && postcard::from_bytes::<Header>(&bytes[PREFIX_BYTES..]).unwrap().seal {
            history.seals.insert(path.clone());
        }
        if history.deleted.contains(path) {
            history.revived.insert(path.clone(), by);
        }
        Ok(stored)
    }

    async fn delete(&self, path: &Path) -> Result<()> {
        self.history.lock().deleted.insert(path.clone());
        if self.sabotage == Some(Sabotage::SealsCollected) {
            let seals = self.history.lock().seals.clone();
            for seal in &seals {
                self.objects.delete(seal).await?;
            }
        }
        self.objects.delete(path).await
    }

    /// Checks that the bucket holds only `files`, the marker, the journal, the entries that fence logs, and permitted strays.
    ///
    /// A *stray* is an object that was written after its path was garbage-collected (see `docs/guarantees.md`). A stray
    /// log entry is always permitted. A stray file is normally an error, because the node that wrote it must retire it
    /// again. It is permitted if that node is gone, or if the write was a `Fault::LateWrite`.
    pub async fn check_only_holds(&self, files: &[i64]) -> Result<(), String> {
        let objects: Vec<_> = self.objects.list(None).try_collect().await.unwrap();
        let history = self.history.lock();
        let may_stay = |path: &Path| {
            let name = path.filename().unwrap();
            let is_stray = |by: &Option<Arc<NodeLink>>| is_entry(path) || by.as_ref().is_none_or(|line| line.is_cut());
            name == "eddyline.json"
                || path.as_ref().starts_with("journal/")
                || history.seals.contains(path)
                || history.revived.get(path).is_some_and(is_stray)
                || files.iter().any(|file| name == format!("{file}.parquet") || name == format!("{file}.index"))
        };
        let garbage = objects.iter().find(|object| !may_stay(&object.location));
        garbage.map_or(Ok(()), |object| Err(format!("{} was never collected", object.location)))
    }
}

#[derive(Clone)]
pub struct Client {
    pub bucket: Arc<Bucket>,
    pub line: Arc<NodeLink>,
}

fn failure(error: impl ToString) -> Error {
    Error::Generic { store: "simulation", source: error.to_string().into() }
}

impl Client {
    async fn exchange<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.line.request(Target::Store).await.map_err(failure)?;
        let outcome = request.await;
        self.line.reply(Target::Store).await.map_err(failure)?;
        outcome
    }
}

#[async_trait]
impl ObjectStore for Client {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (Self { bucket, line }, path) = (self.clone(), path.clone());
        line.maybe_stop(0.005).await;
        if line.injector.strikes(Fault::LateWrite, 0.02) {
            tokio::spawn(async move {
                line.injector.sleep_millis(1..2_000).await;
                bucket.put(&path, payload, options.mode, None).await
            });
            return Err(failure("a time-out"));
        }
        if options.mode == PutMode::Create && line.injector.strikes(Fault::FalseConflict, 0.02) {
            return Err(Error::AlreadyExists { path: path.to_string(), source: "a conflict".into() });
        }
        let stored = self.exchange(bucket.put(&path, payload, options.mode, Some(line.clone()))).await;
        line.maybe_stop(0.002).await;
        stored
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let is_file = matches!(path.extension(), Some("parquet" | "index"));
        let read = (path.clone(), self.line.server.get().copied());
        if is_file && self.line.injector.strikes(Fault::SlowRead, 0.1) {
            let until = Instant::now() + Duration::from_millis(self.line.injector.pick(2_000..8_000));
            self.bucket.history.lock().slow_until.insert(read.clone(), until);
        }
        let slow_until = self.bucket.history.lock().slow_until.get(&read).copied();
        if let Some(until) = slow_until {
            sleep_until(until).await;
        }
        let get = async {
            if is_file && self.bucket.history.lock().deleted.contains(path) {
                self.bucket.history.lock().missed.push((path.clone(), *self.line.server.get().unwrap()));
            }
            self.bucket.objects.get_opts(path, options).await
        };
        self.exchange(get).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let client = self.clone();
        let delete = move |path: Path| {
            let client = client.clone();
            async move { client.exchange(client.bucket.delete(&path)).await.map(|()| path) }
        };
        paths.map_ok(delete).try_buffered(16).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (client, prefix) = (self.clone(), prefix.cloned());
        let list = async move {
            let objects = async { client.bucket.objects.list(prefix.as_ref()).try_collect::<Vec<_>>().await };
            client.exchange(objects).await.map(|objects| futures::stream::iter(objects).map(Ok))
        };
        futures::stream::once(list).try_flatten().boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("nodes write objects whole")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("nodes list no folders")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("nodes copy nothing")
    }
}

impl fmt::Display for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a simulated bucket")
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
