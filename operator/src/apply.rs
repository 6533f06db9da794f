//! Server-side apply, without repeating a write that would change nothing.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use eddyline_crds::Cluster;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::core::{GroupVersionKind, TypeMeta};
use kube::{Api, ResourceExt};
use serde_json::Value;

use crate::cluster::CLUSTER_LABEL;
use crate::context::Context;
use crate::reconcile::Fault;
use crate::run::NAME;

/// By kind and name: a hash of what was applied, and the object's uid and version after that.
pub type Applied = HashMap<(String, String), (u64, String)>;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// In a server-side apply, a field that is not wanted is left out.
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

/// Applies one of the cluster's objects, unless neither it nor what is wanted has changed since the last time.
/// Returns the object as it is now.
pub async fn apply(context: &Context, cluster: &Cluster, mut wanted: Value) -> Result<DynamicObject, Fault> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let types = TypeMeta { api_version: text(&wanted["apiVersion"]), kind: text(&wanted["kind"]) };
    let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(&types).map_err(Fault::invalid)?);
    let api: Api<DynamicObject> =
        Api::namespaced_with(context.scope.kube.clone(), &cluster.namespace().unwrap_or_default(), &resource);
    let (kind, name) = (types.kind, text(&wanted["metadata"]["name"]));

    let precondition = wanted["metadata"]["resourceVersion"].take();
    let (key, wanted_hash) = ((kind.clone(), name.clone()), hash(wanted.to_string()));
    wanted["metadata"]["resourceVersion"] = precondition;
    // The generation, where there is one, ignores changes of status.
    let version = |live: &DynamicObject| {
        format!(
            "{:?} {:?}",
            live.uid(),
            live.metadata.generation.map(|generation| generation.to_string()).or(live.resource_version())
        )
    };
    if let Some(live) = api.get_opt(&name).await? {
        if context.remember(cluster, |memory| memory.applied.get(&key) == Some(&(wanted_hash, version(&live)))) {
            return Ok(live);
        }
        let is_ours = live.labels().get(CLUSTER_LABEL) == Some(&cluster.name_any());
        if !is_ours {
            return Err(Fault::new(
                "Conflict",
                format!(
                    "the {kind} {name} lacks the label {CLUSTER_LABEL}={}, so it is left alone",
                    cluster.name_any()
                ),
            ));
        }
        // Giving an existing object an owner takes the right to delete it, which the operator does without.
        match live.owner_references() {
            [] => wanted["metadata"]["ownerReferences"] = Value::Null,
            owners
                if wanted["metadata"]["ownerReferences"].is_null()
                    || owners.iter().any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref()) => {}
            _ => return Err(Fault::waiting(format!("the {kind} {name} of an earlier cluster is not gone yet"))),
        }
    }
    let applied = api.patch(&name, &PatchParams::apply(NAME).force(), &Patch::Apply(without_nulls(wanted))).await?;
    context.remember(cluster, |memory| memory.applied.insert(key, (wanted_hash, version(&applied))));
    Ok(applied)
}
