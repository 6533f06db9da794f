//! The objects that make up a cluster, as a pure function of its spec. Nothing that is reloaded live appears in a
//! pod template, so changing it restarts no pod.

mod deployment;

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::yaml::to_yaml;
use eddyline_crds::Cluster;
use eddyline_crds::cluster::ClusterSpec;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::secrets::Gathered;
use super::{CLUSTER_LABEL, PORT, Role};
use crate::reconcile::Fault;
use crate::run::{Flags, NAME};

pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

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
    /// Everything but the Deployments.
    pub fn supporting_objects(&self) -> Result<Vec<Value>, Fault> {
        let mut account = self.object("v1", "ServiceAccount", self.cluster.name_any(), "nodes", json!({}));
        account["metadata"]["annotations"] = json!(self.spec.service_account.annotations);
        let ports = json!([{"name": "http", "port": PORT, "targetPort": "http"}]);
        let servers = json!({"spec": {"selector": self.selector(Role::StreamServer), "ports": ports}});
        let nodes = json!({"spec": {"clusterIP": "None", "selector": {CLUSTER_LABEL: self.cluster.name_any()}, "ports": ports}});
        Ok(vec![
            account,
            self.object(
                "v1",
                "ConfigMap",
                self.named("config"),
                "config",
                json!({"data": {"config.yaml": self.config_file()?}}),
            ),
            self.object(
                "v1",
                "Secret",
                self.named("tokens"),
                "token",
                json!({"data": {"tokens.yaml": STANDARD.encode(self.token_file()?)}}),
            ),
            self.object("v1", "Service", self.cluster.name_any(), Role::StreamServer.name(), servers),
            self.object("v1", "Service", self.named("nodes"), "nodes", nodes),
            if self.spec.is_embedded() { self.volume_claim() } else { self.disruption_budget() },
        ])
    }

    pub fn config_file(&self) -> Result<String, Fault> {
        Ok(to_yaml(&json!({"settings": self.spec.settings}))?)
    }

    pub fn token_file(&self) -> Result<String, Fault> {
        Ok(to_yaml(&self.secrets.tokens)?)
    }

    /// Has no owner, so that deleting the cluster keeps the data, and a new one of the same name finds it.
    fn volume_claim(&self) -> Value {
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.spec.volume.storage_class_name,
            "resources": {"requests": {"storage": self.spec.volume.size}},
        });
        let mut claim = self.object("v1", "PersistentVolumeClaim", self.named("data"), "data", json!({"spec": spec}));
        claim["metadata"]["ownerReferences"] = Value::Null;
        claim
    }

    /// Lets one server go at any time, so that it never blocks a drain for good.
    fn disruption_budget(&self) -> Value {
        let role = Role::StreamServer;
        let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": self.selector(role)}});
        self.object(
            "policy/v1",
            "PodDisruptionBudget",
            role.deployment_name(self.cluster),
            role.name(),
            json!({"spec": spec}),
        )
    }

    fn named(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.cluster.name_any())
    }

    fn selector(&self, role: Role) -> Value {
        json!({CLUSTER_LABEL: self.cluster.name_any(), COMPONENT_LABEL: role.name()})
    }

    fn object(&self, api_version: &str, kind: &str, name: String, component: &str, mut fields: Value) -> Value {
        let (labels, owner) = (labels(&self.cluster.name_any(), component), self.cluster.controller_owner_ref(&()));
        fields["apiVersion"] = api_version.into();
        fields["kind"] = kind.into();
        fields["metadata"] = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
        fields
    }
}

#[cfg(test)]
mod tests;
