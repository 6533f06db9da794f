//! Runs SQL statements: admission control, the query log, and transparent retries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use eddyline_api::wire::{QueryRequest, QueryStats};
use eddyline_api::{Cause, Error, ErrorCode, Result, Rights};
use eddyline_compaction::Mutation;
use eddyline_query::{Prepared, TableAccess};
use eddyline_storage::Meter;
use eddyline_table::Snapshot;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::access::Caller;
use crate::query_log::QueryLogEntry;
use crate::{Service, system_tables};

const WAIT_FOR_PERMIT: Duration = Duration::from_secs(10);

/// Receives a query's result, for a protocol to encode and send. Its methods run on the query threads.
#[async_trait]
pub trait ResultSink: Send + 'static {
    /// Called before any rows. Called again if the query is retried, and must then discard the rows so far.
    fn begin(&mut self, schema: &SchemaRef) -> Result<()>;
    /// May wait for a slow client. That time counts towards `max_execution_time`.
    async fn write(&mut self, batch: RecordBatch) -> Result<()>;
    async fn finish(&mut self, stats: &QueryStats) -> Result<()>;
    /// Whether any of the result has gone to the client. If so, the query is not retried.
    fn has_sent(&self) -> bool;
}

/// The query engine's access to tables, restricted to one caller's rights.
struct CallersTables<'a> {
    service: &'a Service,
    caller: &'a Caller,
    /// Set once an attempt at the query has been distributed, so that the retry runs on this server alone.
    was_distributed: AtomicBool,
}

#[async_trait]
impl TableAccess for CallersTables<'_> {
    async fn snapshot(&self, name: &str, meter: &Meter) -> Result<Snapshot> {
        self.caller.check(Rights::Read, Some(name))?;
        self.service.tables.snapshot(name, meter).await
    }

    async fn names(&self) -> Result<Vec<String>> {
        self.service.table_names(self.caller).await
    }

    async fn system_table(&self, name: &str) -> Result<RecordBatch> {
        system_tables::rows(self.service, self.caller, name).await
    }

    fn may_distribute(&self) -> bool {
        !self.was_distributed.swap(true, Relaxed)
    }

    async fn begin_mutation(&self, name: &str) -> Result<Mutation> {
        self.caller.check(Rights::Write, Some(name))?;
        let table = self.service.tables.get(name).await?;
        self.service.seal_logs(&table).await?;
        self.service.compactor.begin_mutation(&table).await
    }
}

impl Service {
    /// Runs one statement, and returns `sink` after writing the whole result to it. Dropping the future cancels the
    /// statement.
    pub async fn query<S: ResultSink>(
        self: &Arc<Self>,
        caller: &Caller,
        request: QueryRequest,
        mut sink: S,
    ) -> Result<S> {
        caller.check(if request.changes_rows() { Rights::Write } else { Rights::Read }, None)?;
        let permit = request.changes_rows().then(|| self.mutation_permits.try_acquire()).transpose();
        let _permit =
            permit.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many changes; retry"))?;
        let (service, caller) = (self.clone(), caller.clone());
        self.on_query_threads(async move { service.run_with_retry(&caller, &request, &mut sink).await.map(|()| sink) })
            .await
    }

    /// Runs `work` on the query runtime. Dropping the future cancels `work`.
    pub(crate) async fn on_query_threads<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.query_threads.spawn(work.in_current_span())).await?
    }

    async fn run_with_retry(&self, caller: &Caller, request: &QueryRequest, sink: &mut dyn ResultSink) -> Result<()> {
        let tables = &CallersTables { service: self, caller, was_distributed: AtomicBool::new(false) };
        let prepare =
            |meter| async move { self.engine.prepare(request, &self.cluster_settings(), tables, meter).await };
        match self.run_logged(caller, &request.sql, prepare, sink).await {
            Err(error) if sink.has_sent() => return Err(error),
            // This node missed heartbeats, so its snapshot's files were garbage-collected. Retry on a new snapshot.
            Err(error) if error.cause == Some(Cause::Collected) => {}
            Err(error) if error.code == ErrorCode::Unavailable && tables.was_distributed.load(Relaxed) => {
                tracing::info!(%error, "running a query again, on this server alone");
            }
            outcome => return outcome,
        }
        self.run_logged(caller, &request.sql, prepare, sink).await
    }

    /// Runs one attempt at a query, and records it as one row of `system.queries`.
    pub(crate) async fn run_logged<F: Future<Output = Result<Prepared>>>(
        &self,
        caller: &Caller,
        sql: &str,
        prepare: impl FnOnce(Arc<Meter>) -> F,
        sink: &mut dyn ResultSink,
    ) -> Result<()> {
        let meter = Arc::<Meter>::default();
        let mut logged = self.query_log.begin(caller, sql, meter.clone());
        let outcome = self.run(prepare(meter), sink, &mut logged).await;
        logged.end(outcome.as_ref().err());
        outcome
    }

    async fn run(
        &self,
        preparing: impl Future<Output = Result<Prepared>>,
        sink: &mut dyn ResultSink,
        logged: &mut QueryLogEntry,
    ) -> Result<()> {
        let permit = tokio::time::timeout(WAIT_FOR_PERMIT, self.query_permits.acquire()).await;
        let _permit =
            permit.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many queries; retry"))?;
        let mut execution = preparing.await?.run().await?;
        sink.begin(&execution.schema)?;
        while let Some(batch) = execution.next_batch().await? {
            execution.deadline.bound(sink.write(batch)).await??;
        }
        let stats = execution.stats();
        logged.peak_memory_bytes = Some(stats.peak_memory_bytes);
        sink.finish(&stats).await
    }
}
