//! The first phase of an aggregate, computed on a scan's columns while they are still dictionary-encoded.
//!
//! Like DataFusion's partial aggregate, it returns each group's keys with the *states* of its aggregate functions, and
//! DataFusion's final aggregate above merges those states. A group may be returned more than once, so this phase needs
//! little memory and never spills.
//!
//! [`grouping`] finds the group of each row. [`partial`] feeds the rows to the aggregate functions, through
//! [`call`].

mod call;
mod grouping;
mod partial;
mod queue;

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::stream;

use super::leaf_properties;
use super::memory::QueryMemory;
use super::provider::ScanExec;
use super::scan::expression::Expression;
use super::scan::plain::Wanted;
use super::wrapped::PlanNode;
use call::Call;
use partial::PartialAggregate;
use queue::PartQueue;

#[derive(Debug, Clone)]
pub struct ScanAggregateExec {
    aggregation: Arc<Aggregation>,
    scan: PlanNode,
    /// The plan below the aggregate that this one replaces. It appears in EXPLAIN, and is never executed.
    shown: PlanNode,
    /// `None` if each partition reads a fixed share of the scan.
    queue: Option<Arc<PartQueue>>,
    properties: Arc<PlanProperties>,
}

/// What to compute from the rows of the scan.
#[derive(Debug)]
struct Aggregation {
    /// The projections between the scan and the aggregate, bottom up. Each reads the columns of the previous one.
    projections: Vec<Vec<Expression>>,
    keys: Vec<Expression>,
    calls: Vec<Call>,
    /// The output: the keys, and then the state columns of each call.
    schema: SchemaRef,
}

fn as_scan(node: &PlanNode) -> Result<&ScanExec> {
    node.downcast_ref().ok_or_else(|| internal_datafusion_err!("{} is not a scan", node.name()))
}

impl ScanAggregateExec {
    /// Replaces `partial`, a partial aggregate that reads `scan` through `projections`, which are listed bottom up.
    /// `runs_whole` promises that all partitions run in this process, so that they can share the work as they go.
    pub fn new(
        partial: &AggregateExec,
        projections: &[&ProjectionExec],
        scan: &PlanNode,
        runs_whole: bool,
    ) -> Result<Self> {
        let table = as_scan(scan)?.table();
        let convert = |exprs: Vec<Arc<dyn PhysicalExpr>>, input: &Schema| -> Result<Vec<_>> {
            exprs.iter().map(|expr| Expression::of_physical(table, expr, input)).collect()
        };
        let project = |projection: &&ProjectionExec| {
            convert(projection.expr().iter().map(|it| it.expr.clone()).collect(), &projection.input().schema())
        };
        let input = partial.input().schema();
        let call = |(function, filter): (&Arc<AggregateFunctionExpr>, &Option<_>)| {
            let filter = convert(Vec::from_iter(filter.clone()), &input)?.pop();
            Ok(Call { function: function.clone(), arguments: convert(function.expressions(), &input)?, filter })
        };
        let aggregation = Aggregation {
            projections: projections.iter().map(project).collect::<Result<_>>()?,
            keys: convert(partial.group_expr().input_exprs(), &input)?,
            calls: partial.aggr_expr().iter().zip(partial.filter_expr()).map(call).collect::<Result<_>>()?,
            schema: partial.schema(),
        };
        table.annotations.add_once("optimize_aggregation_in_scan", "used", String::new());
        let partitions = scan.properties().partitioning.partition_count();
        let queue = (runs_whole && partitions > 1).then_some(PartQueue::new(as_scan(scan)?));
        let properties = leaf_properties(partial.schema(), partitions);
        Ok(Self {
            aggregation: aggregation.into(),
            scan: scan.clone(),
            shown: partial.input().clone(),
            queue,
            properties,
        })
    }
}

impl DisplayAs for ScanAggregateExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Aggregation { keys, calls, schema, .. } = &*self.aggregation;
        let keys = Vec::from_iter(schema.fields()[..keys.len()].iter().map(|field| field.name().as_str()));
        let calls = Vec::from_iter(calls.iter().map(|call| call.function.name()));
        write!(formatter, "{}: by=[{}], functions=[{}]", self.name(), keys.join(", "), calls.join(", "))
    }
}

impl ExecutionPlan for ScanAggregateExec {
    fn name(&self) -> &str {
        "ScanAggregate"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&PlanNode> {
        vec![&self.shown]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<PlanNode>) -> Result<PlanNode> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<PlanNode> {
        let queue = self.queue.is_some().then_some(PartQueue::new(as_scan(&self.scan)?));
        Ok(Arc::new(Self { queue, ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let memory = QueryMemory::of(&context).ok_or_else(|| internal_datafusion_err!("a query has no memory pool"))?;
        let reservation = MemoryConsumer::new(self.name()).register(context.memory_pool());
        let Aggregation { projections, keys, calls, .. } = &*self.aggregation;
        let only_extremes = projections.is_empty() && keys.is_empty() && calls.iter().all(Call::is_extreme_of_column);
        let wanted = if only_extremes { Wanted::Extremes } else { Wanted::Rows };
        let scan = as_scan(&self.scan)?;
        let parts = self.queue.as_ref().map_or_else(|| Ok(scan.parts_of(partition)), |queue| queue.join(partition))?;
        let (input, batch_rows) = (scan.matches(parts, &context, wanted), context.session_config().batch_size());
        let partial = PartialAggregate::new(self.aggregation.clone(), input, memory, reservation, batch_rows)?;
        let batches = stream::try_unfold(partial, |mut partial| async move {
            Ok(partial.next_batch().await?.map(|batch| (batch, partial)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
