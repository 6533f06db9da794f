//! Serves HTTP on a socket, with or without TLS.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use eddyline_service::Reloadable;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::listener::{HANDSHAKE_TIMEOUT, accept, connection_limit};

/// How long to wait for a request's headers, and thus also how long an idle connection stays open. It must exceed the
/// clients' own idle timeout, or a client could reuse a connection just as the server closes it.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

/// Serves connections until `closing` is cancelled, then waits for the requests in flight.
pub async fn serve(
    socket: TcpListener,
    router: Router,
    tls: Option<Arc<Reloadable<ServerConfig>>>,
    closing: CancellationToken,
) {
    let serve = |stream| {
        let (router, closing, tls) = (router.clone(), closing.clone(), tls.as_ref().map(|tls| tls.get()));
        async move {
            let Some(tls) = tls else { return answer(stream, router, closing).await };
            let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await.ok()?;
            let secured = secured.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()?;
            answer(secured, router, closing).await
        }
    };
    accept(socket, connection_limit() as usize, &closing, serve).await;
}

/// Serves one connection. Returns `None` if the connection broke, which is no fault of the server and is not logged.
async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    closing: CancellationToken,
) -> Option<()> {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let connection = builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = std::pin::pin!(connection.with_upgrades());
    if let Some(ended) = closing.run_until_cancelled(connection.as_mut()).await {
        return ended.ok();
    }
    connection.as_mut().graceful_shutdown();
    connection.await.ok()
}
