//! Which settings the queries get, and the steps of a canary.
//!
//! The operator keeps nothing in memory for this. The steps are in the cluster's status, and the figures are on the
//! servers. A step takes effect only in the next pass, which reads it back from the status. So a write of the status
//! that is lost can repeat a decision, but never bring back settings that were rolled back.

mod judge;

use eddyline_api::Canary;
use eddyline_api::yaml::{from_yaml, to_yaml};
use eddyline_api::{ConfigFile, SettingOverrides, config_revision};
use eddyline_crds::cluster::{ClusterSpec, SettingsRollout, Strategy};
use eddyline_crds::{CanaryFigures, CanaryPhase, CanaryStatus, Cluster, ClusterStatus};
use judge::{Verdict, judge};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;

use super::Parsed;
use super::build::{self, CONFIG_KEY};
use super::survey::Survey;
use crate::context::Context;
use crate::reconcile::Fault;
use crate::report::Report;

pub struct Settings {
    policy: SettingsRollout,
    wanted: SettingOverrides,
    pub stable: SettingOverrides,
    /// The canary of `wanted`.
    pub canary: Option<CanaryStatus>,
    /// The revision of a running canary that a change of the spec has ended.
    abandoned: Option<String>,
}

fn text_of(settings: &SettingOverrides, canary: Option<Canary>) -> Result<String, Fault> {
    Ok(to_yaml(&ConfigFile { settings: Some(settings.clone()), canary })?)
}

impl Settings {
    pub async fn of(
        context: &Context,
        cluster: &Cluster,
        parsed: &Parsed,
        status: &ClusterStatus,
    ) -> Result<Self, Fault> {
        let (known, policy) = (status.settings.clone().unwrap_or_default(), parsed.spec.settings_rollout.clone());
        let last_good = match known.stable {
            Some(stable) => stable,
            None => in_config_map(context, cluster).await?.unwrap_or_else(|| parsed.spec.settings.clone()),
        };
        let is_valid = parsed.is_valid("settings") && parsed.is_valid("settingsRollout");
        let wanted = if is_valid { parsed.spec.settings.clone() } else { last_good.clone() };
        let stable = if policy.strategy == Strategy::Immediate { wanted.clone() } else { last_good };
        let (revision, mut canary) = (config_revision(text_of(&wanted, None)?.as_bytes()), known.canary);
        let stale =
            canary.take_if(|it| it.revision != revision || (it.phase == CanaryPhase::Promoted) != (wanted == stable));
        let abandoned = stale.filter(|stale| stale.phase == CanaryPhase::Running).map(|stale| stale.revision);
        Ok(Self { policy, wanted, stable, canary, abandoned })
    }

    pub fn has_canary(&self) -> bool {
        self.canary.as_ref().is_some_and(|canary| canary.phase == CanaryPhase::Running)
    }

    /// The nodes' config file.
    pub fn file_text(&self) -> Result<String, Fault> {
        text_of(
            &self.stable,
            self.has_canary().then(|| Canary { percent: self.policy.percent, settings: self.wanted.clone() }),
        )
    }

    pub fn revision(&self) -> Result<String, Fault> {
        Ok(config_revision(self.file_text()?.as_bytes()))
    }

    /// Starts or judges a canary. Returns why the wanted settings are held back from some queries, if they are.
    pub fn advance(&mut self, survey: &Survey<'_>, report: &mut Report<ClusterSpec>) -> Result<Option<Fault>, Fault> {
        if let Some(revision) = &self.abandoned {
            report.announce(
                EventType::Normal,
                "CanaryAbandoned",
                format!("revision {revision} gives way to a changed spec"),
            );
        }
        if self.wanted == self.stable {
            return Ok(None);
        }
        let (loaded, policy, now) = (self.revision()?, &self.policy, Timestamp::now());
        let revision = config_revision(text_of(&self.wanted, None)?.as_bytes());
        let on_trial =
            format!("{}% of the queries try revision {revision}, for {} or more", policy.percent, policy.duration);
        let canary = self.canary.get_or_insert_with(|| {
            report.announce(EventType::Normal, "CanaryStarted", &on_trial);
            let (phase, figures) = (CanaryPhase::Running, CanaryFigures::default());
            CanaryStatus { revision: revision.clone(), phase, started_at: Time(now), verdict: None, figures }
        });
        if canary.phase == CanaryPhase::Running {
            let is_due =
                now.duration_since(canary.started_at.0).as_secs_f64() >= policy.duration.duration().as_secs_f64();
            let replies = survey.servers.iter().filter_map(|server| server.canary.as_ref());
            let (figures, verdict) = judge(replies.filter(|reply| reply.revision == loaded), policy, is_due);
            canary.figures = figures;
            let (phase, event_type, reason, cause) = match verdict {
                Verdict::TooEarly => return Ok(Some(Fault::new("Canary", on_trial))),
                Verdict::TooFewQueries => {
                    let need = format!("{} or more that can be compared", policy.min_queries);
                    let fault =
                        Fault::new("TooFewQueries", format!("revision {revision} waits for queries: it takes {need}"));
                    if report.reason("SettingsInForce") != Some(fault.reason) {
                        report.announce(EventType::Normal, fault.reason, &fault.message);
                    }
                    return Ok(Some(fault));
                }
                Verdict::Promote(cause) => (CanaryPhase::Promoted, EventType::Normal, "Promoted", cause),
                Verdict::RollBack(cause) => (CanaryPhase::RolledBack, EventType::Warning, "RolledBack", cause),
            };
            report.announce(event_type, reason, format!("revision {revision}: {cause}"));
            (canary.phase, canary.verdict) = (phase, Some(cause));
        }
        if canary.phase == CanaryPhase::Promoted {
            self.stable = self.wanted.clone();
            return Ok(None);
        }
        let cause = canary.verdict.as_deref().unwrap_or_default();
        Ok(Some(Fault::new("RolledBack", format!("the earlier settings stay, because {cause}"))))
    }
}

/// The stable settings that the pods have, for a cluster whose status does not say.
async fn in_config_map(context: &Context, cluster: &Cluster) -> kube::Result<Option<SettingOverrides>> {
    let live = context.scope.in_namespace_of::<ConfigMap>(cluster).get_opt(&build::named(cluster, "config")).await?;
    let text = live.and_then(|live| live.data?.remove(CONFIG_KEY));
    Ok(text.and_then(|text| from_yaml::<ConfigFile>(text.as_bytes()).ok()?.settings))
}
