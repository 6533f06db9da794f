//! OTLP logs over HTTP.

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use eddyline_api::{Error, Result, check_table_name};
use eddyline_formats::decode::logs::otlp::{Encoding, Request};
use mime::Mime;

use super::call::Call;
use super::failure_head;

const DEFAULT_TABLE: &str = "otel_logs";
const TABLE_HEADER: HeaderName = HeaderName::from_static("eddyline-table");

pub async fn export(call: Call) -> Result<Response> {
    let named = call.head.headers.get(TABLE_HEADER).map(|name| String::from_utf8_lossy(name.as_bytes()));
    let table = named.as_deref().unwrap_or(DEFAULT_TABLE);
    check_table_name(table)?;
    let encoding = encoding(&call.head.headers)
        .ok_or_else(|| Error::invalid_request("Content-Type takes application/x-protobuf or application/json"))?;
    let (body, memory) = call.plain_body(call.service.admit_append(&call.caller, table)?).await?;
    let errors = call.service.append_logs(&call.caller, table, Request { body, encoding }, memory).await?;
    let rejected = errors.first().map(|first| (errors.len(), format!("see the table {table}_rejected; {first}")));
    Ok(([(CONTENT_TYPE, encoding.media_type())], encoding.reply(rejected)).into_response())
}

pub fn encoding(headers: &HeaderMap) -> Option<Encoding> {
    match headers.get(CONTENT_TYPE)?.to_str().ok()?.parse::<Mime>().ok()?.essence_str() {
        "application/x-protobuf" | "application/protobuf" => Some(Encoding::Protobuf),
        "application/json" => Some(Encoding::Json),
        _ => None,
    }
}

pub fn failure(error: Error, encoding: Option<Encoding>) -> Response {
    let (head, encoding) = (failure_head(&error, "Bearer"), encoding.unwrap_or(Encoding::Json));
    (head, [(CONTENT_TYPE, encoding.media_type())], encoding.status(error.message)).into_response()
}
