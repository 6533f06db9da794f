//! Writes a resource's status when it has changed, and then publishes the events that go with the change.

use std::time::{Duration, Instant};

use eddyline_crds::{Kind, Object, Status};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::apply::without_nulls;
use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::run::NAME;

/// The least time between two writes of a status in which only volatile fields, such as row counts, have changed.
pub const VOLATILE_STATUS_INTERVAL: Duration = Duration::from_secs(15);

/// The status being built. It starts as a copy of the current one, so fields that cannot be observed keep their values.
pub struct Report<K: Kind> {
    pub details: K::Details,
    conditions: Vec<Condition>,
    generation: Option<i64>,
    events: Vec<(EventType, &'static str, String)>,
}

impl<K: Kind> Report<K> {
    pub fn new(object: &Object<K>) -> Self {
        let Status { details, conditions, .. } = object.status();
        Self { details, conditions, generation: object.metadata.generation, events: Vec::new() }
    }

    /// Publishes an event if the status is written, so that a step that has to be repeated is announced only once.
    pub fn announce(&mut self, type_: EventType, reason: &'static str, note: impl Into<String>) {
        self.events.push((type_, reason, note.into()));
    }

    pub fn reason(&self, type_: &str) -> Option<&str> {
        self.conditions.iter().find(|condition| condition.type_ == type_).map(|condition| condition.reason.as_str())
    }

    pub fn set(&mut self, type_: &str, fault: Option<&Fault>) {
        self.set_status(type_, if fault.is_none() { "True" } else { "False" }, fault);
    }

    /// Like `set`, with an event when the condition turns false, and when it recovers.
    pub fn set_and_announce(&mut self, type_: &'static str, fault: Option<&Fault>) {
        match (self.conditions.iter().any(|old| old.type_ == type_ && old.status == "False"), fault) {
            (false, Some(fault)) => self.announce(EventType::Warning, fault.reason, &fault.message),
            (true, None) => self.announce(EventType::Normal, type_, format!("{type_} is true again")),
            _ => {}
        }
        self.set(type_, fault);
    }

    pub fn set_unknown(&mut self, type_: &str, why: &Fault) {
        self.set_status(type_, "Unknown", Some(why));
    }

    pub fn remove(&mut self, type_: &str) {
        self.conditions.retain(|old| old.type_ != type_);
    }

    fn set_status(&mut self, type_: &str, status: &str, fault: Option<&Fault>) {
        let earlier = self.conditions.iter().find(|old| old.type_ == type_ && old.status == status);
        let condition = Condition {
            last_transition_time: earlier
                .map_or_else(|| Time(Timestamp::now()), |old| old.last_transition_time.clone()),
            type_: type_.into(),
            status: status.into(),
            reason: fault.map_or(type_, |fault| fault.reason).into(),
            message: fault.map(|fault| format!("{:.2000}", fault.message)).unwrap_or_default(),
            observed_generation: self.generation,
        };
        self.remove(type_);
        self.conditions.push(condition);
        self.conditions.sort_by(|left, right| left.type_.cmp(&right.type_));
    }
}

pub async fn publish<K: Reconciler>(
    object: &Object<K>,
    context: &Context,
    mut report: Report<K>,
    fault: Option<&Fault>,
) -> Result<(), Fault> {
    report.set("Ready", fault);
    let old = object.status();
    let new = Status { observed_generation: report.generation, conditions: report.conditions, details: report.details };
    let essence = |status: &Status<K::Details>| Status {
        details: K::without_volatile_fields(status.details.clone()),
        ..status.clone()
    };
    let written = context.with_state(object, |memory| memory.status_written);
    if new == old
        || (essence(&new) == essence(&old) && written.is_some_and(|at| at.elapsed() < VOLATILE_STATUS_INTERVAL))
    {
        return Ok(());
    }
    // Send the resource version, so that the patch fails if the resource has changed since it was read. A status built
    // from a stale copy then cannot overwrite a newer status.
    let metadata = json!({"resourceVersion": object.resource_version()});
    let patch =
        json!({"apiVersion": Object::<K>::api_version(&()), "kind": K::KIND, "metadata": metadata, "status": new});
    let (api, parameters) = (context.scope.in_namespace_of::<Object<K>>(object), PatchParams::apply(NAME).force());
    match api.patch_status(&object.name_any(), &parameters, &Patch::Apply(without_nulls(patch))).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => return Ok(()),
        outcome => {
            outcome.map_err(|error| Fault::new("KubernetesError", format!("cannot write the status: {error}")))?
        }
    };
    context.with_state(object, |memory| memory.status_written = Some(Instant::now()));

    for (type_, reason, note) in &report.events {
        context.publish_event(object, *type_, reason, note).await;
    }
    let reason = |status: &Status<K::Details>| status.condition("Ready").map(|ready| ready.reason.clone());
    match fault {
        _ if reason(&new) == reason(&old) => {}
        Some(fault) if report.events.iter().any(|(_, reason, _)| *reason == fault.reason) => {}
        Some(Fault { reason: reason @ ("Waiting" | "Paused" | "Restoring"), message }) => {
            context.publish_event(object, EventType::Normal, reason, message).await
        }
        Some(Fault { reason, message }) => context.publish_event(object, EventType::Warning, reason, message).await,
        None => context.publish_event(object, EventType::Normal, "Ready", "the spec is in force").await,
    }
    Ok(())
}
