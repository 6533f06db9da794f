//! Routes about the node itself, and those that nodes call on each other.

use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use axum::response::{IntoResponse, Response};
use eddyline_api::wire::{ClusterInfo, NodeInfo, SettingsReply};
use eddyline_api::{Error, Result, Rights, SettingOverrides, Settings};
use eddyline_catalog::{Server, StreamletId};
use eddyline_ingest::{LogLength, Peers};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::{Call, json};

pub async fn health(_: Call) -> Result<Response> {
    Ok("ok\n".into_response())
}

/// A node that cannot reach the catalog stays ready: its open streams still take rows, and no other node would do
/// better.
pub async fn readiness(call: Call) -> Result<Response> {
    if call.node.stopping.is_cancelled() {
        Err(Error::unavailable("the node is shutting down"))
    } else {
        health(call).await
    }
}

pub async fn metrics(_: Call) -> Result<Response> {
    let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather()).map_err(Error::internal)?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

pub async fn settings(call: Call) -> Result<Response> {
    call.caller.check(Rights::Read, call.value("table"))?;
    let table = match call.value("table") {
        Some(name) => call.node.streams.table(name).await?.definition.spec.settings.clone(),
        None => SettingOverrides::default(),
    };
    let config = call.node.config.get();
    let source = |name: &str| match (table.contains(name), config.settings.contains(name)) {
        (true, _) => "table",
        (_, true) => "cluster",
        _ => "default",
    };
    json(SettingsReply {
        revision: config.revision.clone(),
        settings: Settings::default().with(&config.settings).with(&table),
        sources: Settings::NAMES.iter().map(|name| (name.to_string(), source(name).to_owned())).collect(),
        error: call.node.config.error(),
    })
}

pub async fn cluster(call: Call) -> Result<Response> {
    let catalog = &call.node.catalog;
    let describe = |Server { url, takes_streams, bytes_per_second, streams, .. }| NodeInfo {
        url,
        takes_streams,
        bytes_per_second,
        streams,
    };
    let nodes = catalog.live_servers(call.node.membership.timeout).await?.into_iter().map(describe).collect();
    let (backlog_bytes, age) = catalog.total_backlog().await?;
    json(ClusterInfo { nodes, backlog_bytes, backlog_age_seconds: age.as_secs() })
}

fn streamlet(call: &Call) -> Result<StreamletId> {
    Ok(StreamletId(call.parsed("id", "a number")?.unwrap_or_default()))
}

pub async fn log_length(call: Call) -> Result<Response> {
    json(LogLength { entries: call.node.storage.log.length(streamlet(&call)?).await })
}

pub async fn seal_log(call: Call) -> Result<Response> {
    call.node.streams.seal_own(streamlet(&call)?).await;
    json(serde_json::Map::new())
}

pub async fn queries(call: Call) -> Result<Response> {
    json(call.node.queries.records())
}

pub async fn run_tasks(mut call: Call) -> Result<Response> {
    let upgrade =
        call.head.extensions.remove::<OnUpgrade>().filter(|_| call.header(UPGRADE) == Some(Peers::TASKS_PROTOCOL));
    let upgrade =
        upgrade.ok_or_else(|| Error::invalid_request(format!("this node speaks {}", Peers::TASKS_PROTOCOL)))?;
    let node = call.node.clone();
    call.node.query_threads.spawn(async move {
        if let Ok(connection) = upgrade.await {
            node.engine.serve_tasks(TokioIo::new(connection)).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, Peers::TASKS_PROTOCOL)]).into_response())
}
