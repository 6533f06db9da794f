//! Prometheus metrics for compaction jobs and garbage collection.

use std::sync::LazyLock;

use prometheus::{
    HistogramVec, IntCounter, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter,
    register_int_counter_vec,
};

use crate::JobKind;

pub struct Metrics {
    pub jobs: IntCounterVec,
    pub job_seconds: HistogramVec,
    pub written_bytes: IntCounter,
    pub written_rows: IntCounter,
    pub collected: IntCounter,
    pub collection_failures: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    let jobs = register_int_counter_vec!("eddyline_compaction_jobs_total", "Finished jobs.", &["kind", "outcome"])?;
    // Create each series at zero, so that Prometheus's `rate` sees its first increment.
    for kind in JobKind::ALL.map(JobKind::name) {
        ["published", "revoked", "failed"].iter().for_each(|outcome| jobs.with_label_values(&[kind, outcome]).reset());
    }
    Ok(Metrics {
        jobs,
        job_seconds: register_histogram_vec!(
            "eddyline_compaction_job_seconds",
            "The time that a job took.",
            &["kind"],
            exponential_buckets(0.01, 2.0, 14)?
        )?,
        written_bytes: register_int_counter!(
            "eddyline_compaction_written_bytes_total",
            "The size of the files written."
        )?,
        written_rows: register_int_counter!(
            "eddyline_compaction_written_rows_total",
            "The rows of the files written."
        )?,
        collected: register_int_counter!("eddyline_garbage_collected_total", "Files and fragments deleted.")?,
        collection_failures: register_int_counter!(
            "eddyline_garbage_failures_total",
            "Failed deletions of a file or a fragment."
        )?,
    })
}
