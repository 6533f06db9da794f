//! Serves requests from the other nodes of the cluster.

use std::sync::Arc;

use eddyline_api::{Error, Result};
use eddyline_cluster::{LogEntries, LogLength, PeerRequest, Tunnel};
use eddyline_memory::Reservation;
use serde_json::{Value, json};

use crate::Service;
use crate::access::{is_same_secret, unauthenticated};

/// Another node, authenticated by the cluster's secret.
pub struct Peer(Arc<Service>);

impl Service {
    pub fn authenticate_peer(self: &Arc<Self>, secret: Option<&str>) -> Result<Peer> {
        is_same_secret(secret, &self.secret).then(|| Peer(self.clone())).ok_or_else(unauthenticated)
    }
}

impl Peer {
    /// Reserves memory for a forwarded write. Grow the reservation as the message arrives, and hold it until the reply.
    pub fn admit_write(&self) -> Result<Reservation> {
        self.0.memory.admit_append()
    }

    pub async fn answer(&self, request: PeerRequest) -> Result<Value> {
        let service = &self.0;
        Ok(match request {
            PeerRequest::LogLength(streamlet) => {
                json!(LogLength { entries: service.storage.log.length(streamlet).await })
            }
            PeerRequest::LogEntries(streamlet, numbers) => {
                json!(LogEntries::from_iter(service.storage.log.recent(streamlet, numbers)))
            }
            PeerRequest::Seal(streamlet) => {
                service.streams.seal_own(streamlet).await;
                json!({})
            }
            PeerRequest::Write(message) => {
                serde_json::to_value(service.deliver_forwarded(message).await?).map_err(Error::internal)?
            }
            PeerRequest::Queries => json!(service.query_log.records()),
            PeerRequest::Kill(id) => json!(service.query_log.kill(&id)),
            PeerRequest::FindWriter { table, stream } => json!(service.table_of_writer(&table, stream.as_deref())),
        })
    }

    /// Waits for `opening` to yield a tunnel, then runs the distributed-query tasks that arrive on it until it closes.
    pub fn serve_tasks(&self, opening: impl Future<Output = Option<impl Tunnel + 'static>> + Send + 'static) {
        let service = self.0.clone();
        self.0.query_threads.spawn(async move {
            if let Some(tunnel) = opening.await {
                service.engine.serve_tasks(tunnel).await;
            }
        });
    }
}
