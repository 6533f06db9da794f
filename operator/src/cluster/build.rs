//! Builds a cluster's Kubernetes objects, as a pure function of a [`Plan`]: mainly its spec and the operator's
//! flags. [`deployment`] and [`jobs`] build what runs a [`pod`], and this file builds the rest.
//!
//! Settings and tokens, which nodes reload live, stay out of the pod template, so changing them restarts no pod.

mod deployment;
mod jobs;
mod pod;

use std::collections::BTreeMap;

use eddyline_crds::Cluster;
use eddyline_crds::cluster::{self, ClusterSpec};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, PersistentVolumeClaimSpec, Secret, Service, ServiceAccount, ServicePort,
    ServiceSpec, VolumeResourceRequirements,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Resource, ResourceExt};

use super::{CLUSTER_LABEL, PORT, POSTGRES_PORT, Role};
use crate::run::{Flags, NAME};

pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
/// Names the cluster on the pods of its Jobs. They lack `CLUSTER_LABEL`, which selects nodes.
pub const JOB_LABEL: &str = "eddyline.dev/job-of";
pub const CONFIG_KEY: &str = "config.yaml";
pub const TOKENS_KEY: &str = "tokens.yaml";
const PORT_NAME: &str = "http";
/// The names and numbers of a server's ports. A compaction worker has only the first.
const PORTS: [(&str, u16); 2] = [(PORT_NAME, PORT), ("postgres", POSTGRES_PORT)];

pub struct Plan<'a> {
    pub cluster: &'a Cluster,
    pub spec: &'a ClusterSpec,
    pub flags: &'a Flags,
    /// Whether the TLS Secret has `ca.crt`.
    pub has_ca: bool,
    /// Whether a pod's first address is IPv6.
    pub is_ipv6: bool,
}

fn labels(cluster: &str, component: &str) -> BTreeMap<String, String> {
    let labels = [
        ("app.kubernetes.io/name", "eddyline"),
        (INSTANCE_LABEL, cluster),
        ("app.kubernetes.io/managed-by", NAME),
        (COMPONENT_LABEL, component),
        (CLUSTER_LABEL, cluster),
    ];
    labels.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

pub fn named(cluster: &Cluster, suffix: &str) -> String {
    format!("{}-{suffix}", cluster.name_any())
}

fn owned(cluster: &Cluster, name: String, component: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        labels: Some(labels(&cluster.name_any(), component)),
        owner_references: cluster.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

/// The metadata of an object that outlives its cluster, and so has no owner. Argo CD would prune such an object if it
/// had `INSTANCE_LABEL` with the name of an application.
pub fn outliving(cluster: &str, name: String, component: &str) -> ObjectMeta {
    let mut labels = labels(cluster, component);
    labels.remove(INSTANCE_LABEL);
    let annotations = [("argocd.argoproj.io/sync-options".to_owned(), "Prune=false,Delete=false".to_owned())];
    ObjectMeta {
        name: Some(name),
        labels: Some(labels),
        annotations: Some(annotations.into()),
        ..ObjectMeta::default()
    }
}

pub fn token_secret(cluster: &Cluster, text: &str) -> Secret {
    let data = Some([(TOKENS_KEY.to_owned(), ByteString(text.into()))].into());
    Secret { metadata: owned(cluster, named(cluster, "tokens"), "token"), data, ..Secret::default() }
}

impl Plan<'_> {
    pub fn service_account(&self) -> ServiceAccount {
        let annotations = Some(self.spec.service_account.annotations.clone());
        let metadata = ObjectMeta { annotations, ..self.metadata(self.cluster.name_any(), "nodes") };
        ServiceAccount { metadata, ..ServiceAccount::default() }
    }

    pub fn config_map(&self, text: &str) -> ConfigMap {
        let data = Some([(CONFIG_KEY.to_owned(), text.to_owned())].into());
        ConfigMap { metadata: self.metadata(self.named("config"), "config"), data, ..ConfigMap::default() }
    }

    pub fn service(&self) -> Service {
        let metadata = self.metadata(self.cluster.name_any(), Role::StreamServer.name());
        self.client_service(metadata, &self.spec.service, Role::StreamServer)
    }

    /// The Service for queries, which leads to the pods of the role `behind`.
    pub fn query_service(&self, behind: Role) -> Service {
        let options = self.spec.query_servers.clone().unwrap_or_default().service;
        self.client_service(self.metadata(self.named("query"), Role::QueryServer.name()), &options, behind)
    }

    /// A headless Service that lists all nodes.
    pub fn nodes_service(&self) -> Service {
        let spec = ServiceSpec {
            cluster_ip: Some("None".into()),
            selector: Some([(CLUSTER_LABEL.to_owned(), self.cluster.name_any())].into()),
            ports: Some(vec![service_port(PORTS[0])]),
            ..ServiceSpec::default()
        };
        Service { metadata: self.metadata(self.named("nodes"), "nodes"), spec: Some(spec), status: None }
    }

    fn client_service(&self, metadata: ObjectMeta, options: &cluster::Service, behind: Role) -> Service {
        let spec = ServiceSpec {
            type_: Some(format!("{:?}", options.service_type)),
            selector: self.selector(behind).match_labels,
            ports: Some(PORTS.map(service_port).into()),
            ..ServiceSpec::default()
        };
        Service {
            metadata: ObjectMeta { annotations: Some(options.annotations.clone()), ..metadata },
            spec: Some(spec),
            status: None,
        }
    }

    /// The volume claim, if the cluster is embedded. The claim has no owner reference, so the data survives the
    /// cluster's deletion, and a new cluster of the same name reuses it.
    pub fn volume_claim(&self) -> Option<PersistentVolumeClaim> {
        let requests = [("storage".to_owned(), Quantity(self.spec.volume.size.into()))].into();
        let spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            storage_class_name: self.spec.volume.storage_class_name.clone(),
            resources: Some(VolumeResourceRequirements { requests: Some(requests), limits: None }),
            ..PersistentVolumeClaimSpec::default()
        };
        let metadata = outliving(&self.cluster.name_any(), self.named("data"), "data");
        self.spec.is_embedded().then_some(PersistentVolumeClaim { metadata, spec: Some(spec), status: None })
    }

    /// Lets stream servers be evicted one at a time. Even a lone server may be evicted, so that it cannot block the
    /// draining of a Kubernetes node. `None` for an embedded cluster.
    pub fn disruption_budget(&self) -> Option<PodDisruptionBudget> {
        let role = Role::StreamServer;
        let spec = PodDisruptionBudgetSpec {
            max_unavailable: Some(IntOrString::Int(1)),
            min_available: None,
            selector: Some(self.selector(role)),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        };
        let metadata = self.metadata(role.deployment_name(self.cluster), role.name());
        (!self.spec.is_embedded()).then_some(PodDisruptionBudget { metadata, spec: Some(spec), status: None })
    }

    fn named(&self, suffix: &str) -> String {
        named(self.cluster, suffix)
    }

    fn selector(&self, role: Role) -> LabelSelector {
        let labels =
            [(CLUSTER_LABEL.to_owned(), self.cluster.name_any()), (COMPONENT_LABEL.to_owned(), role.name().to_owned())];
        LabelSelector { match_labels: Some(labels.into()), match_expressions: None }
    }

    fn metadata(&self, name: String, component: &str) -> ObjectMeta {
        owned(self.cluster, name, component)
    }
}

/// Istio would take the port named `http` for plain HTTP, and refuse the upgrade that carries a query's tasks.
/// `appProtocol` overrides the name, by which Prometheus finds the port.
fn service_port((name, number): (&str, u16)) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port: number.into(),
        target_port: Some(IntOrString::String(name.into())),
        app_protocol: Some("tcp".into()),
        ..ServicePort::default()
    }
}

#[cfg(test)]
mod tests;
