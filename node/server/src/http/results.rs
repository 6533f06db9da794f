//! Running a query on the query threads, and streaming its result.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eddyline_api::wire::{ErrorReply, Format};
use eddyline_api::{Error, ErrorCode, Result, Settings};
use eddyline_query::Execution;
use eddyline_storage::Meter;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Call;
use super::formats::ResultWriter;
use crate::node::Node;
use crate::query_log::Logged;

/// A result is sent in parts of this size. One that fails within the first still gets its error's status.
const PART_BYTES: usize = 1 << 20;
/// The end of each part is held back for the next, so that a result that fails never stops at the end of a row or
/// of an Arrow message, where a reader could take it for complete.
const HELD_BACK_BYTES: usize = 2;
const ROWS_PER_WRITE: usize = 1_024;
const WAIT_FOR_SLOT: Duration = Duration::from_secs(10);

enum Part {
    More(Bytes),
    Last(Bytes),
}

fn accepted_format(accept: Option<&str>) -> Result<Format> {
    let weight = |item: &str| item.split_once(";q=").and_then(|(_, weight)| weight.parse().ok()).unwrap_or(1.0_f32);
    let accept = accept.filter(|accept| !accept.trim().is_empty()).unwrap_or("*/*").replace(' ', "");
    let mut items: Vec<_> = accept.split(',').filter(|item| weight(item) > 0.0).collect();
    items.sort_by(|left, right| weight(right).total_cmp(&weight(left)));
    let named = items.iter().find_map(|item| Format::from_media_type(item));
    let any = items.iter().any(|item| item.starts_with("*/*") || item.starts_with("application/*"));
    named.or(any.then_some(Format::Json)).ok_or_else(|| {
        Error::invalid_request(format!("Accept takes one of {}", Format::ALL.map(Format::media_type).join(", ")))
    })
}

/// `start` is given the cluster's settings. `sql` is what `system.queries` shows.
pub async fn answer<F>(call: &Call, sql: &str, start: impl FnOnce(Settings, Arc<Meter>) -> F) -> Result<Response>
where
    F: Future<Output = Result<Execution>> + Send + 'static,
{
    let (node, format, meter) = (call.node.clone(), accepted_format(call.header(ACCEPT))?, Arc::<Meter>::default());
    let mut logged = node.queries.begin(call.caller.name(), sql, meter.clone());
    let (starting, (sender, mut parts)) = (start(node.settings(), meter), mpsc::channel(1));
    let task = AbortOnDropHandle::new(call.node.query_threads.spawn(async move {
        let last = produce(&node, starting, format, &sender, &mut logged).await;
        // Before the reply ends, so that a client's next query finds this one finished.
        if last != Err(client_left()) {
            logged.end(last.as_ref().err());
        }
        sender.send(Part::Last(last?)).await.map_err(|_| client_left())
    }));
    let content_type = [(CONTENT_TYPE, format.media_type())];
    let first = match parts.recv().await {
        Some(Part::Last(whole)) => return Ok((content_type, whole).into_response()),
        Some(Part::More(first)) => first,
        None => return Err(cause(task).await),
    };
    let rest = stream::unfold(Some((parts, task)), move |running| async move {
        let (mut parts, task) = running?;
        Some(match parts.recv().await {
            Some(Part::More(bytes)) => (vec![Ok(bytes)], Some((parts, task))),
            Some(Part::Last(bytes)) => (vec![Ok(bytes)], None),
            None => (break_off(cause(task).await, format), None),
        })
    });
    // The pause lets what was written go out before an error closes the connection.
    let rest = rest.flat_map(stream::iter).then(|part| async {
        tokio::task::yield_now().await;
        part
    });
    Ok((content_type, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
}

async fn cause(task: AbortOnDropHandle<Result<()>>) -> Error {
    task.await
        .unwrap_or_else(|panic| Err(panic.into()))
        .err()
        .unwrap_or_else(|| Error::internal("the result has no end"))
}

fn break_off(error: Error, format: Format) -> Vec<Result<Bytes>> {
    tracing::warn!(%error, "a query failed after its result had begun");
    let reply = serde_json::to_string(&ErrorReply { error: error.clone() }).unwrap_or_default();
    let notice = matches!(format, Format::Json | Format::Ndjson).then(|| Ok(format!("\n{reply}\n").into()));
    notice.into_iter().chain([Err(error)]).collect()
}

fn client_left() -> Error {
    Error::unavailable("the client left")
}

/// Returns the last part.
async fn produce(
    node: &Node,
    starting: impl Future<Output = Result<Execution>>,
    format: Format,
    sender: &mpsc::Sender<Part>,
    logged: &mut Logged,
) -> Result<Bytes> {
    let slot = tokio::time::timeout(WAIT_FOR_SLOT, node.query_slots.acquire()).await;
    let _slot = slot.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many queries; retry"))?;
    let mut execution = starting.await?;
    let (mut writer, mut unsent) = (ResultWriter::new(format, &execution.schema)?, Vec::new());
    while let Some(batch) = execution.next_batch().await? {
        for start in (0..batch.num_rows()).step_by(ROWS_PER_WRITE) {
            writer.write(batch.slice(start, ROWS_PER_WRITE.min(batch.num_rows() - start)), &mut unsent).await?;
            if unsent.len() >= PART_BYTES {
                let held_back = unsent.split_off(unsent.len() - HELD_BACK_BYTES);
                let sending = sender.send(Part::More(std::mem::replace(&mut unsent, held_back).into()));
                execution.deadline.bound(sending).await?.map_err(|_| client_left())?;
            }
        }
    }
    writer.flush(&mut unsent).await?;
    let stats = execution.stats();
    logged.peak_memory_bytes = Some(stats.peak_memory_bytes);
    writer.finish(&stats, &mut unsent)?;
    Ok(unsent.into())
}
