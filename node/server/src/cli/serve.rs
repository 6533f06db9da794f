//! `eddyline serve`: runs a node until SIGTERM, SIGINT or a fatal error.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use eddyline_api::logging::escaped_fields;
use eddyline_api::{Period, parse_bytes};
use eddyline_memory::{Limits, watchdog};
use eddyline_service::{Config, DiskCacheConfig, Spill};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::{Place, read};
use crate::node::{Network, Node};

const COMPACTION_POLL: Duration = Duration::from_millis(200);
/// The default `--backlog-grace` of a stream server: long enough for a compaction worker to start, even on a machine
/// that has to be provisioned first.
const WORKER_START: Duration = Duration::from_secs(300);
const MIN_MEMORY: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Role {
    All,
    StreamServer,
    QueryServer,
    CompactionWorker,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Json,
    Text,
}

#[derive(Parser)]
pub struct Flags {
    /// The address to listen on.
    #[arg(long, env = "EDDYLINE_LISTEN", default_value = "127.0.0.1:8740")]
    listen: SocketAddr,
    /// The address on which to speak PostgreSQL's protocol, such as 127.0.0.1:5432 [default: none].
    #[arg(long, env = "EDDYLINE_PG_LISTEN", value_name = "ADDRESS")]
    pg_listen: Option<SocketAddr>,
    #[command(flatten)]
    place: Place,
    /// What this node does.
    #[arg(long, env = "EDDYLINE_ROLE", default_value = "all")]
    role: Role,
    /// The name of this node's cluster. The node refuses to start while nodes with another name use the catalog.
    #[arg(long, env = "EDDYLINE_CLUSTER_NAME", value_name = "NAME")]
    cluster_name: Option<String>,
    /// A directory of this node's own for spill files and the disk cache [default: --data-dir, or with --catalog TMPDIR].
    #[arg(long, env = "EDDYLINE_SCRATCH_DIR", value_name = "DIR")]
    scratch_dir: Option<PathBuf>,
    /// The most connections to the --catalog database [default: 5, or 3 on a compaction-worker].
    #[arg(long, env = "EDDYLINE_CATALOG_CONNECTIONS", value_name = "COUNT", value_parser = clap::value_parser!(u8).range(3..))]
    catalog_connections: Option<u8>,
    /// The URL at which other nodes reach this one [default: that of --listen].
    #[arg(long, env = "EDDYLINE_ADVERTISE", value_name = "URL")]
    advertise: Option<url::Url>,
    /// A YAML file with query settings under `settings:`, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The access tokens: a YAML list of {name, token, rights, tables}, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Allow listening beyond loopback without --tokens. Everyone who can connect then has all rights.
    #[arg(long, env = "EDDYLINE_NO_AUTH")]
    no_auth: bool,
    /// Encryption keys: one file per key, with 32 bytes in base64.
    #[arg(long, env = "EDDYLINE_KEYS", value_name = "DIR")]
    keys: Option<PathBuf>,
    /// Serve HTTPS with this PEM certificate chain, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key.
    #[arg(long, env = "EDDYLINE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// PEM certificates to trust when connecting to other nodes, in addition to the system's.
    #[arg(long, env = "EDDYLINE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name that other nodes' certificates must have [default: the host that each advertises].
    #[arg(long, env = "EDDYLINE_TLS_PEER_NAME", value_name = "NAME")]
    tls_peer_name: Option<String>,
    /// The form of the log on standard error [default: text on a terminal, otherwise json].
    #[arg(long, env = "EDDYLINE_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// Which events to log, as a level or as directives such as info,eddyline_ingest=debug.
    #[arg(long, env = "EDDYLINE_LOG_LEVEL", default_value = "info", value_name = "FILTER")]
    log_level: String,
    /// A log fragment closes once its rows reach this decoded size. It can then be converted to Parquet.
    #[arg(long, env = "EDDYLINE_FRAGMENT_BYTES", default_value = "64Mi", value_parser = parse_bytes, value_name = "SIZE")]
    fragment_bytes: u64,
    /// A log fragment closes at this age, even if it is smaller than --fragment-bytes.
    #[arg(long, env = "EDDYLINE_FRAGMENT_AGE", default_value = "10s", value_parser = duration, value_name = "TIME")]
    fragment_age: Duration,
    /// After this long without a write, a log is sealed, and a table's files are merged more thoroughly.
    #[arg(long, env = "EDDYLINE_IDLE_AFTER", default_value = "30s", value_parser = duration, value_name = "TIME")]
    idle_after: Duration,
    /// The least time to wait before deleting an object that is no longer needed, such as the input of a merge.
    #[arg(long, env = "EDDYLINE_GARBAGE_GRACE", default_value = "60s", value_parser = duration_or_zero, value_name = "TIME")]
    garbage_grace: Duration,
    /// A node that sends no heartbeat for this long loses its streams and jobs.
    #[arg(long, env = "EDDYLINE_SERVER_TIMEOUT", default_value = "5s", value_parser = duration, value_name = "TIME")]
    server_timeout: Duration,
    /// After SIGTERM, keep answering for this long, so that load balancers can notice.
    #[arg(long, env = "EDDYLINE_SHUTDOWN_DELAY", default_value = "0s", value_parser = duration_or_zero, value_name = "TIME")]
    shutdown_delay: Duration,
    /// The largest append, before and after decompression.
    #[arg(long, env = "EDDYLINE_MAX_BODY_BYTES", default_value = "64Mi", value_parser = parse_bytes, value_name = "SIZE")]
    max_body_bytes: u64,
    /// All the memory that the node may use [default: its container's limit, or else the machine's memory].
    #[arg(long, env = "EDDYLINE_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    memory: Option<u64>,
    /// The most memory for unacknowledged appends. Further appends get HTTP 429
    /// [default: a third of --memory, at most 512Mi].
    #[arg(long, env = "EDDYLINE_APPEND_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    append_memory: Option<u64>,
    /// The most memory for all queries together [default: 40% of --memory].
    #[arg(long, env = "EDDYLINE_QUERY_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    query_memory: Option<u64>,
    /// Memory for caching decoded columns, file indexes and log blocks
    /// [default: an eighth of --memory, plus a fifth of its excess over 2Gi].
    #[arg(long, env = "EDDYLINE_CACHE_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    cache_memory: Option<u64>,
    /// Local disk space for caching a bucket's files. The cache never takes over a quarter of the disk's free space.
    #[arg(long, env = "EDDYLINE_DISK_CACHE_BYTES", default_value = "20Gi", value_parser = parse_bytes, value_name = "SIZE")]
    disk_cache_bytes: u64,
    /// The most that all queries together may spill to disk. They never take over half of the disk's free space.
    #[arg(long, env = "EDDYLINE_SPILL_BYTES", default_value = "100Gi", value_parser = parse_bytes, value_name = "SIZE")]
    spill_bytes: u64,
    /// The limit on a table's rows that await conversion or settling, as a decoded size per stream server. Appends are
    /// slowed from half of the limit, and get HTTP 429 at the limit [default: 256Mi, plus 256Mi for each conversion
    /// that the node can run at once].
    #[arg(long, env = "EDDYLINE_MAX_BACKLOG", value_parser = parse_bytes, value_name = "SIZE")]
    max_backlog: Option<u64>,
    /// Appends are slowed or refused only once the backlog is this old, which gives compaction workers time to start
    /// [default: 5m on a stream-server or a query-server, or else 0s].
    #[arg(long, env = "EDDYLINE_BACKLOG_GRACE", value_parser = duration_or_zero, value_name = "TIME")]
    backlog_grace: Option<Duration>,
}

impl Flags {
    /// Flags for an embedded node in `directory`, on a free port. Environment variables such as `EDDYLINE_CATALOG` and
    /// `EDDYLINE_STORE` are overridden, so that the node cannot touch the user's real data.
    pub fn isolated(directory: &std::path::Path) -> Result<Self> {
        let flags = Self::try_parse_from(["serve", "--listen", "127.0.0.1:0"])?;
        Ok(Self {
            place: Place { data_dir: directory.into(), catalog: None, store: None },
            pg_listen: None,
            role: Role::All,
            scratch_dir: None,
            advertise: None,
            config: None,
            tokens: None,
            tls_cert: None,
            ..flags
        })
    }

    pub async fn start(self) -> Result<Node> {
        let is_protected = self.tokens.is_some() || self.no_auth || self.role == Role::CompactionWorker;
        ensure!(
            self.pg_listen.is_none() || self.role != Role::CompactionWorker,
            "a compaction-worker takes no --pg-listen"
        );
        ensure!(self.role != Role::QueryServer || self.place.catalog.is_some(), "a query-server needs --catalog");
        for address in self.pg_listen.into_iter().chain([self.listen]) {
            ensure!(
                is_protected || address.ip().is_loopback(),
                "anyone who reaches {address} could read and drop every table; give --tokens, or --no-auth to allow that",
            );
        }
        let memory =
            self.memory.map_or_else(watchdog::memory_limit, Ok).context("cannot tell the memory; give --memory")?;
        ensure!(memory >= MIN_MEMORY, "a node needs {} MiB of memory, and has {} MiB", MIN_MEMORY >> 20, memory >> 20);
        let connections = self.catalog_connections.unwrap_or(if self.role == Role::CompactionWorker { 3 } else { 5 });
        let mut location = self.place.location(connections.into())?;
        let conversions = conversions(self.role, memory);
        let scratch = location.spill_directory(self.scratch_dir)?;
        let config = Config {
            role: match self.role {
                Role::All => eddyline_service::Role::All,
                Role::StreamServer => eddyline_service::Role::StreamServer,
                Role::QueryServer => eddyline_service::Role::QueryServer,
                Role::CompactionWorker => eddyline_service::Role::CompactionWorker,
            },
            cluster_name: self.cluster_name.unwrap_or_default(),
            url: String::new(),
            settings_file: self.config,
            tokens_file: self.tokens,
            keys_directory: self.keys,
            disk_cache: DiskCacheConfig { directory: scratch.clone(), max_bytes: self.disk_cache_bytes },
            spill: Spill { directory: scratch, max_bytes: self.spill_bytes },
            fragment_bytes: self.fragment_bytes,
            fragment_age: self.fragment_age,
            idle_after: self.idle_after,
            garbage_grace: self.garbage_grace,
            server_timeout: self.server_timeout,
            compaction_poll: COMPACTION_POLL,
            conversions,
            max_body_bytes: self.max_body_bytes,
            memory: Limits {
                total: memory,
                appends: self.append_memory.unwrap_or((memory / 3).min(512 << 20)),
                queries: self.query_memory.unwrap_or(memory / 5 * 2),
                caches: self.cache_memory.unwrap_or(memory / 8 + memory.saturating_sub(2 << 30) / 5),
            },
            max_backlog: self.max_backlog.unwrap_or((1 + conversions as u64) * (256 << 20)),
            backlog_grace: self.backlog_grace.unwrap_or(
                if matches!(self.role, Role::StreamServer | Role::QueryServer) { WORKER_START } else { Duration::ZERO },
            ),
        };
        let network = Network {
            listen: self.listen,
            pg_listen: self.pg_listen,
            advertise: self.advertise,
            no_auth: self.no_auth,
            tls_files: self.tls_cert.zip(self.tls_key).map(Into::into),
            trusted_pem: self.tls_ca.as_deref().map(read).transpose()?,
            tls_peer_name: self.tls_peer_name,
            shutdown_delay: self.shutdown_delay,
        };
        Node::start(config, location, network).await
    }
}

/// How many conversion jobs the node may run at once, from 1 to 8. A job uses one core and up to about 256 MiB. The
/// node gets at most one job per core, and at most one job per GiB of `memory`. If the node also serves requests, only
/// half of its cores count.
fn conversions(role: Role, memory: u64) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = if role == Role::CompactionWorker { cores } else { cores / 2 };
    share.min((memory >> 30) as usize).clamp(1, 8)
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    text.parse().map(Period::duration)
}

fn duration(text: &str) -> Result<Duration, String> {
    Some(duration_or_zero(text)?).filter(|duration| !duration.is_zero()).ok_or_else(|| "it must be more than 0".into())
}

fn start_logging(flags: &Flags) -> Result<()> {
    let is_terminal = std::io::stderr().is_terminal();
    // Turn off `sqlx_postgres::options`: it logs unknown parameters of the catalog URL with their values, which may be
    // secrets.
    let filter = EnvFilter::try_new(&flags.log_level)?.add_directive("sqlx_postgres::options=off".parse()?);
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match flags.log_format.unwrap_or(if is_terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Json => log.json().flatten_event(true).init(),
        LogFormat::Text => log.with_ansi(is_terminal).fmt_fields(escaped_fields()).init(),
    }
    Ok(())
}

pub async fn run(flags: Flags) -> Result<()> {
    start_logging(&flags)?;
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a task panicked")));

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut node = flags.start().await?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        fault = node.background.fault() => return Err(fault),
    }
    node.stop().await;
    Ok(())
}
