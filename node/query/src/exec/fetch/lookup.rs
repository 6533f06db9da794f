//! The `Lookup` operator. A scan below it returns a row id in place of some columns, and this operator fetches those
//! columns. It sits above the plan node that drops most rows, so it reads them for few rows.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Fetched, Fetcher, Origin, batch_rows};
use crate::expr::size::{Growth, widest_row};

/// The operator buffers this many input rows, and then fetches their columns in one go. The number is above the default
/// of `query_plan_max_limit_for_lazy_materialization`, so a Top-N normally needs only one fetch.
const WINDOW_ROWS: usize = 16_384;

/// Columns to fetch by row id, and where to read them.
#[derive(Debug, Clone)]
pub struct Fetch {
    /// The name of the input column that holds the row ids.
    pub id: String,
    /// The table and columns to read, with one entry for each UNION ALL branch. A row id holds its branch's index.
    pub origins: Vec<Origin>,
    /// The names by which [`Lookup::outputs`] refers to the fetched columns.
    pub names: Vec<String>,
}

/// The logical plan node. It computes `outputs` from its input's columns and the fetched ones, and preserves row order.
#[derive(Debug, Clone)]
pub struct Lookup {
    pub input: LogicalPlan,
    pub fetches: Vec<Fetch>,
    pub outputs: Vec<Expr>,
    pub schema: DFSchemaRef,
}

impl Lookup {
    /// The fields that equality and hashing compare. Each fetch is represented by the name of its row id column, since
    /// that name is unique within a plan.
    fn identity(&self) -> (Vec<&String>, &LogicalPlan) {
        (self.fetches.iter().map(|fetch| &fetch.id).collect(), &self.input)
    }
}

impl PartialEq for Lookup {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Lookup {}

impl PartialOrd for Lookup {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.identity().partial_cmp(&other.identity())
    }
}

impl Hash for Lookup {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Lookup {
    fn name(&self) -> &str {
        "Lookup"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Lookup")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { input: inputs.swap_remove(0), ..self.clone() })
    }
}

pub struct LookupPlanner;

#[async_trait]
impl ExtensionPlanner for LookupPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(lookup) = node.as_any().downcast_ref::<Lookup>() else { return Ok(None) };
        let (mut fetched, mut fetches) = (Vec::new(), Vec::new());
        for Fetch { id, origins, names } in &lookup.fetches {
            let columns = origins[0].columns.iter().map(|column| origins[0].table.schema.field(*column));
            fetched.extend(columns.zip(names).map(|(field, name)| field.clone().with_name(name).with_nullable(true)));
            let position = lookup.input.schema().as_arrow().index_of(id)?;
            fetches.push((position, origins.clone()));
        }
        let available = lookup.input.schema().join(&DFSchema::try_from(Schema::new(fetched))?)?;
        let outputs = lookup.outputs.iter().map(|output| session.create_physical_expr(output.clone(), &available));
        let nullable = |schema: &DFSchema| {
            Arc::new(Schema::new(Vec::from_iter(
                schema.fields().iter().map(|field| Field::clone(field).with_nullable(true)),
            )))
        };
        let work = Work {
            fetches,
            outputs: outputs.collect::<Result<_>>()?,
            available: nullable(&available),
            schema: lookup.schema.inner().clone(),
        };
        Ok(Some(LookupExec::above(inputs[0].clone(), Arc::new(work))))
    }
}

#[derive(Debug)]
struct Work {
    /// For each fetch, the position of its id column in the input, and its origins.
    fetches: Vec<(usize, Vec<Origin>)>,
    outputs: Vec<Arc<dyn PhysicalExpr>>,
    /// The schema that `outputs` are evaluated on: the input's columns, then the fetched ones.
    available: SchemaRef,
    schema: SchemaRef,
}

impl Work {
    /// Buffers about `WINDOW_ROWS` input rows, fetches their columns, and returns the output batches. Returns `None` at
    /// the end of the input.
    async fn next_window(
        self: &Arc<Self>,
        input: &mut SendableRecordBatchStream,
        fetchers: &mut [Fetcher],
    ) -> Result<Option<impl Iterator<Item = Result<RecordBatch>> + use<>>> {
        let (mut batches, mut rows) = (Vec::new(), 0);
        while rows < WINDOW_ROWS
            && let Some(batch) = input.try_next().await?
        {
            rows += batch.num_rows();
            batches.push(batch);
        }
        if rows == 0 {
            return Ok(None);
        }
        let (work, window) = (self.clone(), concat_batches(&input.schema(), &batches)?);
        let ids = self.fetches.iter().map(|(position, _)| window.column(*position).as_primitive());
        let fetched =
            try_join_all(fetchers.iter_mut().zip(ids).map(|(fetcher, ids)| fetcher.fetch(ids, rows >= WINDOW_ROWS)))
                .await?;
        let (growth, fetched_width) = (Growth::of(&self.outputs), fetched.iter().map(Fetched::widest_row).sum::<u64>());
        let step = batch_rows(growth.per_row + growth.copies * (fetched_width + widest_row(window.columns())));
        Ok(Some((0..rows).step_by(step).map(move |start| {
            let end = rows.min(start + step);
            let mut columns = window.slice(start, end - start).columns().to_vec();
            for (fetched, (_, origins)) in fetched.iter().zip(&work.fetches) {
                columns.extend(
                    (0..origins[0].columns.len())
                        .map(|column| fetched.column(column, start..end))
                        .collect::<Result<Vec<_>>>()?,
                );
            }
            let available = RecordBatch::try_new(work.available.clone(), columns)?;
            let outputs = work.outputs.iter().map(|output| output.evaluate(&available)?.into_array(end - start));
            let options = RecordBatchOptions::new().with_row_count(Some(end - start));
            Ok(RecordBatch::try_new_with_options(work.schema.clone(), outputs.collect::<Result<_>>()?, &options)?)
        })))
    }
}

#[derive(Debug)]
pub struct LookupExec {
    input: Arc<dyn ExecutionPlan>,
    work: Arc<Work>,
    properties: Arc<PlanProperties>,
}

impl LookupExec {
    fn above(input: Arc<dyn ExecutionPlan>, work: Arc<Work>) -> Arc<dyn ExecutionPlan> {
        let partitioning = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(work.schema.clone()),
            partitioning,
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Arc::new(Self { input, work, properties: Arc::new(properties) })
    }
}

impl DisplayAs for LookupExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origins = self.work.fetches.iter().flat_map(|(_, origins)| origins);
        let describe = |Origin { table, columns }: &Origin| {
            format!("{}=[{}]", table.name(), table.column_names(columns.to_vec()).join(", "))
        };
        write!(formatter, "{}: {}", self.name(), origins.map(describe).collect::<Vec<_>>().join(", "))
    }
}

impl ExecutionPlan for LookupExec {
    fn name(&self) -> &str {
        "Lookup"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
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

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::above(children.swap_remove(0), self.work.clone()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        let fetchers: Vec<_> =
            self.work.fetches.iter().map(|(_, origins)| Fetcher::new(origins.clone(), &memory)).collect();
        let input = self.input.execute(partition, context)?;
        // Fuse the input, because `next_window` polls it again after it has ended.
        let input: SendableRecordBatchStream = Box::pin(RecordBatchStreamAdapter::new(input.schema(), input.fuse()));
        let windows =
            stream::try_unfold((self.work.clone(), input, fetchers), |(work, mut input, mut fetchers)| async move {
                let window = work.next_window(&mut input, &mut fetchers).await?;
                Result::<_>::Ok(window.map(|batches| (stream::iter(batches), (work, input, fetchers))))
            });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), windows.try_flatten())))
    }
}
