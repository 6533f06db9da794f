//! Reads Arrow and Parquet input. Sizes that the input declares are checked before any memory is allocated for them.

mod ipc;
mod logical;
mod parquet_file;
mod shortcut;

use std::collections::HashSet;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, SchemaRef};
use eddyline_api::{ColumnType, Error, Result, fold_case};
use eddyline_storage::batch_bytes;
pub use ipc::ARROW_FILE_MAGIC;
use ipc::IpcReader;
pub use logical::column_type_of;
use parquet::file::reader::ChunkReader;
use parquet_file::ParquetReader;

use super::input::Stream;
use super::rows::RowBuilder;
use super::{Sink, Step, Value, quoted};
use crate::encode::JsonEncoder;

pub const MAX_BATCH_ROWS: usize = 32_768;
const MAX_FOOTER_BYTES: u64 = 16 << 20;

pub struct ColumnarReader {
    pub schema: SchemaRef,
    batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send>,
    /// The remainder of a batch that was too large for one `fill`.
    rest: Option<RecordBatch>,
    max_bytes: u64,
}

pub fn malformed(fault: impl Display) -> Error {
    Error::invalid_request(format!("the Arrow or Parquet input is malformed: {fault}"))
}

pub fn too_large(limit: u64) -> Error {
    Error::too_large("the decompressed size of the input", limit, "send it in smaller parts")
}

/// Refuses input that is several files joined together. A reader would find only the last file's footer, and would
/// apply that footer's offsets to the first file. If the files are laid out alike, the reader would return the first
/// file's rows and silently skip the other files.
///
/// Looks for `seam`, which is one file's closing magic bytes followed by the next file's opening ones. The search
/// starts at `data_end`, the end of the data that the footer describes.
pub fn check_is_one_file(input: &impl ChunkReader, data_end: u64, seam: &[u8]) -> Result<()> {
    let length = input.len().saturating_sub(data_end).min(MAX_FOOTER_BYTES);
    let tail = input.get_bytes(data_end.min(input.len()), length as usize).map_err(malformed)?;
    if tail.windows(seam.len()).any(|bytes| bytes == seam) {
        return Err(malformed("it is several files joined together; send each by itself"));
    }
    Ok(())
}

/// Turns a panic into an error, because the Arrow and Parquet decoders panic on some malformed input.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(malformed("it contradicts itself")))
}

impl ColumnarReader {
    fn new(
        schema: SchemaRef,
        mut next_batch: impl FnMut() -> Result<Option<RecordBatch>> + Send + 'static,
        max_bytes: u64,
    ) -> Result<Self> {
        let mut names = HashSet::new();
        if let Some(field) = schema.fields().iter().find(|field| !names.insert(fold_case(field.name()))) {
            return Err(Error::invalid_request(format!("the input has the column {} twice", quoted(field.name()))));
        }
        let batches = std::iter::from_fn(move || next_batch().transpose()).fuse();
        Ok(Self { schema, batches: Box::new(batches), rest: None, max_bytes })
    }

    pub fn of_batch(batch: RecordBatch, max_bytes: u64) -> Result<Self> {
        let (schema, mut batch) = (batch.schema(), Some(batch));
        Self::new(schema, move || Ok(batch.take()), max_bytes)
    }

    pub fn arrow_stream(input: Stream, max_bytes: u64) -> Result<Self> {
        let mut reader = guarded(|| IpcReader::stream(input, max_bytes))?;
        Self::new(reader.schema.clone(), move || reader.next_batch(), max_bytes)
    }

    pub fn arrow_file(input: impl ChunkReader + 'static, max_bytes: u64) -> Result<Self> {
        let mut reader = guarded(|| IpcReader::file(input, max_bytes))?;
        Self::new(reader.schema.clone(), move || reader.next_batch(), max_bytes)
    }

    pub fn parquet(input: impl ChunkReader + 'static, max_bytes: u64) -> Result<Self> {
        let mut reader = guarded(|| ParquetReader::new(input, max_bytes))?;
        Self::new(reader.schema.clone(), move || reader.next_batch(), max_bytes)
    }

    /// The next batch, with the Arrow types that the input declares: it is not converted to a table's column types.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        guarded(|| self.batches.next().transpose())
    }

    /// Feeds the next batch to `builder`. If the batch is too large, only its first rows are fed, and the rest are kept
    /// for the next call.
    pub fn fill(&mut self, builder: &mut RowBuilder, wanted_bytes: u64) -> Result<Step> {
        guarded(|| {
            let batch = match self.rest.take() {
                Some(rest) => rest,
                None => match self.batches.next().transpose()? {
                    Some(batch) => logical::resolve(batch, &self.schema, builder, self.max_bytes)?,
                    None => return Ok(Step::End),
                },
            };
            let rows_that_fit = (batch.num_rows() as u64).saturating_mul(4 * wanted_bytes) / batch_bytes(&batch).max(1);
            let rows = (rows_that_fit as usize).clamp(1, MAX_BATCH_ROWS).min(batch.num_rows());
            self.rest = (rows < batch.num_rows()).then(|| batch.slice(rows, batch.num_rows() - rows));
            assemble(&batch.slice(0, rows), builder).map(|()| Step::Read)
        })
    }
}

/// Feeds `batch` to `builder`. A column is converted in one step if `shortcut::convert` can do that. Otherwise each of
/// its values is turned into JSON or text, which `builder` parses.
fn assemble(batch: &RecordBatch, builder: &mut RowBuilder) -> Result<()> {
    let mut others = Vec::new();
    for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        match builder.column(field.name()).and_then(|column| shortcut::convert(values, column)) {
            Some(converted) => builder.preset(field.name(), converted),
            None => others.push((field, values)),
        }
        builder.check_size()?;
    }
    let mut fields = Vec::new();
    for (field, values) in others {
        let (from, to) = (column_type_of(field), builder.column(field.name()).map(|column| &column.column_type));
        let is_text = match (from, to) {
            (ColumnType::Bytes, Some(ColumnType::Bytes) | None) => false,
            (ColumnType::String | ColumnType::Uuid | ColumnType::Bytes, Some(_)) => true,
            (ColumnType::Json, Some(_)) => !field.data_type().is_nested() && *field.data_type() != DataType::Null,
            _ => false,
        };
        let text = is_text.then(|| cast(values, &DataType::Utf8View)).transpose().map_err(malformed)?;
        fields.push((field.name(), text, values.logical_nulls(), JsonEncoder::new(field, values).map_err(malformed)?));
    }
    let whole = StructArray::from(batch.clone());
    let whole_field = Arc::new(Field::new("row", whole.data_type().clone(), false));
    let mut raw = JsonEncoder::new(&whole_field, &whole).map_err(malformed)?;
    for row in 0..batch.num_rows() {
        for (name, text, nulls, json) in &mut fields {
            match text {
                _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => builder.field(name, Value::Null),
                Some(text) if text.is_null(row) => builder.fail(Some(name), "the bytes are not UTF-8 text".into()),
                Some(text) => builder.field(name, Value::Text(text.as_string_view().value(row))),
                None => builder.field(name, Value::Json(json.text(row))),
            }
        }
        builder.end_row(&mut || raw.text(row).to_owned());
        builder.check_size()?;
    }
    Ok(())
}
