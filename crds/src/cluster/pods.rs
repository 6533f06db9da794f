//! What a cluster's spec adds to its pods and Services.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Opaque;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodTemplate {
    /// Additional labels for the pods. They cannot replace the operator's own.
    pub labels: BTreeMap<String, String>,
    /// Annotations for the pods.
    pub annotations: BTreeMap<String, String>,
    /// Fields for the pods' `securityContext`. If this is set, even to `{}`, the operator sets no user, group or
    /// `fsGroup`, so that a platform such as OpenShift can.
    pub security_context: Option<Opaque>,
    /// Additional volumes, in the format of a pod's `volumes`.
    pub volumes: Vec<Opaque>,
    /// Additional mounts for Eddyline's container, in the format of a container's `volumeMounts`.
    pub volume_mounts: Vec<Opaque>,
    /// Additional containers, which start before Eddyline's and stop after it.
    pub sidecars: Vec<Opaque>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Service {
    /// The type of the Service.
    #[serde(rename = "type")]
    pub service_type: ServiceType,
    /// Annotations for the Service, such as those that configure a load balancer.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}
