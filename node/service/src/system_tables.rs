//! The tables that describe the others. Each shows only the rows that the caller has the rights to see.
//!
//! This file has the schema `system`. [`information`] and [`pg_catalog`] present the same [`relations`] as PostgreSQL
//! would, as far as its clients need.

mod information;
mod pg_catalog;
mod relations;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::util::display::array_value_to_string;
use eddyline_api::{ColumnType, Error, ErrorCode, Result};
use eddyline_catalog::File;
use eddyline_ingest::WithoutKey;
use eddyline_query::{Schema, Session, default_text};
use eddyline_storage::index::Zones;
use eddyline_storage::ros::FileReader;
use eddyline_storage::{Expiry, Layout, Meter, arrow_field};
use relations::Relation;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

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
const COLUMNS: &str = "table_name string, name string, position uint64, type string, nullable bool, default string, \
                       stored_bytes uint64";
const MUTATIONS: &str = "id string, table_name string, caller string, sql string, rows uint64, finished_at timestamp, \
                         undo_until timestamp";
const SYSTEM: [(&str, &str); 6] = [
    ("columns", COLUMNS),
    ("files", FILES),
    ("mutations", MUTATIONS),
    ("queries", QUERIES),
    ("streams", STREAMS),
    ("tables", TABLES),
];

/// The system tables as one statement sees them.
pub struct SystemTables<'a> {
    service: &'a Service,
    caller: &'a Caller,
    session: &'a Session,
    relations: OnceCell<Vec<Relation>>,
}

impl<'a> SystemTables<'a> {
    pub fn new(service: &'a Service, caller: &'a Caller, session: &'a Session) -> Self {
        Self { service, caller, session, relations: OnceCell::new() }
    }

    /// `name` is in lower case.
    pub async fn rows(&self, schema: Schema, name: &str) -> Result<RecordBatch> {
        let Self { service, caller, .. } = *self;
        let tables: &[_] = match schema {
            Schema::System => &SYSTEM,
            Schema::Information => &information::TABLES,
            Schema::PgCatalog => &pg_catalog::TABLES,
        };
        let Some((_, columns)) = tables.iter().find(|(known, _)| *known == name) else {
            let names = Vec::from_iter(tables.iter().map(|(name, _)| *name)).join(", ");
            let message = format!("there is no table {name:?} in {}; it has {names}", schema.name());
            return Err(Error::new(ErrorCode::TableNotFound, message));
        };
        let relations = || self.relations.get_or_try_init(|| relations::visible(service, caller, &SYSTEM));
        let rows = match (schema, name) {
            (Schema::System, "tables") => {
                of_each_table(service, caller, |table| describe_table(service, table)).await?
            }
            (Schema::System, "files") => of_each_table(service, caller, |table| describe_files(service, table)).await?,
            (Schema::System, "columns") => of_each_table(service, caller, |it| describe_columns(service, it)).await?,
            (Schema::System, "streams") => of_each_table(service, caller, |it| describe_streams(service, it)).await?,
            (Schema::System, "mutations") => service.describe_mutations(caller).await?,
            (Schema::System, _) => queries(service, caller).await?,
            (Schema::Information, _) => information::rows(name, relations().await?),
            (Schema::PgCatalog, "pg_settings") => {
                let settings = self.session.all(&service.settings.get().settings).into_iter();
                settings.map(|(name, setting)| json!({"name": name, "setting": setting})).collect()
            }
            (Schema::PgCatalog, _) => pg_catalog::rows(name, relations().await?),
        };
        to_batch(columns, rows).map_err(Error::internal)
    }
}

/// Reads `name type, name type default, …`. A default is JSON, and is the value in every row that lacks the column.
fn parse_columns(columns: &str) -> anyhow::Result<Vec<(&str, ColumnType, Option<Value>)>> {
    let mut parsed = Vec::new();
    for column in columns.split(", ") {
        let (mut words, fault) = (column.splitn(3, ' '), || anyhow::anyhow!("{column:?} has no type"));
        let (name, column_type) = words.next().zip(words.next()).ok_or_else(fault)?;
        let default = words.next().map(serde_json::from_str).transpose()?;
        parsed.push((name, column_type.parse().map_err(anyhow::Error::msg)?, default));
    }
    Ok(parsed)
}

fn to_batch(columns: &str, mut rows: Vec<Value>) -> anyhow::Result<RecordBatch> {
    let mut fields = Vec::new();
    for (name, column_type, default) in parse_columns(columns)? {
        fields.push(arrow_field(name, &column_type, true));
        for (row, default) in rows.iter_mut().filter_map(Value::as_object_mut).zip(default.iter().cycle()) {
            row.entry(name).or_insert_with(|| default.clone());
        }
    }
    let schema = Arc::new(arrow::datatypes::Schema::new(fields));
    let mut decoder = arrow::json::ReaderBuilder::new(schema.clone()).build_decoder()?;
    decoder.serialize(&rows)?;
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

/// A column's bytes include those of its hints. They are NULL if the table's key is unavailable.
async fn describe_columns(service: &Service, name: String) -> Result<Vec<Value>> {
    let state = service.catalog.table_state(&name, None).await?.ok_or_else(|| Error::table_not_found(&name))?;
    let table = service.storage.keys.decrypted(state.table.clone()).await.unwrap_or_else(|_| state.table.clone());
    let sizes = |layout: Arc<Layout>| {
        let mut sizes = vec![0; layout.columns.len()];
        let hints = layout.hints().map(|(column, source, _)| (column, source));
        let stored = Vec::from_iter((0..sizes.len()).map(|column| (column, column)).chain(hints));
        for file in state.files.iter() {
            let reader = service.storage.files.open_once(&layout, file).ok()?;
            for (column, owner) in stored.iter().map(|(column, owner)| (&layout.file_columns[*column], *owner)) {
                sizes[owner] += if reader.has(column) { reader.stored_bytes(column) } else { 0 };
            }
        }
        Some(sizes)
    };
    let sizes = service.storage.layout(&state.table).await.ok().and_then(sizes);
    let describe = |(position, column): (usize, &eddyline_api::ColumnSpec)| {
        json!({
            "table_name": name,
            "name": column.name,
            "position": position + 1,
            "type": column.column_type,
            "nullable": column.nullable && !table.definition.spec.key_and_version().contains(&position),
            "default": default_text(column),
            "stored_bytes": sizes.as_ref().map(|sizes| sizes[position]),
        })
    };
    Ok(table.definition.spec.columns.iter().enumerate().map(describe).collect())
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
