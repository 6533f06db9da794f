//! Hands a table's own WHERE to its scan in the order written. DataFusion's rule would put function calls last, where
//! the scan must take them to be guarded by all the other conditions.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Filter, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::scan::{Provider, is_row_wise};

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
        // A constant is left to the rule that drops the scan.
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
