//! Restores a backup into an empty store and catalog. Nodes refuse the store until the restore has finished.

use eddyline_api::{Error, Result};
use eddyline_catalog::Catalog;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Backups, CONCURRENT_COPIES, Manifest, object_paths};
use crate::store::marker;
use crate::{Journal, Store};

/// A backup that has all its objects.
pub struct Restore {
    pub name: String,
    backups: Backups,
    manifest: Manifest,
}

impl Backups {
    /// Picks the backup `name`, or else the last.
    pub async fn pick(self, name: Option<&str>) -> Result<Restore> {
        let names = self.names("").await?;
        let Some(name) = names.iter().rfind(|known| name.is_none_or(|name| name == *known)).cloned() else {
            return Err(Error::invalid_request(match names.is_empty() {
                true => format!("{} holds no complete backup", self.0),
                false => format!("{} holds no such backup, only {}", self.0, names.join(", ")),
            }));
        };
        let manifest = self.manifest(&name).await?;
        let sizes = self.sizes(&manifest.contents.catalog_id).await?;
        for (path, digest) in object_paths(&manifest.contents).zip(&manifest.digests) {
            if sizes.get(&path) != Some(&digest.bytes) {
                self.read(&path, *digest).await?;
            }
        }
        Ok(Restore { name, backups: self, manifest })
    }
}

impl Restore {
    /// Copies the objects, each checked against its checksum, and fills the catalog.
    pub async fn copy_into(&self, store: &Store, catalog: &Catalog) -> Result<()> {
        let Manifest { contents, digests } = &self.manifest;
        marker::begin_restore(store, catalog).await?;
        let objects = object_paths(contents).zip(&contents.objects).zip(digests);
        let copies = objects.map(|((path, (object, _)), digest)| async move {
            store.import(object, self.backups.read(&path, *digest).await?).await
        });
        stream::iter(copies).buffer_unordered(CONCURRENT_COPIES).try_collect::<()>().await?;
        catalog.restore(&contents.image, contents.last_id).await
    }

    /// Starts the journal, and lets nodes use the store.
    pub async fn finish(self, store: &Store, catalog: &Catalog) -> Result<String> {
        Journal::new(store.clone(), catalog.clone()).sync(catalog.generation()).await?;
        marker::write(store, &catalog.identity().await?.catalog_id).await.map(|()| self.name)
    }
}
