//! The spec of an EddylineCluster.

mod backups;
mod pods;
mod roles;
mod rollout;

use std::collections::BTreeMap;

pub use backups::{Backup, RestoreFrom};
use eddyline_api::{Rights, SettingOverrides, Size};
pub use pods::{PodTemplate, Service};
pub use roles::{CompactionWorkers, QueryServers, Scaling, StreamServers};
pub use rollout::{SettingsRollout, Strategy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::rules::more_than_zero;

const BUCKET_URL: &str = r"^(s3|gs|az)://[^/]+";

/// A value in one of Kubernetes' own formats, such as a toleration. The operator copies it into the pod spec unchanged.
pub type Opaque = Map<String, Value>;

/// A cluster of Eddyline nodes. With `catalog` and `store`, it runs stateless pods that can scale. Without `catalog`,
/// it runs a single pod with a persistent volume.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.catalog) || has(self.store)", "message": "a catalog needs a store"},
    {"rule": "has(self.catalog) == has(oldSelf.catalog) && has(self.store) == has(oldSelf.store)",
     "message": "catalog and store cannot be added or removed, since the data would stay behind; make another cluster"},
    {"rule": "!has(self.queryServers) || has(self.catalog)", "message": "queryServers need a catalog"},
    {"rule": "!has(self.restoreFrom) || has(oldSelf.restoreFrom)", "message": "restoreFrom works only on a new cluster; make another"},
]))]
pub struct ClusterSpec {
    /// The container image of the cluster's pods. Defaults to the operator's own image.
    pub image: Option<String>,
    /// The policy for when Kubernetes pulls the image. Defaults to the policy that the operator is configured with.
    pub image_pull_policy: Option<PullPolicy>,
    /// The Secrets that hold credentials for pulling the image. Defaults to those that the operator is configured with.
    pub image_pull_secrets: Vec<SecretRef>,
    /// The PostgreSQL database that holds the catalog, which is the metadata of all tables. If this is set, the pods
    /// are stateless and can scale. Requires `store`, and cannot be added or removed after the cluster is created.
    pub catalog: Option<Catalog>,
    /// The object storage bucket that holds the tables' data. If this is not set, the data is kept on `volume`. It
    /// cannot be added or removed after the cluster is created.
    pub store: Option<Store>,
    /// The persistent volume of a single-pod cluster, that is, a cluster without `catalog`. The volume is kept when the
    /// cluster is deleted.
    pub volume: Volume,
    /// Options for the ServiceAccount that the pods run as. The operator creates it, with the same name as the cluster.
    pub service_account: ServiceAccount,
    /// Additional environment variables for the pods, in the format of a container's `env`. A variable named
    /// `EDDYLINE_<FLAG>` sets that flag of `eddyline serve`.
    pub env: Vec<Opaque>,
    /// The CPU and memory requests and limits of each pod, in the format of a container's `resources`.
    pub resources: Option<Opaque>,
    /// The rules for which Kubernetes nodes the pods run on, and with what priority.
    pub scheduling: Scheduling,
    /// Labels, annotations, a security context, volumes and sidecars for all of the cluster's pods.
    pub pod_template: PodTemplate,
    /// The size limit of each pod's local disk space, which holds the spill files of queries and the cache of the
    /// bucket's files. Defaults to `40Gi`.
    #[schemars(extend("x-kubernetes-validations" = more_than_zero()))]
    pub scratch_size: Option<Size>,
    /// Options for the Service that has the cluster's name.
    pub service: Service,
    /// The cluster's TLS certificate. If this is set, the pods use HTTPS, both with clients and with each other.
    pub tls: Option<Tls>,
    /// The source of the keys for encrypted tables.
    pub encryption: Encryption,
    /// Additional access tokens for clients. The cluster always has an admin token, which is in the Secret
    /// `{cluster}-admin`.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub tokens: Vec<Token>,
    /// The scaling and resources of the stream servers, the pods that handle appends and queries. A cluster without
    /// `catalog` always has exactly one.
    pub stream_servers: StreamServers,
    /// If this is set, the cluster has query servers, which take no streams. They are behind the Service
    /// `{cluster}-query`, and also run the tasks of all large queries. Requires `catalog`.
    pub query_servers: Option<QueryServers>,
    /// The scaling and resources of the compaction workers, the pods that convert appended rows to Parquet files and
    /// merge those files. A cluster without `catalog` has no workers: its single pod does this work too.
    pub compaction_workers: CompactionWorkers,
    /// The query settings for the whole cluster. Changes take effect without restarting any pod.
    pub settings: SettingOverrides,
    /// How changes of `settings` reach the queries.
    pub settings_rollout: SettingsRollout,
    /// Scheduled backups to a bucket.
    pub backup: Option<Backup>,
    /// A backup that is restored before the cluster's first pod starts. A store that is in use already is left as it
    /// is, so this is safe to leave in. It cannot be added after the cluster is created.
    pub restore_from: Option<RestoreFrom>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The name of a Secret in the cluster's namespace.
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretKeyRef {
    /// The name of a Secret in the cluster's namespace.
    pub name: String,
    /// The key of the Secret's entry that holds the value.
    pub key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    /// The Secret entry that holds the database's URL, in the form `postgres://user:password@host/database`.
    pub secret_ref: SecretKeyRef,
    /// The Secret entry that holds the certificates of trusted certificate authorities (CAs), in PEM format. If this is
    /// set, the pods verify the database's certificate and host name.
    pub ca_secret_ref: Option<SecretKeyRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    /// The URL of the bucket, with an optional path prefix: `s3://bucket/prefix`, `gs://bucket/prefix` or
    /// `az://container/prefix`.
    #[schemars(regex(pattern = BUCKET_URL))]
    pub url: String,
    /// The Secret that holds the credentials for the bucket. Each entry becomes an environment variable of the pods,
    /// such as `AWS_ACCESS_KEY_ID`. If this is not set, the pods use their cloud identity; see `serviceAccount`.
    pub secret_ref: Option<SecretRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Volume {
    /// The size of the volume, such as `10Gi`. It can be increased later if the storage class allows expansion, but
    /// never decreased.
    #[schemars(extend("x-kubernetes-validations" = more_than_zero()))]
    pub size: Size,
    /// The name of the volume's StorageClass. Defaults to the Kubernetes cluster's default class.
    pub storage_class_name: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceAccount {
    /// The annotations to put on the ServiceAccount, such as those that give the pods a cloud identity.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Scheduling {
    /// The labels that a Kubernetes node must have to run the pods, in the format of a pod's `nodeSelector`.
    pub node_selector: BTreeMap<String, String>,
    /// The taints of Kubernetes nodes that the pods tolerate, in the format of a pod's `tolerations`.
    pub tolerations: Vec<Opaque>,
    /// The pods' affinity and anti-affinity rules, in the format of a pod's `affinity`.
    pub affinity: Option<Opaque>,
    /// The rules for spreading the pods, in the format of a pod's `topologySpreadConstraints`. By default, the pods are
    /// spread across Kubernetes nodes where possible.
    pub topology_spread_constraints: Vec<Opaque>,
    /// The name of the pods' PriorityClass.
    pub priority_class_name: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// The name of the Secret that holds the certificate as `tls.crt` and its private key as `tls.key`. If a private CA
    /// issued the certificate, the Secret also needs `ca.crt`. The certificate must be valid for the host name
    /// `{cluster}.{namespace}.svc`.
    pub secret_name: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Encryption {
    /// The Secret that holds the encryption keys. Each entry is one key of 32 bytes, encoded in base64, and a table
    /// refers to it by the entry's name. Defaults to the Secret `{cluster}-keys`, if that exists.
    pub secret_ref: Option<SecretRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    /// The token's name, which identifies it in error messages. This is not the secret value.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"), length(max = 63))]
    pub name: String,
    /// The Secret entry that holds the token's value. If this is not set, the operator generates a value, and stores it
    /// in the entry `token` of the Secret `{cluster}-token-{name}`.
    pub secret_ref: Option<SecretKeyRef>,
    /// The rights that the token grants. `append` allows appending rows, and `read` allows queries. `write` allows
    /// both, and also `DELETE` and `UPDATE`. `admin` allows everything, including managing tables.
    pub rights: Rights,
    /// The SQL names of the tables that the token may access. By default, it may access all tables.
    #[schemars(inner(pattern(r"^[A-Za-z_][A-Za-z0-9_]*$"), length(max = 200)))]
    pub tables: Option<Vec<String>>,
}

impl Default for Volume {
    fn default() -> Self {
        Self { size: Size(10 << 30), storage_class_name: None }
    }
}

impl ClusterSpec {
    /// Whether the cluster is a single pod that keeps the catalog on its own volume, instead of in PostgreSQL.
    pub fn is_embedded(&self) -> bool {
        self.catalog.is_none()
    }
}
