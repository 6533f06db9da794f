//! Lets a Top-N above joins tell a scan below them which rows can no longer win.
//!
//! DataFusion's own dynamic filters find their column by name, which two tables of a join may share. This follows
//! the column by its position.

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

use crate::optimizer::FenceExec;
use crate::scan::{ScanExec, Threshold};
use crate::wrapped::{Step, wrap};

/// For a plan that is optimized already.
pub fn connect(step: Step) -> Result<Step> {
    // A threshold neither travels to other servers nor holds for a second run.
    if step.is::<DistributedExec>() || matches!(step.name(), "RecursiveQueryExec" | "NestedLoopJoinExec") {
        return Ok(step);
    }
    let threshold = step.downcast_ref::<SortExec>().and_then(threshold_for);
    let connect_input = |input| {
        let input = connect(input)?;
        Ok(Transformed::yes(threshold.clone().into_iter().fold(input, watched)))
    };
    Ok(step.map_children(connect_input)?.data)
}

/// Also returns the position of the first key in the sort's input.
fn threshold_for(sort: &SortExec) -> Option<(Arc<Threshold>, usize)> {
    let key = sort.expr().first();
    let position = key.expr.downcast_ref::<Column>()?.index();
    let (scan, column) = origin(&**sort.input(), position, false)?;
    Some((scan.follow(column, key.options, sort.fetch()?)?, position))
}

fn watched(input: Step, (threshold, position): (Arc<Threshold>, usize)) -> Step {
    wrap(input, move |input, partition, context| {
        let threshold = threshold.clone();
        let batches = input
            .execute(partition, context)?
            .map(move |batch| batch.and_then(|batch| threshold.raise(batch.column(position)).map(|()| batch)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    })
}

/// The scan below a join, and its column, that the step's column comes from unchanged. Leaving out a row there must
/// do nothing but leave out the rows that are made of it.
fn origin(step: &dyn ExecutionPlan, position: usize, is_joined: bool) -> Option<(&ScanExec, usize)> {
    if step.fetch().is_some() {
        return None;
    }
    if let Some(scan) = step.downcast_ref::<ScanExec>() {
        return is_joined.then_some((scan, position));
    }
    if let Some(join) = step.downcast_ref::<HashJoinExec>() {
        use JoinType::{Inner, Right, RightSemi};
        let position = join.projection.as_ref().map_or(position, |projection| projection[position]);
        // The left side is read to its end before the first row comes out.
        let position = match join.join_type() {
            Inner | Right => position.checked_sub(join.left().schema().fields().len())?,
            RightSemi => position,
            _ => return None,
        };
        return origin(&**join.right(), position, true);
    }
    let position = match (step.downcast_ref::<ProjectionExec>(), step.downcast_ref::<FilterExec>()) {
        (Some(projection), _) => projection.expr()[position].expr.downcast_ref::<Column>()?.index(),
        (_, Some(filter)) => filter.projection().as_ref().map_or(position, |projection| projection[position]),
        _ if step.is::<RepartitionExec>()
            || step.is::<CoalescePartitionsExec>()
            || step.is::<CooperativeExec>()
            || step.is::<FenceExec>() =>
        {
            position
        }
        _ => return None,
    };
    origin(&**step.children()[0], position, is_joined)
}
