//! Runs a query across several servers, using datafusion-distributed.
//!
//! The server that received the query is its *coordinator*. It pins the snapshots, plans the query, and cuts the plan
//! into *stages*. Each stage runs as *tasks* on the query servers, or if there are none on the stream servers.
//!
//! A scan is sent together with its snapshot, so all tasks see the same rows, and each task reads its own partition of
//! them ([`remote`]). The servers speak gRPC over upgraded HTTP connections, which use the nodes' usual TLS and shared
//! secret ([`tunnel`]).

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
use eddyline_cluster::{Membership, Peers, Role};
use eddyline_memory::Budget;
use eddyline_storage::{Meter, Storage};
use http::HeaderMap;
use remote::{Codec, RemoteScan};
use tokio::io::{AsyncRead, AsyncWrite};
use tunnel::Tunnels;
use url::Url;

use crate::exec::fetch::lookup::LookupExec;
use crate::exec::memory::QueryMemory;
use crate::exec::provider::ScanExec;
use crate::exec::table::Caches;
use crate::exec::table::part::ScanPartition;
use crate::failure::external;
use crate::optimizer;
use crate::session::Sessions;

const MEMORY_HEADER: &str = "eddyline-max-memory";
const ENCRYPTED_HEADER: &str = "eddyline-is-encrypted";
const WAIT_FOR_METRICS: Duration = Duration::from_secs(5);

/// This node's handles on the cluster: the catalog, the list of servers, and a client for calling them.
#[derive(Clone)]
pub struct Cluster {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub peers: Peers,
}

/// State shared by all queries and tasks on one node.
pub struct Shared {
    pub cluster: Cluster,
    pub storage: Storage,
    pub sessions: Sessions,
    pub memory: Arc<Budget>,
    pub caches: Arc<Caches>,
}

/// Distributes this node's queries, and runs the tasks of other nodes' queries.
pub struct Distributor {
    shared: Arc<Shared>,
    worker: Worker,
    /// The session that a distributed query clones.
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
        // A plan is split into stages where it repartitions or merges partitions, so it needs at least two partitions.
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

    /// The servers for a query's tasks: the query servers, or without any the stream servers. `None` if the query is
    /// best run here alone.
    pub fn servers(&self) -> Option<Servers> {
        let membership = &self.shared.cluster.membership;
        let urls = match &membership.query_servers()[..] {
            urls if membership.role == Role::QueryServer => urls.to_vec(),
            [] => membership.stream_servers(),
            // A plan of one task would stay on this server.
            [only] => vec![only.clone(); 2],
            urls => urls.to_vec(),
        };
        let urls: Vec<_> = urls.iter().filter_map(|url| url.parse().ok()).collect();
        (urls.len() > 1).then_some(Servers(urls))
    }

    /// Tells one query's session which servers to use. Also sets the headers that give each task the query's memory
    /// limit, and say whether the query reads an encrypted table and so must not spill.
    pub fn prepare(&self, config: &mut SessionConfig, servers: Servers, memory: &QueryMemory) -> Result<()> {
        if let Ok(own_url) = self.shared.cluster.membership.url.parse() {
            config.set_distributed_local_worker_context(self.worker.to_local_worker_context(own_url));
        }
        config.set_extension(Arc::new(servers.clone()));
        config.set_distributed_worker_resolver(servers);
        let mut headers = HeaderMap::new();
        headers.insert(MEMORY_HEADER, memory.limit().into());
        headers.insert(ENCRYPTED_HEADER, u16::from(!memory.may_spill()).into());
        config.set_distributed_passthrough_headers(headers)
    }

    /// Runs the tasks that another server sends over this connection, until it closes.
    pub async fn serve(&self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        tunnel::serve(connection, self.worker.clone()).await;
    }
}

/// Builds the session for one task, under the limits that the coordinator sent as headers.
fn task_session(shared: &Shared, task: WorkerQueryContext) -> Result<SessionState> {
    let number = |header| task.headers.get(header).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let (tracker, may_spill) = (shared.memory.track_query().map_err(external)?, number(ENCRYPTED_HEADER) == Some(0));
    let runtime = shared.sessions.runtime(Arc::new(QueryMemory::new(tracker, number(MEMORY_HEADER), may_spill)));
    let template = &shared.sessions.template;
    let builder = task.builder.with_scalar_functions(template.scalar_functions().values().cloned().collect());
    let builder = builder.with_aggregate_functions(template.aggregate_functions().values().cloned().collect());
    let builder = builder.with_window_functions(template.window_functions().values().cloned().collect());
    let finish =
        |event: WorkerPlanRewriteEvent<'_>| optimizer::finish_task(event.plan).map(WorkerPlanRewriteEventResponse::new);
    Ok(builder.with_runtime_env(runtime).with_distributed_worker_plan_rewrite_handler(finish).build())
}

#[derive(Clone)]
pub struct Servers(Vec<Url>);

impl WorkerResolver for Servers {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

/// Chooses how many tasks run a scan: one per server if the scan is large and can be split, otherwise one.
struct TaskCount;

#[async_trait]
impl DesiredTaskCountHandler for TaskCount {
    async fn handle(&self, event: DesiredTaskCountEvent<'_>) -> Option<Result<DesiredTaskCountEventResponse>> {
        let (scan, servers) =
            (event.plan.downcast_ref::<ScanExec>()?, event.session_config.get_extension::<Servers>()?);
        // Two kinds of scan must run as one task. If a scan has a single partition, the operators above it assume that
        // they see all its rows. If a scan has a limit, the limit must count the rows of the whole scan.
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

/// Splits a scan into `count` tasks, each of which reads one [`ScanPartition`].
fn split_scan(
    shared: &Arc<Shared>,
    whole: &Arc<dyn ExecutionPlan>,
    scan: &ScanExec,
    count: usize,
) -> Result<ScaleUpLeafNodeEventResponse> {
    let task = RemoteScan::of(shared, scan)?;
    let tasks = (0..count).map(|index| Arc::new(task.for_task(ScanPartition { index, count })) as _);
    Ok(ScaleUpLeafNodeEventResponse::new(Arc::new(DistributedLeafExec::try_new(whole.clone(), tasks)?)))
}

/// A planner that does no planning: it returns the physical plan stored in the session as [`Planned`]. The planner of
/// datafusion-distributed asks this planner for a plan to distribute, and so gets the plan that our optimizer has
/// already made.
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

/// Splits `plan` into stages, which run as tasks on the servers. Each `Lookup` stays on this server, along with
/// the operators above it. A plan with recursion or a materialized CTE is not distributed at all.
pub async fn distribute(plan: Arc<dyn ExecutionPlan>, state: &mut SessionState) -> Result<Arc<dyn ExecutionPlan>> {
    let has_lookup = |plan: &Arc<dyn ExecutionPlan>| plan.exists(|node| Ok(node.is::<LookupExec>()));
    // Do not distribute a plan with recursion, which reruns a subplan, or with a materialized CTE, which shares its
    // rows between readers. A distributed plan can do neither.
    if plan.exists(|node| Ok(matches!(node.name(), "RecursiveQueryExec" | "MaterializeExec")))? {
        return Ok(plan);
    }
    if !has_lookup(&plan)? {
        state.config_mut().set_extension(Arc::new(Planned(plan)));
        return state.query_planner().create_physical_plan(&LogicalPlan::default(), state).await;
    }
    let mut inputs = Vec::new();
    for input in plan.children().into_iter().cloned() {
        // Distribute only subplans that feed a `Lookup` directly. A distributed subplan returns a single partition,
        // which a `Lookup` accepts but other operators may not. So under any other operator, recurse only to reach a
        // `Lookup` further down.
        inputs.push(if plan.is::<LookupExec>() || has_lookup(&input)? {
            Box::pin(distribute(input, state)).await?
        } else {
            input
        });
    }
    let mut inputs = inputs.into_iter();
    Ok(plan.map_children(|old| Ok(Transformed::yes(inputs.next().unwrap_or(old))))?.data)
}

/// The roots of the distributed subplans in `plan`.
pub fn distributed_subplans(plan: &Arc<dyn ExecutionPlan>) -> Vec<Arc<dyn ExecutionPlan>> {
    match plan.is::<DistributedExec>() {
        true => vec![plan.clone()],
        false => plan.children().into_iter().flat_map(distributed_subplans).collect(),
    }
}

/// Adds the tasks' counts of bytes read, store requests and rows read to `meter`. A subplan whose metrics do not arrive
/// within `WAIT_FOR_METRICS` is left out.
pub async fn collect_metrics(parts: Vec<Arc<dyn ExecutionPlan>>, meter: &Meter) {
    for part in parts {
        let measured = rewrite_distributed_plan_with_metrics(part, DistributedMetricsFormat::Aggregated);
        if let Ok(Ok(measured)) = tokio::time::timeout(WAIT_FOR_METRICS, measured).await {
            let add = |node: &Arc<dyn ExecutionPlan>| {
                if let Some(metrics) = node.metrics() {
                    remote::add_metrics(&metrics, meter);
                }
                Ok(TreeNodeRecursion::Continue)
            };
            drop(measured.apply(add));
        }
    }
}
