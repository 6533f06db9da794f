//! Prometheus metrics for reconciliations, replicas and leader election.

use std::sync::LazyLock;

use prometheus::{
    HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, register_histogram_vec, register_int_counter_vec,
    register_int_gauge, register_int_gauge_vec,
};

pub struct Metrics {
    pub reconciles: IntCounterVec,
    pub reconcile_seconds: HistogramVec,
    pub replicas: IntGaugeVec,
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
        replicas: register_int_gauge_vec!(
            "eddyline_operator_replicas",
            "The desired and the ready pods of each cluster.",
            &["cluster_namespace", "eddyline_cluster", "role", "state"]
        )?,
        leader: register_int_gauge!("eddyline_operator_leader", "Whether this replica holds the lease.")?,
    })
}
