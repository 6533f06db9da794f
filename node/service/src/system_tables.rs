//! The diagnostic tables in the `system` schema. Each shows only the rows that the caller has the rights to see.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use arrow::util::display::array_value_to_string;
use eddyline_api::{ColumnType, Error, ErrorCode, Result, fold_case};
use eddyline_catalog::File;
use eddyline_ingest::WithoutKey;
use eddyline_storage::index::Zones;
use eddyline_storage::ros::FileReader;
use eddyline_storage::{Expiry, Layout, Meter, arrow_field};
use serde_json::{Value, json};

use crate::Service;
use crate::access::Caller;
use crate::query_log::QueryRecord;

const TABLES: &str = "name string, rows uint64, log_rows uint64, log_bytes uint64, files uint64, file_bytes uint64, \
                      runs uint64, removed_rows uint64, tombstones uint64, unsettled_rows uint64, error string";
const FILES: &str = "table_name string, id uint64, path string, run uint64, stored_rows uint64, removed_rows uint64, \
                     tombstones uint64, stored_bytes uint64, decoded_bytes uint64, writes uint64, settled bool, \
                     converted_at timestamp, min_key string, max_key string";
const STREAMS: &str = "table_name string, name string, type string, state string, next_offset uint64, \
                       visible_rows uint64, checkpoint string, server string, ttl string";
const QUERIES: &str = "node string, caller string, sql string, state string, started_at timestamp, elapsed_ms float64, \
                       rows_read uint64, bytes_read uint64, store_requests uint64, peak_memory_bytes uint64, error string, \
                       id string";

pub async fn rows(service: &Service, caller: &Caller, name: &str) -> Result<RecordBatch> {
    let (columns, rows) = match fold_case(name).as_str() {
        "tables" => (TABLES, of_each_table(service, caller, |table| describe_table(service, table)).await?),
        "files" => (FILES, of_each_table(service, caller, |table| describe_files(service, table)).await?),
        "streams" => (STREAMS, of_each_table(service, caller, |table| describe_streams(service, table)).await?),
        "queries" => (QUERIES, queries(service, caller).await?),
        _ => {
            let message = format!("there is no system table {name:?}; they are tables, files, streams and queries");
            return Err(Error::new(ErrorCode::TableNotFound, message));
        }
    };
    to_batch(columns, &rows).map_err(Error::internal)
}

fn to_batch(columns: &str, rows: &[Value]) -> anyhow::Result<RecordBatch> {
    let field = |(name, kind): (&str, &str)| kind.parse::<ColumnType>().map(|kind| arrow_field(name, &kind, true));
    let fields =
        columns.split(", ").filter_map(|column| column.split_once(' ')).map(field).collect::<Result<Vec<_>, _>>();
    let schema = Arc::new(Schema::new(fields.map_err(anyhow::Error::msg)?));
    let mut decoder = arrow::json::ReaderBuilder::new(schema.clone()).build_decoder()?;
    decoder.serialize(rows)?;
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema)))
}

async fn of_each_table<F: Future<Output = Result<Vec<Value>>>>(
    service: &Service,
    caller: &Caller,
    describe: impl Fn(String) -> F,
) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    for table in service.table_names(caller).await? {
        match describe(table).await {
            Err(error) if error.code == ErrorCode::TableNotFound => {}
            outcome => rows.extend(outcome?),
        }
    }
    Ok(rows)
}

async fn describe_table(service: &Service, name: String) -> Result<Vec<Value>> {
    let snapshot = match service.tables.snapshot(&name, &Meter::default()).await {
        Err(error) if error.code == ErrorCode::DataDamaged => {
            return Ok(vec![json!({"name": name, "error": error.message})]);
        }
        outcome => outcome?,
    };
    let files = &snapshot.state.files;
    let sum = |count: fn(&File) -> u64| files.iter().map(count).sum::<u64>();
    Ok(vec![json!({
        "name": name,
        "rows": snapshot.rows(),
        "log_rows": snapshot.log_rows(),
        "log_bytes": snapshot.log_bytes(),
        "files": files.len(),
        "file_bytes": sum(|file| file.stored_bytes),
        "runs": files.iter().map(|file| file.run).collect::<HashSet<_>>().len(),
        "removed_rows": sum(|file| file.mask.removed.len()),
        "tombstones": sum(|file| file.mask.tombstones.len()),
        "unsettled_rows": snapshot.unsettled_rows(),
    })])
}

async fn describe_files(service: &Service, name: String) -> Result<Vec<Value>> {
    let state = service.catalog.table_state(&name, None).await?.ok_or_else(|| Error::table_not_found(&name))?;
    // If the table's encryption key is unavailable, list the files without `min_key` and `max_key`.
    let layout = service.storage.layout(&state.table).await.ok();
    let now = service.catalog.now().await?;
    let bounds = |file: &File| {
        let layout = layout.as_ref()?;
        key_bounds(layout, file, &service.storage.files.open_once(layout, file).ok()?, now)
    };
    let describe = |file: &File| {
        let [min_key, max_key] = bounds(file).unwrap_or_default();
        json!({
            "table_name": name,
            "id": file.id,
            "path": eddyline_storage::parquet_path(state.table.id, file.id),
            "run": file.run,
            "stored_rows": file.rows,
            "removed_rows": file.mask.removed.len(),
            "tombstones": file.mask.tombstones.len(),
            "stored_bytes": file.stored_bytes,
            "decoded_bytes": file.decoded_bytes,
            "writes": file.writes,
            "settled": file.settled,
            "converted_at": (file.converted_at > 0).then_some(file.converted_at * 1_000),
            "min_key": min_key,
            "max_key": max_key,
        })
    };
    Ok(state.files.iter().map(describe).collect())
}

/// Returns the file's least and greatest value of the first `clusterBy` column. Either value is left out if it might
/// come from a row that queries must not see: a removed row, an expired row or a tombstone.
fn key_bounds(layout: &Layout, file: &File, reader: &FileReader, now: u64) -> Option<[Option<String>; 2]> {
    if Expiry::of_rows(layout, now).is_some_and(|expiry| reader.has_expired(&expiry).map_or(true, |(some, _)| some)) {
        return None;
    }
    let column = &layout.columns[*layout.cluster_by.first()?];
    let zones = Zones::new(column, [reader.zone(column)].into_iter()).ok()?;
    // In a sorted file, the minimum is in the first row, and the maximum is in the last row before the NULLs.
    let is_sorted = file.sorted_by == layout.sorted_by();
    let last = zones.nulls.iter().next().flatten().and_then(|nulls| file.rows.checked_sub(nulls + 1));
    let is_visible =
        |row: u64| ![&file.mask.removed, &file.mask.tombstones].iter().any(|rows| rows.contains(row as u32));
    let text = |(bound, row): (ArrayRef, Option<u64>)| {
        let is_safe = file.visible_rows() == file.rows || (is_sorted && row.is_some_and(is_visible));
        array_value_to_string(&bound, 0).ok().filter(|_| is_safe && bound.is_valid(0))
    };
    Some([(zones.min, Some(0)), (zones.max, last)].map(text))
}

async fn describe_streams(service: &Service, table: String) -> Result<Vec<Value>> {
    let streams = service.streams.streams(&table, None, WithoutKey::OmitCheckpoints).await?.into_iter().map(|stream| {
        json!({
            "table_name": table,
            "name": stream.name,
            "type": stream.stream_type,
            "state": stream.state,
            "next_offset": stream.next_offset,
            "visible_rows": stream.visible_rows,
            "checkpoint": stream.checkpoint,
            "server": stream.server,
            "ttl": stream.ttl,
        })
    });
    Ok(streams.collect())
}

/// Collects the query logs of all stream servers. A server that does not answer gets one row, in state `unreachable`.
async fn queries(service: &Service, caller: &Caller) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    for (server, records) in service.visible_queries(caller).await? {
        let row = |record| json!(QueryRecord { node: server.url.clone(), caller_tables: None, ..record });
        match records {
            Ok(records) => rows.extend(records.into_iter().map(row)),
            Err(error) => rows.push(json!({"node": server.url, "state": "unreachable", "error": error.message})),
        }
    }
    Ok(rows)
}
