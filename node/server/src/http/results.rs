//! Streams a query's result as an HTTP response.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use axum::body::Body;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eddyline_api::wire::{ErrorReply, Format, QueryStats};
use eddyline_api::{Error, Result};
use eddyline_formats::encode::ResultWriter;
use eddyline_service::ResultSink;
use futures::{Stream, StreamExt, stream};
use mime::{Mime, MimeIter};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::call::Call;

/// A result is sent in chunks of about this size. The status 200 goes out with the first chunk, so a query that fails
/// after that chunk can no longer get an error status.
const CHUNK_BYTES: usize = 1 << 20;
/// How many bytes at the end of each chunk are held back, to be sent with the next chunk. If the query fails midway,
/// the body therefore ends inside a row or an Arrow message, and a reader cannot mistake it for a complete result.
const HELD_BACK_BYTES: usize = 2;
const ROWS_PER_WRITE: usize = 1_024;

enum Chunk {
    More(Bytes),
    Last(Bytes),
}

/// Encodes a result, and passes it to the response in chunks.
pub struct ChunkSink {
    format: Format,
    writer: Option<ResultWriter>,
    unsent: Vec<u8>,
    chunks: mpsc::Sender<Chunk>,
    has_sent: bool,
}

#[async_trait]
impl ResultSink for ChunkSink {
    fn begin(&mut self, schema: &SchemaRef) -> Result<()> {
        self.unsent.clear();
        self.writer = Some(ResultWriter::new(self.format, schema)?);
        Ok(())
    }

    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let writer = self.writer.as_mut().ok_or_else(not_begun)?;
        for start in (0..batch.num_rows()).step_by(ROWS_PER_WRITE) {
            writer.write(batch.slice(start, ROWS_PER_WRITE.min(batch.num_rows() - start)), &mut self.unsent).await?;
            if self.unsent.len() >= CHUNK_BYTES {
                let held_back = self.unsent.split_off(self.unsent.len() - HELD_BACK_BYTES);
                self.has_sent = true;
                send(&self.chunks, Chunk::More(std::mem::replace(&mut self.unsent, held_back).into())).await;
            }
        }
        Ok(())
    }

    async fn finish(&mut self, stats: &QueryStats) -> Result<()> {
        let mut writer = self.writer.take().ok_or_else(not_begun)?;
        writer.flush(&mut self.unsent).await?;
        writer.finish(stats, &mut self.unsent)
    }

    fn has_sent(&self) -> bool {
        self.has_sent
    }
}

fn not_begun() -> Error {
    Error::internal("a result has rows before its columns")
}

/// Passes `chunk` to the response. If the client has disconnected, this never returns. It does not hang for good,
/// because a disconnect drops the response, and that aborts the calling task.
async fn send(chunks: &mpsc::Sender<Chunk>, chunk: Chunk) {
    if chunks.send(chunk).await.is_err() {
        std::future::pending::<()>().await;
    }
}

/// The supported format with the highest `q` in the `Accept` header. The result is JSON if the header is absent or
/// blank, or if it names no supported format but has `*/*` or `application/*`.
fn accepted_format(accept: Option<&str>) -> Result<Format> {
    let weight = |item: &Mime| item.get_param("q").and_then(|weight| weight.as_str().parse().ok()).unwrap_or(1.0_f32);
    let accept = accept.filter(|accept| !accept.trim().is_empty()).unwrap_or("*/*").replace(' ', "");
    let mut items: Vec<_> = MimeIter::new(&accept).flatten().filter(|item| weight(item) > 0.0).collect();
    items.sort_by(|left, right| weight(right).total_cmp(&weight(left)));
    let named = items.iter().find_map(|item| Format::from_media_type(item.essence_str()));
    let takes_any = items.iter().any(|item| matches!(item.essence_str(), "*/*" | "application/*"));
    named.or(takes_any.then_some(Format::Json)).ok_or_else(|| {
        Error::invalid_request(format!("Accept takes one of {}", Format::ALL.map(Format::media_type).join(", ")))
    })
}

/// Runs `query` with a sink, and streams what it writes, in the format that the `Accept` header asks for.
pub async fn respond<F>(call: Call, query: impl FnOnce(Call, ChunkSink) -> F) -> Result<Response>
where
    F: Future<Output = Result<ChunkSink>> + Send + 'static,
{
    let format = accepted_format(call.header(ACCEPT))?;
    let (chunks, mut received) = mpsc::channel(1);
    let running = query(call, ChunkSink { format, writer: None, unsent: Vec::new(), chunks, has_sent: false });
    // Send the last chunk only after the query has ended. A client that has the whole result, and then looks at
    // `system.queries`, must find this query finished.
    let producing = async move {
        let sink = running.await?;
        send(&sink.chunks, Chunk::Last(sink.unsent.into())).await;
        Ok(())
    };
    let task = AbortOnDropHandle::new(tokio::spawn(producing.in_current_span()));
    let content_type = [(CONTENT_TYPE, format.media_type())];
    let first = match received.recv().await {
        Some(Chunk::Last(whole)) => return Ok((content_type, whole).into_response()),
        Some(Chunk::More(first)) => first,
        None => return Err(cause(task).await),
    };
    let rest = stream::unfold(Some((received, task, Span::current())), move |running| async move {
        let (mut received, task, span) = running?;
        Some(match received.recv().await {
            Some(Chunk::More(bytes)) => (vec![Ok(bytes)], Some((received, task, span))),
            Some(Chunk::Last(bytes)) => (vec![Ok(bytes)], None),
            None => {
                let error = cause(task).await;
                tracing::warn!(parent: &span, %error, "a query failed after its result had begun");
                (abort_body(error, format), None)
            }
        })
    });
    Ok((content_type, flushed_body(stream::iter([Ok(first)]).chain(rest.flat_map(stream::iter)))).into_response())
}

/// An `Err` in a body's stream makes hyper close the connection. This yields to the runtime before each item, so that
/// hyper first flushes the bytes that came before the error.
pub fn flushed_body(parts: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Body {
    Body::from_stream(parts.then(|part| async {
        tokio::task::yield_now().await;
        part
    }))
}

pub async fn cause(task: AbortOnDropHandle<Result<()>>) -> Error {
    task.await
        .unwrap_or_else(|panic| Err(panic.into()))
        .err()
        .unwrap_or_else(|| Error::internal("the result has no end"))
}

pub fn abort_body(error: Error, format: Format) -> Vec<Result<Bytes>> {
    let reply = serde_json::to_string(&ErrorReply { error: error.clone() }).unwrap_or_default();
    let notice = matches!(format, Format::Json | Format::Ndjson).then(|| Ok(format!("\n{reply}\n").into()));
    notice.into_iter().chain([Err(error)]).collect()
}
