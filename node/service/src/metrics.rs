//! Prometheus metrics for append admission, the compaction backlog and config reloads.

use std::sync::LazyLock;

use prometheus::{Gauge, IntCounter, IntGauge, register_gauge, register_int_counter, register_int_gauge};

pub struct Metrics {
    pub rejected_rows: IntCounter,
    pub slowed_appends: IntCounter,
    pub torn_entries: IntGauge,
    pub backlog_bytes: IntGauge,
    pub backlog_age_seconds: Gauge,
    pub invalid_files: IntGauge,
    pub catalog_available: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        rejected_rows: register_int_counter!("eddyline_rejected_rows_total", "Bad rows that were diverted.")?,
        slowed_appends: register_int_counter!("eddyline_slowed_appends_total", "Appends that back-pressure delayed.")?,
        torn_entries: register_int_gauge!(
            "eddyline_torn_entries",
            "Unfinished log writes that recovery set aside, and that are still in the store."
        )?,
        backlog_bytes: register_int_gauge!(
            "eddyline_backlog_bytes",
            "The stored size of the fragments and files that wait for a worker or are being worked on, in the whole cluster."
        )?,
        backlog_age_seconds: register_gauge!(
            "eddyline_backlog_age_seconds",
            "How long the oldest fragment that can be converted has waited."
        )?,
        catalog_available: register_int_gauge!("eddyline_catalog_available", "Whether the last heartbeat succeeded.")?,
        invalid_files: register_int_gauge!(
            "eddyline_invalid_config_files",
            "Config, token and TLS files that are not in force."
        )?,
    })
}
