//! The nodes that come and go, and how a client reaches them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eddyline_api::{Error, Result, TableSpec};
use eddyline_ingest::Routed;
use eddyline_storage::marker;
use parking_lot::Mutex;
use serde_json::json;

use crate::Sabotage;
use crate::bucket::Bucket;
use crate::checker::Checker;
use crate::faults::{Fault, LONGEST_PAUSE, Line, Weather};
use crate::node::{Node, Role};
use crate::records::Records;

pub const TABLE: &str = "events";
const MAX_HOPS: usize = 3;

pub struct Cluster {
    pub weather: Arc<Weather>,
    pub bucket: Arc<Bucket>,
    pub records: Arc<Records>,
    pub checker: Arc<Checker>,
    /// One for each node that should run, from before it has joined.
    lines: Mutex<Vec<(Role, Arc<Line>)>>,
    nodes: Mutex<Vec<Arc<Node>>>,
    added_columns: AtomicU64,
}

/// Clustered so that all files overlap, and have to be merged.
pub fn spec(added_columns: u64) -> TableSpec {
    let names =
        ["batch".into(), "number".into()].into_iter().chain((0..added_columns).map(|added| format!("c{added}")));
    let columns: Vec<_> = names.map(|name: String| json!({"name": name, "type": "uint64"})).collect();
    serde_json::from_value(json!({"columns": columns, "clusterBy": ["number"]})).unwrap()
}

impl Cluster {
    pub async fn start(seed: u64, sabotage: Option<Sabotage>) -> Arc<Self> {
        let cluster = Self::without_nodes(seed, sabotage).await;
        let (servers, workers) = (cluster.weather.pick(2..4), cluster.weather.pick(1..3));
        let roles = (0..servers).map(|_| Role::Server).chain((0..workers).map(|_| Role::Worker));
        *cluster.lines.lock() = roles.map(|role| (role, cluster.launch(role))).collect();
        cluster
    }

    pub async fn without_nodes(seed: u64, sabotage: Option<Sabotage>) -> Arc<Self> {
        let weather = Weather::new(seed);
        let (records, bucket) = (Records::create(&weather).await, Bucket::new(sabotage));
        if sabotage == Some(Sabotage::SwapInTwoSteps) {
            tokio::spawn(records.clone().swap_in_two_steps());
        }
        let (checker, lines, nodes, added_columns) = Default::default();
        let cluster = Arc::new(Self { weather, bucket, records, checker, lines, nodes, added_columns });

        let founder = Node::join(&cluster, Role::Worker, Line::new(&cluster.weather)).await.unwrap();
        marker::claim(&founder.storage.store, &founder.catalog).await.unwrap();
        founder.streams.put_table(TABLE, spec(0)).await.unwrap();
        founder.leave().await;
        cluster
    }

    fn launch(self: &Arc<Self>, role: Role) -> Arc<Line> {
        let (cluster, line) = (self.clone(), Line::new(&self.weather));
        let joining = line.clone();
        tokio::spawn(async move {
            loop {
                if let Ok(node) = Node::join(&cluster, role, joining.clone()).await {
                    node.start_upkeep(&cluster.checker);
                    return cluster.nodes.lock().push(node);
                }
            }
        });
        line
    }

    pub fn replace_lost_nodes(self: &Arc<Self>) {
        for (role, line) in self.lines.lock().iter_mut().filter(|(_, line)| line.is_cut()) {
            *line = self.launch(*role);
        }
    }

    /// What happens to a cluster apart from failing requests.
    pub fn disturb(self: &Arc<Self>) {
        self.replace_lost_nodes();
        if self.weather.strikes(Fault::ClockJump, 0.05) {
            self.weather.jump_clock();
        }
        let Ok(node) = self.any_server() else { return };
        if self.weather.strikes(Fault::Departure, 0.03) {
            let cluster = self.clone();
            tokio::spawn(async move {
                node.leave().await;
                cluster.replace_lost_nodes();
            });
        } else if self.weather.pick(0..20) == 0 {
            let spec = spec(self.added_columns.fetch_add(1, Relaxed) + 1);
            tokio::spawn(async move { node.streams.put_table(TABLE, spec).await });
        }
    }

    fn any_server(&self) -> Result<Arc<Node>> {
        let nodes = self.nodes.lock();
        let servers: Vec<_> = nodes.iter().filter(|node| node.role == Role::Server && !node.line.is_cut()).collect();
        let server = servers.get(self.weather.pick(0..servers.len().max(1) as u64) as usize);
        server.map(|server| Arc::clone(server)).ok_or_else(|| Error::unavailable("no server runs"))
    }

    /// Sends a request to any server, which forwards it to the owner. A client that gives up may hang up, which
    /// cancels the request, or may leave it to go on.
    pub async fn call<T, F>(self: &Arc<Self>, request: impl Fn(Arc<Node>) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<Routed<T>>> + Send,
    {
        let (cluster, mut node) = (self.clone(), self.any_server()?);
        let mut answering = tokio::spawn(async move {
            for _ in 0..MAX_HOPS {
                node.line.running().await;
                let routed = request(node.clone()).await;
                node.line.running().await;
                let owner = match routed? {
                    Routed::Done(answer) => return Ok(answer),
                    Routed::Elsewhere(owner) => owner.id,
                };
                let owner = cluster.nodes.lock().iter().find(|node| node.membership.id == owner).cloned();
                node = owner.ok_or_else(|| Error::unavailable("the owner has not started"))?;
            }
            Err(Error::unavailable("the stream is moving"))
        });
        let patience = if self.weather.pick(0..2) == 0 { LONGEST_PAUSE } else { Duration::from_secs(1) };
        let Ok(answer) = tokio::time::timeout(patience, &mut answering).await else {
            if self.weather.pick(0..2) == 0 {
                answering.abort();
            }
            return Err(Error::unavailable("no answer"));
        };
        answer?
    }

    /// No cache can stand in there for an object that is gone.
    pub async fn check_with_new_node(&self) -> Result<(), String> {
        let due = self.checker.due();
        let check = async {
            let node = Node::join(self, Role::Worker, Line::new(&self.weather)).await?;
            self.checker.check_read(&due, node.read().await?);
            let problems = node.optimizer.verify(&*node.streams.table(TABLE).await?).await?.problems;
            problems.into_iter().for_each(|problem| self.checker.fail(problem));
            node.leave().await;
            Result::<_>::Ok(())
        };
        check.await.map_err(|error| format!("the last read failed: {error}"))?;
        self.checker.verdict()
    }
}
