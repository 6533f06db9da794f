//! Appends, flushes and finalizes, from the request to the writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arrow::array::RecordBatch;
use bytes::Bytes;
use eddyline_api::wire::{AppendReply, FlushReply, Format, MAX_CHECKPOINT_BYTES, RowCount, RowsReply};
use eddyline_api::{BadRows, Error, ErrorCode, Result};
use eddyline_catalog::{Stream, Table};
use eddyline_storage::{ROW_OVERHEAD_BYTES, batch_bytes};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::input::{self, Decoder, ReadOptions, Rejected, Source};
use crate::metrics::METRICS;
use crate::routing::{MAX_ATTEMPTS, Route, Routed, keeps_changing};
use crate::tables::rejected_table_name;
use crate::writer::{Change, Outcome, Writer, check_repeat, total_rows};
use crate::{Reservation, StreamServer};

/// How long a pipelined append waits for those that were sent before it.
const PIPELINE_WAIT: Duration = Duration::from_secs(2);
/// Rows may grow to this many times the largest body when they are decoded.
const MAX_GROWTH: u64 = 4;

/// Rows as they were sent, perhaps compressed.
#[derive(Clone)]
pub struct Body {
    pub bytes: Bytes,
    options: ReadOptions,
    /// What the request held before any decoding.
    reserved_bytes: u64,
    /// Covers the bytes, and grows with what is made of them.
    reservation: Arc<Mutex<Reservation>>,
}

impl Body {
    pub fn new(bytes: Bytes, options: ReadOptions, reservation: Reservation) -> Self {
        Self { bytes, options, reserved_bytes: reservation.bytes(), reservation: Arc::new(Mutex::new(reservation)) }
    }
}

#[derive(Debug, Clone, Default)]
pub struct AppendOptions {
    pub offset: Option<u64>,
    pub checkpoint: Option<String>,
    /// The appends before this one may still be on their way.
    pub pipelined: bool,
}

#[derive(Default)]
struct Decoded {
    batches: Vec<RecordBatch>,
    rejected: Vec<Rejected>,
}

/// Whether the error may come from a cached table being out of date.
fn blames_table(error: &Error) -> bool {
    use ErrorCode::{InvalidRequest, InvalidRows, KeyUnavailable, StreamNotFound};
    matches!(error.code, InvalidRows | InvalidRequest | StreamNotFound | KeyUnavailable)
}

fn decode(table: &Table, body: &Body, divert: bool, max_body_bytes: u64) -> Result<Decoded> {
    let (mut reservation, max_bytes) =
        (body.reservation.lock(), max_body_bytes.saturating_mul(MAX_GROWTH).min(1 << 30));
    let too_large = |what, limit| Error::too_large(what, limit, "send fewer rows at a time");
    let held = body.reserved_bytes;
    reservation.resize(held)?;
    let plain =
        input::decompress(body.bytes.clone(), body.options.compression, |bytes| match bytes > max_body_bytes {
            true => Err(too_large("the decompressed body", max_body_bytes)),
            false => reservation.resize(held + bytes),
        })?;
    let (held, mut options) = (reservation.bytes(), body.options.clone());
    loop {
        let mut decoder =
            Decoder::new(Source::Bytes(plain.clone()), &options, &table.definition.spec, divert, max_bytes)?;
        let (mut decoded, mut bytes, mut rows) = (Decoded::default(), 0, 0);
        let mut read_all = || {
            while let Some((batch, rejected)) = decoder.next_batch()? {
                bytes += batch_bytes(&batch) + rejected.iter().map(|row| row.raw.len() as u64 + 256).sum::<u64>();
                rows += batch.num_rows() as u64;
                if bytes + rows * ROW_OVERHEAD_BYTES > max_bytes {
                    return Err(too_large("the decoded size of the rows", max_bytes));
                }
                reservation.resize(held + bytes)?;
                decoded.batches.push(batch);
                decoded.rejected.extend(rejected);
            }
            Ok(())
        };
        let outcome = read_all();
        match decoder.learned_date_order() {
            Some(order) => options.date_order = Some(order),
            None => return outcome.map(|()| decoded),
        }
    }
}

impl StreamServer {
    /// Appends to the default stream.
    pub async fn append(&self, name: &str, body: &Body) -> Result<Routed<RowsReply>> {
        let has_diverted = &AtomicBool::new(false);
        self.with_table(name, |table, is_fresh| async move {
            match self.other_writer(&table).await? {
                Some(writer) => Ok(Some(Routed::Elsewhere(writer))),
                None => Ok(self.try_append(table, is_fresh, body, has_diverted).await?.map(Routed::Done)),
            }
        })
        .await
    }

    pub async fn append_to(
        &self,
        name: &str,
        stream: &str,
        body: Body,
        options: AppendOptions,
    ) -> Result<Routed<AppendReply>> {
        if options.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.len() > MAX_CHECKPOINT_BYTES) {
            return Err(Error::too_large("the checkpoint", MAX_CHECKPOINT_BYTES as u64, "store a shorter position"));
        }
        let change = |table: Arc<Table>| async {
            let batches = self.decode(table, &body, false).await?.batches;
            Ok(Change::Append { batches, offset: options.offset, checkpoint: options.checkpoint.clone() })
        };
        let reply = |Outcome { offset, position }| AppendReply {
            offset,
            rows: position.next_offset - offset,
            next_offset: position.next_offset,
        };
        self.change(name, stream, options.pipelined, change, reply).await
    }

    pub async fn flush(&self, name: &str, stream: &str, offset: u64) -> Result<Routed<FlushReply>> {
        let reply = |outcome: Outcome| FlushReply { offset: outcome.position.flushed_rows - 1 };
        self.change(name, stream, false, |_| async { Ok(Change::Flush(offset)) }, reply).await
    }

    pub async fn finalize(&self, name: &str, stream: &str) -> Result<Routed<RowCount>> {
        let reply = |outcome: Outcome| RowCount { rows: outcome.offset };
        self.change(name, stream, false, |_| async { Ok(Change::Finalize) }, reply).await
    }

    /// Runs `attempt` with the cached table, and then with the catalog's until it gives an outcome.
    async fn with_table<T, F>(&self, name: &str, attempt: impl Fn(Arc<Table>, bool) -> F) -> Result<T>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        let mut cached = self.tables.get(&eddyline_api::fold_case(name));
        for _ in 0..MAX_ATTEMPTS {
            let is_fresh = cached.is_none();
            let table = match cached.take() {
                Some(table) => table,
                None => self.table(name).await?,
            };
            match attempt(table.clone(), is_fresh).await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if !is_fresh && blames_table(&error) && self.table(name).await? != table => {}
                Err(error) => return Err(error),
            }
        }
        Err(keeps_changing())
    }

    async fn decode(&self, table: Arc<Table>, body: &Body, divert: bool) -> Result<Decoded> {
        let (body, max_body_bytes) = (body.clone(), self.options.max_body_bytes);
        tokio::task::spawn_blocking(move || decode(&table, &body, divert, max_body_bytes)).await?
    }

    async fn try_append(
        &self,
        table: Arc<Table>,
        is_fresh: bool,
        body: &Body,
        has_diverted: &AtomicBool,
    ) -> Result<Option<RowsReply>> {
        let divert = table.definition.spec.input.bad_rows == BadRows::Divert;
        let decoded = self.decode(table.clone(), body, divert).await?;
        let (rows, rejected) = (total_rows(&decoded.batches), decoded.rejected.len() as u64);
        // Without a write to the table itself, nothing would show that the spec is out of date.
        if rows == 0 && !is_fresh {
            return Ok(None);
        }
        if rejected > 0 && !has_diverted.load(Relaxed) {
            // Bad rows go first: if their table refuses them for good, a resend must not double the good ones.
            if rows > 0 && self.writer(&table, None).await?.is_none() {
                return Ok(None);
            }
            let stored = self.store_rejected(&table, &decoded.rejected, body).await;
            stored.map_err(|error| error.within("cannot store the bad rows"))?;
            has_diverted.store(true, Relaxed);
            METRICS.rejected_rows.inc_by(rejected);
        }
        if rows > 0 && !self.write_default(&table, decoded.batches).await? {
            return Ok(None);
        }
        Ok(Some(RowsReply { rows, rejected: divert.then_some(rejected) }))
    }

    /// Returns false if nothing was stored because `table` is out of date.
    async fn write_default(&self, table: &Table, batches: Vec<RecordBatch>) -> Result<bool> {
        let Some(writer) = self.writer(table, None).await? else { return Ok(false) };
        Ok(writer.submit(None, Change::Append { batches, offset: None, checkpoint: None }).await?.is_some())
    }

    async fn store_rejected(&self, table: &Table, rejected: &[Rejected], original: &Body) -> Result<()> {
        let at = chrono::Utc::now().to_rfc3339();
        let row = |Rejected { error, raw }: &Rejected| {
            serde_json::json!({"at": at, "reason": error.message, "column": error.column, "raw": raw}).to_string()
                + "\n"
        };
        let options = ReadOptions::of_format(Some(Format::Ndjson));
        let (bytes, reserved_bytes) =
            (rejected.iter().map(row).collect::<String>().into(), original.reservation.lock().bytes());
        let body = Body { bytes, options, reserved_bytes, ..original.clone() };
        let is_secret = table.definition.spec.encryption.is_some();
        let attempt = |table: Arc<Table>, _| {
            let body = &body;
            async move {
                if is_secret && table.definition.spec.encryption.is_none() {
                    return Err(Error::invalid_request(format!(
                        "the table {:?} is not encrypted; drop it",
                        table.name
                    )));
                }
                let batches = self.decode(table.clone(), body, false).await?.batches;
                Ok(self.write_default(&table, batches).await?.then_some(()))
            }
        };
        let name = rejected_table_name(&table.name);
        match self.with_table(&name, attempt).await {
            Err(error) if error.code == ErrorCode::TableNotFound => {
                self.put_rejected_table(&table.name, &table.definition.spec).await?
            }
            outcome => return outcome,
        }
        self.with_table(&name, attempt).await
    }

    async fn change<T, F>(
        &self,
        name: &str,
        stream: &str,
        pipelined: bool,
        change: impl Fn(Arc<Table>) -> F,
        reply: impl Fn(Outcome) -> T,
    ) -> Result<Routed<T>>
    where
        F: Future<Output = Result<Change>>,
    {
        let (change, reply) = (&change, &reply);
        self.with_table(name, |table, is_fresh| async move {
            let outcome = match self.route(&table, stream).await? {
                Route::Stale => None,
                Route::Elsewhere(owner) => return Ok(Some(Routed::Elsewhere(owner))),
                Route::Ended(_) if !is_fresh => None,
                Route::Ended(stream) => Some(check_repeat(&stream, change(table).await?)?),
                Route::Here(writer, stream) => submit(&writer, stream, change(table).await?, pipelined).await?,
            };
            Ok(outcome.map(reply).map(Routed::Done))
        })
        .await
    }
}

/// Submits the change, and again while it is `pipelined` and has overtaken the appends before it.
async fn submit(writer: &Writer, stream: Arc<Stream>, change: Change, pipelined: bool) -> Result<Option<Outcome>> {
    let deadline = Instant::now() + PIPELINE_WAIT;
    loop {
        let mut entries = writer.entries_written();
        let outcome = writer.submit(Some(stream.clone()), change.clone()).await;
        let is_early = outcome.as_ref().is_err_and(|error| error.code == ErrorCode::OffsetOutOfRange);
        if !(pipelined && is_early)
            || Instant::now() > deadline
            || tokio::time::timeout_at(deadline, entries.changed()).await.is_err()
        {
            return outcome;
        }
    }
}
