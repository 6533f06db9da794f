//! `generate_series` as a list, of integers, decimals or timestamps.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, PrimitiveArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Field, Int64Type,
    TimestampMicrosecondType,
};
use datafusion::common::exec_err;
use datafusion::error::Result;

use super::limits::{max_bytes, too_large};
use super::list::list_of;
use super::time::session::shift_in;
use super::time::zone::Zone;
use super::{Arguments, Function, both};

pub const ALL: &[&Function] = &[&SERIES];

/// Builds each row's `generate_series` as a list. Takes the first value, the last value, and the step. A series
/// of instants may also take the name of the zone whose days it steps by.
pub const SERIES: Function = Function::new(
    "series",
    |arguments| list_of(arguments[0].clone()),
    |call| match call.values[0].data_type() {
        DataType::Int64 => of_numbers::<Int64Type>(call),
        DataType::Decimal128(..) => of_numbers::<Decimal128Type>(call),
        DataType::Decimal256(..) => of_numbers::<Decimal256Type>(call),
        _ => {
            let zone = if call.values.len() > 3 { call.option(3).parse()? } else { Zone::Fixed(0) };
            let next = |time, step| shift_in(zone, time, step).ok();
            lists::<TimestampMicrosecondType, _>(call, call.intervals(2), |step| step.span().cmp(&0), next)
        }
    },
);

fn of_numbers<T: ArrowPrimitiveType>(call: &Arguments) -> Result<ArrayRef> {
    lists::<T, _>(
        call,
        call.primitives::<T>(2),
        |step| step.compare(T::Native::ZERO),
        |value, step| value.add_checked(step).ok(),
    )
}

fn lists<T: ArrowPrimitiveType, Step: Copy>(
    call: &Arguments,
    steps: impl Iterator<Item = Option<Step>>,
    direction: impl Fn(Step) -> Ordering,
    next: impl Fn(T::Native, Step) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let (most, mut values) = (max_bytes() / size_of::<T::Native>(), Vec::new());
    let mut lengths = Vec::new();
    for row in both(both(call.primitives::<T>(0), call.primitives::<T>(1)), steps) {
        let start = values.len();
        if let Some(((first, last), step)) = row {
            if direction(step).is_eq() {
                return exec_err!("the step of generate_series cannot be zero");
            }
            let series = std::iter::successors(Some(first), |value| next(*value, step));
            values.extend(series.take_while(|value| value.compare(last) != direction(step)).take(most + 1 - start));
        }
        if values.len() > most {
            return Err(too_large("generate_series"));
        }
        lengths.push(row.map(|_| values.len() - start));
    }
    let element = call.values[0].data_type().clone();
    let values = Arc::new(PrimitiveArray::<T>::new(values.into(), None).with_data_type(element.clone()));
    let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|length| length.unwrap_or(0)));
    let nulls = lengths.iter().map(Option::is_some).collect();
    Ok(Arc::new(ListArray::try_new(Field::new_list_field(element, true).into(), offsets, values, Some(nulls))?))
}
