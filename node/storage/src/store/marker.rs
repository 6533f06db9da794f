//! The marker, `eddyline.json`, which ties a store to its catalog. It keeps a node from using the store with the wrong
//! catalog, or with an older backup of the right one. Such a node would reuse ids and delete live objects as garbage.

use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, CatalogIdentity};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::Store;
use crate::store::SAME_NAME_PAUSE;
use crate::store::paths::MARKER;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Marker {
    format: u32,
    catalog: String,
    /// The highest id that the catalog had allocated when the marker was written.
    last_id: u64,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

fn encode(identity: &CatalogIdentity) -> Result<Bytes> {
    let marker = Marker { format: FORMAT, catalog: identity.catalog_id.clone(), last_id: identity.last_id };
    serde_json::to_vec(&marker).map(Bytes::from).map_err(Error::internal)
}

fn refusal(store: &Store, fault: &str) -> Error {
    Error::invalid_request(format!("the store {store} {fault}. Nothing was changed or deleted"))
}

/// Writes the marker if both store and catalog are new. Fails if the two do not belong together.
pub async fn claim(store: &Store, catalog: &Catalog) -> Result<()> {
    // Another node may be claiming the store right now. It writes the marker first, and only later sets `marked_id` or
    // writes data. So read `identity` and `has_data` first, and the marker last. In the opposite order, we could find
    // no marker, then see that node's changes, and wrongly refuse the store.
    let (identity, has_data) = (catalog.identity().await?, store.has_data().await?);
    if store.get(MARKER).await?.is_none() {
        if has_data {
            return Err(refusal(store, "holds data but no eddyline.json; restore that object, or use an empty store"));
        }
        if identity.marked_id > 0 {
            return Err(refusal(store, "is empty, but the catalog has been used with a store; point --store at that"));
        }
        store.create(MARKER, encode(&identity)?).await?;
        *store.marker_lock.lock().await = Some(Instant::now());
    }
    check(store, catalog).await.map(drop)
}

/// Fails if the marker names another catalog, or if its `last_id` is above the catalog's, which means that the catalog
/// was rolled back.
async fn check(store: &Store, catalog: &Catalog) -> Result<CatalogIdentity> {
    let name = store.name(MARKER);
    let bytes = store.get(MARKER).await?.ok_or_else(|| Error::damaged(&name, "it is missing"))?;
    // Check the format version by itself first, since a later format may not parse as `Marker`.
    if serde_json::from_slice::<Versioned>(&bytes).is_ok_and(|marker| marker.format > FORMAT) {
        return Err(refusal(store, "was written by a later release; run a newer Eddyline"));
    }
    let marker: Marker = serde_json::from_slice(&bytes).map_err(|error| Error::damaged(&name, error))?;
    let identity = catalog.identity().await?;
    if marker.catalog != identity.catalog_id {
        let fault = "belongs to another catalog, going by its eddyline.json: this one is empty or foreign. Use the \
                     store's own catalog, or give this one an empty store";
        return Err(refusal(store, fault));
    }
    if marker.last_id > identity.last_id {
        let fault = "is ahead of its catalog, which was rolled back or restored from an older backup. Restore the \
                     catalog's latest state, or the store's backup from the same moment";
        return Err(refusal(store, fault));
    }
    Ok(identity)
}

/// Checks again that store and catalog belong together, then writes the catalog's current `last_id` to the marker.
pub async fn advance(store: &Store, catalog: &Catalog) -> Result<()> {
    // The lock covers only this process. If another node writes the marker at the same time, the lower `last_id` may be
    // written last. That is tolerated, since a later call raises it again.
    let mut written_at = store.marker_lock.lock().await;
    if let Some(earlier) = written_at.filter(|_| store.is_remote()) {
        tokio::time::sleep_until(earlier + SAME_NAME_PAUSE).await;
    }
    let identity = check(store, catalog).await?;
    let written = store.put(MARKER, encode(&identity)?).await;
    *written_at = Some(Instant::now());
    written?;
    catalog.set_marked_id(identity.last_id).await
}
