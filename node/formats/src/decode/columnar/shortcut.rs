//! The fast path for Arrow and Parquet input: converts a whole column at once, where that gives the same result as
//! converting value by value.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::kernels::length::length;
use arrow::compute::{CastOptions, cast_with_options, max, min, sum};
use arrow::datatypes::{DataType, Decimal128Type, Field, Float32Type, Float64Type, Int64Type, TimeUnit};
use eddyline_api::{ColumnSpec, ColumnType};
use eddyline_storage::arrow_type;

use super::logical::column_type_of;
use crate::decode::time::{DAYS, MICROS};

/// `convert` gives up on a string or binary column whose values total more than this many bytes. Dictionaries and views
/// store a repeated value once, so converting them could take far more memory than the input does.
const MAX_TEXT_BYTES: i64 = 64 << 20;

/// Converts `values` to the column's type in one step. Returns `None` if the caller must convert them one by one
/// instead.
pub fn convert(values: &ArrayRef, column: &ColumnSpec) -> Option<ArrayRef> {
    let (from, to) = (column_type_of(&Field::new("", values.data_type().clone(), true)), &column.column_type);
    if !to.is_ordered() || (!column.nullable && values.logical_null_count() > 0) {
        return None;
    }
    let target = arrow_type(to);
    match (values.data_type(), to) {
        (DataType::Timestamp(unit, _), ColumnType::Timestamp) => {
            let count = cast(values, &DataType::Int64)?;
            let micros = count.as_primitive::<Int64Type>().unary::<_, Int64Type>(|count| match unit {
                TimeUnit::Second => count.saturating_mul(1_000_000),
                TimeUnit::Millisecond => count.saturating_mul(1_000),
                TimeUnit::Microsecond => count,
                TimeUnit::Nanosecond => count.div_euclid(1_000),
            });
            cast(&micros, &target).filter(|_| lies_within(&micros, MICROS))
        }
        (DataType::Date32, ColumnType::Date) => lies_within(values, DAYS).then(|| values.clone()),
        (DataType::Float32, ColumnType::Float32) => {
            let canonical = |value: f32| if value.is_nan() { f32::NAN } else { value };
            Some(Arc::new(values.as_primitive::<Float32Type>().unary::<_, Float32Type>(canonical)))
        }
        (_, ColumnType::Float64) if from.widens_to(to) => {
            let canonical = |value: f64| if value.is_nan() { f64::NAN } else { value };
            Some(Arc::new(cast(values, &target)?.as_primitive::<Float64Type>().unary::<_, Float64Type>(canonical)))
        }
        (DataType::Decimal128(..), ColumnType::Decimal { precision, .. }) if from == *to => {
            values.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision).ok().map(|()| values.clone())
        }
        (_, ColumnType::String | ColumnType::Bytes) if from == *to || from == ColumnType::Bytes => {
            let lengths = cast(&length(values).ok()?, &DataType::Int64)?;
            (sum(lengths.as_primitive::<Int64Type>()) <= Some(MAX_TEXT_BYTES)).then(|| cast(values, &target))?
        }
        (DataType::Boolean, ColumnType::Bool) => Some(values.clone()),
        _ => from.integer_range().and(to.integer_range()).and_then(|_| cast(values, &target)),
    }
}

fn cast(values: &dyn Array, target: &DataType) -> Option<ArrayRef> {
    cast_with_options(values, target, &CastOptions { safe: false, ..CastOptions::default() }).ok()
}

fn lies_within(values: &dyn Array, range: RangeInclusive<i64>) -> bool {
    cast(values, &DataType::Int64).is_some_and(|values| {
        let values = values.as_primitive::<Int64Type>();
        [min(values), max(values)].iter().flatten().all(|extreme| range.contains(extreme))
    })
}
