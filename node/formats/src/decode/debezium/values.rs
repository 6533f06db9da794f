//! Rewrites the values of a change event as those of an ordinary JSON row.
//!
//! An event's schema says what a number or a string stands for. Without one, the column's type has to, and a value that
//! could then be read in two ways is refused.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::i256;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, NaiveTime, SecondsFormat};
use eddyline_api::{ColumnSpec, ColumnType};
use serde::Deserialize;

use crate::decode::{json, quoted};

/// What Debezium sends for a large value that an update left unchanged.
const UNAVAILABLE: &str = "__debezium_unavailable_value";
const UNAVAILABLE_IN_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const UNAVAILABLE_AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// The longest of those forms, which is an array of the placeholder's bytes, with spaces.
const MAX_UNAVAILABLE_BYTES: usize = 200;
const NEEDS_SCHEMA: &str = "turn on the converter's schemas.enable";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Schema {
    field: String,
    #[serde(rename = "type")]
    physical_type: String,
    name: String,
    parameters: HashMap<String, String>,
    fields: Vec<Schema>,
    items: Option<Box<Schema>>,
}

impl Schema {
    pub fn field(&self, name: &str) -> Option<&Self> {
        self.fields.iter().find(|schema| schema.field == name)
    }

    pub fn field_names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|schema| schema.field.as_str())
    }
}

pub fn is_unavailable(json: &str) -> bool {
    use serde_json::Value;
    let is_word = |text: &str| [UNAVAILABLE, UNAVAILABLE_IN_BASE64].contains(&text);
    let is_candidate = json.len() <= MAX_UNAVAILABLE_BYTES && json.starts_with(['"', '[', '{']);
    match is_candidate.then(|| serde_json::from_str(json).ok()).flatten() {
        Some(Value::String(text)) => is_word(&text) || (text.starts_with('{') && is_unavailable(&text)),
        Some(Value::Object(members)) => members.len() == 1 && members.contains_key(UNAVAILABLE),
        Some(Value::Array(elements)) => match &elements[..] {
            [Value::String(text)] => is_word(text) || text == UNAVAILABLE_AS_UUID,
            numbers => numbers.iter().map(Value::as_u64).eq(UNAVAILABLE.bytes().map(|byte| Some(byte.into()))),
        },
        _ => false,
    }
}

/// `column` is the one that takes the value, if any does.
pub fn plain<'a>(json: &'a str, schema: Option<&Schema>, column: Option<&ColumnSpec>) -> Result<Cow<'a, str>, String> {
    let has_unit = column.is_some_and(|column| column.epoch_unit.is_some());
    convert(json, schema, column.map(|column| &column.column_type), has_unit)
}

fn convert<'a>(
    json: &'a str,
    schema: Option<&Schema>,
    target: Option<&ColumnType>,
    has_unit: bool,
) -> Result<Cow<'a, str>, String> {
    if json == "null" || (target.is_some_and(|target| target.integer_range().is_some()) && integer(json).is_ok()) {
        return Ok(json.into());
    }
    if json.starts_with('[') {
        let element = if let Some(ColumnType::List(element)) = target { Some(&**element) } else { None };
        let (schema, mut elements) = (schema.and_then(|schema| schema.items.as_deref()), Vec::new());
        json::for_each_element(json, |value| {
            convert(value, schema, element, has_unit).map(|value| elements.push(value.into_owned()))
        })?;
        return Ok(format!("[{}]", elements.join(",")).into());
    }
    let text = match schema {
        Some(schema) if schema.name == "io.debezium.data.Json" && target != Some(&ColumnType::String) => {
            return document(json);
        }
        Some(schema) => by_schema(json, schema, target)?,
        None if target == Some(&ColumnType::Json) => return document(json),
        None => by_target(json, target, has_unit)?,
    };
    Ok(text.map_or(json.into(), |text| serde_json::Value::from(text).to_string().into()))
}

/// The value as text, or `None` if it is plain already.
fn by_schema(json: &str, schema: &Schema, target: Option<&ColumnType>) -> Result<Option<String>, String> {
    let name = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."]
        .into_iter()
        .find_map(|package| schema.name.strip_prefix(package));
    Ok(Some(match name.unwrap_or_default() {
        "Date" => date(json)?,
        "Timestamp" => timestamp(json, 1_000_000)?,
        "MicroTimestamp" => timestamp(json, 1_000)?,
        "NanoTimestamp" => timestamp(json, 1)?,
        "Time" => time(json, 1_000_000)?,
        "MicroTime" => time(json, 1_000)?,
        "NanoTime" => time(json, 1)?,
        "VariableScaleDecimal" => scaled_decimal(json)?,
        "Decimal" if json.starts_with('"') => {
            let scale = schema.parameters.get("scale").and_then(|scale| scale.parse().ok());
            decimal(&json::unquote(json)?, scale.ok_or("the schema of the decimal has no scale")?)?
        }
        _ if schema.physical_type == "bytes" && json.starts_with('"') && target.is_some_and(is_number) => {
            return Err("the value is binary, and the column takes numbers".into());
        }
        _ => return Ok(None),
    }))
}

fn is_number(target: &ColumnType) -> bool {
    use ColumnType::{Decimal, Float32, Float64};
    matches!(target, Decimal { .. } | Float32 | Float64) || target.integer_range().is_some()
}

fn by_target(json: &str, target: Option<&ColumnType>, has_unit: bool) -> Result<Option<String>, String> {
    // Digits are base64 too, but only of a few negative numbers. A source that sends base64 is refused for the others.
    let is_number_text = |text: &str| text == "Infinity" || text.bytes().all(|byte| byte.is_ascii_digit());
    let base64 = || json::plain_string(json).filter(|text| !is_number_text(text) && STANDARD.decode(text).is_ok());
    match target {
        Some(ColumnType::Date) if integer(json).is_ok() => date(json).map(Some),
        Some(ColumnType::Timestamp | ColumnType::Time) if integer(json).is_ok() && !has_unit => {
            Err(format!("the unit of {json} is unknown; {NEEDS_SCHEMA}, or give the column an epochUnit"))
        }
        Some(target) if is_number(target) && json.starts_with('{') => scaled_decimal(json).map(Some),
        Some(target) if is_number(target) && base64().is_some() => Err(format!(
            "{} may be a decimal in base64, whose scale is unknown; {NEEDS_SCHEMA}",
            quoted(&json::unquote(json)?)
        )),
        _ => Ok(None),
    }
}

/// The JSON that a string holds.
fn document(json: &str) -> Result<Cow<'_, str>, String> {
    Ok(json::compact(&json::unquote(json)?)?.into_owned().into())
}

fn integer(json: &str) -> Result<i64, String> {
    json.parse().map_err(|_| format!("{} is not an integer", quoted(json)))
}

fn out_of_range(json: &str) -> String {
    format!("{json} is out of range, as an infinite date or time is")
}

fn date(json: &str) -> Result<String, String> {
    let midnight = integer(json)?.checked_mul(86_400).and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    midnight.map(|midnight| midnight.date_naive().to_string()).ok_or_else(|| out_of_range(json))
}

fn micros(json: &str, nanos_per_unit: i128) -> Result<i64, String> {
    (i128::from(integer(json)?) * nanos_per_unit).div_euclid(1_000).try_into().map_err(|_| out_of_range(json))
}

fn timestamp(json: &str, nanos_per_unit: i128) -> Result<String, String> {
    let instant = DateTime::from_timestamp_micros(micros(json, nanos_per_unit)?).ok_or_else(|| out_of_range(json))?;
    Ok(instant.to_rfc3339_opts(SecondsFormat::AutoSi, true))
}

fn time(json: &str, nanos_per_unit: i128) -> Result<String, String> {
    match NaiveTime::MIN.overflowing_add_signed(chrono::TimeDelta::microseconds(micros(json, nanos_per_unit)?)) {
        (time, 0) => Ok(time.to_string()),
        _ => Err(format!("{json} is not a time before 24:00")),
    }
}

fn scaled_decimal(json: &str) -> Result<String, String> {
    #[derive(Deserialize)]
    struct Scaled {
        scale: i32,
        value: String,
    }
    let Scaled { scale, value } = serde_json::from_str(json).map_err(|_| format!("{} is no decimal", quoted(json)))?;
    decimal(&value, scale)
}

/// `base64` has the unscaled value, in big-endian two's complement.
fn decimal(base64: &str, scale: i32) -> Result<String, String> {
    let bytes = STANDARD.decode(base64).ok().filter(|bytes| (1..=32).contains(&bytes.len()));
    let bytes = bytes.ok_or_else(|| format!("{} is not a decimal of up to 76 digits", quoted(base64)))?;
    let mut extended = [if bytes[0] < 0x80 { 0 } else { 0xFF }; 32];
    extended[32 - bytes.len()..].copy_from_slice(&bytes);
    let unscaled = i256::from_be_bytes(extended).to_string();
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    Ok(match scale {
        0 => unscaled,
        1..=1_000 => {
            let padded = format!("{digits:0>width$}", width = scale as usize + 1);
            let (whole, fraction) = padded.split_at(padded.len() - scale as usize);
            format!("{sign}{whole}.{fraction}")
        }
        _ => format!("{unscaled}e{}", -i64::from(scale)),
    })
}
