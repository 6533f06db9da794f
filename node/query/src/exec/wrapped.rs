//! Overrides how a physical plan node executes, while keeping its name, properties and EXPLAIN output.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

pub type PlanNode = Arc<dyn ExecutionPlan>;
type Execute = dyn Fn(&PlanNode, usize, Arc<TaskContext>) -> Result<SendableRecordBatchStream> + Send + Sync;

/// Wraps `node` so that `execute(node, partition, context)` is called in place of its own `execute`.
pub fn wrap(
    node: PlanNode,
    execute: impl Fn(&PlanNode, usize, Arc<TaskContext>) -> Result<SendableRecordBatchStream> + Send + Sync + 'static,
) -> PlanNode {
    Arc::new(Wrapped { node, execute: Arc::new(execute) })
}

struct Wrapped {
    node: PlanNode,
    execute: Arc<Execute>,
}

impl fmt::Debug for Wrapped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(formatter)
    }
}

impl DisplayAs for Wrapped {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt_as(format, formatter)
    }
}

impl ExecutionPlan for Wrapped {
    fn name(&self) -> &str {
        self.node.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.node.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.node.children()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.node.metrics()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.node.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let mut children = children.into_iter();
        let node = self.node.clone().map_children(|old| Ok(Transformed::yes(children.next().unwrap_or(old))))?.data;
        Ok(Arc::new(Self { node, execute: self.execute.clone() }))
    }

    /// Forwards to `node`. A recursive query needs this: it passes its work table down the plan as `state`.
    fn with_new_state(&self, state: Arc<dyn Any + Send + Sync>) -> Option<Arc<dyn ExecutionPlan>> {
        Some(Arc::new(Self { node: self.node.with_new_state(state)?, execute: self.execute.clone() }))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { node: self.node.clone().reset_state()?, execute: self.execute.clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        (self.execute)(&self.node, partition, context)
    }
}
