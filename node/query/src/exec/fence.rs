//! An operator that passes rows through, but hides what DataFusion has inferred about their order and constants.
//!
//! DataFusion omits a sort if it infers that the rows are already ordered, or that the key is constant. A fence above
//! each join, window and limit prevents three of its mistakes:
//! - It assumes that a constant column stays constant in an outer join, although the join may pad it with NULLs.
//! - It assumes that a running aggregate is sorted, although its first values may be NULL.
//! - It pushes a sort below an OFFSET.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs};

use super::wrapped::PlanNode;

#[derive(Debug)]
pub struct FenceExec {
    input: PlanNode,
    properties: Arc<PlanProperties>,
}

impl FenceExec {
    pub fn above(input: PlanNode) -> PlanNode {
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

    fn children(&self) -> Vec<&PlanNode> {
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

    fn with_new_children(self: Arc<Self>, mut children: Vec<PlanNode>) -> Result<PlanNode> {
        Ok(Self::above(children.swap_remove(0)))
    }

    /// Adds a projection below this fence that keeps only the columns that `projection` uses. A join below the fence
    /// then does not build the other columns.
    ///
    /// The expressions of `projection` stay above the fence. Operators higher up may already rely on the order and
    /// constants that DataFusion inferred from those expressions, and the fence would hide both.
    fn try_swapping_with_projection(&self, projection: &ProjectionExec) -> Result<Option<PlanNode>> {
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
