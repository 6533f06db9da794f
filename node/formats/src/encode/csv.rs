//! Writes CSV, with NULL as an empty field and the empty string as `""`. Arrow's writer does not distinguish the two.

use std::fmt::Write;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::json::{Formatter, JsonEncoder, custom_formatter};

pub fn write_header(schema: &Schema, out: &mut Vec<u8>) {
    for (position, field) in schema.fields().iter().enumerate() {
        out.extend((position > 0).then_some(b','));
        write_field(field.name(), out);
    }
    out.push(b'\n');
}

pub fn write_rows(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<(), ArrowError> {
    let mut columns = Vec::new();
    for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        columns.push((values.logical_nulls(), spelling(field, values)?));
    }
    let mut text = String::new();
    for row in 0..batch.num_rows() {
        for (position, (nulls, spell)) in columns.iter_mut().enumerate() {
            out.extend((position > 0).then_some(b','));
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                text.clear();
                spell(row, &mut text);
                write_field(&text, out);
            }
        }
        out.push(b'\n');
    }
    Ok(())
}

/// The formatter for a column's values. Lists, structs and maps are written as JSON.
fn spelling<'a>(field: &'a FieldRef, values: &'a dyn Array) -> Result<Formatter<'a>, ArrowError> {
    if let Some(spelling) = custom_formatter(values)? {
        return Ok(spelling);
    }
    if values.data_type().is_nested() {
        let mut json = JsonEncoder::new(field, values)?;
        return Ok(Box::new(move |row, text| text.push_str(json.text(row))));
    }
    let formatter = ArrayFormatter::try_new(values, const { &FormatOptions::new() })?;
    Ok(Box::new(move |row, text| _ = write!(text, "{}", formatter.value(row))))
}

/// Writes a field, quoted if it is blank or contains a quote or anything that a reader could take for a delimiter.
fn write_field(text: &str, out: &mut Vec<u8>) {
    match text.trim().is_empty() || text.contains([',', '"', '\n', '\r', ';', '\t', '|']) {
        true => out.extend(format!("\"{}\"", text.replace('"', "\"\"")).bytes()),
        false => out.extend_from_slice(text.as_bytes()),
    }
}
