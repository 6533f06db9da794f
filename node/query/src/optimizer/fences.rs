//! Puts a [fence](crate::exec::fence) above each join, window and limit that feeds another operator.
//!
//! ```text
//! SELECT * FROM a LEFT JOIN (SELECT id, 1 AS one FROM b) b ON a.id = b.id ORDER BY one
//!
//! Before             After
//! Sort one           Sort one
//!   HashJoin Left      Fence
//!                        HashJoin Left
//! ```
//!
//! Without the fence, DataFusion would take `one` for a constant and remove the sort, although it can be NULL.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::exec::fence::FenceExec;
use crate::exec::wrapped::PlanNode;

pub fn add(plan: PlanNode) -> Result<PlanNode> {
    fenced(plan, true)
}

/// Adds a [`FenceExec`] wherever one is needed at or below `node`. `is_result` means that only projections and limits
/// lie above `node`. In that case `node` itself needs no fence, since there is no sort above it to protect.
fn fenced(node: PlanNode, is_result: bool) -> Result<PlanNode> {
    let hands_on =
        node.is::<ProjectionExec>() || node.is::<GlobalLimitExec>() || node.name() == "OutputRequirementExec";
    let is_distrusted =
        node.is::<GlobalLimitExec>() || node.name().ends_with("JoinExec") || node.name().ends_with("WindowAggExec");
    let node = node.map_children(|input| fenced(input, is_result && hands_on).map(Transformed::yes))?.data;
    Ok(if is_distrusted && !is_result { FenceExec::above(node) } else { node })
}
