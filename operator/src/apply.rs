//! Server-side apply, skipping writes that would change nothing.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use eddyline_crds::Cluster;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cluster::CLUSTER_LABEL;
use crate::context::Context;
use crate::reconcile::Fault;
use crate::run::NAME;

/// Remembers the last patch of each object, so that it is not sent again while the patch and the object are unchanged.
/// Maps the object's `(kind, name)` to `(hash of the patch, uid and version of the object after the patch)`.
pub type Applied = HashMap<(String, String), (u64, String)>;

/// A namespaced Kubernetes resource type.
pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned
{
}

impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned>
    Namespaced for K
{
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Strips nulls recursively, because server-side apply expects unwanted fields to be absent.
pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().filter(|item| !item.is_null()).map(without_nulls).collect(),
        scalar => scalar,
    }
}

pub fn belongs_to(object: &impl Resource, cluster: &Cluster) -> bool {
    object.labels().get(CLUSTER_LABEL) == Some(&cluster.name_any())
}

/// Unlike [`belongs_to`], this is false for the objects of an earlier cluster of the same name.
pub fn is_owned_by(object: &impl Resource, cluster: &Cluster) -> bool {
    object.owner_references().iter().any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref())
}

/// Deletes the object if it exists and is the cluster's. It goes only after its pods have.
pub async fn delete<K: Namespaced>(context: &Context, cluster: &Cluster, name: &str) -> Result<(), Fault> {
    let api = context.scope.in_namespace_of::<K>(cluster);
    if api
        .get_opt(name)
        .await?
        .is_some_and(|live| belongs_to(&live, cluster) && live.meta().deletion_timestamp.is_none())
    {
        api.delete(name, &DeleteParams::foreground()).await?;
    }
    Ok(())
}

/// Applies one of the cluster's objects, and returns the resulting live object. Skips the write if both `wanted` and
/// the live object are unchanged since the last apply.
pub async fn apply<K: Namespaced>(context: &Context, cluster: &Cluster, wanted: K) -> Result<K, Fault> {
    apply_with(context, cluster, wanted, |_| {}).await
}

/// Like [`apply`], but `complete` can add fields to the object's JSON first.
pub async fn apply_with<K: Namespaced>(
    context: &Context,
    cluster: &Cluster,
    mut wanted: K,
    complete: impl Fn(&mut Value),
) -> Result<K, Fault> {
    let api = context.scope.in_namespace_of::<K>(cluster);
    let (kind, name) = (K::kind(&()), wanted.name_any());
    let patch = |wanted: &K| {
        let mut patch = json!(wanted);
        complete(&mut patch);
        without_nulls(patch)
    };

    // Keep the resource version out of the hash. It is not part of the desired state: it only makes the patch fail if
    // the object has changed since it was read.
    let precondition = wanted.meta_mut().resource_version.take();
    let (key, wanted_hash) = ((kind.to_string(), name.clone()), hash(patch(&wanted).to_string()));
    wanted.meta_mut().resource_version = precondition;
    // Detect changes to the live object by its `generation`, or by its resource version if it has no `generation`.
    // `generation` is preferred because a mere status update does not change it.
    let version = |live: &K| {
        format!(
            "{:?} {:?}",
            live.uid(),
            live.meta().generation.map(|generation| generation.to_string()).or(live.resource_version())
        )
    };
    if let Some(live) = api.get_opt(&name).await? {
        if context.with_state(cluster, |memory| memory.applied.get(&key) == Some(&(wanted_hash, version(&live)))) {
            return Ok(live);
        }
        if !belongs_to(&live, cluster) {
            return Err(Fault::new(
                "Conflict",
                format!(
                    "the {kind} {name} lacks the label {CLUSTER_LABEL}={}, so it is left alone",
                    cluster.name_any()
                ),
            ));
        }
        // If the live object has no owner reference, do not add one. Some Kubernetes clusters require the right to
        // delete an object in order to change its owners, and the operator lacks that right.
        if live.owner_references().is_empty() {
            wanted.meta_mut().owner_references = None;
        } else if !wanted.owner_references().is_empty() && !is_owned_by(&live, cluster) {
            return Err(Fault::waiting(format!("the {kind} {name} of an earlier cluster is not gone yet")));
        }
    }
    let applied = api.patch(&name, &PatchParams::apply(NAME).force(), &Patch::Apply(patch(&wanted))).await?;
    context.with_state(cluster, |memory| memory.applied.insert(key, (wanted_hash, version(&applied))));
    Ok(applied)
}
