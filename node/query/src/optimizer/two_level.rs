//! Lets each final aggregate work [one hash bucket at a time](crate::exec::two_level). Schemas,
//! partitioning and EXPLAIN are unchanged.
//!
//! ```text
//! SELECT visitor, count(*) FROM hits GROUP BY visitor
//!
//! Before                        After
//! Aggregate (final)             two_level(Aggregate (final))
//!   Repartition by visitor        two_level(Repartition by visitor)
//!     ScanAggregate                 ScanAggregate
//! ```

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion_distributed::NetworkBoundaryExt;

use super::metering::is_found_by_type;
use crate::exec::table::OpenTable;
use crate::exec::two_level::TwoLevel;
use crate::exec::wrapped::PlanNode;

/// Rewrites `node` and its inputs, down to any network boundary. If `tables` disagree on the threshold, the highest
/// holds, and 0 on any of them turns the rule off.
pub fn apply(node: PlanNode, tables: &[Arc<OpenTable>]) -> Result<PlanNode> {
    let threshold = |table: &Arc<OpenTable>| table.settings.group_by_two_level_threshold;
    match tables.iter().max_by_key(|table| threshold(table)) {
        Some(strictest) if tables.iter().all(|table| threshold(table) > 0) => rewrite(node, strictest),
        _ => Ok(node),
    }
}

fn rewrite(node: PlanNode, table: &Arc<OpenTable>) -> Result<PlanNode> {
    if node.is_network_boundary() {
        return Ok(node);
    }
    let threshold = table.settings.group_by_two_level_threshold as usize;
    let aggregate = node.downcast_ref::<AggregateExec>().filter(|aggregate| is_suited(aggregate));
    let Some(two_level) = aggregate.map(|it| TwoLevel::new(it.group_expr().expr().len(), threshold, table.clone()))
    else {
        return Ok(node.map_children(|input| rewrite(input, table).map(Transformed::yes))?.data);
    };
    let node = node.map_children(|input| Ok(Transformed::yes(two_level.clone().wrap_input(rewrite(input, table)?))))?;
    Ok(two_level.wrap_aggregate(node.data))
}

/// Whether `aggregate` merges groups, and promises no order.
fn is_suited(aggregate: &AggregateExec) -> bool {
    matches!(aggregate.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
        && !is_found_by_type(aggregate.input())
        && *aggregate.input_order_mode() == InputOrderMode::Linear
        && aggregate.limit_options().is_none()
        && !aggregate.group_expr().is_empty()
}
