//! What Eddyline's users see: the table spec, query settings, request and reply bodies, errors, and an HTTP
//! client. Every other crate builds on these definitions, so each fact about the API is stated here once.

mod access;
pub mod client;
mod error;
pub mod manifest;
mod settings;
mod spec;
mod types;
mod units;
pub mod wire;
pub mod yaml;

pub use access::{Rights, Token};
pub use error::{Error, ErrorCode, Result, RowError, from_json};
pub use settings::{SettingOverrides, Settings, config_revision};
pub use spec::{
    BadRows, CHANGE_TYPE, ColumnSpec, Encryption, EpochUnit, Index, IndexType, InputOptions, MAX_COLUMNS, Projection,
    Retention, TableSpec, UnknownFields, check_stream_name, check_table_name, fold_case,
};
pub use types::ColumnType;
pub use units::{Period, Size, parse_bytes};

// Only doctests read the page, so a build needs no `docs` folder.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/http.md")]
struct Manual;
