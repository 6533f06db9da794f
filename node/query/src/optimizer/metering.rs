//! Wraps each input of each operator in [`Metered`], which keeps the batches within the query's memory. Schemas,
//! partitioning and EXPLAIN are unchanged.
//!
//! ```text
//! SELECT * FROM a JOIN b USING (id)
//!
//! Before      After
//! HashJoin    HashJoin
//!   Scan a      metered(Scan a)
//!   Scan b      metered(Scan b)
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion_distributed::{DistributedExec, DistributedLeafExec, NetworkBoundaryExt};

use crate::exec::memory::QueryMemory;
use crate::exec::metered::{Metered, Use};
use crate::exec::wrapped::{PlanNode, wrap};
use crate::expr::size::Growth;

/// Rewrites `node` and its inputs, down to any network boundary. A distributed task rewrites its own plan.
pub fn apply(node: PlanNode) -> Result<PlanNode> {
    if node.is_network_boundary() || node.children().is_empty() {
        return Ok(node);
    }
    let left_rows = Arc::default();
    let (growth, mut uses) = (growth(&node)?, (0..).map(|position| use_of(&node, position, &left_rows)));
    let meter = |input| {
        let (input, consumer) = (apply(input)?, uses.next().unwrap_or(Use::Streams));
        Ok(Transformed::yes(if is_found_by_type(&input) { input } else { metered(input, consumer, growth) }))
    };
    Ok(node.clone().map_children(meter)?.data)
}

/// Whether datafusion-distributed finds `node` in the plan by its type. A wrapper would hide such a node.
pub fn is_found_by_type(node: &PlanNode) -> bool {
    node.is_network_boundary() || node.is::<DistributedExec>() || node.is::<DistributedLeafExec>()
}

fn metered(input: PlanNode, consumer: Use, growth: Growth) -> PlanNode {
    wrap(input, move |input, partition, context| {
        let Some(memory) = QueryMemory::of(&context) else { return input.execute(partition, context) };
        if let Use::Loops(left_rows) = &consumer {
            // Reset the count of left rows, because a recursive query runs the same join many times.
            left_rows.store(0, Relaxed);
        }
        let batch_rows = context.session_config().batch_size();
        let batches = memory.tracker.enter(|| input.execute(partition, context))?;
        Ok(Box::pin(Metered::new(batches, consumer.clone(), growth, memory, batch_rows)))
    })
}

/// What `node` does with its input at `position`. Most nodes are matched by name, because a node that is already
/// wrapped keeps its name but cannot be downcast.
fn use_of(node: &PlanNode, position: usize, left_rows: &Arc<AtomicU64>) -> Use {
    if let Some(unnest) = node.downcast_ref::<UnnestExec>() {
        return Use::Unnests(unnest.list_column_indices().iter().map(|list| list.index_in_input_schema).collect());
    }
    match node.name() {
        "CrossJoinExec" | "NestedLoopJoinExec" if position == 0 => Use::Loops(left_rows.clone()),
        "CrossJoinExec" | "NestedLoopJoinExec" => Use::Pairs(left_rows.clone()),
        name if name.ends_with("JoinExec") => Use::Repeats,
        "SortExec" => Use::Sorts,
        name if name.starts_with("Sort") => Use::Regroups,
        "AggregateExec" | "FilterExec" | "RepartitionExec" | "Lookup" => Use::Regroups,
        "WindowAggExec" => Use::Collects,
        _ => Use::Streams,
    }
}

fn growth(node: &PlanNode) -> Result<Growth> {
    let mut exprs = Vec::new();
    node.apply_expressions(&mut |expr| {
        exprs.push(expr.clone());
        Ok(TreeNodeRecursion::Continue)
    })?;
    // An aggregate processes the whole batch once for each grouping set, so it allocates that many times as much.
    let sets = node.downcast_ref::<AggregateExec>().map_or(1, |node| node.group_expr().groups().len().max(1)) as u64;
    let Growth { per_row, copies } = Growth::of(&exprs);
    Ok(Growth { per_row: per_row * sets, copies: copies * sets })
}
