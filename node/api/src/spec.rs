//! The table spec, its validation, and the rules of schema evolution.
//!
//! [`TableSpec::validate`] checks a spec by itself. [`TableSpec::check_evolves_to`] checks that a new spec can read the
//! rows stored under the old one, because changing a spec rewrites no data.

mod options;

use std::collections::{BTreeMap, HashSet};

pub use options::{Index, IndexType, Projection, Retention};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fold_case;
use crate::{ColumnType, Error, ErrorCode, Period, Result, SettingOverrides};

/// The most columns that a table may have. A list or struct column counts once for each scalar type inside it. Each
/// type hint on a `json` column counts as one more column.
pub const MAX_COLUMNS: usize = 2_000;
const MAX_NAME_BYTES: usize = 200;
const RESERVED_PREFIX: &str = "_eddyline_";
/// The input field that marks a row as an `upsert` or a `delete`, in a table with a primary key.
pub const CHANGE_TYPE: &str = "_change_type";

/// A table's columns and options.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct TableSpec {
    /// In order. Columns can be added, made nullable and widened, but not removed.
    #[schemars(length(min = 1, max = MAX_COLUMNS))]
    pub columns: Vec<ColumnSpec>,
    /// What happens to input that does not fit the columns.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: InputOptions,
    /// The columns by which the Parquet files are sorted; without it, the primary key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_by: Vec<String>,
    /// Reads return only the newest version of each key. It never changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = options::MAX_KEY_COLUMNS), inner(length(max = MAX_NAME_BYTES)))]
    pub primary_key: Vec<String>,
    /// The column whose greatest value marks a key's newest version; without it, the later row wins. It never changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_column: Option<String>,
    /// How long a deleted key holds off older versions that arrive late; without it, for good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstone_retention: Option<Period>,
    /// Indexes by which filters skip rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
    /// Other orders in which each file keeps some columns, for filters and sorts that `clusterBy` does not serve.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub projections: Vec<Projection>,
    /// Deletes rows once they are old. With a primary key, each leaves a tombstone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Deleted, replaced and expired rows leave the store within this time; without it, 7 days.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erase_within: Option<Period>,
    /// The least time between two writes to a log, up to 10s. It saves requests to a bucket, and delays appends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit_delay: Option<Period>,
    /// Encrypts the table's data. Whether a table is encrypted never changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Query settings for this table, which override the cluster's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: SettingOverrides,
}

/// One column. Its name keeps its case and matches in any case.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct ColumnSpec {
    /// The name in input and in SQL.
    pub name: String,
    /// bool, int8 to int64, uint8 to uint64, float32, float64, decimal(p,s), string, bytes, date, timestamp, json,
    /// `list<T>` or `struct<name T, ...>`.
    #[serde(rename = "type")]
    pub column_type: ColumnType,
    /// Whether the column may hold NULL.
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub nullable: bool,
    /// The value for a row that lacks the field, written as in JSON input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<serde_json::Value>,
    /// How a bare number is read as a timestamp; seconds if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch_unit: Option<EpochUnit>,
    /// For a json column, the types of some paths, such as `user.id`. New files store each as a column of its own.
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
    /// The `json` column that takes unknown fields under `unknownFields: keep`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_in: Option<String>,
    pub bad_rows: BadRows,
}

/// What happens to a field that the table lacks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnknownFields {
    #[default]
    Error,
    Ignore,
    Keep,
}

/// What a bad row does to an append on the default stream: fail it, or go to the table `{name}_rejected`.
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
    /// The name of a file in the nodes' key directory. Naming another key rotates to it.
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
        Self { name: name.into(), column_type, nullable: true, default: None, epoch_unit: None, hints: BTreeMap::new() }
    }

    fn validate(&self) -> Result<(), String> {
        let name = &self.name;
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.trim() != name || name.contains(char::is_control) {
            return Err(format!("a name has 1 to {MAX_NAME_BYTES} bytes, no control characters and no outer spaces"));
        }
        if fold_case(name).starts_with(RESERVED_PREFIX) || fold_case(name) == CHANGE_TYPE {
            return Err(format!("{CHANGE_TYPE} and names that start with {RESERVED_PREFIX} are reserved"));
        }
        if self.epoch_unit.is_some() && !self.column_type.leaves().contains(&&ColumnType::Timestamp) {
            return Err("epochUnit applies only to timestamps".into());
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
        Ok(())
    }

    /// Checks that `new` can read every row written under this spec, with no rewrite.
    pub fn check_evolves_to(&self, new: &Self) -> Result<()> {
        let refuse = |fault: String| Err(Error::new(ErrorCode::IncompatibleSchema, fault));
        if self.encryption.is_some() != new.encryption.is_some() {
            return refuse("whether a table is encrypted never changes; copy the rows to a new table".into());
        }
        let keys = |spec: &Self| {
            (
                Vec::from_iter(spec.primary_key.iter().map(|name| fold_case(name))),
                spec.version_column.as_deref().map(fold_case),
            )
        };
        if keys(self) != keys(new) {
            return refuse("primaryKey and versionColumn never change; copy the rows to a new table".into());
        }
        let mut later_columns = new.columns.iter();
        for old in &self.columns {
            let name = &old.name;
            let Some(kept) = later_columns.find(|column| column.name == *name) else {
                return refuse(format!("column {name:?} cannot be removed, renamed or moved; keep it in the spec"));
            };
            if !old.column_type.widens_to(&kept.column_type) {
                let (from, to) = (&old.column_type, &kept.column_type);
                return refuse(format!("column {name:?} cannot change from {from} to {to}; a type can only widen"));
            }
            if old.nullable && !kept.nullable {
                return refuse(format!("column {name:?} may hold NULL already, so it must stay nullable"));
            }
        }
        let unfilled = |added: &&ColumnSpec| !added.nullable && added.default.is_none();
        match new.columns.iter().filter(unfilled).find(|column| self.position(&column.name).is_none()) {
            Some(added) => refuse(format!("the new column {:?} must be nullable or have a default", added.name)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
