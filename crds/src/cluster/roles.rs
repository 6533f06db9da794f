//! The scaling of each role's pods.

use eddyline_api::{Period, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Opaque, Service};
use crate::rules::{bounds_in_order, more_than_zero};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Scaling {
    Operator,
    External,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = bounds_in_order()))]
pub struct StreamServers {
    /// The minimum number of stream server pods.
    #[schemars(range(min = 1, max = 1_000))]
    pub min_replicas: u32,
    /// The maximum number of stream server pods.
    #[schemars(range(min = 1, max = 1_000))]
    pub max_replicas: u32,
    /// The append throughput that one pod should handle, in bytes per second. The operator divides the load by this
    /// value to get the number of pods. The load is the sum of `throughput` over the open Stream resources, or the
    /// measured throughput if that is higher.
    #[schemars(extend("x-kubernetes-validations" = more_than_zero()))]
    pub throughput_per_replica: Size,
    /// The delay before scaling down. The operator removes a pod only after it has been unneeded for this long.
    pub stabilization_window: Period,
    /// Who sets the number of pods. With `Operator`, the Eddyline operator does. With `External`, the operator leaves
    /// the Deployment's replica count to another autoscaler.
    pub scaling: Scaling,
    /// The CPU and memory requests and limits of each stream server pod. If set, this replaces `spec.resources`.
    pub resources: Option<Opaque>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = bounds_in_order()))]
pub struct CompactionWorkers {
    /// The minimum number of compaction worker pods. With 0, no worker runs while there is nothing to compact.
    #[schemars(range(max = 1_000))]
    pub min_replicas: u32,
    /// The maximum number of compaction worker pods.
    #[schemars(range(max = 1_000))]
    pub max_replicas: u32,
    /// The backlog that one pod should handle, in bytes. The backlog is the data that awaits or is undergoing
    /// compaction. The operator divides it by this value, rounding up, to get the number of pods. It runs more pods if
    /// the backlog has been waiting for a long time.
    #[schemars(extend("x-kubernetes-validations" = more_than_zero()))]
    pub backlog_per_replica: Size,
    /// The delay before scaling down. The operator removes a pod only after it has been unneeded for this long.
    pub stabilization_window: Period,
    /// Who sets the number of pods. With `Operator`, the Eddyline operator does. With `External`, the operator leaves
    /// the Deployment's replica count to another autoscaler.
    pub scaling: Scaling,
    /// The CPU and memory requests and limits of each compaction worker pod. If set, this replaces `spec.resources`.
    pub resources: Option<Opaque>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = bounds_in_order()))]
pub struct QueryServers {
    /// The minimum number of query server pods. While none is ready, their Service leads to the stream servers.
    #[schemars(range(max = 1_000))]
    pub min_replicas: u32,
    /// The maximum number of query server pods.
    #[schemars(range(max = 1_000))]
    pub max_replicas: u32,
    /// How many queries one pod should run at once. The operator divides the mean number of the cluster's running
    /// queries by this value, rounding up, to get the number of pods.
    #[schemars(range(min = 1, max = 64))]
    pub queries_per_replica: u32,
    /// The delay before scaling down. The operator removes a pod only after it has been unneeded for this long.
    pub stabilization_window: Period,
    /// Who sets the number of pods. With `Operator`, the Eddyline operator does. With `External`, the operator leaves
    /// the Deployment's replica count to another autoscaler.
    pub scaling: Scaling,
    /// The CPU and memory requests and limits of each query server pod. If set, this replaces `spec.resources`.
    pub resources: Option<Opaque>,
    /// Options for the Service `{cluster}-query`.
    pub service: Service,
}

const STABILIZATION_WINDOW: Period = Period::from_millis(300_000);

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

impl Default for QueryServers {
    fn default() -> Self {
        Self {
            min_replicas: 0,
            max_replicas: 10,
            queries_per_replica: 4,
            stabilization_window: STABILIZATION_WINDOW,
            scaling: Scaling::Operator,
            resources: None,
            service: Service::default(),
        }
    }
}
