//! The Deployment of one role.

use eddyline_crds::cluster::{Catalog, Opaque};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Plan, labels};
use crate::cluster::secrets::keys_secret;
use crate::cluster::{PORT, Role};
use crate::nodes;

const USER: u32 = 65_532;
/// Covers the node's shutdown delay, its drain and its farewell to the catalog.
const TERMINATION_GRACE_SECONDS: u32 = 45;

/// A volume's name, its place in the container, and its source.
type Mount = (&'static str, &'static str, Value);

impl Plan<'_> {
    pub fn deployment(&self, role: Role, replicas: u32) -> Value {
        let strategy = match self.spec.is_embedded() {
            // The volume takes one process at a time.
            true => json!({"type": "Recreate"}),
            false => json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}),
        };
        let template =
            json!({"metadata": {"labels": labels(&self.cluster.name_any(), role.name())}, "spec": self.pod(role)});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": self.selector(role)}, "strategy": strategy, "template": template});
        self.object("apps/v1", "Deployment", role.deployment_name(self.cluster), role.name(), json!({"spec": spec}))
    }

    fn pod(&self, role: Role) -> Value {
        let (scheduling, mounts) = (&self.spec.scheduling, self.mounts(role));
        let spread = match scheduling.topology_spread_constraints.as_slice() {
            [] => json!([{
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": self.selector(role)},
            }]),
            given => json!(given),
        };
        let pull_secrets = match self.spec.image_pull_secrets.as_slice() {
            [] => self.flags.image_pull_secret.iter().map(|name| json!({"name": name})).collect(),
            given => json!(given),
        };
        let volume = |(name, _, source): &Mount| {
            let mut volume = source.clone();
            volume["name"] = json!(name);
            volume
        };
        json!({
            "serviceAccountName": self.cluster.name_any(),
            "automountServiceAccountToken": false,
            // A Service called `eddyline` would put EDDYLINE_* variables into the environment.
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": TERMINATION_GRACE_SECONDS,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "imagePullSecrets": pull_secrets,
            "nodeSelector": scheduling.node_selector,
            "tolerations": scheduling.tolerations,
            "affinity": scheduling.affinity,
            "topologySpreadConstraints": spread,
            "priorityClassName": scheduling.priority_class_name,
            "containers": [self.container(role, &mounts)],
            "volumes": mounts.iter().map(volume).collect::<Value>(),
        })
    }

    fn container(&self, role: Role, mounts: &[Mount]) -> Value {
        let scheme = if self.spec.tls.is_some() { "HTTPS" } else { "HTTP" };
        let probe = |path: &str, period: u32, failures: u32| {
            let request = json!({"path": path, "port": "http", "scheme": scheme});
            json!({"httpGet": request, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 5})
        };
        let own_resources = match role {
            Role::StreamServer => &self.spec.stream_servers.resources,
            Role::CompactionWorker => &self.spec.compaction_workers.resources,
        };
        // A node sizes its caches and its query memory by the limit.
        let default_resources = || json!({"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"memory": "2Gi"}});
        let store_secret = self.spec.store.as_ref().and_then(|store| store.secret_ref.as_ref());
        json!({
            "name": "eddyline",
            "image": self.spec.image.as_ref().unwrap_or(&self.flags.image),
            "imagePullPolicy": self.spec.image_pull_policy.map_or_else(|| json!(self.flags.image_pull_policy), |policy| json!(policy)),
            "command": ["eddyline", "serve"],
            "env": self.environment(role),
            "envFrom": store_secret.map(|secret| json!([{"secretRef": secret}])),
            "ports": [{"name": "http", "containerPort": PORT}],
            "resources": own_resources.as_ref().or(self.spec.resources.as_ref()).map_or_else(default_resources, |given| json!(given)),
            "startupProbe": probe("/healthz", 1, 600),
            "livenessProbe": probe("/healthz", 10, 6),
            "readinessProbe": probe("/readyz", 2, 3),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": mounts.iter().map(|(name, path, _)| json!({"name": name, "mountPath": path})).collect::<Value>(),
        })
    }

    fn mounts(&self, role: Role) -> Vec<Mount> {
        let keys = keys_secret(&self.cluster.name_any(), self.spec);
        let mut mounts = vec![
            ("tmp", "/tmp", json!({"emptyDir": {}})),
            ("keys", "/etc/eddyline/keys", json!({"secret": {"secretName": keys, "optional": true}})),
        ];
        if role == Role::StreamServer {
            mounts.push(("config", "/etc/eddyline/config", json!({"configMap": {"name": self.named("config")}})));
            mounts.push(("tokens", "/etc/eddyline/tokens", json!({"secret": {"secretName": self.named("tokens")}})));
        }
        if let Some(tls) = &self.spec.tls {
            mounts.push(("tls", "/etc/eddyline/tls", json!({"secret": {"secretName": tls.secret_name}})));
        }
        match &self.spec.catalog {
            None => mounts.push((
                "data",
                "/var/lib/eddyline",
                json!({"persistentVolumeClaim": {"claimName": self.named("data")}}),
            )),
            Some(Catalog { ca_secret_ref: Some(ca), .. }) => {
                let source = json!({"secret": {"secretName": ca.name, "items": [{"key": ca.key, "path": "ca.crt"}]}});
                mounts.push(("catalog-ca", "/etc/eddyline/catalog-ca", source));
            }
            Some(_) => {}
        }
        mounts
    }

    /// Flags are given as variables, so that the spec's `env` can replace any of them.
    fn environment(&self, role: Role) -> Vec<Value> {
        let (spec, is_server) = (self.spec, role == Role::StreamServer);
        let text = |value: &str| Some(value.to_owned());
        let catalog_ca = spec.catalog.as_ref().and_then(|catalog| catalog.ca_secret_ref.as_ref());
        let values = [
            ("EDDYLINE_LISTEN", Some(format!("0.0.0.0:{PORT}"))),
            ("EDDYLINE_ADVERTISE", Some(nodes::url(spec, "$(POD_IP)"))),
            ("EDDYLINE_ROLE", text(if spec.is_embedded() { "all" } else { role.name() })),
            ("EDDYLINE_DATA_DIR", text("/var/lib/eddyline/data").filter(|_| spec.is_embedded())),
            ("EDDYLINE_STORE", spec.store.as_ref().map(|store| store.url.clone())),
            ("EDDYLINE_KEYS", text("/etc/eddyline/keys")),
            ("EDDYLINE_CONFIG", text("/etc/eddyline/config/config.yaml").filter(|_| is_server)),
            ("EDDYLINE_TOKENS", text("/etc/eddyline/tokens/tokens.yaml").filter(|_| is_server)),
            // Until the Service has stopped sending requests here.
            ("EDDYLINE_SHUTDOWN_DELAY", text("5s").filter(|_| is_server && !spec.is_embedded())),
            ("EDDYLINE_TLS_CERT", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.crt"))),
            ("EDDYLINE_TLS_KEY", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.key"))),
            ("EDDYLINE_TLS_CA", self.secrets.ca.as_ref().and(text("/etc/eddyline/tls/ca.crt"))),
            ("EDDYLINE_TLS_PEER_NAME", spec.tls.as_ref().map(|_| nodes::service_host(self.cluster))),
            ("PGSSLROOTCERT", catalog_ca.and(text("/etc/eddyline/catalog-ca/ca.crt"))),
            ("PGSSLMODE", catalog_ca.and(text("verify-full"))),
        ];
        let mut variables = vec![json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})];
        variables.extend(values.into_iter().filter_map(|(name, value)| Some(json!({"name": name, "value": value?}))));
        variables.extend(
            spec.catalog
                .iter()
                .map(|catalog| json!({"name": "EDDYLINE_CATALOG", "valueFrom": {"secretKeyRef": catalog.secret_ref}})),
        );
        variables.retain(|ours| !spec.env.iter().any(|given: &Opaque| given.get("name") == Some(&ours["name"])));
        variables.into_iter().chain(spec.env.iter().map(|given| json!(given))).collect()
    }
}
