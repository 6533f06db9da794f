//! Handlers that manage tables and streams.

use axum::response::Response;
use eddyline_api::Result;
use eddyline_api::wire::{CommitRequest, Managers, StreamList, TableList};

use super::call::Call;
use super::json;

pub async fn list(call: Call) -> Result<Response> {
    json(TableList { tables: call.service.list_tables(&call.caller).await? })
}

pub async fn put(call: Call) -> Result<Response> {
    json(call.service.put_table(&call.caller, call.table(), &call.json().await?).await?)
}

pub async fn patch(call: Call) -> Result<Response> {
    let patch = serde_json::Value::Object(call.json().await?);
    json(call.service.patch_table(&call.caller, call.table(), &patch).await?)
}

pub async fn get(call: Call) -> Result<Response> {
    json(call.service.table(&call.caller, call.table()).await?)
}

pub async fn get_spec(call: Call) -> Result<Response> {
    json(call.service.table_spec(&call.caller, call.table()).await?)
}

pub async fn delete(call: Call) -> Result<Response> {
    json(match call.parsed("purge", "true or false")?.unwrap_or(false) {
        true => call.service.purge_table(&call.caller, call.table()).await?,
        false => call.service.drop_table(&call.caller, call.table()).await?,
    })
}

pub async fn put_managers(call: Call) -> Result<Response> {
    let managers: Managers = call.json().await?;
    call.service.set_managers(&call.caller, &managers).await?;
    json(managers)
}

pub async fn optimize(call: Call) -> Result<Response> {
    json(call.service.optimize(&call.caller, call.table()).await?)
}

pub async fn verify(call: Call) -> Result<Response> {
    json(call.service.verify(&call.caller, call.table()).await?)
}

pub async fn list_streams(call: Call) -> Result<Response> {
    json(StreamList { streams: call.service.list_streams(&call.caller, call.table()).await? })
}

pub async fn put_stream(call: Call) -> Result<Response> {
    json(call.service.put_stream(&call.caller, call.table(), call.stream(), call.json().await?).await?)
}

pub async fn get_stream(call: Call) -> Result<Response> {
    json(call.service.stream(&call.caller, call.table(), call.stream()).await?)
}

pub async fn delete_stream(call: Call) -> Result<Response> {
    json(call.service.delete_stream(&call.caller, call.table(), call.stream()).await?)
}

pub async fn commit(call: Call) -> Result<Response> {
    let CommitRequest { streams } = call.json().await?;
    json(call.service.commit(&call.caller, call.table(), streams).await?)
}
