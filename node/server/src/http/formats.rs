//! A query's result in each of the formats.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;
use eddyline_api::wire::{Format, QueryStats, ResultColumn};
use eddyline_api::{Error, Result};
use eddyline_ingest::JsonEncoder;
use eddyline_ingest::input::column_type_of;
use eddyline_storage::is_json;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;

const PARQUET_ROW_GROUP_BYTES: usize = 16 << 20;

pub struct ResultWriter {
    /// Written before the first rows.
    preamble: Vec<u8>,
    encoding: Encoding,
}

enum Encoding {
    /// `keys` holds each column's name as it starts a member of an object.
    Json {
        keys: Vec<String>,
        as_lines: bool,
        has_rows: bool,
    },
    Csv,
    Arrow(Box<StreamWriter<Vec<u8>>>),
    Parquet(Box<ArrowWriter<Vec<u8>>>),
}

fn unwritable(error: impl std::fmt::Display) -> Error {
    Error::invalid_query(format!("the result cannot be written in this format; cast its columns ({error})"))
}

impl ResultWriter {
    pub fn new(format: Format, schema: &SchemaRef) -> Result<Self> {
        let (fields, mut preamble) = (schema.fields().iter(), Vec::new());
        let encoding = match format {
            Format::Json | Format::Ndjson => {
                if format == Format::Json {
                    let columns = fields.clone().map(|field| ResultColumn {
                        name: field.name().clone(),
                        column_type: column_type_of(field).to_string(),
                    });
                    preamble = format!(r#"{{"columns":{},"rows":["#, json!(columns.collect::<Vec<_>>())).into();
                }
                let keys = fields.map(|field| format!("{}:", json!(field.name()))).collect();
                Encoding::Json { keys, as_lines: format == Format::Ndjson, has_rows: false }
            }
            Format::Csv => {
                write_separated(fields, &mut preamble, |field, out| write_csv_field(field.name(), out));
                preamble.push(b'\n');
                Encoding::Csv
            }
            Format::Arrow => Encoding::Arrow(Box::new(StreamWriter::try_new(Vec::new(), schema).map_err(unwritable)?)),
            Format::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::ZSTD(Default::default()))
                    .set_max_row_group_bytes(Some(PARQUET_ROW_GROUP_BYTES));
                let writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()));
                Encoding::Parquet(Box::new(writer.map_err(unwritable)?))
            }
        };
        Ok(Self { preamble, encoding })
    }

    pub fn write(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        out.append(&mut self.preamble);
        match &mut self.encoding {
            Encoding::Json { keys, as_lines, has_rows } => {
                let mut encoders = json_encoders(batch)?;
                for row in 0..batch.num_rows() {
                    out.extend_from_slice(if std::mem::replace(has_rows, true) && !*as_lines { b",{" } else { b"{" });
                    write_separated(keys.iter().zip(&mut encoders), out, |(key, encoder), out| {
                        out.extend_from_slice(key.as_bytes());
                        encoder.write(row, out);
                    });
                    out.extend_from_slice(if *as_lines { b"}\n" } else { b"}" });
                }
            }
            Encoding::Csv => write_csv(batch, out)?,
            Encoding::Arrow(writer) => {
                writer.write(batch).map_err(unwritable)?;
                out.append(writer.get_mut());
            }
            Encoding::Parquet(writer) => {
                writer.write(batch).map_err(unwritable)?;
                out.append(writer.inner_mut());
            }
        }
        Ok(())
    }

    pub fn finish(mut self, stats: &QueryStats, out: &mut Vec<u8>) -> Result<()> {
        out.append(&mut self.preamble);
        match self.encoding {
            Encoding::Json { as_lines: false, .. } => out.extend(format!("],\"stats\":{}}}\n", json!(stats)).bytes()),
            Encoding::Json { .. } | Encoding::Csv => {}
            Encoding::Arrow(writer) => out.extend(writer.into_inner().map_err(unwritable)?),
            Encoding::Parquet(writer) => out.extend(writer.into_inner().map_err(unwritable)?),
        }
        Ok(())
    }
}

fn json_encoders(batch: &RecordBatch) -> Result<Vec<JsonEncoder<'_>>> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    columns.map(|(field, values)| JsonEncoder::new(field, values).map_err(unwritable)).collect()
}

fn write_separated<T>(items: impl Iterator<Item = T>, out: &mut Vec<u8>, mut write: impl FnMut(T, &mut Vec<u8>)) {
    for (position, item) in items.enumerate() {
        if position > 0 {
            out.push(b',');
        }
        write(item, out);
    }
}

/// Values are spelled as in JSON. NULL is an empty field, and the empty string a quoted one.
fn write_csv(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut encoders = json_encoders(batch)?;
    for row in 0..batch.num_rows() {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).zip(&mut encoders);
        write_separated(columns, out, |((field, values), encoder), out| match values.as_string_opt::<i32>() {
            Some(texts) if texts.is_valid(row) => write_csv_field(texts.value(row), out),
            _ => match encoder.text(row) {
                "null" => {}
                json if json.starts_with('"') && !is_json(field) => {
                    write_csv_field(&serde_json::from_str::<String>(json).unwrap_or_default(), out);
                }
                json => write_csv_field(json, out),
            },
        });
        out.push(b'\n');
    }
    Ok(())
}

fn write_csv_field(text: &str, out: &mut Vec<u8>) {
    match text.trim().is_empty() || text.contains([',', '"', '\n', '\r', ';', '\t', '|']) {
        true => out.extend(format!("\"{}\"", text.replace('"', "\"\"")).bytes()),
        false => out.extend_from_slice(text.as_bytes()),
    }
}
