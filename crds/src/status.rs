//! What the operator reports.

use eddyline_api::wire::StreamState;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// What the operator last saw.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status<Details> {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// `Ready` says whether the spec is in force, and if not, why.
    #[serde(default)]
    #[schemars(schema_with = "conditions")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub details: Details,
}

impl<Details> Status<Details> {
    pub fn is_ready(&self) -> bool {
        self.conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }
}

fn conditions(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
        "items": {
            "type": "object",
            "required": ["type", "status", "reason", "message", "lastTransitionTime"],
            "properties": {
                "type": {"type": "string", "description": "What the condition is about."},
                "status": {"type": "string", "enum": ["True", "False", "Unknown"], "description": "Whether it holds."},
                "reason": {"type": "string", "description": "The cause, as one word for programs."},
                "message": {"type": "string", "description": "The cause, for people."},
                "observedGeneration": {"type": "integer", "description": "The generation that it is about."},
                "lastTransitionTime": {"type": "string", "format": "date-time", "description": "When the status last changed."},
            },
        },
    })
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// The URL of the cluster's Service.
    pub url: Option<String>,
    /// The pods that take requests.
    pub stream_servers: Option<Replicas>,
    /// The pods that convert and merge. A one-pod cluster has none.
    pub compaction_workers: Option<Replicas>,
    /// How far `spec.settings` has come.
    pub settings: Option<Rollout>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Replicas {
    /// How many there should be.
    pub desired: u32,
    /// How many are ready.
    pub ready: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The revision of the wanted settings, as `GET /v1/settings` shows it.
    pub revision: String,
    /// The ready stream servers.
    pub pods: u32,
    /// Those on which the revision is in force.
    pub pods_in_force: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The table's name in SQL, once this resource owns it.
    pub table: Option<String>,
    /// Grows with each change to the columns.
    pub schema_version: Option<u64>,
    /// The rows that a query sees.
    pub rows: Option<u64>,
    /// The backlog: the stored size of the log that waits for conversion.
    pub wos_bytes: Option<u64>,
    /// The stored size of the Parquet files and their indexes.
    pub ros_bytes: Option<u64>,
    /// The number of Parquet files.
    pub ros_files: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StreamStatus {
    /// The EddylineCluster that holds the stream.
    pub cluster: Option<String>,
    /// The table's name in SQL.
    pub table: Option<String>,
    /// Where to POST rows.
    pub url: Option<String>,
    /// The server that writes the stream; absent while it is idle.
    pub server: Option<String>,
    /// Whether the stream still takes rows.
    pub state: Option<StreamState>,
    /// The offset of the next row.
    pub next_offset: Option<u64>,
}
