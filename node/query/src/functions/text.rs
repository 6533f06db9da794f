//! PostgreSQL's text format for each type, and the text functions in which DataFusion differs from PostgreSQL.

use std::fmt::{Display, LowerExp, Write};

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::kernels::length::length;
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Float32Type, Float64Type, IntervalMonthDayNanoType, IntervalUnit, Time64MicrosecondType,
    TimeUnit, TimestampMicrosecondType,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::common::exec_err;
use datafusion::error::Result;
use eddyline_formats::encode::{clock_text, interval_text};

use super::decimal::Decimal;
use super::{Function, both, map, text, time};

pub const ALL: &[&Function] = &[&BASE64, &BYTE_LENGTH, &OUTPUT_TEXT, &SUBSTRING];

/// `encode(bytes, 'base64')`. As in PostgreSQL, a line feed follows each full line of 76 characters.
pub const BASE64: Function = Function::new("base64_lines", text, |call| {
    let line = |bytes: &[u8]| STANDARD.encode(bytes) + if bytes.len() == 57 { "\n" } else { "" };
    texts(call.array(0)?.as_binary::<i32>(), |bytes| Ok(bytes.chunks(57).map(line).collect()))
});

pub const BYTE_LENGTH: Function =
    Function::new("byte_length", |_| DataType::Int32, |call| Ok(length(&call.values[0])?));

/// Like a cast to text, but booleans are `t` and `f`, as in `concat` and in arrays.
pub const OUTPUT_TEXT: Function = Function::new("output_text", text, |call| output_text(&call.array(0)?));

/// `substring(text, start [, count])`, where the first character is at position 1. Positions before 1 hold no
/// characters but still count towards `count`, so `substring('abc', 0, 2)` is `a`.
pub const SUBSTRING: Function = Function::new("substring_at", text, |call| {
    let counts: Vec<_> =
        if call.values.len() > 2 { call.integers(2).collect() } else { vec![Some(i64::MAX); call.rows] };
    map::<StringArray, _, _>(
        both(both(call.texts(0), call.integers(1)), counts.into_iter()),
        |((text, start), count)| {
            if count < 0 {
                return exec_err!("a substring cannot have a negative length");
            }
            let skipped = start.max(1) - 1;
            let count = if count == i64::MAX { count } else { start.saturating_add(count).saturating_sub(skipped + 1) };
            let offset =
                |text: &str, chars: i64| text.char_indices().nth(chars.max(0) as usize).map_or(text.len(), |at| at.0);
            let rest = &text[offset(text, skipped)..];
            Ok(Some(&rest[..offset(rest, count)]))
        },
    )
});

/// The values as PostgreSQL's protocol sends them in its text format. `zone` is the session's, unless that is UTC.
pub fn sent_text(values: &ArrayRef, zone: Option<&str>) -> Result<ArrayRef> {
    let element =
        if let DataType::List(element) = values.data_type() { element.data_type() } else { values.data_type() };
    match zone.filter(|_| matches!(element, DataType::Timestamp(_, Some(_)))) {
        Some(zone) => output_text(&time::session::convert(values, zone.parse()?, "text")?),
        None => output_text(values),
    }
}

fn output_text(values: &ArrayRef) -> Result<ArrayRef> {
    match values.as_boolean_opt() {
        Some(flags) => map::<StringArray, _, _>(flags.iter(), |flag| Ok(Some(if flag { "t" } else { "f" }))),
        None => to_text(values),
    }
}

fn texts<In>(values: impl IntoIterator<Item = Option<In>>, to_text: impl Fn(In) -> Result<String>) -> Result<ArrayRef> {
    map::<StringArray, _, _>(values.into_iter(), |value| to_text(value).map(Some))
}

/// Casts `values` to text, in PostgreSQL's formats.
pub fn to_text(values: &ArrayRef) -> Result<ArrayRef> {
    match values.data_type() {
        DataType::Float32 => texts(values.as_primitive::<Float32Type>(), |float| Ok(float_text(float, f32::DIGITS))),
        DataType::Float64 => texts(values.as_primitive::<Float64Type>(), |float| Ok(float_text(float, f64::DIGITS))),
        DataType::Decimal128(..) | DataType::Decimal256(..) => {
            texts(Decimal::read(values), |value| Ok(value.to_string()))
        }
        DataType::Date32 => texts(values.as_primitive::<Date32Type>(), time::format::date),
        DataType::Time64(TimeUnit::Microsecond) => {
            texts(values.as_primitive::<Time64MicrosecondType>(), |micros| Ok(clock_text(micros.unsigned_abs())))
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let suffix = if zone.is_some() { "+00" } else { "" };
            texts(values.as_primitive::<TimestampMicrosecondType>(), |micros| time::format::timestamp(micros, suffix))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            texts(values.as_primitive::<IntervalMonthDayNanoType>(), |interval| Ok(interval_text(interval)))
        }
        DataType::Binary => texts(values.as_binary::<i32>(), |bytes| {
            Ok(bytes.iter().fold("\\x".to_owned(), |text, byte| text + &format!("{byte:02x}")))
        }),
        DataType::List(element) => texts(values.as_list::<i32>().iter(), |elements| {
            let is_nested = matches!(element.data_type(), DataType::List(_));
            let spelled = output_text(&elements)?;
            let quoted = spelled.as_string::<i32>().iter().map(|text| match text {
                None => "NULL".to_owned(),
                Some(text) if is_nested || !needs_quotes(text) => text.to_owned(),
                Some(text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
            });
            Ok(format!("{{{}}}", quoted.collect::<Vec<_>>().join(",")))
        }),
        DataType::Struct(_) | DataType::Map(..) => {
            exec_err!("a row or a map cannot be cast to text; select its fields")
        }
        kind if kind.is_integer() => Ok(cast(values, &DataType::Utf8)?),
        _ => Ok(cast_with_options(values, &DataType::Utf8, &CastOptions { safe: false, ..CastOptions::default() })?),
    }
}

fn needs_quotes(element: &str) -> bool {
    element.is_empty()
        || element.eq_ignore_ascii_case("null")
        || element.contains(|char: char| char.is_ascii_whitespace() || "{},\"\\".contains(char))
}

/// The shortest text that parses back to `float`. It has an exponent if the magnitude is below 1e-4, or has more than
/// `digits` digits before the point.
fn float_text<F: Display + LowerExp + Into<f64> + Copy>(float: F, digits: u32) -> String {
    // Most floats plainly need no exponent, and so are formatted only once.
    if (1e-3..10_f64.powi(digits as i32 - 1)).contains(&float.into().abs()) {
        let mut text = String::with_capacity(24);
        _ = write!(text, "{float}");
        return text;
    }
    let scientific = format!("{float:e}");
    match scientific.split_once('e').and_then(|(mantissa, exponent)| Some((mantissa, exponent.parse::<i32>().ok()?))) {
        Some((mantissa, exponent)) if exponent < -4 || exponent >= digits as i32 => {
            format!("{mantissa}e{exponent:+03}")
        }
        Some(_) => float.to_string(),
        None => scientific.replace("inf", "Infinity"),
    }
}
