//! Handlers for health, readiness, metrics, settings and cluster status.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use eddyline_api::{Error, Result};

use super::call::Call;
use super::json;

pub async fn health(_: Call) -> Result<Response> {
    Ok("ok\n".into_response())
}

/// Fails only during shutdown. A node that cannot reach the catalog stays ready: its open streams still take rows, and
/// the other nodes probably cannot reach the catalog either.
pub async fn readiness(call: Call) -> Result<Response> {
    if call.service.is_stopping() { Err(Error::unavailable("the node is shutting down")) } else { health(call).await }
}

pub async fn metrics(_: Call) -> Result<Response> {
    let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).map_err(Error::internal)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

pub async fn settings(call: Call) -> Result<Response> {
    json(call.service.settings(&call.caller, call.value("table")).await?)
}

pub async fn cluster(call: Call) -> Result<Response> {
    json(call.service.cluster(&call.caller).await?)
}

pub async fn canary(call: Call) -> Result<Response> {
    json(call.service.canary(&call.caller)?)
}

pub async fn dependencies(call: Call) -> Result<Response> {
    json(call.service.health(&call.caller).await?)
}
