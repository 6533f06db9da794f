//! Runs one statement in a task of its own, which waits whenever the connection has not taken its last rows.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{SchemaRef, UInt64Type};
use async_trait::async_trait;
use bytes::Bytes;
use eddyline_api::wire::QueryStats;
use eddyline_api::{Error, Result};
use eddyline_formats::postgres::CopyFormat;
use eddyline_service::{Caller, CopyInput, QueryId, Request, ResultSink, Service, Session};
use tokio::sync::{Mutex, mpsc};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::rows::{Chunk, Column, Encoding};

/// As over HTTP, so that the same dashboards and alerts cover both protocols.
pub const OPERATION: &str = "query";
const CHUNK_BYTES: usize = 128 << 10;
const ROWS_PER_WRITE: usize = 1_024;

pub enum Event {
    /// Comes before any rows.
    Columns(Vec<Column>),
    Rows(Chunk),
    /// The statement waits for the data of a COPY, with this many columns.
    WantsData(CopyFormat, usize),
    /// With the number of rows that a statement without a result has changed.
    Done(u64),
}

/// Dropping it cancels the statement.
pub struct Running {
    events: mpsc::Receiver<Event>,
    task: AbortOnDropHandle<Result<u64>>,
    /// Takes the data of a COPY, and then `None`.
    pub data: mpsc::Sender<Result<Option<Bytes>>>,
}

impl Running {
    /// `encoding` is `None` for a statement whose result is only a count.
    pub fn start(
        service: Arc<Service>,
        caller: Caller,
        id: QueryId,
        mut request: Request,
        encoding: Option<Encoding>,
        copies: bool,
    ) -> Self {
        let ((sender, events), (data, input)) = (mpsc::channel(1), mpsc::channel(4));
        if copies {
            request.copy_input = Some(Arc::new(Input { events: sender.clone(), data: input.into() }));
        }
        let session = request.session.clone();
        let sink = Sink {
            encoding,
            session,
            events: sender,
            columns: Vec::new(),
            chunk: Chunk::default(),
            has_sent: false,
            count: 0,
        };
        let running = async move {
            // The last rows go out after the query has ended, so that it holds nothing while a slow client reads them.
            let mut sink = service.query(&caller, id, request, sink).await?;
            sink.send().await.map(|()| sink.count)
        };
        let span = tracing::error_span!("request", operation = OPERATION, query = %id);
        Self { events, task: AbortOnDropHandle::new(tokio::spawn(running.instrument(span))), data }
    }

    /// Safe to cancel. Must not be called after an error or `Done`.
    pub async fn next(&mut self) -> Result<Event> {
        match self.events.recv().await {
            Some(event) => Ok(event),
            None => (&mut self.task).await?.map(Event::Done),
        }
    }
}

struct Sink {
    encoding: Option<Encoding>,
    session: Arc<Session>,
    events: mpsc::Sender<Event>,
    columns: Vec<Column>,
    chunk: Chunk,
    has_sent: bool,
    count: u64,
}

fn gone<T>(_: T) -> Error {
    Error::unavailable("the client has gone")
}

impl Sink {
    async fn send(&mut self) -> Result<()> {
        if self.encoding.is_some() && !std::mem::replace(&mut self.has_sent, true) {
            self.events.send(Event::Columns(self.columns.clone())).await.map_err(gone)?;
        }
        if !self.chunk.ends.is_empty() {
            self.events.send(Event::Rows(std::mem::take(&mut self.chunk))).await.map_err(gone)?;
        }
        Ok(())
    }
}

#[async_trait]
impl ResultSink for Sink {
    fn begin(&mut self, schema: &SchemaRef) -> Result<()> {
        self.chunk = Chunk::default();
        self.columns = self.encoding.as_ref().map(|it| it.columns(schema)).transpose()?.unwrap_or_default();
        Ok(())
    }

    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let Some(encoding) = self.encoding.clone() else {
            let counts = batch.columns().first().and_then(|column| column.as_primitive_opt::<UInt64Type>());
            self.count = counts.map_or(0, |counts| counts.values().iter().sum());
            return Ok(());
        };
        for start in (0..batch.num_rows()).step_by(ROWS_PER_WRITE) {
            let rows = batch.slice(start, ROWS_PER_WRITE.min(batch.num_rows() - start));
            let is_first = !self.has_sent && self.chunk.ends.is_empty();
            encoding.write(&self.columns, &rows, self.session.zone(), is_first, &mut self.chunk)?;
            if self.chunk.bytes.len() >= CHUNK_BYTES {
                self.send().await?;
            }
        }
        Ok(())
    }

    async fn finish(&mut self, _: &QueryStats) -> Result<()> {
        Ok(())
    }

    fn has_sent(&self) -> bool {
        self.has_sent
    }
}

struct Input {
    events: mpsc::Sender<Event>,
    data: Mutex<mpsc::Receiver<Result<Option<Bytes>>>>,
}

#[async_trait]
impl CopyInput for Input {
    async fn begin(&self, format: &CopyFormat, columns: usize) {
        _ = self.events.send(Event::WantsData(format.clone(), columns)).await;
    }

    async fn next(&self) -> Result<Option<Bytes>> {
        self.data.lock().await.recv().await.ok_or_else(|| gone(()))?
    }
}
