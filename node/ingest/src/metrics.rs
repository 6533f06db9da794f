//! Prometheus metrics for appends and logs.

use std::sync::LazyLock;

use prometheus::{
    Histogram, IntCounter, IntGauge, exponential_buckets, register_histogram, register_int_counter, register_int_gauge,
};

pub struct Metrics {
    pub rows: IntCounter,
    pub bytes: IntCounter,
    pub log_write_seconds: Histogram,
    pub open_streamlets: IntGauge,
    pub takeovers: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        rows: register_int_counter!("eddyline_appended_rows_total", "Rows made durable.")?,
        bytes: register_int_counter!("eddyline_appended_bytes_total", "The decoded size of the rows made durable.")?,
        log_write_seconds: register_histogram!(
            "eddyline_log_write_seconds",
            "The time to make one log entry durable.",
            exponential_buckets(0.0005, 2.0, 15)?
        )?,
        open_streamlets: register_int_gauge!("eddyline_open_streamlets", "Logs that this server writes.")?,
        takeovers: register_int_counter!("eddyline_takeovers_total", "Logs that this server fenced and sealed.")?,
    })
}
