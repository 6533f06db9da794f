//! The bucket back end: objects in S3, GCS or Azure.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{Error as StoreError, GetOptions, ObjectStore, ObjectStoreExt, PutMode};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use url::Url;

use super::retry::{hedged, pauses};
use super::{Created, SAME_NAME_PAUSE, clients, count_requests, no_marker};
use crate::store::paths::{FOLDERS, MARKER, PROBE};

/// The size assumed for an object that is read whole. It sets how long the request may take before it counts as hung.
const WHOLE_OBJECT_BYTES: u64 = 8 << 20;
/// The size assumed for each object in a delete request. It gives a request with more objects more time before it
/// counts as hung, which is needed because GCS deletes them with one request each.
const DELETE_BYTES: u64 = 128 << 10;
const MAX_CONCURRENT_READS: usize = 64;
const PROBE_CONTENT: Bytes =
    Bytes::from_static(b"Eddyline checks with this object that the store honours If-None-Match.\n");
/// How long a passed check holds if no request fails. Requests cost money.
const CHECK_HOLDS_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Health {
    Unknown,
    CheckedAt(Instant),
    /// A request has failed, or a check has not ended well.
    Suspect,
}

pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    prefix: Path,
    url: String,
    reads: Semaphore,
    health: Mutex<Health>,
}

impl Bucket {
    /// `role` names the URL in errors. For `variable_prefix`, see [`clients::connect`].
    pub fn from_url(text: &str, role: &str, variable_prefix: Option<&str>) -> Result<Self> {
        let invalid = |fault: &dyn std::fmt::Display| Error::invalid_request(format!("cannot use {role}: {fault}"));
        let url = Url::parse(text).map_err(|error| invalid(&error))?;
        if url.password().is_some() {
            return Err(invalid(
                &"it holds a password, which messages would show; give credentials in the environment",
            ));
        }
        let forms = "it must look like s3://bucket/prefix, gs://bucket/prefix or az://container/prefix";
        let objects = clients::connect(url.scheme(), text, variable_prefix).ok_or_else(|| invalid(&forms))?;
        let prefix = Path::from_url_path(url.path()).map_err(|error| invalid(&error))?;
        Ok(Self::new(objects.map_err(|error| invalid(&error))?, prefix, text))
    }

    pub fn new(objects: Arc<dyn ObjectStore>, prefix: Path, url: &str) -> Self {
        Self {
            objects,
            prefix,
            url: url.trim_end_matches('/').to_owned(),
            reads: Semaphore::new(MAX_CONCURRENT_READS),
            health: Health::Unknown.into(),
        }
    }

    pub fn name(&self, path: &str) -> String {
        format!("{}/{path}", self.url)
    }

    fn location(&self, path: &str) -> Path {
        self.prefix.parts().chain(Path::from(path).parts()).collect()
    }

    fn failure(&self, path: &str, error: &StoreError) -> Error {
        *self.health.lock() = Health::Suspect;
        Error::unavailable(format!("the store is unavailable for {}: {}", self.name(path), clients::cause(error)))
    }

    /// Reads the marker. After a failure this also tries a write, which costs ten times as much.
    pub async fn check(&self) -> Result<()> {
        let health = *self.health.lock();
        if matches!(health, Health::CheckedAt(time) if time.elapsed() < CHECK_HOLDS_FOR) {
            return Ok(());
        }
        *self.health.lock() = Health::Suspect;
        self.get(MARKER, None).await?.ok_or_else(|| no_marker(&self.url))?;
        if let Health::Suspect = health {
            self.ensure(PROBE, PROBE_CONTENT).await?;
        }
        *self.health.lock() = Health::CheckedAt(Instant::now());
        Ok(())
    }

    /// Sends a request, and retries it a few times if it fails or hangs. The request must be safe to repeat. `bytes` is
    /// its approximate size, which sets how long it may take.
    async fn retry<T, F>(&self, operation: &str, path: &str, bytes: u64, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut pauses = pauses();
        loop {
            let (outcome, copies) = hedged(bytes, &attempt).await;
            count_requests(operation, path, copies);
            match (outcome, pauses.next()) {
                (Ok(value), _) => return Ok(value),
                // A denial is not retried: it means a missing permission or a retention lock on the object, and waiting
                // fixes neither.
                (Err(error @ StoreError::PermissionDenied { .. }), _) | (Err(error), None) => {
                    return Err(self.failure(path, &error));
                }
                (Err(_), Some(pause)) => tokio::time::sleep(pause).await,
            }
        }
    }

    /// Checks that a create-only PUT does not overwrite an object. Fencing depends on that, and some S3-compatible
    /// stores ignore the condition.
    pub async fn probe(&self) -> Result<()> {
        if self.ensure(PROBE, PROBE_CONTENT).await? == Created::Exists {
            return Ok(());
        }
        tokio::time::sleep(SAME_NAME_PAUSE).await;
        if self.ensure(PROBE, PROBE_CONTENT).await? == Created::Stored {
            return Err(Error::invalid_request(format!(
                "the store {} ignores If-None-Match, so two servers could overwrite each other's rows; use a store \
                 with conditional writes",
                self.url
            )));
        }
        Ok(())
    }

    /// `None` if the object does not exist. A range that extends past the end of the object is truncated.
    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let _permit = self.reads.acquire().await.map_err(Error::internal)?;
        let location = self.location(path);
        let bytes = range.as_ref().map_or(WHOLE_OBJECT_BYTES, |range| range.end - range.start);
        self.retry("get", path, bytes, || async {
            match self.objects.get_opts(&location, GetOptions::new().with_range(range.clone())).await {
                Err(StoreError::NotFound { .. }) => Ok(None),
                // object_store has no error kind for a range that starts beyond the end.
                Err(error) if error.to_string().contains("416 Range Not Satisfiable") => Ok(Some(Bytes::new())),
                outcome => outcome?.bytes().await.map(Some),
            }
        })
        .await
    }

    pub async fn read(&self, path: &str, ranges: Vec<Range<u64>>) -> Result<Option<Vec<Bytes>>> {
        let parts = stream::iter(ranges).map(|range| self.get(path, Some(range))).buffered(MAX_CONCURRENT_READS);
        Ok(parts.try_collect::<Vec<_>>().await?.into_iter().collect())
    }

    pub async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let location = self.location(path);
        self.retry("put", path, bytes.len() as u64, || self.objects.put(&location, bytes.clone().into()))
            .await
            .map(drop)
    }

    /// Sends a create-only PUT, without retries. After an error, the object may or may not exist.
    ///
    /// `Created::Exists` does not prove that the object exists. S3 gives the same answer while another PUT of the
    /// object is in progress, and that PUT may yet fail.
    pub async fn create(&self, path: &str, bytes: Bytes) -> Result<Created> {
        count_requests("put", path, 1);
        self.put_if_absent(path, bytes).await.map_err(|error| self.failure(path, &error))
    }

    /// Like `create`, but with retries. `Exists` may therefore mean that an earlier attempt of this same call wrote the
    /// object.
    pub async fn ensure(&self, path: &str, bytes: Bytes) -> Result<Created> {
        self.retry("put", path, bytes.len() as u64, || self.put_if_absent(path, bytes.clone())).await
    }

    async fn put_if_absent(&self, path: &str, bytes: Bytes) -> object_store::Result<Created> {
        match self.objects.put_opts(&self.location(path), bytes.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(Created::Stored),
            Err(StoreError::AlreadyExists { .. }) => Ok(Created::Exists),
            Err(error) => Err(error),
        }
    }

    /// Deletes all the objects that it can, even if it fails for some.
    pub async fn delete(&self, paths: Vec<String>) -> Result<()> {
        let locations: Vec<_> = paths.iter().map(|path| self.location(path)).collect();
        let (first, bytes) = (paths.first().map_or("", String::as_str), paths.len() as u64 * DELETE_BYTES);
        self.retry("delete", first, bytes, || async {
            let outcomes = self.objects.delete_stream(stream::iter(locations.clone()).map(Ok).boxed());
            let mut failures = outcomes.collect::<Vec<_>>().await.into_iter().filter_map(object_store::Result::err);
            failures.find(|error| !matches!(error, StoreError::NotFound { .. })).map_or(Ok(()), Err)
        })
        .await
    }

    /// The path and the size of every object under `folder`.
    pub async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let location = self.location(folder);
        let list = || self.objects.list(Some(&location)).try_collect::<Vec<_>>();
        let objects = self.retry("list", folder, WHOLE_OBJECT_BYTES, list).await?;
        let path = |location: &Path| Some(Path::from_iter(location.prefix_match(&self.prefix)?).to_string());
        Ok(objects.iter().filter_map(|object| Some((path(&object.location)?, object.size))).collect())
    }

    pub async fn has_data(&self) -> Result<bool> {
        for folder in FOLDERS {
            let location = self.location(folder);
            if self
                .retry("list", folder, 0, || async { self.objects.list(Some(&location)).try_next().await })
                .await?
                .is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
