//! The driver that all reconcilers share: pausing, status reports, metrics, and requeueing with back-off.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::ErrorCode;
use eddyline_crds::{Kind, Object, PAUSED_ANNOTATION};
use kube::ResourceExt;
use kube::runtime::controller::Action;

use crate::context::Context;
use crate::finalizer;
use crate::metrics::METRICS;
use crate::report::{self, Report};

/// Server-side apply answers an unknown field or a malformed value with a 500, whose message starts like this.
const MALFORMED: [&str; 2] = ["failed to create typed patch", "failed to convert new object"];
const TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);

/// Why a resource is not ready.
#[derive(Debug)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    /// The values of `reason` that count as errors: such a fault is logged, and counted as `error` in the metrics.
    /// Faults with other reasons are caused by the user, or clear up by themselves.
    const ERRORS: [&str; 2] = ["KubernetesError", "NodeError"];

    pub fn new(reason: &'static str, message: impl Display) -> Self {
        Self { reason, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new("Invalid", message)
    }

    pub fn waiting(message: impl Display) -> Self {
        Self::new("Waiting", message)
    }
}

/// The faults of a pass whose parts go on without each other.
#[derive(Default)]
pub struct Faults(Vec<Fault>);

impl Faults {
    pub fn extend(&mut self, faults: impl IntoIterator<Item = Fault>) {
        self.0.extend(faults);
    }

    pub fn note<T>(&mut self, outcome: Result<T, Fault>) -> Option<T> {
        outcome.map_err(|fault| self.0.push(fault)).ok()
    }

    pub fn has(&self, reason: &str) -> bool {
        self.0.iter().any(|fault| fault.reason == reason)
    }

    /// One fault with all the messages. Its reason is that of the first which will not pass by itself, if any.
    pub fn into_result(mut self) -> Result<(), Fault> {
        self.0.sort_by_key(|fault| matches!(fault.reason, "Waiting" | "RollingOut"));
        let Some(first) = self.0.first() else { return Ok(()) };
        Err(Fault::new(first.reason, Vec::from_iter(self.0.iter().map(|fault| fault.message.as_str())).join("; ")))
    }
}

impl From<kube::Error> for Fault {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.is_invalid() => Self::invalid(&status.message),
            kube::Error::Api(status) if MALFORMED.iter().any(|it| status.message.starts_with(it)) => {
                Self::invalid(&status.message)
            }
            kube::Error::Api(status) if status.is_conflict() => Self::waiting(&status.message),
            kube::Error::Api(status) => Self::new("KubernetesError", &status.message),
            other => Self::new("KubernetesError", other),
        }
    }
}

impl From<eddyline_api::Error> for Fault {
    fn from(error: eddyline_api::Error) -> Self {
        let reason = match error.code {
            ErrorCode::IncompatibleSchema => "IncompatibleSchema",
            ErrorCode::InvalidRequest | ErrorCode::InvalidStreamState => "Invalid",
            ErrorCode::KeyUnavailable => "KeyUnavailable",
            ErrorCode::Unavailable | ErrorCode::Overloaded | ErrorCode::TableNotFound => "Waiting",
            _ => "NodeError",
        };
        Self::new(reason, error)
    }
}

pub trait Reconciler: Kind {
    /// Records in the report the status fields that must stay current even while the resource is paused or invalid.
    fn observe(_: &Object<Self>, _: &Context, _: &mut Report<Self>) -> impl Future<Output = Result<(), Fault>> + Send {
        async { Ok(()) }
    }

    /// Brings the live state in line with the resource's spec, and records what it observes in `report`.
    fn reconcile(
        object: &Object<Self>,
        context: &Context,
        report: &mut Report<Self>,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// The time until the next reconciliation, if nothing changes.
    fn interval(context: &Context) -> Duration;

    /// `details` without the fields that change continuously, such as row counts. If only those fields change, the
    /// status is written less often.
    fn without_volatile_fields(details: Self::Details) -> Self::Details {
        details
    }
}

pub async fn drive<K: Reconciler>(object: Arc<Object<K>>, context: Arc<Context>) -> Result<Action, Infallible> {
    let _timer = METRICS.reconcile_seconds.with_label_values(&[K::KIND]).start_timer();
    let mut report = Report::new(&object);
    let outcome = tokio::time::timeout(TIMEOUT, attempt(&object, &context, &mut report)).await;
    let outcome = outcome.unwrap_or_else(|_| Err(Fault::new("KubernetesError", "the reconciliation timed out")));
    let fault = match (object.is_deleted(), outcome) {
        (true, Ok(())) => None,
        (_, outcome) => report::publish(&object, &context, report, outcome.as_ref().err()).await.and(outcome).err(),
    };
    let error = fault.as_ref().filter(|fault| Fault::ERRORS.contains(&fault.reason));
    METRICS.reconciles.with_label_values(&[K::KIND, if error.is_some() { "error" } else { "ok" }]).inc();
    if let Some(Fault { message, .. }) = error {
        tracing::warn!(
            kind = K::KIND,
            namespace = object.namespace(),
            name = object.name_any(),
            error = message,
            "cannot reconcile"
        );
    }
    let failures = context.with_state(&*object, |memory| {
        memory.failures = if fault.is_some() { memory.failures.saturating_add(1) } else { 0 };
        memory.failures
    });
    let longest = K::interval(&context) * if error.is_some() { 4 } else { 1 };
    Ok(Action::requeue(if failures == 0 { longest } else { longest.min(FIRST_BACK_OFF * (1 << failures.min(10))) }))
}

async fn attempt<K: Reconciler>(object: &Object<K>, context: &Context, report: &mut Report<K>) -> Result<(), Fault> {
    K::observe(object, context, report).await?;
    if object.annotations().get(PAUSED_ANNOTATION).is_none_or(|value| value != "true") {
        return K::reconcile(object, context, report).await;
    }
    // Remove a paused resource's finalizer if its namespace has no EddylineCluster. There is then nothing to clean up,
    // and the finalizer could block the namespace's deletion.
    context.clusters.wait_until_ready().await.map_err(Fault::waiting)?;
    if context.clusters.find(|cluster| cluster.namespace() == object.namespace()).is_none() {
        finalizer::set(&context.scope, object, false).await?;
    }
    Err(Fault::new("Paused", format!("the annotation {PAUSED_ANNOTATION} is set")))
}
