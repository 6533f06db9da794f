//! Adds the rows of one statement, all or none.
//!
//! A few rows are one append to the default stream, which is atomic. More rows go through a pending stream of their
//! own, in appends of a bounded size, and its commit makes them visible. If the node dies, the stream expires.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use async_trait::async_trait;
use eddyline_api::wire::{StreamSpec, StreamType};
use eddyline_api::{Cause, Error, ErrorCode, Period, Result, TableSpec, sqlstate};
use eddyline_catalog::TableId;
use eddyline_formats::batch_bytes;
use eddyline_query::Insertion;
use eddyline_storage::Meter;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::access::Caller;
use crate::{AppendOptions, Service};

const APPEND_BYTES: u64 = 2 << 20;
const STREAM_TTL: Period = Period::from_millis(3_600_000);
/// How long one step waits for back-pressure or a passing fault to end.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What the steps that run on the main threads share.
struct Target {
    service: Arc<Service>,
    caller: Caller,
    table: String,
    stream: String,
}

pub struct Inserter {
    target: Arc<Target>,
    /// The spec of the table, while that is still to be created. It is created as late as possible.
    new: Option<TableSpec>,
    created: Option<TableId>,
    unsent: Vec<RecordBatch>,
    /// The rows in the stream, once there is one.
    streamed_rows: Option<u64>,
}

impl Inserter {
    pub fn new(service: Arc<Service>, caller: Caller, table: &str, new: Option<TableSpec>) -> Self {
        let stream = format!("insert-{}", Uuid::new_v4());
        let target = Arc::new(Target { service, caller, table: table.to_owned(), stream });
        Self { target, new, created: None, unsent: Vec::new(), streamed_rows: None }
    }

    async fn on_main_threads<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        step: impl FnOnce(Arc<Target>) -> F,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.target.service.main_threads.spawn(step(self.target.clone()))).await?
    }

    /// Creates the table if that is still to do, and takes the unsent rows.
    async fn take_rows(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(spec) = self.new.take() {
            let create = |it: Arc<Target>| async move { it.service.create_table(&it.caller, &it.table, &spec).await };
            self.created = Some(self.on_main_threads(create).await?);
        }
        let batches = std::mem::take(&mut self.unsent);
        batches.first().map(|first| concat_batches(first.schema_ref(), &batches).map_err(Error::internal)).transpose()
    }

    async fn stream_rows(&mut self) -> Result<()> {
        let Some(rows) = self.take_rows().await? else { return Ok(()) };
        let offset = self.streamed_rows.unwrap_or(0);
        self.streamed_rows = Some(offset + rows.num_rows() as u64);
        self.on_main_threads(|target| async move { retrying(|| target.append_at(offset, &rows)).await }).await
    }
}

#[async_trait]
impl Insertion for Inserter {
    async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        let step = (rows.num_rows() as u64 * APPEND_BYTES / batch_bytes(&rows).max(1)).max(1) as usize;
        for start in (0..rows.num_rows()).step_by(step) {
            self.unsent.push(rows.slice(start, step.min(rows.num_rows() - start)));
            // Each batch has buffers of its own, however few its rows.
            let overhead = (self.unsent.len() * rows.num_columns()) as u64 * 256;
            if overhead + self.unsent.iter().map(batch_bytes).sum::<u64>() >= APPEND_BYTES {
                self.stream_rows().await?;
            }
        }
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        let outcome = if self.streamed_rows.is_some() {
            self.stream_rows().await?;
            self.on_main_threads(|target| async move { target.commit().await }).await
        } else if let Some(rows) = self.take_rows().await? {
            self.on_main_threads(|target| async move { target.append(None, &rows).await }).await
        } else {
            Ok(())
        };
        match outcome {
            Err(error) if error.code == ErrorCode::Unavailable => {
                self.created = None;
                Err(error
                    .within("all or none of the rows were stored")
                    .caused_by(Cause::Sql(sqlstate::OUTCOME_UNKNOWN)))
            }
            outcome => outcome.inspect(|()| self.created = None),
        }
    }
}

/// Deletes the stream, which discards its rows unless they were committed, and a table that was created in vain.
impl Drop for Inserter {
    fn drop(&mut self) {
        let (target, has_stream, created) = (self.target.clone(), self.streamed_rows.is_some(), self.created);
        if has_stream || created.is_some() {
            self.target.service.main_threads.spawn(async move {
                if let Err(error) = target.clean_up(has_stream, created).await {
                    tracing::warn!(table = target.table, %error, "cannot clean up after a statement's rows");
                }
            });
        }
    }
}

impl Target {
    async fn append(&self, offset: Option<u64>, rows: &RecordBatch) -> Result<()> {
        let memory = self.service.admit_append(&self.caller, &self.table)?;
        let (names, options) =
            ((&*self.table, offset.map(|_| &*self.stream)), AppendOptions { offset, ..Default::default() });
        self.service.append_whole(&self.caller, names, Arc::new(rows.clone()), memory, options).await.map(drop)
    }

    /// Safe to repeat.
    async fn append_at(&self, offset: u64, rows: &RecordBatch) -> Result<()> {
        if offset == 0 {
            let spec = StreamSpec { stream_type: StreamType::Pending, ttl: Some(STREAM_TTL) };
            self.service.put_stream(&self.caller, &self.table, &self.stream, spec).await?;
        }
        match self.append(Some(offset), rows).await {
            Err(error) if error.expected_offset == Some(offset + rows.num_rows() as u64) => Ok(()),
            outcome => outcome,
        }
    }

    async fn commit(&self) -> Result<()> {
        let Self { service, caller, table, stream } = self;
        retrying(|| service.finalize(caller, table, stream)).await?;
        retrying(|| service.commit(caller, table, vec![stream.clone()])).await.map(drop)
    }

    async fn clean_up(&self, has_stream: bool, created: Option<TableId>) -> Result<()> {
        let Self { service, table, stream, .. } = self;
        if has_stream {
            retrying(|| service.streams.delete_stream(table, stream)).await?;
        }
        let Some(id) = created else { return Ok(()) };
        // Someone else may have begun to write to the table.
        let snapshot = service.tables.snapshot(table, &Meter::default()).await?;
        if snapshot.state.table.id == id && snapshot.rows() == 0 {
            service.catalog.begin_drop(&snapshot.state.table, None).await?;
            service.streams.finish_drop(id).await?;
        }
        Ok(())
    }
}

async fn retrying<T, F: Future<Output = Result<T>>>(step: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match step().await {
            Err(error) if error.is_retryable() && Instant::now() < deadline => tokio::time::sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}
