//! Backups in a directory or a bucket. Their format is the same for every kind of catalog and store.
//!
//! Each backup is a *manifest*: the whole catalog at one moment, and the checksum of each object that it refers to.
//! Backups share their objects, so a later one copies only what is new. The manifest is written last, so a backup that
//! was cut short does not exist.

mod objects;
mod restore;

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Contents, record};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::Store;

const MANIFESTS: &str = "backups";
const OBJECTS: &str = "objects";
/// Each copy holds a whole object in memory, on the server too.
const CONCURRENT_COPIES: usize = 3;

pub struct Backups(Store);

/// Changing its fields changes the stored format.
#[derive(Serialize, Deserialize)]
struct Manifest {
    contents: Contents,
    /// One for each of `contents.objects`.
    digests: Vec<Digest>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Digest {
    bytes: u64,
    checksum: u32,
}

impl Digest {
    fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u64, checksum: crc32fast::hash(bytes) }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct BackupOptions {
    /// Read the objects that earlier backups copied, and copy those again that are damaged.
    pub verify: bool,
    /// Then delete all but this many of the catalog's backups.
    pub keep: Option<usize>,
}

#[derive(Debug, Default)]
pub struct BackupReport {
    pub name: String,
    pub objects: u64,
    pub bytes: u64,
    pub copied_objects: u64,
    pub copied_bytes: u64,
}

fn manifest_path(name: &str) -> String {
    format!("{MANIFESTS}/{name}.manifest")
}

fn object_paths(contents: &Contents) -> impl Iterator<Item = String> {
    let folder = format!("{OBJECTS}/{}", contents.catalog_id);
    contents.objects.iter().map(move |(object, tag)| format!("{folder}/{tag:x}-{}", objects::name(object)))
}

impl Backups {
    /// `location` is a directory, or the URL of a bucket.
    pub fn open(location: &str) -> Result<Self> {
        Store::of_backups(location).map(Self)
    }

    /// Makes a backup of the encoded [`Contents`]. `fetch` gets an object by the name that [`Store::export`] takes.
    pub async fn save<F: Future<Output = Result<Bytes>>>(
        &self,
        contents: &[u8],
        fetch: impl Fn(String) -> F,
        options: BackupOptions,
    ) -> Result<BackupReport> {
        let contents: Contents = record::decode_object(contents, "the server's reply")?;
        let (catalog, fetch) = (contents.catalog_id.clone(), &fetch);
        if !catalog.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::damaged("the server's reply", "it names no catalog"));
        }
        let known = &self.copied_before(&catalog).await?;
        let copy = |(path, (object, _)): (String, &(_, u64))| {
            let name = objects::name(object);
            async move {
                match known.get(&path) {
                    Some(digest) if !options.verify || self.read(&path, *digest).await.is_ok() => Ok((*digest, false)),
                    _ => {
                        let bytes = fetch(name).await?;
                        self.0.put(&path, bytes.clone()).await.map(|()| (Digest::of(&bytes), true))
                    }
                }
            }
        };
        let copies = stream::iter(object_paths(&contents).zip(&contents.objects)).map(copy);
        let copies: Vec<_> = copies.buffered(CONCURRENT_COPIES).try_collect().await?;
        // Another backup's `keep` may have deleted an object meanwhile.
        let sizes = self.sizes(&catalog).await?;
        if let Some(path) = object_paths(&contents).find(|path| !sizes.contains_key(path)) {
            return Err(Error::unavailable(format!("{} was deleted during the backup; retry", self.0.name(&path))));
        }
        let time = chrono::DateTime::from_timestamp_millis(contents.taken_at.cast_signed()).unwrap_or_default();
        let name = format!("{}-{catalog}", time.format("%Y%m%dT%H%M%S%.3fZ"));
        let mut report = BackupReport { name, ..BackupReport::default() };
        for (digest, is_new) in &copies {
            (report.objects, report.bytes) = (report.objects + 1, report.bytes + digest.bytes);
            report.copied_objects += u64::from(*is_new);
            report.copied_bytes += u64::from(*is_new) * digest.bytes;
        }
        let manifest = Manifest { contents, digests: copies.into_iter().map(|(digest, _)| digest).collect() };
        self.0.put(&manifest_path(&report.name), record::encode(&manifest)?.into()).await?;
        if let Some(keep) = options.keep {
            self.prune(&catalog, keep).await?;
        }
        Ok(report)
    }

    /// The names of the backups whose names end with `suffix`, oldest first.
    async fn names(&self, suffix: &str) -> Result<Vec<String>> {
        let name = |path: &str| Some(path.rsplit_once('/')?.1.strip_suffix(".manifest")?.to_owned());
        let mut names = Vec::from_iter(self.0.list(MANIFESTS).await?.iter().filter_map(|(path, _)| name(path)));
        names.retain(|name| name.ends_with(suffix));
        names.sort();
        Ok(names)
    }

    async fn manifest(&self, name: &str) -> Result<Manifest> {
        let (path, shown) = (manifest_path(name), self.0.name(&manifest_path(name)));
        let bytes = self.0.get(&path).await?.ok_or_else(|| Error::damaged(&shown, "it is missing"))?;
        record::decode_object(&bytes, &shown)
    }

    async fn sizes(&self, catalog: &str) -> Result<HashMap<String, u64>> {
        Ok(self.0.list(&format!("{OBJECTS}/{catalog}")).await?.into_iter().collect())
    }

    /// The objects of the catalog's last backup that are still there, and of the right size.
    async fn copied_before(&self, catalog: &str) -> Result<HashMap<String, Digest>> {
        let Some(last) = self.names(catalog).await?.pop() else { return Ok(HashMap::new()) };
        let Manifest { contents, digests } = match self.manifest(&last).await {
            Err(error) if error.code == ErrorCode::DataDamaged => return Ok(HashMap::new()),
            outcome => outcome?,
        };
        let sizes = self.sizes(catalog).await?;
        Ok(object_paths(&contents)
            .zip(digests)
            .filter(|(path, digest)| sizes.get(path) == Some(&digest.bytes))
            .collect())
    }

    async fn read(&self, path: &str, digest: Digest) -> Result<Bytes> {
        let fault = match self.0.get(path).await? {
            None => "it is missing",
            Some(bytes) if (bytes.len() as u64) < digest.bytes => "it is cut short",
            Some(bytes) if Digest::of(&bytes) != digest => "it fails its checksum",
            Some(bytes) => return Ok(bytes),
        };
        Err(Error::damaged(self.0.name(path), fault))
    }

    /// Deletes all but the last `keep` backups of the catalog, and the objects that those do not need.
    async fn prune(&self, catalog: &str, keep: usize) -> Result<()> {
        let (mut unused, mut old) =
            (HashSet::<_>::from_iter(self.sizes(catalog).await?.into_keys()), self.names(catalog).await?);
        for kept in old.split_off(old.len().saturating_sub(keep)) {
            let manifest = self.manifest(&kept).await.map_err(|error| error.within("cannot delete older backups"))?;
            object_paths(&manifest.contents).for_each(|path| _ = unused.remove(&path));
        }
        self.0.delete(old.iter().map(|name| manifest_path(name)).collect()).await?;
        self.0.delete(unused.into_iter().collect()).await
    }
}
