//! Streams a live tail as NDJSON.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eddyline_api::wire::{Format, QueryStats};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_formats::encode::ResultWriter;
use eddyline_service::ResultSink;
use futures::{StreamExt, TryFutureExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::call::Call;
use super::results::{abort_body, cause, flushed_body};

const ROWS_PER_CHUNK: usize = 256;
/// A tail ends if its reader takes no chunk for this long.
const PATIENCE: Duration = Duration::from_secs(10);

struct TailSink(mpsc::Sender<Bytes>);

#[async_trait]
impl ResultSink for TailSink {
    fn begin(&mut self, _: &SchemaRef) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let mut writer = ResultWriter::new(Format::Ndjson, batch.schema_ref())?;
        for start in (0..batch.num_rows()).step_by(ROWS_PER_CHUNK) {
            let mut chunk = Vec::new();
            writer.write(batch.slice(start, ROWS_PER_CHUNK.min(batch.num_rows() - start)), &mut chunk).await?;
            writer.flush(&mut chunk).await?;
            self.0.send_timeout(chunk.into(), PATIENCE).await.map_err(|_| {
                Error::new(ErrorCode::Overloaded, "the tail ends here, since its reader is too slow; narrow the filter")
            })?;
        }
        Ok(())
    }

    async fn finish(&mut self, _: &QueryStats) -> Result<()> {
        Ok(())
    }

    fn has_sent(&self) -> bool {
        true
    }
}

/// The response's head is sent once the tail has begun, so a client that has it misses no later row.
pub async fn follow(call: Call) -> Result<Response> {
    let filter = call.value("filter").filter(|filter| !filter.trim().is_empty()).map(str::to_owned);
    let tail = call.service.open_tail(&call.caller, call.table(), filter).await?;
    let (chunks, mut received) = mpsc::channel(1);
    let running = tail.run(TailSink(chunks)).inspect_err(|error| tracing::info!(%error, "a tail has ended"));
    let task = AbortOnDropHandle::new(tokio::spawn(running.in_current_span()));
    let rows = stream::poll_fn(move |context| received.poll_recv(context)).map(Ok);
    let end = stream::once(async move { stream::iter(abort_body(cause(task).await, Format::Ndjson)) });
    let headers = [
        (CONTENT_TYPE, Format::Ndjson.media_type()),
        (CACHE_CONTROL, "no-store"),
        // Or nginx would hold the rows back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, flushed_body(rows.chain(end.flatten()))).into_response())
}
