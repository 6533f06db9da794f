//! Keeps the CronJob of a cluster's scheduled backups, and reports how they end.

use eddyline_crds::BackupStatus;
use eddyline_crds::cluster::ClusterSpec;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::build::{self, Plan};
use super::pods;
use crate::apply::{apply_with, delete};
use crate::context::Context;
use crate::reconcile::Fault;
use crate::report::Report;

const CONDITION: &str = "BackedUp";
/// A Job whose pod cannot start is deleted after this long, or it would hold up all later backups.
const MAX_PENDING_SECONDS: i64 = 600;

pub async fn schedule(context: &Context, plan: &Plan<'_>, report: &mut Report<ClusterSpec>) -> Result<(), Fault> {
    let cluster = plan.cluster;
    let Some(backup) = &plan.spec.backup else {
        delete::<CronJob>(context, cluster, &build::named(cluster, "backup")).await?;
        report.details.backup = None;
        report.remove(CONDITION);
        return Ok(());
    };
    let complete = |json: &mut serde_json::Value| plan.complete(&mut json["spec"]["jobTemplate"]["spec"]["template"]);
    let status = apply_with(context, cluster, plan.backup_cron_job(backup), complete).await?.status.unwrap_or_default();
    let times = BackupStatus {
        last_schedule_time: status.last_schedule_time,
        last_successful_time: status.last_successful_time,
    };
    let is_running = status.active.is_some_and(|jobs| !jobs.is_empty());
    // A Job that is started by hand has no time in the schedule.
    let pod = pods::last_of_job(context, cluster, "backup").await?;
    let last_start = pod.as_ref().and_then(ResourceExt::creation_timestamp).max(times.last_schedule_time.clone());
    if times.last_successful_time.is_some() && times.last_successful_time >= last_start {
        report.set_and_announce(CONDITION, None);
    } else {
        match pod.as_ref().and_then(pods::trouble) {
            Some(cause) => report.set_and_announce(CONDITION, Some(&Fault::new("BackupFailed", cause))),
            None if report.reason(CONDITION).is_none() => {
                report.set_unknown(CONDITION, &Fault::new("NoBackupYet", "the first backup has not ended yet"));
            }
            None if !is_running
                && times.last_schedule_time > times.last_successful_time
                && report.reason(CONDITION) != Some("BackupFailed") =>
            {
                report.set_and_announce(CONDITION, Some(&Fault::new("BackupFailed", "the last backup did not finish")));
            }
            None => {}
        }
        if let Some(job) = pod.as_ref().filter(|pod| is_stuck(pod)).and_then(|pod| pod.owner_references().first()) {
            delete::<Job>(context, cluster, &job.name).await?;
        }
    }
    report.details.backup = Some(times);
    Ok(())
}

fn is_stuck(pod: &Pod) -> bool {
    let is_old = pod
        .creation_timestamp()
        .is_some_and(|at| Timestamp::now().duration_since(at.0).as_secs() > MAX_PENDING_SECONDS);
    is_old && pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Pending"))
}
