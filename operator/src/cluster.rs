//! The EddylineCluster reconciler.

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
use kube::ResourceExt;
use kube::runtime::events::EventType;
use scaling::{Bounds, Decision};
use secrets::Secrets;
use serde_json::Value;

use crate::apply::apply;
use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::report::Report;
use crate::{nodes, stream, table};

pub const PORT: u16 = 8_740;
pub const CLUSTER_LABEL: &str = "eddyline.dev/cluster";
/// A node that does not answer in this time must not hold up the rest.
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

/// What a Deployment says about its pods.
struct Pods {
    replicas: Replicas,
    are_outdated: bool,
}

impl Pods {
    fn of(deployment: &Value) -> Self {
        let count = |part: &str, field: &str| deployment[part][field].as_u64().unwrap_or(0) as u32;
        let replicas = Replicas { desired: count("spec", "replicas"), ready: count("status", "readyReplicas") };
        Self { replicas, are_outdated: count("status", "updatedReplicas") < count("status", "replicas") }
    }
}

impl Reconciler for ClusterSpec {
    async fn observe(cluster: &Cluster, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        let details = &mut report.details;
        for (role, replicas) in [
            (Role::StreamServer, &mut details.stream_servers),
            (Role::CompactionWorker, &mut details.compaction_workers),
        ] {
            let live = context.scope.beside::<Deployment>(cluster).get_opt(&role.deployment_name(cluster)).await?;
            *replicas = live.map(|live| Pods::of(&serde_json::json!(live)).replicas);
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

        let plan = build::Plan { cluster, spec: &spec, flags: &context.flags, secrets: &secrets };
        // A volume may be unable to grow or change its class, and that must not keep the pod from running.
        let mut lesser_fault = secrets.unusable_token.clone().map(Fault::waiting);
        for mut object in plan.supporting_objects()? {
            let is_volume = object["kind"] == "PersistentVolumeClaim";
            if is_volume {
                keep_larger_volume(context, cluster, &mut object).await?;
            }
            match apply(context, cluster, object).await {
                Err(fault) if is_volume && fault.reason != "Conflict" => lesser_fault = Some(fault),
                outcome => drop(outcome?),
            }
        }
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

/// A volume cannot shrink.
async fn keep_larger_volume(context: &Context, cluster: &Cluster, claim: &mut Value) -> Result<(), Fault> {
    const SIZE: &str = "/spec/resources/requests/storage";
    let name = claim["metadata"]["name"].as_str().unwrap_or_default();
    let live = serde_json::json!(context.scope.beside::<PersistentVolumeClaim>(cluster).get_opt(name).await?);
    let bytes = |size: &Value| parse_bytes(size.as_str()?).ok();
    if let (Some(live), Some(wanted)) = (live.pointer(SIZE), claim.pointer_mut(SIZE))
        && bytes(live) > bytes(wanted)
    {
        *wanted = live.clone();
    }
    Ok(())
}

/// Applies the role's Deployment with as many replicas as are needed.
async fn run_pods(
    context: &Context,
    plan: &build::Plan<'_>,
    role: Role,
    load: Option<&ClusterInfo>,
) -> Result<Pods, Fault> {
    let live = context.scope.beside::<Deployment>(plan.cluster).get_opt(&role.deployment_name(plan.cluster)).await?;
    let current = live.as_ref().and_then(|live| live.spec.as_ref()?.replicas).map(i32::unsigned_abs);
    let decision = decide(context, plan, role, current, load).await?;
    let desired = decision.as_ref().map_or(current.unwrap_or(1), |decision| decision.replicas);

    let mut deployment = plan.deployment(role, desired);
    if decision.is_none() {
        // Leaving `replicas` out would reset it. So it is repeated, on condition that the autoscaler has not moved it.
        deployment["metadata"]["resourceVersion"] = live.as_ref().and_then(ResourceExt::resource_version).into();
    }
    let applied = apply(context, plan.cluster, deployment).await?;
    if let Some((current, decision)) = current.zip(decision).filter(|(current, _)| *current != desired) {
        let note = format!("{}s from {current} to {desired}: {}", role.name(), decision.reason);
        context.announce(plan.cluster, EventType::Normal, "Scaled", &note).await;
    }
    let mut pods = Pods::of(&applied.data);
    // A new template shows in the Deployment's status only a moment later.
    pods.are_outdated |=
        live.is_some_and(|live| serde_json::json!(live)["spec"]["template"] != applied.data["spec"]["template"]);
    Ok(pods)
}

/// `None` if the replicas are another autoscaler's business.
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
        // Without a Deployment, that gives one pod: an autoscaler does not scale one up from none.
        Role::CompactionWorker if workers.scaling == Scaling::External => return Ok(None),
        Role::StreamServer => {
            let declared = declared_throughput(context, plan.cluster).await?;
            let measured = load.map(|load| load.nodes.iter().map(|node| node.bytes_per_second).sum());
            context.remember(plan.cluster, |memory| {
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
            let need =
                scaling::for_backlog(load.map(|load| load.backlog_bytes), workers.backlog_per_replica.0, current);
            let bounds = Bounds {
                min: workers.min_replicas,
                max: workers.max_replicas,
                window: workers.stabilization_window.duration(),
            };
            context.remember(plan.cluster, |memory| memory.workers.stabilize(now, need, current, &bounds))
        }
    }))
}

/// The sum over the cluster's Streams that still take rows.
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
