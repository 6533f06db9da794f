//! The table spec, its validation, and the rules of schema evolution.
//!
//! [`TableSpec::validate`] checks a spec by itself. [`evolution`] matches a new spec's columns to those of the old one.

mod evolution;
mod options;

use std::collections::{BTreeMap, HashSet};

pub use options::{Index, IndexType, Projection, Retention};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fold_case;
use crate::{ColumnType, Error, Period, Result, SettingOverrides};

/// The most columns that a table may have. A list or struct column counts once for each scalar type inside it. Each
/// type hint on a `json` column counts as one more column.
pub const MAX_COLUMNS: usize = 2_000;
const MAX_NAME_BYTES: usize = 200;
const RESERVED_PREFIX: &str = "_eddyline_";
/// The input field that marks a row as an `upsert`, a `patch` or a `delete`, in a table with a primary key.
pub const CHANGE_TYPE: &str = "_change_type";

/// The declaration of a table: its columns, keys, indexes and other options.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct TableSpec {
    /// The table's columns, in order. A later spec may add a column that is nullable or has a default, make a column
    /// nullable, or widen a column's type. It may rename a column with `renamedFrom` and drop one with `dropColumns`,
    /// but not reorder them.
    #[schemars(length(min = 1, max = MAX_COLUMNS))]
    pub columns: Vec<ColumnSpec>,
    /// The names of columns to drop, which `columns` must not have. A name that the table lacks is ignored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drop_columns: Vec<String>,
    /// The options for appended rows that do not fit the columns: rows with unknown fields, and invalid rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: InputOptions,
    /// The columns by which the table's Parquet files are sorted. Defaults to `primaryKey`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_by: Vec<String>,
    /// The columns that identify a row. Rows with the same key are versions of one row, and reads return only the
    /// newest. This list cannot be changed after the table is created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = options::MAX_KEY_COLUMNS), inner(length(max = MAX_NAME_BYTES)))]
    pub primary_key: Vec<String>,
    /// The column that orders the rows with the same primary key: the row with the greatest value is the newest. If
    /// this is not set, the row appended last is the newest. Requires `primaryKey`, and cannot be changed after the
    /// table is created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_column: Option<String>,
    /// How long the table remembers that a primary key was deleted, such as `7d`. During that time, an older version of
    /// the row that arrives late is ignored. Afterwards, such a version brings the row back. By default, deletions are
    /// remembered forever. Requires `primaryKey`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstone_retention: Option<Period>,
    /// The table's bloom and text indexes, which let a query skip rows that cannot match its filter.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
    /// Additional sort orders, which speed up filters and sorts on columns other than those in `clusterBy`. For each
    /// projection, every Parquet file gets a sorted copy of the projection's columns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub projections: Vec<Projection>,
    /// The rule for deleting rows automatically once they reach a certain age. By default, rows never expire. In a
    /// table with a primary key, the key of an expired row is remembered as deleted; see `tombstoneRetention`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// The time within which a deleted, replaced or expired row is physically erased from storage. Until then, the row
    /// is only hidden from queries. Defaults to `7d`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erase_within: Option<Period>,
    /// How long a `DELETE`, an `UPDATE`, a `TRUNCATE`, a dropped column, a shortened retention or the drop of the table
    /// can be undone. Defaults to `1d`, or to half of `eraseWithin` if that is less. `0s` turns undo off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo_window: Option<Period>,
    /// The minimum time between two writes to one of the table's logs, which store newly appended rows. Appends that
    /// arrive in between wait and are written together. A longer delay thus means fewer requests to the bucket, but
    /// slower appends. At most `10s`. By default, there is no delay.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit_delay: Option<Period>,
    /// The encryption of the table's stored data. By default, the table is not encrypted. Encryption cannot be turned
    /// on or off after the table is created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// The settings for queries on this table. They override the cluster's settings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: SettingOverrides,
}

/// One column of a table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct ColumnSpec {
    /// The column's name, as used in appended rows and in SQL. It is stored as written, but matched without regard to
    /// case.
    pub name: String,
    /// The column's earlier name. It is ignored once the table has a column of the new name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// The column's data type: `bool`, `int8` to `int64`, `uint8` to `uint64`, `float32`, `float64`, `decimal(p,s)`,
    /// `string`, `bytes`, `date`, `time`, `timestamp`, `uuid`, `json`, `list<T>` or `struct<name T, ...>`.
    #[serde(rename = "type")]
    pub column_type: ColumnType,
    /// Whether the column may hold NULL. Defaults to true.
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub nullable: bool,
    /// The value that the column gets when an appended row omits it. Write the value as you would in a JSON row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<serde_json::Value>,
    /// The unit of timestamps that are appended as plain numbers, which count from the Unix epoch: `s` (the default),
    /// `ms`, `us` or `ns`. Allowed only if the column's type is or contains `timestamp` or `time`. A `time` counts
    /// from midnight, and takes numbers only if this is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch_unit: Option<EpochUnit>,
    /// The types of chosen paths inside a `json` column, such as `{"user.id": "int64"}`. Newly written files store each
    /// of these paths as a separate column, so that queries can read it without parsing the JSON.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hints: BTreeMap<String, ColumnType>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EpochUnit {
    #[default]
    S,
    Ms,
    Us,
    Ns,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct InputOptions {
    pub unknown_fields: UnknownFields,
    /// The name of the `json` column that collects a row's unknown fields. Required with `unknownFields: keep`, and not
    /// allowed otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_in: Option<String>,
    pub bad_rows: BadRows,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<Envelope>,
}

/// What appended JSON rows are wrapped in. With `debezium`, each is a change event of Debezium, and the table needs a
/// `primaryKey`. Its `versionColumn`, if any, must be an `int64`, and gets the event's position in the source's log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Envelope {
    Debezium,
}

/// What to do with a field of an appended row that matches no column. `error` (the default) makes the row invalid,
/// `ignore` drops the field, and `keep` stores the field in the `json` column that `keepIn` names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnknownFields {
    #[default]
    Error,
    Ignore,
    Keep,
}

/// What to do when an append contains invalid rows. `error` (the default) fails the whole append. `divert` stores the
/// valid rows, and puts the invalid ones in the table `{table}_rejected`. An append to a named stream never diverts
/// rows: it fails, as with `error`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BadRows {
    #[default]
    Error,
    Divert,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Encryption {
    /// The name of the encryption key, which is the name of a file in every node's `--keys` directory. To rotate the
    /// key, change this to the name of another key file.
    pub key: String,
}

fn yes() -> bool {
    true
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn check_table_name(name: &str) -> Result<()> {
    let starts_well = name.starts_with(|first: char| !first.is_ascii_digit());
    check_name("table", name, starts_well, "_", "letters, digits and '_', with no digit first")
}

pub fn check_stream_name(name: &str) -> Result<()> {
    check_file_like_name("stream", name)
}

pub fn check_query_id(id: &str) -> Result<()> {
    match !id.is_empty()
        && id.len() <= MAX_NAME_BYTES
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    {
        true => Ok(()),
        false => Err(Error::invalid_request(format!("{id:?} is not a query id; system.queries lists them"))),
    }
}

fn check_file_like_name(kind: &str, name: &str) -> Result<()> {
    let starts_well = name.starts_with(|first| first != '.');
    check_name(kind, name, starts_well, "_-.", "letters, digits, '_', '-' and '.', with no '.' first")
}

fn check_name(kind: &str, name: &str, starts_well: bool, marks: &str, rule: &str) -> Result<()> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || marks.contains(character);
    if starts_well && name.len() <= MAX_NAME_BYTES && name.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::invalid_request(format!("{name:?} is not a {kind} name; use 1 to {MAX_NAME_BYTES} ASCII {rule}")))
}

impl ColumnSpec {
    /// A nullable column without a default.
    pub fn new(name: impl Into<String>, column_type: ColumnType) -> Self {
        Self {
            name: name.into(),
            renamed_from: None,
            column_type,
            nullable: true,
            default: None,
            epoch_unit: None,
            hints: BTreeMap::new(),
        }
    }

    fn validate(&self) -> Result<(), String> {
        let name = &self.name;
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.trim() != name || name.contains(char::is_control) {
            return Err(format!("a name has 1 to {MAX_NAME_BYTES} bytes, no control characters and no outer spaces"));
        }
        if fold_case(name).starts_with(RESERVED_PREFIX) || fold_case(name) == CHANGE_TYPE {
            return Err(format!("{CHANGE_TYPE} and names that start with {RESERVED_PREFIX} are reserved"));
        }
        let is_time = |leaf: &&ColumnType| matches!(leaf, ColumnType::Timestamp | ColumnType::Time);
        if self.epoch_unit.is_some() && !self.column_type.leaves().iter().any(is_time) {
            return Err("epochUnit applies only to timestamps and times".into());
        }
        self.hints.iter().try_for_each(|(path, hinted)| self.validate_hint(path, hinted))
    }

    fn validate_hint(&self, path: &str, hinted: &ColumnType) -> Result<(), String> {
        use ColumnType::{Bool, Float64, String, Timestamp};
        if self.column_type != ColumnType::Json {
            return Err("hints apply only to json columns".into());
        }
        let is_key = |key: &str| !key.is_empty() && !key.starts_with('-') && !key.contains(char::is_control);
        if path.len() > MAX_NAME_BYTES || !path.split('.').all(is_key) {
            return Err(format!("the hint {path:?} is not a path such as user.id, of up to {MAX_NAME_BYTES} bytes"));
        }
        match hinted.integer_range().is_some() || matches!(hinted, Bool | Float64 | String | Timestamp) {
            true => Ok(()),
            false => {
                Err(format!("the hint {path:?} is {hinted}; hints are bool, integers, float64, string and timestamp"))
            }
        }
    }
}

impl TableSpec {
    pub fn new(columns: Vec<ColumnSpec>) -> Self {
        Self { columns, ..Self::default() }
    }

    /// The position of the column called `name`, ignoring case.
    pub fn position(&self, name: &str) -> Option<usize> {
        let name = fold_case(name);
        self.columns.iter().position(|column| fold_case(&column.name) == name)
    }

    /// The positions of the columns with these names. Unknown names are skipped.
    pub fn positions<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Vec<usize> {
        names.into_iter().filter_map(|name| self.position(name)).collect()
    }

    /// The positions of the primary key columns, then of the version column. Every row has values in these columns,
    /// even a row that deletes its key.
    pub fn key_and_version(&self) -> Vec<usize> {
        self.positions(self.primary_key.iter().chain(&self.version_column))
    }

    /// Whether only one server at a time may write the table. This is so if the table has a primary key but no version
    /// column: the last row to arrive for a key then wins, and only a single writer can tell which row came last.
    pub fn has_one_writer(&self) -> bool {
        !self.primary_key.is_empty() && self.version_column.is_none()
    }

    /// The time within which deleted, replaced and expired rows must leave the store: `erase_within`, or else 7 days.
    pub fn erasure_period(&self) -> Period {
        self.erase_within.unwrap_or(Period::from_millis(7 * 86_400_000))
    }

    /// How long a change can be undone. That is never longer than tombstones are kept, or a row that came back could
    /// outlive a later deletion of its key.
    pub fn undo_period(&self) -> Period {
        let window = self.undo_window.map_or((self.erasure_period().millis() / 2).min(86_400_000), Period::millis);
        Period::from_millis(window.min(self.tombstone_retention.map_or(u64::MAX, Period::millis)))
    }

    /// Validates everything except the column defaults, since checking those needs the input parser.
    pub fn validate(&self) -> Result<()> {
        self.validate_columns().and_then(|()| self.validate_options()).map_err(Error::invalid_request)?;
        self.encryption.iter().try_for_each(|encryption| check_file_like_name("key", &encryption.key))
    }

    fn validate_columns(&self) -> Result<(), String> {
        let leaves: usize =
            self.columns.iter().map(|column| column.column_type.leaves().len() + column.hints.len()).sum();
        if !(1..=MAX_COLUMNS).contains(&leaves) {
            return Err(format!(
                "a table has 1 to {MAX_COLUMNS} columns, struct fields and hints included, not {leaves}"
            ));
        }
        let mut names = HashSet::new();
        for column in &self.columns {
            column.validate().map_err(|fault| format!("column {:?}: {fault}", column.name))?;
            if !names.insert(fold_case(&column.name)) {
                return Err(format!("column {:?} appears twice; names match in any case", column.name));
            }
        }
        match self.drop_columns.iter().find(|name| names.contains(&fold_case(name))) {
            Some(name) => Err(format!(
                "{name:?} is in both columns and dropColumns; drop it in one change, and add it again in the next"
            )),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
