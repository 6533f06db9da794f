//! Handlers for SQL queries and bulk reads.

use axum::response::Response;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Result, decode_text, from_json};

use super::call::Call;
use super::{json, results};

const WHOLE_NUMBER: &str = "a whole number, 0 or more";

pub async fn run(call: Call) -> Result<Response> {
    let body = call.small_body().await?;
    let text = decode_text(&body)?;
    let request = if text.trim_start().starts_with('{') { from_json(&body)? } else { QueryRequest::from(&*text) };
    results::respond(call, |call, sink| async move {
        call.service.query(&call.caller, call.query_id, request.into(), sink).await
    })
    .await
}

pub async fn kill(call: Call) -> Result<Response> {
    json(call.service.kill_query(&call.caller, call.value("id").unwrap_or_default()).await?)
}

pub async fn open_read(call: Call) -> Result<Response> {
    json(call.service.open_read(&call.caller, call.table(), call.json().await?).await?)
}

pub async fn read_part(call: Call) -> Result<Response> {
    let part = call.parsed("part", WHOLE_NUMBER)?.unwrap_or_default();
    let offset = call.parsed("offset", WHOLE_NUMBER)?.unwrap_or_default();
    results::respond(call, |call, sink| async move {
        call.service.read_part(&call.caller, call.query_id, (call.table(), read_id(&call)), part, offset, sink).await
    })
    .await
}

pub async fn close_read(call: Call) -> Result<Response> {
    call.service.close_read(&call.caller, call.table(), read_id(&call)).await?;
    json(serde_json::Map::new())
}

fn read_id(call: &Call) -> &str {
    call.value("id").unwrap_or_default()
}
