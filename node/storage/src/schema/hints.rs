//! Extracts the value at a path from JSON documents, and converts it to a hint's type.
//!
//! Files store the results, so these rules are part of the file format. SQL's `json_get_*` function for the same type
//! gives the same values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, StringArray, TimestampMicrosecondArray,
};
use arrow::compute::cast;
use eddyline_api::{ColumnType, Error, Result};
use jiter::{Jiter, Peek};

use crate::arrow_type;

enum Scalar {
    Text(String),
    /// The number's text, unparsed.
    Number(String),
    Bool(bool),
}

/// Extracts the value at `path` from each JSON document, as `column_type`. A value that is absent or does not fit the
/// type becomes NULL.
pub fn extract(documents: &dyn Array, path: &str, column_type: &ColumnType) -> Result<ArrayRef> {
    let documents = documents.as_string_opt::<i32>().ok_or_else(|| Error::internal("JSON is not text"))?;
    let (values, data_type) = (documents.iter().map(|document| find(document?, path)), arrow_type(column_type));
    Ok(match column_type {
        ColumnType::String => Arc::new(StringArray::from_iter(values.map(|value| value?.text()))),
        ColumnType::Bool => Arc::new(BooleanArray::from_iter(values.map(|value| value?.bool()))),
        ColumnType::Float64 => Arc::new(Float64Array::from_iter(values.map(|value| value?.float()))),
        ColumnType::Timestamp => {
            let micros = |text: String| Some(chrono::DateTime::parse_from_rfc3339(&text).ok()?.timestamp_micros());
            Arc::new(
                TimestampMicrosecondArray::from_iter(values.map(|value| micros(value?.text()?)))
                    .with_data_type(data_type),
            )
        }
        _ => {
            let (min, max) =
                column_type.integer_range().ok_or_else(|| Error::invalid_query(format!("no hint is {column_type}")))?;
            let integers = Decimal128Array::from_iter(
                values.map(|value| value?.integer().filter(|integer| (min..=max).contains(integer))),
            );
            integers
                .with_precision_and_scale(38, 0)
                .and_then(|integers| cast(&integers, &data_type))
                .map_err(Error::internal)?
        }
    })
}

/// Finds the scalar at `path`. If an object has a duplicate key, the first one wins.
fn find(document: &str, path: &str) -> Option<Scalar> {
    let mut json = Jiter::new(document.as_bytes());
    let mut next = json.peek().ok()?;
    for key in path.split('.') {
        next = match next {
            Peek::Object => {
                let mut is_found = json.known_object().ok()?? == key;
                while !is_found {
                    json.next_skip().ok()?;
                    is_found = json.next_key().ok()?? == key;
                }
                json.peek().ok()?
            }
            Peek::Array => (0..key.parse::<usize>().ok()?).try_fold(json.known_array().ok()??, |passed, _| {
                json.known_skip(passed).ok()?;
                json.array_step().ok()?
            })?,
            _ => return None,
        };
    }
    match next {
        Peek::String => json.known_str().ok().map(|text| Scalar::Text(text.to_owned())),
        Peek::True | Peek::False => Some(Scalar::Bool(next == Peek::True)),
        _ => Some(Scalar::Number(str::from_utf8(json.next_number_bytes().ok()?).ok()?.to_owned())),
    }
}

impl Scalar {
    fn text(self) -> Option<String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    fn bool(self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(flag) } else { self.text()?.parse().ok() }
    }

    fn integer(self) -> Option<i128> {
        let Self::Number(digits) = self else { return self.text()?.parse().ok() };
        digits
            .parse()
            .ok()
            .or_else(|| digits.parse::<f64>().ok().filter(|float| float.fract() == 0.0).map(|float| float as i128))
    }

    fn float(self) -> Option<f64> {
        let float: f64 = match self {
            Self::Number(digits) => {
                digits.parse::<i64>().map(|integer| integer as f64).or_else(|_| digits.parse()).ok()?
            }
            other => other.text()?.parse().ok()?,
        };
        Some(if float.is_nan() { f64::NAN } else { float })
    }
}
