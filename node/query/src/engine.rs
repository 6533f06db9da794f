//! Planning one query, from its text to a stream of batches.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::sql::parser::Statement;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, Result, Settings};
use eddyline_ingest::View;
use eddyline_storage::{Meter, Storage};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};

use crate::execution::{Deadline, Execution};
use crate::failure::from_datafusion;
use crate::lazy::{self, Decision};
use crate::memory::{Account, QueryMemory};
use crate::metrics::METRICS;
use crate::scan::{ConditionCache, LookupPlanner, OpenTable, Readers, Share};
use crate::session::{Scope, Sessions};
use crate::sql::{Mode, Spelling, Sql};
use crate::{Tables, change, explain, json, markers, output, read, repairs};

pub struct Engine {
    storage: Storage,
    sessions: Sessions,
    memory: Arc<Account>,
    conditions: Arc<ConditionCache>,
}

/// A parsed query, and what it runs on.
pub(crate) struct Query<'a> {
    pub sql: &'a Sql<'a>,
    /// The settings below the tables' own.
    pub cluster: &'a Settings,
    pub started: Instant,
    pub meter: Arc<Meter>,
    pub views: Vec<View>,
    pub scope: Scope,
    pub share: Option<Share>,
}

struct Plan {
    root: Arc<dyn ExecutionPlan>,
    decisions: Vec<Decision>,
    /// Which result columns are JSON without saying so.
    are_json: Vec<bool>,
}

impl Engine {
    /// The stack that a thread needs to plan the largest query that is accepted.
    pub const STACK_BYTES: usize = 256 << 20;

    /// All queries together hold at most `memory_bytes`, and spill into `spill_directory` beyond that.
    pub fn new(storage: Storage, memory_bytes: u64, spill_directory: &Path) -> Result<Self> {
        std::sync::LazyLock::force(&METRICS);
        let sessions = Sessions::new(spill_directory).map_err(Error::internal)?;
        Ok(Self { storage, sessions, memory: Arc::new(Account::new(memory_bytes)), conditions: Arc::default() })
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
        let change = match &sql.change {
            Some(statement) => Some((statement, deadline.bound(source.begin_change(&statement.table)).await??)),
            None => None,
        };
        let views = try_join_all(sql.tables.iter().map(|name| source.view(name, &meter))).await?;
        let system_tables = try_join_all(sql.system_tables.iter().map(|name| source.system_table(name))).await?;
        let system_tables = sql.system_tables.iter().cloned().zip(system_tables).collect();
        let scope = Scope { system_tables, has_target: change.is_some(), now: None };
        let execution = self.run(Query { sql: &sql, cluster, started, meter, views, scope, share: None }).await?;
        match change {
            Some((statement, change)) => change::apply(statement, change, execution).await,
            None if sql.mode == Mode::ShowTables => execution.of_lines("name", source.names().await?),
            None => Ok(execution),
        }
    }

    pub(crate) async fn run(&self, mut query: Query<'_>) -> Result<Execution> {
        let (sql, mut spelling) = (query.sql, Spelling::default());
        let mut execution = self.open(&mut query, &mut spelling).await?;
        query.scope.system_tables.iter().for_each(|(_, rows)| drop(spelling.add_table(rows.schema_ref())));
        match (sql.mode, execution.tables.as_slice(), query.scope.system_tables.as_slice()) {
            (Mode::ShowTables, ..) => return Ok(execution),
            (Mode::Describe, [table], _) => {
                let columns = explain::columns(&table.layout);
                return execution.of_arrays(columns);
            }
            (Mode::Describe, _, [(_, rows)]) => return execution.of_arrays(explain::fields(rows.schema_ref())),
            _ => {}
        }
        let session = self.sessions.begin(&execution.tables, query.scope, &mut spelling, execution.memory.clone());
        let (state, context) = session.map_err(from_datafusion)?;
        let planning = plan(&state, sql.statement(&mut spelling)?, query.share.is_some());
        let Plan { root, decisions, are_json } = planning.await.map_err(from_datafusion)?;
        if sql.mode == Mode::Explain {
            let lines = explain::lines(&*root, &decisions, &execution.tables, false);
            return execution.of_lines("explain", lines);
        }
        decisions.iter().for_each(|decision| METRICS.lazy_decisions.with_label_values(&[decision.reason()]).inc());
        execution.scans = true;
        let batches = execute_stream(root.clone(), context).map_err(from_datafusion)?.map_err(from_datafusion);
        let mut execution =
            execution.of(output::result_schema(&root.schema(), &sql.aliases, &are_json), batches.boxed());
        if sql.mode == Mode::ExplainAnalyze {
            while execution.next_batch().await?.is_some() {}
            let lines = explain::lines(&*root, &decisions, &execution.tables, true);
            return execution.of_lines("explain", lines);
        }
        Ok(execution)
    }

    /// Takes the query's views, and works out its settings.
    async fn open(&self, query: &mut Query<'_>, spelling: &mut Spelling) -> Result<Execution> {
        let mut tables = Vec::new();
        for view in query.views.drain(..) {
            let table = &view.snapshot.table;
            let settings = query.cluster.with(&table.definition.spec.settings).with(&query.sql.settings);
            let layout = self.storage.layout(table).await?;
            let readers = Readers {
                storage: self.storage.clone(),
                meter: query.meter.clone(),
                conditions: self.conditions.clone(),
            };
            let schema = spelling.add_table(&layout.schema);
            tables.push(Arc::new(OpenTable::new(view, layout, schema, settings, readers, query.share)));
        }
        // Where tables disagree on a limit, the strictest holds for the whole query.
        let without_tables = tables.is_empty().then(|| query.cluster.with(&query.sql.settings));
        let settings = || tables.iter().map(|table| &table.settings).chain(&without_tables);
        let strictest = |limit: fn(&Settings) -> u64| settings().map(limit).filter(|limit| *limit > 0).min();
        let deadline = Deadline::new(query.started, strictest(|settings| settings.max_execution_time));
        let memory = QueryMemory::new(self.memory.clone(), strictest(|settings| settings.max_memory_usage));
        Ok(Execution::new(deadline, query.meter.clone(), memory, tables))
    }
}

async fn plan(state: &SessionState, statement: Statement, must_repeat: bool) -> datafusion::error::Result<Plan> {
    let (logical, are_json) = json::without_unions(state.statement_to_plan(statement).await?)?;
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false).verify_plan(&logical)?;
    if must_repeat {
        read::check_repeatable(&logical)?;
    }
    let (logical, decisions) = lazy::rewrite(state.optimize(&markers::expand(logical)?)?)?;
    let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LookupPlanner)]);
    let root = repairs::apply(planner.create_physical_plan(&logical, state).await?)?;
    Ok(Plan { root, decisions, are_json })
}
