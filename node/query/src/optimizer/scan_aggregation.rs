//! Replaces the first phase of an aggregate that lies directly above a scan with a [`ScanAggregateExec`], which works
//! on the scan's columns without decoding them.
//!
//! ```text
//! SELECT host, count(*) FROM logs GROUP BY host
//!
//! Before                        After
//! Aggregate (final)             Aggregate (final)
//!   Repartition by host           Repartition by host
//!     Aggregate (partial)           ScanAggregate
//!       Scan logs                     Scan logs
//! ```

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode};
use datafusion_distributed::NetworkBoundaryExt;

use crate::exec::aggregate::ScanAggregateExec;
use crate::exec::provider::ScanExec;
use crate::exec::wrapped::PlanNode;

/// Rewrites `node` and its inputs, down to any network boundary.
pub fn apply(node: PlanNode) -> Result<PlanNode> {
    rewrite(node, true)
}

/// Like [`apply`], for a task of a distributed query, which may be asked for only some of its partitions.
pub fn apply_to_task(node: PlanNode) -> Result<PlanNode> {
    rewrite(node, false)
}

fn rewrite(node: PlanNode, runs_whole: bool) -> Result<PlanNode> {
    if node.is_network_boundary() {
        return Ok(node);
    }
    match in_scan(&node, runs_whole)? {
        Some(replacement) => Ok(replacement),
        None => Ok(node.map_children(|input| rewrite(input, runs_whole).map(Transformed::yes))?.data),
    }
}

fn in_scan(node: &PlanNode, runs_whole: bool) -> Result<Option<PlanNode>> {
    let Some(aggregate) = node.downcast_ref::<AggregateExec>().filter(|it| is_plain(it)) else { return Ok(None) };
    let (mut input, mut projections) = (aggregate.input(), Vec::new());
    while input.is::<CooperativeExec>() || input.is::<ProjectionExec>() {
        projections.splice(0..0, input.downcast_ref::<ProjectionExec>());
        input = input.children()[0];
    }
    let is_suited = |scan: &ScanExec| scan.is_plain() && scan.table().settings.optimize_aggregation_in_scan;
    let is_repeatable = projections.iter().flat_map(|projection| projection.expr()).all(|it| !is_volatile(&it.expr));
    if !(input.downcast_ref::<ScanExec>().is_some_and(is_suited) && is_repeatable) {
        return Ok(None);
    }
    let (groups, functions) = (aggregate.group_expr(), aggregate.aggr_expr());
    let phase = |mode, groups, filters, input| {
        AggregateExec::try_new(mode, groups, functions.to_vec(), filters, input, aggregate.input_schema())
    };
    Ok(match aggregate.mode() {
        AggregateMode::Partial => Some(Arc::new(ScanAggregateExec::new(aggregate, &projections, input, runs_whole)?)),
        AggregateMode::Single | AggregateMode::SinglePartitioned
            if input.output_partitioning().partition_count() == 1 =>
        {
            let filters = aggregate.filter_expr().to_vec();
            let partial = phase(AggregateMode::Partial, groups.clone(), filters, aggregate.input().clone())?;
            let partial = Arc::new(ScanAggregateExec::new(&partial, &projections, input, runs_whole)?);
            Some(Arc::new(phase(AggregateMode::Final, groups.as_final(), vec![None; functions.len()], partial)?))
        }
        _ => None,
    })
}

/// Whether `aggregate` has one grouping set, needs its rows in no order, and computes nothing volatile.
fn is_plain(aggregate: &AggregateExec) -> bool {
    let (groups, functions) = (aggregate.group_expr(), aggregate.aggr_expr());
    let arguments = functions.iter().flat_map(|function| function.expressions());
    let mut exprs =
        groups.input_exprs().into_iter().chain(arguments).chain(aggregate.filter_expr().iter().flatten().cloned());
    !groups.has_grouping_set()
        && aggregate.limit_options().is_none()
        && (groups.is_empty() || *aggregate.input_order_mode() == InputOrderMode::Linear)
        && !(groups.is_empty() && functions.is_empty())
        && functions.iter().all(|function| function.order_bys().is_empty())
        && exprs.all(|expr| !is_volatile(&expr))
}
