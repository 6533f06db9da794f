//! The marker, `eddyline.json`, which ties a store to its catalog. With any other catalog, a node would reuse ids and
//! delete live objects as garbage.

use eddyline_api::{Error, Result};
use eddyline_catalog::Catalog;
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::store::SAME_NAME_PAUSE;
use crate::store::paths::{FOLDERS, MARKER};

/// From this format on, the store has a journal.
const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Marker {
    format: u32,
    pub catalog: String,
    /// In format 1, the highest id that the catalog had allocated when the marker was written.
    #[serde(default, skip_serializing)]
    last_id: u64,
    /// Set until a restore has finished.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    restoring: bool,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl Marker {
    fn encode(catalog_id: &str, restoring: bool) -> Result<bytes::Bytes> {
        let marker = Self { format: FORMAT, catalog: catalog_id.to_owned(), last_id: 0, restoring };
        serde_json::to_vec(&marker).map(Into::into).map_err(Error::internal)
    }

    async fn read(store: &Store) -> Result<Option<Self>> {
        let Some(bytes) = store.get(MARKER).await? else { return Ok(None) };
        // Check the format version by itself first, since a later format may not parse as `Marker`.
        if serde_json::from_slice::<Versioned>(&bytes).is_ok_and(|marker| marker.format > FORMAT) {
            return Err(refusal(store, "was written by a later release; run a newer Eddyline"));
        }
        serde_json::from_slice(&bytes).map(Some).map_err(|error| Error::damaged(store.name(MARKER), error))
    }

    pub fn has_journal(&self) -> bool {
        self.format == FORMAT
    }
}

pub(crate) fn refusal(store: &Store, fault: &str) -> Error {
    Error::invalid_request(format!("the store {store} {fault}. Nothing was changed or deleted"))
}

/// Writes the marker if both store and catalog are new. Fails if the two do not belong together.
pub(crate) async fn claim(store: &Store, catalog: &Catalog) -> Result<Marker> {
    // Another node may be claiming the store right now. It writes the marker first, and only later sets `has_store` or
    // writes data. So read `identity` and `has_data` first, and the marker last. In the opposite order, we could find
    // no marker, then see that node's changes, and wrongly refuse the store.
    let (identity, has_data) = (catalog.identity().await?, store.has_data().await?);
    if Marker::read(store).await?.is_none() {
        if has_data {
            return Err(refusal(store, "holds data but no eddyline.json; restore that object, or use an empty store"));
        }
        if identity.has_store {
            return Err(refusal(store, "is empty, but the catalog has been used with a store; name that one"));
        }
        store.create(MARKER, Marker::encode(&identity.catalog_id, false)?).await?;
    }
    let marker = Marker::read(store).await?.ok_or_else(|| Error::damaged(store.name(MARKER), "it is missing"))?;
    let fault = if marker.restoring {
        "holds a restore that did not finish; run eddyline restore again"
    } else if marker.catalog != identity.catalog_id {
        "belongs to another catalog, going by its eddyline.json: this one is empty or foreign. Use the store's own \
         catalog, rebuild a lost one with eddyline recover, or give this one an empty store"
    } else if marker.last_id > identity.last_id {
        "is ahead of its catalog, which was rolled back or restored from an older backup, and has no journal yet. \
         Restore the catalog's latest state, or the store's backup from the same moment"
    } else {
        return catalog.set_has_store(&marker.catalog).await.map(|()| marker);
    };
    Err(refusal(store, fault))
}

/// Writes the marker of a store that is complete, and has a journal.
pub(crate) async fn write(store: &Store, catalog_id: &str) -> Result<()> {
    store.put(MARKER, Marker::encode(catalog_id, false)?).await
}

/// Makes the catalog the store's, unless it is already. It must never have been used with another.
pub(crate) async fn adopt(store: &Store, catalog: &Catalog) -> Result<()> {
    let (identity, marker) = (catalog.identity().await?, Marker::read(store).await?);
    let fault = match marker {
        None => "has no eddyline.json; point --store or --data-dir at the store of the lost catalog",
        Some(marker) if marker.catalog == identity.catalog_id => return Ok(()),
        Some(_) if identity.has_store => "belongs to another catalog than this one, which is in use; give an empty one",
        Some(marker) if marker.restoring => "holds a restore that did not finish; run eddyline restore again",
        Some(marker) if marker.has_journal() => return catalog.take_place_of(&marker.catalog).await,
        Some(_) => "has no journal, since this release has never opened it; it needs its own catalog",
    };
    Err(refusal(store, fault))
}

/// Marks an empty store as being restored, so that no node uses it. What an unfinished restore left there is deleted.
pub(crate) async fn begin_restore(store: &Store, catalog: &Catalog) -> Result<()> {
    let (identity, marker) = (catalog.identity().await?, Marker::read(store).await?);
    let is_unfinished = marker.as_ref().is_some_and(|marker| marker.restoring);
    if !is_unfinished && (marker.is_some() || store.has_data().await?) {
        return Err(refusal(store, "is not empty; restore into a new directory, or a new prefix of a bucket"));
    }
    if identity.has_store && marker.is_none_or(|marker| marker.catalog != identity.catalog_id) {
        return Err(Error::invalid_request("the catalog has been used with another store; restore into an empty one"));
    }
    store.put(MARKER, Marker::encode(&identity.catalog_id, true)?).await?;
    catalog.set_has_store(&identity.catalog_id).await?;
    for folder in FOLDERS {
        store.delete(store.list(folder).await?.into_iter().map(|(path, _)| path).collect()).await?;
    }
    if store.is_remote() {
        tokio::time::sleep(SAME_NAME_PAUSE).await;
    }
    Ok(())
}

impl Store {
    /// Whether a node has used the store, or a restore into it has finished.
    pub async fn is_in_use(&self) -> Result<bool> {
        Ok(Marker::read(self).await?.is_some_and(|marker| !marker.restoring))
    }
}
