//! The spec of an EddylineCluster.

use std::collections::BTreeMap;

use eddyline_api::{Period, Rights, SettingOverrides, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One of Kubernetes' own structures, which is passed on to the pods as it is.
pub type Opaque = Map<String, Value>;

/// A cluster of Eddyline nodes. Without `catalog` and `store`, it is one pod on a volume.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.catalog) || has(self.store)", "message": "a catalog needs a store"},
    {"rule": "has(self.catalog) == has(oldSelf.catalog) && has(self.store) == has(oldSelf.store)",
     "message": "catalog and store cannot be added or removed, since the data would stay behind; make another cluster"},
]))]
pub struct ClusterSpec {
    /// The nodes' image. By default, the operator's own.
    pub image: Option<String>,
    /// When the image is pulled.
    pub image_pull_policy: Option<PullPolicy>,
    /// Secrets for pulling the image. By default, those that the operator was given.
    pub image_pull_secrets: Vec<SecretRef>,
    /// The PostgreSQL database that holds the catalog. With it, the pods are stateless and can scale.
    pub catalog: Option<Catalog>,
    /// The bucket that holds the data.
    pub store: Option<Store>,
    /// The volume of a cluster without a catalog. It is kept when the cluster is deleted.
    pub volume: Volume,
    /// The pods' service account, which has the cluster's name.
    pub service_account: ServiceAccount,
    /// More environment variables, as in a container. `EDDYLINE_<FLAG>` sets a flag of `eddyline serve`.
    pub env: Vec<Opaque>,
    /// Requests and limits for each pod, as in a container.
    pub resources: Option<Opaque>,
    /// Where the pods run.
    pub scheduling: Scheduling,
    /// Serves HTTPS, to clients and between nodes.
    pub tls: Option<Tls>,
    /// Where the keys of encrypted tables are.
    pub encryption: Encryption,
    /// Tokens beside the admin token, which is in the Secret `{cluster}-admin`.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub tokens: Vec<Token>,
    /// The pods that take requests. Without a catalog there is exactly one.
    pub stream_servers: StreamServers,
    /// The pods that convert and merge. Without a catalog, the one pod does that too.
    pub compaction_workers: CompactionWorkers,
    /// Query settings for the whole cluster. Changing them restarts no pod.
    pub settings: SettingOverrides,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// A Secret in this namespace.
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretKeyRef {
    /// A Secret in this namespace.
    pub name: String,
    /// The entry in it.
    pub key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    /// The URL, as `postgres://user:password@host/database`.
    pub secret_ref: SecretKeyRef,
    /// PEM certificates. With them, the database's certificate is verified.
    pub ca_secret_ref: Option<SecretKeyRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    /// `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`.
    #[schemars(pattern(r"^(s3|gs|az)://[^/]+"))]
    pub url: String,
    /// Its entries become environment variables, such as `AWS_ACCESS_KEY_ID`. Without it, the pod's identity is used.
    pub secret_ref: Option<SecretRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Volume {
    /// It can grow, if the storage class allows that.
    pub size: Size,
    /// By default, Kubernetes' default class.
    pub storage_class_name: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceAccount {
    /// For example, those that give the pods a cloud identity.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Scheduling {
    /// As in a pod.
    pub node_selector: BTreeMap<String, String>,
    /// As in a pod.
    pub tolerations: Vec<Opaque>,
    /// As in a pod.
    pub affinity: Option<Opaque>,
    /// As in a pod. By default, pods spread over nodes where they can.
    pub topology_spread_constraints: Vec<Opaque>,
    /// As in a pod.
    pub priority_class_name: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// A Secret with `tls.crt`, `tls.key` and, for a private CA, `ca.crt`. The certificate must name
    /// `{cluster}.{namespace}.svc`.
    pub secret_name: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Encryption {
    /// Each entry is one key, 32 bytes in base64. By default, the Secret `{cluster}-keys`, if it exists.
    pub secret_ref: Option<SecretRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    /// What errors call the token.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"), length(max = 63))]
    pub name: String,
    /// The token. Without it, one is generated into the key `token` of the Secret `{cluster}-token-{name}`.
    pub secret_ref: Option<SecretKeyRef>,
    /// What it may do. `write` includes `append` and `read`, and `admin` includes `write`.
    pub rights: Rights,
    /// The tables that it is limited to, by their names in SQL.
    pub tables: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Scaling {
    Operator,
    External,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self.minReplicas <= self.maxReplicas", "message": "minReplicas is above maxReplicas"}]))]
pub struct StreamServers {
    /// The fewest pods.
    #[schemars(range(min = 1, max = 1_000))]
    pub min_replicas: u32,
    /// The most pods.
    #[schemars(range(min = 1, max = 1_000))]
    pub max_replicas: u32,
    /// The bytes a second that one pod is meant for. The load is the larger of what the Streams declare and what
    /// the servers measure.
    pub throughput_per_replica: Size,
    /// Pods are removed only once they have not been needed for this long.
    pub stabilization_window: Period,
    /// With `External`, the operator leaves the Deployment's replicas to another autoscaler.
    pub scaling: Scaling,
    /// In place of the cluster's `resources`.
    pub resources: Option<Opaque>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self.minReplicas <= self.maxReplicas", "message": "minReplicas is above maxReplicas"}]))]
pub struct CompactionWorkers {
    /// The fewest pods.
    #[schemars(range(max = 1_000))]
    pub min_replicas: u32,
    /// The most pods.
    #[schemars(range(max = 1_000))]
    pub max_replicas: u32,
    /// The backlog that one pod is meant for. Any backlog at all gets one pod, and an old one gets more.
    pub backlog_per_replica: Size,
    /// Pods are removed only once they have not been needed for this long.
    pub stabilization_window: Period,
    /// With `External`, the operator leaves the Deployment's replicas to another autoscaler.
    pub scaling: Scaling,
    /// In place of the cluster's `resources`.
    pub resources: Option<Opaque>,
}

const STABILIZATION_WINDOW: Period = Period::from_millis(300_000);

impl Default for Volume {
    fn default() -> Self {
        Self { size: Size(10 << 30), storage_class_name: None }
    }
}

impl Default for StreamServers {
    fn default() -> Self {
        Self {
            min_replicas: 2,
            max_replicas: 10,
            throughput_per_replica: Size(50 << 20),
            stabilization_window: STABILIZATION_WINDOW,
            scaling: Scaling::Operator,
            resources: None,
        }
    }
}

impl Default for CompactionWorkers {
    fn default() -> Self {
        Self {
            min_replicas: 0,
            max_replicas: 8,
            backlog_per_replica: Size(1 << 30),
            stabilization_window: STABILIZATION_WINDOW,
            scaling: Scaling::Operator,
            resources: None,
        }
    }
}

impl ClusterSpec {
    /// Whether one pod does everything.
    pub fn is_embedded(&self) -> bool {
        self.catalog.is_none()
    }
}
