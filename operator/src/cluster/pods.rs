//! Lists a cluster's pods, and reads their status.

use eddyline_crds::Cluster;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, Pod};
use kube::ResourceExt;
use kube::api::ListParams;

use super::build::{COMPONENT_LABEL, JOB_LABEL};
use super::{CLUSTER_LABEL, Role};
use crate::context::Context;

/// The pods of all roles, without those that are stopping.
pub async fn nodes(context: &Context, cluster: &Cluster) -> kube::Result<Vec<Pod>> {
    list(context, cluster, &format!("{CLUSTER_LABEL}={}", cluster.name_any())).await
}

/// The newest pod of the cluster's Jobs for `component`.
pub async fn last_of_job(context: &Context, cluster: &Cluster, component: &str) -> kube::Result<Option<Pod>> {
    let pods =
        list(context, cluster, &format!("{JOB_LABEL}={},{COMPONENT_LABEL}={component}", cluster.name_any())).await?;
    Ok(pods.into_iter().max_by_key(ResourceExt::creation_timestamp))
}

async fn list(context: &Context, cluster: &Cluster, labels: &str) -> kube::Result<Vec<Pod>> {
    let pods = context.scope.in_namespace_of::<Pod>(cluster).list(&ListParams::default().labels(labels)).await?;
    Ok(pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).collect())
}

pub fn role(pod: &Pod) -> Option<Role> {
    Role::ALL.into_iter().find(|role| pod.labels().get(COMPONENT_LABEL).is_some_and(|name| name == role.name()))
}

pub fn ready_address(pod: &Pod) -> Option<&str> {
    let status = pod.status.as_ref()?;
    let is_ready =
        status.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    status.pod_ip.as_deref().filter(|_| is_ready)
}

/// What Eddyline's container reported when it ended.
pub fn outcome(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()?.terminated.as_ref()?.message.as_deref()
}

/// Why the pod failed, or cannot start.
pub fn trouble(pod: &Pod) -> Option<String> {
    fn last_words(state: Option<&ContainerState>) -> Option<&str> {
        state?.terminated.as_ref().filter(|end| end.exit_code != 0)?.message.as_deref()?.lines().last()
    }
    fn of_container(container: &ContainerStatus) -> Option<&str> {
        let waiting = || container.state.as_ref()?.waiting.as_ref()?.message.as_deref();
        last_words(container.state.as_ref()).or(last_words(container.last_state.as_ref())).or_else(waiting)
    }
    // Ignore a ready pod. Its status may still hold the termination message of an earlier crash, from which it has
    // recovered.
    let status = pod.status.as_ref().filter(|_| ready_address(pod).is_none())?;
    let mut containers = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let unscheduled = || status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled")?.message.as_deref();
    let cause = containers.find_map(of_container).or_else(unscheduled)?;
    Some(format!("the pod {}: {}", pod.name_any(), cause.trim_start_matches("error: ")))
}
