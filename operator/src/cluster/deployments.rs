//! Chooses the number of a role's pods, and applies its Deployment.

use std::time::Instant;

use eddyline_api::wire::{ClusterInfo, StreamState};
use eddyline_crds::cluster::{ClusterSpec, Scaling};
use eddyline_crds::{Cluster, Replicas};
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::EventType;
use serde_json::json;

use super::build::Plan;
use super::scaling::{self, Bounds, Decision};
use super::{Parsed, Role};
use crate::apply::{apply_with, belongs_to, is_owned_by};
use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::report::Report;
use crate::{stream, table};

/// The role's Deployment, unless it is that of an earlier cluster and about to go.
pub async fn live(context: &Context, cluster: &Cluster, role: Role) -> kube::Result<Option<Deployment>> {
    let live = context.scope.in_namespace_of::<Deployment>(cluster).get_opt(&role.deployment_name(cluster)).await?;
    Ok(live.filter(|live| live.owner_references().is_empty() || is_owned_by(live, cluster)))
}

pub fn replicas(deployment: &Deployment) -> Replicas {
    let count = |count: Option<i32>| count.unwrap_or(0).unsigned_abs();
    Replicas {
        desired: count(deployment.spec.as_ref().and_then(|spec| spec.replicas)),
        ready: count(deployment.status.as_ref().and_then(|status| status.ready_replicas)),
    }
}

/// Returns whether pods of an earlier spec still run. If the plan is not `is_sound`, or Kubernetes refuses it, the pods
/// keep their last good template and are still scaled.
pub async fn run(
    context: &Context,
    plan: &Plan<'_>,
    parsed: &Parsed,
    is_sound: bool,
    role: Role,
    load: Option<&ClusterInfo>,
    report: &mut Report<ClusterSpec>,
) -> Result<bool, Fault> {
    let (field, is_wanted) = match role {
        Role::StreamServer => ("streamServers", true),
        Role::QueryServer => {
            ("queryServers", plan.spec.query_servers.is_some() || report.details.query_servers.is_some())
        }
        Role::CompactionWorker => ("compactionWorkers", !plan.spec.is_embedded()),
    };
    if !is_wanted || !parsed.is_valid(field) || !parsed.is_valid("catalog") {
        return Ok(false);
    }
    let live = live(context, plan.cluster, role).await?;
    let current = live.as_ref().map(|live| replicas(live).desired);
    let decision = decide(context, plan, role, current, load).await?;
    let desired = decision.as_ref().map_or(current.unwrap_or(1), |decision| decision.replicas);

    let mut deployment = plan.deployment(role, desired);
    if decision.is_none() {
        // An external autoscaler controls `replicas`. The patch still repeats the current count, because omitting the
        // field would reset it. To avoid undoing a change that the autoscaler has just made, send the resource version:
        // the patch then fails if the Deployment has changed since it was read.
        deployment.metadata.resource_version = live.as_ref().and_then(ResourceExt::resource_version);
    }
    let complete = |json: &mut serde_json::Value| plan.complete_node(role, &mut json["spec"]["template"]);
    let (applied, refusal) = match is_sound {
        true => match apply_with(context, plan.cluster, deployment, complete).await {
            Err(fault) if fault.reason == "Invalid" => (None, Some(fault)),
            outcome => (Some(outcome?), None),
        },
        false => (None, None),
    };
    if let Some((current, decision)) = current.zip(decision).filter(|(current, _)| *current != desired) {
        if applied.is_none() && !scale(context, plan.cluster, live.as_ref(), desired).await? {
            return Ok(false);
        }
        let note = format!("{}s from {current} to {desired}: {}", role.name(), decision.reason);
        context.publish_event(plan.cluster, EventType::Normal, "Scaled", &note).await;
    }
    let Some(applied) = applied else { return refusal.map_or(Ok(false), Err) };
    *role.replicas(&mut report.details) = Some(replicas(&applied));
    let are_outdated = applied
        .status
        .as_ref()
        .is_some_and(|status| status.updated_replicas.unwrap_or(0) < status.replicas.unwrap_or(0));
    // If this patch changed the pod template, the pods are outdated, although the Deployment's status does not show
    // that yet. So also compare the templates before and after the patch.
    let template = |deployment: Deployment| deployment.spec.map(|spec| spec.template);
    Ok(are_outdated || live.is_some_and(|live| desired > 0 && template(live) != template(applied)))
}

/// Changes only the replica count. Returns false, and does nothing, if the Deployment is somebody else's.
async fn scale(context: &Context, cluster: &Cluster, live: Option<&Deployment>, replicas: u32) -> kube::Result<bool> {
    let Some(live) = live.filter(|live| belongs_to(*live, cluster)) else { return Ok(false) };
    let (api, patch) = (context.scope.in_namespace_of::<Deployment>(cluster), json!({"spec": {"replicas": replicas}}));
    api.patch(&live.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(|_| true)
}

/// Chooses the role's replica count, or returns `None` if an external autoscaler controls it. Only the stream servers'
/// first count is chosen even then. The other roles start with one pod, since a count that follows their load could be
/// zero, and an external autoscaler does not scale up from zero.
async fn decide(
    context: &Context,
    plan: &Plan<'_>,
    role: Role,
    current: Option<u32>,
    load: Option<&ClusterInfo>,
) -> Result<Option<Decision>, Fault> {
    let (spec, now) = (plan.spec, Instant::now());
    let average = |sample: u64| {
        let span = 3 * ClusterSpec::interval(context);
        context.with_state(plan.cluster, |memory| memory.scaling.entry(role).or_default().average(now, sample, span))
    };
    let (servers, workers) = (&spec.stream_servers, &spec.compaction_workers);
    let (need, min, max, window) = match (role, &spec.query_servers) {
        _ if spec.is_embedded() => {
            return Ok(Some(Decision { replicas: 1, reason: "a cluster on a volume has one pod".into() }));
        }
        (Role::StreamServer, _) if servers.scaling == Scaling::External && current.is_some() => return Ok(None),
        (Role::StreamServer, _) => {
            let declared = declared_throughput(context, plan.cluster).await?;
            let measured = load.map(|load| average(load.nodes.iter().map(|node| node.bytes_per_second).sum()));
            let need = scaling::for_throughput(declared, measured, servers.throughput_per_replica.0, current);
            (need, servers.min_replicas, servers.max_replicas, servers.stabilization_window)
        }
        (Role::QueryServer, None) => {
            return Ok(Some(Decision { replicas: 0, reason: "the spec has no queryServers".into() }));
        }
        (Role::QueryServer, Some(servers)) if servers.scaling == Scaling::External => return Ok(None),
        (Role::QueryServer, Some(servers)) => {
            let running = load.map(|load| load.nodes.iter().map(|node| node.running_queries).sum::<f64>());
            let running = running.map(|running| average((running * 1_000.0).round() as u64));
            let need = scaling::for_queries(running, servers.queries_per_replica, current);
            (need, servers.min_replicas, servers.max_replicas, servers.stabilization_window)
        }
        (Role::CompactionWorker, _) if workers.scaling == Scaling::External => return Ok(None),
        (Role::CompactionWorker, _) => {
            let backlog = load.map(|load| (load.backlog_bytes, load.backlog_age_seconds));
            let need = scaling::for_backlog(backlog, workers.backlog_per_replica.0, current);
            (need, workers.min_replicas, workers.max_replicas, workers.stabilization_window)
        }
    };
    let bounds = Bounds { min, max, window: window.duration() };
    Ok(Some(context.with_state(plan.cluster, |memory| {
        memory.scaling.entry(role).or_default().stabilize(now, need, current, &bounds)
    })))
}

/// The total `throughput` declared by the cluster's Streams that still accept rows.
async fn declared_throughput(context: &Context, cluster: &Cluster) -> Result<u64, Fault> {
    tokio::try_join!(context.streams.wait_until_ready(), context.tables.wait_until_ready()).map_err(Fault::waiting)?;
    let streams = context
        .streams
        .state()
        .into_iter()
        .filter(|stream| stream.namespace() == cluster.namespace() && !stream.is_deleted());
    let declared = streams.filter_map(|stream| {
        let spec = stream.parse_spec().ok().filter(|spec| !spec.finalized)?;
        let is_open = stream.status().details.state.is_none_or(|state| state == StreamState::Open);
        let table = stream::table_of(context, &stream, &spec)?;
        spec.throughput.filter(|_| is_open && table::cluster_name(&table) == cluster.name_any())
    });
    Ok(declared.fold(0, |sum, throughput| sum.saturating_add(throughput.0)))
}
