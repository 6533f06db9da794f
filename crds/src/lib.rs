//! The Rust types of Eddyline's Kubernetes resources (EddylineCluster, Table and Stream), and the
//! CustomResourceDefinitions that are generated from those types.

pub mod cluster;
mod definition;
mod object;
mod rules;
mod schema;
mod status;

pub use definition::definitions;
use eddyline_api::manifest::{StreamResourceSpec, TableResourceSpec};
pub use object::{Kind, Object};
pub use status::{
    BackupStatus, CanaryFigures, CanaryPhase, CanaryStatus, ClusterStatus, Replicas, Rollout, Status, StreamStatus,
    TableStatus,
};

pub type Cluster = Object<cluster::ClusterSpec>;
pub type Table = Object<TableResourceSpec>;
pub type Stream = Object<StreamResourceSpec>;

/// The annotation that pauses a resource. While its value is `true`, the operator does not apply the resource's spec.
pub const PAUSED_ANNOTATION: &str = "eddyline.dev/paused";

#[cfg(test)]
mod tests;
