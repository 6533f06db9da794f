//! Validates the spec options that refer to columns: clustering, indexes, projections, keys, retention and `keepIn`.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{TableSpec, UnknownFields, fold_case};
use crate::{ColumnType, Period};

pub const MAX_KEY_COLUMNS: usize = 32;
const MAX_PROJECTIONS: usize = 16;
/// The largest `commitDelay` that a spec may set. An append can wait that long for its reply, so the limit must stay
/// well below the timeouts of clients and of servers that forward appends.
const MAX_COMMIT_DELAY: Period = Period::from_millis(10_000);
const HOUR_MILLIS: u64 = 3_600_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Index {
    /// The name of the column to index.
    pub column: String,
    /// The kind of index. `bloom` speeds up `=` and `IN`, and is not allowed on a float, `json`, list or struct column.
    /// `text` speeds up searches for words, and requires a `string` column.
    #[serde(rename = "type")]
    pub index_type: IndexType,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum IndexType {
    /// A Bloom filter, which speeds up `=` and `IN` conditions.
    Bloom,
    /// An index of the words in a `string` column, which speeds up searches for whole words and phrases.
    Text,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Projection {
    /// The projection's name, which `EXPLAIN` shows. It must be unique within the table.
    pub name: String,
    /// The columns that the projection copies and is sorted by.
    pub cluster_by: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    /// The name of the `timestamp` or `date` column from which a row's age is measured. A row with NULL in this column
    /// never expires.
    pub column: String,
    /// How long a row is kept, counted from the time in `column`. It must be a whole number of hours or days, such as
    /// `12h` or `30d`.
    pub period: Period,
}

/// Whether the type is a scalar whose values are equal exactly when their bits are. Floats are not, since
/// `0.0 == -0.0`. Only such types are allowed in a primary key, a version column or a bloom index.
fn is_exact(column_type: &ColumnType) -> bool {
    column_type.is_ordered() && !matches!(column_type, ColumnType::Float32 | ColumnType::Float64)
}

impl TableSpec {
    pub(super) fn validate_options(&self) -> Result<(), String> {
        self.check_columns(
            "clusterBy",
            &self.cluster_by,
            ColumnType::is_ordered,
            "cannot sort by json, list or struct",
        )?;
        self.validate_indexes()?;
        self.validate_key()?;
        self.validate_retention()?;
        self.validate_envelope()?;
        if let (Some(window), Some(erasure)) = (self.undo_window, self.erase_within)
            && window.millis() > erasure.millis() / 2
        {
            return Err(format!("undoWindow keeps removed rows, so it is at most half of eraseWithin, not {window}"));
        }
        if let Some(delay) = self.commit_delay.filter(|delay| delay.millis() > MAX_COMMIT_DELAY.millis()) {
            return Err(format!("commitDelay is at most {MAX_COMMIT_DELAY}, not {delay}"));
        }
        match (self.input.unknown_fields, &self.input.keep_in) {
            (UnknownFields::Keep, Some(name)) => {
                self.check_columns("input.keepIn", [name], |kind| *kind == ColumnType::Json, "needs a json column")
            }
            (UnknownFields::Keep, None) => {
                Err("input.unknownFields: keep needs input.keepIn to name a json column".into())
            }
            (_, Some(_)) => Err("input.keepIn needs input.unknownFields: keep".into()),
            (_, None) => Ok(()),
        }
    }

    /// The columns that have an index of this type.
    pub fn indexed(&self, index_type: IndexType) -> impl Iterator<Item = &String> {
        self.indexes.iter().filter(move |index| index.index_type == index_type).map(|index| &index.column)
    }

    fn validate_indexes(&self) -> Result<(), String> {
        self.check_columns(
            "indexes",
            self.indexed(IndexType::Bloom),
            is_exact,
            "cannot hold float, json, list or struct",
        )?;
        self.check_columns(
            "a text index",
            self.indexed(IndexType::Text),
            |kind| *kind == ColumnType::String,
            "needs a string",
        )?;
        if self.projections.len() > MAX_PROJECTIONS {
            return Err(format!("a table has at most {MAX_PROJECTIONS} projections"));
        }
        let mut names = HashSet::new();
        for Projection { name, cluster_by } in &self.projections {
            super::check_file_like_name("projection", name).map_err(|error| error.message)?;
            let option = format!("the projection {name:?}");
            if !names.insert(fold_case(name)) || !(1..=MAX_KEY_COLUMNS).contains(&cluster_by.len()) {
                return Err(format!(
                    "{option} needs a name of its own, and 1 to {MAX_KEY_COLUMNS} columns in clusterBy"
                ));
            }
            self.check_columns(&option, cluster_by, ColumnType::is_ordered, "cannot sort by json, list or struct")?;
        }
        Ok(())
    }

    fn validate_key(&self) -> Result<(), String> {
        if self.primary_key.is_empty() && (self.version_column.is_some() || self.tombstone_retention.is_some()) {
            return Err("versionColumn and tombstoneRetention need a primaryKey".into());
        }
        if self.primary_key.len() > MAX_KEY_COLUMNS {
            return Err(format!("primaryKey has at most {MAX_KEY_COLUMNS} columns"));
        }
        self.check_columns("primaryKey", &self.primary_key, is_exact, "cannot hold float, json, list or struct")?;
        self.check_columns("versionColumn", &self.version_column, is_exact, "cannot be float, json, list or struct")?;
        match self
            .positions(&self.version_column)
            .iter()
            .any(|version| self.positions(&self.primary_key).contains(version))
        {
            true => Err("versionColumn cannot be part of the primaryKey".into()),
            false => Ok(()),
        }
    }

    fn validate_envelope(&self) -> Result<(), String> {
        match self.input.envelope {
            None => Ok(()),
            Some(_) if self.primary_key.is_empty() => Err("input.envelope needs a primaryKey".into()),
            Some(_) => {
                let is_position = |kind: &ColumnType| *kind == ColumnType::Int64;
                self.check_columns("versionColumn", &self.version_column, is_position, "needs int64 under an envelope")
            }
        }
    }

    fn validate_retention(&self) -> Result<(), String> {
        let Some(Retention { column, period }) = &self.retention else { return Ok(()) };
        // Refusing minutes protects a user who writes `6m` for six months from losing all rows after six minutes.
        if period.millis() == 0 || !period.millis().is_multiple_of(HOUR_MILLIS) {
            return Err(format!("retention.period takes whole hours or days, as in 12h or 30d, not {period}"));
        }
        let is_time = |kind: &ColumnType| matches!(kind, ColumnType::Timestamp | ColumnType::Date);
        self.check_columns("retention.column", [column], is_time, "needs a timestamp or a date")
    }

    /// Checks that `names` are distinct columns whose types pass `suits`. `option` and `rule` are for the error
    /// message: the option's name, and what it requires of a type.
    fn check_columns<'a>(
        &self,
        option: &str,
        names: impl IntoIterator<Item = &'a String>,
        suits: fn(&ColumnType) -> bool,
        rule: &str,
    ) -> Result<(), String> {
        let mut seen = HashSet::new();
        for name in names {
            let is_dropped = self.drop_columns.iter().any(|dropped| fold_case(dropped) == fold_case(name));
            let position = self.position(name).ok_or_else(|| match is_dropped {
                true => format!("column {name:?} cannot be dropped, because {option} names it"),
                false => format!("{option} names {name:?}, which is not a column"),
            })?;
            let column_type = &self.columns[position].column_type;
            if !suits(column_type) {
                return Err(format!("{option} {rule}, and {name:?} is {column_type}"));
            }
            if !seen.insert(fold_case(name)) {
                return Err(format!("{option} names {name:?} twice"));
            }
        }
        Ok(())
    }
}
