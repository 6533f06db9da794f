//! Repairs to the physical plans that DataFusion makes.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{AcrossPartitions, PhysicalExpr};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};

/// For a plan that is optimized already.
pub fn apply(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let repaired = plan.transform_up(|step| {
        Ok(match step.downcast_ref::<SortExec>() {
            Some(sort) if may_lack_a_key(sort) => Transformed::yes(Arc::new(SeparateThresholds(step)) as _),
            // A join can make rows for hours from one batch, and would meanwhile be deaf to its deadline.
            _ if step.name().ends_with("JoinExec") => Transformed::yes(Arc::new(CooperativeExec::new(step)) as _),
            _ => Transformed::no(step),
        })
    });
    Ok(repaired?.data)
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

/// A sort whose partitions each have a threshold of their own.
#[derive(Debug)]
struct SeparateThresholds(Arc<dyn ExecutionPlan>);

impl DisplayAs for SeparateThresholds {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for SeparateThresholds {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.0.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let mut children = children.into_iter();
        let replace = |old| Ok(Transformed::yes(children.next().unwrap_or(old)));
        Ok(Arc::new(Self(self.0.clone().map_children(replace)?.data)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.0.clone().reset_state()?.execute(partition, context)
    }
}
