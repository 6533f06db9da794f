//! Writes the statement that would create a table or a view as it is.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use eddyline_api::{ColumnSpec, ColumnType, TableSpec};
use eddyline_catalog::View;
use eddyline_formats::decode::default_value;
use serde_json::Value as Json;

use super::types;
use crate::functions::catalog::{quote_identifier, quote_literal};
use crate::functions::text::to_text;

pub fn create_table_text(name: &str, spec: &TableSpec) -> String {
    let mut lines = Vec::from_iter(spec.columns.iter().map(column_text));
    lines.extend((!spec.primary_key.is_empty()).then(|| format!("PRIMARY KEY ({})", names(&spec.primary_key))));
    let options = options(serde_json::json!(spec), &["columns", "primaryKey"]);
    let with = if options.is_empty() { String::new() } else { format!(" WITH (\n    {}\n)", options.join(",\n    ")) };
    format!("CREATE TABLE {} (\n    {}\n){with}", quote_identifier(name), lines.join(",\n    "))
}

pub fn create_view_text(view: &View) -> String {
    let columns = &view.definition.columns;
    let is_renamed = columns.iter().any(|column| column.name != column.source);
    let list = is_renamed.then(|| format!(" ({})", names(columns.iter().map(|column| &column.name))));
    format!("CREATE VIEW {}{} AS\n{}", quote_identifier(&view.name), list.unwrap_or_default(), view.definition.query)
}

/// The column's default as a constant in SQL.
pub fn default_text(column: &ColumnSpec) -> Option<String> {
    let default = column.default.as_ref()?;
    let text = match (&column.column_type, default) {
        (ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_), _) => default.to_string(),
        (ColumnType::Bytes, Json::String(text)) => {
            format!("\\x{}", hex::encode(STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()?))
        }
        (ColumnType::Timestamp | ColumnType::Date, _) => {
            let text = to_text(&default_value(column).ok()??).ok()?;
            arrow::util::display::array_value_to_string(&text, 0).ok()?
        }
        (_, Json::String(text)) => text.clone(),
        _ => return Some(default.to_string()),
    };
    Some(quote_literal(&text))
}

fn names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(names.into_iter().map(|name| quote_identifier(name))).join(", ")
}

fn column_text(column: &ColumnSpec) -> String {
    let mut parts = vec![quote_identifier(&column.name), types::text(&column.column_type)];
    parts.extend((!column.nullable).then(|| "NOT NULL".to_owned()));
    parts.extend(default_text(column).map(|default| format!("DEFAULT {default}")));
    let options = options(serde_json::json!(column), &["name", "type", "nullable", "default"]);
    parts.extend((!options.is_empty()).then(|| format!("WITH ({})", options.join(", "))));
    parts.join(" ")
}

/// `key = value` for each member of `object` that SQL has no other syntax for.
fn options(object: Json, others: &[&str]) -> Vec<String> {
    let members = object.as_object().into_iter().flatten().filter(|(key, _)| !others.contains(&key.as_str()));
    let text = |value: &Json| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    members.map(|(key, value)| format!("{key} = {}", quote_literal(&text(value)))).collect()
}
