//! Writes values in PostgreSQL's binary format.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    IntervalMonthDayNanoType, Time64MicrosecondType, TimestampMicrosecondType,
};
use eddyline_api::{Error, Result};

use super::{EPOCH_DAYS, EPOCH_MICROS, JSONB_VERSION, NUMERIC_NEGATIVE, PgType, Scalar};

/// `ty` must be the [`PgType::of`] the values, and JSON must be text. `to_text` is the cast to text.
pub fn to_binary(
    values: &ArrayRef,
    ty: PgType,
    to_text: &dyn Fn(&ArrayRef) -> Result<ArrayRef>,
) -> Result<BinaryArray> {
    let widened = |data_type| cast(values, &data_type).map_err(Error::internal);
    Ok(match ty.scalar {
        _ if ty.is_array => arrays(values, ty, to_text)?,
        Scalar::Bool => each(values.as_boolean(), |flag, out| out.push(flag.into())),
        Scalar::Int2 => fixed::<Int16Type, _>(&widened(DataType::Int16)?, i16::to_be_bytes),
        Scalar::Int4 => fixed::<Int32Type, _>(&widened(DataType::Int32)?, i32::to_be_bytes),
        Scalar::Int8 => fixed::<Int64Type, _>(&widened(DataType::Int64)?, i64::to_be_bytes),
        Scalar::Float4 => fixed::<Float32Type, _>(values, f32::to_be_bytes),
        Scalar::Float8 => fixed::<Float64Type, _>(values, f64::to_be_bytes),
        Scalar::Date => fixed::<Date32Type, _>(values, |days| days.saturating_sub(EPOCH_DAYS).to_be_bytes()),
        Scalar::Time => fixed::<Time64MicrosecondType, _>(values, i64::to_be_bytes),
        Scalar::Timestamp | Scalar::Timestamptz => {
            fixed::<TimestampMicrosecondType, _>(values, |micros| micros.saturating_sub(EPOCH_MICROS).to_be_bytes())
        }
        Scalar::Interval => each(values.as_primitive::<IntervalMonthDayNanoType>(), |interval, out| {
            out.extend((interval.nanoseconds / 1_000).to_be_bytes());
            out.extend([interval.days, interval.months].map(i32::to_be_bytes).as_flattened());
        }),
        Scalar::Uuid => {
            let bytes = |text| uuid::Uuid::try_parse(text).map(uuid::Uuid::into_bytes).map_err(Error::internal);
            values.as_string::<i32>().iter().map(|text| text.map(bytes).transpose()).collect::<Result<_>>()?
        }
        Scalar::Bytea => values.as_binary().clone(),
        Scalar::Numeric => each(to_text(values)?.as_string::<i32>(), numeric),
        Scalar::Jsonb => each(values.as_string::<i32>(), |json, out| {
            out.push(JSONB_VERSION);
            out.extend(json.as_bytes());
        }),
        _ => to_text(values)?.as_string::<i32>().clone().into(),
    })
}

fn each<T>(values: impl IntoIterator<Item = Option<T>>, write: impl Fn(T, &mut Vec<u8>)) -> BinaryArray {
    let (mut builder, mut bytes) = (BinaryBuilder::new(), Vec::new());
    for value in values {
        bytes.clear();
        builder.append_option(value.map(|value| write(value, &mut bytes)).map(|()| &bytes));
    }
    builder.finish()
}

fn fixed<T: ArrowPrimitiveType, const N: usize>(values: &ArrayRef, bytes: fn(T::Native) -> [u8; N]) -> BinaryArray {
    values.as_primitive::<T>().iter().map(|value| value.map(bytes)).collect()
}

/// A header, and then digits in base 10,000. `text` is a decimal number without an exponent.
fn numeric(text: &str, out: &mut Vec<u8>) {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let digit = |decimals: &[u8]| decimals.iter().fold(0, |digit, decimal| digit * 10 + u16::from(decimal - b'0'));
    let digits = Vec::from_iter(padded.as_bytes().chunks(4).map(digit));
    let first = digits.iter().position(|digit| *digit != 0).unwrap_or(0);
    let end = digits.iter().rposition(|digit| *digit != 0).map_or(0, |last| last + 1);
    let weight = if end == 0 { 0 } else { (before / 4) as i16 - 1 - first as i16 };
    let sign = if text.starts_with('-') { NUMERIC_NEGATIVE } else { 0 };
    let header = [(end - first) as u16, weight.cast_unsigned(), sign, fraction.len() as u16];
    out.extend(header.iter().chain(&digits[first..end]).flat_map(|word| word.to_be_bytes()));
}

fn arrays(lists: &ArrayRef, ty: PgType, to_text: &dyn Fn(&ArrayRef) -> Result<ArrayRef>) -> Result<BinaryArray> {
    let (lists, element) = (lists.as_list::<i32>(), PgType { is_array: false, ..ty });
    let offsets = lists.value_offsets();
    let (start, end) = (offsets[0] as usize, offsets[lists.len()] as usize);
    let elements = to_binary(&lists.values().slice(start, end - start), element, to_text)?;
    let list = |row| elements.slice(offsets[row] as usize - start, lists.value_length(row) as usize);
    Ok(each((0..lists.len()).map(|row| lists.is_valid(row).then(|| list(row))), |list, out| {
        // Dimensions, whether there is a NULL, and the elements' type. An empty array has no dimension.
        let header = [u32::from(!list.is_empty()), u32::from(list.null_count() > 0), element.oid()];
        let dimension = [list.len() as u32, 1].into_iter().filter(|_| !list.is_empty());
        out.extend(header.into_iter().chain(dimension).flat_map(u32::to_be_bytes));
        list.iter().for_each(|value| super::CopyFormat::write_binary_field(value, out));
    }))
}
