//! Casts by PostgreSQL's rules: numbers are rounded, and a value that does not fit is an error.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Date32Array, Float32Array, Float64Array,
    IntervalMonthDayNanoArray, ListArray, StringArray, StructArray, Time64MicrosecondArray, TimestampMicrosecondArray,
    new_null_array,
};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, TimeUnit};
use datafusion::common::exec_err;
use datafusion::error::Result;
use uuid::Uuid;

use super::decimal::{Decimal, out_of_range};
use super::time::{self, Interval};
use super::{Function, invalid, last, list, text};
use crate::failure::integer_out_of_range;

pub const ALL: &[&Function] = &[&CAST, &TRY_CAST, &TO_UUID, &TRY_TO_UUID];

pub const CAST: Function = Function::new("cast_as", last, |call| Cast::Strict.apply(&call.array(0)?, &call.returns));
pub const TRY_CAST: Function =
    Function::new("try_cast_as", last, |call| Cast::Lenient.apply(&call.array(0)?, &call.returns));
pub const TO_UUID: Function = Function::new("cast_as_uuid", last, |call| Cast::Strict.spell_uuids(&call.array(0)?));
pub const TRY_TO_UUID: Function =
    Function::new("try_cast_as_uuid", last, |call| Cast::Lenient.spell_uuids(&call.array(0)?));

#[derive(Clone, Copy, PartialEq)]
pub enum Cast {
    Strict,
    /// A value that cannot be cast becomes NULL.
    Lenient,
}

impl Cast {
    pub fn apply(self, values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        use DataType::{Boolean, Decimal128, Float32, Float64, Int64, List, Null, Struct, Utf8};
        match (values.data_type(), target) {
            (source, _) if source == target => Ok(values.clone()),
            (Null, _) => Ok(new_null_array(target, values.len())),
            (List(_), List(element)) => {
                let lists = list::compact(values.as_list())?;
                let elements = self.apply(lists.values(), element.data_type())?;
                Ok(Arc::new(ListArray::try_new(
                    element.clone(),
                    lists.offsets().clone(),
                    elements,
                    lists.nulls().cloned(),
                )?))
            }
            (Struct(source), Struct(fields)) if source.len() == fields.len() => {
                let rows = values.as_struct();
                let by_name = fields.iter().map(|field| rows.column_by_name(field.name())).collect::<Option<Vec<_>>>();
                let columns = by_name.unwrap_or_else(|| rows.columns().iter().collect());
                let columns =
                    columns.into_iter().zip(fields).map(|(column, field)| self.apply(column, field.data_type()));
                Ok(Arc::new(StructArray::try_new(
                    fields.clone(),
                    columns.collect::<Result<_>>()?,
                    rows.nulls().cloned(),
                )?))
            }
            (_, Utf8) => text::to_text(values),
            (Utf8, _) => self.parse(values, target),
            (Int64, Decimal128(19.., 0)) => {
                let widened = values.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from);
                Ok(Arc::new(widened.with_data_type(target.clone())))
            }
            (source, Decimal128(20.., 0) | Decimal128(19, 0)) if source.is_signed_integer() => {
                self.apply(&cast(values, &Int64)?, target)
            }
            (source, _) if source.is_integer() && target.is_decimal() => {
                self.apply_to_decimals(&cast(values, &Decimal128(20, 0))?, target)
            }
            (source, _) if source.is_decimal() && target.is_numeric() => self.apply_to_decimals(values, target),
            (source @ (Float32 | Float64), _) if target.is_numeric() => {
                let digits = if *source == Float32 { f32::DIGITS } else { f64::DIGITS };
                self.apply_to_floats(cast(values, &Float64)?.as_primitive(), digits as usize, target)
            }
            (source, Boolean) if source.is_decimal() => self.by_arrow(&self.apply(values, &Float64)?, target),
            _ => self.by_arrow(values, target),
        }
    }

    /// Gives texts, or those in lists, the usual spelling of a UUID.
    fn spell_uuids(self, values: &ArrayRef) -> Result<ArrayRef> {
        if let Some(lists) = values.as_list_opt() {
            let (element, offsets, texts, nulls) = list::compact(lists)?.into_parts();
            return Ok(Arc::new(ListArray::try_new(element, offsets, self.spell_uuids(&texts)?, nulls)?));
        }
        let spell = |text: &str| Uuid::try_parse(text).map(|uuid| uuid.to_string()).map_err(|_| invalid(text, "uuid"));
        Ok(Arc::new(StringArray::from(self.each(values.as_string::<i32>(), spell)?)))
    }

    fn by_arrow(self, values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        let options = CastOptions { safe: self == Self::Lenient, ..CastOptions::default() };
        let results = cast_with_options(values, target, &options).map_err(|error| match target.is_integer() {
            true => integer_out_of_range(),
            false => error.into(),
        })?;
        if let DataType::Timestamp(TimeUnit::Microsecond, _) | DataType::Date32 = target {
            if self == Self::Lenient {
                return time::null_if_out_of_range(&results);
            }
            time::check_range(&results)?;
        }
        Ok(results)
    }

    fn each<In, T>(
        self,
        values: impl IntoIterator<Item = Option<In>>,
        convert: impl Fn(In) -> Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let convert = |value: Option<In>| match value.map(&convert).transpose() {
            Err(_) if self == Self::Lenient => Ok(None),
            outcome => outcome,
        };
        values.into_iter().map(convert).collect()
    }

    fn apply_to_decimals(self, values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        let decimals = Decimal::read(values);
        match target {
            DataType::Float64 => Ok(Arc::new(Float64Array::from(self.each(decimals, |value| Ok(value.to_f64()))?))),
            DataType::Float32 => self.parse(&text::to_text(values)?, target),
            _ if target.is_decimal() => Ok(Decimal::array(self.each(decimals, |value| value.fit(target))?, target)),
            _ => self.by_arrow(&self.apply_to_decimals(values, &DataType::Decimal128(38, 0))?, target),
        }
    }

    /// Casts floats to a numeric type. A cast to decimal keeps only `digits` significant digits. The caller passes the
    /// reliable precision of the original type: 6 for `f32`, and 15 for `f64`.
    fn apply_to_floats(self, floats: &Float64Array, digits: usize, target: &DataType) -> Result<ArrayRef> {
        if target.is_decimal() {
            let convert = |float: f64| format!("{float:.*e}", digits - 1).parse::<Decimal>()?.fit(target);
            return Ok(Decimal::array(self.each(floats, convert)?, target));
        }
        if *target == DataType::Float32 {
            let narrow = |wide: f64| match wide as f32 {
                narrow if narrow.is_finite() != wide.is_finite() => Err(out_of_range()),
                narrow => Ok(narrow),
            };
            return Ok(Arc::new(Float32Array::from(self.each(floats, narrow)?)));
        }
        let floats =
            if target.is_integer() { floats.unary::<_, Float64Type>(f64::round_ties_even) } else { floats.clone() };
        self.by_arrow(&(Arc::new(floats) as _), target)
    }

    fn parse(self, values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        let texts = values.as_string::<i32>();
        Ok(match target {
            DataType::Boolean => Arc::new(BooleanArray::from(self.each(texts, parse_bool)?)),
            DataType::Float32 => Arc::new(Float32Array::from(self.each(texts, parse_float)?)),
            DataType::Float64 => Arc::new(Float64Array::from(self.each(texts, parse_float)?)),
            DataType::Binary => Arc::new(BinaryArray::from_iter(self.each(texts, parse_bytes)?)),
            DataType::Date32 => Arc::new(Date32Array::from(self.each(texts, time::parse::date)?)),
            DataType::Time64(TimeUnit::Microsecond) => {
                Arc::new(Time64MicrosecondArray::from(self.each(texts, time::parse::time_of_day)?))
            }
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                let parse = if zone.is_some() { time::parse::instant } else { time::parse::local };
                Arc::new(TimestampMicrosecondArray::from(self.each(texts, parse)?).with_data_type(target.clone()))
            }
            DataType::Interval(_) => Arc::new(IntervalMonthDayNanoArray::from(
                self.each(texts, |text| text.parse::<Interval>()?.to_arrow())?,
            )),
            DataType::List(_) => self.apply(&list::of_texts(self.each(texts, list::parse)?), target)?,
            _ if target.is_decimal() => {
                Decimal::array(self.each(texts, |text| text.parse::<Decimal>()?.fit(target))?, target)
            }
            _ if target.is_integer() => {
                let whole = DataType::Decimal128(38, 0);
                let parse = |text: &str| text.trim().parse::<i128>().map_err(|_| invalid(text, "integer"));
                let integers = arrow::array::Decimal128Array::from(self.each(texts, parse)?).with_data_type(whole);
                self.by_arrow(&(Arc::new(integers) as _), target)?
            }
            _ => self.by_arrow(&(Arc::new(StringArray::clone(texts)) as _), target)?,
        })
    }
}

fn parse_bool(text: &str) -> Result<bool> {
    let word = text.trim().to_ascii_lowercase();
    let begins = |whole: &str| !word.is_empty() && whole.starts_with(&word);
    match word.as_str() {
        "on" | "1" => Ok(true),
        "of" | "off" | "0" => Ok(false),
        _ if begins("true") || begins("yes") => Ok(true),
        _ if begins("false") || begins("no") => Ok(false),
        _ => Err(invalid(text, "boolean")),
    }
}

fn parse_float<F: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Result<F> {
    // Drop the sign of a NaN, which Arrow would otherwise sort first.
    let digits = if text.trim().eq_ignore_ascii_case("-nan") { "nan" } else { text.trim() };
    let float: F = digits.parse().map_err(|_| invalid(text, "float"))?;
    if float.into().is_infinite() && digits.contains(|digit: char| digit.is_ascii_digit()) {
        return Err(out_of_range());
    }
    Ok(float)
}

/// Parses `bytea` input: either `\x` followed by hex digits, or the escape format, with `\\` for a backslash and `\ooo`
/// for a byte in octal.
pub fn parse_bytes(text: &str) -> Result<Vec<u8>> {
    let number = |digits: Option<&[u8]>, radix| {
        let digits = digits.and_then(|digits| str::from_utf8(digits).ok());
        digits.and_then(|digits| u8::from_str_radix(digits, radix).ok()).ok_or_else(|| invalid(text, "bytea"))
    };
    if let Some(digits) = text.strip_prefix("\\x") {
        if digits.len() % 2 != 0 {
            return exec_err!("'{text:.100}' has an odd number of hexadecimal digits");
        }
        return digits.as_bytes().chunks(2).map(|pair| number(Some(pair), 16)).collect();
    }
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    loop {
        let (byte, length) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', ..] => (number(rest.get(1..4), 8)?, 4),
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}
