//! Turns Debezium's change events into rows.
//!
//! An event has an operation, the row `before` and `after` it, and its place in the `source`. It may be wrapped, with its
//! schema, as `{"schema": …, "payload": …}`. [`values`] undoes Debezium's encodings.

mod values;

use std::collections::HashMap;

use eddyline_api::{CHANGE_TYPE, TableSpec, UnknownFields, fold_case};
use serde::Deserialize;
use serde_json::value::RawValue;
use values::Schema;

use super::{RowBuilder, Sink, Value, json, quoted, surrogates};

/// Subtracted from a snapshot row's position. A change that the snapshot missed can lie before that position, if its
/// transaction was still open, and must replace the row all the same.
const SNAPSHOT_RANK: i64 = 1 << 62;

/// The last truncate of an input.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Truncation {
    /// Its version, if the table has a version column.
    pub version: Option<i64>,
    pub(super) rows_before: u64,
}

type Members<'a> = HashMap<String, &'a RawValue>;

#[derive(Default, Deserialize)]
struct Source {
    lsn: Option<i64>,
    #[serde(default)]
    snapshot: serde_json::Value,
}

pub struct Events {
    spec: TableSpec,
    /// The last event's schema as text, and that of its rows.
    schema: (String, Schema),
    pub truncation: Option<Truncation>,
}

/// A [`Sink`] for events, which passes their rows on.
pub struct Unwrapper<'a> {
    pub events: &'a mut Events,
    pub builder: &'a mut RowBuilder,
    /// Why the current event is no JSON object.
    pub fault: Option<String>,
}

/// Whether an event stands for a row. One that fails does, so that it is reported.
#[derive(PartialEq)]
enum Unwrapped {
    Row,
    Nothing,
}

impl Sink for Unwrapper<'_> {
    fn field(&mut self, _: &str, _: Value<'_>) {}

    fn fail(&mut self, _: Option<&str>, message: String) {
        self.fault = Some(message);
    }

    fn end_row(&mut self, raw: &mut dyn FnMut() -> String) {
        let text = raw();
        let outcome = match self.fault.take() {
            // Kafka's tombstone, which follows a delete.
            _ if text == "null" => Ok(Unwrapped::Nothing),
            Some(fault) => Err(fault),
            None => self.events.unwrap(&surrogates::replace_lone(&text), self.builder),
        };
        if outcome != Ok(Unwrapped::Nothing) {
            outcome.err().into_iter().for_each(|fault| self.builder.fail(None, fault));
            self.builder.end_row(&mut || text.clone());
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| format!("it is not a Debezium event: {error}"))
}

impl Events {
    pub fn new(spec: &TableSpec) -> Self {
        Self { spec: spec.clone(), schema: Default::default(), truncation: None }
    }

    fn unwrap(&mut self, text: &str, builder: &mut RowBuilder) -> Result<Unwrapped, String> {
        let mut event: Members<'_> = parse(text)?;
        let schema = event.get("schema").filter(|_| event.contains_key("payload")).map_or("null", |it| it.get());
        if schema != self.schema.0 {
            let envelope = parse::<Option<Schema>>(schema)?.unwrap_or_default();
            self.schema = (schema.to_owned(), envelope.field("after").cloned().unwrap_or_default());
        }
        if let Some(payload) = event.get("payload").filter(|_| !event.contains_key("op")) {
            let Some(payload) = parse(payload.get())? else { return Ok(Unwrapped::Nothing) };
            event = payload;
        }
        let member = |name: &str| event.get(name).map_or("null", |value| value.get());
        let Some(operation) = parse::<Option<String>>(member("op"))? else {
            let is_heartbeat = event.len() == 1 && event.contains_key("ts_ms");
            // A flattened row may have a `status` or a `ddl` too, and must not be skipped.
            let has = |names: [&str; 3]| names.iter().all(|name| event.contains_key(*name));
            let is_marker = has(["status", "id", "event_count"]) || has(["ddl", "source", "tableChanges"]);
            let fault = "it is not a Debezium event, since it has no op; send events whole, not flattened";
            return if is_heartbeat || is_marker { Ok(Unwrapped::Nothing) } else { Err(fault.into()) };
        };
        let (change, row) = match operation.as_str() {
            "r" | "c" | "u" => (None, member("after")),
            "d" => (Some("delete"), member("before")),
            "m" => return Ok(Unwrapped::Nothing),
            "t" => {
                self.check_schema_fits(builder)?;
                let version = self.version(&operation, member("source"))?;
                self.truncation = Some(Truncation { version, rows_before: builder.good_rows() });
                return Ok(Unwrapped::Nothing);
            }
            other => return Err(format!("the op {} is unknown", quoted(other))),
        };
        if let (Some(column), Some(version)) = (&self.spec.version_column, self.version(&operation, member("source"))?)
        {
            builder.field(column, Value::Text(&version.to_string()));
        }
        let is_partial = self.add_fields(&operation, row, builder)?;
        if let Some(change) = change.or(is_partial.then_some("patch")) {
            builder.field(CHANGE_TYPE, Value::Text(change));
        }
        Ok(Unwrapped::Row)
    }

    /// A truncate has no row to show that it is another table's, so its schema is held to the rules for a row.
    fn check_schema_fits(&self, builder: &RowBuilder) -> Result<(), String> {
        let fields = Vec::from_iter(self.schema.1.field_names());
        let takes_all = self.spec.input.unknown_fields != UnknownFields::Error;
        let unknown = fields.iter().copied().find(|name| !takes_all && builder.column(name).is_none());
        let is_there = |key: &str| fields.is_empty() || fields.iter().any(|name| fold_case(name) == fold_case(key));
        match unknown.or(self.spec.primary_key.iter().map(String::as_str).find(|key| !is_there(key))) {
            Some(name) => {
                Err(format!("the truncate seems to be another table's: only one has the column {}", quoted(name)))
            }
            None => Ok(()),
        }
    }

    /// `None` if the table has no version column.
    fn version(&self, operation: &str, source: &str) -> Result<Option<i64>, String> {
        if self.spec.version_column.is_none() {
            return Ok(None);
        }
        let Source { lsn, snapshot } =
            parse::<Option<Source>>(source).map_err(|fault| format!("{fault}, in its source"))?.unwrap_or_default();
        match lsn {
            // An incremental snapshot is in step with the changes.
            Some(lsn) if operation != "r" || snapshot == "incremental" => Ok(Some(lsn)),
            _ if operation == "r" => Ok(Some(lsn.unwrap_or(0).saturating_sub(SNAPSHOT_RANK))),
            _ => Err("the event has no source.lsn for the versionColumn; for this source, leave that out".into()),
        }
    }

    /// Returns whether a value is left out because it is unchanged.
    fn add_fields(&self, operation: &str, row: &str, builder: &mut RowBuilder) -> Result<bool, String> {
        if row == "null" {
            return Err("the event has no row; give the source's table a primary key or a REPLICA IDENTITY".into());
        }
        let (key, mut is_partial) = (self.spec.key_and_version(), false);
        json::for_each_member(row, |name, value| {
            let column = builder.column(name).cloned();
            // The other fields of a deleted row are made up, unless the replica identity is FULL.
            let is_needed = match &column {
                _ if operation == "d" => self.spec.position(name).is_some_and(|position| key.contains(&position)),
                column => column.is_some() || self.spec.input.unknown_fields != UnknownFields::Ignore,
            };
            let outcome = match values::is_unavailable(value) {
                _ if !is_needed => Ok(()),
                true if operation == "u" && column.is_some() => {
                    is_partial = true;
                    Ok(())
                }
                true => {
                    Err("the event lacks this unchanged value; give the source's table REPLICA IDENTITY FULL".into())
                }
                false => values::plain(value, self.schema.1.field(name), column.as_ref())
                    .map(|value| builder.field(name, Value::Json(&value))),
            };
            outcome.err().into_iter().for_each(|fault| builder.fail(Some(name), fault));
            Ok(())
        })?;
        Ok(is_partial)
    }
}
