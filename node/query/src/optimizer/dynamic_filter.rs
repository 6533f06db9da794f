//! Connects a Top-N above hash joins to the scan of its first sort key, so that the scan can skip rows that can no
//! longer make the top N.
//!
//! ```text
//! SELECT * FROM users u JOIN orders o ON u.id = o.user_id ORDER BY o.at DESC LIMIT 10
//!
//! Before                      After
//! Sort o.at DESC, fetch=10    Sort o.at DESC, fetch=10    its input raises the threshold
//!   HashJoin                    HashJoin
//!     Scan users                  Scan users
//!     Scan orders                 Scan orders             skips rows with at < threshold
//! ```
//!
//! DataFusion's own dynamic filters find their column by name, which two joined tables may share. This rule traces the
//! column by position.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_distributed::DistributedExec;
use futures::StreamExt;

use crate::exec::fence::FenceExec;
use crate::exec::provider::ScanExec;
use crate::exec::scan::threshold::Threshold;
use crate::exec::wrapped::{PlanNode, wrap};

/// Adds the dynamic filters to a physical plan that is already fully optimized.
pub fn connect(node: PlanNode) -> Result<PlanNode> {
    // Add no dynamic filters below these nodes. A filter cannot be sent to the other servers of a distributed plan. A
    // recursive query or a nested loop join may run its input again, and the filter would then still have the previous
    // run's threshold.
    if node.is::<DistributedExec>() || matches!(node.name(), "RecursiveQueryExec" | "NestedLoopJoinExec") {
        return Ok(node);
    }
    let threshold = node.downcast_ref::<SortExec>().and_then(threshold_for);
    let connect_input = |input| {
        let input = connect(input)?;
        Ok(Transformed::yes(threshold.clone().into_iter().fold(input, watched)))
    };
    Ok(node.map_children(connect_input)?.data)
}

/// Attaches a dynamic filter to the scan that produces `sort`'s first key, if possible. Returns the filter's threshold,
/// and the key's position in the sort's input.
fn threshold_for(sort: &SortExec) -> Option<(Arc<Threshold>, usize)> {
    let key = sort.expr().first();
    let position = key.expr.downcast_ref::<Column>()?.index();
    let (scan, column) = origin(&**sort.input(), position, false)?;
    Some((scan.follow(column, key.options, sort.fetch()?)?, position))
}

/// Wraps a sort's input so that the values in column `position` of each batch tighten `threshold`.
fn watched(input: PlanNode, (threshold, position): (Arc<Threshold>, usize)) -> PlanNode {
    wrap(input, move |input, partition, context| {
        let threshold = threshold.clone();
        let batches = input
            .execute(partition, context)?
            .map(move |batch| batch.and_then(|batch| threshold.raise(batch.column(position)).map(|()| batch)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    })
}

/// Traces column `position` of `node` down to the scan that produces it unchanged. Returns the scan and the column's
/// position there. Returns `None` if no join lies between the sort and the scan. `is_joined` says whether the trace has
/// passed a join so far.
///
/// The trace stops at any operator where dropping an input row could affect other rows, such as one with a limit.
fn origin(node: &dyn ExecutionPlan, position: usize, is_joined: bool) -> Option<(&ScanExec, usize)> {
    if node.fetch().is_some() {
        return None;
    }
    if let Some(scan) = node.downcast_ref::<ScanExec>() {
        return is_joined.then_some((scan, position));
    }
    if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        use JoinType::{Inner, Right, RightSemi};
        let position = join.projection.as_ref().map_or(position, |projection| projection[position]);
        // Follow only the probe (right) side. The build side is read in full before any row reaches the sort.
        let position = match join.join_type() {
            Inner | Right => position.checked_sub(join.left().schema().fields().len())?,
            RightSemi => position,
            _ => return None,
        };
        return origin(&**join.right(), position, true);
    }
    let position = match (node.downcast_ref::<ProjectionExec>(), node.downcast_ref::<FilterExec>()) {
        (Some(projection), _) => projection.expr()[position].expr.downcast_ref::<Column>()?.index(),
        (_, Some(filter)) => filter.projection().as_ref().map_or(position, |projection| projection[position]),
        _ if node.is::<RepartitionExec>()
            || node.is::<CoalescePartitionsExec>()
            || node.is::<CooperativeExec>()
            || node.is::<FenceExec>() =>
        {
            position
        }
        _ => return None,
    };
    origin(&**node.children()[0], position, is_joined)
}
