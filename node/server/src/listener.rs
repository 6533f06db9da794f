//! Accepting connections, and their TLS certificate.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const MAX_CONNECTIONS: u64 = 10_000;
/// File descriptors reserved for logs, data files and the catalog.
const OTHER_DESCRIPTORS: u64 = 512;
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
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
pub fn connection_limit() -> u64 {
    let Ok(descriptors) = rlimit::increase_nofile_limit(u64::MAX) else { return MAX_CONNECTIONS };
    let connections = descriptors.saturating_sub(OTHER_DESCRIPTORS).max(descriptors / 2);
    if connections < MAX_CONNECTIONS {
        tracing::warn!(connections, "the limit on open files allows few connections; raise it");
    }
    connections.min(MAX_CONNECTIONS)
}

/// Runs `serve` on up to `limit` connections at once, until `closing` is cancelled. Then waits for those to end.
pub async fn accept<F: Future<Output = Option<()>> + Send + 'static>(
    socket: TcpListener,
    limit: usize,
    closing: &CancellationToken,
    serve: impl Fn(TcpStream) -> F,
) {
    let (connections, permits) = (TaskTracker::new(), Arc::new(Semaphore::new(limit)));
    let accept = || async { (permits.clone().acquire_owned().await, socket.accept().await) };
    while let Some((permit, accepted)) = closing.run_until_cancelled(accept()).await {
        let Ok((stream, _)) = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection")) else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(WRITE_TIMEOUT)).ok();
        let serving = serve(stream);
        connections.spawn(async move {
            let _permit = permit;
            serving.await
        });
    }
    drop(socket);
    connections.close();
    connections.wait().await;
}
