//! `to_jsonb`. Unlike the JSON encoding of query results, it writes decimals as numbers, and times and bytes in
//! PostgreSQL's text formats.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Field};
use datafusion::error::Result;
use eddyline_formats::encode::JsonEncoder;
use eddyline_storage::is_json;

use crate::functions::map;
use crate::functions::text::to_text;

/// Converts each value to JSON text. With `holds_json`, strings are already JSON, and are not quoted.
pub fn to_json(values: &ArrayRef, holds_json: bool) -> Result<ArrayRef> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let each_as_text = |convert: &dyn Fn(&str) -> String| {
        map::<StringArray, _, _>(to_text(values)?.as_string::<i32>().iter(), |text| Ok(Some(quoted(&convert(text)))))
    };
    let nulls = values.logical_nulls();
    let rows = (0..values.len()).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then_some(row));
    match values.data_type() {
        DataType::Utf8 if holds_json => Ok(values.clone()),
        DataType::Decimal128(..) | DataType::Decimal256(..) => to_text(values),
        DataType::Binary | DataType::Date32 | DataType::Time64(_) => each_as_text(&str::to_owned),
        DataType::Timestamp(..) => each_as_text(&|time| time.replacen(' ', "T", 1).replace("+00", "+00:00")),
        DataType::List(element) => map::<StringArray, _, _>(values.as_list::<i32>().iter(), |elements| {
            let elements = to_json(&elements, holds_json || is_json(element))?;
            let texts: Vec<_> = (0..elements.len()).map(|row| text_at(&elements, row)).collect();
            Ok(Some(format!("[{}]", texts.join(", "))))
        }),
        DataType::Struct(fields) => {
            let columns = fields.iter().zip(values.as_struct().columns());
            let columns = columns.map(|(field, column)| Ok((quoted(field.name()), to_json(column, is_json(field))?)));
            let columns = columns.collect::<Result<Vec<_>>>()?;
            map::<StringArray, _, _>(rows, |row| {
                let members = columns.iter().map(|(key, column)| format!("{key}: {}", text_at(column, row)));
                Ok(Some(format!("{{{}}}", members.collect::<Vec<_>>().join(", "))))
            })
        }
        other => {
            let field = Arc::new(Field::new("", other.clone(), true));
            let mut encoder = JsonEncoder::new(&field, values)?;
            map::<StringArray, _, _>(rows, |row| {
                let json = encoder.text(row);
                Ok(Some(json.strip_suffix(".0").unwrap_or(json).to_owned()))
            })
        }
    }
}

fn text_at(texts: &ArrayRef, row: usize) -> &str {
    if texts.is_null(row) { "null" } else { texts.as_string::<i32>().value(row) }
}
