//! Eddyline's error type, used both in process and on the wire, and the decoding of request bodies.

use std::borrow::Cow;
use std::fmt::Display;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sqlstate::{self, SqlState};

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_codes {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal, $status:literal;)+) => {
        /// The kind of a failure, which tells the caller what to do next.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[doc = $doc])+ #[serde(rename = $name)] $variant,)+
            /// A code from a later release.
            #[serde(other, rename = "unknown")]
            #[schemars(skip)]
            Unknown,
        }

        impl ErrorCode {
            pub const ALL: &[ErrorCode] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                    Self::Unknown => "unknown",
                }
            }

            pub fn http_status(self) -> u16 {
                match self {
                    $(Self::$variant => $status,)+
                    Self::Unknown => 500,
                }
            }
        }
    };
}

error_codes! {
    /// Some rows do not fit the table; `rowErrors` lists them. Nothing was stored.
    InvalidRows = "invalid_rows", 400;
    /// The request is malformed.
    InvalidRequest = "invalid_request", 400;
    /// The SQL is wrong, or failed on the data.
    InvalidQuery = "invalid_query", 400;
    /// The query needed more than `max_memory_usage` or `max_execution_time`.
    QueryLimitExceeded = "query_limit_exceeded", 400;
    /// `KILL QUERY` ended the query.
    QueryKilled = "query_killed", 400;
    /// The bearer token is missing or unknown.
    Unauthenticated = "unauthenticated", 401;
    /// The token lacks the right, or the request came from another site.
    Forbidden = "forbidden", 403;
    /// No table has that name.
    TableNotFound = "table_not_found", 404;
    /// The table has no stream of that name.
    StreamNotFound = "stream_not_found", 404;
    /// No query that the caller may see has that id.
    QueryNotFound = "query_not_found", 404;
    /// No route has that path.
    RouteNotFound = "route_not_found", 404;
    /// The route does not take that method.
    MethodNotAllowed = "method_not_allowed", 405;
    /// The stream already holds a row at that offset. Continue at `expectedOffset`.
    OffsetAlreadyExists = "offset_already_exists", 409;
    /// The offset lies beyond the stream's end. Continue at `expectedOffset`.
    OffsetOutOfRange = "offset_out_of_range", 409;
    /// The stream takes no more rows.
    StreamFinalized = "stream_finalized", 409;
    /// The stream's type or state does not allow the operation.
    InvalidStreamState = "invalid_stream_state", 409;
    /// The new spec cannot describe the rows that the table holds.
    IncompatibleSchema = "incompatible_schema", 409;
    /// The read has expired or was closed. Open another.
    ReadExpired = "read_expired", 410;
    /// The request is over `limit`. Send less at a time.
    TooLarge = "too_large", 413;
    /// The table's encryption key is missing or wrong on this node.
    KeyUnavailable = "key_unavailable", 424;
    /// The node is at capacity. Retry after a pause.
    Overloaded = "overloaded", 429;
    /// A stored object is damaged or missing; the message names it.
    DataDamaged = "data_damaged", 500;
    /// A fault in Eddyline.
    Internal = "internal", 500;
    /// A transient fault. Retry; resending an append at the same offset is safe.
    Unavailable = "unavailable", 503;
}

/// A failure, with a message that says what to do about it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    pub code: ErrorCode,
    pub message: String,
    /// The first bad rows of an `invalid_rows`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub row_errors: Vec<RowError>,
    /// Where the stream ends, after an offset conflict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_offset: Option<u64>,
    /// The stream's latest checkpoint, after an offset conflict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The limit that a `too_large` request passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    #[doc(hidden)]
    #[serde(skip)]
    pub cause: Option<Cause>,
}

/// A finer reason than the [`ErrorCode`], for a node's own code to branch on. It is never sent over the wire.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// A reader needed a stored object that garbage collection had already deleted. This happens only if the reader's
    /// pin on its snapshot lapsed because its node missed heartbeats.
    Collected,
    /// A compaction job's lease on its inputs was revoked, so the job cannot publish its outputs.
    LeaseRevoked,
    /// A request to the catalog failed.
    Catalog,
    /// The query's rows are so wide that a full batch takes too much memory. The query should run again with batches of
    /// this many rows.
    WideRows(u32),
    /// PostgreSQL has this SQLSTATE for the fault.
    Sql(SqlState),
}

/// Why one row was refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RowError {
    /// The row's position in the input, from 0.
    pub row: u64,
    /// The column or field at fault; null when the row cannot be read at all.
    pub column: Option<String>,
    pub message: String,
}

impl Error {
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        let message = message.to_string();
        Self {
            code,
            message,
            row_errors: Vec::new(),
            expected_offset: None,
            checkpoint: None,
            limit: None,
            cause: None,
        }
    }

    #[doc(hidden)]
    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// An `invalid_query` for which PostgreSQL has the SQLSTATE `state`.
    #[doc(hidden)]
    pub fn sql(state: SqlState, message: impl Display) -> Self {
        Self::invalid_query(message).caused_by(Cause::Sql(state))
    }

    pub fn invalid_request(message: impl Display) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    pub fn invalid_query(message: impl Display) -> Self {
        Self::new(ErrorCode::InvalidQuery, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorCode::Unavailable, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(ErrorCode::Internal, message)
    }

    pub fn damaged(object: impl Display, fault: impl Display) -> Self {
        Self::new(ErrorCode::DataDamaged, format!("{object} is damaged: {fault}; use an intact backup"))
    }

    pub fn too_large(what: impl Display, limit: u64, advice: &str) -> Self {
        let message = format!("{what} is over the limit of {limit}; {advice}");
        Self { limit: Some(limit), ..Self::new(ErrorCode::TooLarge, message) }
    }

    pub fn table_not_found(table: &str) -> Self {
        let message = format!("there is no table {table:?}; SHOW TABLES and GET /v1/tables list the tables");
        Self::new(ErrorCode::TableNotFound, message)
    }

    /// `total` is the number of bad rows; `row_errors` may list only the first few.
    pub fn invalid_rows(row_errors: Vec<RowError>, total: u64) -> Self {
        let count = if total == 1 { "1 row is".to_owned() } else { format!("{total} rows are") };
        let first = row_errors.first().map(ToString::to_string).unwrap_or_default();
        Self { row_errors, ..Self::new(ErrorCode::InvalidRows, format!("{count} invalid; {first}")) }
    }

    pub fn offset_conflict(offset: u64, expected: u64, checkpoint: Option<String>) -> Self {
        let (code, fault) = match offset < expected {
            true => (ErrorCode::OffsetAlreadyExists, "is already stored"),
            false => (ErrorCode::OffsetOutOfRange, "is beyond the end of the stream"),
        };
        let message = format!("offset {offset} {fault}; continue at offset {expected}");
        Self { expected_offset: Some(expected), checkpoint, ..Self::new(code, message) }
    }

    pub fn sqlstate(&self) -> SqlState {
        if let Some(Cause::Sql(state)) = self.cause {
            return state;
        }
        match self.code {
            ErrorCode::InvalidRows => sqlstate::DATA_EXCEPTION,
            ErrorCode::InvalidRequest => sqlstate::INVALID_VALUE,
            ErrorCode::InvalidQuery => sqlstate::INVALID_QUERY,
            ErrorCode::QueryLimitExceeded => sqlstate::LIMIT_EXCEEDED,
            ErrorCode::QueryKilled => sqlstate::CANCELED,
            ErrorCode::Unauthenticated => sqlstate::INVALID_PASSWORD,
            ErrorCode::Forbidden => sqlstate::FORBIDDEN,
            ErrorCode::TableNotFound => sqlstate::UNDEFINED_TABLE,
            ErrorCode::StreamNotFound | ErrorCode::QueryNotFound => sqlstate::UNDEFINED_OBJECT,
            ErrorCode::IncompatibleSchema => sqlstate::INVALID_DEFINITION,
            ErrorCode::TooLarge => sqlstate::TOO_LARGE,
            ErrorCode::KeyUnavailable => sqlstate::UNDEFINED_FILE,
            ErrorCode::Overloaded => sqlstate::OUT_OF_RESOURCES,
            ErrorCode::DataDamaged => sqlstate::DATA_CORRUPTED,
            ErrorCode::Unavailable => sqlstate::SYSTEM_ERROR,
            _ => sqlstate::INTERNAL_ERROR,
        }
    }

    /// Puts `context` in front of the message.
    pub fn within(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Whether the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self.code, ErrorCode::Unavailable | ErrorCode::Overloaded)
    }
}

impl Display for RowError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.column {
            Some(column) => write!(formatter, "row {}, column {column:?}: {}", self.row, self.message),
            None => write!(formatter, "row {}: {}", self.row, self.message),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        match error.is_cancelled() {
            true => Self::unavailable("the node is shutting down; retry"),
            false => Self::internal("a task met a fault in the server, whose log has the details"),
        }
    }
}

/// Decodes a request body or a file as UTF-8, unless a byte order mark names another encoding.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => Err(Error::invalid_request(format!("the text is not {}", encoding.name()))),
    }
}

/// Parses a JSON request body. The error names the key at fault.
pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let text = decode_text(body)?;
    let mut parser = serde_json::Deserializer::from_str(&text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(Error::invalid_request)?;
    parser.end().map_err(Error::invalid_request)?;
    Ok(value)
}
