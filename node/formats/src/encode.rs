//! Encodes a query's result as JSON, NDJSON, CSV, Arrow or Parquet.
//!
//! [`ResultWriter`] takes batches, and outputs bytes as they become ready. The text formats encode several batches in
//! parallel, and output them in order. JSON and CSV format values alike: integers as exact numbers, timestamps in RFC
//! 3339, and bytes in base64.

mod csv;
mod json;
mod time;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, SchemaRef};
use arrow::ipc::writer::StreamWriter;
use eddyline_api::wire::{Format, QueryStats, ResultColumn};
use eddyline_api::{ColumnType, Error, Result};
pub use json::JsonEncoder;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;
pub use time::{clock_text, interval_text};
use tokio_util::task::AbortOnDropHandle;

use crate::decode::column_type_of;

const PARQUET_ROW_GROUP_BYTES: usize = 16 << 20;
/// How many batches may be queued for text encoding on other tasks.
const MAX_PENDING_BATCHES: usize = 4;

pub struct ResultWriter {
    /// The bytes that precede the rows, such as a CSV header. Empty once they are written.
    preamble: Vec<u8>,
    encoding: Encoding,
    has_rows: bool,
    pending: VecDeque<AbortOnDropHandle<Result<Vec<u8>>>>,
}

enum Encoding {
    Text(Arc<Text>),
    Arrow(Box<StreamWriter<Vec<u8>>>),
    Parquet(Box<ArrowWriter<Vec<u8>>>),
}

enum Text {
    /// `keys` holds `"name":` for each column.
    Json {
        keys: Vec<String>,
        as_lines: bool,
    },
    Csv,
}

fn unwritable(error: impl std::fmt::Display) -> Error {
    Error::invalid_query(format!("the result cannot be written in this format; cast its columns ({error})"))
}

/// The type to report for a result column. Unlike `column_type_of`, this reports a decimal of more than 38 digits as a
/// decimal. No table can hold such a value, but a query can compute one.
fn result_type(field: &Field) -> ColumnType {
    match field.data_type() {
        DataType::Decimal256(precision, scale) => {
            ColumnType::Decimal { precision: *precision, scale: scale.unsigned_abs() }
        }
        DataType::List(element) => ColumnType::List(Box::new(result_type(element))),
        _ => column_type_of(field),
    }
}

impl ResultWriter {
    pub fn new(format: Format, schema: &SchemaRef) -> Result<Self> {
        let (fields, mut preamble) = (schema.fields().iter(), Vec::new());
        let encoding = match format {
            Format::Json | Format::Ndjson => {
                if format == Format::Json {
                    let columns = fields.clone().map(|field| ResultColumn {
                        name: field.name().clone(),
                        column_type: result_type(field).to_string(),
                    });
                    preamble = format!(r#"{{"columns":{},"rows":["#, json!(columns.collect::<Vec<_>>())).into();
                }
                let keys = fields.map(|field| format!("{}:", json!(field.name()))).collect();
                Encoding::Text(Arc::new(Text::Json { keys, as_lines: format == Format::Ndjson }))
            }
            Format::Csv => {
                csv::write_header(schema, &mut preamble);
                Encoding::Text(Arc::new(Text::Csv))
            }
            Format::Arrow => Encoding::Arrow(Box::new(StreamWriter::try_new(Vec::new(), schema).map_err(unwritable)?)),
            Format::Parquet => {
                if let Some(field) =
                    schema.fields().iter().find(|field| matches!(field.data_type(), DataType::Interval(_)))
                {
                    return Err(unwritable(format!("{:?} is an interval", field.name())));
                }
                let properties = WriterProperties::builder()
                    .set_compression(Compression::ZSTD(Default::default()))
                    .set_max_row_group_bytes(Some(PARQUET_ROW_GROUP_BYTES));
                let writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()));
                Encoding::Parquet(Box::new(writer.map_err(unwritable)?))
            }
        };
        Ok(Self { preamble, encoding, has_rows: false, pending: VecDeque::new() })
    }

    /// Encodes a non-empty batch. Its bytes may reach `out` only in a later `write`, or in `flush`.
    pub async fn write(&mut self, batch: RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        out.append(&mut self.preamble);
        let is_first = !std::mem::replace(&mut self.has_rows, true);
        match &mut self.encoding {
            // Encode the first batch inline, since most results have only one.
            Encoding::Text(text) if is_first => text.write(&batch, true, out)?,
            Encoding::Text(text) => {
                let (text, mut bytes) = (text.clone(), Vec::new());
                let writing = tokio::spawn(async move { text.write(&batch, false, &mut bytes).map(|()| bytes) });
                self.pending.push_back(AbortOnDropHandle::new(writing));
                self.collect(MAX_PENDING_BATCHES, out).await?;
            }
            Encoding::Arrow(writer) => {
                writer.write(&batch).map_err(unwritable)?;
                out.append(writer.get_mut());
            }
            Encoding::Parquet(writer) => {
                writer.write(&batch).map_err(unwritable)?;
                out.append(writer.inner_mut());
            }
        }
        Ok(())
    }

    pub async fn flush(&mut self, out: &mut Vec<u8>) -> Result<()> {
        self.collect(0, out).await
    }

    async fn collect(&mut self, most_left: usize, out: &mut Vec<u8>) -> Result<()> {
        for writing in self.pending.drain(..self.pending.len().saturating_sub(most_left)) {
            out.extend_from_slice(&writing.await??);
        }
        Ok(())
    }

    /// Writes the format's trailer. Call `flush` first.
    pub fn finish(mut self, stats: &QueryStats, out: &mut Vec<u8>) -> Result<()> {
        out.append(&mut self.preamble);
        match self.encoding {
            Encoding::Text(text) if matches!(*text, Text::Json { as_lines: false, .. }) => {
                out.extend(format!("],\"stats\":{}}}\n", json!(stats)).bytes());
            }
            Encoding::Text(_) => {}
            Encoding::Arrow(writer) => out.extend(writer.into_inner().map_err(unwritable)?),
            Encoding::Parquet(writer) => out.extend(writer.into_inner().map_err(unwritable)?),
        }
        Ok(())
    }
}

impl Text {
    fn write(&self, batch: &RecordBatch, is_first: bool, out: &mut Vec<u8>) -> Result<()> {
        let Self::Json { keys, as_lines } = self else { return csv::write_rows(batch, out).map_err(unwritable) };
        let mut encoders = json_encoders(batch)?;
        for row in 0..batch.num_rows() {
            out.extend_from_slice(if *as_lines || (is_first && row == 0) { b"{" } else { b",{" });
            for (position, (key, encoder)) in keys.iter().zip(&mut encoders).enumerate() {
                out.extend((position > 0).then_some(b','));
                out.extend_from_slice(key.as_bytes());
                encoder.write(row, out);
            }
            out.extend_from_slice(if *as_lines { b"}\n" } else { b"}" });
        }
        Ok(())
    }
}

fn json_encoders(batch: &RecordBatch) -> Result<Vec<JsonEncoder<'_>>> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    columns.map(|(field, values)| JsonEncoder::new(field, values).map_err(unwritable)).collect()
}
