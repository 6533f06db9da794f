//! `eddyline serve`.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use eddyline_api::{Period, parse_bytes};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::debug_fn;

use super::printable;
use crate::node::Running;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    All,
    StreamServer,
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
    pub listen: SocketAddr,
    /// Holds the catalog and the store, unless --catalog and --store name others.
    #[arg(long, env = "EDDYLINE_DATA_DIR", default_value = "eddyline-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// What this node does.
    #[arg(long, env = "EDDYLINE_ROLE", default_value = "all")]
    pub role: Role,
    /// A PostgreSQL database, as postgres://user:password@host/database. Needs --store.
    #[arg(long, env = "EDDYLINE_CATALOG", value_name = "URL", hide_env_values = true, requires = "store")]
    pub catalog: Option<String>,
    /// A bucket, as s3://bucket/prefix, gs://bucket/prefix or az://container/prefix.
    #[arg(long, env = "EDDYLINE_STORE", value_name = "URL", hide_env_values = true)]
    pub store: Option<String>,
    /// The URL at which other nodes reach this one [default: that of --listen].
    #[arg(long, env = "EDDYLINE_ADVERTISE", value_name = "URL")]
    pub advertise: Option<url::Url>,
    /// YAML with `settings:`, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A YAML list of {name, token, rights, tables}, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_TOKENS", value_name = "FILE")]
    pub tokens: Option<PathBuf>,
    /// Listen beyond loopback without tokens, which gives everyone who can connect all rights.
    #[arg(long, env = "EDDYLINE_NO_AUTH")]
    pub no_auth: bool,
    /// Encryption keys: one file per key, with 32 bytes in base64.
    #[arg(long, env = "EDDYLINE_KEYS", value_name = "DIR")]
    pub keys: Option<PathBuf>,
    /// Serve HTTPS with this PEM certificate chain, reloaded when it changes.
    #[arg(long, env = "EDDYLINE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key.
    #[arg(long, env = "EDDYLINE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// PEM certificates to trust in other nodes, beside the system's.
    #[arg(long, env = "EDDYLINE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// The name that other nodes' certificates must have [default: the host that each advertises].
    #[arg(long, env = "EDDYLINE_TLS_PEER_NAME", value_name = "NAME")]
    pub tls_peer_name: Option<String>,
    /// The form of the log on standard error [default: text on a terminal, otherwise json].
    #[arg(long, env = "EDDYLINE_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// Which events to log, as a level or as directives such as info,eddyline_ingest=debug.
    #[arg(long, env = "EDDYLINE_LOG_LEVEL", default_value = "info", value_name = "FILTER")]
    log_level: String,
    /// A fragment closes, and can be converted, at this decoded size.
    #[arg(long, env = "EDDYLINE_FRAGMENT_BYTES", default_value = "64Mi", value_parser = parse_bytes, value_name = "SIZE")]
    pub fragment_bytes: u64,
    /// A fragment closes at this age.
    #[arg(long, env = "EDDYLINE_FRAGMENT_AGE", default_value = "10s", value_parser = duration, value_name = "TIME")]
    pub fragment_age: Duration,
    /// A streamlet that is not written for this long is sealed, and a table is then merged more thoroughly.
    #[arg(long, env = "EDDYLINE_IDLE_AFTER", default_value = "30s", value_parser = duration, value_name = "TIME")]
    pub idle_after: Duration,
    /// A retired object is kept at least this long.
    #[arg(long, env = "EDDYLINE_GARBAGE_GRACE", default_value = "60s", value_parser = duration_or_zero, value_name = "TIME")]
    pub garbage_grace: Duration,
    /// A node that is silent for this long loses its streams and jobs.
    #[arg(long, env = "EDDYLINE_SERVER_TIMEOUT", default_value = "5s", value_parser = duration, value_name = "TIME")]
    pub server_timeout: Duration,
    /// After SIGTERM, keep answering for this long, so that load balancers can notice.
    #[arg(long, env = "EDDYLINE_SHUTDOWN_DELAY", default_value = "0s", value_parser = duration_or_zero, value_name = "TIME")]
    pub shutdown_delay: Duration,
    /// The largest append, before and after decompression.
    #[arg(long, env = "EDDYLINE_MAX_BODY_BYTES", default_value = "64Mi", value_parser = parse_bytes, value_name = "SIZE")]
    pub max_body_bytes: u64,
    /// Memory for appends that are not acknowledged yet. Beyond it, the server answers 429.
    #[arg(long, env = "EDDYLINE_APPEND_MEMORY", default_value = "512Mi", value_parser = parse_bytes, value_name = "SIZE")]
    pub append_memory: u64,
    /// Memory for all queries together [default: 40% of the node's].
    #[arg(long, env = "EDDYLINE_QUERY_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    pub query_memory: Option<u64>,
    /// Memory for cached log blocks, file indexes and pages of a bucket [default: 10% of the node's, at most 1Gi].
    #[arg(long, env = "EDDYLINE_CACHE_MEMORY", value_parser = parse_bytes, value_name = "SIZE")]
    pub cache_memory: Option<u64>,
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    text.parse().map(Period::duration)
}

fn duration(text: &str) -> Result<Duration, String> {
    Some(duration_or_zero(text)?).filter(|duration| !duration.is_zero()).ok_or_else(|| "it must be more than 0".into())
}

fn start_logging(flags: &Flags) -> Result<()> {
    let is_terminal = std::io::stderr().is_terminal();
    // sqlx logs the parameters of a URL that it does not know, with their values.
    let filter = EnvFilter::try_new(&flags.log_level)?.add_directive("sqlx_postgres::options=off".parse()?);
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let escaped = debug_fn(|out, field, value| {
        let text = printable(&format!("{value:?}")).replace('\n', "\\n");
        if field.name() == "message" { write!(out, "{text}") } else { write!(out, "{field}={text}") }
    });
    match flags.log_format.unwrap_or(if is_terminal { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Json => log.json().flatten_event(true).init(),
        LogFormat::Text => log.with_ansi(is_terminal).fmt_fields(escaped.delimited(" ")).init(),
    }
    Ok(())
}

pub async fn run(flags: Flags) -> Result<()> {
    start_logging(&flags)?;
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a task panicked")));

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut running = Running::start(flags).await?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        fault = running.fault() => return Err(fault),
    }
    running.stop().await;
    // Nothing that still runs is needed, and taking the runtime down under it would only make it panic.
    std::process::exit(0)
}
