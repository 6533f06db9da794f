//! Builds the Deployment for one role.

use eddyline_crds::cluster::{Catalog, Opaque};
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource, EnvFromSource, EnvVar,
    EnvVarSource, HTTPGetAction, KeyToPath, LocalObjectReference, ObjectFieldSelector,
    PersistentVolumeClaimVolumeSource, PodSecurityContext, PodSpec, PodTemplateSpec, Probe, ResourceRequirements,
    SeccompProfile, SecretEnvSource, SecretKeySelector, SecretVolumeSource, SecurityContext, TopologySpreadConstraint,
    Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{PORT_NAME, PORTS, Plan, labels};
use crate::cluster::secrets::keys_secret;
use crate::cluster::{PORT, POSTGRES_PORT, Role};
use crate::nodes;

const USER: i64 = 65_532;
/// Long enough for a node to wait out its shutdown delay, finish its requests, and leave the cluster.
const TERMINATION_GRACE_SECONDS: i64 = 45;

/// A volume, and its path in the container.
type Mount = (Volume, &'static str);

impl Plan<'_> {
    /// Builds the role's Deployment, except for fields such as `tolerations` that are copied from the cluster's spec as
    /// raw JSON. Before applying the Deployment, add those fields to its JSON with [`Self::add_verbatim_fields`].
    pub fn deployment(&self, role: Role, replicas: u32) -> Deployment {
        let one_by_one = RollingUpdateDeployment {
            max_unavailable: Some(IntOrString::Int(0)),
            max_surge: Some(IntOrString::Int(1)),
        };
        let strategy = match self.spec.is_embedded() {
            // Stop the old pod before starting the new one, because only one process may use the volume at a time.
            true => DeploymentStrategy { type_: Some("Recreate".into()), rolling_update: None },
            false => DeploymentStrategy { type_: Some("RollingUpdate".into()), rolling_update: Some(one_by_one) },
        };
        let metadata =
            ObjectMeta { labels: Some(labels(&self.cluster.name_any(), role.name())), ..ObjectMeta::default() };
        let spec = DeploymentSpec {
            replicas: Some(replicas.cast_signed()),
            selector: self.selector(role),
            strategy: Some(strategy),
            template: PodTemplateSpec { metadata: Some(metadata), spec: Some(self.pod(role)) },
            ..DeploymentSpec::default()
        };
        Deployment {
            metadata: self.metadata(role.deployment_name(self.cluster), role.name()),
            spec: Some(spec),
            status: None,
        }
    }

    /// Copies into `deployment` the fields of the cluster's spec that use Kubernetes' own schema, such as
    /// `tolerations`. They stay raw JSON so that the API server validates them: parsing them into Rust types would
    /// silently drop a misspelled key, or a key from a newer Kubernetes.
    pub fn add_verbatim_fields(&self, role: Role, deployment: &mut Value) {
        let (scheduling, pod) = (&self.spec.scheduling, &mut deployment["spec"]["template"]["spec"]);
        pod["tolerations"] = json!(scheduling.tolerations);
        pod["affinity"] = json!(scheduling.affinity);
        if !scheduling.topology_spread_constraints.is_empty() {
            pod["topologySpreadConstraints"] = json!(scheduling.topology_spread_constraints);
        }
        let container = &mut pod["containers"][0];
        let own_resources = match role {
            Role::StreamServer => &self.spec.stream_servers.resources,
            Role::CompactionWorker => &self.spec.compaction_workers.resources,
        };
        if let Some(resources) = own_resources.as_ref().or(self.spec.resources.as_ref()) {
            container["resources"] = json!(resources);
        }
        if let Some(variables) = container["env"].as_array_mut() {
            variables.extend(self.spec.env.iter().cloned().map(Value::Object));
        }
    }

    fn pod(&self, role: Role) -> PodSpec {
        let (scheduling, mounts) = (&self.spec.scheduling, self.mounts(role));
        let across_nodes = TopologySpreadConstraint {
            max_skew: 1,
            topology_key: "kubernetes.io/hostname".into(),
            when_unsatisfiable: "ScheduleAnyway".into(),
            label_selector: Some(self.selector(role)),
            ..TopologySpreadConstraint::default()
        };
        let pull_secrets = match self.spec.image_pull_secrets.as_slice() {
            [] => self.flags.image_pull_secret.clone(),
            given => given.iter().map(|secret| secret.name.clone()).collect(),
        };
        PodSpec {
            service_account_name: Some(self.cluster.name_any()),
            automount_service_account_token: Some(false),
            // Turn service links off. With them, a Service named `eddyline` would make Kubernetes set `EDDYLINE_*`
            // variables in the pod, and the node would read those as flags.
            enable_service_links: Some(false),
            termination_grace_period_seconds: Some(TERMINATION_GRACE_SECONDS),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(USER),
                run_as_group: Some(USER),
                fs_group: Some(USER),
                fs_group_change_policy: Some("OnRootMismatch".into()),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
                ..PodSecurityContext::default()
            }),
            image_pull_secrets: Some(pull_secrets.into_iter().map(|name| LocalObjectReference { name }).collect()),
            node_selector: Some(scheduling.node_selector.clone()),
            topology_spread_constraints: Some(vec![across_nodes]),
            priority_class_name: scheduling.priority_class_name.clone(),
            containers: vec![self.container(role, &mounts)],
            volumes: Some(mounts.into_iter().map(|(volume, _)| volume).collect()),
            ..PodSpec::default()
        }
    }

    fn container(&self, role: Role, mounts: &[Mount]) -> Container {
        let quantity = |name: &str, amount: &str| (name.to_owned(), Quantity(amount.into()));
        let store_secret =
            self.spec.store.as_ref().and_then(|store| store.secret_ref.as_ref()).map(|secret| EnvFromSource {
                secret_ref: Some(SecretEnvSource { name: secret.name.clone(), optional: None }),
                ..EnvFromSource::default()
            });
        let mount = |(volume, path): &Mount| VolumeMount {
            name: volume.name.clone(),
            mount_path: (*path).into(),
            ..VolumeMount::default()
        };
        let ports = PORTS.into_iter().filter(|(name, _)| *name == PORT_NAME || role == Role::StreamServer);
        let ports = ports.map(|(name, number)| ContainerPort {
            name: Some(name.into()),
            container_port: number.into(),
            ..ContainerPort::default()
        });
        let pull_policy = self.spec.image_pull_policy.map(|policy| format!("{policy:?}"));
        Container {
            name: "eddyline".into(),
            image: Some(self.spec.image.as_ref().unwrap_or(&self.flags.image).clone()),
            image_pull_policy: pull_policy.or_else(|| Some(self.flags.image_pull_policy.clone())),
            command: Some(vec!["eddyline".into(), "serve".into()]),
            env: Some(self.environment(role)),
            env_from: store_secret.map(|secret| vec![secret]),
            ports: Some(ports.collect()),
            // The defaults include a memory limit, because a node sizes its caches and its query memory from it.
            resources: Some(ResourceRequirements {
                requests: Some([quantity("cpu", "100m"), quantity("memory", "512Mi")].into()),
                limits: Some([quantity("memory", "2Gi")].into()),
                claims: None,
            }),
            startup_probe: Some(self.probe("/healthz", 1, 600)),
            liveness_probe: Some(self.probe("/healthz", 10, 6)),
            readiness_probe: Some(self.probe("/readyz", 2, 3)),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
                ..SecurityContext::default()
            }),
            volume_mounts: Some(mounts.iter().map(mount).collect()),
            ..Container::default()
        }
    }

    fn probe(&self, path: &str, period_seconds: i32, failures: i32) -> Probe {
        let request = HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String(PORT_NAME.into()),
            scheme: Some(if self.spec.tls.is_some() { "HTTPS" } else { "HTTP" }.into()),
            ..HTTPGetAction::default()
        };
        Probe {
            http_get: Some(request),
            period_seconds: Some(period_seconds),
            failure_threshold: Some(failures),
            timeout_seconds: Some(5),
            ..Probe::default()
        }
    }

    fn mounts(&self, role: Role) -> Vec<Mount> {
        let named = |name: &str| Volume { name: name.into(), ..Volume::default() };
        let source = |secret: String| SecretVolumeSource { secret_name: Some(secret), ..SecretVolumeSource::default() };
        let secret = |name: &str, source| Volume { secret: Some(source), ..named(name) };
        let keys =
            SecretVolumeSource { optional: Some(true), ..source(keys_secret(&self.cluster.name_any(), self.spec)) };
        let mut mounts = vec![
            (Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..named("tmp") }, "/tmp"),
            (secret("keys", keys), "/etc/eddyline/keys"),
        ];
        if role == Role::StreamServer {
            let config = ConfigMapVolumeSource { name: self.named("config"), ..ConfigMapVolumeSource::default() };
            mounts.push((Volume { config_map: Some(config), ..named("config") }, "/etc/eddyline/config"));
            mounts.push((secret("tokens", source(self.named("tokens"))), "/etc/eddyline/tokens"));
        }
        if let Some(tls) = &self.spec.tls {
            mounts.push((secret("tls", source(tls.secret_name.clone())), "/etc/eddyline/tls"));
        }
        match &self.spec.catalog {
            None => {
                let claim = PersistentVolumeClaimVolumeSource { claim_name: self.named("data"), read_only: None };
                mounts.push((Volume { persistent_volume_claim: Some(claim), ..named("data") }, "/var/lib/eddyline"));
            }
            Some(Catalog { ca_secret_ref: Some(ca), .. }) => {
                let items = Some(vec![KeyToPath { key: ca.key.clone(), path: "ca.crt".into(), mode: None }]);
                mounts.push((
                    secret("catalog-ca", SecretVolumeSource { items, ..source(ca.name.clone()) }),
                    "/etc/eddyline/catalog-ca",
                ));
            }
            Some(_) => {}
        }
        mounts
    }

    /// The node's flags, as environment variables so that the spec's `env` can override any of them.
    fn environment(&self, role: Role) -> Vec<EnvVar> {
        let (spec, is_server) = (self.spec, role == Role::StreamServer);
        let text = |value: &str| Some(value.to_owned());
        let catalog_ca = spec.catalog.as_ref().and_then(|catalog| catalog.ca_secret_ref.as_ref());
        let values = [
            ("EDDYLINE_LISTEN", Some(format!("0.0.0.0:{PORT}"))),
            ("EDDYLINE_PG_LISTEN", is_server.then(|| format!("0.0.0.0:{POSTGRES_PORT}"))),
            ("EDDYLINE_ADVERTISE", Some(nodes::url(spec, "$(POD_IP)"))),
            ("EDDYLINE_ROLE", text(if spec.is_embedded() { "all" } else { role.name() })),
            ("EDDYLINE_DATA_DIR", text("/var/lib/eddyline/data").filter(|_| spec.is_embedded())),
            ("EDDYLINE_STORE", spec.store.as_ref().map(|store| store.url.clone())),
            ("EDDYLINE_KEYS", text("/etc/eddyline/keys")),
            ("EDDYLINE_CONFIG", text("/etc/eddyline/config/config.yaml").filter(|_| is_server)),
            ("EDDYLINE_TOKENS", text("/etc/eddyline/tokens/tokens.yaml").filter(|_| is_server)),
            // Keep serving until the Service has stopped routing requests to this pod.
            ("EDDYLINE_SHUTDOWN_DELAY", text("5s").filter(|_| is_server && !spec.is_embedded())),
            ("EDDYLINE_TLS_CERT", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.crt"))),
            ("EDDYLINE_TLS_KEY", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.key"))),
            ("EDDYLINE_TLS_CA", self.secrets.ca.as_ref().and(text("/etc/eddyline/tls/ca.crt"))),
            ("EDDYLINE_TLS_PEER_NAME", spec.tls.as_ref().map(|_| nodes::service_host(self.cluster))),
            ("PGSSLROOTCERT", catalog_ca.and(text("/etc/eddyline/catalog-ca/ca.crt"))),
            ("PGSSLMODE", catalog_ca.and(text("verify-full"))),
        ];
        let from = |name: &str, source| EnvVar { name: name.into(), value: None, value_from: Some(source) };
        let pod_ip = ObjectFieldSelector { field_path: "status.podIP".into(), api_version: None };
        let mut variables = vec![from("POD_IP", EnvVarSource { field_ref: Some(pod_ip), ..EnvVarSource::default() })];
        for (name, value) in values.into_iter().filter(|(_, value)| value.is_some()) {
            variables.push(EnvVar { name: name.into(), value, value_from: None });
        }
        if let Some(Catalog { secret_ref, .. }) = &spec.catalog {
            let url = SecretKeySelector { name: secret_ref.name.clone(), key: secret_ref.key.clone(), optional: None };
            variables
                .push(from("EDDYLINE_CATALOG", EnvVarSource { secret_key_ref: Some(url), ..EnvVarSource::default() }));
        }
        let is_given =
            |name: &str| spec.env.iter().any(|given: &Opaque| given.get("name").is_some_and(|it| it == name));
        variables.retain(|variable| !is_given(&variable.name));
        variables
    }
}
