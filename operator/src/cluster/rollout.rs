//! Pushes changed config and secret files to running pods, and checks which settings each pod has loaded.

use eddyline_api::client::Client;
use eddyline_api::config_revision;
use eddyline_crds::Rollout;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::build::{COMPONENT_LABEL, Plan};
use super::{CLUSTER_LABEL, PROBE_TIMEOUT, Role};
use crate::context::Context;
use crate::nodes;
use crate::reconcile::Fault;

/// The pod annotation that `nudge` sets. When it changes, the kubelet refreshes the pod's ConfigMap and Secret volumes
/// at once, instead of after about a minute.
const FILES_ANNOTATION: &str = "eddyline.dev/files";
/// The most extra nudges that a pod gets while it still has old settings. A nudge changes the pod's `FILES_ANNOTATION`,
/// which makes the kubelet refresh the pod's files. Each extra nudge appends a `+` to the annotation, so the number of
/// `+` signs is the count so far.
const MAX_NUDGES: usize = 20;

pub struct RolloutStatus {
    pub rollout: Rollout,
    /// Why some pods do not have the current settings yet.
    pub lag: Option<Fault>,
    /// Why a stream server's pod is not running.
    pub trouble: Option<String>,
}

pub async fn observe(context: &Context, plan: &Plan<'_>, client: &Client) -> Result<RolloutStatus, Fault> {
    let api = context.scope.in_namespace_of::<Pod>(plan.cluster);
    let mut pods =
        api.list(&ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", plan.cluster.name_any()))).await?.items;
    pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
    let config = plan.config_file()?;
    let files = config_revision(
        format!("{config} {} {:?} {:?}", plan.token_file()?, plan.secrets.keys_version, plan.secrets.ca).as_bytes(),
    );
    let has_files = |pod: &&Pod| pod.annotations().get(FILES_ANNOTATION).is_some_and(|noted| noted.starts_with(&files));
    for pod in pods.iter().filter(|pod| !has_files(pod)) {
        nudge(&api, pod, &files).await?;
    }

    pods.retain(|pod| pod.labels().get(COMPONENT_LABEL).is_some_and(|role| role == Role::StreamServer.name()));
    let ask = |address: &str| {
        let client = client.at(&nodes::url(plan.spec, address));
        async move { tokio::time::timeout(PROBE_TIMEOUT, client.ok()?.settings(None)).await.ok()?.ok() }
    };
    let replies = join_all(pods.iter().filter_map(ready_address).map(ask)).await;
    let revision = config_revision(config.as_bytes());
    // Change the annotation again on pods that still have old settings. The kubelet may have reacted to the first
    // change before it saw the new ConfigMap.
    for (pod, reply) in pods.iter().filter(|pod| ready_address(pod).is_some()).zip(&replies) {
        let nudges = pod.annotations().get(FILES_ANNOTATION).and_then(|noted| noted.strip_prefix(&files));
        let is_behind = reply.as_ref().is_some_and(|reply| reply.revision != revision || reply.error.is_some());
        match nudges.map(str::len) {
            Some(nudges @ ..MAX_NUDGES) if is_behind => {
                nudge(&api, pod, &format!("{files}{}", "+".repeat(nudges + 1))).await?
            }
            _ => {}
        }
    }
    let pods_in_force = replies.iter().flatten().filter(|reply| reply.revision == revision).count();
    let lag = match replies.iter().flatten().find_map(|reply| reply.error.as_ref()) {
        Some(error) => Some(Fault::invalid(format!("a node keeps its earlier settings: {error}"))),
        None if pods_in_force == replies.len().max(1) => None,
        None => Some(Fault::new(
            "RollingOut",
            format!("revision {revision} is in force on {pods_in_force} of {} pods", replies.len()),
        )),
    };
    let rollout = Rollout { revision, pods: replies.len() as u32, pods_in_force: pods_in_force as u32 };
    Ok(RolloutStatus { rollout, lag, trouble: pods.iter().find_map(trouble) })
}

async fn nudge(api: &Api<Pod>, pod: &Pod, value: &str) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {FILES_ANNOTATION: value}}}));
    match api.patch(&pod.name_any(), &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn ready_address(pod: &Pod) -> Option<&str> {
    let status = pod.status.as_ref()?;
    let is_ready =
        status.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    status.pod_ip.as_deref().filter(|_| is_ready)
}

fn trouble(pod: &Pod) -> Option<String> {
    // Ignore a ready pod. Its status may still hold the termination message of an earlier crash, from which it has
    // recovered.
    let status = pod.status.as_ref().filter(|_| ready_address(pod).is_none())?;
    let container = status.container_statuses.iter().flatten().next();
    let last_words = container
        .and_then(|container| container.last_state.as_ref()?.terminated.as_ref()?.message.as_deref()?.lines().last());
    let waiting = container.and_then(|container| container.state.as_ref()?.waiting.as_ref()?.message.as_deref());
    let unscheduled = status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    let cause = last_words.or(waiting).or(unscheduled.and_then(|condition| condition.message.as_deref()))?;
    Some(format!("the pod {} does not run: {cause}", pod.name_any()))
}
