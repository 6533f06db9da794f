//! Turns a value in PostgreSQL's binary format into its text.

use std::fmt::Write;

use arrow::datatypes::IntervalMonthDayNano;
use chrono::{DateTime, Datelike};
use eddyline_api::{Error, Result, sqlstate};

use super::{EPOCH_MICROS, JSONB_VERSION, NUMERIC_NEGATIVE, PgType, Scalar};
use crate::encode::{clock_text, interval_text};

const DAY_MICROS: i64 = 86_400_000_000;
/// A `numeric` may have this many digits in base 10,000 on either side of the point. That is more than any decimal
/// holds, and keeps eight bytes from standing for a hundred thousand zeros.
const MAX_NUMERIC_WEIGHT: i32 = 100;
const MAX_ARRAY_TEXT_BYTES: usize = 16 << 20;

pub fn text_of_binary(bytes: &[u8], ty: PgType) -> Result<String> {
    let text = if ty.is_array { array(bytes) } else { scalar(bytes, ty.scalar) };
    text.ok_or_else(|| {
        let fault = format!("a binary value of {} bytes is not a {ty} that Eddyline can hold", bytes.len());
        Error::sql(sqlstate::INVALID_BINARY, fault)
    })
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn scalar(bytes: &[u8], scalar: Scalar) -> Option<String> {
    let int4 = || bytes.try_into().ok().map(i32::from_be_bytes);
    let int8 = || bytes.try_into().ok().map(i64::from_be_bytes);
    Some(match scalar {
        Scalar::Bool => (u8::from_be_bytes(bytes.try_into().ok()?) != 0).to_string(),
        Scalar::Int2 => i16::from_be_bytes(bytes.try_into().ok()?).to_string(),
        Scalar::Int4 => int4()?.to_string(),
        Scalar::Oid => int4()?.cast_unsigned().to_string(),
        Scalar::Int8 => int8()?.to_string(),
        Scalar::Float4 => format!("{:e}", f32::from_bits(int4()?.cast_unsigned())),
        Scalar::Float8 => format!("{:e}", f64::from_bits(int8()?.cast_unsigned())),
        Scalar::Numeric => numeric(bytes)?,
        Scalar::Bytea => format!("\\x{}", hex::encode(bytes)),
        Scalar::Date => time(i64::from(int4()?).checked_mul(DAY_MICROS)?, "")?,
        Scalar::Time => clock_text(int8()?.try_into().ok()?),
        Scalar::Timestamp => time(int8()?, " %H:%M:%S%.6f")?,
        Scalar::Timestamptz => time(int8()?, " %H:%M:%S%.6f+00")?,
        Scalar::Interval => {
            let mut rest = <&[u8; 16]>::try_from(bytes).ok()?.as_slice();
            let nanoseconds = i64::from_be_bytes(take(&mut rest)?).checked_mul(1_000)?;
            let (days, months) = (i32::from_be_bytes(take(&mut rest)?), i32::from_be_bytes(take(&mut rest)?));
            interval_text(IntervalMonthDayNano { months, days, nanoseconds })
        }
        Scalar::Uuid => uuid::Uuid::from_slice(bytes).ok()?.to_string(),
        Scalar::Jsonb => str::from_utf8(bytes.strip_prefix(&[JSONB_VERSION])?).ok()?.to_owned(),
        Scalar::Text | Scalar::Varchar | Scalar::Bpchar | Scalar::Name | Scalar::Char | Scalar::Json => {
            str::from_utf8(bytes).ok()?.to_owned()
        }
    })
}

/// `clock` is the pattern of what follows the date.
fn time(micros: i64, clock: &str) -> Option<String> {
    let time = DateTime::from_timestamp_micros(micros.checked_add(EPOCH_MICROS)?)?;
    let (is_common_era, year) = time.year_ce();
    Some(format!("{year:04}{}{}{}", time.format("-%m-%d"), time.format(clock), if is_common_era { "" } else { " BC" }))
}

fn numeric(mut bytes: &[u8]) -> Option<String> {
    let mut word = || take(&mut bytes).map(u16::from_be_bytes);
    let (count, weight, sign, scale) = (word()?, i32::from(word()?.cast_signed()), word()?, i32::from(word()?));
    let digits = (0..count).map(|_| word().filter(|digit| *digit < 10_000)).collect::<Option<Vec<_>>>()?;
    let is_finite = sign == 0 || sign == NUMERIC_NEGATIVE;
    if !is_finite || weight.abs() > MAX_NUMERIC_WEIGHT || scale > 4 * MAX_NUMERIC_WEIGHT || !bytes.is_empty() {
        return None;
    }
    let digit = |power: i32| usize::try_from(weight - power).ok().and_then(|at| digits.get(at)).copied().unwrap_or(0);
    let mut text = format!("{}{}", if sign == 0 { "" } else { "-" }, digit(weight.max(0)));
    (0..weight).rev().try_for_each(|power| write!(text, "{:04}", digit(power))).ok()?;
    if scale > 0 {
        text.push('.');
        let end = text.len() + scale as usize;
        (1..=(scale + 3) / 4).try_for_each(|place| write!(text, "{:04}", digit(-place))).ok()?;
        text.truncate(end);
    }
    Some(text)
}

/// Only arrays of up to one dimension.
fn array(mut bytes: &[u8]) -> Option<String> {
    let number = |bytes: &mut &[u8]| take(bytes).map(i32::from_be_bytes);
    let (dimensions, _has_nulls) = (number(&mut bytes)?, number(&mut bytes)?);
    let element = PgType::of_oid(number(&mut bytes)?.cast_unsigned()).filter(|element| !element.is_array)?;
    let (length, _first_index) = match dimensions {
        0 => (0, 1),
        1 => (number(&mut bytes)?, number(&mut bytes)?),
        _ => return None,
    };
    let mut text = String::from("{");
    for position in 0..length {
        if text.len() > MAX_ARRAY_TEXT_BYTES {
            return None;
        }
        text.push_str(if position > 0 { "," } else { "" });
        match usize::try_from(number(&mut bytes)?) {
            Ok(size) => {
                let value = scalar(bytes.split_off(..size)?, element.scalar)?;
                write!(text, "\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")).ok()?;
            }
            Err(_) => text.push_str("NULL"),
        }
    }
    bytes.is_empty().then(|| text + "}")
}
