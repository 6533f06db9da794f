//! The routes of bulk reads.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use eddyline_api::wire::{ReadInfo, ReadRequest};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_ingest::View;
use eddyline_query::Engine;
use eddyline_storage::Meter;

use super::{Call, json, results};

const LIFETIME: Duration = Duration::from_secs(6 * 3_600);
const WHOLE_NUMBER: &str = "a whole number, 0 or more";

pub async fn open(call: Call) -> Result<Response> {
    let (request, node): (ReadRequest, _) = (call.json().await?, call.node.clone());
    let (_pin, opened_at) = (node.membership.pin(), node.catalog.now().await?);
    let view = node.streams.view(call.table(), &Meter::default()).await?;
    // Planning needs the stack of a query thread. It shows now what would fail every part.
    let checking = call.node.query_threads.spawn(async move {
        let read = Engine::define_read(&request, &view, opened_at)?;
        node.engine.start_part(&read, view, 0, 0, &node.settings(), Arc::default()).await.map(|_| read)
    });
    let (read, expires_at) = (checking.await??, opened_at + LIFETIME.as_millis() as u64);
    let id = call.node.catalog.open_read(&read, expires_at).await?;
    let expires_at = chrono::DateTime::from_timestamp_millis(expires_at.cast_signed()).unwrap_or_default();
    json(ReadInfo {
        id,
        parts: read.parts,
        expires_at: expires_at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true),
    })
}

pub async fn part(call: Call) -> Result<Response> {
    let part = call.parsed("part", WHOLE_NUMBER)?.unwrap_or_default();
    let (offset, node) = (call.parsed("offset", WHOLE_NUMBER)?.unwrap_or_default(), call.node.clone());
    let (pin, table) = (node.membership.pin(), node.streams.table(call.table()).await?);
    let read = node.catalog.read(&table, id(&call)?).await?;
    let read =
        read.ok_or_else(|| Error::new(ErrorCode::ReadExpired, "the read has expired or was closed; open another"))?;
    let (view, sql) = (View::of_read(&read, pin), format!("/* part {part} of a read */ {}", read.sql));
    let start =
        |settings, meter| async move { node.engine.start_part(&read, view, part, offset, &settings, meter).await };
    results::answer(&call, &sql, start).await
}

pub async fn close(call: Call) -> Result<Response> {
    call.node.catalog.close_read(call.node.streams.table(call.table()).await?.id, id(&call)?).await?;
    json(serde_json::Map::new())
}

fn id(call: &Call) -> Result<&str> {
    let id = call.value("id").filter(|id| id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    id.ok_or_else(|| Error::invalid_request("that is not the id of a read"))
}
