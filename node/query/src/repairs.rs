//! Repairs to the physical plans that DataFusion makes. Each wraps a step in place, so the plan keeps its shape.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{AcrossPartitions, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use datafusion_distributed::NetworkBoundaryExt;

#[derive(Debug, Clone, Copy)]
enum Repair {
    /// DataFusion leaves a key out of a sort if it is constant within each partition, such as a literal that names
    /// the branch of a UNION ALL. Yet the partitions of a sort with a limit share one threshold, which then drops
    /// rows that the missing key would make win.
    SeparateThresholds,
    /// A join can make rows for hours from one batch, and would meanwhile be deaf to its deadline.
    Yield,
}

/// For a plan that is optimized already. What other servers run, they repair themselves.
pub fn apply(step: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    if step.is_network_boundary() {
        return Ok(step);
    }
    let repair = match step.downcast_ref::<SortExec>() {
        Some(sort) => may_lack_a_key(sort).then_some(Repair::SeparateThresholds),
        None => step.name().ends_with("JoinExec").then_some(Repair::Yield),
    };
    let step = step.map_children(|input| apply(input).map(Transformed::yes))?.data;
    Ok(repair.map_or(step.clone(), |repair| Arc::new(Repaired { step, repair })))
}

fn may_lack_a_key(sort: &SortExec) -> bool {
    let mut constants = sort.input().equivalence_properties().constants().into_iter();
    sort.fetch().is_some()
        && sort.preserve_partitioning()
        && constants.any(|constant| !matches!(constant.across_partitions, AcrossPartitions::Uniform(Some(_))))
}

#[derive(Debug)]
struct Repaired {
    step: Arc<dyn ExecutionPlan>,
    repair: Repair,
}

impl DisplayAs for Repaired {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for Repaired {
    fn name(&self) -> &str {
        self.step.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.step.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.step.children()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.step.metrics()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.step.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let mut children = children.into_iter();
        let step = self.step.clone().map_children(|old| Ok(Transformed::yes(children.next().unwrap_or(old))))?.data;
        Ok(Arc::new(Self { step, repair: self.repair }))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { step: self.step.clone().reset_state()?, repair: self.repair }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        match self.repair {
            Repair::SeparateThresholds => self.step.clone().reset_state()?.execute(partition, context),
            Repair::Yield => self.step.execute(partition, context).map(make_cooperative),
        }
    }
}
