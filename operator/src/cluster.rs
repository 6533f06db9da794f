//! The EddylineCluster reconciler.
//!
//! Each pass reads or generates the cluster's [`secrets`], asks the nodes for their load, and lets [`scaling`] choose
//! the replica counts. [`build`] turns the spec into Kubernetes objects, which are then applied. Finally, [`rollout`]
//! checks that the running pods have loaded the current settings.
//!
//! An *embedded* cluster has no external catalog, and runs as one pod on a volume. Any other cluster has two
//! Deployments, one per [`Role`].

mod build;
mod rollout;
pub mod scaling;
pub mod secrets;

use std::time::{Duration, Instant};

use eddyline_api::parse_bytes;
use eddyline_api::wire::{ClusterInfo, StreamState};
use eddyline_crds::cluster::{ClusterSpec, Scaling};
use eddyline_crds::{Cluster, Replicas};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::runtime::events::EventType;
use scaling::{Bounds, Decision};
use secrets::Secrets;

use crate::apply::{apply, apply_with};
use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::report::Report;
use crate::{managers, nodes, stream, table};

pub const PORT: u16 = 8_740;
const POSTGRES_PORT: u16 = 5_432;
pub const CLUSTER_LABEL: &str = "eddyline.dev/cluster";
/// Bounds each request for a node's load or settings, so that a hung node cannot stall the reconciliation.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    StreamServer,
    CompactionWorker,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::StreamServer => "stream-server",
            Self::CompactionWorker => "compaction-worker",
        }
    }

    fn deployment_name(self, cluster: &Cluster) -> String {
        format!("{}-{}", cluster.name_any(), self.name())
    }
}

/// A Deployment's replica counts, and whether any of its pods has an outdated template.
struct RolloutStatus {
    replicas: Replicas,
    are_outdated: bool,
}

impl RolloutStatus {
    fn of(deployment: &Deployment) -> Self {
        let count = |count: Option<i32>| count.unwrap_or(0).unsigned_abs();
        let status = deployment.status.clone().unwrap_or_default();
        let desired = count(deployment.spec.as_ref().and_then(|spec| spec.replicas));
        Self {
            replicas: Replicas { desired, ready: count(status.ready_replicas) },
            are_outdated: count(status.updated_replicas) < count(status.replicas),
        }
    }
}

impl Reconciler for ClusterSpec {
    async fn observe(cluster: &Cluster, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        let details = &mut report.details;
        for (role, replicas) in [
            (Role::StreamServer, &mut details.stream_servers),
            (Role::CompactionWorker, &mut details.compaction_workers),
        ] {
            let live =
                context.scope.in_namespace_of::<Deployment>(cluster).get_opt(&role.deployment_name(cluster)).await?;
            *replicas = live.map(|live| RolloutStatus::of(&live).replicas);
        }
        Ok(())
    }

    async fn reconcile(cluster: &Cluster, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        if cluster.is_deleted() {
            return Ok(());
        }
        let spec = cluster.parse_spec()?;
        if spec.stream_servers.throughput_per_replica.0 == 0 || spec.compaction_workers.backlog_per_replica.0 == 0 {
            return Err(Fault::invalid("throughputPerReplica and backlogPerReplica must be more than 0"));
        }
        let secrets = Secrets::new(context, cluster).gather(&spec).await?;
        let client = nodes::connect(context, cluster, &spec, &secrets.admin_token, secrets.ca.as_deref())?;
        let is_serving = report.details.stream_servers.is_some_and(|servers| servers.ready > 0);
        let load = if is_serving {
            tokio::time::timeout(PROBE_TIMEOUT, client.cluster()).await.ok().and_then(Result::ok)
        } else {
            None
        };
        if load.is_some() {
            // The next pass tries again. A failure must not keep this one from repairing the pods.
            tokio::time::timeout(PROBE_TIMEOUT, managers::refresh(context, cluster, &client)).await.ok();
        }

        let plan = build::Plan { cluster, spec: &spec, flags: &context.flags, secrets: &secrets };
        let lesser_fault = apply_supporting_objects(context, &plan).await?;
        let lesser_fault = lesser_fault.or_else(|| secrets.unusable_token.clone().map(Fault::waiting));
        report.details.url = Some(nodes::url(&spec, &nodes::service_host(cluster)));
        let servers = run_pods(context, &plan, Role::StreamServer, load.as_ref()).await?;
        report.details.stream_servers = Some(servers.replicas);
        if !spec.is_embedded() {
            report.details.compaction_workers =
                Some(run_pods(context, &plan, Role::CompactionWorker, load.as_ref()).await?.replicas);
        }

        let seen = rollout::observe(context, &plan, &client).await?;
        report.set("SettingsInForce", seen.lag.as_ref());
        report.details.settings = Some(seen.rollout);
        match (servers.replicas.ready, lesser_fault) {
            (_, Some(fault)) => Err(fault),
            (0, _) => Err(Fault::waiting(seen.trouble.unwrap_or_else(|| "no stream server is ready yet".into()))),
            _ if servers.are_outdated => Err(Fault::new(
                "RollingOut",
                seen.trouble.unwrap_or_else(|| "pods of an earlier spec still run".into()),
            )),
            _ => Ok(()),
        }
    }

    fn interval(context: &Context) -> Duration {
        context.flags.poll_interval.duration().max(Duration::from_millis(100))
    }
}

/// Applies all of the cluster's objects except the Deployments.
///
/// Returns `Ok(Some(fault))` if only the volume claim could not be applied, as when a resize is refused, so that the
/// caller still runs the pod. Any other failure is an `Err`, and so is finding a claim that is not this cluster's.
async fn apply_supporting_objects(context: &Context, plan: &build::Plan<'_>) -> Result<Option<Fault>, Fault> {
    let cluster = plan.cluster;
    apply(context, cluster, plan.service_account()).await?;
    apply(context, cluster, plan.config_map()?).await?;
    apply(context, cluster, plan.token_secret()?).await?;
    for service in plan.services() {
        apply(context, cluster, service).await?;
    }
    if let Some(budget) = plan.disruption_budget() {
        apply(context, cluster, budget).await?;
    }
    let Some(mut claim) = plan.volume_claim() else { return Ok(None) };
    // A volume cannot shrink, so never request less than the live claim has.
    let mut live = context.scope.in_namespace_of::<PersistentVolumeClaim>(cluster).get_opt(&claim.name_any()).await?;
    if let Some((live, wanted)) = live.as_mut().and_then(storage).zip(storage(&mut claim))
        && parse_bytes(&live.0).ok() > parse_bytes(&wanted.0).ok()
    {
        wanted.clone_from(live);
    }
    match apply(context, cluster, claim).await {
        Err(fault) if fault.reason == "Conflict" => Err(fault),
        outcome => Ok(outcome.err()),
    }
}

fn storage(claim: &mut PersistentVolumeClaim) -> Option<&mut Quantity> {
    claim.spec.as_mut()?.resources.as_mut()?.requests.as_mut()?.get_mut("storage")
}

/// Decides the role's replica count, and applies its Deployment.
async fn run_pods(
    context: &Context,
    plan: &build::Plan<'_>,
    role: Role,
    load: Option<&ClusterInfo>,
) -> Result<RolloutStatus, Fault> {
    let live =
        context.scope.in_namespace_of::<Deployment>(plan.cluster).get_opt(&role.deployment_name(plan.cluster)).await?;
    let current = live.as_ref().and_then(|live| live.spec.as_ref()?.replicas).map(i32::unsigned_abs);
    let decision = decide(context, plan, role, current, load).await?;
    let desired = decision.as_ref().map_or(current.unwrap_or(1), |decision| decision.replicas);

    let mut deployment = plan.deployment(role, desired);
    if decision.is_none() {
        // An external autoscaler controls `replicas`. The patch still repeats the current count, because omitting the
        // field would reset it. To avoid undoing a change that the autoscaler has just made, send the resource version:
        // the patch then fails if the Deployment has changed since it was read.
        deployment.metadata.resource_version = live.as_ref().and_then(ResourceExt::resource_version);
    }
    let applied = apply_with(context, plan.cluster, deployment, |json| plan.add_verbatim_fields(role, json)).await?;
    if let Some((current, decision)) = current.zip(decision).filter(|(current, _)| *current != desired) {
        let note = format!("{}s from {current} to {desired}: {}", role.name(), decision.reason);
        context.publish_event(plan.cluster, EventType::Normal, "Scaled", &note).await;
    }
    let mut pods = RolloutStatus::of(&applied);
    // If this patch changed the pod template, the pods are outdated, although the Deployment's status does not show
    // that yet. So also compare the templates before and after the patch.
    let template = |deployment: Deployment| deployment.spec.map(|spec| spec.template);
    pods.are_outdated |= live.is_some_and(|live| template(live) != template(applied));
    Ok(pods)
}

/// Chooses the role's replica count, or returns `None` if an external autoscaler controls it. The exception is the
/// stream servers' initial count, which is always chosen here.
async fn decide(
    context: &Context,
    plan: &build::Plan<'_>,
    role: Role,
    current: Option<u32>,
    load: Option<&ClusterInfo>,
) -> Result<Option<Decision>, Fault> {
    let (servers, workers, now) = (&plan.spec.stream_servers, &plan.spec.compaction_workers, Instant::now());
    Ok(Some(match role {
        _ if plan.spec.is_embedded() => Decision { replicas: 1, reason: "a cluster on a volume has one pod".into() },
        Role::StreamServer if servers.scaling == Scaling::External && current.is_some() => return Ok(None),
        // Return `None` even if the Deployment does not exist yet, so that `run_pods` creates it with one pod. A count
        // based on the backlog could be zero, and an external autoscaler does not scale up from zero.
        Role::CompactionWorker if workers.scaling == Scaling::External => return Ok(None),
        Role::StreamServer => {
            let declared = declared_throughput(context, plan.cluster).await?;
            let measured = load.map(|load| load.nodes.iter().map(|node| node.bytes_per_second).sum());
            context.with_state(plan.cluster, |memory| {
                let measured =
                    measured.map(|sample| memory.servers.average(now, sample, 3 * ClusterSpec::interval(context)));
                let need = scaling::for_throughput(declared, measured, servers.throughput_per_replica.0, current);
                let bounds = Bounds {
                    min: servers.min_replicas,
                    max: servers.max_replicas,
                    window: servers.stabilization_window.duration(),
                };
                memory.servers.stabilize(now, need, current, &bounds)
            })
        }
        Role::CompactionWorker => {
            let need = scaling::for_backlog(
                load.map(|load| (load.backlog_bytes, load.backlog_age_seconds)),
                workers.backlog_per_replica.0,
                current,
            );
            let bounds = Bounds {
                min: workers.min_replicas,
                max: workers.max_replicas,
                window: workers.stabilization_window.duration(),
            };
            context.with_state(plan.cluster, |memory| memory.workers.stabilize(now, need, current, &bounds))
        }
    }))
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
