//! Planning one query, from its text to a stream of batches.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, Result, Settings};
use eddyline_ingest::View;
use eddyline_storage::{Meter, Storage};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::analyzer::{self, Catalog};
use crate::distributed::{self, Cluster, Distributor, Servers, Shared};
use crate::execution::{Deadline, Execution};
use crate::failure::{from_datafusion, without_panic};
use crate::lazy::{self, Decision};
use crate::materialize::MaterializePlanner;
use crate::memory::{Account, QueryMemory};
use crate::metrics::METRICS;
use crate::optimizer::guard;
use crate::scan::{LookupPlanner, OpenTable, Readers, Share};
use crate::session::{Sessions, task_context};
use crate::sql::{Mode, Sql, Statement};
use crate::{Tables, change, explain, feedback, hints, read, repairs};

pub struct Engine {
    shared: Arc<Shared>,
    distributor: Distributor,
}

/// A parsed query, and what it runs on.
pub(crate) struct Query<'a> {
    pub sql: &'a Sql<'a>,
    /// The settings below the tables' own.
    pub cluster: &'a Settings,
    pub started: Instant,
    pub meter: Arc<Meter>,
    pub views: Vec<View>,
    pub system_tables: Vec<(String, RecordBatch)>,
    /// What `now()` is, in microseconds.
    pub now: i64,
    pub share: Option<Share>,
    pub may_spread: &'a (dyn Fn() -> bool + Sync),
}

struct Plan {
    root: Arc<dyn ExecutionPlan>,
    decisions: Vec<Decision>,
    /// As a client gets it.
    schema: SchemaRef,
}

impl Engine {
    /// The stack that a thread needs to plan the largest query that is accepted.
    pub const STACK_BYTES: usize = 256 << 20;

    /// All queries together hold at most `memory_bytes`, and spill into `spill_directory` beyond that.
    pub fn new(storage: Storage, cluster: Cluster, memory_bytes: u64, spill_directory: &Path) -> Result<Self> {
        std::sync::LazyLock::force(&METRICS);
        let (sessions, memory) =
            (Sessions::new(spill_directory).map_err(Error::internal)?, Arc::new(Account::new(memory_bytes)));
        let shared = Arc::new(Shared { cluster, storage, sessions, memory, conditions: Arc::default() });
        Ok(Self { distributor: Distributor::new(shared.clone()).map_err(Error::internal)?, shared })
    }

    /// Runs the tasks that another server sends over this connection, until it closes.
    pub async fn serve_tasks(&self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.distributor.serve(connection).await;
    }

    /// Takes a view of each table and plans the query. A DELETE or an UPDATE is done when this returns. `cluster`
    /// holds the settings below the tables' own.
    pub async fn start(
        &self,
        request: &QueryRequest,
        cluster: &Settings,
        source: &dyn Tables,
        meter: Arc<Meter>,
    ) -> Result<Execution> {
        let (started, sql) = (Instant::now(), Sql::parse(request)?);
        let deadline = Deadline::new(started, Some(cluster.with(&sql.settings).max_execution_time));
        let change = match sql.change() {
            Some(statement) => Some((statement, deadline.bound(source.begin_change(&statement.table)).await??)),
            None => None,
        };
        let views = try_join_all(sql.tables.iter().map(|name| source.view(name, &meter))).await?;
        let system_tables = try_join_all(sql.system_tables.iter().map(|name| source.system_table(name))).await?;
        let system_tables = sql.system_tables.iter().cloned().zip(system_tables).collect();
        let now = chrono::Utc::now().timestamp_micros();
        let may_spread = &|| sql.change().is_none() && sql.system_tables.is_empty() && source.may_spread();
        let execution = self
            .run(Query { sql: &sql, cluster, started, meter, views, system_tables, now, share: None, may_spread })
            .await?;
        match change {
            Some((statement, change)) => change::apply(statement, change, execution).await,
            None if matches!(sql.statement, Statement::ShowTables) => execution.of_lines("name", source.names().await?),
            None => Ok(execution),
        }
    }

    pub(crate) async fn run(&self, mut query: Query<'_>) -> Result<Execution> {
        let sql = query.sql;
        let (mut execution, servers) = self.open(&mut query).await?;
        match (&sql.statement, execution.tables.as_slice(), query.system_tables.as_slice()) {
            (Statement::ShowTables, ..) => return Ok(execution),
            (Statement::Describe, [table], _) => {
                let columns = explain::columns(&table.layout);
                return execution.of_arrays(columns);
            }
            (Statement::Describe, _, [(_, rows)]) => return execution.of_arrays(explain::fields(rows.schema_ref())),
            _ => {}
        }
        let (sessions, is_secret) =
            (&self.shared.sessions, execution.tables.iter().any(|table| table.layout.is_encrypted()));
        let template = if servers.is_some() { &self.distributor.template } else { &sessions.template };
        let mut state = template.clone();
        let catalog =
            Catalog { tables: &execution.tables, system_tables: &query.system_tables, session: &state, now: query.now };
        let Plan { mut root, decisions, schema } =
            without_panic(plan(sql, &catalog, query.share.is_some()).map_err(from_datafusion)).await?;
        if let Some(servers) = servers {
            self.distributor
                .prepare(state.config_mut(), servers, execution.memory.limit(), is_secret)
                .map_err(failed_elsewhere)?;
            root = distributed::spread(root, &mut state).await.map_err(failed_elsewhere)?;
        }
        let root = feedback::connect(root).and_then(repairs::apply).map_err(from_datafusion)?;
        if sql.mode == Mode::Explain {
            let lines = explain::lines(&*root, &decisions, &execution.tables, false);
            return execution.of_lines("explain", lines);
        }
        decisions.iter().for_each(|decision| METRICS.lazy_decisions.with_label_values(&[decision.reason()]).inc());
        execution.scans = true;
        let context = task_context(&state, sessions.runtime(execution.memory.clone(), is_secret));
        let batches = execute(&root, context, query.meter)?;
        let mut execution = execution.of(schema, batches);
        if sql.mode == Mode::ExplainAnalyze {
            while execution.next_batch().await?.is_some() {}
            let lines = explain::lines(&*root, &decisions, &execution.tables, true);
            return execution.of_lines("explain", lines);
        }
        Ok(execution)
    }

    /// Takes the query's views, and works out its settings. Also returns the servers, if it may be spread over them.
    async fn open(&self, query: &mut Query<'_>) -> Result<(Execution, Option<Servers>)> {
        let mut tables = Vec::new();
        for view in query.views.drain(..) {
            let table = &view.snapshot.table;
            let settings = query.cluster.with(&table.definition.spec.settings).with(&query.sql.settings);
            let layout = self.shared.storage.layout(table).await?;
            let readers = Readers {
                storage: self.shared.storage.clone(),
                meter: query.meter.clone(),
                conditions: self.shared.conditions.clone(),
            };
            let schema = layout.schema.clone();
            tables.push(OpenTable::new(view, layout, schema, settings, readers, query.share));
        }
        let servers = self.choose_servers(&mut tables, query.may_spread);
        let tables: Vec<_> = tables.into_iter().map(Arc::new).collect();
        // Where tables disagree on a limit, the strictest holds for the whole query.
        let without_tables = tables.is_empty().then(|| query.cluster.with(&query.sql.settings));
        let settings = || tables.iter().map(|table| &table.settings).chain(&without_tables);
        let strictest = |limit: fn(&Settings) -> u64| settings().map(limit).filter(|limit| *limit > 0).min();
        let deadline = Deadline::new(query.started, strictest(|settings| settings.max_execution_time));
        let memory = QueryMemory::new(self.shared.memory.clone(), strictest(|settings| settings.max_memory_usage));
        Ok((Execution::new(deadline, query.meter.clone(), memory, tables), servers))
    }

    /// Marks the large tables, if there are any and the query may be spread.
    fn choose_servers(&self, tables: &mut [OpenTable], may_spread: &dyn Fn() -> bool) -> Option<Servers> {
        let servers = self.distributor.servers()?;
        let is_large = |table: &OpenTable| table.rows() >= table.settings.min_rows_for_distributed_query;
        let is_allowed = tables.iter().all(|table| table.settings.use_distributed_queries);
        let is_spread = is_allowed && tables.iter().any(is_large) && may_spread();
        for table in tables {
            table.is_large = is_spread && is_large(table);
            let reason = if table.is_large {
                "large_table"
            } else if is_large(table) {
                "disabled"
            } else {
                "small_table"
            };
            table.notes.add("use_distributed_queries", reason, "");
        }
        is_spread.then_some(servers)
    }
}

/// An error loses its kind on the way from another server. The caller finds it by running the query alone.
fn failed_elsewhere(error: DataFusionError) -> Error {
    METRICS.distributed_queries.with_label_values(&["failed"]).inc();
    Error::unavailable(format!(
        "the query failed while it was spread over the servers; retry ({:.2000})",
        error.strip_backtrace()
    ))
}

fn execute(
    root: &Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    meter: Arc<Meter>,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let (batches, spread_parts) = (execute_stream(root.clone(), context), distributed::spread_parts(root));
    if spread_parts.is_empty() {
        return Ok(batches.map_err(from_datafusion)?.map_err(from_datafusion).boxed());
    }
    METRICS.distributed_queries.with_label_values(&["started"]).inc();
    let figures = stream::once(async move { distributed::collect_figures(spread_parts, &meter).await });
    Ok(batches
        .map_err(failed_elsewhere)?
        .map_err(failed_elsewhere)
        .chain(figures.flat_map(|()| stream::empty()))
        .boxed())
}

async fn plan(sql: &Sql<'_>, catalog: &Catalog<'_>, must_repeat: bool) -> datafusion::error::Result<Plan> {
    let (session, mut analyzed) = (catalog.session, analyzer::analyze(sql, catalog)?);
    if must_repeat {
        read::check_repeatable(&analyzed.plan)?;
    }
    let logical = session.optimizer().optimize(std::mem::take(&mut analyzed.plan), session, |_, _| {})?;
    let (logical, decisions) = lazy::rewrite(hints::rewrite(logical)?)?;
    let logical = guard::rewrite(logical)?;
    let planner =
        DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LookupPlanner), Arc::new(MaterializePlanner)]);
    let root = planner.create_physical_plan(&logical, session).await?;
    Ok(Plan { schema: analyzed.result_schema(&root.schema()), root, decisions })
}
