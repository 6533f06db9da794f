use std::sync::LazyLock;

use prometheus::{IntCounter, IntCounterVec, register_int_counter, register_int_counter_vec};

use crate::lazy::Gate;

pub struct Metrics {
    pub lazy_decisions: IntCounterVec,
    pub scan_decisions: IntCounterVec,
    pub lazy_saved_bytes: IntCounter,
    pub read_bytes: IntCounter,
    pub skipped_rows: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("the metrics are registered once"));

fn register() -> prometheus::Result<Metrics> {
    let help = "Top-N plans, by `lazy` or the gate that kept them eager.";
    let lazy_decisions = register_int_counter_vec!("eddyline_lazy_decisions_total", help, &["reason"])?;
    // A series that starts at zero lets `rate` see its first event.
    Gate::REASONS.iter().chain(&["lazy"]).for_each(|reason| lazy_decisions.with_label_values(&[reason]).reset());
    Ok(Metrics {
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
