//! Builds the Deployment for one role.

use eddyline_api::Size;
use eddyline_crds::cluster::{Catalog, Opaque};
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource, EnvVar, EnvVarSource, HTTPGetAction,
    KeyToPath, ObjectFieldSelector, PersistentVolumeClaimVolumeSource, PodSpec, Probe, SecretVolumeSource,
    TopologySpreadConstraint, Volume,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::pod::{
    Mount, TLS_CA_PATH, extend, secret_volume, variable_from_secret, variables, variables_of_secret, whole_secret,
};
use super::{PORT_NAME, PORTS, Plan, labels};
use crate::cluster::secrets::keys_secret;
use crate::cluster::{PORT, POSTGRES_PORT, Role};
use crate::nodes;

const DEFAULT_SCRATCH_SIZE: Size = Size(40 << 30);

impl Plan<'_> {
    /// Before applying the Deployment, pass the JSON of its template to [`Self::complete_node`].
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
        let across_nodes = TopologySpreadConstraint {
            max_skew: 1,
            topology_key: "kubernetes.io/hostname".into(),
            when_unsatisfiable: "ScheduleAnyway".into(),
            label_selector: Some(self.selector(role)),
            ..TopologySpreadConstraint::default()
        };
        let ports = PORTS.into_iter().filter(|(name, _)| *name == PORT_NAME || role.is_server());
        let ports = ports.map(|(name, number)| ContainerPort {
            name: Some(name.into()),
            container_port: number.into(),
            ..ContainerPort::default()
        });
        let container = Container {
            ports: Some(ports.collect()),
            startup_probe: Some(self.probe("/healthz", 1, 600)),
            liveness_probe: Some(self.probe("/healthz", 10, 6)),
            readiness_probe: Some(self.probe("/readyz", 2, 3)),
            ..self.node_container(role, vec!["serve".into()])
        };
        let base = PodSpec { topology_spread_constraints: Some(vec![across_nodes]), ..PodSpec::default() };
        let spec = DeploymentSpec {
            replicas: Some(replicas.cast_signed()),
            selector: self.selector(role),
            strategy: Some(strategy),
            template: self.pod(labels(&self.cluster.name_any(), role.name()), container, self.mounts(role), base),
            ..DeploymentSpec::default()
        };
        Deployment {
            metadata: self.metadata(role.deployment_name(self.cluster), role.name()),
            spec: Some(spec),
            status: None,
        }
    }

    /// Like [`Self::complete`], for a pod that has the role's resources and flags.
    pub fn complete_node(&self, role: Role, template: &mut Value) {
        self.complete(template);
        let (spec, pod) = (self.spec, &mut template["spec"]);
        if !spec.scheduling.topology_spread_constraints.is_empty() {
            pod["topologySpreadConstraints"] = json!(spec.scheduling.topology_spread_constraints);
        }
        let own_resources = match role {
            Role::StreamServer => spec.stream_servers.resources.as_ref(),
            Role::QueryServer => spec.query_servers.as_ref().and_then(|servers| servers.resources.as_ref()),
            Role::CompactionWorker => spec.compaction_workers.resources.as_ref(),
        };
        let container = &mut pod["containers"][0];
        if let Some(resources) = own_resources.or(spec.resources.as_ref()) {
            container["resources"] = json!(resources);
        }
        extend(&mut container["env"], spec.env.clone());
    }

    /// A container that can open the catalog and the store.
    pub(super) fn node_container(&self, role: Role, arguments: Vec<String>) -> Container {
        let store_secret = self.spec.store.as_ref().and_then(|store| store.secret_ref.as_ref());
        let env_from = store_secret.map(|secret| vec![variables_of_secret(secret, None)]);
        Container { env: Some(self.environment(role)), env_from, ..self.container(arguments) }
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

    fn scratch_size(&self) -> Size {
        self.spec.scratch_size.unwrap_or(DEFAULT_SCRATCH_SIZE)
    }

    pub(super) fn mounts(&self, role: Role) -> Vec<Mount> {
        let named = |name: &str| Volume { name: name.into(), ..Volume::default() };
        let keys = SecretVolumeSource {
            optional: Some(true),
            ..whole_secret(keys_secret(&self.cluster.name_any(), self.spec))
        };
        let scratch = EmptyDirVolumeSource { size_limit: Some(Quantity(self.scratch_size().into())), medium: None };
        let mut mounts = vec![
            (Volume { empty_dir: Some(scratch), ..named("tmp") }, "/tmp"),
            (secret_volume("keys", keys), "/etc/eddyline/keys"),
        ];
        if role.is_server() {
            let config = ConfigMapVolumeSource { name: self.named("config"), ..ConfigMapVolumeSource::default() };
            mounts.push((Volume { config_map: Some(config), ..named("config") }, "/etc/eddyline/config"));
            mounts.push((secret_volume("tokens", whole_secret(self.named("tokens"))), "/etc/eddyline/tokens"));
        }
        if let Some(tls) = &self.spec.tls {
            mounts.push((secret_volume("tls", whole_secret(tls.secret_name.clone())), "/etc/eddyline/tls"));
        }
        match &self.spec.catalog {
            None => {
                let claim = PersistentVolumeClaimVolumeSource { claim_name: self.named("data"), read_only: None };
                mounts.push((Volume { persistent_volume_claim: Some(claim), ..named("data") }, "/var/lib/eddyline"));
            }
            Some(Catalog { ca_secret_ref: Some(ca), .. }) => {
                let items = Some(vec![KeyToPath { key: ca.key.clone(), path: "ca.crt".into(), mode: None }]);
                let source = SecretVolumeSource { items, ..whole_secret(ca.name.clone()) };
                mounts.push((secret_volume("catalog-ca", source), "/etc/eddyline/catalog-ca"));
            }
            Some(_) => {}
        }
        mounts
    }

    /// The node's flags, as environment variables so that the spec's `env` can override any of them.
    fn environment(&self, role: Role) -> Vec<EnvVar> {
        let (spec, is_server) = (self.spec, role.is_server());
        let text = |value: &str| Some(value.to_owned());
        let catalog_ca = spec.catalog.as_ref().and_then(|catalog| catalog.ca_secret_ref.as_ref());
        let (any_address, own_address) = if self.is_ipv6 { ("[::]", "[$(POD_IP)]") } else { ("0.0.0.0", "$(POD_IP)") };
        let name = format!("{}/{}", self.cluster.namespace().unwrap_or_default(), self.cluster.name_any());
        let pod_ip = ObjectFieldSelector { field_path: "status.podIP".into(), api_version: None };
        let pod_ip = Some(EnvVarSource { field_ref: Some(pod_ip), ..EnvVarSource::default() });
        let mut all = vec![EnvVar { name: "POD_IP".into(), value: None, value_from: pod_ip }];
        all.extend(variables([
            ("EDDYLINE_LISTEN", Some(format!("{any_address}:{PORT}"))),
            ("EDDYLINE_PG_LISTEN", is_server.then(|| format!("{any_address}:{POSTGRES_PORT}"))),
            ("EDDYLINE_ADVERTISE", Some(nodes::url(spec, own_address))),
            ("EDDYLINE_CLUSTER_NAME", Some(name)),
            ("EDDYLINE_ROLE", text(if spec.is_embedded() { "all" } else { role.name() })),
            ("EDDYLINE_DATA_DIR", text("/var/lib/eddyline/data").filter(|_| spec.is_embedded())),
            // The kubelet evicts a pod that passes the volume's limit, so these two leave a tenth of it free.
            ("EDDYLINE_SPILL_BYTES", Some((self.scratch_size().0 / 2).to_string())),
            ("EDDYLINE_DISK_CACHE_BYTES", Some((self.scratch_size().0 / 5 * 2).to_string())),
            ("EDDYLINE_SCRATCH_DIR", text("/tmp/eddyline")),
            ("EDDYLINE_STORE", spec.store.as_ref().map(|store| store.url.clone())),
            ("EDDYLINE_KEYS", text("/etc/eddyline/keys")),
            ("EDDYLINE_CONFIG", text("/etc/eddyline/config/config.yaml").filter(|_| is_server)),
            ("EDDYLINE_TOKENS", text("/etc/eddyline/tokens/tokens.yaml").filter(|_| is_server)),
            // Keep serving until the Service has stopped routing requests to this pod.
            ("EDDYLINE_SHUTDOWN_DELAY", text("5s").filter(|_| is_server && !spec.is_embedded())),
            ("EDDYLINE_TLS_CERT", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.crt"))),
            ("EDDYLINE_TLS_KEY", spec.tls.as_ref().and(text("/etc/eddyline/tls/tls.key"))),
            ("EDDYLINE_TLS_CA", text(TLS_CA_PATH).filter(|_| self.has_ca)),
            ("EDDYLINE_TLS_PEER_NAME", spec.tls.as_ref().map(|_| nodes::service_host(self.cluster))),
            ("PGSSLROOTCERT", catalog_ca.and(text("/etc/eddyline/catalog-ca/ca.crt"))),
            ("PGSSLMODE", catalog_ca.and(text("verify-full"))),
        ]));
        if let Some(Catalog { secret_ref, .. }) = &spec.catalog {
            all.push(variable_from_secret("EDDYLINE_CATALOG", secret_ref.name.clone(), secret_ref.key.clone()));
        }
        let is_given =
            |name: &str| spec.env.iter().any(|given: &Opaque| given.get("name").is_some_and(|it| it == name));
        all.retain(|variable| !is_given(&variable.name));
        all
    }
}
