//! Moves a filter into the scan directly below it, keeping its conditions in the order written.
//!
//! ```text
//! SELECT * FROM logs WHERE lower(host) = 'db1' AND level = 'error'
//!
//! Before                                            After
//! Filter lower(host) = 'db1' AND level = 'error'    Scan logs, [lower(host) = 'db1', level = 'error']
//!   Scan logs
//! ```
//!
//! The order matters: if a condition can fail, the scan tests it only after all the conditions that precede it.
//! DataFusion's `PushDownFilter` would move function calls to the end, forcing the scan to test them last.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Filter, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::exec::provider::Provider;
use crate::expr::is_row_wise;

#[derive(Debug)]
pub struct ScanFilters;

impl OptimizerRule for ScanFilters {
    fn name(&self) -> &str {
        "scan_filters"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let mut scan = match &*filter.input {
            LogicalPlan::TableScan(scan) if scan.fetch.is_none() && Provider::of(scan).is_some() => scan.clone(),
            _ => return Ok(Transformed::no(plan)),
        };
        // Leave literal conditions in the filter: if one is false, `EliminateFilter` can then remove the whole scan.
        let (taken, left): (Vec<_>, Vec<_>) = split_conjunction(&filter.predicate)
            .into_iter()
            .cloned()
            .partition(|condition| is_row_wise(condition) && condition.as_literal().is_none());
        scan.filters.extend(taken);
        let scan = LogicalPlan::TableScan(scan);
        Ok(Transformed::yes(match conjunction(left) {
            Some(condition) => LogicalPlan::Filter(Filter::try_new(condition, Arc::new(scan))?),
            None => scan,
        }))
    }
}
