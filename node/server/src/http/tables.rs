//! Routes that manage tables and streams.

use axum::response::Response;
use eddyline_api::wire::TableInfo;
use eddyline_api::wire::{CommitRequest, StreamList, TableList, TableStatus};
use eddyline_api::{BadRows, Error, ErrorCode, Result, Rights, TableSpec};
use eddyline_catalog::Table;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Call, json};

pub async fn list(call: Call) -> Result<Response> {
    let names = call.node.table_names(&call.caller).await?;
    let streams = &call.node.streams;
    let describe = |name: String| async move {
        match streams.table_info(&name).await {
            Err(error) if error.code == ErrorCode::TableNotFound => Ok(None),
            Err(error) if error.code == ErrorCode::DataDamaged => {
                without_figures(&*streams.table(&name).await?, Some(error)).map(Some)
            }
            outcome => outcome.map(Some),
        }
    };
    let tables: Vec<_> = stream::iter(names).map(describe).buffered(8).try_collect().await?;
    json(TableList { tables: tables.into_iter().flatten().collect() })
}

pub async fn put(call: Call) -> Result<Response> {
    let spec: TableSpec = call.json().await?;
    if spec.input.bad_rows == BadRows::Divert {
        call.caller.check(Rights::Admin, Some(&eddyline_ingest::rejected_table_name(call.table())))?;
    }
    call.node.streams.put_table(call.table(), spec).await?;
    get(call).await
}

pub async fn get(call: Call) -> Result<Response> {
    json(call.node.streams.table_info(call.table()).await?)
}

pub async fn delete(call: Call) -> Result<Response> {
    json(without_figures(&call.node.streams.drop_table(call.table()).await?, None)?)
}

fn without_figures(table: &Table, error: Option<Error>) -> Result<TableInfo> {
    let spec = serde_json::to_value(&table.definition.spec).map_err(Error::internal)?;
    let (schema_version, error) = (table.definition.schema_version, error.map(|error| error.message));
    Ok(TableInfo {
        name: table.name.clone(),
        spec,
        status: TableStatus { schema_version, error, ..TableStatus::default() },
    })
}

pub async fn optimize(call: Call) -> Result<Response> {
    let table = call.node.streams.table(call.table()).await?;
    call.node.streams.seal_where(|streamlet| streamlet.table == table.id).await?;
    call.node.optimizer.optimize(&table).await?;
    get(call).await
}

/// Seals first, so that every row acknowledged before the call is covered.
pub async fn verify(call: Call) -> Result<Response> {
    let table = call.node.streams.table(call.table()).await?;
    let damaged_log = match call.node.streams.seal_where(|streamlet| streamlet.table == table.id).await {
        Err(error) if error.code == ErrorCode::DataDamaged => Some(error.message),
        outcome => outcome.map(|()| None)?,
    };
    let mut found = call.node.optimizer.verify(&table).await?;
    found.problems.extend(damaged_log);
    json(found)
}

pub async fn list_streams(call: Call) -> Result<Response> {
    json(StreamList { streams: call.node.streams.streams(call.table()).await? })
}

pub async fn put_stream(call: Call) -> Result<Response> {
    json(call.node.streams.put_stream(call.table(), call.stream(), call.json().await?).await?)
}

pub async fn get_stream(call: Call) -> Result<Response> {
    json(call.node.streams.stream(call.table(), call.stream()).await?)
}

pub async fn delete_stream(call: Call) -> Result<Response> {
    let last_state = call.node.streams.stream(call.table(), call.stream()).await?;
    call.node.streams.delete_stream(call.table(), call.stream()).await?;
    json(last_state)
}

pub async fn commit(call: Call) -> Result<Response> {
    let CommitRequest { streams } = call.json().await?;
    json(call.node.streams.commit(call.table(), streams).await?)
}
