//! The EddylineCluster reconciler.
//!
//! A pass has parts, and a fault in one holds up no other: the [`spec`] is even parsed field by field. The [`tokens`]
//! go first, so that nothing can delay a revocation. [`build`] turns the spec into Kubernetes objects, and [`objects`]
//! applies those that the pods need. After any [`restore`], [`deployments`] runs as many pods as [`scaling`] chooses.
//! A [`survey`] of the servers then gives their [`health`], and lets [`rollout`] and the [`canary`] move the settings on.
//! [`backup`] keeps the CronJob.
//!
//! An *embedded* cluster has no external catalog, and runs as one pod on a volume. Any other cluster has a Deployment
//! for each [`Role`].

mod backup;
mod build;
mod canary;
mod deployments;
mod health;
mod objects;
mod pods;
mod restore;
mod rollout;
pub mod scaling;
pub mod secrets;
mod spec;
mod survey;
mod tokens;

use std::time::Duration;

use build::Plan;
use eddyline_api::client::Client;
use eddyline_api::wire::ClusterInfo;
use eddyline_crds::cluster::ClusterSpec;
use eddyline_crds::{CanaryFigures, Cluster, ClusterStatus, Replicas};
use kube::ResourceExt;
use secrets::Secrets;
pub use spec::Parsed;
use survey::Survey;

use crate::context::Context;
use crate::reconcile::{Fault, Faults, Reconciler};
use crate::report::Report;
use crate::{managers, nodes};

pub const PORT: u16 = 8_740;
const POSTGRES_PORT: u16 = 5_432;
pub const CLUSTER_LABEL: &str = "eddyline.dev/cluster";
/// Bounds each request for a node's load or settings, so that a hung node cannot stall the reconciliation.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    StreamServer,
    QueryServer,
    CompactionWorker,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::StreamServer, Self::QueryServer, Self::CompactionWorker];

    pub fn name(self) -> &'static str {
        match self {
            Self::StreamServer => "stream-server",
            Self::QueryServer => "query-server",
            Self::CompactionWorker => "compaction-worker",
        }
    }

    pub fn replicas(self, status: &mut ClusterStatus) -> &mut Option<Replicas> {
        match self {
            Self::StreamServer => &mut status.stream_servers,
            Self::QueryServer => &mut status.query_servers,
            Self::CompactionWorker => &mut status.compaction_workers,
        }
    }

    fn is_server(self) -> bool {
        self != Self::CompactionWorker
    }

    fn deployment_name(self, cluster: &Cluster) -> String {
        format!("{}-{}", cluster.name_any(), self.name())
    }
}

impl Reconciler for ClusterSpec {
    async fn observe(cluster: &Cluster, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        for role in Role::ALL {
            *role.replicas(&mut report.details) =
                deployments::live(context, cluster, role).await?.as_ref().map(deployments::replicas);
        }
        Ok(())
    }

    async fn reconcile(cluster: &Cluster, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        if cluster.is_deleted() {
            return Ok(());
        }
        let (parsed, mut faults) = (Parsed::of(cluster), Faults::default());
        let (spec, secrets) = (&parsed.spec, Secrets::new(context, cluster));
        faults.extend(parsed.fault(|_| true));
        let tokens = tokens::apply(context, cluster, &parsed, &mut faults).await?;
        let settings = canary::Settings::of(context, cluster, &parsed, &report.details).await?;
        let ca = faults.note(secrets.ca(spec).await);
        let mut plan =
            Plan { cluster, spec, flags: &context.flags, has_ca: matches!(ca, Some(Some(_))), is_ipv6: false };
        let are_objects_sound =
            objects::apply(context, &mut plan, &parsed, &settings.file_text()?, &report.details, &mut faults).await;
        let is_sound = are_objects_sound && ca.is_some() && !parsed.has_unsound_pods();
        report.details.url = Some(nodes::url(spec, &nodes::service_host(cluster)));
        if !restore::finish(context, &plan, is_sound, report, &mut faults).await? {
            return faults.into_result();
        }

        let client = match &ca {
            Some(ca) => faults.note(nodes::connect(context, cluster, spec, &tokens.for_operator, ca.as_deref())),
            None => context.with_state(cluster, |memory| memory.connection.clone()).map(|(_, client)| client),
        };
        let (nodes, keys) = (pods::nodes(context, cluster).await?, secrets.keys_version(spec).await?);
        let files =
            rollout::Files { config: settings.revision()?, tokens: tokens.revision.clone(), keys, ca: ca.flatten() };
        files.push(context, cluster, &nodes).await?;

        let is_serving = report.details.stream_servers.is_some_and(|servers| servers.ready > 0);
        let load = load(context, cluster, client.as_ref().filter(|_| is_serving)).await;
        let mut are_outdated = false;
        for role in Role::ALL {
            let outcome = deployments::run(context, &plan, &parsed, is_sound, role, load.as_ref(), report).await;
            are_outdated |= faults.note(outcome).unwrap_or(false);
        }
        if parsed.is_valid("backup") && is_sound {
            faults.note(backup::schedule(context, &plan, report).await);
        }

        let survey = Survey::of(&nodes, spec, client.as_ref(), settings.has_canary()).await;
        files.push_again(context, cluster, &survey).await?;
        tokens.note_whether_loaded(context, cluster, &survey);
        rollout::report(settings, &parsed, &survey, report)?;
        faults.extend(health::report(&survey, report));
        faults.extend(health::of_pods(&nodes, &report.details, are_outdated));
        faults.into_result()
    }

    fn interval(context: &Context) -> Duration {
        context.flags.poll_interval.duration().max(Duration::from_millis(100))
    }

    fn without_volatile_fields(mut details: ClusterStatus) -> ClusterStatus {
        if let Some(canary) = details.settings.as_mut().and_then(|settings| settings.canary.as_mut()) {
            canary.figures = CanaryFigures::default();
        }
        details
    }
}

/// Asks for the cluster's load, and takes the chance to send it its managers. The next pass repeats whatever fails.
async fn load(context: &Context, cluster: &Cluster, client: Option<&Client>) -> Option<ClusterInfo> {
    let load = tokio::time::timeout(PROBE_TIMEOUT, client?.cluster()).await.ok()?.ok()?;
    tokio::time::timeout(PROBE_TIMEOUT, managers::refresh(context, cluster, client?)).await.ok();
    Some(load)
}
