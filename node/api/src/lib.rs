//! Eddyline's public API: the table spec, query settings, request and reply bodies, errors, and an HTTP client. Every
//! other crate builds on these definitions, so each fact about the API is stated once, here.
//!
//! A [`TableSpec`] declares a table's columns and options. [`wire`] has the JSON bodies of the HTTP API, [`manifest`]
//! has the specs of the Table and Stream resources, and [`client`] sends the requests. Every failure is an [`Error`],
//! whose [`ErrorCode`] tells the caller what to do next.
//!
//! Doc comments on the types that derive `JsonSchema` are shown to users, as the descriptions in generated schemas.

mod access;
pub mod canary;
pub mod client;
mod error;
#[cfg(feature = "logging")]
pub mod logging;
pub mod manifest;
mod settings;
mod spec;
#[doc(hidden)]
pub mod sqlstate;
mod types;
mod units;
pub mod wire;
pub mod yaml;

pub use access::{Rights, Token};
pub use error::{Cause, Error, ErrorCode, Result, RowError, decode_text, from_json};
pub use settings::{Canary, ConfigFile, SettingOverrides, Settings, config_revision};
pub use spec::{
    BadRows, CHANGE_TYPE, ColumnSpec, Encryption, Envelope, EpochUnit, Index, IndexType, InputOptions, MAX_COLUMNS,
    Projection, Retention, TableSpec, UnknownFields, check_query_id, check_stream_name, check_table_name,
};
pub use types::{ColumnType, fold_case};
pub use units::{Period, Size, parse_bytes};

// Runs the Rust examples in `docs/http.md` as doctests. An ordinary build skips this, so it needs no `docs` folder.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/http.md")]
struct Manual;
