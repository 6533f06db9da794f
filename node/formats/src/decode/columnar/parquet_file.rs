//! Reads Parquet. The row count comes from the row groups; the total in the footer is ignored.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use eddyline_api::{Error, Result};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::logical::{map_children, marked_json, marked_uuid};
use super::{MAX_BATCH_ROWS, check_is_one_file, malformed, too_large};
use crate::decode::{BATCH_BYTES, quoted};

pub struct ParquetReader {
    /// The schema of the batches, in which UUID and JSON fields have their Arrow extension names.
    pub schema: SchemaRef,
    batches: ParquetRecordBatchReader,
    declared_rows: u64,
    rows_read: u64,
}

impl ParquetReader {
    /// `max_bytes` limits the decompressed size of the whole file.
    pub fn new(input: impl ChunkReader + 'static, max_bytes: u64) -> Result<Self> {
        let plain = ArrowReaderMetadata::load(&input, ArrowReaderOptions::new()).map_err(malformed)?;
        let chunks = plain.metadata().row_groups().iter().flat_map(|group| group.columns());
        let ends = chunks.clone().map(|chunk| chunk.byte_range()).map(|(start, length)| start.saturating_add(length));
        check_is_one_file(&input, ends.max().unwrap_or_default(), b"PAR1PAR1")?;
        let sizes = chunks.map(|chunk| chunk.uncompressed_size().max(chunk.num_values()).unsigned_abs());
        let bytes = sizes.fold(0, u64::saturating_add);
        if bytes > max_bytes {
            return Err(too_large(max_bytes));
        }
        let rows = declared_rows(plain.metadata())?;
        let input = check_int96_range(input, plain.metadata())?;

        let columns = plain.parquet_schema().columns();
        let stored = map_leaves(&with_views(plain.schema()), columns, with_int96_in_micros)?;
        let schema = Arc::new(map_leaves(&stored, columns, with_logical_type)?);
        // Replace the footer's total row count with the sum over the row groups. The parquet crate caps the batch size
        // at the footer's total, so it would read nothing from a file whose footer wrongly says 0.
        let metadata = Arc::new(with_total_rows(plain.metadata(), rows.max(1)));
        let options = ArrowReaderOptions::new().with_schema(Arc::new(stored));
        let metadata = ArrowReaderMetadata::try_new(metadata, options).map_err(malformed)?;

        let declared_rows = rows.unsigned_abs();
        let row_bytes = bytes / declared_rows.max(1);
        let batch_rows = ((BATCH_BYTES / row_bytes.max(1)) as usize).clamp(1, MAX_BATCH_ROWS);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(input, metadata).with_batch_size(batch_rows);
        Ok(Self { schema, batches: builder.build().map_err(malformed)?, declared_rows, rows_read: 0 })
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let batch = self.batches.next().transpose().map_err(malformed)?;
        self.rows_read += batch.as_ref().map_or(0, RecordBatch::num_rows) as u64;
        let declared = self.declared_rows;
        if self.rows_read > declared {
            return Err(malformed(format!("its row groups declare {declared} rows, and their pages hold more")));
        }
        if batch.is_none() && self.rows_read < declared {
            return Err(malformed(format!("its row groups declare {declared} rows, and their pages hold fewer")));
        }
        Ok(batch)
    }
}

fn declared_rows(metadata: &ParquetMetaData) -> Result<i64> {
    let mut counts = metadata.row_groups().iter().map(|group| group.num_rows());
    let total = counts.try_fold(0_i64, |total, rows| total.checked_add(rows).filter(|_| rows >= 0));
    total.ok_or_else(|| malformed("a row group declares an impossible number of rows"))
}

fn with_total_rows(metadata: &ParquetMetaData, rows: i64) -> ParquetMetaData {
    let file = metadata.file_metadata();
    let created_by = file.created_by().map(str::to_owned);
    let file = FileMetaData::new(file.version(), rows, created_by, None, file.schema_descr_ptr(), None);
    ParquetMetaData::new(file, metadata.row_groups().to_vec())
}

/// Reads strings and bytes as Arrow views, so that repeated dictionary values are not copied.
fn with_views(schema: &Schema) -> Schema {
    let fields = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => Field::clone(field).with_data_type(DataType::Utf8View),
        DataType::Binary | DataType::LargeBinary => Field::clone(field).with_data_type(DataType::BinaryView),
        _ => Field::clone(field),
    });
    Schema::new(fields.collect::<Vec<_>>())
}

type LeafChange = fn(Field, &ColumnDescriptor) -> Field;

/// Applies `change` to each leaf field and its Parquet column. `columns` lists those columns in the depth-first order
/// of the leaves.
fn map_leaves(schema: &Schema, columns: &[ColumnDescPtr], change: LeafChange) -> Result<Schema> {
    fn visit(field: &Field, columns: &mut std::slice::Iter<'_, ColumnDescPtr>, change: LeafChange) -> Result<Field> {
        if field.data_type().is_nested() {
            let data_type = map_children(field.data_type(), &mut |child| visit(child, columns, change))?;
            return Ok(field.clone().with_data_type(data_type));
        }
        let column = columns.next().ok_or_else(|| malformed("its schema has more fields than columns"))?;
        Ok(change(field.clone(), column))
    }
    let mut columns = columns.iter();
    let fields = schema.fields().iter().map(|field| visit(field, &mut columns, change));
    Ok(Schema::new(fields.collect::<Result<Vec<_>>>()?))
}

/// Reads INT96 as microseconds. The default, nanoseconds, overflows outside the years 1678 to 2261.
fn with_int96_in_micros(field: Field, column: &ColumnDescriptor) -> Field {
    let zone = match field.data_type() {
        _ if column.physical_type() != PhysicalType::INT96 => return field,
        DataType::Null => return field,
        DataType::Timestamp(_, zone) => zone.clone(),
        _ => None,
    };
    field.with_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone))
}

fn with_logical_type(field: Field, column: &ColumnDescriptor) -> Field {
    match (column.logical_type_ref(), column.converted_type()) {
        (Some(LogicalType::Uuid), _) => marked_uuid(field),
        (Some(LogicalType::Json), _) | (None, ConvertedType::JSON) => marked_json(field),
        _ => field,
    }
}

/// Refuses INT96 timestamps that overflow an `i64` of microseconds, since they could wrap round to a time that looks
/// valid. Returns `input`.
fn check_int96_range<R: ChunkReader + 'static>(input: R, metadata: &ParquetMetaData) -> Result<R> {
    let input = Arc::new(input);
    for group in metadata.row_groups() {
        for chunk in group.columns().iter().filter(|chunk| chunk.column_type() == PhysicalType::INT96) {
            let pages = SerializedPageReader::new(input.clone(), chunk, group.num_rows() as usize, None);
            let pages = Box::new(pages.map_err(malformed)?);
            if wraps_round(ColumnReaderImpl::new(chunk.column_descr_ptr(), pages))? {
                let column = quoted(&chunk.column_path().string());
                return Err(Error::invalid_request(format!("a time in {column} lies outside the years 1 to 9999")));
            }
        }
    }
    Arc::into_inner(input).ok_or_else(|| Error::internal("a Parquet page reader outlived its column"))
}

fn wraps_round(mut column: ColumnReaderImpl<Int96Type>) -> Result<bool> {
    loop {
        let mut definitions: Vec<i16> = Vec::new();
        let mut repetitions: Vec<i16> = Vec::new();
        let mut values: Vec<Int96> = Vec::new();
        let read = column.read_records(MAX_BATCH_ROWS, Some(&mut definitions), Some(&mut repetitions), &mut values);
        let (_, _, levels) = read.map_err(malformed)?;
        if values.iter().any(|value| value.to_seconds().checked_mul(1_000_000).is_none()) {
            return Ok(true);
        }
        if levels == 0 {
            return Ok(false);
        }
    }
}
