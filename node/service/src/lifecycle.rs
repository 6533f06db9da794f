//! Starting a service, and shutting it down.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use eddyline_catalog::Catalog;
use eddyline_cluster::{Applicant, Membership, Peers, Transport};
use eddyline_compaction::Compactor;
use eddyline_ingest::{Options, StreamServer};
use eddyline_memory::{Budget, watchdog};
use eddyline_query::{Cluster, Engine};
use eddyline_storage::{Journal, Keyring, Storage, Store};
use eddyline_table::Tables;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::Service;
use crate::access::Tokens;
use crate::config::{Config, Location};
use crate::reload::{Reload, Reloadable, SettingsFile};

const MAX_RUNNING_QUERIES: usize = 64;

/// A service's external dependencies. The simulation passes in ones that inject faults.
pub struct Backends {
    pub catalog: Catalog,
    pub store: Store,
    pub transport: Arc<dyn Transport>,
    /// The runtime that runs queries. Its threads need stacks of [`Service::QUERY_STACK_BYTES`].
    pub query_threads: Handle,
}

struct Files {
    settings: Arc<Reloadable<SettingsFile>>,
    tokens: Option<Arc<Reloadable<Tokens>>>,
}

impl Files {
    fn load(config: &Config) -> Result<Self> {
        Ok(Self {
            settings: Reloadable::load(Vec::from_iter(config.settings_file.clone()), SettingsFile::parse)?,
            tokens: config.tokens_file.clone().map(|path| Reloadable::load(vec![path], Tokens::parse)).transpose()?,
        })
    }
}

impl Service {
    pub const QUERY_STACK_BYTES: usize = Engine::STACK_BYTES;

    /// Opens the catalog and the store at `location`, and joins their cluster. The caller must then start a
    /// [`Background`](crate::Background).
    pub async fn open(config: Config, location: &Location, transport: Arc<dyn Transport>) -> Result<Arc<Self>> {
        let files = Files::load(&config)?;
        let (catalog, store) = location.open().await?;
        let journal = Journal::open(store.clone(), catalog.clone()).await?;
        if location.is_embedded() {
            // This process holds the directory lock, so any server or lease in the catalog belongs to a dead process.
            catalog.remove_silent_servers(Duration::ZERO).await?;
            catalog.revoke_stale_leases(Duration::ZERO).await?;
        }
        let backends = Backends { catalog, store, transport, query_threads: query_threads()? };
        let service = Self::assemble(config, files, backends, journal.into()).await?;
        watchdog::start(&service.memory)?;
        // Crash recovery: seal the logs that an earlier process left open. A failure does not stop the node, because a
        // damaged log affects only its own table.
        if location.is_embedded()
            && let Err(error) = service.streams.seal_where(|_| true).await
        {
            tracing::error!(%error, "cannot recover a log");
        }
        Ok(service)
    }

    /// Like [`Self::open`], but with a catalog and a store that are already open.
    pub async fn join(config: Config, backends: Backends) -> Result<Arc<Self>> {
        let files = Files::load(&config)?;
        let journal = Journal::open(backends.store.clone(), backends.catalog.clone()).await?;
        Self::assemble(config, files, backends, journal.into()).await
    }

    async fn assemble(
        config: Config,
        Files { settings, tokens }: Files,
        backends: Backends,
        journal: Arc<Journal>,
    ) -> Result<Arc<Self>> {
        let Backends { catalog, store, transport, query_threads } = backends;
        std::sync::LazyLock::force(&crate::metrics::METRICS);
        let Config { fragment_bytes, fragment_age, idle_after, .. } = config;
        let secret = catalog.identity().await?.node_secret;
        let peers = Peers::new(transport, secret.clone());
        let applicant = Applicant { url: config.url.clone(), cluster: config.cluster_name.clone(), role: config.role };
        let membership = Membership::join(catalog.clone(), applicant, config.server_timeout).await?;
        let keys = Keyring::new(config.keys_directory.clone());
        let cache_bytes = config.memory.caches - Engine::cache_bytes(&config.memory);
        let storage = Storage::new(store.with_catalog(catalog.clone()), keys, cache_bytes, Some(&config.disk_cache))?;
        let memory = Budget::new(config.memory);
        let tables = Arc::new(Tables::new(catalog.clone(), storage.clone(), membership.clone(), peers.clone()));
        let options = Options { fragment_bytes, fragment_age, idle_after };
        let cluster = Cluster { catalog: catalog.clone(), membership: membership.clone(), peers: peers.clone() };
        let mut reloaded: Vec<Arc<dyn Reload>> = Vec::new();
        reloaded.extend(config.settings_file.is_some().then(|| settings.clone() as _));
        reloaded.extend(tokens.clone().map(|tokens| tokens as _));
        Ok(Arc::new(Self {
            streams: StreamServer::new(
                catalog.clone(),
                journal.clone(),
                storage.clone(),
                membership.clone(),
                peers.clone(),
                tables.clone(),
                options,
            ),
            compactor: Compactor::new(
                catalog.clone(),
                journal.clone(),
                storage.clone(),
                membership.clone(),
                memory.clone(),
                config.conversions,
                idle_after,
            ),
            engine: Engine::new(storage.clone(), cluster, memory.clone(), config.spill.clone())?,
            query_threads,
            main_threads: Handle::current(),
            cancel_permits: Semaphore::new(2),
            tail_permits: Arc::new(Semaphore::new(crate::live_tail::MAX_TAILS)),
            query_permits: Semaphore::new(MAX_RUNNING_QUERIES),
            mutation_permits: Semaphore::new(MAX_RUNNING_QUERIES / 2),
            query_log: Arc::default(),
            memory,
            back_pressure: Default::default(),
            reloaded: reloaded.into(),
            table_metrics: Default::default(),
            stopping: CancellationToken::new(),
            config,
            catalog,
            journal,
            storage,
            membership,
            peers,
            secret,
            tables,
            settings,
            tokens,
        }))
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// This node's server id, which is different after each start.
    pub fn id(&self) -> u64 {
        self.membership.id.0
    }

    /// Adds a file, such as the HTTP server's TLS certificate, to those that are reloaded when they change.
    pub fn keep_reloading(&self, file: Arc<dyn Reload>) {
        self.reloaded.lock().push(file);
    }

    /// Begins the shutdown: no new background compaction job starts. Requests are still served.
    pub fn begin_stopping(&self) {
        self.stopping.cancel();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Seals this node's logs, and releases its streams to other servers. If this fails, other servers take the logs
    /// over. Safe to repeat.
    pub async fn hand_over(&self) -> eddyline_api::Result<()> {
        self.streams.hand_over().await
    }

    /// Removes this node from the cluster. Stop the background tasks first, or the next heartbeat registers the node
    /// again.
    pub async fn leave(&self) -> eddyline_api::Result<()> {
        self.catalog.remove_server(self.membership.id).await
    }

    /// Closes the connections to the catalog.
    pub async fn close(&self) {
        self.catalog.close().await;
    }
}

fn query_threads() -> Result<Handle> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // A low `event_interval` makes the query threads poll for I/O often, even while they are busy. Appends and
    // heartbeats need that: they may reuse a pooled connection that a query opened, and a connection's I/O is always
    // driven by the runtime that opened it.
    builder.thread_name("query").thread_stack_size(Engine::STACK_BYTES).event_interval(4).max_blocking_threads(32);
    builder.on_thread_park(watchdog::on_idle);
    // Leaked, because a runtime cannot be dropped from async code.
    Ok(Box::leak(Box::new(builder.enable_all().build()?)).handle().clone())
}
