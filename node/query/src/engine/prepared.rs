//! Runs a planned statement.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::execute_stream;
use eddyline_api::{Error, Result};
use eddyline_catalog::MutationKind;
use eddyline_compaction::Mutation;
use eddyline_formats::postgres::CopyFormat;
use eddyline_storage::Meter;
use futures::{StreamExt, TryStreamExt, stream};

use crate::dml::{self, Destination, Target};
use crate::exec::metered::{Metered, Use};
use crate::exec::wrapped::PlanNode;
use crate::execution::Execution;
use crate::expr::size::Growth;
use crate::failure::from_datafusion;
use crate::metrics::METRICS;
use crate::optimizer::Decision;
use crate::request::Request;
use crate::{Definition, TableAccess, distributed, explain};

/// A statement that is ready to run. It holds its tables' snapshots. Dropping it unrun changes no data.
pub struct Prepared {
    pub(super) execution: Execution,
    pub(super) work: Work,
}

/// What is left to do when the statement runs.
pub enum Work {
    /// Nothing: preparing already produced the result, as for EXPLAIN.
    None,
    Query(Plan),
    ExplainAnalyze(Plan),
    /// A DELETE or an UPDATE. The plan returns the rows to change.
    Mutate(Plan, Target, Box<Mutation>),
    Truncate(Box<Mutation>),
    Insert(Plan, Destination),
    Copy(Box<Request>, CopyFormat, Destination),
    Define(Definition),
    /// Has the id of the mutation.
    Undo(String),
}

pub struct Plan {
    pub root: PlanNode,
    pub decisions: Vec<Decision>,
    /// The result's schema as the client sees it.
    pub schema: SchemaRef,
    pub context: Arc<TaskContext>,
    pub meter: Arc<Meter>,
}

impl Prepared {
    pub(super) fn answered(execution: Execution) -> Self {
        Self { execution, work: Work::None }
    }

    /// Starts the statement. A query's rows are computed as the caller pulls them. A change is durable when this
    /// returns.
    pub async fn run(self, access: &dyn TableAccess) -> Result<Execution> {
        match self.work {
            Work::None => Ok(self.execution),
            Work::Query(plan) => plan.start(self.execution),
            Work::Mutate(plan, target, mutation) => {
                dml::apply(target, *mutation, access.author(), plan.start(self.execution)?).await
            }
            Work::Truncate(mut mutation) => {
                mutation.truncate();
                mutation
                    .commit(MutationKind::Truncate, access.author())
                    .await
                    .map(|()| self.execution.without_deadline())
            }
            Work::Insert(plan, destination) => destination.insert(plan.start(self.execution)?, access).await,
            Work::Copy(request, format, destination) => {
                destination.copy(&request, format, self.execution, access).await
            }
            Work::Define(definition) => access.define(definition).await.map(|()| self.execution.without_deadline()),
            Work::Undo(id) => dml::counted(self.execution, access.undo(id).await?),
            Work::ExplainAnalyze(plan) => {
                let mut execution = plan.start(self.execution)?;
                while execution.next_batch().await?.is_some() {}
                let lines = explain::lines(&*plan.root, &plan.decisions, &execution.tables, true);
                execution.with_lines("explain", lines)
            }
        }
    }
}

impl Plan {
    fn start(&self, mut execution: Execution) -> Result<Execution> {
        for decision in &self.decisions {
            METRICS.lazy_decisions.with_label_values(&[decision.reason()]).inc();
        }
        execution.scans = true;
        let metered = |batches| {
            let batch_rows = self.context.session_config().batch_size();
            Metered::new(batches, Use::Streams, Growth::of([]), execution.memory.clone(), batch_rows)
        };
        let batches = execute_stream(self.root.clone(), self.context.clone()).map(metered);
        let parts = distributed::distributed_subplans(&self.root);
        if parts.is_empty() {
            return Ok(execution
                .with_stream(self.schema.clone(), batches.map_err(from_datafusion)?.map_err(from_datafusion).boxed()));
        }
        METRICS.distributed_queries.with_label_values(&["started"]).inc();
        let meter = self.meter.clone();
        let collect_metrics = stream::once(async move { distributed::collect_metrics(parts, &meter).await });
        let batches = batches.map_err(distributed_failure)?.map_err(distributed_failure);
        Ok(execution
            .with_stream(self.schema.clone(), batches.chain(collect_metrics.flat_map(|()| stream::empty())).boxed()))
    }
}

/// Reports any failure of a distributed query as retryable. The true kind of failure is unknown, because an error loses
/// its code when it is sent between servers. The retry runs on one server, so a lasting error is then reported with its
/// proper code.
pub fn distributed_failure(error: DataFusionError) -> Error {
    METRICS.distributed_queries.with_label_values(&["failed"]).inc();
    Error::unavailable(format!(
        "the query failed while it was distributed over the servers; retry ({:.2000})",
        error.strip_backtrace()
    ))
}
