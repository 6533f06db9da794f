//! Putting a node together, starting it and stopping it.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use eddyline_api::Settings;
use eddyline_api::client::http_client;
use eddyline_catalog::Catalog;
use eddyline_compaction::Optimizer;
use eddyline_ingest::{Budget, Membership, Options, Peers, StreamServer};
use eddyline_query::{Cluster, Engine};
use eddyline_storage::{Keyring, Storage, Store, create_directories, marker};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::access::{Caller, Tokens};
use crate::commands::read;
use crate::commands::serve::{Flags, Role};
use crate::config::{Config, Live};
use crate::query_log::QueryLog;
use crate::{listener, upkeep};

const MAX_RUNNING_QUERIES: usize = 64;
/// Requests that take longer than this after SIGTERM are cut off.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Node {
    pub flags: Flags,
    pub catalog: Catalog,
    pub storage: Storage,
    pub membership: Arc<Membership>,
    pub streams: StreamServer,
    pub optimizer: Optimizer,
    pub engine: Engine,
    /// Queries have their own threads, so that they cannot delay appends and heartbeats.
    pub query_threads: Handle,
    pub query_slots: Semaphore,
    /// A DELETE or an UPDATE may wait for long, so only some of the query slots are theirs.
    pub change_slots: Semaphore,
    pub queries: Arc<QueryLog>,
    pub append_memory: Arc<Budget>,
    pub http: reqwest::Client,
    pub secret: String,
    pub config: Live<Config>,
    pub tokens: Option<Live<Tokens>>,
    pub tls: Option<Live<rustls::ServerConfig>>,
    pub stopping: CancellationToken,
}

pub struct Running {
    pub node: Arc<Node>,
    server: JoinHandle<()>,
    closing: CancellationToken,
    upkeep: JoinSet<anyhow::Error>,
    _lock: Option<File>,
}

impl Running {
    pub async fn start(flags: Flags) -> Result<Self> {
        let is_open = flags.tokens.is_none() && !flags.no_auth && flags.role != Role::CompactionWorker;
        ensure!(
            !is_open || flags.listen.ip().is_loopback(),
            "anyone who reaches {} could read and drop every table; give --tokens, or --no-auth to allow that",
            flags.listen
        );
        let lock = flags.catalog.is_none().then(|| lock_directory(&flags.data_dir)).transpose()?;
        let socket =
            TcpListener::bind(flags.listen).await.with_context(|| format!("cannot listen on {}", flags.listen))?;
        let local_url =
            format!("{}://{}", if flags.tls_cert.is_some() { "https" } else { "http" }, socket.local_addr()?);
        let node = Arc::new(Node::open(flags, &local_url).await?);

        // What an earlier process left open is sealed before the first request. A damaged log fails only its table.
        if lock.is_some()
            && let Err(error) = node.streams.seal_where(|_| true).await
        {
            tracing::error!(%error, "cannot recover a log");
        }
        let closing = CancellationToken::new();
        let server = tokio::spawn(listener::serve(socket, node.clone(), closing.clone()));
        tracing::info!(url = local_url, id = node.membership.id.0, version = env!("CARGO_PKG_VERSION"), "listening");
        Ok(Self { upkeep: upkeep::start(&node), node, server, closing, _lock: lock })
    }

    /// Returns when the node must not go on.
    pub async fn fault(&mut self) -> anyhow::Error {
        match self.upkeep.join_next().await {
            Some(ended) => ended.unwrap_or_else(Into::into),
            None => anyhow!("the node has no upkeep"),
        }
    }

    /// Turns unready, hands the streams over, and finishes the requests in flight. What fails here is left to a
    /// takeover, so nothing is lost.
    pub async fn stop(mut self) {
        let node = &self.node;
        tracing::info!("stopping");
        node.stopping.cancel();
        let hand_over = || async {
            if tokio::time::timeout(FAREWELL_TIMEOUT, node.streams.hand_over()).await != Ok(Ok(())) {
                tracing::warn!("cannot hand the streams over; they will be taken over");
            }
        };
        if node.flags.catalog.is_some() {
            hand_over().await;
        }
        tokio::time::sleep(node.flags.shutdown_delay).await;
        self.closing.cancel();
        if tokio::time::timeout(DRAIN_TIMEOUT, &mut self.server).await.is_err() {
            tracing::warn!("cutting off the requests that are still running");
        }
        hand_over().await;
        self.upkeep.shutdown().await;
        let farewell = async {
            node.catalog.remove_server(node.membership.id).await?;
            node.catalog.close().await;
            eddyline_api::Result::<()>::Ok(())
        };
        if tokio::time::timeout(FAREWELL_TIMEOUT, farewell).await != Ok(Ok(())) {
            tracing::warn!("cannot tell the catalog that this node has left");
        }
    }
}

impl Node {
    /// Those that tables and queries override.
    pub fn settings(&self) -> Settings {
        Settings::default().with(&self.config.get().settings)
    }

    pub async fn table_names(&self, caller: &Caller) -> eddyline_api::Result<Vec<String>> {
        let names = self.catalog.table_versions().await?.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| caller.may_see(name)).collect())
    }

    async fn open(flags: Flags, local_url: &str) -> Result<Self> {
        let config = Live::load(flags.config.iter().cloned().collect(), Config::parse)?;
        let tokens = flags.tokens.clone().map(|path| Live::load(vec![path], Tokens::parse)).transpose()?;
        let tls_files = flags.tls_cert.clone().zip(flags.tls_key.clone());
        let tls =
            tls_files.map(|files| Live::load(<[PathBuf; 2]>::from(files).into(), listener::tls_config)).transpose()?;
        let trusted_pem = flags.tls_ca.as_deref().map(read).transpose()?;
        let http = http_client(trusted_pem.as_deref(), flags.tls_peer_name.as_deref())?.no_proxy().build()?;
        let url = advertised_url(&flags, local_url)?;

        let (catalog, store) = open_data(&flags).await?;
        let memory = node_memory();
        let cache_memory = flags.cache_memory.unwrap_or((memory / 10).min(1 << 30));
        let storage = Storage::new(store, Keyring::new(flags.keys.clone()), cache_memory);
        let takes_streams = flags.role != Role::CompactionWorker;
        let membership = Membership::join(catalog.clone(), url, takes_streams, flags.server_timeout).await?;
        let secret = catalog.identity().await?.node_secret;
        let Flags { fragment_bytes, fragment_age, idle_after, max_body_bytes, .. } = flags;
        let options = Options { fragment_bytes, fragment_age, idle_after, max_body_bytes };
        let peers = Peers::new(http.clone(), secret.clone());
        let cluster = Cluster { catalog: catalog.clone(), membership: membership.clone(), peers: peers.clone() };
        Ok(Self {
            streams: StreamServer::new(catalog.clone(), storage.clone(), membership.clone(), peers, options),
            optimizer: Optimizer::new(
                catalog.clone(),
                storage.clone(),
                membership.clone(),
                conversions(flags.role, memory),
                idle_after,
            ),
            engine: Engine::new(
                storage.clone(),
                cluster,
                flags.query_memory.unwrap_or(memory / 5 * 2),
                &spill_directory(&flags)?,
            )?,
            query_threads: query_threads()?,
            query_slots: Semaphore::new(MAX_RUNNING_QUERIES),
            change_slots: Semaphore::new(MAX_RUNNING_QUERIES / 2),
            queries: Arc::default(),
            append_memory: Budget::new(flags.append_memory),
            stopping: CancellationToken::new(),
            flags,
            catalog,
            storage,
            membership,
            http,
            secret,
            config,
            tokens,
            tls,
        })
    }
}

async fn open_data(flags: &Flags) -> Result<(Catalog, Store)> {
    let store = match &flags.store {
        Some(url) => Store::bucket(url).await?,
        None => Store::directory(&flags.data_dir.join("store"))?,
    };
    let catalog = match &flags.catalog {
        Some(url) => Catalog::open_postgres(url).await?,
        None => Catalog::open_sqlite(&flags.data_dir.join("catalog.db")).await?,
    };
    marker::claim(&store, &catalog).await?;
    if flags.catalog.is_none() {
        // This process holds the directory's lock, so every earlier one is gone.
        catalog.remove_silent_servers(Duration::ZERO).await?;
        catalog.revoke_stale_leases(Duration::ZERO).await?;
    }
    Ok((catalog, store))
}

fn advertised_url(flags: &Flags, local_url: &str) -> Result<String> {
    match &flags.advertise {
        Some(url) if matches!(url.scheme(), "http" | "https") => Ok(url.as_str().trim_end_matches('/').to_owned()),
        Some(_) => bail!("--advertise must look like http://host:8740"),
        None if flags.catalog.is_some()
            && flags.role != Role::CompactionWorker
            && flags.listen.ip().is_unspecified() =>
        {
            bail!("other nodes cannot reach {}; give --advertise", flags.listen)
        }
        None => Ok(local_url.to_owned()),
    }
}

fn lock_directory(directory: &Path) -> Result<File> {
    let context = || format!("cannot use the data directory {}", directory.display());
    std::path::absolute(directory).and_then(|path| create_directories(&path)).with_context(context)?;
    let lock = File::create(directory.join("lock")).with_context(context)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(anyhow!("another eddyline process has locked it")).with_context(context),
        outcome => outcome.map(|()| lock).with_context(context),
    }
}

fn spill_directory(flags: &Flags) -> Result<PathBuf> {
    if flags.catalog.is_some() {
        return Ok(std::env::temp_dir());
    }
    let directory = flags.data_dir.join("spill");
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir(&directory)?;
    Ok(directory)
}

/// The machine's memory, or the container's limit.
fn node_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory.min(system.total_memory()))
}

/// Each takes a core and up to about 256 MiB, and half as many merges run beside them. A node that also answers
/// requests keeps half its cores for those.
fn conversions(role: Role, memory: u64) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = if role == Role::CompactionWorker { cores } else { cores / 2 };
    share.min((memory >> 30) as usize).clamp(1, 8)
}

fn query_threads() -> Result<Handle> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Pooled connections that a query opened are served by these threads, so they must look at sockets often.
    builder.thread_name("query").thread_stack_size(Engine::STACK_BYTES).event_interval(4).max_blocking_threads(32);
    // It lasts as long as the process, since a runtime cannot be dropped from async code.
    Ok(Box::leak(Box::new(builder.enable_all().build()?)).handle().clone())
}
