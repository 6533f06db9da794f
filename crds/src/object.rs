//! `Object`, the type in which the operator reads any Eddyline resource from the Kubernetes API server.

use std::borrow::Cow;
use std::fmt::Debug;
use std::marker::PhantomData;

use eddyline_api::manifest::{GROUP, StreamResourceSpec, TableResourceSpec, VERSION};
use eddyline_api::{Result, from_json};
use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::ClusterSpec;
use crate::{ClusterStatus, Status, StreamStatus, TableStatus};

/// A kind of Kubernetes resource: EddylineCluster, Table or Stream. The type of each kind's spec implements this trait.
pub trait Kind: DeserializeOwned + JsonSchema + Clone + Debug + Send + Sync + 'static {
    const KIND: &str;
    const PLURAL: &str;
    /// The status fields that are specific to this kind. `Status` adds the fields that all kinds share.
    type Details: Serialize + DeserializeOwned + JsonSchema + Default + Clone + PartialEq + Send + Sync;
}

impl Kind for ClusterSpec {
    const KIND: &str = "EddylineCluster";
    const PLURAL: &str = "eddylineclusters";
    type Details = ClusterStatus;
}

impl Kind for TableResourceSpec {
    const KIND: &str = "Table";
    const PLURAL: &str = "tables";
    type Details = TableStatus;
}

impl Kind for StreamResourceSpec {
    const KIND: &str = "Stream";
    const PLURAL: &str = "streams";
    type Details = StreamStatus;
}

/// A Kubernetes resource of kind `K`. Its spec is kept as raw JSON until `parse_spec` is called. Otherwise, one
/// malformed resource would fail to deserialize, and break the watch on all resources of its kind.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Object<K> {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    status: Value,
    #[serde(skip)]
    kind: PhantomData<K>,
}

impl<K: Kind> Object<K> {
    pub fn parse_spec(&self) -> Result<K> {
        from_json(self.spec.to_string().as_bytes())
    }

    pub fn status(&self) -> Status<K::Details> {
        Status::deserialize(&self.status).unwrap_or_default()
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}

impl<K: Kind> Resource for Object<K> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
