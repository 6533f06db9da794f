//! Builds the CronJob that backs a cluster up, and the Job that restores one.

use std::collections::BTreeMap;

use eddyline_crds::cluster::{Backup, RestoreFrom};
use k8s_openapi::api::batch::v1::{CronJob, CronJobSpec, Job, JobSpec, JobTemplateSpec};
use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, SecretVolumeSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;

use super::pod::{TLS_CA_PATH, secret_volume, variable_from_secret, variables, variables_of_secret, whole_secret};
use super::{JOB_LABEL, Plan, labels};
use crate::cluster::{CLUSTER_LABEL, Role};
use crate::nodes;

impl Plan<'_> {
    /// Before applying the CronJob, pass the JSON of its pod's template to [`Self::complete`]. That adds
    /// neither `env` nor `resources`, which are meant for nodes.
    pub fn backup_cron_job(&self, backup: &Backup) -> CronJob {
        let url = nodes::url(self.spec, &nodes::service_host(self.cluster));
        let mut env =
            variables([("EDDYLINE_URL", Some(url)), ("EDDYLINE_TLS_CA", self.has_ca.then(|| TLS_CA_PATH.into()))]);
        env.push(variable_from_secret("EDDYLINE_TOKEN", self.named("admin"), "token".into()));
        let container = Container {
            env: Some(env),
            env_from: backup.secret_ref.as_ref().map(|secret| vec![variables_of_secret(secret, None)]),
            ..self.container(vec!["backup".into(), format!("--keep={}", backup.keep), backup.url.clone()])
        };
        let authority = self.spec.tls.as_ref().filter(|_| self.has_ca).map(|tls| {
            let items = Some(vec![KeyToPath { key: "ca.crt".into(), path: "ca.crt".into(), mode: None }]);
            (
                secret_volume("tls", SecretVolumeSource { items, ..whole_secret(tls.secret_name.clone()) }),
                "/etc/eddyline/tls",
            )
        });
        // A failed pod stays, so that its last words can be read.
        let base = PodSpec { restart_policy: Some("Never".into()), ..PodSpec::default() };
        let template = self.pod(self.job_labels("backup"), container, Vec::from_iter(authority), base);
        let spec = CronJobSpec {
            schedule: backup.schedule.clone(),
            time_zone: Some("Etc/UTC".into()),
            suspend: Some(false),
            concurrency_policy: Some("Forbid".into()),
            successful_jobs_history_limit: Some(1),
            failed_jobs_history_limit: Some(1),
            job_template: JobTemplateSpec {
                metadata: Some(ObjectMeta {
                    labels: Some(labels(&self.cluster.name_any(), "backup")),
                    ..ObjectMeta::default()
                }),
                spec: Some(JobSpec { backoff_limit: Some(2), template, ..JobSpec::default() }),
            },
            starting_deadline_seconds: None,
        };
        CronJob { metadata: self.metadata(self.named("backup"), "backup"), spec: Some(spec), status: None }
    }

    /// Its pod is set up like a compaction worker's, and is completed as one.
    pub fn restore_job(&self, source: &RestoreFrom) -> Job {
        let mut arguments =
            Vec::from(["restore", "--if-empty", "--report=/dev/termination-log", &source.url].map(str::to_owned));
        arguments.extend(source.backup.as_ref().map(|name| format!("--backup={name}")));
        let mut container = self.node_container(Role::CompactionWorker, arguments);
        let credentials =
            source.secret_ref.as_ref().map(|secret| variables_of_secret(secret, Some("EDDYLINE_BACKUP_")));
        container.env_from.get_or_insert_default().extend(credentials);
        // It tries until it succeeds or the spec changes.
        let base = PodSpec { restart_policy: Some("OnFailure".into()), ..PodSpec::default() };
        let template = self.pod(self.job_labels("restore"), container, self.mounts(Role::CompactionWorker), base);
        let spec = JobSpec {
            backoff_limit: Some(i32::MAX),
            // Two restores at once would delete each other's objects.
            pod_replacement_policy: Some("Failed".into()),
            template,
            ..JobSpec::default()
        };
        Job { metadata: self.metadata(self.named("restore"), "restore"), spec: Some(spec), status: None }
    }

    fn job_labels(&self, component: &str) -> BTreeMap<String, String> {
        let mut labels = labels(&self.cluster.name_any(), component);
        labels.remove(CLUSTER_LABEL);
        labels.insert(JOB_LABEL.into(), self.cluster.name_any());
        labels
    }
}
