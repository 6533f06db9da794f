//! Elasticsearch's bulk API, and the probes that shippers send before they use it.

use std::collections::BTreeMap;
use std::time::Instant;

use axum::response::{IntoResponse, Response};
use eddyline_api::{Error, ErrorCode, Result, check_table_name, fold_case};
use eddyline_formats::decode::logs::bulk::{self, Action, Item};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::call::Call;
use super::{failure_head, json};

pub const ROOT: &str = "/v1/elastic";
/// Shippers choose their requests by this version.
const VERSION: &str = "8.17.0";
const MAX_TABLES: usize = 100;
const CONCURRENT_APPENDS: usize = 8;

pub async fn info(call: Call) -> Result<Response> {
    let version = json!({"number": VERSION, "build_flavor": "default"});
    json(json!({"name": call.service.config().url, "cluster_name": "eddyline", "version": version}))
}

pub async fn health(_: Call) -> Result<Response> {
    json(json!({"cluster_name": "eddyline", "status": "green", "timed_out": false}))
}

pub async fn license(_: Call) -> Result<Response> {
    json(json!({"license": {"type": "basic", "status": "active"}}))
}

pub async fn features(_: Call) -> Result<Response> {
    json(json!({"features": {"ilm": {"available": false, "enabled": false}}}))
}

/// A table needs no template. Saying that it exists keeps a shipper from sending its own.
pub async fn template(_: Call) -> Result<Response> {
    json(json!({"acknowledged": true}))
}

pub async fn bulk(call: Call) -> Result<Response> {
    let started = Instant::now();
    let (body, _memory) = call.plain_body(call.service.admit_body(&call.caller)?).await?;
    let items = tokio::task::spawn_blocking(move || bulk::items(&body)).await??;
    let index_of = |item: &Item| item.index.as_deref().or(call.value("index")).unwrap_or_default().to_owned();

    // The errors by the item's position, and the positions of the other items by table.
    let (mut errors, mut tables) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (position, item) in items.iter().enumerate() {
        match table_of(item.action, &index_of(item)) {
            Ok(table) => tables.entry(table).or_default().push(position),
            Err(error) => drop(errors.insert(position, error)),
        }
    }
    if tables.len() > MAX_TABLES {
        return Err(Error::too_large("the number of indexes", MAX_TABLES as u64, "send fewer at a time"));
    }
    // A retry repeats the whole request, so a table that is known to refuse must do so before the others are written.
    for table in tables.keys() {
        if let Some(error) = call.service.admit_append(&call.caller, table).err().filter(Error::is_retryable) {
            return Err(error);
        }
    }
    let append = |(table, positions): (String, Vec<usize>)| {
        let (call, own) = (&call, Vec::from_iter(positions.iter().map(|position| items[*position].clone())));
        let appending = async move {
            call.service.append_logs(&call.caller, &table, own, call.service.admit_append(&call.caller, &table)?).await
        };
        async move { (positions, appending.await) }
    };
    let outcomes: Vec<_> = stream::iter(tables).map(append).buffer_unordered(CONCURRENT_APPENDS).collect().await;
    // Some shippers retry only whole requests. Repeats are the lesser evil, since delivery is at least once.
    if let Some(error) = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).find(|it| it.is_retryable())
    {
        return Err(error.clone());
    }
    for (positions, outcome) in outcomes {
        match outcome {
            Ok(bad) => errors.extend(bad.into_iter().map(|row| {
                let column = row.column.map(|name| format!("{name}: ")).unwrap_or_default();
                (positions[row.row as usize], Error::new(ErrorCode::InvalidRows, column + &row.message))
            })),
            Err(error) => errors.extend(positions.into_iter().map(|position| (position, error.clone()))),
        }
    }
    let describe = |(position, item): (usize, &Item)| {
        let mut outcome = match errors.get(&position) {
            Some(error) => json!({"status": error.code.http_status(), "error": cause(error)}),
            None => json!({"status": 201, "result": "created"}),
        };
        (outcome["_index"], outcome["_id"]) = (index_of(item).into(), item.id.as_deref().unwrap_or_default().into());
        json!({format!("{:?}", item.action).to_lowercase(): outcome}).to_string()
    };
    let (took, items) =
        (started.elapsed().as_millis(), Vec::from_iter(items.iter().enumerate().map(describe)).join(","));
    let reply = format!(r#"{{"took":{took},"errors":{},"items":[{items}]}}"#, !errors.is_empty());
    Ok(([("content-type", "application/json")], reply).into_response())
}

fn table_of(action: Action, index: &str) -> Result<String> {
    let table = fold_case(&index.replace(['-', '.'], "_"));
    match action {
        Action::Update | Action::Delete => Err(Error::invalid_request("only index and create are supported")),
        _ if index.is_empty() => Err(Error::invalid_request("neither the action nor the URL names an index")),
        _ => check_table_name(&table).map(|()| table),
    }
}

fn cause(error: &Error) -> Value {
    let kind = match error.code {
        ErrorCode::InvalidRows => "document_parsing_exception",
        ErrorCode::InvalidRequest => "illegal_argument_exception",
        ErrorCode::Unauthenticated | ErrorCode::Forbidden => "security_exception",
        code => code.name(),
    };
    json!({"type": kind, "reason": error.message})
}

/// Gives a failure Elasticsearch's form, and every reply the header without which its clients refuse it.
pub fn finish(outcome: Result<Response>) -> Response {
    let response = outcome.unwrap_or_else(|error| {
        let body = json!({"error": cause(&error), "status": error.code.http_status()});
        (failure_head(&error, "Basic realm=\"eddyline\""), axum::Json(body)).into_response()
    });
    ([("x-elastic-product", "Elasticsearch")], response).into_response()
}
