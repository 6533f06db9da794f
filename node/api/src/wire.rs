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
    /// The table's spec. It is kept as raw JSON, since a later release may add keys that `TableSpec` would refuse.
    #[schemars(with = "crate::TableSpec")]
    pub spec: Value,
    pub status: TableStatus,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// Starts at 1 and grows with each change to the columns.
    pub schema_version: u64,
    /// How many rows a query sees. With a primary key, the count may include replaced rows and deleted keys until the
    /// new rows are settled.
    pub rows: u64,
    /// The stored size of the table's logs, which hold the rows that are not yet converted to Parquet.
    pub wos_bytes: u64,
    /// The stored size of the Parquet files and their indexes.
    pub ros_bytes: u64,
    pub ros_files: u64,
    /// Why the table's row and byte counts are unknown. Only a list of tables sets this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableList {
    pub tables: Vec<TableInfo>,
}

/// When a stream's rows become visible.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StreamType {
    /// As soon as they are acknowledged.
    #[default]
    Committed,
    /// When they are flushed.
    Buffered,
    /// When the finalized stream is committed.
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
    /// The stream expires once nothing was written to it for this long. Without it, never.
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
    /// The checkpoint of the latest append that carried one.
    pub checkpoint: Option<String>,
    /// The URL of the server that writes the stream; null while the stream is idle.
    pub server: Option<String>,
    /// How many of the stream's rows a query sees.
    pub visible_rows: u64,
    pub ttl: Option<Period>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StreamList {
    pub streams: Vec<StreamInfo>,
}

/// The reply to an append on the default stream.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RowsReply {
    pub rows: u64,
    /// The rows that went to `{table}_rejected`; present under `badRows: divert`.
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
    /// The offset of the last visible row. It is higher than the one requested if an earlier flush went further.
    pub offset: u64,
}

/// The reply to a finalize or a commit.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct RowCount {
    pub rows: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitRequest {
    pub streams: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QueryRequest {
    pub sql: String,
    /// Values for the `$name` placeholders.
    #[serde(default)]
    pub params: Map<String, Value>,
    /// Settings for this query. A `SETTINGS` clause in `sql` overrides them.
    #[serde(default)]
    pub settings: SettingOverrides,
}

impl From<&str> for QueryRequest {
    fn from(sql: &str) -> Self {
        Self { sql: sql.to_owned(), ..Self::default() }
    }
}

impl QueryRequest {
    /// Whether the statement is a DELETE or an UPDATE, which may not be safe to repeat.
    pub fn changes_rows(&self) -> bool {
        self.begins_with("delete") || self.begins_with("update")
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
    /// The columns to read; all of them by default.
    pub columns: Option<Vec<String>>,
    /// A SQL condition that rows must meet. It may not contain a subquery, or a volatile function such as `random()`.
    pub filter: Option<String>,
    /// The most parts to cut the read into; 1 by default.
    pub max_parts: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadInfo {
    pub id: String,
    /// How many parts there are, numbered from 0.
    pub parts: u64,
    /// When the read expires, as an RFC 3339 timestamp.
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
    /// The rows that scans looked at.
    pub rows_read: u64,
    /// The stored bytes that the query needed, indexes included, whether or not a cache had them.
    pub bytes_read: u64,
    pub store_requests: u64,
    /// The most memory that the query had allocated at one time, on the server that received it.
    pub peak_memory_bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct KillReply {
    /// False if the query had ended already.
    pub killed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SettingsReply {
    /// A digest of the config file in force; equal on nodes that have the same file.
    pub revision: String,
    pub settings: Settings,
    /// Where each setting's value comes from: `default`, `cluster` or `table`.
    pub sources: BTreeMap<String, String>,
    /// Why the node could not load its latest config file. The earlier settings stay in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInfo {
    pub nodes: Vec<NodeInfo>,
    /// The stored size of the fragments and files that wait for a worker or are being worked on.
    pub backlog_bytes: u64,
    /// How long the oldest fragment that can be converted has waited.
    pub backlog_age_seconds: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    pub url: String,
    /// False for compaction workers, and for servers that are shutting down.
    pub takes_streams: bool,
    /// The decoded size of the rows that the node made durable in about the last second.
    pub bytes_per_second: u64,
    /// How many streams are placed on it.
    pub streams: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VerifyReply {
    pub files: u64,
    pub fragments: u64,
    /// How many stored rows were read, including those that queries do not see.
    pub rows_stored: u64,
    /// Rows that were deleted, expired, replaced by a newer version, or discarded with their stream.
    pub rows_removed: u64,
    pub rows_acknowledged: u64,
    /// The problems found, or the first of them if there are many. Empty if the table is intact.
    pub problems: Vec<String>,
    /// The files in which crash recovery set aside an unfinished write. Their rows are not in the table.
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
