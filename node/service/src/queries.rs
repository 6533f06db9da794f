//! Runs SQL statements: admission control, the query log, and transparent retries.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use eddyline_api::wire::{QueryRequest, QueryStats};
use eddyline_api::{Cause, Error, ErrorCode, Result, Rights};
use eddyline_memory::Tracker;
use eddyline_query::{Attempt, Prepared, Request, TableAccess, query_to_kill};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::Service;
use crate::access::Caller;
use crate::query_log::QueryId;
use crate::table_access::CallersTables;

const WAIT_FOR_PERMIT: Duration = Duration::from_secs(10);
/// How many times a query may start over with smaller batches, after finding that its rows are too wide.
const MAX_RESTARTS: usize = 3;

/// Receives a query's result. Each protocol implements this to encode the result and send it to the client. The methods
/// run on the `query_threads` runtime.
#[async_trait]
pub trait ResultSink: Send + 'static {
    /// Called before any rows. If the query is retried, this is called again, and the sink must then discard the rows
    /// that it has received so far.
    fn begin(&mut self, schema: &SchemaRef) -> Result<()>;
    /// May wait for a slow client. That time counts towards `max_execution_time`.
    async fn write(&mut self, batch: RecordBatch) -> Result<()>;
    async fn finish(&mut self, stats: &QueryStats) -> Result<()>;
    /// Whether any of the result has gone to the client. If so, the query is not retried.
    fn has_sent(&self) -> bool;
}

/// The rights that a statement needs on some table. `None` if either reading or appending may be enough. The rights on
/// each table are checked when the statement names it.
fn needed_rights(query: &QueryRequest) -> Option<Rights> {
    let verbs = ["alter", "copy", "create", "delete", "drop", "insert", "truncate", "undo", "undrop", "update"];
    match verbs.into_iter().find(|verb| query.begins_with(verb)) {
        Some("create" | "alter" | "drop" | "undrop") => Some(Rights::Admin),
        Some("delete" | "update" | "truncate" | "undo") => Some(Rights::Write),
        Some("insert") => Some(Rights::Append),
        Some(_) => None,
        None => Some(Rights::Read),
    }
}

impl Service {
    /// Runs one statement, and returns `sink` after writing the whole result to it. Dropping the future cancels the
    /// statement.
    pub async fn query<S: ResultSink>(
        self: &Arc<Self>,
        caller: &Caller,
        id: QueryId,
        request: Request,
        mut sink: S,
    ) -> Result<S> {
        let needed = needed_rights(&request.query);
        needed.map_or_else(|| caller.check_may_use(None), |rights| caller.check(rights, None))?;
        // KILL runs without a permit and off the query threads, because the queries to be killed may hold every permit
        // and keep every query thread busy.
        if let Some(victim) = query_to_kill(&request)? {
            let killed =
                BooleanArray::from(vec![!request.only_describes && self.kill_query(caller, &victim).await?.killed]);
            let result = RecordBatch::try_from_iter([("killed", Arc::new(killed) as _)]).map_err(Error::internal)?;
            sink.begin(result.schema_ref())?;
            sink.write(result).await?;
            return sink.finish(&QueryStats::default()).await.map(|()| sink);
        }
        let permit = (needed == Some(Rights::Write)).then(|| self.mutation_permits.try_acquire()).transpose();
        let _permit =
            permit.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many changes; retry"))?;
        let (service, mut attempt) = (self.clone(), self.first_attempt(caller)?);
        // A statement that changes something is neither load for query servers nor fit for a canary.
        let is_query = needed == Some(Rights::Read) && !request.only_describes;
        let (load, file) = (is_query.then(|| self.membership.begin_query()), self.settings.get());
        let logged = (!request.only_describes).then(|| self.query_log.begin(caller, id, &request.query.sql, &attempt));
        let caller = caller.clone();
        let running = attempt.tracker.clone().run(async move {
            let _load = load;
            attempt.cluster.clone_from(&file.settings);
            let trial = file.trial.clone().filter(|_| is_query);
            let participant = trial.map(|trial| trial.enrol(&request.query.sql, &mut attempt.cluster));
            let outcome = service.run_with_retries(&caller, &request, attempt, &mut sink).await;
            participant.into_iter().for_each(|participant| participant.end(outcome.as_ref().err()));
            logged.into_iter().for_each(|logged| logged.end(outcome.as_ref().err()));
            outcome.map(|()| sink)
        });
        self.on_query_threads(running).await
    }

    pub(crate) fn first_attempt(&self, caller: &Caller) -> Result<Attempt> {
        Ok(Attempt {
            cluster: self.settings.get().settings.clone(),
            may_lift_limits: caller.is_admin(),
            tracker: self.memory.track_query()?,
            meter: Arc::default(),
            batch_rows: None,
            may_restart: false,
        })
    }

    /// Runs `work` on the query runtime. Dropping the future cancels `work`.
    pub(crate) async fn on_query_threads<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.query_threads.spawn(work.in_current_span())).await?
    }

    async fn run_with_retries(
        self: &Arc<Self>,
        caller: &Caller,
        request: &Request,
        mut attempt: Attempt,
        sink: &mut dyn ResultSink,
    ) -> Result<()> {
        let tables = &CallersTables::new(self, caller, &request.session, &request.query.sql);
        let _count = (!request.only_describes).then(|| tables.count_when_dropped());
        let (mut restarts, mut is_retry) = (0, false);
        loop {
            attempt.may_restart = restarts < MAX_RESTARTS;
            let preparing = self.engine.prepare(request, tables, &attempt);
            let error = match self.run(preparing, tables, &attempt.tracker, sink).await {
                Err(error) if !sink.has_sent() && request.copy_input.is_none() => error,
                outcome => return outcome,
            };
            match error.cause {
                Some(Cause::WideRows(rows)) => (attempt.batch_rows, restarts) = (Some(rows as usize), restarts + 1),
                _ if is_retry => return Err(error),
                // This node missed heartbeats, so its pins lapsed and the snapshot's files were garbage-collected.
                // Retry on a new snapshot.
                Some(Cause::Collected) => is_retry = true,
                _ if error.code == ErrorCode::Unavailable && tables.was_distributed() => {
                    tracing::info!(%error, "running a query again, on this server alone");
                    is_retry = true;
                }
                _ => return Err(error),
            }
        }
    }

    /// Makes one attempt at a query.
    pub(crate) async fn run(
        &self,
        preparing: impl Future<Output = Result<Prepared>>,
        tables: &dyn TableAccess,
        tracker: &Tracker,
        sink: &mut dyn ResultSink,
    ) -> Result<()> {
        let admitted = async {
            let permit = tokio::time::timeout(WAIT_FOR_PERMIT, self.query_permits.acquire()).await;
            let permit =
                permit.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many queries; retry"))?;
            Result::<_>::Ok((permit, preparing.await?))
        };
        // This `select!` lets a cancellation interrupt only the wait for a permit and the planning. A running statement
        // checks for cancellation itself, so that its commit is never interrupted halfway.
        let (_permit, prepared) = tokio::select! {
            biased;
            reason = tracker.cancelled() => return Err(reason),
            admitted = admitted => admitted?,
        };
        let mut execution = prepared.run(tables).await?;
        sink.begin(&execution.schema)?;
        while let Some(batch) = execution.next_batch().await? {
            execution.deadline.bound(sink.write(batch)).await??;
        }
        sink.finish(&execution.stats()).await
    }
}
