//! PostgreSQL's wire protocol, version 3.0, as a front on the service.
//!
//! [`startup`] secures and authenticates a connection. [`connection`] then answers its messages, which [`wire`] frames.
//! A *statement* is a text that the client has prepared, and a *portal* is a statement with values for its parameters.
//! [`running`] runs one through the service, and [`rows`] encodes its result. [`transaction`] keeps what `SET` and
//! `BEGIN` leave behind, and [`allowance`] bounds the memory of all that.

mod allowance;
mod connection;
mod rows;
mod running;
mod startup;
mod statement;
mod transaction;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use allowance::Allowance;
use connection::Connection;
use eddyline_service::{Reloadable, Service};
use rustls::ServerConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::listener::{HANDSHAKE_TIMEOUT, accept, connection_limit};
use crate::metrics::METRICS;

const MAX_SESSIONS: u64 = 1_000;
/// A node takes one session for each so many bytes of its memory, which leaves ample room for their buffers.
const MEMORY_PER_SESSION: u64 = 4 << 20;
/// An idle session is never closed, so only probes show that its client is gone.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// What the connections of one node share.
struct Front {
    service: Arc<Service>,
    tls: Option<Arc<Reloadable<ServerConfig>>>,
    sessions: Arc<Semaphore>,
    memory: Arc<Semaphore>,
    closing: CancellationToken,
}

/// Serves connections until `closing` is cancelled, then waits for the statements in flight.
pub async fn serve(
    socket: TcpListener,
    service: Arc<Service>,
    tls: Option<Arc<Reloadable<ServerConfig>>>,
    closing: CancellationToken,
) {
    let memory = service.config().memory.total;
    let limit = MAX_SESSIONS.min(memory / MEMORY_PER_SESSION).min(connection_limit() / 4) as usize;
    let (sessions, memory) = (Arc::new(Semaphore::new(limit)), Allowance::shared(memory));
    let front = Arc::new(Front { service, tls, sessions, memory, closing: closing.clone() });
    // More connections than sessions, so that a full node can still refuse a client, or take a request to cancel.
    accept(socket, 2 * limit, &closing, |stream| answer(front.clone(), stream)).await;
}

/// Returns `None` if the connection broke or was refused, which is no fault of the server and is not logged.
async fn answer(front: Arc<Front>, stream: TcpStream) -> Option<()> {
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE)).ok();
    let started = tokio::time::timeout(HANDSHAKE_TIMEOUT, startup::start(&front, stream)).await.ok()?.ok()??;
    METRICS.postgres_sessions.inc();
    let outcome = Connection::new(front, started).run().await;
    METRICS.postgres_sessions.dec();
    outcome.ok()
}
