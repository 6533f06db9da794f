//! Repairs to the physical plans that DataFusion makes. Each stands in for one step, with the same columns and
//! partitions.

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

use crate::grouping;
use crate::wrapped::{Step, wrap};

/// For a plan that is optimized already. What other servers run, they repair themselves.
pub fn apply(step: Step) -> Result<Step> {
    if step.is_network_boundary() {
        return Ok(step);
    }
    let step = grouping::with_views(&step)?.unwrap_or(step);
    let needs_own_thresholds = step.downcast_ref::<SortExec>().is_some_and(may_lack_a_key);
    // A nested loop join that runs out of memory executes its left input again.
    let mut may_run_twice = step.is::<NestedLoopJoinExec>();
    let mut repair =
        |input| Ok(if std::mem::take(&mut may_run_twice) { repeatable(apply(input)?) } else { apply(input)? });
    let step = step.map_children(|input| Result::map(repair(input), Transformed::yes))?.data;
    Ok(if needs_own_thresholds {
        wrap(step, |sort, partition, context| sort.clone().reset_state()?.execute(partition, context))
    } else if step.name().ends_with("JoinExec") {
        // A join can make rows for hours from one batch, and would meanwhile be deaf to its deadline.
        wrap(step, |join, partition, context| join.execute(partition, context).map(make_cooperative))
    } else {
        step
    })
}

/// For a step of one partition. A second run starts without the thresholds and channels of the first.
fn repeatable(step: Step) -> Step {
    let has_run = AtomicBool::new(false);
    wrap(step, move |step, partition, context| match has_run.swap(true, Relaxed) {
        true => reset_plan_states(step.clone())?.execute(partition, context),
        false => step.execute(partition, context),
    })
}

/// DataFusion leaves a key out of a sort if it is constant within each partition, such as a literal that names the
/// branch of a UNION ALL. Yet the partitions of a sort with a limit share one threshold, which then drops rows that
/// the missing key would make win.
fn may_lack_a_key(sort: &SortExec) -> bool {
    let mut constants = sort.input().equivalence_properties().constants().into_iter();
    sort.fetch().is_some()
        && sort.preserve_partitioning()
        && constants.any(|constant| !matches!(constant.across_partitions, AcrossPartitions::Uniform(Some(_))))
}
