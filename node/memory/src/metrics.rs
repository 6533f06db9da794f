//! Prometheus metrics for the memory budget.

use std::sync::LazyLock;

use prometheus::{IntCounter, IntGauge, register_int_counter, register_int_gauge};

pub struct Metrics {
    pub limit_bytes: IntGauge,
    pub append_bytes: IntGauge,
    pub query_bytes: IntGauge,
    pub job_bytes: IntGauge,
    pub cancelled_queries: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        limit_bytes: register_int_gauge!("eddyline_memory_limit_bytes", "All the memory that the node may use.")?,
        append_bytes: register_int_gauge!("eddyline_append_memory_bytes", "Memory held by unacknowledged appends.")?,
        query_bytes: register_int_gauge!("eddyline_query_memory_bytes", "Memory held by queries.")?,
        job_bytes: register_int_gauge!("eddyline_job_memory_bytes", "Memory held by compaction jobs.")?,
        cancelled_queries: register_int_counter!(
            "eddyline_memory_cancellations_total",
            "Queries that were cancelled because the node was short of memory."
        )?,
    })
}
