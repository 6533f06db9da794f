//! Prometheus metrics for reconciliations and leader election, and gauges that mirror the resources' status.

use std::sync::LazyLock;

use eddyline_crds::{CanaryPhase, Cluster, Kind, Object};
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use prometheus::{
    GaugeVec, HistogramVec, IntCounterVec, IntGauge, Opts, Registry, register_histogram_vec, register_int_counter_vec,
    register_int_gauge,
};

use crate::cluster::Role;
use crate::context::Context;

pub struct Metrics {
    pub reconciles: IntCounterVec,
    pub reconcile_seconds: HistogramVec,
    pub leader: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    let reconciles =
        register_int_counter_vec!("eddyline_operator_reconciles_total", "Reconciliations.", &["kind", "outcome"])?;
    // Create each series at zero, so that Prometheus's `rate` sees its first increment.
    for kind in ["EddylineCluster", "Table", "Stream"] {
        ["ok", "error"].iter().for_each(|outcome| reconciles.with_label_values(&[kind, outcome]).reset());
    }
    Ok(Metrics {
        reconciles,
        reconcile_seconds: register_histogram_vec!(
            "eddyline_operator_reconcile_seconds",
            "The time that a reconciliation took.",
            &["kind"]
        )?,
        leader: register_int_gauge!("eddyline_operator_leader", "Whether this replica holds the lease.")?,
    })
}

/// The text of `/metrics`.
pub fn scrape(context: &Context) -> String {
    LazyLock::force(&METRICS);
    // These gauges are made anew for each scrape, so a deleted resource leaves no series behind.
    let gauges = Gauges::new().expect("the gauges have valid and distinct names");
    context.clusters.state().iter().for_each(|cluster| gauges.add_cluster(cluster));
    gauges.count_unready(&context.clusters);
    gauges.count_unready(&context.tables);
    gauges.count_unready(&context.streams);
    let families = [prometheus::gather(), gauges.registry.gather()].concat();
    prometheus::TextEncoder::new().encode_to_string(&families).unwrap_or_default()
}

struct Gauges {
    registry: Registry,
    replicas: GaugeVec,
    condition: GaugeVec,
    unready: GaugeVec,
    backup: GaugeVec,
    canary_phase: GaugeVec,
    canary_queries: GaugeVec,
    canary_errors: GaugeVec,
    canary_slowdown: GaugeVec,
}

impl Gauges {
    fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let gauge = |name: &str, help: &str, labels: &[&str]| {
            let gauge = GaugeVec::new(
                Opts::new(format!("eddyline_operator_{name}"), help),
                &[&["cluster_namespace"], labels].concat(),
            )?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let of_cluster = |name, help, labels: &[&str]| gauge(name, help, &[&["eddyline_cluster"], labels].concat());
        Ok(Self {
            replicas: of_cluster("replicas", "The desired and the ready pods of each cluster.", &["role", "state"])?,
            condition: of_cluster(
                "condition",
                "1 if a cluster's condition is true, and 0 if it is false.",
                &["condition"],
            )?,
            unready: gauge("unready_resources", "Resources whose condition Ready is false.", &["kind", "reason"])?,
            backup: of_cluster(
                "backup_timestamp_seconds",
                "When a backup was last `scheduled`, and `completed`.",
                &["event"],
            )?,
            canary_phase: of_cluster("canary_phase", "1 for the phase of the latest canary.", &["phase"])?,
            canary_queries: of_cluster("canary_queries", "The queries in each arm of that canary.", &["arm"])?,
            canary_errors: of_cluster("canary_errors", "How many of those failed.", &["arm"])?,
            canary_slowdown: of_cluster("canary_slowdown", "How many times as long like queries take under it.", &[])?,
            registry,
        })
    }

    fn add_cluster(&self, cluster: &Cluster) {
        let (mut status, namespace, name) =
            (cluster.status(), cluster.namespace().unwrap_or_default(), cluster.name_any());
        let set = |gauge: &GaugeVec, labels: &[&str], value: f64| {
            gauge.with_label_values(&[&[namespace.as_str(), &name], labels].concat()).set(value);
        };
        for role in Role::ALL {
            if let Some(replicas) = role.replicas(&mut status.details) {
                set(&self.replicas, &[role.name(), "desired"], replicas.desired.into());
                set(&self.replicas, &[role.name(), "ready"], replicas.ready.into());
            }
        }
        for condition in status.conditions.iter().filter(|condition| condition.status != "Unknown") {
            set(&self.condition, &[&condition.type_], (condition.status == "True").into());
        }
        if let Some(backup) = status.details.backup {
            for (event, time) in [("scheduled", backup.last_schedule_time), ("completed", backup.last_successful_time)]
            {
                set(&self.backup, &[event], time.map_or(0, |time| time.0.as_second()) as f64);
            }
        }
        let Some(canary) = status.details.settings.and_then(|settings| settings.canary) else { return };
        for phase in [CanaryPhase::Running, CanaryPhase::Promoted, CanaryPhase::RolledBack] {
            set(&self.canary_phase, &[&format!("{phase:?}")], (phase == canary.phase).into());
        }
        let figures = canary.figures;
        for (arm, queries, errors) in [
            ("canary", figures.canary_queries, figures.canary_errors),
            ("stable", figures.stable_queries, figures.stable_errors),
        ] {
            set(&self.canary_queries, &[arm], queries as f64);
            set(&self.canary_errors, &[arm], errors as f64);
        }
        figures.slowdown.into_iter().for_each(|slowdown| set(&self.canary_slowdown, &[], slowdown));
    }

    fn count_unready<K: Kind>(&self, resources: &Store<Object<K>>) {
        for resource in resources.state() {
            if let Some(ready) = resource.status().condition("Ready").filter(|ready| ready.status == "False") {
                self.unready
                    .with_label_values(&[resource.namespace().unwrap_or_default().as_str(), K::KIND, &ready.reason])
                    .inc();
            }
        }
    }
}
