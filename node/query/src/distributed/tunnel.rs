//! Carries gRPC between servers over upgraded HTTP connections, so that tasks need no port of their own.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::error::Result;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, Worker, WorkerChannel};
use eddyline_cluster::Peers;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use quick_cache::sync::Cache;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};
use url::Url;

const MAX_SERVERS: usize = 1_024;
/// Tasks on a paused or unreachable server fail after `PING_INTERVAL + PING_TIMEOUT`.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// The flow-control window of a whole connection, set to the HTTP/2 maximum. A smaller window could fill up with data
/// for HTTP/2 streams that nobody reads yet. That would block the stream that the query is waiting for.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;

/// One connection per server, opened on first use and reopened after a failure.
#[derive(Clone)]
pub struct Tunnels {
    peers: Peers,
    channels: Arc<Cache<Url, Channel>>,
}

impl Tunnels {
    pub fn new(peers: Peers) -> Self {
        Self { peers, channels: Arc::new(Cache::new(MAX_SERVERS)) }
    }

    fn open(&self, server: &Url) -> Channel {
        let (peers, server) = (self.peers.clone(), server.clone());
        let connect = move |_| {
            let (peers, server) = (peers.clone(), server.clone());
            async move { peers.open_tunnel(server.as_str().trim_end_matches('/')).await.map(TokioIo::new) }
        };
        Endpoint::from_static("http://tunnel")
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .connect_with_connector_lazy(tower::service_fn(connect))
    }
}

#[async_trait]
impl ChannelResolver for Tunnels {
    async fn get_worker_client_for_url(&self, server: &Url) -> Result<Box<dyn WorkerChannel>> {
        let channel = self.channels.get_or_insert_with(server, || Result::<_>::Ok(self.open(server)))?;
        Ok(create_worker_client(BoxCloneSyncChannel::new(channel)))
    }
}

pub async fn serve(connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, worker: Worker) {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(PING_TIMEOUT).keep_alive_timeout(PING_TIMEOUT);
    // Do not limit the number of HTTP/2 streams. A limit could cause a deadlock, since the open streams may be waiting
    // for a stream that the limit holds back. The load is bounded anyway, because each server limits how many queries
    // it starts.
    builder.max_concurrent_streams(None).initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    let service = TowerToHyperService::new(worker.into_worker_server());
    if let Err(error) = builder.serve_connection(TokioIo::new(connection), service).await {
        tracing::debug!(%error, "a connection for tasks broke");
    }
}
