//! Runs the Job that restores a backup before a cluster's first pod starts.

use eddyline_crds::cluster::ClusterSpec;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use kube::runtime::events::EventType;

use super::build::{self, Plan};
use super::{Role, deployments, pods};
use crate::apply::{apply_with, delete, is_owned_by};
use crate::context::Context;
use crate::reconcile::{Fault, Faults};
use crate::report::Report;

const CONDITION: &str = "Restored";

/// Returns whether the cluster's pods may start. If not, `faults` says why.
pub async fn finish(
    context: &Context,
    plan: &Plan<'_>,
    is_sound: bool,
    report: &mut Report<ClusterSpec>,
    faults: &mut Faults,
) -> Result<bool, Fault> {
    let (cluster, name) = (plan.cluster, build::named(plan.cluster, "restore"));
    let Some(source) = &plan.spec.restore_from else {
        if report.details.stream_servers.is_none() {
            delete::<Job>(context, cluster, &name).await?;
        }
        return Ok(true);
    };
    let has_started = |live: Option<Deployment>| live.is_some_and(|live| is_owned_by(&live, cluster));
    if report.reason(CONDITION).is_some() || has_started(deployments::live(context, cluster, Role::StreamServer).await?)
    {
        return Ok(true);
    } else if !is_sound {
        return Ok(false);
    }
    let live = context.scope.in_namespace_of::<Job>(cluster).get_opt(&name).await?;
    let pod = pods::last_of_job(context, cluster, "restore").await?;
    let own = live.as_ref().filter(|job| is_owned_by(*job, cluster));
    if own.and_then(|job| job.status.as_ref()?.succeeded).unwrap_or(0) > 0 {
        // The pods start in the next pass, once the status has this.
        match pod.as_ref().and_then(pods::outcome) {
            Some(outcome) if outcome.starts_with("Restored") => {
                report.set(CONDITION, None);
                report.announce(EventType::Normal, CONDITION, outcome);
            }
            Some(outcome) => report.set_and_announce(CONDITION, Some(&Fault::new("StoreInUse", outcome))),
            None => {
                report.set_unknown(CONDITION, &Fault::new("NoReport", format!("the pod of the Job {name} is gone")))
            }
        }
        faults.extend([Fault::waiting("no stream server is ready yet")]);
        return Ok(false);
    } else if live.is_some() && own.is_none() {
        delete::<Job>(context, cluster, &name).await?;
        faults.extend([Fault::waiting(format!("another Job {name} is not gone yet"))]);
        return Ok(false);
    }
    let complete =
        |json: &mut serde_json::Value| plan.complete_node(Role::CompactionWorker, &mut json["spec"]["template"]);
    match apply_with(context, cluster, plan.restore_job(source), complete).await {
        // A Job's pods cannot be changed, so a corrected spec needs a new one.
        Err(fault) if fault.reason == "Invalid" && live.is_some() => delete::<Job>(context, cluster, &name).await?,
        outcome => drop(outcome?),
    }
    faults.extend([match pod.as_ref().and_then(pods::trouble) {
        Some(cause) => Fault::new("RestoreFailed", cause),
        None => Fault::new("Restoring", format!("the Job {name} restores from {}", source.url)),
    }]);
    Ok(false)
}
