//! What all of a cluster's pods share, whether they run a node or a Job.

use std::collections::BTreeMap;

use eddyline_crds::cluster::{Opaque, SecretRef};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EnvFromSource, EnvVar, EnvVarSource, LocalObjectReference, PodSecurityContext, PodSpec,
    PodTemplateSpec, ResourceRequirements, SeccompProfile, SecretEnvSource, SecretKeySelector, SecretVolumeSource,
    SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Plan;

const USER: i64 = 65_532;
/// Long enough for a node to wait out its shutdown delay, finish its requests, and leave the cluster.
const TERMINATION_GRACE_SECONDS: i64 = 45;
pub const TLS_CA_PATH: &str = "/etc/eddyline/tls/ca.crt";

/// A volume, and its path in the container.
pub type Mount = (Volume, &'static str);

pub fn secret_volume(name: &str, source: SecretVolumeSource) -> Volume {
    Volume { name: name.into(), secret: Some(source), ..Volume::default() }
}

pub fn whole_secret(secret: String) -> SecretVolumeSource {
    SecretVolumeSource { secret_name: Some(secret), ..SecretVolumeSource::default() }
}

/// The variables that have a value.
pub fn variables<'a>(values: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Vec<EnvVar> {
    let values = values.into_iter().filter(|(_, value)| value.is_some());
    values.map(|(name, value)| EnvVar { name: name.into(), value, value_from: None }).collect()
}

pub fn variable_from_secret(name: &str, secret: String, key: String) -> EnvVar {
    let secret_key_ref = Some(SecretKeySelector { name: secret, key, optional: None });
    EnvVar {
        name: name.into(),
        value: None,
        value_from: Some(EnvVarSource { secret_key_ref, ..EnvVarSource::default() }),
    }
}

/// Makes a variable of each of the Secret's entries.
pub fn variables_of_secret(secret: &SecretRef, prefix: Option<&str>) -> EnvFromSource {
    let secret_ref = Some(SecretEnvSource { name: secret.name.clone(), optional: None });
    EnvFromSource { secret_ref, prefix: prefix.map(str::to_owned), config_map_ref: None }
}

pub fn extend(list: &mut Value, items: impl IntoIterator<Item = Opaque>) {
    let earlier = list.as_array().cloned().unwrap_or_default();
    *list = earlier.into_iter().chain(items.into_iter().map(Value::Object)).collect();
}

impl Plan<'_> {
    /// A container that runs `eddyline` with `arguments`.
    pub(super) fn container(&self, arguments: Vec<String>) -> Container {
        let quantity = |name: &str, amount: &str| (name.to_owned(), Quantity(amount.into()));
        let pull_policy = self.spec.image_pull_policy.map(|policy| format!("{policy:?}"));
        Container {
            name: "eddyline".into(),
            image: Some(self.spec.image.as_ref().unwrap_or(&self.flags.image).clone()),
            image_pull_policy: pull_policy.or_else(|| Some(self.flags.image_pull_policy.clone())),
            command: Some([vec!["eddyline".into()], arguments].concat()),
            // The defaults include a memory limit, because a node sizes its caches and its query memory from it.
            resources: Some(ResourceRequirements {
                requests: Some([quantity("cpu", "100m"), quantity("memory", "512Mi")].into()),
                limits: Some([quantity("memory", "2Gi")].into()),
                claims: None,
            }),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
                ..SecurityContext::default()
            }),
            ..Container::default()
        }
    }

    /// `base` has the fields that are particular to this kind of pod. Add the rest with [`Self::complete`].
    pub(super) fn pod(
        &self,
        labels: BTreeMap<String, String>,
        container: Container,
        mounts: Vec<Mount>,
        base: PodSpec,
    ) -> PodTemplateSpec {
        let (scheduling, template) = (&self.spec.scheduling, &self.spec.pod_template);
        let pull_secrets = match self.spec.image_pull_secrets.as_slice() {
            [] => self.flags.image_pull_secret.clone(),
            given => given.iter().map(|secret| secret.name.clone()).collect(),
        };
        let mount = |(volume, path): &Mount| VolumeMount {
            name: volume.name.clone(),
            mount_path: (*path).into(),
            ..VolumeMount::default()
        };
        let user = template.security_context.is_none().then_some(USER);
        let spec = PodSpec {
            service_account_name: Some(self.cluster.name_any()),
            automount_service_account_token: Some(false),
            // Turn service links off. With them, a Service named `eddyline` would make Kubernetes set `EDDYLINE_*`
            // variables in the pod, and the node would read those as flags.
            enable_service_links: Some(false),
            termination_grace_period_seconds: Some(TERMINATION_GRACE_SECONDS),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: user,
                run_as_group: user,
                fs_group: user,
                fs_group_change_policy: Some("OnRootMismatch".into()),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
                ..PodSecurityContext::default()
            }),
            image_pull_secrets: Some(pull_secrets.into_iter().map(|name| LocalObjectReference { name }).collect()),
            node_selector: Some(scheduling.node_selector.clone()),
            priority_class_name: scheduling.priority_class_name.clone(),
            containers: vec![Container { volume_mounts: Some(mounts.iter().map(mount).collect()), ..container }],
            volumes: Some(mounts.into_iter().map(|(volume, _)| volume).collect()),
            ..base
        };
        let metadata = ObjectMeta {
            labels: Some(template.labels.clone().into_iter().chain(labels).collect()),
            annotations: Some(template.annotations.clone()).filter(|annotations| !annotations.is_empty()),
            ..ObjectMeta::default()
        };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
    }

    /// Copies into a pod's template the fields of the cluster's spec that use Kubernetes' own schema, such as
    /// `tolerations`. They stay raw JSON so that the API server validates them: parsing them into Rust types would
    /// silently drop a misspelled key, or a key from a newer Kubernetes.
    pub fn complete(&self, template: &mut Value) {
        let (scheduling, given, pod) = (&self.spec.scheduling, self.spec.pod_template.clone(), &mut template["spec"]);
        pod["tolerations"] = json!(scheduling.tolerations);
        pod["affinity"] = json!(scheduling.affinity);
        for (name, value) in given.security_context.into_iter().flatten() {
            pod["securityContext"][name] = value;
        }
        extend(&mut pod["volumes"], given.volumes);
        extend(&mut pod["containers"][0]["volumeMounts"], given.volume_mounts);
        if !given.sidecars.is_empty() {
            // Kubernetes' own kind of sidecar, which also lets a Job end.
            let restarting = |mut sidecar: Opaque| {
                sidecar.insert("restartPolicy".into(), "Always".into());
                sidecar
            };
            extend(&mut pod["initContainers"], given.sidecars.into_iter().map(restarting));
        }
    }
}
