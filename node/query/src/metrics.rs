//! Prometheus metrics for queries and scans.

use std::sync::LazyLock;

use prometheus::{IntCounter, IntCounterVec, register_int_counter, register_int_counter_vec};

/// Every value of `Decision::reason`. `lazy` means that the scan reads lazily. Each other value names the condition
/// that kept a scan from doing so.
const LAZY_REASONS: [&str; 9] =
    ["lazy", "disabled", "limit", "join_limit", "join_columns", "nothing_to_defer", "cost", "volatile", "shape"];

pub struct Metrics {
    pub lazy_decisions: IntCounterVec,
    pub scan_decisions: IntCounterVec,
    pub lazy_saved_bytes: IntCounter,
    pub distributed_queries: IntCounterVec,
    pub distributed_scans: IntCounter,
    pub distributed_rows: IntCounter,
    pub read_bytes: IntCounter,
    pub skipped_rows: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    let help = "Scans below a LIMIT, a rank or a join, by `lazy` or the gate that kept them eager.";
    let lazy_decisions = register_int_counter_vec!("eddyline_lazy_decisions_total", help, &["reason"])?;
    // Create each series at zero, or Prometheus's `rate` would miss its first increment.
    LAZY_REASONS.iter().for_each(|reason| lazy_decisions.with_label_values(&[reason]).reset());
    let help = "Queries that this server `started` to distribute over the others, and attempts that `failed`.";
    let distributed_queries = register_int_counter_vec!("eddyline_distributed_queries_total", help, &["outcome"])?;
    ["started", "failed"].iter().for_each(|outcome| distributed_queries.with_label_values(&[outcome]).reset());
    Ok(Metrics {
        distributed_queries,
        distributed_scans: register_int_counter!(
            "eddyline_distributed_scans_total",
            "Partitions of distributed scans that ran here."
        )?,
        distributed_rows: register_int_counter!(
            "eddyline_distributed_rows_total",
            "The rows that those scans returned."
        )?,
        lazy_decisions,
        scan_decisions: register_int_counter_vec!(
            "eddyline_scan_decisions_total",
            "Scans, by a setting and whether it was `used` or why not.",
            &["setting", "reason"]
        )?,
        lazy_saved_bytes: register_int_counter!(
            "eddyline_lazy_saved_bytes_total",
            "The stored size of the columns that were read lazily, less what the scans did read."
        )?,
        read_bytes: register_int_counter!("eddyline_query_read_bytes_total", "Stored bytes that queries needed.")?,
        skipped_rows: register_int_counter_vec!(
            "eddyline_scan_skipped_rows_total",
            "Rows that scans left out.",
            &["layer"]
        )?,
    })
}
