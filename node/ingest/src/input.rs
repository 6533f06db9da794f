//! Input in any format, to Arrow batches in a table's schema.
//!
//! A reader ([`csv`], [`json`], [`lines`], [`columnar`]) cuts the input into rows of named values, and the
//! [`Assembler`] converts them. So a value means the same in every format.

mod assembler;
mod builder;
mod columnar;
mod compression;
mod csv;
mod dialect;
mod header;
mod infer;
mod ipc;
mod json;
mod lines;
mod logical;
mod numbers;
mod options;
mod parquet_file;
mod shortcut;
mod source;
mod surrogates;
mod text_format;
mod time;

use arrow::array::{ArrayRef, RecordBatch};
use assembler::Assembler;
pub use assembler::Rejected;
pub use compression::{Compression, decompress};
use eddyline_api::{ColumnSpec, ColumnType, Error, Result, TableSpec};
pub use infer::{column_type_of, infer};
pub use options::{DateOrder, InputFormat, ReadOptions};
use source::Reader;
pub use source::Source;

/// Decoded rows come in batches of about this size.
const BATCH_BYTES: u64 = 4 << 20;
/// For errors that plain text causes when it is read as CSV or JSON.
const LINES_ADVICE: &str = "for plain text, set format=lines (--format lines)";

/// One field of a row, as its format gave it.
#[derive(Debug, Clone, Copy)]
enum Value<'a> {
    Null,
    /// Text without a type, as CSV has it.
    Text(&'a str),
    /// One well-formed JSON value.
    Json(&'a str),
}

/// Takes rows, field by field.
trait Sink {
    fn field(&mut self, name: &str, value: Value<'_>);
    /// Marks the present row as bad.
    fn fail(&mut self, column: Option<&str>, message: String);
    /// `raw` gives the row as it was sent.
    fn end_row(&mut self, raw: &mut dyn FnMut() -> String);
}

pub struct Decoder {
    reader: Reader,
    assembler: Assembler,
}

impl Decoder {
    /// With `divert`, bad rows are set aside instead of being an error. `max_bytes` bounds one row or batch of the
    /// input once it is decoded.
    pub fn new(source: Source, options: &ReadOptions, spec: &TableSpec, divert: bool, max_bytes: u64) -> Result<Self> {
        let reader = Reader::open(source, options, Some(spec), max_bytes)?;
        Ok(Self { reader, assembler: Assembler::new(spec, options.date_order, divert, max_bytes) })
    }

    /// The next rows, and those that were set aside among them. With a primary key, `_change_type` follows the
    /// table's columns, and is NULL except in rows that delete.
    pub fn next_batch(&mut self) -> Result<Option<(RecordBatch, Vec<Rejected>)>> {
        // After a bad row the rest is read only to count the others, and to learn the order of dates.
        while self.reader.fill(&mut self.assembler, BATCH_BYTES)? {
            let batch = self.assembler.take_batch()?;
            if self.assembler.error().is_none() {
                return Ok(Some(batch));
            }
        }
        self.assembler.error().map_or(Ok(None), Err)
    }

    /// If dates were refused as ambiguous and a later one settled their order, that order. Decode again with it.
    pub fn learned_date_order(&self) -> Option<DateOrder> {
        self.assembler.learned_date_order()
    }
}

/// The column's default as one value; `None` if it has none.
pub fn default_value(column: &ColumnSpec) -> Result<Option<ArrayRef>> {
    let Some(default) = &column.default else { return Ok(None) };
    let mut builder = builder::Builder::new(&column.column_type, column.epoch_unit);
    let outcome = builder.append(Value::Json(&default.to_string()), &mut builder::Context::new(None, BATCH_BYTES));
    let value = builder.finish();
    // A bare number has been through a float by now.
    let is_rounded =
        default.is_f64() && default.to_string().len() > 16 && matches!(column.column_type, ColumnType::Decimal { .. });
    let outcome = if is_rounded { Err("write it in quotes, so that it keeps all its digits".into()) } else { outcome };
    let fault = outcome.err().or((!column.nullable && value.is_null(0)).then(|| "it is NULL".to_owned()));
    match fault {
        Some(fault) => {
            Err(Error::invalid_request(format!("the default of column {:?} does not fit: {fault}", column.name)))
        }
        None => Ok(Some(value)),
    }
}

fn is_comment(line: &[u8]) -> bool {
    line.starts_with(b"#") || line.starts_with(b"//")
}

/// The start of `text` in quotes, for a message.
fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(60)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

#[cfg(test)]
mod tests;
