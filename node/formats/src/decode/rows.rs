//! Assembles rows of named values into batches: matches names to columns, fills in defaults, and handles bad rows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch};
use arrow::compute::filter;
use arrow::datatypes::{Schema, SchemaRef};
use eddyline_api::{
    BadRows, CHANGE_TYPE, ColumnSpec, ColumnType, Error, Result, RowError, TableSpec, UnknownFields, fold_case,
};
use eddyline_storage::arrow_field;

use super::column::{Appended, ColumnBuilder, Context};
use super::{DateOrder, Sink, Value, quoted};

const MAX_REPORTED_ERRORS: usize = 100;

/// A bad row that was left out of its batch under `BadRows::Divert`: why it is bad, and its original text.
#[derive(Debug, Clone)]
pub struct Rejected {
    pub error: RowError,
    pub raw: String,
}

struct Column {
    spec: ColumnSpec,
    /// The column's default value, as JSON text.
    default: Option<String>,
    builder: ColumnBuilder,
    /// The column's values for the whole batch, if Arrow or Parquet input let them be converted in one step. `builder`
    /// is then not used for that batch.
    preset: Option<ArrayRef>,
    is_given: bool,
    /// Whether the column is part of the primary key or is the version column. Only these columns need a value in a row
    /// that deletes its key.
    is_key_or_version: bool,
}

/// A [`Sink`] that builds batches with a table's columns. If the table has a primary key, the batches end with an extra
/// `_change_type` column, which is NULL, `delete`, or `patch` and a JSON array of the columns that the row sets.
pub struct RowBuilder {
    schema: SchemaRef,
    columns: Vec<Column>,
    by_name: HashMap<String, usize>,
    /// The previous row's field names, in order, each with the position of its column. Rows usually list their fields
    /// in the same order, so this saves looking each name up in `by_name`.
    last_names: Vec<(String, Option<usize>)>,
    unknown_fields: UnknownFields,
    keep_in: Option<usize>,
    /// The position of `_change_type`, if the table has a primary key.
    change_type: Option<usize>,
    bad_rows: BadRows,
    context: Context,
    row: Row,
    /// The current row's number within the whole input, counting bad rows too.
    row_number: u64,
    good_rows: u64,
    is_good: BooleanBufferBuilder,
    rejected: Vec<Rejected>,
    errors: Vec<RowError>,
    error_count: u64,
}

#[derive(Default)]
struct Row {
    fields: usize,
    fault: Option<(Option<String>, String)>,
    change: Change,
    /// The position of each non-nullable column that got no value, and the error for it. That counts only if the row
    /// sets the column.
    missing_values: Vec<(usize, &'static str)>,
    /// Unknown fields to add to the `keepIn` column, each as `"name":value`.
    kept: Vec<String>,
    /// The row's own value for the `keepIn` column.
    keep_in_value: Option<String>,
}

#[derive(Default)]
enum Change {
    #[default]
    Upsert,
    Delete,
    /// Sets the columns at these positions, or else those that the row has.
    Patch(Option<Vec<usize>>),
}

impl RowBuilder {
    /// `max_bytes` limits the decoded size of one batch.
    pub fn new(spec: &TableSpec, date_order: Option<DateOrder>, bad_rows: BadRows, max_bytes: u64) -> Self {
        let (mut specs, key_and_version) = (spec.columns.clone(), spec.key_and_version());
        let change_type = (!key_and_version.is_empty()).then_some(specs.len());
        specs.extend(change_type.map(|_| ColumnSpec::new(CHANGE_TYPE, ColumnType::String)));
        key_and_version.iter().for_each(|position| specs[*position].nullable = false);
        let column = |(position, spec): (usize, ColumnSpec)| Column {
            default: spec.default.as_ref().map(ToString::to_string),
            builder: ColumnBuilder::new(&spec.column_type, spec.epoch_unit),
            preset: None,
            is_given: false,
            is_key_or_version: key_and_version.contains(&position),
            spec,
        };
        let columns: Vec<_> = specs.into_iter().enumerate().map(column).collect();
        let field = |Column { spec, .. }: &Column| {
            arrow_field(&spec.name, &spec.column_type, spec.nullable || change_type.is_some())
        };
        Self {
            schema: Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>())),
            by_name: columns.iter().map(|column| fold_case(&column.spec.name)).zip(0..).collect(),
            columns,
            change_type,
            last_names: Vec::new(),
            unknown_fields: spec.input.unknown_fields,
            keep_in: spec.input.keep_in.as_ref().and_then(|name| spec.position(name)),
            bad_rows,
            context: Context::new(date_order, max_bytes),
            row: Row::default(),
            row_number: 0,
            good_rows: 0,
            is_good: BooleanBufferBuilder::new(0),
            rejected: Vec::new(),
            errors: Vec::new(),
            error_count: 0,
        }
    }

    /// The approximate size of the current batch.
    pub fn bytes(&self) -> u64 {
        self.context.bytes
    }

    /// The number of good rows in all batches so far.
    pub(super) fn good_rows(&self) -> u64 {
        self.good_rows
    }

    pub fn check_size(&self) -> Result<()> {
        match self.context.bytes > self.context.max_bytes {
            true => Err(Error::too_large("the decoded size of a batch", self.context.max_bytes, "send smaller ones")),
            false => Ok(()),
        }
    }

    pub(super) fn column(&self, name: &str) -> Option<&ColumnSpec> {
        let position = self.by_name.get(&fold_case(name)).filter(|position| Some(**position) != self.change_type);
        position.map(|position| &self.columns[*position].spec)
    }

    /// Sets a column's values for the whole next batch. The values must be valid. The caller must not also pass values
    /// for this column to [`Sink::field`] in that batch.
    pub(super) fn preset(&mut self, name: &str, values: ArrayRef) {
        if let Some(position) = self.by_name.get(&fold_case(name)) {
            self.context.bytes += values.to_data().get_slice_memory_size().unwrap_or_default() as u64;
            self.columns[*position].preset = Some(values);
        }
    }

    /// Returns the good rows and the diverted rows added since the last call. Under `BadRows::Error` the bad rows are
    /// simply missing from the result, so the caller must also check [`Self::error`].
    pub fn take_batch(&mut self) -> Result<(RecordBatch, Vec<Rejected>)> {
        let is_good = self.is_good.finish().into();
        self.context.bytes = 0;
        let values =
            self.columns.iter_mut().map(|column| column.preset.take().unwrap_or_else(|| column.builder.finish()));
        let values = values.map(|values| filter(&values, &is_good)).collect::<Result<_, _>>();
        let batch = values.and_then(|values| RecordBatch::try_new(self.schema.clone(), values));
        Ok((batch.map_err(Error::internal)?, std::mem::take(&mut self.rejected)))
    }

    /// An error that lists the bad rows so far. `None` if there are none, or if they are diverted.
    pub fn error(&self) -> Option<Error> {
        (self.error_count > 0).then(|| Error::invalid_rows(self.errors.clone(), self.error_count))
    }

    pub fn learned_date_order(&self) -> Option<DateOrder> {
        self.context.dates.order.filter(|_| self.context.dates.refused_as_ambiguous)
    }

    fn position(&mut self, name: &str) -> Option<usize> {
        let field = self.row.fields;
        self.row.fields += 1;
        match self.last_names.get(field) {
            Some((last, position)) if last == name => *position,
            _ => {
                let position = self.by_name.get(&fold_case(name.trim())).copied();
                match self.last_names.get_mut(field) {
                    Some(last) => *last = (name.to_owned(), position),
                    None => self.last_names.push((name.to_owned(), position)),
                }
                position
            }
        }
    }

    /// Treats the field as one that has no column.
    pub(super) fn unknown_field(&mut self, name: &str, value: Value<'_>) {
        let json = |text: &str| serde_json::Value::from(text).to_string();
        match (self.unknown_fields, value) {
            _ if name.trim().eq_ignore_ascii_case(CHANGE_TYPE) && self.unknown_fields == UnknownFields::Error => {
                self.fail(Some(name), "only a table with a primaryKey takes this field".into());
            }
            (UnknownFields::Error, _) => {
                let advice = "add it to the table, or set input.unknownFields to ignore or keep";
                self.fail(Some(name), format!("the table has no such column; {advice}"));
            }
            (UnknownFields::Ignore, _) | (UnknownFields::Keep, Value::Null) => {}
            (UnknownFields::Keep, Value::Text(text)) => self.row.kept.push(format!("{}:{}", json(name), json(text))),
            (UnknownFields::Keep, Value::Json(value)) => self.row.kept.push(format!("{}:{value}", json(name))),
        }
    }

    fn append(&mut self, position: usize, value: Option<Value<'_>>) {
        let column = &mut self.columns[position];
        let taken = value.or(column.default.as_deref().map(Value::Json)).unwrap_or(Value::Null);
        let fault = match column.builder.append(taken, &mut self.context) {
            Ok(Appended::Value) => return,
            Ok(_) if column.spec.nullable => return,
            Ok(_) if column.is_key_or_version => "the primary key and the version need a value in every row".into(),
            Ok(_) => {
                let fault = match value {
                    Some(_) => "the value is NULL, and the column is not nullable",
                    None => "the field is missing, and the column is neither nullable nor has a default",
                };
                return self.row.missing_values.push((position, fault));
            }
            Err(fault) => fault,
        };
        self.row.fault.get_or_insert((Some(column.spec.name.clone()), fault));
    }

    fn set_change(&mut self, value: Value<'_>) {
        let text = match value {
            Value::Null | Value::Json("null") => String::new(),
            Value::Text(text) => text.to_owned(),
            Value::Json(json) => serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()),
        };
        let (word, list) = text.split_at(text.find('[').unwrap_or(text.len()));
        let positions = || {
            let names: Vec<String> = serde_json::from_str(list).ok()?;
            let position = |name: &String| self.by_name.get(&fold_case(name)).copied();
            names.iter().map(|name| position(name).filter(|at| Some(*at) != self.change_type)).collect()
        };
        let fault = match (word.trim().to_ascii_lowercase().as_str(), list) {
            ("upsert" | "", "") => return,
            ("delete", "") => return self.row.change = Change::Delete,
            ("patch", "") => return self.row.change = Change::Patch(None),
            ("patch", _) => match positions() {
                Some(positions) => return self.row.change = Change::Patch(Some(positions)),
                None => "does not list columns of the table",
            },
            _ => "is neither upsert, patch nor delete",
        };
        self.fail(Some(CHANGE_TYPE), format!("{} {fault}", quoted(&text)));
    }

    /// The row's `_change_type`, and the positions of the columns that it sets, unless it sets all.
    fn take_change(&mut self) -> (Option<String>, Option<Vec<usize>>) {
        let is_given = |position: &usize| match &self.columns[*position] {
            _ if Some(*position) == self.keep_in && !self.row.kept.is_empty() => true,
            column => column.is_given || column.preset.is_some(),
        };
        let given = || (0..self.columns.len() - 1).filter(is_given).collect();
        let set = match &self.row.change {
            Change::Upsert => return (None, None),
            Change::Delete => None,
            Change::Patch(listed) => Some(listed.clone().unwrap_or_else(given)),
        };
        self.row.change = Change::Upsert;
        let Some(set) = set else { return (Some("delete".into()), Some(Vec::new())) };
        let names = serde_json::Value::from_iter(set.iter().map(|position| self.columns[*position].spec.name.as_str()));
        (Some(format!("patch{names}")), Some(set))
    }

    fn append_kept(&mut self, position: usize) {
        let mut members = std::mem::take(&mut self.row.kept);
        let given = self.row.keep_in_value.take();
        if members.is_empty() {
            return self.append(position, given.as_deref().map(Value::Json));
        }
        if let Some(given) = given.filter(|given| given != "null") {
            match given.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).map(str::trim) {
                Some("") => {}
                Some(own) => members.insert(0, own.to_owned()),
                None => {
                    let name = self.columns[position].spec.name.clone();
                    self.fail(Some(&name), "the value must be an object, since unknown fields are added to it".into());
                }
            }
        }
        self.append(position, Some(Value::Json(&format!("{{{}}}", members.join(",")))));
    }
}

impl Sink for RowBuilder {
    fn field(&mut self, name: &str, value: Value<'_>) {
        let Some(position) = self.position(name) else { return self.unknown_field(name, value) };
        if std::mem::replace(&mut self.columns[position].is_given, true) {
            return self.fail(Some(name), "the field appears twice; names match in any case".into());
        }
        match value {
            _ if Some(position) == self.change_type => self.set_change(value),
            _ if Some(position) != self.keep_in => self.append(position, Some(value)),
            Value::Null => self.row.keep_in_value = Some("null".into()),
            Value::Text(json) | Value::Json(json) => self.row.keep_in_value = Some(json.to_owned()),
        }
    }

    fn fail(&mut self, column: Option<&str>, message: String) {
        // An error about the whole row replaces an earlier error about one field, since a malformed row is the likely
        // cause of both.
        if column.is_none() || self.row.fault.is_none() {
            self.row.fault = Some((column.map(|name| name[..name.floor_char_boundary(200)].to_owned()), message));
        }
    }

    fn end_row(&mut self, raw: &mut dyn FnMut() -> String) {
        let (change, set) = self.take_change();
        for position in 0..self.columns.len() {
            let is_given = std::mem::take(&mut self.columns[position].is_given);
            if Some(position) == self.keep_in {
                self.append_kept(position);
            } else if Some(position) == self.change_type {
                self.append(position, change.as_deref().map(Value::Text));
            } else if !is_given && self.columns[position].preset.is_none() {
                self.append(position, None);
            }
        }
        let is_set = |(position, _): &(usize, _)| set.as_ref().is_none_or(|set| set.contains(position));
        let missing = self.row.missing_values.drain(..).find(is_set);
        let missing = missing.map(|(position, fault)| (Some(self.columns[position].spec.name.clone()), fault.into()));
        self.row.fault = self.row.fault.take().or(missing);
        self.good_rows += u64::from(self.row.fault.is_none());
        self.is_good.append(self.row.fault.is_none());
        if let Some((column, message)) = self.row.fault.take() {
            let error = RowError { row: self.row_number, column, message };
            if self.bad_rows == BadRows::Divert {
                let raw = raw();
                self.context.bytes += (raw.len() + error.message.len()) as u64;
                self.rejected.push(Rejected { error, raw });
            } else {
                self.error_count += 1;
                self.errors.extend((self.errors.len() < MAX_REPORTED_ERRORS).then_some(error));
            }
        }
        (self.row.fields, self.row_number) = (0, self.row_number + 1);
    }
}
