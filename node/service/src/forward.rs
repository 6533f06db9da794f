//! Delivers a write to the server that owns its stream: directly if that is this server, otherwise by forwarding.
//!
//! The server that receives the client's request checks the rights and decodes the rows. A forwarded message has three
//! parts: the batches as an Arrow IPC stream, a [`Header`] as JSON, and the header's length as a little-endian `u32`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Server, Table, TableId};
use eddyline_cluster::PeerRequest;
use eddyline_ingest::{Applied, Operation, Routed, Write};
use eddyline_table::MAX_ATTEMPTS;
use serde::{Deserialize, Serialize};

use crate::Service;

/// How many times one write may be forwarded. The second hop is needed when the write reaches a server that has just
/// handed the stream over to another.
const MAX_HOPS: u8 = 2;

#[derive(Serialize, Deserialize)]
pub enum Delivery {
    Done {
        applied: Applied,
        server: String,
    },
    /// Nothing was stored, because the table or its writer has changed.
    Stale,
}

#[derive(Serialize, Deserialize)]
struct Header {
    table: String,
    /// `table_id` and `spec_version` identify the spec that the batches were decoded against.
    table_id: TableId,
    spec_version: u64,
    stream: Option<String>,
    kind: Kind,
    pipelined: bool,
    hops: u8,
}

/// An [`Operation`] without its batches.
#[derive(Serialize, Deserialize)]
enum Kind {
    Append { offset: Option<u64>, checkpoint: Option<String> },
    Flush(u64),
    Finalize,
}

impl Service {
    /// Applies the write here, or forwards it to the stream's owner. `hops` is the number of times that the write has
    /// already been forwarded.
    pub(crate) async fn deliver(&self, table: &Table, write: Write, hops: u8) -> Result<Delivery> {
        let (writing, stream) = (self.streams.write(table, &write), write.stream.as_deref());
        let routed = if hops > 0 || self.streams.is_ready_for(table, stream) {
            writing.await
        } else {
            let instead =
                |owner, its: Arc<Table>| if *its == *table { Routed::Elsewhere(owner) } else { Routed::Stale };
            self.or_ask_peers((&table.name, stream), writing, instead).await
        };
        match routed? {
            Routed::Done(applied) => Ok(Delivery::Done { applied, server: self.config.url.clone() }),
            Routed::Stale => Ok(Delivery::Stale),
            Routed::Elsewhere(_) if hops >= MAX_HOPS => {
                Err(Error::unavailable("the stream is moving between servers; retry"))
            }
            Routed::Elsewhere(owner) => {
                // The message needs no memory reservation of its own: `encode` frees the batches, so the message can
                // use the memory that was reserved for them.
                let request = PeerRequest::Write(encode(table, write, hops + 1).map_err(Error::internal)?);
                tokio::select! {
                    delivery = self.peers.call(&owner, request) => delivery,
                    () = self.until_gone(&owner) => {
                        Err(Error::unavailable(format!("the stream's server {} fell silent; retry", owner.url)))
                    }
                }
            }
        }
    }

    /// Decodes and delivers a write that another server has forwarded.
    pub(crate) async fn deliver_forwarded(&self, message: Bytes) -> Result<Delivery> {
        let (header, write) =
            decode(message).map_err(|error| Error::invalid_request(format!("a forwarded write: {error}")))?;
        let is_meant = |table: &Table| (table.id, table.spec_version) == (header.table_id, header.spec_version);
        let mut cached = self.tables.cached(&header.table).filter(|table| is_meant(table));
        // If delivery returns `Stale` but the spec is unchanged, only the stream's writer has changed. Retry here, so
        // that the sender need not send the rows again.
        for _ in 0..MAX_ATTEMPTS {
            let table = match cached.take() {
                Some(table) => table,
                None => self.tables.get(&header.table).await?,
            };
            if !is_meant(&table) {
                break;
            }
            if let done @ Delivery::Done { .. } = self.deliver(&table, write.clone(), header.hops).await? {
                return Ok(done);
            }
        }
        Ok(Delivery::Stale)
    }

    /// Returns once `server` counts as dead, so that a forwarded write stops waiting for a server that hangs. A dead
    /// server loses its streams, so the client's retry reaches their new owner.
    async fn until_gone(&self, server: &Server) {
        tokio::time::sleep(self.membership.beat_interval()).await;
        while !self.membership.is_gone(server.id).await {
            tokio::time::sleep(self.membership.beat_interval() / 4).await;
        }
    }
}

fn encode(table: &Table, Write { stream, operation, pipelined }: Write, hops: u8) -> anyhow::Result<Bytes> {
    let (kind, batches) = match operation {
        Operation::Append { batches, offset, checkpoint } => (Kind::Append { offset, checkpoint }, batches),
        Operation::Flush(offset) => (Kind::Flush(offset), Vec::new()),
        Operation::Finalize => (Kind::Finalize, Vec::new()),
    };
    let header = Header {
        table: table.name.clone(),
        table_id: table.id,
        spec_version: table.spec_version,
        stream,
        kind,
        pipelined,
        hops,
    };
    let header = serde_json::to_vec(&header)?;
    let mut message = Vec::new();
    if let Some(first) = batches.first() {
        let mut writer = StreamWriter::try_new(&mut message, first.schema_ref())?;
        batches.into_iter().try_for_each(|batch| writer.write(&batch))?;
        writer.finish()?;
    }
    message.extend_from_slice(&header);
    message.extend(u32::try_from(header.len())?.to_le_bytes());
    Ok(message.into())
}

fn decode(message: Bytes) -> anyhow::Result<(Header, Write)> {
    let cut_short = || anyhow::anyhow!("it is cut short");
    let (rest, length) = message.split_last_chunk().ok_or_else(cut_short)?;
    let header_start = rest.len().checked_sub(u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)?;
    let header: Header = serde_json::from_slice(&rest[header_start..])?;
    let operation = match &header.kind {
        Kind::Append { offset, checkpoint } => {
            let batches = decode_batches(message.slice(..header_start).into())?;
            Operation::Append { batches, offset: *offset, checkpoint: checkpoint.clone() }
        }
        Kind::Flush(offset) => Operation::Flush(*offset),
        Kind::Finalize => Operation::Finalize,
    };
    let write = Write { stream: header.stream.clone(), operation, pipelined: header.pipelined };
    Ok((header, write))
}

/// Zero-copy: the batches point into `stream`.
fn decode_batches(mut stream: Buffer) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut decoder = StreamDecoder::new();
    let mut batches = Vec::new();
    while !stream.is_empty() {
        batches.extend(decoder.decode(&mut stream)?);
    }
    Ok(batches)
}
