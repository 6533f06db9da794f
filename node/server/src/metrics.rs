//! The metrics of requests, the backlog and reloaded files.

use std::sync::LazyLock;

use prometheus::{
    Gauge, HistogramVec, IntCounterVec, IntGauge, exponential_buckets, register_gauge, register_histogram_vec,
    register_int_counter_vec, register_int_gauge,
};

pub struct Metrics {
    pub requests: IntCounterVec,
    pub request_seconds: HistogramVec,
    pub backlog_bytes: IntGauge,
    pub backlog_age_seconds: Gauge,
    pub invalid_files: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        requests: register_int_counter_vec!(
            "eddyline_requests_total",
            "HTTP requests, by `ok` or the error's code.",
            &["operation", "code"]
        )?,
        request_seconds: register_histogram_vec!(
            "eddyline_request_seconds",
            "The time until a reply begins.",
            &["operation"],
            exponential_buckets(0.001, 2.0, 16)?
        )?,
        backlog_bytes: register_int_gauge!(
            "eddyline_backlog_bytes",
            "The stored size of the fragments and files that wait for a worker or are being worked on, in the whole cluster."
        )?,
        backlog_age_seconds: register_gauge!(
            "eddyline_backlog_age_seconds",
            "How long the oldest fragment that can be converted has waited."
        )?,
        invalid_files: register_int_gauge!(
            "eddyline_invalid_config_files",
            "Config, token and TLS files that are not in force."
        )?,
    })
}
