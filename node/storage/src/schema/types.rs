//! Maps column types to Arrow types.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, TimeUnit};
use arrow::error::ArrowError;
use eddyline_api::ColumnType;

const EXTENSION_KEY: &str = "ARROW:extension:name";
const JSON_EXTENSION: &str = "arrow.json";
const UUID_EXTENSION: &str = "eddyline.uuid";

pub fn arrow_type(column_type: &ColumnType) -> DataType {
    match column_type {
        ColumnType::Bool => DataType::Boolean,
        ColumnType::Int8 => DataType::Int8,
        ColumnType::Int16 => DataType::Int16,
        ColumnType::Int32 => DataType::Int32,
        ColumnType::Int64 => DataType::Int64,
        ColumnType::UInt8 => DataType::UInt8,
        ColumnType::UInt16 => DataType::UInt16,
        ColumnType::UInt32 => DataType::UInt32,
        ColumnType::UInt64 => DataType::UInt64,
        ColumnType::Float32 => DataType::Float32,
        ColumnType::Float64 => DataType::Float64,
        ColumnType::Decimal { precision, scale } => DataType::Decimal128(*precision, scale.cast_signed()),
        ColumnType::String | ColumnType::Uuid | ColumnType::Json => DataType::Utf8,
        ColumnType::Bytes => DataType::Binary,
        ColumnType::Date => DataType::Date32,
        ColumnType::Time => DataType::Time64(TimeUnit::Microsecond),
        ColumnType::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        ColumnType::List(element) => DataType::List(Arc::new(arrow_field("item", element, true))),
        ColumnType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|(name, field)| arrow_field(name, field, true)).collect())
        }
    }
}

/// A `json` value is text, marked with Arrow's JSON extension type. A `uuid` is text in its usual spelling, in lower
/// case, which sorts as its bytes do.
pub fn arrow_field(name: &str, column_type: &ColumnType, nullable: bool) -> Field {
    let field = Field::new(name, arrow_type(column_type), nullable);
    let extension = match column_type {
        ColumnType::Json => JSON_EXTENSION,
        ColumnType::Uuid => UUID_EXTENSION,
        _ => return field,
    };
    field.with_metadata(HashMap::from([
        (EXTENSION_KEY.to_owned(), extension.to_owned()),
        ("ARROW:extension:metadata".to_owned(), String::new()),
    ]))
}

pub fn is_uuid(field: &Field) -> bool {
    field.metadata().get(EXTENSION_KEY).is_some_and(|name| name == UUID_EXTENSION)
}

/// Casts values to a type that theirs [widens to](ColumnType::widens_to). A struct's new fields are NULL.
pub(crate) fn widen(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    match (values.data_type(), target) {
        (stored, _) if stored == target => Ok(values.clone()),
        (DataType::List(_), DataType::List(element)) => {
            let (_, offsets, elements, nulls) = values.as_list::<i32>().clone().into_parts();
            Ok(Arc::new(ListArray::try_new(element.clone(), offsets, widen(&elements, element.data_type())?, nulls)?))
        }
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let children = fields.iter().map(|field| match values.as_struct().column_by_name(field.name()) {
                Some(child) => widen(child, field.data_type()),
                None => Ok(new_null_array(field.data_type(), values.len())),
            });
            let children = children.collect::<Result<_, _>>()?;
            Ok(Arc::new(StructArray::try_new(fields.clone(), children, values.nulls().cloned())?))
        }
        _ => cast_with_options(values, target, &CastOptions { safe: false, ..CastOptions::default() }),
    }
}

pub fn is_json(field: &Field) -> bool {
    field.metadata().get(EXTENSION_KEY).is_some_and(|name| name == JSON_EXTENSION)
}

/// The size of the batch's values, excluding unused buffer capacity.
pub fn batch_bytes(batch: &RecordBatch) -> u64 {
    let sizes = batch.columns().iter().map(|column| {
        let data = column.to_data();
        data.get_slice_memory_size().unwrap_or_else(|_| data.get_array_memory_size())
    });
    sizes.sum::<usize>() as u64
}
