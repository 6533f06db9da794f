//! Handlers for the requests of `eddyline backup`.

use axum::response::{IntoResponse, Response};
use eddyline_api::Result;

use super::call::Call;
use super::json;

pub async fn begin(call: Call) -> Result<Response> {
    json(call.service.begin_backup(&call.caller).await?)
}

pub async fn contents(call: Call) -> Result<Response> {
    Ok(call.service.backup_contents(&call.caller, id(&call)).await?.into_response())
}

pub async fn object(call: Call) -> Result<Response> {
    let name = call.value("name").unwrap_or_default();
    Ok(call.service.backup_object(&call.caller, id(&call), name).await?.into_response())
}

pub async fn end(call: Call) -> Result<Response> {
    call.service.end_backup(&call.caller, id(&call)).await?;
    json(serde_json::Map::new())
}

fn id(call: &Call) -> &str {
    call.value("id").unwrap_or_default()
}
