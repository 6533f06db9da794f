//! Computes a CTE once for all the places in a plan that read it. Its rows count against the query's memory limit.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, execute_stream};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use eddyline_storage::batch_bytes;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::leaf_properties;
use super::wrapped::PlanNode;

type Collected = Result<Arc<(Vec<RecordBatch>, MemoryReservation)>, Arc<DataFusionError>>;

/// The result that all readers of one CTE share. Equality is by identity, so only clones are equal.
///
/// Each reader has its own copy of the CTE's plan, but only the reader that executes first runs its copy. Polling any
/// of the readers advances that one run.
#[derive(Clone, Default)]
pub struct SharedRows(Arc<Mutex<Option<Shared<BoxFuture<'static, Collected>>>>>);

impl PartialEq for SharedRows {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SharedRows {}

impl PartialOrd for SharedRows {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Arc::as_ptr(&self.0).partial_cmp(&Arc::as_ptr(&other.0))
    }
}

impl Hash for SharedRows {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for SharedRows {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SharedRows")
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct MaterializedCte {
    rows: SharedRows,
    input: LogicalPlan,
}

impl MaterializedCte {
    pub fn plan(rows: SharedRows, input: LogicalPlan) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self { rows, input }) })
    }
}

impl UserDefinedLogicalNodeCore for MaterializedCte {
    fn name(&self) -> &str {
        "Materialize"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Materialize")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { rows: self.rows.clone(), input: inputs.swap_remove(0) })
    }
}

pub struct MaterializePlanner;

#[async_trait]
impl ExtensionPlanner for MaterializePlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[PlanNode],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<PlanNode>> {
        Ok(node
            .as_any()
            .downcast_ref::<MaterializedCte>()
            .map(|node| MaterializeExec::above(&node.rows, inputs[0].clone())))
    }
}

#[derive(Debug)]
pub struct MaterializeExec {
    rows: SharedRows,
    input: PlanNode,
    properties: Arc<PlanProperties>,
}

impl MaterializeExec {
    fn above(rows: &SharedRows, input: PlanNode) -> PlanNode {
        Arc::new(Self { rows: rows.clone(), properties: leaf_properties(input.schema(), 1), input })
    }
}

async fn collect(input: PlanNode, context: Arc<TaskContext>) -> Collected {
    let memory = MemoryConsumer::new("Materialize").register(context.memory_pool());
    let reserve =
        |batch: RecordBatch| std::future::ready(memory.try_grow(batch_bytes(&batch) as usize).map(|()| batch));
    let batches = execute_stream(input, context)?.and_then(reserve).try_collect().await?;
    Ok(Arc::new((batches, memory)))
}

impl DisplayAs for MaterializeExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl ExecutionPlan for MaterializeExec {
    fn name(&self) -> &str {
        "MaterializeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&PlanNode> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<PlanNode>) -> Result<PlanNode> {
        Ok(Self::above(&self.rows, children.swap_remove(0)))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let collected =
            self.rows.0.lock().get_or_insert_with(|| collect(self.input.clone(), context).boxed().shared()).clone();
        let schema = self.schema();
        let batches = stream::once(collected).map_err(DataFusionError::Shared).map_ok(move |collected| {
            // Apply this reader's schema, since each reader names the columns differently.
            let renamed = collected.0.iter().map(|batch| {
                let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                Ok(RecordBatch::try_new_with_options(schema.clone(), batch.columns().to_vec(), &options)?)
            });
            stream::iter(renamed.collect::<Vec<Result<_>>>())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten())))
    }
}
