//! Reads a request of Elasticsearch's bulk API: lines that alternate between an action and its document.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use chrono::DateTime;
use eddyline_api::{ColumnType, EpochUnit, Error, Result, UnknownFields, fold_case};
use serde::Deserialize;

use super::{Destination, Records};
use crate::decode::json::{for_each_member, unquote};
use crate::decode::{Sink, Value, numbers, quoted, surrogates};

const MAX_ITEMS: usize = 100_000;
const MAX_ACTION_BYTES: usize = 4_096;
const MAX_FIELDS: usize = 10_000;
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// The fields that give the time, each with whether it can mean nothing else.
const TIME_FIELDS: [(&str, bool); 4] = [("@timestamp", true), ("ts", true), ("timestamp", false), ("time", false)];
/// For each other column, the fields that fill it if the document has none of its own name. A dot also stands for nesting.
const SYNONYMS: [(&str, &[&str]); 5] = [
    ("message", &["msg", "log"]),
    ("level", &["log.level", "severity"]),
    ("service", &["service.name"]),
    ("trace_id", &["trace.id"]),
    ("span_id", &["span.id"]),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Index,
    Create,
    Update,
    Delete,
}

#[derive(Deserialize)]
struct Target {
    #[serde(rename = "_index")]
    index: Option<String>,
    #[serde(rename = "_id")]
    id: Option<serde_json::Value>,
}

#[derive(Debug, Clone)]
pub struct Item {
    pub action: Action,
    pub index: Option<String>,
    pub id: Option<String>,
    document: Bytes,
}

/// Fails on an action that cannot be read, since it is then unknown whether a document follows.
pub fn items(body: &Bytes) -> Result<Vec<Item>> {
    let lines = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body).split(|byte| *byte == b'\n');
    let mut lines = lines.map(<[u8]>::trim_ascii).zip(1..).filter(|(line, _)| !line.is_empty());
    let mut items = Vec::new();
    while let Some((line, number)) = lines.next() {
        if items.len() == MAX_ITEMS {
            return Err(Error::too_large("the number of actions", MAX_ITEMS as u64, "send fewer at a time"));
        }
        let parse = || serde_json::from_slice::<BTreeMap<Action, Target>>(line).ok().filter(|it| it.len() == 1);
        let parsed = (line.len() <= MAX_ACTION_BYTES).then(parse).flatten().and_then(|mut it| it.pop_first());
        let (action, Target { index, id }) = parsed.ok_or_else(|| {
            let line = quoted(&String::from_utf8_lossy(line));
            Error::invalid_request(format!("line {number}, {line}, is not an action like {{\"index\": {{}}}}"))
        })?;
        let document = if action == Action::Delete { None } else { lines.next() };
        items.push(Item {
            action,
            index,
            id: id.map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned)),
            document: document.map(|(line, _)| body.slice_ref(line)).unwrap_or_default(),
        });
    }
    Ok(items)
}

impl Records for Vec<Item> {
    fn read(&self, table: &mut Destination<'_>) -> Result<()> {
        for item in self {
            let text = match str::from_utf8(&item.document) {
                Ok("") => Err("no document follows the action".to_owned()),
                text => text.map_err(|_| "the document is not UTF-8".to_owned()),
            };
            if let Err(fault) = text.and_then(|text| add_document(table, &surrogates::replace_lone(text), item)) {
                table.row.fail(None, fault);
            }
            table.end_row(&mut || String::from_utf8_lossy(&item.document).into_owned())?;
        }
        Ok(())
    }
}

fn is_scalar(json: &str) -> bool {
    !json.starts_with(['{', '['])
}

/// The JSON for the column `ts`, or `None` if `json` is no time. A number counts seconds, milliseconds, microseconds or
/// nanoseconds, as loggers differ; only one of those gives a time between 1973 and 5138.
fn time_of(json: &str, is_certain: bool, is_in_millis: bool) -> Option<String> {
    let text = unquote(json).ok().filter(|text| !numbers::means_null(text.trim()))?;
    let Some(number) = text.parse::<f64>().ok().filter(|_| is_in_millis) else {
        return (is_certain || DateTime::parse_from_rfc3339(&text).is_ok()).then(|| json.to_owned());
    };
    let shift = [3, 0, -3, -6].into_iter().find(|shift| (1e11..1e14).contains(&(number * 10_f64.powi(*shift))))?;
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((&text, "0"));
    Some(format!("\"{digits}e{}\"", exponent.parse::<i64>().ok()? + i64::from(shift)))
}

fn add_document(table: &mut Destination<'_>, document: &str, item: &Item) -> Result<(), String> {
    let mut fields = Vec::new();
    for_each_member(document, |name, value| {
        fields.push((name.to_owned(), value));
        if fields.len() > MAX_FIELDS { Err(format!("a document has at most {MAX_FIELDS} fields")) } else { Ok(()) }
    })?;
    let keeps = table.spec.input.unknown_fields == UnknownFields::Keep;
    let mut filled = HashSet::new();
    // Shippers do not know the columns. So a field that only shares a column's name is kept like an unknown one.
    let mut fill = |table: &mut Destination<'_>, name: &str, value: &str| {
        let Some(column) = table.row.column(name) else { return false };
        let fits = match column.column_type {
            ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_) => true,
            _ => is_scalar(value),
        };
        let is_taken = (fits || !keeps) && value != "null" && filled.insert(fold_case(name));
        if is_taken {
            table.row.field(name, Value::Json(value));
        }
        is_taken
    };
    let is_in_millis = table.row.column("ts").is_some_and(|it| it.epoch_unit == Some(EpochUnit::Ms));
    for (wanted, is_certain) in TIME_FIELDS {
        fields.retain(|(name, value)| {
            let time = name.eq_ignore_ascii_case(wanted).then(|| time_of(value, is_certain, is_in_millis)).flatten();
            time.is_none_or(|time| !fill(table, "ts", &time))
        });
    }
    fill(table, "ts", &format!("\"{}\"", table.received_at));
    // The other fields join the document's own `attributes`, unless a key would then come twice.
    let names: HashSet<_> = fields.iter().map(|(name, _)| name.clone()).chain(["_id".into()]).collect();
    let clashes = |object: &str| {
        for_each_member(object, |key, _| if names.contains(key) { Err(String::new()) } else { Ok(()) }).is_err()
    };
    let keep_in = table.spec.input.keep_in.as_deref().unwrap_or_default();
    fields.retain(|(name, value)| {
        (keeps && name.eq_ignore_ascii_case(keep_in) && clashes(value)) || !fill(table, name, value)
    });
    for (column, synonym) in SYNONYMS.iter().flat_map(|(column, all)| all.iter().map(move |one| (column, one))) {
        fields.retain(|(name, value)| name != synonym || !is_scalar(value) || !fill(table, column, value));
        if let Some(value) = nested(&fields, synonym) {
            fill(table, column, value);
        }
    }
    for (name, value) in fields.iter().filter(|(_, value)| keeps || *value != "null") {
        table.row.unknown_field(name, Value::Json(value));
    }
    if let Some(id) = item.id.as_ref().filter(|_| keeps || table.row.column("_id").is_some()) {
        table
            .row
            .field(if fields.iter().any(|(name, _)| name == "_id") { "_action_id" } else { "_id" }, Value::Text(id));
    }
    Ok(())
}

/// The scalar at `path`, which has two steps.
fn nested<'a>(fields: &[(String, &'a str)], path: &str) -> Option<&'a str> {
    let ((outer, inner), mut found) = (path.split_once('.')?, None);
    let (_, object) = fields.iter().find(|(name, value)| name == outer && value.starts_with('{'))?;
    let search = for_each_member(object, |name, value| {
        found = found.or((name == inner && is_scalar(value)).then_some(value));
        Ok(())
    });
    search.ok().and(found)
}
