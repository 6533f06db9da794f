//! Starts and stops a node: the service, its background tasks, and its listeners.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use eddyline_service::{Background, Config, Location, Reloadable, Role, Service};
use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::http::{self, HttpState, HttpTransport};
use crate::{listener, postgres};

/// During shutdown, how long the requests in flight get to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

/// How a node listens, and how it connects to its peers. The fields mirror flags of `eddyline serve`.
pub struct Network {
    pub listen: SocketAddr,
    pub pg_listen: Option<SocketAddr>,
    pub advertise: Option<url::Url>,
    pub no_auth: bool,
    /// The certificate chain and the private key.
    pub tls_files: Option<[PathBuf; 2]>,
    pub trusted_pem: Option<Vec<u8>>,
    pub tls_peer_name: Option<String>,
    pub shutdown_delay: Duration,
}

pub struct Node {
    pub service: Arc<Service>,
    pub background: Background,
    location: Location,
    server: JoinHandle<()>,
    closing: CancellationToken,
    shutdown_delay: Duration,
}

impl Node {
    /// Starts the node. Overwrites `config.url`, which is known only once the socket is bound.
    pub async fn start(mut config: Config, location: Location, network: Network) -> Result<Self> {
        let listen = network.listen;
        let is_unprotected = config.tokens_file.is_none() && !network.no_auth;
        let takes_requests = config.role != Role::CompactionWorker;
        let bind =
            async |address| TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
        let socket = bind(listen).await?;
        let pg_socket = if let Some(address) = network.pg_listen { Some(bind(address).await?) } else { None };
        let tls = network.tls_files.map(|files| Reloadable::load(files.into(), listener::tls_config)).transpose()?;
        let local_url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, socket.local_addr()?);
        config.url = match &network.advertise {
            Some(url) if matches!(url.scheme(), "http" | "https") => url.as_str().trim_end_matches('/').to_owned(),
            Some(_) => bail!("--advertise must look like http://host:8740"),
            None if !location.is_embedded() && takes_requests && listen.ip().is_unspecified() => {
                bail!("other nodes cannot reach {listen}; give --advertise")
            }
            None => local_url.clone(),
        };
        let transport = HttpTransport::new(network.trusted_pem.as_deref(), network.tls_peer_name.as_deref())?;
        let service = Service::open(config, &location, Arc::new(transport)).await?;
        if let Some(tls) = &tls {
            service.keep_reloading(tls.clone());
        }
        let own_host = network.advertise.as_ref().and_then(url::Url::host_str).unwrap_or_default();
        let state = HttpState { service: service.clone(), only_host: is_unprotected.then(|| own_host.into()) };
        let closing = CancellationToken::new();
        let pg_address =
            pg_socket.as_ref().map(TcpListener::local_addr).transpose()?.map(|address| address.to_string());
        let postgres = pg_socket.map(|socket| postgres::serve(socket, service.clone(), tls.clone(), closing.clone()));
        let http = http::serve(socket, http::router(&state), tls, closing.clone());
        let server = tokio::spawn(futures::future::join(http, OptionFuture::from(postgres)).map(drop));
        let background = Background::start(&service, |_| {});
        service.finish_upgrade().await;
        tracing::info!(
            url = local_url,
            postgres = pg_address,
            id = service.id(),
            version = env!("CARGO_PKG_VERSION"),
            "listening"
        );
        Ok(Self { service, background, location, server, closing, shutdown_delay: network.shutdown_delay })
    }

    /// Shuts down gracefully: makes `/readyz` fail, hands the streams over to other servers, lets running requests
    /// finish, and leaves the cluster. If a step fails, a takeover recovers the logs, so no rows are lost.
    pub async fn stop(mut self) {
        let service = &self.service;
        tracing::info!("stopping");
        service.begin_stopping();
        let hand_over = || async {
            if tokio::time::timeout(LEAVE_TIMEOUT, service.hand_over()).await != Ok(Ok(())) {
                tracing::warn!("cannot hand the streams over; they will be taken over");
            }
        };
        if !self.location.is_embedded() {
            hand_over().await;
        }
        tokio::time::sleep(self.shutdown_delay).await;
        self.closing.cancel();
        if tokio::time::timeout(DRAIN_TIMEOUT, &mut self.server).await.is_err() {
            tracing::warn!("cutting off the requests that are still running");
        }
        // Requests that were served during the shutdown may have opened new logs for default streams, so seal those
        // too.
        hand_over().await;
        self.background.stop().await;
        let leave = async {
            service.leave().await?;
            service.close().await;
            eddyline_api::Result::<()>::Ok(())
        };
        if tokio::time::timeout(LEAVE_TIMEOUT, leave).await != Ok(Ok(())) {
            tracing::warn!("cannot tell the catalog that this node has left");
        }
    }
}
