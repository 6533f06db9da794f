//! Handlers for appends, flushes and finalizes.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use eddyline_api::wire::{FlushRequest, Format, OWNER_HEADER};
use eddyline_api::{Error, Result};
use eddyline_formats::decode::{Body, ReadOptions};
use eddyline_service::{AppendOptions, Reservation, Written};
use mime::Mime;
use serde::Serialize;

use super::call::Call;

pub async fn append(call: Call) -> Result<Response> {
    let (rows, memory) = body(&call).await?;
    call.service.append(&call.caller, call.table(), rows, memory).await.map(respond)
}

pub async fn append_to_stream(call: Call) -> Result<Response> {
    let options = AppendOptions {
        offset: call.parsed("offset", "a whole number, 0 or more")?,
        checkpoint: call.value("checkpoint").map(str::to_owned),
        pipelined: call.parsed("pipelined", "true or false")?.unwrap_or(false),
    };
    let (rows, memory) = body(&call).await?;
    call.service.append_to_stream(&call.caller, (call.table(), call.stream()), rows, memory, options).await.map(respond)
}

pub async fn flush(call: Call) -> Result<Response> {
    let FlushRequest { offset } = call.json().await?;
    call.service.flush(&call.caller, call.table(), call.stream(), offset).await.map(respond)
}

pub async fn finalize(call: Call) -> Result<Response> {
    if !call.json::<serde_json::Map<_, _>>().await?.is_empty() {
        return Err(Error::invalid_request("finalize takes no body"));
    }
    call.service.finalize(&call.caller, call.table(), call.stream()).await.map(respond)
}

fn respond(Written { reply, server }: Written<impl Serialize>) -> Response {
    ([(OWNER_HEADER, server)], axum::Json(reply)).into_response()
}

async fn body(call: &Call) -> Result<(Arc<Body>, Reservation)> {
    let content_type = call.header(CONTENT_TYPE).and_then(|header| header.parse::<Mime>().ok());
    let format = content_type.as_ref().and_then(|media_type| Format::from_media_type(media_type.essence_str()));
    let mut options = ReadOptions::of_format(format);
    if let Some(charset) = content_type.as_ref().and_then(|media_type| media_type.get_param(mime::CHARSET)) {
        options.set("encoding", charset.as_str())?;
    }
    for name in ReadOptions::NAMES {
        call.value(name).map(|value| options.set(name, value)).transpose()?;
    }
    options.compression = call.compression()?;
    let max_bytes = call.service.config().max_body_bytes;
    let mut memory = call.service.admit_append(&call.caller, call.table())?;
    let bytes = call.rows_body(max_bytes, &mut memory).await?;
    Ok((Arc::new(Body { bytes, options, max_bytes }), memory))
}
