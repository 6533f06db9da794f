//! The request and reply bodies of the HTTP API. Unknown keys are an error in a request, and are ignored in a reply.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Period, SettingOverrides, Settings};

/// The maximum length of a stream's checkpoint.
pub const MAX_CHECKPOINT_BYTES: usize = 1_024;
/// The response header that gives the URL of the server that owns the stream.
pub const OWNER_HEADER: &str = "eddyline-owner";
/// The response header that gives a query's id.
pub const QUERY_ID_HEADER: &str = "eddyline-query-id";
/// The words with which a node refuses to start on the catalog of another cluster.
#[doc(hidden)]
pub const CATALOG_IN_USE: &str = "the catalog is in use by another cluster";

/// A format for rows, in appends and in query results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Ndjson,
    Csv,
    Arrow,
    Parquet,
}

impl Format {
    pub const ALL: [Self; 5] = [Self::Json, Self::Ndjson, Self::Csv, Self::Arrow, Self::Parquet];

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Ndjson => "application/x-ndjson",
            Self::Csv => "text/csv",
            Self::Arrow => "application/vnd.apache.arrow.stream",
            Self::Parquet => "application/vnd.apache.parquet",
        }
    }

    /// Parses a `Content-Type` header, or one item of an `Accept` header.
    pub fn from_media_type(header: &str) -> Option<Self> {
        let media_type: mime::Mime = header.trim().parse().ok()?;
        Self::ALL.into_iter().find(|format| format.media_type() == media_type.essence_str())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ErrorReply {
    pub error: Error,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableInfo {
    pub name: String,
    /// The table's spec: its columns and options. A newer server may include keys that this release does not know, so
    /// the Rust client keeps the spec as raw JSON.
    #[schemars(with = "crate::TableSpec")]
    pub spec: Value,
    pub status: TableStatus,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The version number of the table's columns. It starts at 1, and increases whenever the columns change.
    pub schema_version: u64,
    /// The number of rows that are visible to queries. In a table with a primary key, this may also count replaced and
    /// deleted rows until a background job has processed the latest appends. `count(*)` is exact.
    pub rows: u64,
    /// The stored size, in bytes, of the table's logs, which hold the rows that are not yet converted to Parquet.
    pub wos_bytes: u64,
    /// The stored size, in bytes, of the table's Parquet files and their indexes.
    pub ros_bytes: u64,
    pub ros_files: u64,
    /// The error that prevented reading the table's status, such as a missing encryption key. If it is present, the
    /// counts of rows, bytes and files are unknown, and are reported as 0. It appears only in a list of tables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableList {
    pub tables: Vec<TableInfo>,
}

/// The type of a stream, which determines when its rows become visible to queries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StreamType {
    /// Rows become visible as soon as their append is acknowledged.
    #[default]
    Committed,
    /// Rows become visible when the client flushes the stream up to their offset.
    Buffered,
    /// All rows become visible at once, when the client has finalized the stream and then commits it.
    Pending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StreamState {
    Open,
    Finalized,
    Committed,
    Expired,
}

impl StreamType {
    pub const ALL: [Self; 3] = [Self::Committed, Self::Buffered, Self::Pending];
}

impl StreamState {
    pub const ALL: [Self; 4] = [Self::Open, Self::Finalized, Self::Committed, Self::Expired];
}

impl fmt::Display for StreamType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for StreamState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StreamSpec {
    #[serde(rename = "type")]
    pub stream_type: StreamType,
    /// The stream's time to live: how long it may go without a write before it expires, such as `1d`. An expired stream
    /// takes no more rows, and loses those that were not yet visible. By default, the stream never expires.
    /// A pending stream no longer expires once it has been committed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Period>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StreamInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub stream_type: StreamType,
    pub state: StreamState,
    pub next_offset: u64,
    /// The stream's latest checkpoint, or null if it has none. A checkpoint is text that a client stores with an
    /// append, to record where its source should resume.
    pub checkpoint: Option<String>,
    /// The URL of the server that currently writes the stream, or null while the stream is idle.
    pub server: Option<String>,
    /// The number of the stream's rows that have been made visible to queries, including any that were later deleted.
    pub visible_rows: u64,
    pub ttl: Option<Period>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StreamList {
    pub streams: Vec<StreamInfo>,
}

/// The reply to an append on the default stream, that is, an append that names no stream.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RowsReply {
    pub rows: u64,
    /// The number of invalid rows that were put in the table `{table}_rejected`. Present only if the table's spec has
    /// `badRows: divert`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AppendReply {
    pub offset: u64,
    pub rows: u64,
    pub next_offset: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FlushRequest {
    /// The offset of the last row to make visible.
    pub offset: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct FlushReply {
    /// The offset of the stream's last visible row. It is higher than the requested offset if an earlier flush went
    /// further.
    pub offset: u64,
}

/// The number of rows in the stream that was finalized, or in all the streams that were committed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct RowCount {
    pub rows: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitRequest {
    pub streams: Vec<String>,
}

/// The tables whose specs are managed elsewhere, and which therefore refuse DDL.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Managers {
    /// By the table's name, what manages it, such as `the Table resource prod/logs`.
    pub tables: std::collections::BTreeMap<String, String>,
}

/// A running backup.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct BackupInfo {
    pub id: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QueryRequest {
    pub sql: String,
    /// The values of the `$name` placeholders in `sql`, keyed by name.
    #[serde(default)]
    pub params: Map<String, Value>,
    /// The settings for this query. They override those of the table and the cluster. A `SETTINGS` clause in `sql`
    /// overrides them in turn.
    #[serde(default)]
    pub settings: SettingOverrides,
}

impl From<&str> for QueryRequest {
    fn from(sql: &str) -> Self {
        Self { sql: sql.to_owned(), ..Self::default() }
    }
}

impl QueryRequest {
    /// Whether the statement changes rows or tables, and so may not be safe to repeat.
    pub fn changes_rows(&self) -> bool {
        let verbs = ["insert", "delete", "update", "truncate", "create", "alter", "drop", "undo", "undrop"];
        verbs.iter().any(|word| self.begins_with(word))
    }

    /// Whether the statement begins with `keyword`, in any case and after any comments.
    pub fn begins_with(&self, keyword: &str) -> bool {
        let (mut rest, mut comments) = (self.sql.as_str(), 0_usize);
        while let Some(next) = rest.chars().next().filter(|next| comments > 0 || !next.is_alphabetic()) {
            let length = match rest.as_bytes() {
                [b'/', b'*', ..] => {
                    comments += 1;
                    2
                }
                [b'*', b'/', ..] => {
                    comments = comments.saturating_sub(1);
                    2
                }
                [b'-', b'-', ..] if comments == 0 => rest.find('\n').unwrap_or(rest.len()),
                _ => next.len_utf8(),
            };
            rest = &rest[length..];
        }
        rest.get(..keyword.len()).is_some_and(|word| word.eq_ignore_ascii_case(keyword))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ReadRequest {
    /// The names of the columns to read. Defaults to all columns.
    pub columns: Option<Vec<String>>,
    /// A SQL condition that rows must meet. It may not contain a subquery, or a volatile function such as `random()`.
    pub filter: Option<String>,
    /// The maximum number of parts to split the rows into. Parts can be fetched in parallel. Defaults to 1.
    pub max_parts: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadInfo {
    pub id: String,
    /// The number of parts that the rows were split into. Parts are numbered from 0.
    pub parts: u64,
    /// The time after which the read's parts can no longer be fetched, as an RFC 3339 timestamp.
    pub expires_at: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct QueryReply {
    pub columns: Vec<ResultColumn>,
    pub rows: Vec<Map<String, Value>>,
    pub stats: QueryStats,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResultColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub column_type: String,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueryStats {
    pub elapsed_ms: f64,
    /// The number of rows that the query's scans examined.
    pub rows_read: u64,
    /// The number of stored bytes that the query read, including indexes. Bytes that came from a cache count too.
    pub bytes_read: u64,
    pub store_requests: u64,
    /// The query's peak memory use, in bytes. It covers only the server that received the query.
    pub peak_memory_bytes: u64,
    /// The rows that each layer ruled out. Like the two figures below, it covers only that server.
    #[serde(default)]
    pub skipped_rows: SkippedRows,
    /// The part of `bytesRead` that Top-N scans fetched for the winning rows alone.
    #[serde(default)]
    pub lazy_bytes_read: u64,
    /// The rest of those columns' size in the tables' files.
    #[serde(default)]
    pub lazy_bytes_avoided: u64,
}

/// The layers are those of `EXPLAIN ANALYZE`.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SkippedRows {
    pub file_zones: u64,
    pub row_group_zones: u64,
    pub granule_zones: u64,
    pub bloom: u64,
    pub text_index: u64,
    pub projection: u64,
    pub condition_cache: u64,
    pub masks: u64,
    pub prewhere: u64,
    pub top_n: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct KillReply {
    /// Whether this request stopped the query. False if the query had already ended.
    pub killed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SettingsReply {
    /// A hash of the config file that the node is using. Nodes that use the same file report the same revision.
    pub revision: String,
    pub settings: Settings,
    /// The source of each setting's value, keyed by the setting's name: `default`, `cluster` or `table`.
    pub sources: BTreeMap<String, String>,
    /// The error that prevented the node from loading its latest config file, if any. The node then keeps using its
    /// earlier settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthReply {
    /// Why the node cannot use the catalog, or null if it can.
    pub catalog_error: Option<String>,
    /// Why the node cannot use the store, or null if it can.
    pub store_error: Option<String>,
    /// A hash of the token file that the node is using, or null if it has none.
    pub tokens_revision: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInfo {
    pub nodes: Vec<NodeInfo>,
    /// The size of the compaction backlog: the stored bytes of log data and Parquet files that are waiting for a
    /// compaction job, or are being processed by one.
    pub backlog_bytes: u64,
    /// The age of the compaction backlog, in seconds: how long the oldest log data that is ready for conversion to
    /// Parquet has been waiting.
    pub backlog_age_seconds: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    pub url: String,
    /// Whether streams can be assigned to this node. False for compaction workers, query servers, and servers that are
    /// shutting down.
    pub takes_streams: bool,
    /// The node's append throughput, in bytes per second, over about the last second. It counts the decoded (in-memory)
    /// size of the rows that the node stored.
    pub bytes_per_second: u64,
    /// The number of streams that are assigned to this node.
    pub streams: u64,
    /// The mean number of queries that ran or waited on the node, over about the last second.
    #[serde(default)]
    pub running_queries: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VerifyReply {
    pub files: u64,
    pub fragments: u64,
    /// The number of rows found in the table's logs and files, including those that queries do not see.
    pub rows_stored: u64,
    /// The number of rows that were deleted, expired, replaced by a newer version, or discarded with their stream.
    pub rows_removed: u64,
    pub rows_acknowledged: u64,
    /// Descriptions of the problems found. If there are many, only the first ones are listed. Empty if the table is
    /// intact.
    pub problems: Vec<String>,
    /// The paths of files that each hold a write left unfinished by a crash. Recovery set these writes aside, so their
    /// rows are not in the table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub torn_entries: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_known_behind_comments() {
        for (sql, changes_rows) in [
            ("\u{feff} delete from t", true),
            ("-- select\n/* a /* b */ c */ UPDATE t SET a = 1", true),
            ("/* delete */ SELECT 1", false),
            ("EXPLAIN DELETE FROM t", false),
            ("/* é", false),
        ] {
            assert_eq!(QueryRequest::from(sql).changes_rows(), changes_rows, "{sql}");
        }
    }
}
