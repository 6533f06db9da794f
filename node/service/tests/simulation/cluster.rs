//! The simulated cluster: starts and replaces nodes, and sends client requests to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eddyline_api::{Error, Result, TableSpec};
use eddyline_service::Role;
use eddyline_storage::{Journal, Store};
use parking_lot::Mutex;
use serde_json::json;

use crate::Sabotage;
use crate::bucket::{Bucket, Client};
use crate::checker::Checker;
use crate::faults::{Fault, FaultInjector, LONGEST_PAUSE, NodeLink};
use crate::node::{Network, Node, TABLE};
use crate::records::CatalogProbe;

pub struct Cluster {
    pub injector: Arc<FaultInjector>,
    pub bucket: Arc<Bucket>,
    pub records: Arc<CatalogProbe>,
    pub checker: Arc<Checker>,
    pub features: Features,
    sabotage: Option<Sabotage>,
    network: Arc<Network>,
    /// The role and link of each node that should be running, including nodes that have not joined yet.
    lines: Mutex<Vec<(Role, Arc<NodeLink>)>>,
    added_columns: AtomicU64,
    /// How many runs of `recover` have yet to succeed.
    pub recoveries: AtomicU64,
    /// Why a node could last not join, or `recover` last failed.
    pub last_refusals: Mutex<[String; 2]>,
}

/// The table features that one seed uses.
#[derive(Clone, Copy, Default)]
pub struct Features {
    /// Whether the table has a primary key. This is false for most seeds, because deduplication by key would hide a bug
    /// that doubles rows.
    pub has_primary_key: bool,
    pub has_retention: bool,
    /// Whether the catalog may be rolled back or lost.
    pub loses_catalog: bool,
}

impl Features {
    /// The table's spec. It clusters by `number`, which starts at 0 in every batch, so the files' key ranges overlap
    /// and the compactor has to merge them.
    pub fn spec(self, added_columns: u64) -> TableSpec {
        let names = ["batch", "number", "value"]
            .map(String::from)
            .into_iter()
            .chain((0..added_columns).map(|added| format!("c{added}")));
        let numbers = names.map(|name| json!({"name": name, "type": "uint64"}));
        let columns: Vec<_> = [json!({"name": "at", "type": "timestamp"})].into_iter().chain(numbers).collect();
        let mut spec = json!({"columns": columns, "clusterBy": ["number"], "undoWindow": "10s"});
        if self.has_primary_key {
            spec["primaryKey"] = json!(["number", "batch"]);
        }
        if self.has_retention {
            spec["retention"] = json!({"column": "at", "period": "1h"});
        }
        serde_json::from_value(spec).unwrap()
    }
}

impl Cluster {
    pub async fn start(seed: u64, sabotage: Option<Sabotage>) -> Arc<Self> {
        let cluster = Self::without_nodes(seed, sabotage).await;
        let (servers, workers) = (cluster.injector.pick(2..4), cluster.injector.pick(1..3));
        let roles = (0..servers).map(|_| Role::StreamServer).chain((0..workers).map(|_| Role::CompactionWorker));
        *cluster.lines.lock() = roles.map(|role| (role, cluster.launch(role))).collect();
        cluster
    }

    pub async fn without_nodes(seed: u64, sabotage: Option<Sabotage>) -> Arc<Self> {
        let injector = FaultInjector::new(seed);
        let records = CatalogProbe::create(&injector).await;
        match sabotage {
            Some(Sabotage::SwapInTwoSteps) => drop(tokio::spawn(records.clone().swap_in_two_steps())),
            Some(Sabotage::IgnoresPins) => records.ignore_pins().await,
            _ => {}
        }
        let loses_catalog = sabotage.map_or_else(|| injector.pick(0..2) == 0, |it| it == Sabotage::RollbackUnnoticed);
        let cluster = Arc::new(Self {
            sabotage,
            bucket: Bucket::new(sabotage),
            records,
            checker: Arc::new(Checker::new(loses_catalog)),
            features: Features {
                has_primary_key: injector.pick(0..3) == 0,
                has_retention: injector.pick(0..4) == 0,
                loses_catalog,
            },
            network: Arc::new(Network { owners_are_silent: injector.pick(0..2) == 0, ..Network::default() }),
            lines: Mutex::default(),
            added_columns: AtomicU64::new(0),
            recoveries: AtomicU64::new(0),
            last_refusals: Mutex::default(),
            injector,
        });
        let founder = cluster.join(Role::CompactionWorker, NodeLink::new(&cluster.injector)).await.unwrap();
        founder.service.put_table(&founder.caller, TABLE, &cluster.features.spec(0)).await.unwrap();
        founder.leave().await;
        cluster.records.copy().await;
        cluster
    }

    pub fn store(&self, line: &Arc<NodeLink>) -> Store {
        Store::of_objects(Arc::new(Client { bucket: self.bucket.clone(), line: line.clone() }), "bucket")
    }

    /// Adds a node that runs no background tasks and gets no client requests.
    pub async fn join(&self, role: Role, line: Arc<NodeLink>) -> Result<Arc<Node>> {
        Node::join(&self.records, self.store(&line), &self.network, role, line).await
    }

    fn launch(self: &Arc<Self>, role: Role) -> Arc<NodeLink> {
        let (cluster, line) = (self.clone(), NodeLink::new(&self.injector));
        let joining = line.clone();
        tokio::spawn(async move {
            loop {
                let joined = cluster.join(role, joining.clone()).await;
                if let Ok(node) = joined.inspect_err(|error| cluster.last_refusals.lock()[0] = error.to_string()) {
                    let (own, line) = (cluster.clone(), joining.clone());
                    node.start_background(&cluster.checker, move || {
                        line.cut();
                        own.replace_lost_nodes();
                    });
                    return cluster.network.nodes.lock().push(node);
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

    /// Replaces lost nodes, and may inject a cluster-wide event: a clock jump, a departing server, a schema change, or
    /// harm to the catalog.
    pub async fn disturb(self: &Arc<Self>) {
        self.replace_lost_nodes();
        if self.features.loses_catalog {
            self.disturb_catalog().await;
        }
        if self.injector.strikes(Fault::ClockJump, 0.05) {
            self.injector.jump_clock();
        }
        let Ok(node) = self.any_server() else { return };
        if self.injector.strikes(Fault::Departure, 0.03) {
            let cluster = self.clone();
            tokio::spawn(async move {
                node.leave().await;
                cluster.replace_lost_nodes();
            });
        } else if self.injector.pick(0..20) == 0 {
            let spec = self.features.spec(self.added_columns.fetch_add(1, Relaxed) + 1);
            tokio::spawn(async move { node.service.put_table(&node.caller, TABLE, &spec).await });
        }
    }

    async fn disturb_catalog(self: &Arc<Self>) {
        if self.injector.strikes(Fault::Rollback, 0.08) {
            let head = self.records.catalog.journal_state().await.unwrap().head;
            let is_unnoticed = self.sabotage == Some(Sabotage::RollbackUnnoticed);
            let after = if is_unnoticed { format!("UPDATE journal SET head = {head};") } else { String::new() };
            self.records.roll_back(&after).await;
        } else if self.sabotage.is_none() && self.injector.strikes(Fault::CatalogLost, 0.03) {
            self.recoveries.fetch_add(1, Relaxed);
            self.records.wipe().await;
            tokio::spawn(self.clone().recover());
        } else if self.injector.pick(0..4) == 0 {
            self.records.copy().await;
        }
    }

    /// Runs `recover` until it succeeds. Faults strike it as they do a node.
    async fn recover(self: Arc<Self>) {
        loop {
            let line = NodeLink::new(&self.injector);
            let catalog = self.records.catalog.through(line.clone());
            let recovering = Journal::recover(self.store(&line), &catalog);
            match tokio::time::timeout(LONGEST_PAUSE, recovering).await {
                Ok(Ok(())) => break,
                failure => self.last_refusals.lock()[1] = format!("{failure:?}"),
            }
        }
        self.recoveries.fetch_sub(1, Relaxed);
    }

    fn any_server(&self) -> Result<Arc<Node>> {
        let nodes = self.network.nodes.lock();
        let servers: Vec<_> = nodes
            .iter()
            .filter(|node| node.service.config().role == Role::StreamServer && !node.line.is_cut())
            .collect();
        let server = servers.get(self.injector.pick(0..servers.len().max(1) as u64) as usize);
        server.map(|server| Arc::clone(server)).ok_or_else(|| Error::unavailable("no server runs"))
    }

    /// Sends a request to a random server. After a timeout, the request is either cancelled, as by a disconnect, or
    /// left running.
    pub async fn call<T, F>(&self, request: impl FnOnce(Arc<Node>) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let node = self.any_server()?;
        let mut answering = tokio::spawn(async move {
            node.line.running().await;
            let answer = request(node.clone()).await;
            node.line.running().await;
            answer
        });
        let patience = if self.injector.pick(0..2) == 0 { LONGEST_PAUSE } else { Duration::from_secs(1) };
        let Ok(answer) = tokio::time::timeout(patience, &mut answering).await else {
            if self.injector.pick(0..2) == 0 {
                answering.abort();
            }
            return Err(Error::unavailable("no answer"));
        };
        answer?
    }

    /// Reads and verifies the table on a new node, whose empty cache cannot hide a missing object.
    pub async fn check_with_new_node(&self) -> Result<(), String> {
        let due = self.checker.due();
        let check = async {
            let node = self.join(Role::CompactionWorker, NodeLink::new(&self.injector)).await?;
            self.checker.check_read(&due, node.read("true").await?);
            let problems = node.service.verify(&node.caller, TABLE).await?.problems;
            problems.into_iter().for_each(|problem| self.checker.fail(problem));
            node.leave().await;
            Result::<_>::Ok(())
        };
        check.await.map_err(|error| format!("the last read failed: {error}"))?;
        self.checker.verdict()
    }
}
