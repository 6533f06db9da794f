//! Handles the UUID and JSON logical types in Arrow and Parquet input, at any nesting depth.
//!
//! A field is *marked* as UUID or JSON by its Arrow extension name. How its values are converted depends on their
//! *target*: the type at the same position in the table's schema.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, AsArray, FixedSizeBinaryArray, LargeStringArray, RecordBatch, make_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use eddyline_api::{ColumnType, Error, Result, fold_case};
use eddyline_storage::{arrow_field, is_json};
use uuid::Uuid;

use super::{malformed, too_large};
use crate::decode::rows::RowBuilder;
use crate::decode::{json, quoted, surrogates};

const EXTENSION_KEY: &str = "ARROW:extension:name";
const UUID_EXTENSION: &str = "arrow.uuid";

pub fn is_uuid(field: &Field) -> bool {
    field.metadata().get(EXTENSION_KEY).is_some_and(|name| name == UUID_EXTENSION)
}

pub fn marked_uuid(mut field: Field) -> Field {
    field.metadata_mut().insert(EXTENSION_KEY.to_owned(), UUID_EXTENSION.to_owned());
    field
}

pub fn marked_json(field: Field) -> Field {
    arrow_field(field.name(), &ColumnType::Json, field.is_nullable()).with_data_type(field.data_type().clone())
}

/// Applies `change` to each child field of `data_type`, in the order of an array's child data.
pub fn map_children(data_type: &DataType, change: &mut dyn FnMut(&Field) -> Result<Field>) -> Result<DataType> {
    let mut child = |field: &Arc<Field>| change(field.as_ref()).map(Arc::new);
    Ok(match data_type {
        DataType::List(element) => DataType::List(child(element)?),
        DataType::LargeList(element) => DataType::LargeList(child(element)?),
        DataType::ListView(element) => DataType::ListView(child(element)?),
        DataType::LargeListView(element) => DataType::LargeListView(child(element)?),
        DataType::FixedSizeList(element, length) => DataType::FixedSizeList(child(element)?, *length),
        DataType::Map(entries, is_sorted) => DataType::Map(child(entries)?, *is_sorted),
        DataType::RunEndEncoded(ends, values) => DataType::RunEndEncoded(child(ends)?, child(values)?),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect::<Result<Vec<_>>>()?.into()),
        other => other.clone(),
    })
}

fn has_marks(field: &Field) -> bool {
    is_uuid(field) || is_json(field) || has_marked_children(field.data_type())
}

fn has_marked_children(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _)
        | DataType::RunEndEncoded(_, child) => has_marks(child),
        DataType::Struct(fields) => fields.iter().any(|field| has_marks(field)),
        DataType::Dictionary(_, values) => has_marked_children(values),
        _ => false,
    }
}

/// Prepares the UUID and JSON values of `batch` for the columns of the builder's table. The extension names in `schema`
/// say which fields hold such values. A UUID becomes text, unless the table stores it as `bytes`. A JSON field inside a
/// list or a struct is treated as plain text if the table has a scalar type in its place.
pub fn resolve(batch: RecordBatch, schema: &Schema, builder: &RowBuilder, max_bytes: u64) -> Result<RecordBatch> {
    if !schema.fields().iter().any(|field| has_marks(field)) {
        return Ok(batch);
    }
    let mut fields = Vec::new();
    let mut columns = Vec::new();
    for (field, values) in schema.fields().iter().zip(batch.columns()) {
        let target = builder.column(field.name()).map(|column| &column.column_type);
        // Leave a top-level JSON column to the builder, which validates it and reports errors per row.
        let (field, data) = if is_json(field) && target.is_some() {
            (Field::clone(field), values.to_data())
        } else {
            resolve_values(field, &values.to_data(), target, max_bytes)
                .map_err(|error| error.within(format!("column {}", quoted(field.name()))))?
        };
        fields.push(field);
        columns.push(make_array(data));
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).map_err(malformed)
}

fn resolve_values(
    field: &Field,
    data: &ArrayData,
    target: Option<&ColumnType>,
    max_bytes: u64,
) -> Result<(Field, ArrayData)> {
    let (resolved, holds_json) = match data.data_type() {
        DataType::FixedSizeBinary(16) if is_uuid(field) && target != Some(&ColumnType::Bytes) => {
            (uuid_texts(data), false)
        }
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View
            if is_json(field) && target.is_none_or(|target| !target.is_ordered()) =>
        {
            (compact_json(data, target.is_some(), max_bytes)?, true)
        }
        _ if has_marks(field) && !data.child_data().is_empty() => resolve_children(field, data, target, max_bytes)?,
        _ => (data.clone(), false),
    };
    // The Parquet reader puts NULLs in a required field wherever its parent is NULL.
    let is_nullable = field.is_nullable() || resolved.null_count() > 0;
    let field = Field::new(field.name(), resolved.data_type().clone(), is_nullable);
    Ok((if holds_json { marked_json(field) } else { field }, resolved))
}

/// Applies `resolve_values` to a nested array's children. The returned flag is true if `field` itself must be marked
/// with the JSON extension name. A list or a dictionary of JSON values must be marked, because arrow-json looks at the
/// parent's field when it encodes the values.
fn resolve_children(
    field: &Field,
    data: &ArrayData,
    target: Option<&ColumnType>,
    max_bytes: u64,
) -> Result<(ArrayData, bool)> {
    let mut children: Vec<ArrayData> = Vec::new();
    let mut holds_json = false;
    let mut resolve_child = |child: &Field| -> Result<Field> {
        let values = data.child_data().get(children.len()).ok_or_else(|| malformed("it contradicts its schema"))?;
        let (child, values) = resolve_values(child, values, child_target(field.data_type(), child, target), max_bytes)?;
        children.push(values);
        holds_json = is_json(&child) && !matches!(field.data_type(), DataType::Struct(_));
        Ok(child)
    };
    let data_type = match field.data_type() {
        DataType::Dictionary(keys, values) => {
            let values = resolve_child(&field.clone().with_data_type(values.as_ref().clone()))?;
            DataType::Dictionary(keys.clone(), Box::new(values.data_type().clone()))
        }
        other => map_children(other, &mut resolve_child)?,
    };
    let resolved = data.clone().into_builder().data_type(data_type).child_data(children).build().map_err(malformed)?;
    Ok((resolved, holds_json))
}

fn child_target<'a>(parent: &DataType, child: &Field, target: Option<&'a ColumnType>) -> Option<&'a ColumnType> {
    match (parent, target?) {
        (DataType::Dictionary(..) | DataType::RunEndEncoded(..), _) | (_, ColumnType::Json) => target,
        (_, ColumnType::List(element)) => Some(element.as_ref()),
        (_, ColumnType::Struct(fields)) => {
            let wanted = fold_case(child.name());
            fields.iter().find(|(name, _)| fold_case(name) == wanted).map(|(_, column_type)| column_type)
        }
        _ => None,
    }
}

fn uuid_texts(data: &ArrayData) -> ArrayData {
    let uuids = FixedSizeBinaryArray::from(data.clone());
    let texts = uuids.iter().map(|bytes| Uuid::from_slice(bytes?).ok().map(|uuid| uuid.to_string()));
    texts.collect::<LargeStringArray>().into_data()
}

/// Compacts each JSON value to one line, because `JsonEncoder` would write a value of several lines as a string. With
/// `is_strict`, invalid JSON is an error.
fn compact_json(data: &ArrayData, is_strict: bool, max_bytes: u64) -> Result<ArrayData> {
    let texts = cast(&make_array(data.clone()), &DataType::Utf8View).map_err(malformed)?;
    let texts = texts.as_string_view();
    if texts.iter().flatten().map(|text| text.len() as u64).sum::<u64>() > max_bytes {
        return Err(too_large(max_bytes));
    }
    let compact = |text: &str| match json::compact(&surrogates::replace_lone(text)) {
        Ok(json) => Ok(json.into_owned()),
        // An empty string is not an error, because Arrow writers use it as a placeholder where the parent is NULL.
        Err(_) if text.is_empty() || !is_strict => Ok(text.to_owned()),
        Err(fault) => Err(Error::invalid_request(format!("{}: {fault}", quoted(text)))),
    };
    let compacted: Result<LargeStringArray> = texts.iter().map(|text| text.map(compact).transpose()).collect();
    Ok(compacted?.into_data())
}

/// The column type that holds the values of an Arrow field.
pub fn column_type_of(field: &Field) -> ColumnType {
    use DataType as Arrow;
    match field.data_type() {
        _ if is_json(field) => ColumnType::Json,
        _ if eddyline_storage::is_uuid(field) => ColumnType::Uuid,
        Arrow::FixedSizeBinary(16) | Arrow::Dictionary(..) if is_uuid(field) => ColumnType::Uuid,
        Arrow::Boolean => ColumnType::Bool,
        Arrow::Int8 => ColumnType::Int8,
        Arrow::Int16 => ColumnType::Int16,
        Arrow::Int32 => ColumnType::Int32,
        Arrow::Int64 => ColumnType::Int64,
        Arrow::UInt8 => ColumnType::UInt8,
        Arrow::UInt16 => ColumnType::UInt16,
        Arrow::UInt32 => ColumnType::UInt32,
        Arrow::UInt64 => ColumnType::UInt64,
        Arrow::Float16 | Arrow::Float32 => ColumnType::Float32,
        Arrow::Float64 => ColumnType::Float64,
        Arrow::Decimal32(digits, scale)
        | Arrow::Decimal64(digits, scale)
        | Arrow::Decimal128(digits, scale)
        | Arrow::Decimal256(digits, scale)
            if *digits <= 38 && (0..=digits.cast_signed()).contains(scale) =>
        {
            ColumnType::Decimal { precision: *digits, scale: scale.unsigned_abs() }
        }
        Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => ColumnType::Bytes,
        Arrow::Date32 | Arrow::Date64 => ColumnType::Date,
        Arrow::Time32(_) | Arrow::Time64(_) => ColumnType::Time,
        Arrow::Timestamp(..) => ColumnType::Timestamp,
        Arrow::List(element)
        | Arrow::LargeList(element)
        | Arrow::ListView(element)
        | Arrow::LargeListView(element)
        | Arrow::FixedSizeList(element, _) => ColumnType::List(Box::new(column_type_of(element))),
        Arrow::Struct(fields) if !fields.is_empty() => {
            ColumnType::Struct(fields.iter().map(|field| (field.name().clone(), column_type_of(field))).collect())
        }
        Arrow::Struct(_) | Arrow::Map(..) | Arrow::Union(..) => ColumnType::Json,
        Arrow::Dictionary(_, values) => column_type_of(&Field::new("", values.as_ref().clone(), true)),
        Arrow::RunEndEncoded(_, values) => column_type_of(values),
        _ => ColumnType::String,
    }
}
