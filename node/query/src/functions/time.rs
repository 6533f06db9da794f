//! Dates, timestamps and intervals. A timestamp counts microseconds since 1970. The session's time zone is always UTC,
//! so a day always has 24 hours.
//!
//! An *instant* is a `timestamptz`. A *local* time is a `timestamp` without time zone, held as if it were in UTC.
//!
//! This file has date and timestamp arithmetic, and [`interval`] has that of intervals. [`parse`] and [`mod@format`]
//! cast from and to text, [`template`] handles format patterns, [`fields`] extracts and truncates, and [`zone`]
//! converts between time zones.

pub mod bucket;
pub mod fields;
pub mod format;
pub mod interval;
pub mod parse;
pub mod session;
pub mod template;
mod unit;
pub mod zone;

use std::ops::RangeInclusive;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::{max, min, nullif};
use arrow::datatypes::{
    DataType, Date32Type, Float64Type, Int64Type, IntervalMonthDayNanoType, IntervalUnit, Time64MicrosecondType,
    TimeUnit, TimestampMicrosecondType,
};
use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime, Timelike};
use datafusion::error::{DataFusionError, Result};
use eddyline_api::ColumnType;
use eddyline_storage::arrow_type;
pub use interval::Interval;
pub use unit::Unit;

use super::{Arguments, Function, both, first};
use crate::failure::time_out_of_range;

pub const ALL: &[&Function] = &[
    &AGE,
    &DIFFERENCE,
    &FROM_FIELDS,
    &FROM_MICROS,
    &ROUND,
    &SHIFT,
    &SHIFT_DATE,
    &SHIFT_TIME,
    &bucket::MONTH_BUCKET,
    &fields::BIN,
    &fields::EXTRACT,
    &fields::TRUNCATE,
    &fields::TRUNCATE_IN_ZONE,
    &interval::ADD,
    &interval::FROM_PARTS,
    &interval::JUSTIFY,
    &interval::PART,
    &interval::SCALE,
    &interval::SPAN,
    &session::CONVERT,
    &session::SHIFT,
    &template::READ,
    &template::READ_LOCAL,
    &template::TO_CHAR,
    &zone::FROM_LOCAL,
    &zone::TO_LOCAL,
];

pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;
/// The supported range, in days since 1970: from 4714 BC, as in PostgreSQL, to beyond the year 200,000.
const DAYS: RangeInclusive<i64> = -2_440_588..=73_000_000;

pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
pub const TIME: DataType = DataType::Time64(TimeUnit::Microsecond);

pub fn timestamp_type(_: &[DataType]) -> DataType {
    arrow_type(&ColumnType::Timestamp)
}

/// A timestamp plus an interval.
pub const SHIFT: Function = Function::new("add_interval", first, |call| {
    call.map_to::<TimestampMicrosecondType, _>(both(call.timestamps(0), call.intervals(1)), |(from, by)| {
        shift(from, by)
    })
});

/// A date plus days.
pub const SHIFT_DATE: Function = Function::new("add_days", first, |call| {
    call.map_to::<Date32Type, _>(both(call.primitives::<Date32Type>(0), call.integers(1)), |(date, days)| {
        Some(days.saturating_add(date.into()))
            .filter(|sum| DAYS.contains(sum))
            .map(|sum| sum as i32)
            .ok_or_else(out_of_range)
    })
});

/// A time of day plus an interval.
pub const SHIFT_TIME: Function = Function::new("add_to_time", first, |call| {
    let operands = both(call.primitives::<Time64MicrosecondType>(0), call.intervals(1));
    call.map_to::<Time64MicrosecondType, _>(operands, |(time, by)| Ok((time + by.micros).rem_euclid(DAY)))
});

/// One timestamp minus another, in days and time.
pub const DIFFERENCE: Function = Function::new(
    "time_between",
    |_| INTERVAL,
    |call| {
        call.map_to::<IntervalMonthDayNanoType, _>(both(call.timestamps(0), call.timestamps(1)), |(later, earlier)| {
            Interval { months: 0, days: (later - earlier) / DAY, micros: (later - earlier) % DAY }.to_arrow()
        })
    },
);

/// One timestamp minus another, in months, days and time.
pub const AGE: Function = Function::new(
    "age_between",
    |_| INTERVAL,
    |call| {
        call.map_to::<IntervalMonthDayNanoType, _>(both(call.timestamps(0), call.timestamps(1)), |(left, right)| {
            let (later, earlier) = (civil(left.max(right))?, civil(left.min(right))?);
            let micros = (later.time() - earlier.time()).num_microseconds().unwrap_or_default();
            let days = i64::from(later.day()) - i64::from(earlier.day()) - i64::from(micros < 0);
            let months = month_number(later) - month_number(earlier) - i64::from(days < 0);
            let days = if days < 0 { days + i64::from(earlier.num_days_in_month()) } else { days };
            let sign = (left - right).signum();
            Interval { months: sign * months, days: sign * days, micros: sign * micros.rem_euclid(DAY) }.to_arrow()
        })
    },
);

/// Rounds a timestamp. Takes the timestamp, and the unit to round to in microseconds. As in PostgreSQL, a tie rounds up
/// from 2000-01-01 onwards, and down before that date.
pub const ROUND: Function = Function::new("round_time", first, |call| {
    call.map_to::<TimestampMicrosecondType, _>(both(call.timestamps(0), call.integers(1)), |(time, unit)| {
        let half = if time < 10_957 * DAY { (unit - 1) / 2 } else { unit / 2 };
        Ok((time + half).div_euclid(unit) * unit)
    })
});

pub const FROM_MICROS: Function = Function::new("timestamp_of_micros", timestamp_type, |call| {
    call.map_to::<TimestampMicrosecondType, _>(call.primitives::<Int64Type>(0), checked)
});

/// `make_timestamp`. Takes the year, month, day, hour and minute, and the seconds as a float. The year -1 is 1 BC.
pub const FROM_FIELDS: Function = Function::new("timestamp_of_fields", timestamp_type, |call| {
    let date = both(both(call.integers(0), call.integers(1)), call.integers(2));
    let time = both(both(call.integers(3), call.integers(4)), call.primitives::<Float64Type>(5));
    call.map_to::<TimestampMicrosecondType, _>(both(date, time), |(((year, month), day), ((hour, minute), seconds))| {
        let civil_year = i32::try_from(year + i64::from(year < 0)).ok().filter(|_| year != 0);
        let date = || NaiveDate::from_ymd_opt(civil_year?, month.try_into().ok()?, day.try_into().ok()?);
        let is_valid = (0..=24).contains(&hour) && (0..60).contains(&minute) && (0.0..=60.0).contains(&seconds);
        let time = is_valid.then(|| hour * HOUR + minute * MINUTE + (seconds * SECOND as f64).round_ties_even() as i64);
        let (date, time) = date().zip(time.filter(|time| *time <= DAY)).ok_or_else(out_of_range)?;
        checked(micros(date.into()) + time)
    })
});

impl Arguments {
    pub(super) fn timestamps(&self, position: usize) -> impl Iterator<Item = Option<i64>> {
        self.primitives::<TimestampMicrosecondType>(position)
    }

    pub(super) fn intervals(&self, position: usize) -> impl Iterator<Item = Option<Interval>> {
        self.primitives::<IntervalMonthDayNanoType>(position).map(|interval| interval.map(Interval::from))
    }
}

fn out_of_range() -> DataFusionError {
    time_out_of_range("date or timestamp")
}

fn checked(micros: i64) -> Result<i64> {
    if DAYS.contains(&micros.div_euclid(DAY)) { Ok(micros) } else { Err(out_of_range()) }
}

/// Fails if a date or timestamp in `values` is outside [`DAYS`]. Such a value might not even be printable.
pub fn check_range(values: &ArrayRef) -> Result<()> {
    let extremes = match values.as_primitive_opt::<Date32Type>() {
        Some(dates) => [min(dates), max(dates)].map(|days| days.map(|days| i64::from(days).saturating_mul(DAY))),
        None if values.is_empty() => return Ok(()),
        None => [min, max].map(|extreme| extreme(values.as_primitive::<TimestampMicrosecondType>())),
    };
    extremes.into_iter().flatten().try_for_each(|micros| checked(micros).map(drop))
}

/// Replaces with NULL the dates or timestamps that [`check_range`] would refuse.
pub fn null_if_out_of_range(values: &ArrayRef) -> Result<ArrayRef> {
    let is_outside = match values.as_primitive_opt::<Date32Type>() {
        Some(dates) => BooleanArray::from_unary(dates, |days| !DAYS.contains(&days.into())),
        None => {
            BooleanArray::from_unary(values.as_primitive::<TimestampMicrosecondType>(), |time| checked(time).is_err())
        }
    };
    Ok(nullif(values, &is_outside)?)
}

fn civil(micros: i64) -> Result<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc()).ok_or_else(out_of_range)
}

fn micros(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

fn month_number(time: NaiveDateTime) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

/// Converts chrono's year number to PostgreSQL's. In chrono, 1 BC is the year 0. PostgreSQL has no year 0, so there 1
/// BC is -1.
fn era_year(year: i32) -> i64 {
    i64::from(year) - i64::from(year <= 0)
}

fn micros_of_minute(time: NaiveDateTime) -> i64 {
    i64::from(time.second()) * SECOND + i64::from(time.nanosecond()) / 1_000
}

/// Adds an interval to a timestamp. Months are added first, and the day is clamped to the end of a shorter month.
pub fn shift(mut from: i64, Interval { months, days, micros: time }: Interval) -> Result<i64> {
    if months != 0 {
        let (start, step) = (civil(from)?, Months::new(u32::try_from(months.unsigned_abs()).unwrap_or(u32::MAX)));
        let moved = if months > 0 { start.checked_add_months(step) } else { start.checked_sub_months(step) };
        from = micros(moved.ok_or_else(out_of_range)?);
    }
    checked(from.saturating_add(days.saturating_mul(DAY)).saturating_add(time))
}
