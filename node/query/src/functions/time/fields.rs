//! `extract`, `date_trunc` and `date_bin`.

use std::cell::Cell;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use chrono::{Datelike, NaiveDate};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};

use super::Unit;
use super::zone::Zone;
use super::{
    DAY, HOUR, INTERVAL, Interval, MINUTE, SECOND, TIME, check_range, checked, civil, era_year, micros, month_number,
    out_of_range, shift,
};
use crate::functions::{Arguments, Function, both, cached, first, last};

/// The Julian day of 1970-01-01.
pub const JULIAN_EPOCH: i64 = 2_440_588;
/// The number of decimal places that `extract` returns for a field that can have a fraction, such as `second`.
pub const FIELD_SCALE: i8 = 6;

/// Monday 1969-12-29. Weeks start on Monday, and shorter units divide a day evenly, so all can be counted from here.
const FIRST_MONDAY: i64 = -3 * DAY;
/// With bins up to this wide, the start of a bin cannot overflow.
const MAX_BIN_MICROS: i64 = 100_000 * DAY;

impl Arguments {
    /// The unit named by the argument at `position`, if that argument is a constant and a valid name.
    fn constant_unit(&self, position: usize) -> Option<Unit> {
        self.texts(position).next()?.filter(|_| self.values[position].len() == 1)?.parse().ok()
    }

    /// Applies `compute` to each timestamp of the first argument. All other arguments must be constants.
    fn map_timestamps<T: ArrowPrimitiveType>(&self, compute: impl Fn(i64) -> Result<T::Native>) -> Result<ArrayRef> {
        let results = self.values[0].as_primitive::<TimestampMicrosecondType>().try_unary::<_, T, _>(compute)?;
        Ok(Arc::new(results.with_data_type(self.returns.clone())))
    }
}

/// For each timestamp, the start of its bin. The bins are `length` microseconds wide, and one starts at `origin`.
fn bin_starts(times: &ArrayRef, origin: i64, length: i64) -> ArrayRef {
    // Rows are often in time order, so divide only when a row leaves the previous row's bin. The value under a NULL is
    // arbitrary, so the arithmetic may wrap.
    let (times, mut start) = (times.as_primitive::<TimestampMicrosecondType>(), origin);
    let start_of = |time: &i64| {
        if !(start..start.saturating_add(length)).contains(time) {
            start = time.wrapping_sub(time.wrapping_sub(origin).rem_euclid(length));
        }
        start
    };
    let starts = TimestampMicrosecondArray::new(
        Vec::from_iter(times.values().iter().map(start_of)).into(),
        times.nulls().cloned(),
    );
    Arc::new(starts.with_data_type(times.data_type().clone()))
}

fn does_not_apply(name: &str) -> DataFusionError {
    exec_datafusion_err!("the unit '{name}' does not apply to this value")
}

/// Implements `extract`. Takes three arguments: a timestamp, time or interval; the unit's name; and a NULL of the
/// result type. The result type is a decimal of scale 0 or [`FIELD_SCALE`].
pub const EXTRACT: Function = Function::new("extract_field", last, |call| {
    let (mut unit_of, is_whole) = (cached(Unit::from_str), matches!(call.returns, DataType::Decimal128(_, 0)));
    let mut extract = |name, field: &dyn Fn(Unit) -> Option<i128>| {
        let unit = unit_of(name)?;
        let value = field(unit).ok_or_else(|| does_not_apply(name))?;
        Ok(if is_whole || unit.has_fraction() { value } else { value * i128::from(SECOND) })
    };
    match *call.values[0].data_type() {
        INTERVAL => call.map_to::<Decimal128Type, _>(both(call.intervals(0), call.texts(1)), |(interval, name)| {
            extract(name, &|unit| of_interval(interval, unit))
        }),
        TIME => call.map_to::<Decimal128Type, _>(
            both(call.primitives::<Time64MicrosecondType>(0), call.texts(1)),
            |(time, name)| extract(name, &|unit| of_clock(time, unit).or((unit == Unit::Epoch).then_some(time.into()))),
        ),
        _ => match call.constant_unit(1).filter(|unit| is_whole || unit.has_fraction()) {
            Some(Unit::Hour) => call.map_timestamps::<Decimal128Type>(|time| Ok((time.rem_euclid(DAY) / HOUR).into())),
            Some(Unit::Minute) => {
                call.map_timestamps::<Decimal128Type>(|time| Ok((time.rem_euclid(HOUR) / MINUTE).into()))
            }
            Some(unit) if unit.is_of_date() => {
                // Rows seldom span many days, so remember the field of each.
                let known = [const { Cell::new(None) }; 256];
                call.map_timestamps::<Decimal128Type>(|time| {
                    let day = time.div_euclid(DAY);
                    let slot = &known[usize::from(day as u8)];
                    if let Some((_, field)) = slot.get().filter(|(known, _)| *known == day) {
                        return Ok(field);
                    }
                    let field = of_timestamp(time, unit).ok_or_else(|| does_not_apply(call.option(1)))?;
                    slot.set(Some((day, field)));
                    Ok(field)
                })
            }
            Some(unit) => call.map_timestamps::<Decimal128Type>(|time| {
                of_timestamp(time, unit).ok_or_else(|| does_not_apply(call.option(1)))
            }),
            None => call.map_to::<Decimal128Type, _>(both(call.timestamps(0), call.texts(1)), |(time, name)| {
                extract(name, &|unit| of_timestamp(time, unit))
            }),
        },
    }
});

/// Extracts a field from a time of day. If the unit [has a fraction](Unit::has_fraction), the result is in millionths
/// of that unit, so 1.5 seconds is 1,500,000. [`of_timestamp`] and [`of_interval`] follow the same rule.
fn of_clock(time: i64, unit: Unit) -> Option<i128> {
    Some(i128::from(match unit {
        Unit::Nanosecond | Unit::Millisecond => time % MINUTE * 1_000,
        Unit::Microsecond | Unit::Second => time % MINUTE,
        Unit::Minute => time % HOUR / MINUTE,
        Unit::Hour => time / HOUR,
        _ => return None,
    }))
}

fn of_timestamp(time: i64, unit: Unit) -> Option<i128> {
    if let Some(field) = of_clock(time.rem_euclid(DAY), unit) {
        return Some(field);
    }
    let date = civil(time).ok()?;
    let year = era_year(date.year());
    let counted_from_one = |years: i64| year.signum() * ((year.abs() + years - 1) / years);
    Some(i128::from(match unit {
        Unit::Day => date.day().into(),
        Unit::Week => date.iso_week().week().into(),
        Unit::Month => date.month().into(),
        Unit::Quarter => date.quarter().into(),
        Unit::Year => year,
        Unit::Decade => date.year().div_euclid(10).into(),
        Unit::Century => counted_from_one(100),
        Unit::Millennium => counted_from_one(1_000),
        Unit::DayOfWeek => date.weekday().num_days_from_sunday().into(),
        Unit::IsoDayOfWeek => date.weekday().number_from_monday().into(),
        Unit::DayOfYear => date.ordinal().into(),
        Unit::IsoYear => era_year(date.iso_week().year()),
        Unit::Julian => JULIAN_EPOCH * SECOND + (time + DAY / SECOND / 2).div_euclid(DAY / SECOND),
        Unit::Epoch => time,
        _ => 0,
    }))
}

fn of_interval(Interval { months, days, micros }: Interval, unit: Unit) -> Option<i128> {
    Some(i128::from(match unit {
        Unit::Day => days,
        Unit::Week => days / 7,
        Unit::Month => months % 12,
        Unit::Quarter => (months.abs() % 12 / 3 + 1) * if months < 0 { -1 } else { 1 },
        // A year has 365.25 days.
        Unit::Epoch => {
            let years = i128::from(months / 12) * i128::from(DAY * 1_461 / 4);
            return Some(years + Interval { months: months % 12, days, micros }.span());
        }
        _ => return unit.months().map(|length| (months / length).into()).or_else(|| of_clock(micros, unit)),
    }))
}

/// `date_trunc`. Takes a timestamp, time or interval, and a unit.
pub const TRUNCATE: Function = Function::new("truncate_time", first, |call| {
    let mut unit_of = cached(Unit::from_str);
    match call.returns {
        INTERVAL => call
            .map_to::<IntervalMonthDayNanoType, _>(both(call.intervals(0), call.texts(1)), |(interval, name)| {
                interval.truncated(unit_of(name)?).ok_or_else(|| does_not_apply(name))?.to_arrow()
            }),
        TIME => call.map_to::<Time64MicrosecondType, _>(
            both(call.primitives::<Time64MicrosecondType>(0), call.texts(1)),
            |(time, name)| {
                unit_of(name)?.micros().map(|length| time / length * length).ok_or_else(|| does_not_apply(name))
            },
        ),
        _ => match call.constant_unit(1).and_then(Unit::micros) {
            Some(length) => Ok(bin_starts(&call.values[0], FIRST_MONDAY, length)),
            None => call
                .map_to::<TimestampMicrosecondType, _>(both(call.timestamps(0), call.texts(1)), |(time, name)| {
                    truncate(time, unit_of(name)?)?.ok_or_else(|| does_not_apply(name))
                }),
        },
    }
});

/// `date_trunc` in a zone. Takes the timestamp, the unit and the zone's name.
pub const TRUNCATE_IN_ZONE: Function = Function::new("truncate_in_zone", first, |call| {
    let (mut unit_of, mut zone_of) = (cached(Unit::from_str), cached(Zone::from_str));
    let rows = both(call.timestamps(0), both(call.texts(1), call.texts(2)));
    call.map_to::<TimestampMicrosecondType, _>(rows, |(instant, (name, zone))| {
        let (unit, zone) = (unit_of(name)?, zone_of(zone)?);
        let offset = zone.offset_at(instant)?;
        let local = truncate(checked(instant + offset)?, unit)?.ok_or_else(|| does_not_apply(name))?;
        // For a unit shorter than a day, keep the instant's UTC offset. When the clocks go back, the two occurrences of
        // the repeated hour then stay distinct.
        if unit.micros().is_some_and(|length| length < DAY) { checked(local - offset) } else { zone.instant(local) }
    })
});

fn truncate(time: i64, unit: Unit) -> Result<Option<i64>> {
    if let Some(length) = unit.micros() {
        return Ok(Some(time - (time - FIRST_MONDAY).rem_euclid(length)));
    }
    let Some(length) = unit.months() else { return Ok(None) };
    // Centuries and millennia start in years such as 2001, not 2000, so their boundaries are shifted by 12 months.
    let (month, first) = (month_number(civil(time)?), if length > 120 { 12 } else { 0 });
    let month = month - (month - first).rem_euclid(length);
    let date = NaiveDate::from_ymd_opt(month.div_euclid(12) as i32, month.rem_euclid(12) as u32 + 1, 1);
    checked(micros(date.ok_or_else(out_of_range)?.into())).map(Some)
}

/// `date_bin`. Takes a timestamp, the width of a bin, and the origin.
pub const BIN: Function = Function::new("bin_time", first, |call| {
    let is_constant = call.values[1].len() == 1 && call.values[2].len() == 1;
    if let Some(Some((width @ Interval { months: 0, .. }, origin))) = both(call.intervals(1), call.timestamps(2)).next()
        && let Ok(length @ 1..=MAX_BIN_MICROS) = width.span().try_into()
        && is_constant
    {
        let starts = bin_starts(&call.values[0], origin, length);
        return check_range(&starts).map(|()| starts);
    }
    let rows = both(both(call.timestamps(0), call.intervals(1)), call.timestamps(2));
    call.map_to::<TimestampMicrosecondType, _>(rows, |((time, width), origin)| match width {
        Interval { months: 0, .. } if width.span() > 0 => checked(
            time.saturating_sub((time - origin).rem_euclid(width.span().try_into().map_err(|_| out_of_range())?)),
        ),
        Interval { months: months @ 1.., days: 0, micros: 0 } => {
            let bins = (month_number(civil(time)?) - month_number(civil(origin)?)).div_euclid(months);
            let start = |bins: i64| shift(origin, Interval { months: bins * months, ..width });
            if start(bins)? <= time { start(bins) } else { start(bins - 1) }
        }
        _ => exec_err!("the width of a bin must be above zero, and either whole months or without months"),
    })
});
