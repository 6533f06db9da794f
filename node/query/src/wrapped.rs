//! A step of a physical plan that runs in another way, and otherwise looks as it did.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

pub type Step = Arc<dyn ExecutionPlan>;
type Execute = dyn Fn(&Step, usize, Arc<TaskContext>) -> Result<SendableRecordBatchStream> + Send + Sync;

/// `execute` runs one partition of the step.
pub fn wrap(
    step: Step,
    execute: impl Fn(&Step, usize, Arc<TaskContext>) -> Result<SendableRecordBatchStream> + Send + Sync + 'static,
) -> Step {
    Arc::new(Wrapped { step, execute: Arc::new(execute) })
}

struct Wrapped {
    step: Step,
    execute: Arc<Execute>,
}

impl fmt::Debug for Wrapped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step.fmt(formatter)
    }
}

impl DisplayAs for Wrapped {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for Wrapped {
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
        Ok(Arc::new(Self { step, execute: self.execute.clone() }))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { step: self.step.clone().reset_state()?, execute: self.execute.clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        (self.execute)(&self.step, partition, context)
    }
}
