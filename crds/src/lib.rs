//! Eddyline's Kubernetes resources: EddylineCluster, Table and Stream, and the definitions generated from them.

pub mod cluster;
mod definition;
mod object;
mod schema;
mod status;

pub use definition::definitions;
use eddyline_api::manifest::{StreamResourceSpec, TableResourceSpec};
pub use object::{Kind, Object};
pub use status::{ClusterStatus, Replicas, Rollout, Status, StreamStatus, TableStatus};

pub type Cluster = Object<cluster::ClusterSpec>;
pub type Table = Object<TableResourceSpec>;
pub type Stream = Object<StreamResourceSpec>;

/// With the value `true`, the operator leaves the resource alone.
pub const PAUSED_ANNOTATION: &str = "eddyline.dev/paused";

#[cfg(test)]
mod tests;
