//! Prometheus metrics by table, with a bound on the number of tables that get a label of their own.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use eddyline_api::Result;
use eddyline_catalog::{TableId, TableSize};
use eddyline_storage::usage::{self, Usage};
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, register_counter_vec};

use crate::Service;

const MAX_TABLES: usize = 200;
/// The label of all further tables. No table can have this name.
const OTHER: &str = "(other)";
/// A table that was unused for this long gives its label to another, if they are short.
const IDLE: Duration = Duration::from_secs(600);

/// In the order of [`Usage::ALL`].
static COUNTERS: LazyLock<[CounterVec; Usage::ALL.len()]> = LazyLock::new(|| {
    Usage::ALL.map(|usage| {
        let (name, help) = match usage {
            Usage::AppendedRows => ("appended_rows", "Rows made durable."),
            Usage::AppendedBytes => ("appended_bytes", "The decoded size of the rows made durable."),
            Usage::RejectedRows => ("rejected_rows", "Bad rows that were diverted, or listed in a refusal."),
            Usage::Queries => ("queries", "Statements that read the table."),
            Usage::QueryMicros => ("query_seconds", "Their time, divided among the tables of each."),
            Usage::StoreRequests => ("store_requests", "Requests to the store for the table's objects."),
        };
        register_counter_vec!(format!("eddyline_table_{name}_total"), help, &["table"]).expect("it is registered once")
    })
});

static SIZES: LazyLock<Sizes> = LazyLock::new(|| {
    let sizes = Sizes::default();
    prometheus::register(Box::new(sizes.clone())).expect("it is registered once");
    sizes
});

/// Gauges that are replaced together, so that no scrape sees them half filled.
#[derive(Clone, Default)]
struct Sizes(std::sync::Arc<parking_lot::Mutex<Vec<MetricFamily>>>);

impl Collector for Sizes {
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.0.lock().clone()
    }
}

/// The tables that have counters of their own, with their names and when they were last used.
#[derive(Default)]
pub struct Labels(HashMap<TableId, (String, Instant)>);

impl Labels {
    /// Forgets the tables that fail `is_kept`, and removes their series.
    fn retain(&mut self, is_kept: impl Fn(TableId, Instant) -> bool) {
        for (_, (name, _)) in self.0.extract_if(|table, (_, used)| !is_kept(*table, *used)) {
            COUNTERS.iter().for_each(|counter| _ = counter.remove_label_values(&[&name]));
        }
    }

    fn of<'a>(&mut self, table: TableId, name: &'a str) -> &'a str {
        if !self.0.contains_key(&table) && self.0.len() >= MAX_TABLES {
            self.retain(|_, used| used.elapsed() < IDLE);
            if self.0.len() >= MAX_TABLES {
                return OTHER;
            }
        }
        self.0.insert(table, (name.to_owned(), Instant::now()));
        name
    }
}

impl Service {
    /// Adds this node's latest counts. The leader also reports the sizes of all tables.
    pub(crate) async fn report_tables(&self) -> Result<()> {
        SIZES.0.lock().retain(|_| self.membership.is_leader());
        let names = self.catalog.table_names().await?;
        {
            let mut labels = self.table_metrics.lock();
            labels.retain(|table, _| names.contains_key(&table));
            for (table, counts) in usage::take() {
                let label = names.get(&table).map_or(OTHER, |name| labels.of(table, name));
                for ((usage, counter), count) in Usage::ALL.into_iter().zip(&*COUNTERS).zip(counts) {
                    let unit = if usage == Usage::QueryMicros { 1e6 } else { 1.0 };
                    counter.with_label_values(&[label]).inc_by(count as f64 / unit);
                }
            }
        }
        if self.membership.is_leader() {
            let sizes = self.catalog.table_sizes().await?;
            *SIZES.0.lock() = gauges(sizes).map_err(eddyline_api::Error::internal)?;
        }
        Ok(())
    }
}

/// The labels go to the tables that are furthest behind, and then to the largest.
fn gauges(mut sizes: Vec<TableSize>) -> prometheus::Result<Vec<MetricFamily>> {
    let gauge = |name: &str, help| GaugeVec::new(Opts::new(format!("eddyline_table_{name}"), help), &["table"]);
    let stored = gauge("stored_bytes", "The stored size of the table's files and closed fragments.")?;
    let backlog = gauge("backlog_bytes", "The stored size of the fragments that await conversion.")?;
    let age = gauge("backlog_age_seconds", "How long the oldest of those has waited.")?;
    sizes.sort_by_key(|size| Reverse((size.backlog_age, size.stored_bytes)));
    for (rank, size) in sizes.iter().enumerate() {
        let label = [if rank < MAX_TABLES { size.name.as_str() } else { OTHER }];
        stored.with_label_values(&label).add(size.stored_bytes as f64);
        backlog.with_label_values(&label).add(size.backlog_bytes as f64);
        let oldest = age.with_label_values(&label);
        oldest.set(oldest.get().max(size.backlog_age.as_secs_f64()));
    }
    Ok([stored, backlog, age].iter().flat_map(Collector::collect).collect())
}
