//! Accepting connections, with or without TLS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use eddyline_service::Reloadable;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const MAX_CONNECTIONS: u64 = 10_000;
/// File descriptors reserved for logs, data files and the catalog.
const OTHER_DESCRIPTORS: u64 = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a request's headers, and thus also how long an idle connection stays open. It must exceed the
/// clients' own idle timeout, or a client could reuse a connection just as the server closes it.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// A connection is closed if the client accepts no data for this long.
#[cfg(target_os = "linux")]
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

/// `files` holds the PEM certificate chain, then the PEM private key.
pub fn tls_config(files: &[Vec<u8>]) -> Result<ServerConfig> {
    // Discard the parser's errors: they quote the offending line, which may be part of a private key.
    let chain = CertificateDer::pem_slice_iter(&files[0]).collect::<Result<_, _>>();
    let chain = chain.ok().context("the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(&files[1]).ok().context("the key file holds no PEM private key")?;
    #[expect(
        deprecated,
        reason = "reqwest, sqlx and object_store use ring too; it lacks only post-quantum key exchange"
    )]
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?)
}

/// Raises the open-file limit as far as the system allows, and returns how many connections fit within it.
fn connection_limit() -> u64 {
    let Ok(descriptors) = rlimit::increase_nofile_limit(u64::MAX) else { return MAX_CONNECTIONS };
    let connections = descriptors.saturating_sub(OTHER_DESCRIPTORS).max(descriptors / 2);
    if connections < MAX_CONNECTIONS {
        tracing::warn!(connections, "the limit on open files allows few connections; raise it");
    }
    connections.min(MAX_CONNECTIONS)
}

/// Serves connections until `closing` is cancelled, then waits for the requests in flight.
pub async fn serve(
    socket: TcpListener,
    router: Router,
    tls: Option<Arc<Reloadable<ServerConfig>>>,
    closing: CancellationToken,
) {
    let connections = TaskTracker::new();
    let permits = Arc::new(Semaphore::new(connection_limit() as usize));
    let accept = || async { (permits.clone().acquire_owned().await, socket.accept().await) };
    while let Some((permit, accepted)) = closing.run_until_cancelled(accept()).await {
        let Ok((stream, _)) = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection")) else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (router, closing, tls) = (router.clone(), closing.clone(), tls.as_ref().map(|tls| tls.get()));
        connections.spawn(async move {
            let _permit = permit;
            stream.set_nodelay(true).ok()?;
            #[cfg(target_os = "linux")]
            socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(WRITE_TIMEOUT)).ok();
            let Some(tls) = tls else { return answer(stream, router, closing).await };
            let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await.ok()?;
            answer(
                secured.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()?,
                router,
                closing,
            )
            .await
        });
    }
    drop(socket);
    connections.close();
    connections.wait().await;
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
