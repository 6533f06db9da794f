//! Requests from this node to other stream servers, with their timeouts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Server, StreamletId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

const TUNNEL_TIMEOUT: Duration = Duration::from_secs(5);

/// What one node asks of another. The reply is JSON.
#[derive(Debug, Clone)]
pub enum PeerRequest {
    /// Answered with a [`LogLength`].
    LogLength(StreamletId),
    /// Asks the streamlet's writer for the small entries with these numbers. Answered with [`LogEntries`].
    LogEntries(StreamletId, Range<u64>),
    /// Asks the streamlet's writer to seal it.
    Seal(StreamletId),
    /// An encoded write to a stream that the other node owns.
    Write(Bytes),
    /// Asks for the node's rows of `system.queries`.
    Queries,
    /// Kills the node's query with this id. Answered with whether it was running.
    Kill(String),
    /// Asks whether the node has an open writer for `stream` of `table`. `None` stands for the default stream. The
    /// answer is the node's cached copy of the table if it has such a writer, and null otherwise.
    FindWriter { table: String, stream: Option<String> },
}

impl PeerRequest {
    fn timeout(&self) -> Duration {
        Duration::from_secs(match self {
            Self::LogLength(_) | Self::LogEntries(..) | Self::FindWriter { .. } => 1,
            Self::Queries | Self::Kill(_) => 2,
            Self::Seal(_) => 3,
            Self::Write(_) => 30,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct LogLength {
    /// The number of entries in the log; `None` if the server is not writing that log.
    pub entries: Option<u64>,
}

/// Some entries of a log, each as its number and its stored bytes in base64.
#[derive(Default, Serialize, Deserialize)]
pub struct LogEntries(Vec<(u64, String)>);

impl FromIterator<(u64, Bytes)> for LogEntries {
    fn from_iter<I: IntoIterator<Item = (u64, Bytes)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(number, object)| (number, STANDARD.encode(object))).collect())
    }
}

/// A connection that carries the tasks of distributed queries.
pub trait Tunnel: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Tunnel for T {}

/// Carries requests to the node at `url`. `secret` proves that the caller is a node of the same cluster.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Returns the other node's reply or its error. A network failure is reported as `unavailable`.
    async fn send(&self, url: &str, secret: &str, request: PeerRequest) -> Result<Bytes>;
    async fn open_tunnel(&self, url: &str, secret: &str) -> Result<Box<dyn Tunnel>>;
}

#[derive(Clone)]
pub struct Peers {
    transport: Arc<dyn Transport>,
    secret: String,
}

impl Peers {
    pub fn new(transport: Arc<dyn Transport>, secret: String) -> Self {
        Self { transport, secret }
    }

    pub async fn call<T: DeserializeOwned>(&self, server: &Server, request: PeerRequest) -> Result<T> {
        let reply = within(request.timeout(), &server.url, self.transport.send(&server.url, &self.secret, request));
        serde_json::from_slice(&reply.await?).map_err(Error::internal)
    }

    pub async fn open_tunnel(&self, url: &str) -> Result<Box<dyn Tunnel>> {
        within(TUNNEL_TIMEOUT, url, self.transport.open_tunnel(url, &self.secret)).await
    }

    /// Asks `owner`, the server that writes the log, for the log's number of entries. `None` if that server does not
    /// answer or is not writing the log; the caller must then probe the store for the end of the log.
    pub async fn log_length(&self, owner: &Server, streamlet: StreamletId) -> Option<u64> {
        let reply = self.call::<LogLength>(owner, PeerRequest::LogLength(streamlet)).await;
        reply.inspect_err(|error| tracing::debug!(%error, "a log's owner is silent")).ok()?.entries
    }

    /// Asks `owner`, the server that writes the log, for the stored bytes of the entries in `numbers`. It may return
    /// any subset of them, and a failure returns none. The caller reads the rest from the store.
    pub async fn log_entries(&self, owner: &Server, streamlet: StreamletId, numbers: Range<u64>) -> Vec<(u64, Bytes)> {
        let LogEntries(entries) =
            self.call(owner, PeerRequest::LogEntries(streamlet, numbers)).await.unwrap_or_default();
        entries.into_iter().filter_map(|(number, text)| Some((number, STANDARD.decode(text).ok()?.into()))).collect()
    }

    /// Asks `owner`, the server that writes the log, to seal it. A failure is only logged: the caller follows up with a
    /// takeover, which is quick if the log is sealed already.
    pub async fn ask_to_seal(&self, owner: &Server, streamlet: StreamletId) {
        if let Err(error) = self.call::<serde::de::IgnoredAny>(owner, PeerRequest::Seal(streamlet)).await {
            tracing::info!(streamlet = streamlet.0, %error, "a log's owner did not seal it");
        }
    }
}

async fn within<T>(timeout: Duration, url: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, call).await.map_err(|_| Error::unavailable(format!("{url} is silent; retry")))?
}
