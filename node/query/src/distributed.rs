//! Queries across the stream servers, on datafusion-distributed.
//!
//! The server that got the query plans it, pins its snapshot, and sends each other server its stages. A scan travels
//! with that snapshot, and each server reads the parts of its slot ([`remote`]). The servers talk gRPC through
//! connections that begin as requests between nodes, with their TLS and their secret ([`tunnel`]).

mod remote;
mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DesiredTaskCountHandler, DistributedExec, DistributedExt,
    DistributedLeafExec, DistributedMetricsFormat, ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse,
    SessionStateBuilderExt, Worker, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
    WorkerResolver, rewrite_distributed_plan_with_metrics,
};
use eddyline_catalog::Catalog;
use eddyline_ingest::{Membership, Peers};
use eddyline_storage::{Meter, Storage};
use http::HeaderMap;
use remote::{Codec, RemoteScan};
use tokio::io::{AsyncRead, AsyncWrite};
use tunnel::Tunnels;
use url::Url;

use crate::memory::{Account, QueryMemory};
use crate::repairs;
use crate::scan::{ConditionCache, LookupExec, ScanExec, Slot};
use crate::session::Sessions;

const MEMORY_HEADER: &str = "eddyline-max-memory";
const SECRET_HEADER: &str = "eddyline-is-encrypted";
const WAIT_FOR_FIGURES: Duration = Duration::from_secs(5);

/// This node and its means of reaching the others.
#[derive(Clone)]
pub struct Cluster {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub peers: Peers,
}

/// What the queries and the tasks on one node share.
pub struct Shared {
    pub cluster: Cluster,
    pub storage: Storage,
    pub sessions: Sessions,
    pub memory: Arc<Account>,
    pub conditions: Arc<ConditionCache>,
}

pub struct Distributor {
    shared: Arc<Shared>,
    worker: Worker,
    /// For the queries that may be spread.
    pub template: SessionState,
}

impl Distributor {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let (tunnels, on_node) = (Tunnels::new(shared.cluster.peers.clone()), shared.clone());
        let connect = move |config: &mut SessionConfig| {
            config.set_distributed_user_codec(Codec(on_node.clone()));
            config.set_distributed_channel_resolver(tunnels.clone());
        };
        let (on_node, connect_task) = (shared.clone(), connect.clone());
        let worker = Worker::from_session_builder(move |mut task: WorkerQueryContext| {
            connect_task(task.builder.config().get_or_insert_default());
            std::future::ready(task_session(&on_node, task))
        });

        let mut config = shared.sessions.template.config().clone();
        // With one partition, a plan has no step at which to cut it into stages.
        config.options_mut().execution.target_partitions = config.target_partitions().max(2);
        connect(&mut config);
        config.set_distributed_children_isolator_unions(false)?;
        config.set_distributed_desired_task_count_handler(TaskCount);
        let on_node = shared.clone();
        config.set_distributed_scale_up_leaf_node_handler(move |event: ScaleUpLeafNodeEvent<'_>| {
            Some(split_scan(&on_node, event.plan, event.plan.downcast_ref()?, event.task_count))
        });
        let builder = SessionStateBuilder::new_from_existing(shared.sessions.template.clone()).with_config(config);
        let template = builder.with_query_planner(Arc::new(AlreadyPlanned)).with_distributed_planner().build();
        Ok(Self { shared, worker, template })
    }

    /// The live stream servers, if there is more than one.
    pub fn servers(&self) -> Option<Servers> {
        let urls: Vec<_> =
            self.shared.cluster.membership.stream_servers().iter().filter_map(|url| url.parse().ok()).collect();
        (urls.len() > 1).then_some(Servers(urls))
    }

    /// Tells the session of one query where its tasks run, and under which limits.
    pub fn prepare(
        &self,
        config: &mut SessionConfig,
        servers: Servers,
        memory_limit: usize,
        is_secret: bool,
    ) -> Result<()> {
        if let Ok(own_url) = self.shared.cluster.membership.url.parse() {
            config.set_distributed_local_worker_context(self.worker.to_local_worker_context(own_url));
        }
        config.set_extension(Arc::new(servers.clone()));
        config.set_distributed_worker_resolver(servers);
        let mut headers = HeaderMap::new();
        headers.insert(MEMORY_HEADER, memory_limit.into());
        headers.insert(SECRET_HEADER, u16::from(is_secret).into());
        config.set_distributed_passthrough_headers(headers)
    }

    /// Runs the tasks that another server sends over this connection, until it closes.
    pub async fn serve(&self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        tunnel::serve(connection, self.worker.clone()).await;
    }
}

fn task_session(shared: &Shared, task: WorkerQueryContext) -> Result<SessionState> {
    let number = |header| task.headers.get(header).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let memory = Arc::new(QueryMemory::new(shared.memory.clone(), number(MEMORY_HEADER)));
    let runtime = shared.sessions.runtime(memory, number(SECRET_HEADER) != Some(0));
    let template = &shared.sessions.template;
    let builder = task.builder.with_scalar_functions(template.scalar_functions().values().cloned().collect());
    let builder = builder.with_aggregate_functions(template.aggregate_functions().values().cloned().collect());
    let builder = builder.with_window_functions(template.window_functions().values().cloned().collect());
    let repair =
        |event: WorkerPlanRewriteEvent<'_>| repairs::apply(event.plan).map(WorkerPlanRewriteEventResponse::new);
    Ok(builder.with_runtime_env(runtime).with_distributed_worker_plan_rewrite_handler(repair).build())
}

#[derive(Clone)]
pub struct Servers(Vec<Url>);

impl WorkerResolver for Servers {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

struct TaskCount;

#[async_trait]
impl DesiredTaskCountHandler for TaskCount {
    async fn handle(&self, event: DesiredTaskCountEvent<'_>) -> Option<Result<DesiredTaskCountEventResponse>> {
        let (scan, servers) =
            (event.plan.downcast_ref::<ScanExec>()?, event.session_config.get_extension::<Servers>()?);
        // The steps above a scan of one partition count on getting all its rows, and a limit counts rows of the whole.
        if scan.request.partitions == 1 || scan.request.limit.is_some() {
            return Some(Ok(DesiredTaskCountEventResponse::maximum(1)));
        }
        Some(
            scan.is_large()
                .await
                .map(|is_large| DesiredTaskCountEventResponse::desired(if is_large { servers.0.len() } else { 1 })),
        )
    }
}

fn split_scan(
    shared: &Arc<Shared>,
    whole: &Arc<dyn ExecutionPlan>,
    scan: &ScanExec,
    count: usize,
) -> Result<ScaleUpLeafNodeEventResponse> {
    let task = RemoteScan::of(shared, scan)?;
    let tasks = (0..count).map(|index| Arc::new(task.in_slot(Slot { index, count })) as _);
    Ok(ScaleUpLeafNodeEventResponse::new(Arc::new(DistributedLeafExec::try_new(whole.clone(), tasks)?)))
}

/// Gives the distributed planner the physical plan that lies in the session.
#[derive(Debug)]
struct AlreadyPlanned;

struct Planned(Arc<dyn ExecutionPlan>);

#[async_trait]
impl QueryPlanner for AlreadyPlanned {
    async fn create_physical_plan(&self, _: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let planned = session.config().get_extension::<Planned>();
        planned
            .map(|planned| planned.0.clone())
            .ok_or_else(|| datafusion::common::internal_datafusion_err!("no plan was given"))
    }
}

/// Spreads `plan`. A lookup stays on this server, and so does all that lies above one.
pub async fn spread(plan: Arc<dyn ExecutionPlan>, state: &mut SessionState) -> Result<Arc<dyn ExecutionPlan>> {
    let has_lookup = |plan: &Arc<dyn ExecutionPlan>| plan.exists(|step| Ok(step.is::<LookupExec>()));
    // Stages can neither run a step again and again, nor share its rows.
    if plan.exists(|step| Ok(matches!(step.name(), "RecursiveQueryExec" | "MaterializeExec")))? {
        return Ok(plan);
    }
    if !has_lookup(&plan)? {
        state.config_mut().set_extension(Arc::new(Planned(plan)));
        return state.query_planner().create_physical_plan(&LogicalPlan::default(), state).await;
    }
    let mut inputs = Vec::new();
    for input in plan.children().into_iter().cloned() {
        // What is spread comes back as one partition, and only a lookup is sure not to mind.
        inputs.push(if plan.is::<LookupExec>() || has_lookup(&input)? {
            Box::pin(spread(input, state)).await?
        } else {
            input
        });
    }
    let mut inputs = inputs.into_iter();
    Ok(plan.map_children(|old| Ok(Transformed::yes(inputs.next().unwrap_or(old))))?.data)
}

/// The steps under which other servers work.
pub fn spread_parts(plan: &Arc<dyn ExecutionPlan>) -> Vec<Arc<dyn ExecutionPlan>> {
    match plan.is::<DistributedExec>() {
        true => vec![plan.clone()],
        false => plan.children().into_iter().flat_map(spread_parts).collect(),
    }
}

/// Adds what the tasks have read to `meter`. A server that is slow to say is left out.
pub async fn collect_figures(parts: Vec<Arc<dyn ExecutionPlan>>, meter: &Meter) {
    for part in parts {
        let measured = rewrite_distributed_plan_with_metrics(part, DistributedMetricsFormat::Aggregated);
        if let Ok(Ok(measured)) = tokio::time::timeout(WAIT_FOR_FIGURES, measured).await {
            let add = |step: &Arc<dyn ExecutionPlan>| {
                if let Some(metrics) = step.metrics() {
                    remote::add_figures(&metrics, meter);
                }
                Ok(TreeNodeRecursion::Continue)
            };
            drop(measured.apply(add));
        }
    }
}
