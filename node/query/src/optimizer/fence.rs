//! A step that passes its rows on, and claims nothing about their order or their values.
//!
//! DataFusion leaves out a sort where it believes rows to be in order, or a key to be constant. It believes too much
//! of joins (a constant stays one on the padded side), and of running aggregates (which may begin with NULL). It also
//! moves a sort below an OFFSET. A fence above each of those steps stops that.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs};

use crate::wrapped::Step;

#[derive(Debug)]
pub struct AddFences;

impl PhysicalOptimizerRule for AddFences {
    fn name(&self) -> &str {
        "add_fences"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Step, _: &ConfigOptions) -> Result<Step> {
        fenced(plan, true)
    }
}

/// The steps that merely hand on the result need none.
fn fenced(step: Step, is_result: bool) -> Result<Step> {
    let hands_on =
        step.is::<ProjectionExec>() || step.is::<GlobalLimitExec>() || step.name() == "OutputRequirementExec";
    let is_distrusted =
        step.is::<GlobalLimitExec>() || step.name().ends_with("JoinExec") || step.name().ends_with("WindowAggExec");
    let step = step.map_children(|input| fenced(input, is_result && hands_on).map(Transformed::yes))?.data;
    Ok(if is_distrusted && !is_result { FenceExec::above(step) } else { step })
}

#[derive(Debug)]
pub struct FenceExec {
    input: Step,
    properties: Arc<PlanProperties>,
}

impl FenceExec {
    pub fn above(input: Step) -> Step {
        let properties =
            PlanProperties::clone(input.properties()).with_eq_properties(EquivalenceProperties::new(input.schema()));
        Arc::new(Self { input, properties: Arc::new(properties) })
    }
}

impl DisplayAs for FenceExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl ExecutionPlan for FenceExec {
    fn name(&self) -> &str {
        "FenceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Step> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Step>) -> Result<Step> {
        Ok(Self::above(children.swap_remove(0)))
    }

    /// A join then makes only the columns that are used. The expressions stay above, since the plan may rely on what
    /// it knows of them.
    fn try_swapping_with_projection(&self, projection: &ProjectionExec) -> Result<Option<Step>> {
        let mut used = Vec::from_iter(projection.expr().iter().flat_map(|output| collect_columns(&output.expr)));
        used.sort_by_key(Column::index);
        used.dedup_by_key(|column| column.index());
        if used.len() == self.schema().fields().len() {
            return Ok(None);
        }
        let renumber = |expr: Arc<dyn PhysicalExpr>| {
            let Some(column) = expr.downcast_ref::<Column>() else { return Ok(Transformed::no(expr)) };
            let position = used.partition_point(|kept| kept.index() < column.index());
            Ok(Transformed::yes(Arc::new(Column::new(column.name(), position)) as _))
        };
        let outputs = projection
            .expr()
            .iter()
            .map(|output| Ok((output.expr.clone().transform_up(renumber)?.data, output.alias.clone())));
        let kept =
            used.iter().map(|column| (Arc::new(column.clone()) as Arc<dyn PhysicalExpr>, column.name().to_owned()));
        let narrowed = Self::above(Arc::new(ProjectionExec::try_new(kept, self.input.clone())?));
        Ok(Some(Arc::new(ProjectionExec::try_new(outputs.collect::<Result<Vec<_>>>()?, narrowed)?)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(inputs.first().cloned().unwrap_or_else(|| Arc::new(Statistics::new_unknown(&self.schema()))))
    }
}
