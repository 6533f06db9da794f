//! Edits to a table's spec. They work on the spec's JSON, so that every key of a spec is an option in SQL.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::{ColumnType, Error, Result, TableSpec, fold_case, from_json, sqlstate};
use serde_json::{Value as Json, json};
use sqlparser::ast::{Expr, UnaryOperator, Value};
use sqlparser::dialect::Precedence;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::failure::from_datafusion;
use crate::functions::cast::parse_bytes;
use crate::functions::list;
use crate::functions::time::parse;
use crate::sql::Eddyline;
use crate::sql::words::{Parsed, refuse};

/// The keys whose values list columns, and may be written as `'a, b'`.
const COLUMN_LISTS: [&str; 2] = ["clusterBy", "primaryKey"];

#[derive(Debug, Clone)]
pub enum Edit {
    AddColumn {
        name: String,
        column_type: ColumnType,
        if_not_exists: bool,
        details: Vec<Edit>,
    },
    DropColumn {
        name: String,
        if_exists: bool,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    /// Sets a key of the spec or of a column, or with `None` removes it. The keys of nested objects are joined by dots.
    Set {
        column: Option<String>,
        key: String,
        value: Option<Json>,
    },
    /// `value` is a [`constant`].
    Default {
        column: String,
        value: Json,
    },
    PrimaryKey(Vec<String>),
    AddIndex(Json),
}

impl Edit {
    pub fn set(column: Option<&str>, key: &str, value: Option<Json>) -> Self {
        Self::Set { column: column.map(str::to_owned), key: key.to_owned(), value }
    }

    fn apply(&self, spec: &mut Json, zone: Option<&str>) -> Result<()> {
        match self {
            Self::AddColumn { name, column_type, if_not_exists, details } => match column(spec, name) {
                Ok(_) if *if_not_exists => {}
                Ok(_) => return Err(duplicate(name)),
                Err(_) => {
                    push(&mut spec["columns"], json!({"name": name, "type": column_type}));
                    details.iter().try_for_each(|detail| detail.apply(spec, zone))?;
                }
            },
            Self::DropColumn { name, if_exists } => match column(spec, name).map(|column| column.clone()) {
                Ok(dropped) => drop_column(spec, &dropped),
                Err(_) if *if_exists => {}
                Err(error) => return Err(error),
            },
            Self::RenameColumn { from, to } => {
                if fold_case(from) != fold_case(to) && column(spec, to).is_ok() {
                    return Err(duplicate(to));
                }
                let renamed = column(spec, from)?;
                if renamed["renamedFrom"].is_null() {
                    renamed["renamedFrom"] = renamed["name"].clone();
                }
                renamed["name"] = json!(to);
                rename_references(spec, from, to);
            }
            Self::Set { column: None, key, .. } if key.split('.').next() == Some("columns") => {
                return Err(Error::invalid_query("columns is not an option; list the columns, or use ADD COLUMN"));
            }
            Self::Set { column: name, key, value } => {
                let value = value.as_ref().map(|value| option_value(key, value)).transpose()?;
                set(if let Some(name) = name { column(spec, name)? } else { spec }, key, value);
            }
            Self::Default { column: name, value } => {
                let column = column(spec, name)?;
                let column_type = serde_json::from_value(column["type"].clone()).map_err(Error::invalid_query)?;
                let context = format!("the default of {name:?}");
                column["default"] = appended(value, &column_type, zone).map_err(|error| error.within(context))?;
            }
            Self::PrimaryKey(_) if !spec["primaryKey"].is_null() => {
                return Err(Error::invalid_query("a table has one primary key; write PRIMARY KEY (a, b)"));
            }
            Self::PrimaryKey(names) => spec["primaryKey"] = json!(names),
            Self::AddIndex(index) if spec["indexes"].as_array().is_some_and(|known| known.contains(index)) => {}
            Self::AddIndex(index) => push(&mut spec["indexes"], index.clone()),
        }
        Ok(())
    }
}

/// `spec` after `edits`, not yet validated. `zone` is the session's.
pub fn edited(spec: &TableSpec, edits: &[Edit], zone: Option<&str>) -> Result<TableSpec> {
    let mut spec = serde_json::to_value(spec).map_err(Error::internal)?;
    edits.iter().try_for_each(|edit| edit.apply(&mut spec, zone))?;
    from_json(spec.to_string().as_bytes())
}

fn duplicate(name: &str) -> Error {
    Error::sql(sqlstate::DUPLICATE_COLUMN, format!("there is already a column {name:?}"))
}

/// Whether `reference`, which is a name or a list of names, has `name`.
fn names(reference: &Json, name: &str) -> bool {
    match reference {
        Json::Array(list) => list.iter().any(|reference| names(reference, name)),
        other => other.as_str().is_some_and(|own| fold_case(own) == fold_case(name)),
    }
}

/// As in PostgreSQL, the column's indexes go with it. Any other option that names it then fails the validation.
fn drop_column(spec: &mut Json, dropped: &Json) {
    let name = dropped["name"].as_str().unwrap_or_default();
    for (list, key) in [("columns", "name"), ("indexes", "column"), ("projections", "clusterBy")] {
        if let Some(Json::Array(items)) = spec.get_mut(list) {
            items.retain(|item| !names(&item[key], name));
        }
    }
    push(&mut spec["dropColumns"], dropped.get("renamedFrom").unwrap_or(&dropped["name"]).clone());
}

fn rename_references(spec: &mut Json, from: &str, to: &str) {
    let rename = |reference: Option<&mut Json>| {
        let all = match reference {
            Some(Json::Array(list)) => &mut list[..],
            Some(name) => std::slice::from_mut(name),
            None => &mut [],
        };
        all.iter_mut().filter(|name| names(name, from)).for_each(|name| *name = json!(to));
    };
    for path in ["/clusterBy", "/primaryKey", "/versionColumn", "/retention/column", "/input/keepIn"] {
        rename(spec.pointer_mut(path));
    }
    for (list, key) in [("indexes", "column"), ("projections", "clusterBy")] {
        let items = spec.get_mut(list).and_then(Json::as_array_mut);
        items.into_iter().flatten().for_each(|item| rename(item.get_mut(key)));
    }
}

fn column<'a>(spec: &'a mut Json, name: &str) -> Result<&'a mut Json> {
    let found = spec["columns"].as_array_mut().into_iter().flatten().find(|column| names(&column["name"], name));
    found.ok_or_else(|| Error::sql(sqlstate::UNDEFINED_COLUMN, format!("there is no column {name:?}")))
}

fn push(list: &mut Json, element: Json) {
    match list {
        Json::Array(elements) => elements.push(element),
        _ => *list = json!([element]),
    }
}

fn set(object: &mut Json, key: &str, value: Option<Json>) {
    if !object.is_object() {
        *object = json!({});
    }
    match (key.split_once('.'), value) {
        (Some((first, _)), None) if object[first].is_null() => {}
        (Some((first, rest)), value) => set(&mut object[first], rest, value),
        (None, Some(value)) => object[key] = value,
        (None, None) => drop(object.as_object_mut().map(|members| members.shift_remove(key))),
    }
}

/// Text that looks like a JSON array or object is one. So is a number with a point, which a [`constant`] keeps as text.
fn option_value(key: &str, written: &Json) -> Result<Json> {
    Ok(match written.as_str() {
        Some(text) if text.trim_start().starts_with(['[', '{']) => {
            serde_json::from_str(text).map_err(|fault| Error::invalid_query(format!("{key} is not JSON: {fault}")))?
        }
        Some(text) if COLUMN_LISTS.contains(&key) => text.split(',').map(str::trim).collect(),
        Some(text) if key.starts_with("settings.") => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        _ => written.clone(),
    })
}

/// Writes a constant as an append would, which is how a spec holds a default.
fn appended(constant: &Json, column_type: &ColumnType, zone: Option<&str>) -> Result<Json> {
    let json =
        |text: &str| serde_json::from_str(text).map_err(|fault| Error::invalid_query(format!("not JSON: {fault}")));
    let sql = |outcome: datafusion::error::Result<Json>| outcome.map_err(from_datafusion);
    match (constant, column_type) {
        (Json::Array(elements), ColumnType::List(element)) => {
            elements.iter().map(|value| appended(value, element, zone)).collect()
        }
        (Json::String(text), ColumnType::List(_)) if text.trim_start().starts_with('{') => {
            appended(&sql(list::parse(text).map(|elements| json!(elements)))?, column_type, zone)
        }
        (Json::String(text), ColumnType::Json | ColumnType::List(_) | ColumnType::Struct(_)) => json(text),
        (Json::String(text), ColumnType::Bytes) => sql(parse_bytes(text).map(|bytes| STANDARD.encode(bytes).into())),
        (Json::String(text), ColumnType::Float32 | ColumnType::Float64) => json(text).or(Ok(constant.clone())),
        (Json::String(text), ColumnType::Timestamp) => {
            let micros = zone.map(str::parse).transpose().and_then(|zone| parse::instant_in(text, zone));
            let time = micros.map(chrono::DateTime::from_timestamp_micros);
            sql(time.map(|time| json!(time.map(|time| time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true)))))
        }
        _ => Ok(constant.clone()),
    }
}

/// Parses an option's key. `cluster_by` is another spelling of `clusterBy`, but a setting's name stays as it is.
pub fn option(parser: &mut Parser<'_>) -> Parsed<String> {
    let mut parts: Vec<String> = Vec::new();
    while parts.is_empty() || parts.len() < 3 && parser.consume_token(&Token::Period) {
        let written = parser.parse_identifier()?.value;
        let lower = written.to_ascii_lowercase();
        let mut words = lower.split('_').filter(|word| word.is_ascii() && !word.is_empty());
        let capital = |word: &str| word[..1].to_ascii_uppercase() + &word[1..];
        parts.push(match parts.first().map(String::as_str) {
            Some("settings") => lower.clone(),
            _ if written.contains('_') || written == written.to_ascii_uppercase() => {
                words.next().unwrap_or_default().to_owned() + &words.map(capital).collect::<String>()
            }
            _ => written,
        });
    }
    Ok(parts.join("."))
}

/// Parses a literal, or an array of them. A cast is ignored, since the column or the option has the type. A number that
/// is not an integer stays text, so that it keeps its digits.
pub fn constant(parser: &mut Parser<'_>) -> Parsed<Json> {
    // Stop before NOT NULL, which would otherwise be read as an operator.
    let tighter = sqlparser::dialect::Dialect::prec_value(&Eddyline::default(), Precedence::PgOther);
    value_of(&parser.parse_subexpr(tighter)?)
}

fn value_of(written: &Expr) -> Parsed<Json> {
    let number = |digits: String| digits.parse::<i64>().map_or(Json::String(digits), Json::from);
    let literal = |value: &Value| match value {
        Value::Null => Some(Json::Null),
        Value::Boolean(flag) => Some(Json::Bool(*flag)),
        Value::Number(digits, _) => Some(number(digits.clone())),
        other => other.clone().into_string().map(Json::String),
    };
    let value = match written {
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => return value_of(inner),
        Expr::Array(array) => return array.elem.iter().map(value_of).collect(),
        Expr::Value(value) => literal(&value.value),
        Expr::TypedString(typed) => literal(&typed.value.value),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
            Expr::Value(value) if matches!(value.value, Value::Number(..)) => Some(number(format!("-{value}"))),
            _ => None,
        },
        _ => None,
    };
    value.map_or_else(|| refuse(format!("a default or an option is a constant, which {written} is not")), Ok)
}
