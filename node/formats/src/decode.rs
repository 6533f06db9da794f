//! Decodes input in any supported format into Arrow batches with a table's schema.
//!
//! A format's *reader* splits the input into rows of named values, and the [`RowBuilder`] converts each value to its
//! column's type. A value therefore means the same in every format. A *bad row* is one that does not fit the table. It
//! either fails the whole input or is *diverted*: returned separately, with the reason.
//!
//! A [`Decoder`] yields one batch at a time, which suits files. An append uses [`Rows`], which decodes everything at
//! once.

mod body;
mod column;
mod columnar;
mod compression;
mod csv;
mod debezium;
mod infer;
mod input;
mod json;
mod lines;
pub mod logs;
mod numbers;
mod options;
mod reader;
mod rows;
mod surrogates;
mod text_format;
mod time;

use arrow::array::{ArrayRef, RecordBatch};
pub use body::{Admit, Body, Decoded, Rows};
pub use columnar::column_type_of;
pub use compression::{Compression, decompress};
use debezium::Events;
pub use debezium::Truncation;
use eddyline_api::{BadRows, ColumnSpec, ColumnType, Error, Result, TableSpec};
pub use infer::infer;
pub use input::Input;
pub use options::{DateOrder, InputFormat, ReadOptions};
use reader::Reader;
pub use rows::{Rejected, RowBuilder};

/// Decoded rows come in batches of about this size.
const BATCH_BYTES: u64 = 4 << 20;
/// Advice for CSV and JSON errors whose likely cause is that the input is really plain text.
const LINES_ADVICE: &str = "for plain text, set format=lines (--format lines)";

/// One field of a row, before it is converted to its column's type.
#[derive(Debug, Clone, Copy)]
pub enum Value<'a> {
    Null,
    /// Untyped text, as in CSV.
    Text(&'a str),
    /// One well-formed JSON value.
    Json(&'a str),
}

/// Receives rows from a reader, one field at a time.
pub trait Sink {
    fn field(&mut self, name: &str, value: Value<'_>);
    /// Marks the current row as bad.
    fn fail(&mut self, column: Option<&str>, message: String);
    /// Ends the current row. `raw` returns the row's original text, and is called only if that is needed.
    fn end_row(&mut self, raw: &mut dyn FnMut() -> String);
}

/// Whether a reader produced more rows or reached the end of its input.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Read,
    End,
}

pub struct Decoder {
    reader: Reader,
    builder: RowBuilder,
    /// Set if JSON input consists of change events.
    events: Option<Events>,
}

impl Decoder {
    /// `max_bytes` limits the decoded size of one row or batch. For Parquet in [`Input::Bytes`], it also limits the
    /// decompressed size of the whole input.
    pub fn new(
        source: Input,
        options: &ReadOptions,
        spec: &TableSpec,
        bad_rows: BadRows,
        max_bytes: u64,
    ) -> Result<Self> {
        let reader = Reader::open(source, options, Some(spec), max_bytes)?;
        let events = spec.input.envelope.map(|_| Events::new(spec));
        Ok(Self { reader, builder: RowBuilder::new(spec, options.date_order, bad_rows, max_bytes), events })
    }

    /// The last truncate among the change events so far. The rows before it are returned all the same.
    pub fn truncation(&self) -> Option<Truncation> {
        self.events.as_ref()?.truncation
    }

    /// Returns the next batch of good rows, or `None` at the end of the input. Under `BadRows::Divert`, the batch comes
    /// with the bad rows that were left out of it.
    pub fn next_batch(&mut self) -> Result<Option<(RecordBatch, Vec<Rejected>)>> {
        // Under `BadRows::Error`, the first bad row fails the whole input, so no more batches are returned. Reading
        // still goes on, for two reasons. The error counts all bad rows. And a later date may show whether the day or
        // the month comes first (see `learned_date_order`).
        while self.reader.fill(&mut self.builder, self.events.as_mut(), BATCH_BYTES)? == Step::Read {
            let batch = self.builder.take_batch()?;
            if self.builder.error().is_none() {
                return Ok(Some(batch));
            }
        }
        self.builder.error().map_or(Ok(None), Err)
    }

    /// `Some` if a date such as `01/02/2024` was refused as ambiguous, but a later one such as `13/02/2024` showed
    /// whether the day or the month comes first. The caller should then decode again with that order.
    pub fn learned_date_order(&self) -> Option<DateOrder> {
        self.builder.learned_date_order()
    }
}

/// The column's default as a one-element array, or `None` if it has no default.
pub fn default_value(column: &ColumnSpec) -> Result<Option<ArrayRef>> {
    let Some(default) = &column.default else { return Ok(None) };
    let mut builder = column::ColumnBuilder::new(&column.column_type, column.epoch_unit);
    let outcome = builder.append(Value::Json(&default.to_string()), &mut column::Context::new(None, BATCH_BYTES));
    let value = builder.finish();
    // An unquoted number in the spec was parsed as `f64`, so a long one may have lost digits. Refuse such a number as
    // the default of a decimal column.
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

/// The first 60 bytes of `text`, quoted for an error message.
fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(60)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

#[cfg(test)]
mod tests;
