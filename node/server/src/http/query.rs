//! `POST /v1/query`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use axum::response::Response;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, ErrorCode, Result, Rights, from_json};
use eddyline_compaction::Change;
use eddyline_ingest::View;
use eddyline_query::Tables;
use eddyline_storage::Meter;

use super::{Call, results};
use crate::access::Caller;
use crate::node::Node;
use crate::system_tables;

struct CallersTables {
    node: Arc<Node>,
    caller: Caller,
    /// Set once the query has been spread over the servers, which it is only once.
    was_spread: Arc<AtomicBool>,
}

#[async_trait]
impl Tables for CallersTables {
    async fn view(&self, name: &str, meter: &Meter) -> Result<View> {
        self.caller.check(Rights::Read, Some(name))?;
        self.node.streams.view(name, meter).await
    }

    async fn names(&self) -> Result<Vec<String>> {
        self.node.table_names(&self.caller).await
    }

    async fn system_table(&self, name: &str) -> Result<RecordBatch> {
        system_tables::rows(&self.node, &self.caller, name).await
    }

    fn may_spread(&self) -> bool {
        !self.was_spread.swap(true, Relaxed)
    }

    async fn begin_change(&self, name: &str) -> Result<Change> {
        self.caller.check(Rights::Write, Some(name))?;
        let table = self.node.streams.table(name).await?;
        self.node.streams.seal_where(|streamlet| streamlet.table == table.id).await?;
        self.node.optimizer.begin_change(&table).await
    }
}

pub async fn run(call: Call) -> Result<Response> {
    let body = call.small_body().await?;
    let request = match str::from_utf8(&body).map_err(|_| Error::invalid_request("the query is not UTF-8"))? {
        text if text.trim_start_matches('\u{feff}').trim_start().starts_with('{') => from_json(&body)?,
        text => QueryRequest::from(text),
    };
    let slot = request.changes_rows().then(|| call.node.change_slots.try_acquire()).transpose();
    let _slot = slot.map_err(|_| Error::new(ErrorCode::Overloaded, "the node is running too many changes; retry"))?;
    let was_spread = Arc::default();
    match answer(&call, &request, &was_spread).await {
        // Objects that were collected under a node that was paused look like damage. Real damage shows again.
        Err(error) if error.code == ErrorCode::DataDamaged => answer(&call, &request, &was_spread).await,
        Err(error) if error.code == ErrorCode::Unavailable && was_spread.load(Relaxed) => {
            tracing::info!(%error, "running a query again, on this server alone");
            answer(&call, &request, &was_spread).await
        }
        outcome => outcome,
    }
}

async fn answer(call: &Call, request: &QueryRequest, was_spread: &Arc<AtomicBool>) -> Result<Response> {
    let tables = CallersTables { node: call.node.clone(), caller: call.caller.clone(), was_spread: was_spread.clone() };
    let own = request.clone();
    let start = |settings, meter| async move { tables.node.engine.start(&own, &settings, &tables, meter).await };
    results::answer(call, &request.sql, start).await
}
