//! Adds and removes the operator's only finalizer. A Table or Stream carries the finalizer only if its `deletionPolicy`
//! is `Delete` or `Finalize`, and only while its cluster exists.

use eddyline_api::manifest::{StreamResourceSpec, TableResourceSpec};
use eddyline_crds::{Kind, Object};
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use crate::context::Scope;

const FINALIZER: &str = "eddyline.dev/deletion-policy";
const ATTEMPTS: usize = 5;

pub fn is_set<K: Kind>(object: &Object<K>) -> bool {
    object.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

/// Adds or removes the finalizer. Fails with a conflict if the resource has changed since it was read.
pub async fn set<K: Kind>(scope: &Scope, object: &Object<K>, is_wanted: bool) -> kube::Result<()> {
    if is_set(object) == is_wanted {
        return Ok(());
    }
    let others = object.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER);
    let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
    let patch = json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}});
    match scope
        .in_namespace_of::<Object<K>>(object)
        .patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
        .await
    {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub async fn remove_all(scope: &Scope) -> kube::Result<()> {
    let attempt = async || {
        tokio::try_join!(remove_from::<TableResourceSpec>(scope), remove_from::<StreamResourceSpec>(scope)).map(drop)
    };
    for _ in 1..ATTEMPTS {
        if attempt().await.is_ok() {
            return Ok(());
        }
    }
    attempt().await
}

async fn remove_from<K: Kind>(scope: &Scope) -> kube::Result<()> {
    for object in scope.watched::<Object<K>>().list(&ListParams::default()).await? {
        set(scope, &object, false).await?;
    }
    Ok(())
}
