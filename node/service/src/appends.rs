//! Appends, flushes and finalizes.
//!
//! An append first reserves memory from the node's budget. Its rows are decoded against the cached table spec, so that
//! the usual case needs no catalog request, and `forward` delivers them to the stream's writer. If routing finds the
//! spec stale, nothing is stored, and the rows are decoded again against the current spec.
//!
//! With `badRows: divert`, an append to the default stream stores its invalid rows through [`rejected`]. A
//! change event can also [`truncate`] the table, and a shipper's [`logs`] create it.

mod logs;
mod rejected;
mod truncate;

use std::collections::HashSet;
use std::sync::Arc;

use eddyline_api::wire::{AppendReply, FlushReply, MAX_CHECKPOINT_BYTES, RowCount, RowsReply};
use eddyline_api::{BadRows, Error, ErrorCode, Result, Rights};
use eddyline_catalog::Table;
use eddyline_formats::decode::{Decoded, Rows};
use eddyline_ingest::{Applied, Operation, Write};
use eddyline_memory::Reservation;
use eddyline_storage::usage::Usage;
use eddyline_table::{MAX_ATTEMPTS, keeps_changing};
use parking_lot::Mutex;

use crate::Service;
use crate::access::Caller;
use crate::forward::Delivery;

#[derive(Debug, Clone, Default)]
pub struct AppendOptions {
    /// The offset at which the first row must land. If `None`, the rows go to the end of the stream.
    pub offset: Option<u64>,
    pub checkpoint: Option<String>,
    /// Whether the client sent this append without waiting for the replies to its earlier appends. If so, the earlier
    /// appends may arrive after this one.
    pub pipelined: bool,
}

/// The reply to a write.
#[derive(Debug)]
pub struct Written<T> {
    pub reply: T,
    /// The URL of the server that made the write durable. A client saves a hop by sending its next write there.
    pub server: String,
}

impl<T> Written<T> {
    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Written<U> {
        Written { reply: convert(self.reply), server: self.server }
    }
}

/// The undecoded rows of one append, and their memory reservation.
#[derive(Clone)]
struct Admitted {
    rows: Arc<dyn Rows>,
    memory: Arc<Mutex<Reservation>>,
    /// The bytes that `memory` had reserved before decoding. Decoding resizes the reservation to `body_bytes` plus the
    /// size of the decoded rows.
    body_bytes: u64,
}

/// Where an attempt to write got its copy of the table: from this node's cache, or freshly from the catalog.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Cache,
    Catalog,
}

enum Attempt<T> {
    Done(T),
    /// Nothing was stored. Retry with the table reloaded from the catalog.
    Stale,
}

impl Admitted {
    fn new(rows: Arc<dyn Rows>, memory: Reservation) -> Self {
        Self { rows, body_bytes: memory.bytes(), memory: Arc::new(memory.into()) }
    }

    async fn decode(&self, table: &Arc<Table>, bad_rows: BadRows) -> Result<Decoded> {
        let (Self { rows, memory, body_bytes }, table) = (self.clone(), table.clone());
        let decode = move || {
            rows.decode(&table.definition.spec, bad_rows, &mut |bytes| memory.lock().resize(body_bytes + bytes))
        };
        tokio::task::spawn_blocking(decode).await?
    }
}

impl Service {
    /// Checks the caller's rights and the table's backlog, and reserves memory for an append. Call this before reading
    /// the body, and grow the reservation as the body arrives.
    pub fn admit_append(&self, caller: &Caller, table: &str) -> Result<Reservation> {
        caller.check(Rights::Append, Some(table))?;
        self.back_pressure.admit(table)?;
        self.memory.admit_append()
    }

    /// Appends to the default stream. The rows are durable on success. After an `unavailable` error, they may or may
    /// not be stored.
    pub async fn append(
        self: &Arc<Self>,
        caller: &Caller,
        table: &str,
        rows: Arc<dyn Rows>,
        memory: Reservation,
    ) -> Result<Written<RowsReply>> {
        caller.check(Rights::Append, Some(table))?;
        self.back_pressure.delay(table).await;
        let admitted = Admitted::new(rows, memory);
        let diverted = Mutex::default();
        self.with_table((table, None), |table, origin| self.try_append(caller, table, origin, &admitted, &diverted))
            .await
    }

    /// Like [`Self::append`], but to a named stream. Safe to repeat if an offset is given.
    pub async fn append_to_stream(
        self: &Arc<Self>,
        caller: &Caller,
        (table, stream): (&str, &str),
        rows: Arc<dyn Rows>,
        memory: Reservation,
        options: AppendOptions,
    ) -> Result<Written<AppendReply>> {
        self.append_whole(caller, (table, Some(stream)), rows, memory, options).await
    }

    /// Appends to a named stream or the default one. A bad row fails the append, whatever the table's `badRows` says.
    pub(crate) async fn append_whole(
        self: &Arc<Self>,
        caller: &Caller,
        (table, stream): (&str, Option<&str>),
        rows: Arc<dyn Rows>,
        memory: Reservation,
        AppendOptions { offset, checkpoint, pipelined }: AppendOptions,
    ) -> Result<Written<AppendReply>> {
        caller.check(Rights::Append, Some(table))?;
        if checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.len() > MAX_CHECKPOINT_BYTES) {
            return Err(Error::too_large("the checkpoint", MAX_CHECKPOINT_BYTES as u64, "store a shorter position"));
        }
        self.back_pressure.delay(table).await;
        let (admitted, checkpoint) = (&Admitted::new(rows, memory), &checkpoint);
        let attempt = |table, origin| async move {
            let Decoded { batches, truncation, .. } = admitted.decode(&table, BadRows::Error).await?;
            match truncation {
                Some(_) if origin == Origin::Cache => return Ok(Attempt::Stale),
                Some(truncation) => {
                    self.truncate(caller, &table, stream.map(|name| (name, offset)), truncation).await?
                }
                None => {}
            }
            let operation = Operation::Append { batches, offset, checkpoint: checkpoint.clone() };
            self.try_write(&table, Write { stream: stream.map(str::to_owned), operation, pipelined }).await
        };
        let reply = |Applied { offset, position }| AppendReply {
            offset,
            rows: position.next_offset - offset,
            next_offset: position.next_offset,
        };
        Ok(self.with_table((table, stream), attempt).await?.map(reply))
    }

    /// Makes a buffered stream's rows visible up to and including `offset`. Safe to repeat.
    pub async fn flush(&self, caller: &Caller, table: &str, stream: &str, offset: u64) -> Result<Written<FlushReply>> {
        let written = self.write_without_rows(caller, table, stream, Operation::Flush(offset)).await?;
        Ok(written.map(|applied| FlushReply { offset: applied.position.flushed_rows - 1 }))
    }

    /// Closes a stream to further appends. Safe to repeat.
    pub async fn finalize(&self, caller: &Caller, table: &str, stream: &str) -> Result<Written<RowCount>> {
        // A commit reads the stream's state from the catalog and not from its log, so a rebuilt catalog must have it.
        let written = self.journal.durably(self.write_without_rows(caller, table, stream, Operation::Finalize)).await?;
        Ok(written.map(|applied| RowCount { rows: applied.offset }))
    }

    async fn write_without_rows(
        &self,
        caller: &Caller,
        table: &str,
        stream: &str,
        operation: Operation,
    ) -> Result<Written<Applied>> {
        caller.check(Rights::Append, Some(table))?;
        let write = &Write { stream: Some(stream.to_owned()), operation, pipelined: false };
        self.with_table((table, Some(stream)), |table, _| async move { self.try_write(&table, write.clone()).await })
            .await
    }

    /// Runs `attempt` with the cached table. While the table turns out to be stale, reloads it and retries, up to
    /// `MAX_ATTEMPTS` attempts in all.
    async fn with_table<T, F>(
        &self,
        (name, stream): (&str, Option<&str>),
        attempt: impl Fn(Arc<Table>, Origin) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Attempt<T>>>,
    {
        let current = || async {
            self.or_ask_peers((name, stream), self.tables.get(name), |_, table| table).await.map_err(as_passing)
        };
        let mut cached = self.tables.cached(name);
        for _ in 0..MAX_ATTEMPTS {
            let (table, origin) = match cached.take() {
                Some(table) => (table, Origin::Cache),
                None => (current().await?, Origin::Catalog),
            };
            match attempt(table.clone(), origin).await {
                Ok(Attempt::Done(outcome)) => return Ok(outcome),
                Ok(Attempt::Stale) => {}
                Err(error) if origin == Origin::Cache && may_be_stale_table(&error) && current().await? != table => {}
                Err(error) => {
                    if error.code == ErrorCode::InvalidRows {
                        Usage::RejectedRows.add(table.id, error.row_errors.len().max(1) as u64);
                    }
                    return Err(as_passing(error));
                }
            }
        }
        Err(keeps_changing())
    }

    /// One attempt to append to the default stream. `diverted` has the row numbers of the bad rows that earlier
    /// attempts stored in the `_rejected` table, so that none is stored twice. A retry can find further bad rows if the
    /// spec has changed.
    async fn try_append(
        self: &Arc<Self>,
        caller: &Caller,
        table: Arc<Table>,
        origin: Origin,
        admitted: &Admitted,
        diverted: &Mutex<HashSet<u64>>,
    ) -> Result<Attempt<Written<RowsReply>>> {
        let bad_rows = table.definition.spec.input.bad_rows;
        let Decoded { batches, mut rejected, truncation } = admitted.decode(&table, bad_rows).await?;
        let operation = Operation::Append { batches, offset: None, checkpoint: None };
        let reply = RowsReply {
            rows: operation.rows(),
            rejected: (bad_rows == BadRows::Divert).then_some(rejected.len() as u64),
        };
        // A stale cached spec may have rejected valid rows. Writing the good rows normally detects a stale spec, but in
        // two cases the table must be reloaded instead:
        // - There are no good rows, so no write follows.
        // - There are bad rows, which would be stored before the write could detect anything. (An open writer for the
        //   cached spec on this server proves the spec current, and saves this reload.)
        let is_unchecked = reply.rows == 0 || (!rejected.is_empty() && !self.streams.has_open_writer(&table));
        if origin == Origin::Cache && (is_unchecked || truncation.is_some()) {
            return Ok(Attempt::Stale);
        }
        if let Some(truncation) = truncation {
            self.truncate(caller, &table, None, truncation).await?;
        }
        // Store the bad rows first. If that fails, the client can resend everything without duplicating the good rows.
        rejected.retain(|row| !diverted.lock().contains(&row.error.row));
        if !rejected.is_empty() {
            let positions: Vec<_> = rejected.iter().map(|row| row.error.row).collect();
            self.store_rejected(&table, rejected, admitted)
                .await
                .map_err(|error| error.within("cannot store the bad rows"))?;
            diverted.lock().extend(positions);
        }
        if reply.rows == 0 {
            return Ok(Attempt::Done(Written { reply, server: self.config.url.clone() }));
        }
        Ok(match self.try_write(&table, Write { stream: None, operation, pipelined: false }).await? {
            Attempt::Done(written) => Attempt::Done(written.map(|_| reply)),
            Attempt::Stale => Attempt::Stale,
        })
    }

    async fn try_write(&self, table: &Table, write: Write) -> Result<Attempt<Written<Applied>>> {
        Ok(match self.deliver(table, write, 0).await? {
            Delivery::Done { applied, server } => Attempt::Done(Written { reply: applied, server }),
            Delivery::Stale => Attempt::Stale,
        })
    }
}

/// Turns a `KeyUnavailable` error into the retryable error `unavailable`, and leaves other errors unchanged. The
/// encryption key may just not have reached this node yet, so the client should retry. `KeyUnavailable` has a 4xx
/// status, on which log shippers drop their rows instead.
pub(crate) fn as_passing(error: Error) -> Error {
    if error.code == ErrorCode::KeyUnavailable { Error::unavailable(error.message) } else { error }
}

/// Whether a stale cached table could have caused the error.
fn may_be_stale_table(error: &Error) -> bool {
    use ErrorCode::{InvalidRequest, InvalidRows, KeyUnavailable, StreamNotFound};
    matches!(error.code, InvalidRows | InvalidRequest | StreamNotFound | KeyUnavailable)
}
