//! Reads a request of Elasticsearch's bulk API: lines that alternate between an action and its document.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use eddyline_api::{ColumnType, Error, Result, UnknownFields, fold_case};
use serde::Deserialize;

use super::{Destination, Records};
use crate::decode::input::not_utf8;
use crate::decode::json::for_each_member;
use crate::decode::{Sink, Value, quoted, surrogates};

const MAX_ITEMS: usize = 100_000;
const MAX_ACTION_BYTES: usize = 4_096;
const MAX_FIELDS: usize = 10_000;
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// For each column, the fields that fill it if the document has none of its own name. A dot also stands for nesting.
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
            let text = str::from_utf8(&item.document).map_err(|_| not_utf8());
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
            ColumnType::Json if table.spec.input.keep_in.as_ref() == Some(&column.name) => value.starts_with('{'),
            ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_) => true,
            _ => is_scalar(value),
        };
        let is_taken = (fits || !keeps) && value != "null" && filled.insert(fold_case(name));
        if is_taken {
            table.row.field(name, Value::Json(value));
        }
        is_taken
    };
    fields.retain(|(name, value)| name != "@timestamp" || !fill(table, "ts", value));
    fields.retain(|(name, value)| !fill(table, name, value));
    for (column, synonym) in SYNONYMS.iter().flat_map(|(column, all)| all.iter().map(move |one| (column, one))) {
        fields.retain(|(name, value)| name != synonym || !is_scalar(value) || !fill(table, column, value));
        if let Some(value) = nested(&fields, synonym) {
            fill(table, column, value);
        }
    }
    fill(table, "ts", &format!("\"{}\"", table.received_at));
    for (name, value) in fields.iter().filter(|(_, value)| keeps || *value != "null") {
        table.row.unknown_field(name, Value::Json(value));
    }
    if let Some(id) = item.id.as_ref().filter(|_| keeps || table.row.column("_id").is_some()) {
        table.row.field("_id", Value::Text(id));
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
