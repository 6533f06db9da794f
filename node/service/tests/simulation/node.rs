//! A simulated node: the real service and its background tasks, without HTTP.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{SchemaRef, UInt64Type};
use async_trait::async_trait;
use bytes::Bytes;
use eddyline_api::wire::{Format, QueryStats};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_formats::decode::{Body, ReadOptions};
use eddyline_memory::Limits;
use eddyline_service::{
    AppendOptions, Backends, Background, Caller, Config, DiskCacheConfig, PeerRequest, QueryId, ResultSink, Role,
    Service, Spill, Transport, Tunnel,
};
use eddyline_storage::Store;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::checker::{Checker, Row};
use crate::faults::{Fault, NodeLink, Target};
use crate::records::CatalogProbe;

pub const TABLE: &str = "events";
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
pub const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
pub const MEMORY: Limits = Limits { total: 2 << 30, appends: 64 << 20, queries: 256 << 20, caches: 1 << 20 };
pub const FAILED: &str = "failed for good";
const MAX_BODY_BYTES: u64 = 1 << 20;

pub struct Node {
    pub line: Arc<NodeLink>,
    pub service: Arc<Service>,
    pub caller: Caller,
    leaving: CancellationToken,
}

/// The nodes that have joined, so that they can reach each other.
#[derive(Default)]
pub struct Network {
    pub nodes: Mutex<Vec<Arc<Node>>>,
    /// If set, every request between nodes fails, except a forwarded write. A node then cannot ask a log's owner for
    /// the log's length or to seal it, and must probe or fence the log in the store instead.
    pub owners_are_silent: bool,
}

impl Node {
    pub async fn join(
        records: &CatalogProbe,
        store: Store,
        network: &Arc<Network>,
        role: Role,
        line: Arc<NodeLink>,
    ) -> Result<Arc<Self>> {
        // Caches hide an object that was collected too early, so half of the nodes have none.
        let cache_bytes = MEMORY.caches * line.injector.pick(0..2);
        let config = Config {
            role,
            cluster_name: String::new(),
            url: format!("node:{}", line.injector.pick(0..u64::MAX)),
            settings_file: None,
            tokens_file: None,
            keys_directory: None,
            disk_cache: DiskCacheConfig { directory: records.directory.path().into(), max_bytes: cache_bytes },
            spill: Spill { directory: records.directory.path().into(), max_bytes: 1 << 30 },
            fragment_bytes: 8 << 10,
            fragment_age: Duration::from_millis(line.injector.pick(500..4_000)),
            idle_after: IDLE_AFTER,
            garbage_grace: Duration::from_secs(1),
            server_timeout: SERVER_TIMEOUT,
            compaction_poll: Duration::from_secs(1),
            conversions: 1,
            max_body_bytes: MAX_BODY_BYTES,
            memory: Limits { caches: cache_bytes, ..MEMORY },
            max_backlog: 1 << 30,
            backlog_grace: Duration::ZERO,
        };
        let backends = Backends {
            catalog: records.catalog.through(line.clone()),
            store,
            transport: Arc::new(Wire { network: Arc::downgrade(network), line: line.clone() }),
            query_threads: Handle::current(),
        };
        let service = Service::join(config, backends).await.map_err(|error| error.downcast::<Error>().unwrap())?;
        line.server.set(service.id()).unwrap();
        Ok(Arc::new(Self { line, caller: service.authenticate(None)?, service, leaving: CancellationToken::new() }))
    }

    /// Starts the background tasks. Any error other than `unavailable` fails the simulation. `exit` is called if
    /// the node stops because its catalog was lost.
    pub fn start_background(&self, checker: &Arc<Checker>, exit: impl FnOnce() + Send + 'static) {
        let injector = self.line.injector.clone();
        let (on_failure, on_fault, leaving) = (checker.clone(), checker.clone(), self.leaving.clone());
        let mut background = Background::start(&self.service, move |error| match error.code {
            ErrorCode::Unavailable => on_failure.count("passing failures in the background"),
            _ => on_failure.fail(format!("a background task {FAILED}: {error}")),
        });
        tokio::spawn(async move {
            match leaving.run_until_cancelled(background.fault()).await.map(|fault| fault.to_string()) {
                Some(fault) if fault.contains("replaced") && injector.fired().contains(&Fault::CatalogLost) => exit(),
                Some(fault) => on_fault.fail(format!("a node gave up: {fault}")),
                None => {}
            }
        });
    }

    pub async fn leave(self: Arc<Self>) {
        self.service.begin_stopping();
        let handed_over = self.service.hand_over().await;
        self.leaving.cancel();
        if handed_over.is_ok() {
            self.service.leave().await.ok();
        }
        self.line.cut();
    }

    pub async fn append(&self, table: &str, lines: String) -> Result<()> {
        let memory = self.service.admit_append(&self.caller, table)?;
        self.service.append(&self.caller, table, body(lines), memory).await.map(drop)
    }

    pub async fn append_at(&self, stream: &str, offset: u64, lines: String) -> Result<()> {
        let memory = self.service.admit_append(&self.caller, TABLE)?;
        let options = AppendOptions { offset: Some(offset), ..AppendOptions::default() };
        self.service.append_to_stream(&self.caller, (TABLE, stream), body(lines), memory, options).await.map(drop)
    }

    pub async fn sql(&self, sql: &str) -> Result<Vec<RecordBatch>> {
        Ok(self
            .service
            .query(
                &self.caller,
                QueryId::random(),
                eddyline_api::wire::QueryRequest::from(sql).into(),
                Collected(Vec::new()),
            )
            .await?
            .0)
    }

    pub async fn read(&self, condition: &str) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for batch in self.sql(&format!("SELECT batch, number, value FROM {TABLE} WHERE {condition}")).await? {
            let cell = |column: usize, row| batch.column(column).as_primitive::<UInt64Type>().value(row);
            rows.extend((0..batch.num_rows()).map(|row| Row {
                batch: cell(0, row),
                number: cell(1, row),
                value: cell(2, row),
            }));
        }
        Ok(rows)
    }
}

/// One batch's rows as NDJSON. `more` is inserted after the last member of each object.
pub fn lines(batch: u64, numbers: Range<u64>, value: u64, more: &str) -> String {
    numbers.map(|number| format!("{{\"batch\": {batch}, \"number\": {number}, \"value\": {value}{more}}}\n")).collect()
}

fn body(lines: String) -> Arc<Body> {
    Arc::new(Body {
        bytes: lines.into(),
        options: ReadOptions::of_format(Some(Format::Ndjson)),
        max_bytes: MAX_BODY_BYTES,
    })
}

struct Collected(Vec<RecordBatch>);

#[async_trait]
impl ResultSink for Collected {
    fn begin(&mut self, _: &SchemaRef) -> Result<()> {
        self.0.clear();
        Ok(())
    }

    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.0.push(batch);
        Ok(())
    }

    async fn finish(&mut self, _: &QueryStats) -> Result<()> {
        Ok(())
    }

    fn has_sent(&self) -> bool {
        false
    }
}

/// One node's transport to its peers.
struct Wire {
    network: Weak<Network>,
    line: Arc<NodeLink>,
}

#[async_trait]
impl Transport for Wire {
    async fn send(&self, url: &str, secret: &str, request: PeerRequest) -> Result<Bytes> {
        self.line.request(Target::Peer).await?;
        let is_write = matches!(request, PeerRequest::Write(_));
        let network = self.network.upgrade().filter(|network| is_write || !network.owners_are_silent);
        let is_wanted = |node: &&Arc<Node>| node.service.config().url == url && !node.line.is_cut();
        let other = network.and_then(|network| network.nodes.lock().iter().find(is_wanted).cloned());
        let other = other.ok_or_else(|| Error::unavailable("the connection was refused"))?;
        let peer = other.service.authenticate_peer(Some(secret))?;
        // Spawned, so that the peer keeps working on the request even if the sender gives up.
        let answering = tokio::spawn(async move {
            other.line.running().await;
            let reply = peer.answer(request).await;
            other.line.running().await;
            reply
        });
        let reply = answering.await?;
        self.line.reply(Target::Peer).await?;
        Ok(reply?.to_string().into())
    }

    async fn open_tunnel(&self, _: &str, _: &str) -> Result<Box<dyn Tunnel>> {
        unreachable!("no table here is large enough for a distributed query")
    }
}
