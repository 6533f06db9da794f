//! Running one query, from its text to a stream of batches.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::sql::parser::Statement;
use eddyline_api::wire::{QueryRequest, QueryStats};
use eddyline_api::{Error, ErrorCode, Result, Settings};
use eddyline_storage::{Meter, Storage};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::failure::from_datafusion;
use crate::lazy::{self, Decision};
use crate::memory::{Account, QueryMemory};
use crate::metrics::METRICS;
use crate::scan::OpenTable;
use crate::session::Sessions;
use crate::sql::{Mode, Spelling, Sql};
use crate::{Tables, explain, json, output};

pub struct Engine {
    storage: Storage,
    sessions: Sessions,
    memory: Arc<Account>,
}

/// A running query. Dropping it stops the query.
pub struct Execution {
    pub schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
    started: Instant,
    time_limit: Option<Duration>,
    meter: Arc<Meter>,
    memory: Arc<QueryMemory>,
    tables: Vec<Arc<OpenTable>>,
}

impl Engine {
    /// The stack that a thread needs to plan the largest query that is accepted.
    pub const STACK_BYTES: usize = 256 << 20;

    /// All queries together hold at most `memory_bytes`, and spill into `spill_directory` beyond that.
    pub fn new(storage: Storage, memory_bytes: u64, spill_directory: &Path) -> Result<Self> {
        std::sync::LazyLock::force(&METRICS);
        let sessions = Sessions::new(spill_directory).map_err(Error::internal)?;
        Ok(Self { storage, sessions, memory: Arc::new(Account::new(memory_bytes)) })
    }

    /// Takes a view of each table and plans the query. `cluster` holds the settings below the tables' own.
    pub async fn start(&self, request: &QueryRequest, cluster: &Settings, source: &dyn Tables) -> Result<Execution> {
        let (started, meter, sql) = (Instant::now(), Arc::new(Meter::default()), Sql::parse(request)?);
        let (mut tables, mut spelling) = (Vec::new(), Spelling::default());
        for view in try_join_all(sql.tables.iter().map(|name| source.view(name, &meter))).await? {
            let table = &view.snapshot.table;
            let settings = cluster.with(&table.definition.spec.settings).with(&sql.settings);
            let layout = self.storage.layout(table).await?;
            let schema = spelling.add_table(&layout.schema);
            tables.push(Arc::new(OpenTable::new(view, layout, schema, settings, self.storage.clone(), meter.clone())));
        }
        // Where tables disagree on a limit, the strictest holds for the whole query.
        let without_tables = tables.is_empty().then(|| cluster.with(&sql.settings));
        let settings = || tables.iter().map(|table| &table.settings).chain(&without_tables);
        let strictest = |limit: fn(&Settings) -> u64| settings().map(limit).filter(|limit| *limit > 0).min();
        let time_limit = strictest(|settings| settings.max_execution_time).map(Duration::from_secs);
        let memory = Arc::new(QueryMemory::new(self.memory.clone(), strictest(|settings| settings.max_memory_usage)));
        let (schema, batches) = (Arc::new(Schema::empty()), stream::empty().boxed());
        let execution = Execution { schema, batches, started, time_limit, meter, memory, tables };
        match (sql.mode, execution.tables.as_slice()) {
            (Mode::ShowTables, _) => return execution.of_lines("name", source.names().await?),
            (Mode::Describe, [table]) => {
                let columns = explain::columns(&table.layout);
                return execution.of_arrays(columns);
            }
            _ => {}
        }

        let (state, context) =
            self.sessions.begin(&execution.tables, execution.memory.clone()).map_err(from_datafusion)?;
        let (plan, decisions, are_json) = plan(&state, sql.statement(&mut spelling)?).await.map_err(from_datafusion)?;
        if sql.mode == Mode::Explain {
            return execution.of_lines("explain", explain::lines(&*plan, &decisions, None));
        }
        decisions.iter().for_each(|decision| METRICS.lazy_decisions.with_label_values(&[decision.reason()]).inc());
        let batches = execute_stream(plan.clone(), context).map_err(from_datafusion)?.map_err(from_datafusion);
        let mut execution =
            execution.of(output::result_schema(&plan.schema(), &sql.aliases, &are_json), batches.boxed());
        if sql.mode == Mode::ExplainAnalyze {
            while execution.next_batch().await?.is_some() {}
            let lines = explain::lines(&*plan, &decisions, Some(&execution.tables));
            return execution.of_lines("explain", lines);
        }
        Ok(execution)
    }
}

/// Also returns the lazy rule's decisions, and which result columns are JSON without saying so.
async fn plan(
    state: &SessionState,
    statement: Statement,
) -> datafusion::error::Result<(Arc<dyn ExecutionPlan>, Vec<Decision>, Vec<bool>)> {
    let (logical, are_json) = json::without_unions(state.statement_to_plan(statement).await?)?;
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false).verify_plan(&logical)?;
    let (logical, decisions) = lazy::rewrite(state.optimize(&logical)?)?;
    Ok((state.query_planner().create_physical_plan(&logical, state).await?, decisions, are_json))
}

impl Execution {
    fn of(mut self, schema: SchemaRef, batches: BoxStream<'static, Result<RecordBatch>>) -> Self {
        (self.schema, self.batches) = (schema, batches);
        self
    }

    fn of_arrays<const N: usize>(self, columns: [(&str, ArrayRef); N]) -> Result<Self> {
        let batch = RecordBatch::try_from_iter(columns).map_err(Error::internal)?;
        Ok(self.of(batch.schema(), stream::iter([Ok(batch)]).boxed()))
    }

    fn of_lines(self, column: &str, lines: Vec<String>) -> Result<Self> {
        self.of_arrays([(column, Arc::new(StringArray::from(lines)))])
    }

    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let deadline = self.deadline();
        let Some(batch) = deadline.bound(self.batches.try_next()).await?? else { return Ok(None) };
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows())).with_match_field_names(false);
        RecordBatch::try_new_with_options(self.schema.clone(), batch.columns().to_vec(), &options)
            .map(Some)
            .map_err(Error::internal)
    }

    pub fn deadline(&self) -> Deadline {
        Deadline { started: self.started, limit: self.time_limit }
    }

    pub fn stats(&self) -> QueryStats {
        QueryStats {
            elapsed_ms: self.started.elapsed().as_micros() as f64 / 1_000.0,
            rows_read: self.tables.iter().map(|table| table.rows_read()).sum(),
            bytes_read: self.meter.bytes(),
            store_requests: self.meter.requests(),
            peak_memory_bytes: self.memory.peak(),
        }
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        METRICS.read_bytes.inc_by(self.meter.bytes());
    }
}

/// When `max_execution_time` is up.
#[derive(Clone, Copy)]
pub struct Deadline {
    started: Instant,
    limit: Option<Duration>,
}

impl Deadline {
    pub async fn bound<T>(self, work: impl Future<Output = T>) -> Result<T> {
        let Some(limit) = self.limit else { return Ok(work.await) };
        let outcome = match limit.checked_sub(self.started.elapsed()) {
            Some(left) => tokio::time::timeout(left, work).await.ok(),
            None => None,
        };
        outcome.ok_or_else(|| {
            let message =
                format!("the query ran for over {} s; raise max_execution_time or narrow it", limit.as_secs());
            Error::new(ErrorCode::QueryLimitExceeded, message)
        })
    }
}
