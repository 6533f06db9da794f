//! The `status` that the operator writes to each kind of resource.

use eddyline_api::SettingOverrides;
use eddyline_api::wire::StreamState;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::cluster::Opaque;

/// The state of the resource, as the operator last observed it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status<Details> {
    /// The resource's `metadata.generation` when the operator computed this status. If it is lower than the current
    /// generation, the status describes an earlier spec.
    pub observed_generation: Option<i64>,
    /// The resource's conditions. The `Ready` condition says whether the spec has taken effect, and if not, why.
    #[serde(default)]
    #[schemars(schema_with = "conditions")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub details: Details,
}

impl<Details> Status<Details> {
    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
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
    /// The URL at which clients inside Kubernetes reach the cluster's Service.
    pub url: Option<String>,
    /// The desired and ready numbers of stream servers, the pods that handle appends and queries.
    pub stream_servers: Option<Replicas>,
    /// The desired and ready numbers of compaction workers, the pods that convert appended rows to Parquet files and
    /// merge those files. A single-pod cluster has no workers.
    pub compaction_workers: Option<Replicas>,
    /// The desired and ready numbers of query servers, if the cluster has or had any.
    pub query_servers: Option<Replicas>,
    /// The progress of rolling out `spec.settings` to the servers.
    pub settings: Option<Rollout>,
    /// The times of the scheduled backups. The condition `BackedUp` says how the last one ended.
    pub backup: Option<BackupStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// When the last backup was due.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_schedule_time: Option<Time>,
    /// When a backup was last completed.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_successful_time: Option<Time>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Replicas {
    /// The number of pods that should be running.
    pub desired: u32,
    /// The number of pods that are ready.
    pub ready: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// A hash that identifies `stable` and any running canary. A server that has loaded those reports the same
    /// `revision` in `GET /v1/settings`.
    pub revision: String,
    /// The number of stream servers and query servers that are ready.
    pub pods: u32,
    /// The number of those that have loaded the settings identified by `revision`.
    pub pods_in_force: u32,
    /// The settings of all queries outside a canary. They differ from `spec.settings` while that is on trial, has been
    /// rolled back, or is invalid.
    // Atomic, or server-side apply would turn it to null when its last setting goes.
    #[schemars(with = "Option<Opaque>", extend("x-kubernetes-map-type" = "atomic"))]
    pub stable: Option<SettingOverrides>,
    /// The canary of the current `spec.settings`, if they have or had one.
    pub canary: Option<CanaryStatus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum CanaryPhase {
    Running,
    Promoted,
    RolledBack,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CanaryStatus {
    /// A hash that identifies the settings on trial. It becomes the cluster's `revision` if they are promoted.
    pub revision: String,
    /// Whether the canary is `Running`, or has been `Promoted` or `RolledBack`.
    pub phase: CanaryPhase,
    /// When the canary began.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started_at: Time,
    /// Why it was promoted or rolled back.
    pub verdict: Option<String>,
    #[serde(flatten)]
    pub figures: CanaryFigures,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CanaryFigures {
    /// The number of queries that got the new settings.
    pub canary_queries: u64,
    /// How many of those failed.
    pub canary_errors: u64,
    /// The number of queries that got the earlier settings.
    pub stable_queries: u64,
    /// How many of those failed.
    pub stable_errors: u64,
    /// How many of `canaryQueries` have like queries among the rest: those that differ only in constants.
    pub compared_queries: u64,
    /// How many times as long the canary's queries take as like queries of the rest. If one kind of query has caused a
    /// rollback, this is about that kind.
    pub slowdown: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The table's name in SQL. Absent until this resource has created or adopted the table, and while another Table
    /// resource owns it.
    pub table: Option<String>,
    /// The version number of the table's columns. It increases whenever the columns change.
    pub schema_version: Option<u64>,
    /// The number of rows that are visible to queries. In a table with a primary key, this may also count rows that
    /// were recently replaced or deleted.
    pub rows: Option<u64>,
    /// The table's backlog: the stored size, in bytes, of the appended rows that are not yet converted to Parquet.
    pub wos_bytes: Option<u64>,
    /// The stored size, in bytes, of the table's Parquet files and their indexes.
    pub ros_bytes: Option<u64>,
    /// The number of Parquet files in the table.
    pub ros_files: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StreamStatus {
    /// The name of the EddylineCluster that holds the stream.
    pub cluster: Option<String>,
    /// The SQL name of the table that the stream belongs to.
    pub table: Option<String>,
    /// The URL to which clients POST rows to append them to the stream.
    pub url: Option<String>,
    /// The URL of the server that currently writes the stream. Absent while the stream is idle.
    pub server: Option<String>,
    /// The stream's state: `open`, `finalized`, `committed` or `expired`. Only an open stream accepts rows.
    pub state: Option<StreamState>,
    /// The offset that the next appended row will get; a stream numbers its rows from 0. This value is refreshed only
    /// periodically, so a writer must ask the server for the current offset.
    pub next_offset: Option<u64>,
}
