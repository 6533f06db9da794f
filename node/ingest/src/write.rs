//! The entry point for appends, flushes and finalizes.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Server, Stream, Table};
use eddyline_cluster::Role;
use tokio::time::Instant;

use crate::StreamServer;
use crate::operation::{Applied, Operation, check_repeat};
use crate::routing::Route;
use crate::writer::{Submitted, Writer};

/// How long a pipelined append that arrives out of order waits for its predecessors.
const PIPELINE_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Write {
    /// `None` for the default stream.
    pub stream: Option<String>,
    pub operation: Operation,
    /// The client did not wait for its earlier appends, so they may arrive after this one.
    pub pipelined: bool,
}

/// The outcome of a write. Nothing was stored unless it is `Done`.
#[derive(Debug)]
pub enum Routed {
    Done(Applied),
    /// Forward the write to this server, which owns the stream or is the table's single writer.
    Elsewhere(Server),
    /// The table or its writer has changed. Reload the table and retry.
    Stale,
}

impl From<Submitted> for Routed {
    fn from(submitted: Submitted) -> Self {
        match submitted {
            Submitted::Applied(applied) => Self::Done(applied),
            Submitted::WriterStopped => Self::Stale,
        }
    }
}

impl StreamServer {
    /// Returns `Done` once the write is durable. After an `unavailable` error, the write may or may not be stored.
    ///
    /// An append's batches must have the columns of `table`, which may come from a cache.
    pub async fn write(&self, table: &Table, write: &Write) -> Result<Routed> {
        let operation = write.operation.clone();
        let Some(name) = &write.stream else { return self.write_default(table, operation).await };
        match self.route(table, name).await? {
            Route::Here(writer, stream) if write.pipelined => submit_in_order(&writer, stream, operation).await,
            Route::Here(writer, stream) => {
                writer.submit(Some(stream), operation.prepare(&writer.layout).await?).await.map(Routed::from)
            }
            Route::Elsewhere(owner) => Ok(Routed::Elsewhere(owner)),
            // Compare `table` with the catalog's copy, because a cached `table` may be stale or dropped. Other writes
            // learn that from finding their writer sealed, but an ended stream has no writer.
            Route::Ended(stream) if *self.tables.get(&table.name).await? == *table => {
                check_repeat(&self.with_clear_checkpoint(table, stream).await?, operation).map(Routed::Done)
            }
            Route::Ended(_) | Route::Stale => Ok(Routed::Stale),
        }
    }

    async fn write_default(&self, table: &Table, operation: Operation) -> Result<Routed> {
        if let Some(owner) = self.other_writer(table).await? {
            return Ok(Routed::Elsewhere(owner));
        }
        if self.membership.role == Role::QueryServer {
            // The same server each time, so that the table gets no more logs than it needs.
            let mut servers = self.membership.other_stream_servers();
            let chosen = table.id.0.wrapping_add(self.membership.id.0).checked_rem(servers.len() as u64);
            let chosen = chosen.ok_or_else(|| Error::unavailable("no stream server is ready; retry"))?;
            return Ok(Routed::Elsewhere(servers.swap_remove(chosen as usize)));
        }
        let Some(writer) = self.writer(table, None).await? else { return Ok(Routed::Stale) };
        writer.submit(None, operation.prepare(&writer.layout).await?).await.map(Routed::from)
    }
}

/// Submits a pipelined append. If its offset is past the stream's end, earlier appends may still be on their way, so
/// the append is retried each time the writer writes an entry. The retries stop after `PIPELINE_WAIT` plus twice the
/// writer's `commit_delay`: one delay for the preceding append, and one for this append.
async fn submit_in_order(writer: &Writer, stream: Arc<Stream>, operation: Operation) -> Result<Routed> {
    let prepared = operation.prepare(&writer.layout).await?;
    let deadline = Instant::now() + PIPELINE_WAIT + 2 * writer.commit_delay;
    loop {
        let mut entries = writer.entries_written();
        let outcome = writer.submit(Some(stream.clone()), prepared.clone()).await;
        let is_early = outcome.as_ref().is_err_and(|error| error.code == ErrorCode::OffsetOutOfRange);
        if !is_early || Instant::now() > deadline || tokio::time::timeout_at(deadline, entries.changed()).await.is_err()
        {
            return outcome.map(Routed::from);
        }
    }
}
