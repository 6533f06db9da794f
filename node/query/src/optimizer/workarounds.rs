//! Works around bugs in DataFusion's operators by wrapping them. Schemas, partitioning and EXPLAIN are unchanged.
//!
//! - Every join yields regularly, so that it can be cancelled.
//! - The left input of a nested loop join can be executed twice.
//! - The partitions of a Top-N sort normally share one threshold, the key that a row must beat. Where that could drop
//!   rows of the result, each partition gets its own threshold.
//!
//! ```text
//! SELECT * FROM a JOIN b ON a.x < b.y
//!
//! Before            After
//! NestedLoopJoin    cooperative(NestedLoopJoin)
//!   Scan a            repeatable(Scan a)
//!   Scan b            Scan b
//! ```

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::AcrossPartitions;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion_distributed::NetworkBoundaryExt;

use crate::exec::wrapped::{PlanNode, wrap};

/// Rewrites `node` and its inputs, down to any network boundary. A distributed task rewrites its own plan.
pub fn apply(node: PlanNode) -> Result<PlanNode> {
    if node.is_network_boundary() {
        return Ok(node);
    }
    let needs_own_thresholds = node.downcast_ref::<SortExec>().is_some_and(may_lack_a_key);
    // A nested loop join that runs out of memory executes its left input again.
    let mut may_run_twice = node.is::<NestedLoopJoinExec>();
    let mut rewrite_input =
        |input| Ok(if std::mem::take(&mut may_run_twice) { repeatable(apply(input)?) } else { apply(input)? });
    let node = node.map_children(|input| Result::map(rewrite_input(input), Transformed::yes))?.data;
    Ok(if needs_own_thresholds {
        wrap(node, |sort, partition, context| sort.clone().reset_state()?.execute(partition, context))
    } else if node.name().ends_with("JoinExec") {
        // A join can produce rows for hours from one input batch. It must yield, or the deadline could never fire.
        wrap(node, |join, partition, context| join.execute(partition, context).map(make_cooperative))
    } else {
        node
    })
}

/// Lets a single-partition `node` be executed again, by resetting what its previous run left behind, such as Top-N
/// thresholds and repartitioning channels.
fn repeatable(node: PlanNode) -> PlanNode {
    let has_run = AtomicBool::new(false);
    wrap(node, move |node, partition, context| match has_run.swap(true, Relaxed) {
        true => reset_plan_states(node.clone())?.execute(partition, context),
        false => node.execute(partition, context),
    })
}

/// Whether `sort` is a partitioned Top-N from which DataFusion may have removed a key.
///
/// Such a sort's partitions must not share their threshold, the key that a row must beat. For example, take `ORDER BY
/// label, x`, where `label` is a different literal in each UNION ALL branch. DataFusion removes `label`, since it is
/// constant within each partition, so the threshold compares only `x`. Small values of `x` in branch `'b'` could then
/// drop rows of branch `'a'`, which should have come first.
fn may_lack_a_key(sort: &SortExec) -> bool {
    let mut constants = sort.input().equivalence_properties().constants().into_iter();
    sort.fetch().is_some()
        && sort.preserve_partitioning()
        && constants.any(|constant| !matches!(constant.across_partitions, AcrossPartitions::Uniform(Some(_))))
}
