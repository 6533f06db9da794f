//! Builds a cluster's Kubernetes objects, as a pure function of a [`Plan`]: its spec, its secrets and the operator's
//! flags. [`deployment`] builds the Deployments, and this file builds the rest.
//!
//! Settings and tokens, which nodes reload live, stay out of the pod template, so changing them restarts no pod.

mod deployment;

use std::collections::BTreeMap;

use eddyline_api::yaml::to_yaml;
use eddyline_crds::Cluster;
use eddyline_crds::cluster::ClusterSpec;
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
use serde_json::json;

use super::secrets::Gathered;
use super::{CLUSTER_LABEL, PORT, POSTGRES_PORT, Role};
use crate::reconcile::Fault;
use crate::run::{Flags, NAME};

pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
const PORT_NAME: &str = "http";
/// The names and numbers of a stream server's ports. A compaction worker has only the first.
const PORTS: [(&str, u16); 2] = [(PORT_NAME, PORT), ("postgres", POSTGRES_PORT)];

pub struct Plan<'a> {
    pub cluster: &'a Cluster,
    pub spec: &'a ClusterSpec,
    pub flags: &'a Flags,
    pub secrets: &'a Gathered,
}

pub fn labels(cluster: &str, component: &str) -> BTreeMap<String, String> {
    let labels = [
        ("app.kubernetes.io/name", "eddyline"),
        ("app.kubernetes.io/instance", cluster),
        ("app.kubernetes.io/managed-by", NAME),
        (COMPONENT_LABEL, component),
        (CLUSTER_LABEL, cluster),
    ];
    labels.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

impl Plan<'_> {
    pub fn service_account(&self) -> ServiceAccount {
        let annotations = Some(self.spec.service_account.annotations.clone());
        let metadata = ObjectMeta { annotations, ..self.metadata(self.cluster.name_any(), "nodes") };
        ServiceAccount { metadata, ..ServiceAccount::default() }
    }

    pub fn config_map(&self) -> Result<ConfigMap, Fault> {
        let data = [("config.yaml".to_owned(), self.config_file()?)].into();
        Ok(ConfigMap {
            metadata: self.metadata(self.named("config"), "config"),
            data: Some(data),
            ..ConfigMap::default()
        })
    }

    pub fn token_secret(&self) -> Result<Secret, Fault> {
        let data = [("tokens.yaml".to_owned(), ByteString(self.token_file()?.into()))].into();
        Ok(Secret { metadata: self.metadata(self.named("tokens"), "token"), data: Some(data), ..Secret::default() })
    }

    /// The Service for clients, and a headless Service that lists all nodes.
    pub fn services(&self) -> [Service; 2] {
        let ports = PORTS.map(|(name, number)| ServicePort {
            name: Some(name.into()),
            port: number.into(),
            target_port: Some(IntOrString::String(name.into())),
            ..ServicePort::default()
        });
        let servers = ServiceSpec {
            selector: self.selector(Role::StreamServer).match_labels,
            ports: Some(ports.to_vec()),
            ..ServiceSpec::default()
        };
        let nodes = ServiceSpec {
            cluster_ip: Some("None".into()),
            selector: Some([(CLUSTER_LABEL.to_owned(), self.cluster.name_any())].into()),
            ports: Some(ports[..1].to_vec()),
            ..ServiceSpec::default()
        };
        let service = |metadata, spec| Service { metadata, spec: Some(spec), status: None };
        [
            service(self.metadata(self.cluster.name_any(), Role::StreamServer.name()), servers),
            service(self.metadata(self.named("nodes"), "nodes"), nodes),
        ]
    }

    pub fn config_file(&self) -> Result<String, Fault> {
        Ok(to_yaml(&json!({"settings": self.spec.settings}))?)
    }

    pub fn token_file(&self) -> Result<String, Fault> {
        Ok(to_yaml(&self.secrets.tokens)?)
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
        let metadata = ObjectMeta { owner_references: None, ..self.metadata(self.named("data"), "data") };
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
        format!("{}-{suffix}", self.cluster.name_any())
    }

    fn selector(&self, role: Role) -> LabelSelector {
        let labels =
            [(CLUSTER_LABEL.to_owned(), self.cluster.name_any()), (COMPONENT_LABEL.to_owned(), role.name().to_owned())];
        LabelSelector { match_labels: Some(labels.into()), match_expressions: None }
    }

    fn metadata(&self, name: String, component: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name),
            labels: Some(labels(&self.cluster.name_any(), component)),
            owner_references: self.cluster.controller_owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        }
    }
}

#[cfg(test)]
mod tests;
