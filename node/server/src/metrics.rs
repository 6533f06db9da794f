//! Prometheus metrics for the requests of all protocols.

use std::sync::LazyLock;

use prometheus::{
    HistogramVec, IntCounterVec, IntGauge, exponential_buckets, register_histogram_vec, register_int_counter_vec,
    register_int_gauge,
};

pub struct Metrics {
    pub requests: IntCounterVec,
    pub request_seconds: HistogramVec,
    pub postgres_sessions: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        requests: register_int_counter_vec!(
            "eddyline_requests_total",
            "HTTP requests and statements of PostgreSQL's protocol, by `ok` or the error's code.",
            &["operation", "code"]
        )?,
        request_seconds: register_histogram_vec!(
            "eddyline_request_seconds",
            "The time until a reply begins.",
            &["operation"],
            exponential_buckets(0.001, 2.0, 16)?
        )?,
        postgres_sessions: register_int_gauge!(
            "eddyline_postgres_sessions",
            "Open sessions of PostgreSQL's protocol."
        )?,
    })
}
