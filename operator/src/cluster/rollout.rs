//! Pushes changed config and secret files to running pods, and reports which settings they have loaded.

use eddyline_api::config_revision;
use eddyline_crds::cluster::ClusterSpec;
use eddyline_crds::{Cluster, Rollout};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::Parsed;
use super::canary::Settings;
use super::survey::Survey;
use crate::context::Context;
use crate::reconcile::Fault;
use crate::report::Report;

/// The pod annotation that `nudge` sets. When it changes, the kubelet refreshes the pod's ConfigMap and Secret volumes
/// at once, instead of after about a minute.
const FILES_ANNOTATION: &str = "eddyline.dev/files";
/// The most extra nudges that a pod gets while it still has old files. Each appends a `+` to the annotation, so the
/// number of `+` signs is the count so far.
const MAX_NUDGES: usize = 20;

/// The revisions of the files that the pods should have.
pub struct Files {
    pub config: String,
    pub tokens: String,
    pub keys: Option<String>,
    pub ca: Option<Vec<u8>>,
}

impl Files {
    fn revision(&self) -> String {
        config_revision(format!("{} {} {:?} {:?}", self.config, self.tokens, self.keys, self.ca).as_bytes())
    }

    /// Nudges the pods that have not been told of these files.
    pub async fn push(&self, context: &Context, cluster: &Cluster, pods: &[Pod]) -> kube::Result<()> {
        let revision = self.revision();
        for pod in pods.iter().filter(|pod| extra_nudges(pod, &revision).is_none()) {
            nudge(context, cluster, pod, &revision).await?;
        }
        Ok(())
    }

    /// Nudges the servers that still have old files. A kubelet may have reacted before it saw the new ones.
    pub async fn push_again(&self, context: &Context, cluster: &Cluster, survey: &Survey<'_>) -> kube::Result<()> {
        let revision = self.revision();
        for server in &survey.servers {
            let lacks_config =
                server.settings.as_ref().is_some_and(|it| it.revision != self.config || it.error.is_some());
            if let Some(nudges @ ..MAX_NUDGES) = extra_nudges(server.pod, &revision)
                && (lacks_config || server.lacks_tokens(&self.tokens))
            {
                nudge(context, cluster, server.pod, &format!("{revision}{}", "+".repeat(nudges + 1))).await?;
            }
        }
        Ok(())
    }
}

fn extra_nudges(pod: &Pod, revision: &str) -> Option<usize> {
    pod.annotations().get(FILES_ANNOTATION)?.strip_prefix(revision).map(str::len)
}

async fn nudge(context: &Context, cluster: &Cluster, pod: &Pod, value: &str) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {FILES_ANNOTATION: value}}}));
    match context.scope.in_namespace_of::<Pod>(cluster).patch(&pod.name_any(), &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Takes the canary's next step, and sets `status.settings` and the condition `SettingsInForce`.
pub fn report(
    mut settings: Settings,
    parsed: &Parsed,
    survey: &Survey<'_>,
    report: &mut Report<ClusterSpec>,
) -> Result<(), Fault> {
    let held_back = settings.advance(survey, report)?;
    let (revision, pods) = (settings.revision()?, survey.servers.len());
    let replies = Vec::from_iter(survey.servers.iter().filter_map(|server| server.settings.as_ref()));
    let pods_in_force = replies.iter().filter(|reply| reply.revision == revision).count();
    let refusal = replies.iter().find_map(|reply| reply.error.as_ref());
    let refusal = refusal.map(|error| Fault::invalid(format!("a node keeps its earlier settings: {error}")));
    let lag = (pods_in_force < pods.max(1)).then(|| {
        Fault::new("RollingOut", format!("revision {revision} is in force on {pods_in_force} of {pods} pods"))
    });
    let fault = parsed.fault(|field| field.starts_with("settings")).or(refusal).or(held_back).or(lag);
    report.set("SettingsInForce", fault.as_ref());
    let Settings { stable, canary, .. } = settings;
    report.details.settings = Some(Rollout {
        revision,
        pods: pods as u32,
        pods_in_force: pods_in_force as u32,
        stable: Some(stable),
        canary,
    });
    Ok(())
}
