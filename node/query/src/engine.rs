//! Prepares one statement: parses it, takes snapshots of its tables, works out its limits, and plans it.
//!
//! Preparing scans no rows and changes no data. [`prepared`] runs the resulting plan. [`read`] prepares the parts of a
//! bulk read, each of which is a query on a range of one table's rows. [`relations`] finds what the statement's names
//! stand for. [`define`] and [`show`] handle the statements that are about tables rather than rows.

mod define;
mod prepared;
mod read;
mod relations;
mod show;

use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use datafusion::execution::SessionState;
use eddyline_api::{Error, ErrorCode, Result, SettingOverrides, Settings, TableSpec, sqlstate};
use eddyline_memory::{Budget, Limits, Tracker};
use eddyline_storage::{Meter, Storage};
use futures::TryFutureExt;
pub use prepared::Prepared;
use prepared::{Plan, Work, distributed_failure};
use relations::Relations;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::analyzer::{self, Analyzed, Catalog};
use crate::distributed::{self, Cluster, Distributor, Servers, Shared};
use crate::dml::{Destination, Target};
use crate::exec::memory::QueryMemory;
use crate::exec::table::{Caches, OpenTable, Readers, Share};
use crate::execution::{Deadline, Execution};
use crate::failure::{from_datafusion, without_panic};
use crate::metrics::METRICS;
use crate::request::Request;
use crate::session::{Sessions, Spill, fit_to_memory, task_context};
use crate::sql::{Insert, Mode, Source, Sql, Statement};
use crate::{Definition, TableAccess, explain, optimizer};

/// Plans and runs queries. One per node.
pub struct Engine {
    shared: Arc<Shared>,
    distributor: Distributor,
}

/// The settings, limits and accounting for one attempt at running a query.
#[derive(Clone)]
pub struct Attempt {
    /// The cluster-wide settings. A table's settings override these, and the query's own settings override the table's.
    pub cluster: SettingOverrides,
    /// Whether the query may lift the memory and time limits that the cluster or a table sets.
    pub may_lift_limits: bool,
    /// The caller must run the query under this tracker, and can cancel the query through it.
    pub tracker: Arc<Tracker>,
    pub meter: Arc<Meter>,
    /// The rows per batch to use, if an earlier attempt failed with `Cause::WideRows` and asked for smaller batches.
    pub batch_rows: Option<usize>,
    /// Whether the caller will make another attempt if this one fails with `Cause::WideRows`.
    pub may_restart: bool,
}

impl Attempt {
    /// Returns the settings in force: the cluster's, overridden by `of_table` and then by `of_query`. Fails if
    /// `of_query` raises or removes a memory or time limit, unless `may_lift_limits` is set.
    fn settings(&self, of_table: &SettingOverrides, of_query: &SettingOverrides) -> Result<Settings> {
        if !self.may_lift_limits {
            of_query.check_within(&self.cluster, of_table)?;
        }
        Ok(Settings::default().with(&self.cluster).with(of_table).with(of_query))
    }
}

/// A parsed statement, with everything needed to plan it.
struct Query<'a> {
    request: &'a Request,
    sql: &'a Sql,
    attempt: &'a Attempt,
    started: Instant,
    relations: Relations,
    /// The spec of the table that an INSERT or a COPY adds to.
    target: Option<TableSpec>,
    /// The value of `now()`, in microseconds since the epoch.
    now: i64,
    /// In a bulk read, which part to scan.
    share: Option<Share>,
    may_distribute: &'a (dyn Fn() -> bool + Sync),
}

impl Query<'_> {
    fn analyze(&self, tables: &[Arc<OpenTable>], session: &SessionState) -> datafusion::error::Result<Analyzed> {
        let Self { request, relations: Relations { views, system_tables, .. }, attempt, now, .. } = self;
        let (target, cluster) = (self.target.as_ref(), &attempt.cluster);
        analyzer::analyze(
            self.sql,
            &Catalog { tables, views, system_tables, target, request, cluster, session, now: *now },
        )
    }
}

impl Engine {
    /// The thread stack size needed to plan the largest query that is accepted.
    pub const STACK_BYTES: usize = 256 << 20;

    /// The engine's own part of the memory for caches. The rest is for the [`Storage`].
    pub fn cache_bytes(limits: &Limits) -> u64 {
        (limits.caches / 16).min(256 << 20)
    }

    pub fn new(storage: Storage, cluster: Cluster, memory: Arc<Budget>, spill: Spill) -> Result<Self> {
        std::sync::LazyLock::force(&METRICS);
        let sessions = Sessions::new(spill).map_err(Error::internal)?;
        let caches = Arc::new(Caches::new(Self::cache_bytes(memory.limits())));
        let shared = Arc::new(Shared { cluster, storage, sessions, memory, caches });
        Ok(Self { distributor: Distributor::new(shared.clone()).map_err(Error::internal)?, shared })
    }

    /// Adjusts the limit on spill files to the disk's free space. Call this regularly.
    pub fn fit_spill_to_disk(&self) -> Result<()> {
        self.shared.sessions.fit_spill_to_disk().map_err(Error::internal)
    }

    /// Runs the tasks that another server sends over this connection, until it closes.
    pub async fn serve_tasks(&self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.distributor.serve(connection).await;
    }

    /// Plans a statement, without scanning rows or changing data. A DELETE or an UPDATE takes its table's mutation lock
    /// here, and the returned [`Prepared`] holds it.
    pub async fn prepare(&self, request: &Request, access: &dyn TableAccess, attempt: &Attempt) -> Result<Prepared> {
        let started = Instant::now();
        let sql = Sql::parse(request)?;
        // This deadline bounds only `begin_mutation`, which runs before the table's settings are known. If the query's
        // settings exceed the cluster's limits, do not fail yet, because the table may have higher limits. Use the
        // cluster's settings for now, and leave the real check to `open`.
        let (none, meter) = (&SettingOverrides::default(), &attempt.meter);
        let settings = attempt.settings(none, &sql.settings).or_else(|_| attempt.settings(none, none))?;
        let deadline = Deadline::new(started, Some(settings.max_execution_time), &attempt.tracker);
        let mutated = match &sql.statement {
            Statement::Dml(change) => Some(&change.table),
            Statement::Truncate(table) => Some(table),
            _ => None,
        };
        let mutation = match mutated.filter(|_| !request.only_describes) {
            Some(table) => Some(not_a_view(deadline.bound(access.begin_mutation(table)).await?, table, access).await?),
            None => None,
        };
        let relations = Relations::of(&sql, access, meter).await?;
        let is_distributable = matches!(sql.statement, Statement::Query(_)) && relations.system_tables.is_empty();
        let mut query = Query {
            request,
            sql: &sql,
            attempt,
            started,
            relations,
            target: match &sql.statement {
                Statement::Insert(it) => Some(not_a_view(access.spec(&it.table).await, &it.table, access).await?),
                _ => None,
            },
            now: chrono::Utc::now().timestamp_micros(),
            share: None,
            may_distribute: &|| is_distributable && !request.only_describes && access.may_distribute(),
        };
        let (execution, servers) = self.open(&mut query).await?;
        let plan = || self.plan(&query, &execution.tables, &execution.memory, servers);
        let work = match (&sql.statement, mutation) {
            (Statement::Show(show), _) => {
                return self.show(show, &query, access, execution).await.map(Prepared::answered);
            }
            (Statement::Describe, _) => return show::describe(&query, execution).map(Prepared::answered),
            _ if request.only_describes => {
                let schema = self.result_schema(&query, &execution.tables).await?;
                return Ok(Prepared::answered(match sql.mode {
                    Mode::Run => execution.with_stream(schema, Box::pin(futures::stream::empty())),
                    Mode::Explain | Mode::ExplainAnalyze => execution.with_lines("explain", Vec::new())?,
                }));
            }
            (Statement::Query(_), _) => match (sql.mode, plan().await?) {
                (Mode::Run, plan) => Work::Query(plan),
                (Mode::ExplainAnalyze, plan) => Work::ExplainAnalyze(plan),
                (Mode::Explain, plan) => {
                    let lines = explain::lines(&*plan.root, &plan.decisions, &execution.tables, false);
                    return execution.with_lines("explain", lines).map(Prepared::answered);
                }
            },
            (Statement::Dml(change), Some(mutation)) => {
                Work::Mutate(plan().await?, Target::of(change, &execution.tables)?, Box::new(mutation))
            }
            (Statement::Truncate(_), Some(mutation)) => Work::Truncate(Box::new(mutation)),
            (Statement::Insert(insert @ Insert { source, .. }), _) => {
                let spec = query.target.as_ref().ok_or_else(|| Error::internal("an INSERT has no table"))?;
                let destination = Destination::existing(&insert.table, spec, insert.columns_in(spec)?);
                match source {
                    Source::Query(_) => Work::Insert(plan().await?, destination),
                    Source::Client(format) => Work::Copy(request.clone().into(), format.clone(), destination),
                }
            }
            (Statement::CreateTable(create), _) if create.rows.is_some() => {
                match access.spec(&create.name).await {
                    Ok(_) if create.if_not_exists => return Ok(Prepared::answered(execution)),
                    Err(error) if error.code != ErrorCode::TableNotFound => return Err(error),
                    _ => {}
                }
                let plan = plan().await?;
                let spec = define::table_spec(create, Some(&plan.schema), &query)?;
                Work::Insert(plan, Destination::new_table(&create.name, spec))
            }
            (Statement::CreateTable(create), _) => Work::Define(Definition::Table {
                name: create.name.clone(),
                spec: define::table_spec(create, None, &query)?.into(),
                if_not_exists: create.if_not_exists,
            }),
            (Statement::CreateView(create), _) => {
                let result = self.result_schema(&query, &execution.tables).await?;
                Work::Define(define::view(create, &result, &query, &execution.tables)?)
            }
            (Statement::Alter(alter), _) => Work::Define(Definition::Alter(alter.clone())),
            (Statement::Drop(removal), _) => Work::Define(Definition::Drop(removal.clone())),
            (Statement::Undrop(name), _) => Work::Define(Definition::Undrop(name.clone())),
            (Statement::Undo(id), _) => Work::Undo(id.clone()),
            (Statement::Dml(_) | Statement::Truncate(_), None) => {
                return Err(Error::internal("a mutation has no lock"));
            }
        };
        Ok(Prepared { execution, work })
    }

    /// The columns of the statement's query, from its analysis alone.
    async fn result_schema(&self, query: &Query<'_>, tables: &[Arc<OpenTable>]) -> Result<SchemaRef> {
        let analyzing = async { query.analyze(tables, &self.shared.sessions.template).map_err(from_datafusion) };
        let analyzed = without_panic(analyzing).await?;
        Ok(analyzed.result_schema(analyzed.plan.schema().as_arrow()))
    }

    /// Analyzes and optimizes the query. If `servers` is given, distributes the plan over them.
    async fn plan(
        &self,
        query: &Query<'_>,
        tables: &[Arc<OpenTable>],
        memory: &Arc<QueryMemory>,
        servers: Option<Servers>,
    ) -> Result<Plan> {
        let sessions = &self.shared.sessions;
        let mut state = if servers.is_some() { &self.distributor.template } else { &sessions.template }.clone();
        fit_to_memory(&mut state, memory, if servers.is_some() { 2 } else { 1 }, query.attempt.batch_rows);
        // A distributed query cannot ask for a restart, because an error loses its `Cause` when it is sent between
        // servers.
        memory.set_may_restart(query.attempt.may_restart && servers.is_none());
        let planning = async {
            let mut analyzed = query.analyze(tables, &state)?;
            if query.share.is_some() {
                read::check_repeatable(&analyzed.plan)?;
            }
            let (root, decisions) = optimizer::plan(std::mem::take(&mut analyzed.plan), &state).await?;
            Ok((analyzed.result_schema(&root.schema()), root, decisions))
        };
        let (schema, mut root, decisions) = without_panic(planning.map_err(from_datafusion)).await?;
        if let Some(servers) = servers {
            self.distributor.prepare(state.config_mut(), servers, memory).map_err(distributed_failure)?;
            root = distributed::distribute(root, &mut state).await.map_err(distributed_failure)?;
        }
        let context = task_context(&state, sessions.runtime(memory.clone()));
        Ok(Plan {
            root: optimizer::finish(root, tables).map_err(from_datafusion)?,
            decisions,
            schema,
            context,
            meter: query.attempt.meter.clone(),
        })
    }

    /// Opens the query's tables, and works out its time and memory limits. Also returns the servers to run on, if the
    /// query is to be distributed.
    async fn open(&self, query: &mut Query<'_>) -> Result<(Execution, Option<Servers>)> {
        let (attempt, mut tables) = (query.attempt, Vec::new());
        for snapshot in query.relations.snapshots.drain(..) {
            let table = &snapshot.state.table;
            let settings = attempt.settings(&table.definition.spec.settings, &query.sql.settings)?;
            let layout = match query.sql.dml() {
                Some(_) => self.shared.storage.layout_for_writing(&snapshot.state).await?,
                None => self.shared.storage.layout(table).await?,
            };
            let readers = Readers {
                storage: self.shared.storage.clone(),
                meter: attempt.meter.clone(),
                caches: self.shared.caches.clone(),
            };
            let schema = layout.schema.clone();
            tables.push(OpenTable::new(
                snapshot,
                layout,
                schema,
                settings,
                readers,
                query.share.clone(),
                (query.now / 1_000).cast_unsigned(),
            ));
        }
        let servers = self.choose_servers(&mut tables, query.may_distribute);
        let tables: Vec<_> = tables.into_iter().map(Arc::new).collect();
        // If the tables' settings disagree on a limit, the strictest applies to the whole query. 0 means no limit.
        let without_tables =
            tables.is_empty().then(|| attempt.settings(&SettingOverrides::default(), &query.sql.settings));
        let without_tables = without_tables.transpose()?;
        let settings = || tables.iter().map(|table| &table.settings).chain(&without_tables);
        let strictest = |limit: fn(&Settings) -> u64| settings().map(limit).filter(|limit| *limit > 0).min();
        let deadline =
            Deadline::new(query.started, strictest(|settings| settings.max_execution_time), &attempt.tracker);
        // Spill files are not encrypted, so a query on an encrypted table must not spill.
        let may_spill = !tables.iter().any(|table| table.layout.is_encrypted());
        let memory =
            QueryMemory::new(attempt.tracker.clone(), strictest(|settings| settings.max_memory_usage), may_spill);
        Ok((Execution::new(deadline, attempt.meter.clone(), memory, tables), servers))
    }

    /// Returns the servers to distribute the query over, or `None` to run it locally. Sets `is_large` on each table
    /// whose scans may be distributed.
    fn choose_servers(&self, tables: &mut [OpenTable], may_distribute: &dyn Fn() -> bool) -> Option<Servers> {
        let servers = self.distributor.servers()?;
        let is_large = |table: &OpenTable| table.rows() >= table.settings.min_rows_for_distributed_query;
        let is_allowed = tables.iter().all(|table| table.settings.use_distributed_queries);
        let is_distributed = is_allowed && tables.iter().any(is_large) && may_distribute();
        for table in tables {
            table.is_large = is_distributed && is_large(table);
            let reason = if table.is_large {
                "large_table"
            } else if is_large(table) {
                "disabled"
            } else {
                "small_table"
            };
            table.annotations.add("use_distributed_queries", reason, "");
        }
        is_distributed.then_some(servers)
    }
}

/// `outcome` is that of looking for the table whose rows a statement changes.
async fn not_a_view<T>(outcome: Result<T>, name: &str, access: &dyn TableAccess) -> Result<T> {
    match outcome {
        Err(error) if error.code == ErrorCode::TableNotFound && matches!(access.view(name).await, Ok(Some(_))) => {
            Err(Error::sql(sqlstate::WRONG_OBJECT_TYPE, format!("{name:?} is a view; change the rows of its table")))
        }
        outcome => outcome,
    }
}
