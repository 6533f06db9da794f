//! Interval arithmetic and parsing. As in PostgreSQL, an interval has separate months, days and microseconds.

use std::str::FromStr;
use std::sync::LazyLock;

use arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
};
use datafusion::error::{DataFusionError, Result};
use regex::Regex;

use super::Unit;
use super::{DAY, HOUR, INTERVAL, MINUTE, SECOND};
use crate::failure::time_out_of_range;
use crate::functions::{Function, both, first, invalid};

/// The length of a month, wherever months must be converted to days.
const MONTH_DAYS: i64 = 30;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Interval {
    pub months: i64,
    pub days: i64,
    pub micros: i64,
}

pub const ADD: Function = Function::new("add_intervals", first, |call| {
    let operands = both(call.intervals(0), call.intervals(1));
    call.map_to::<IntervalMonthDayNanoType, _>(operands, |(left, right)| left.plus(right).to_arrow())
});

/// Multiplies or divides an interval. Takes the interval, a float, and `*` or `/`.
pub const SCALE: Function = Function::new("scale_interval", first, |call| {
    let divides = call.option(2) == "/";
    call.map_to::<IntervalMonthDayNanoType, _>(
        both(call.intervals(0), call.primitives::<Float64Type>(1)),
        |(interval, by)| {
            let parts = [interval.months, interval.days, interval.micros].map(i128::from);
            match divides {
                true if by == 0.0 => crate::functions::division_by_zero(),
                true => Interval::scaled(parts, |part| part / by)?.to_arrow(),
                // Negate exactly, since going through a float could lose microseconds.
                false if by == -1.0 => interval.negated().to_arrow(),
                false => Interval::scaled(parts, |part| part * by)?.to_arrow(),
            }
        },
    )
});

/// The key by which intervals are compared: [`Interval::span`].
pub const SPAN: Function = Function::new(
    "interval_span",
    |_| DataType::Decimal128(38, 0),
    |call| call.map_to::<Decimal128Type, _>(call.intervals(0), |interval| Ok(interval.span())),
);

/// One component of an interval. Takes the interval, and `months`, `days` or `micros`.
pub const PART: Function = Function::new(
    "interval_part",
    |_| DataType::Int64,
    |call| {
        let part = call.option(1);
        call.map_to::<Int64Type, _>(call.intervals(0), |Interval { months, days, micros }| match part {
            "months" => Ok(months),
            "days" => Ok(days),
            _ => Ok(micros),
        })
    },
);

/// Computes `sum` or `avg` of intervals from their totals. Takes the total months, days and microseconds as decimals of
/// scale 0, and an integer divisor, which is 1 for `sum`.
pub const FROM_PARTS: Function = Function::new(
    "interval_of_parts",
    |_| INTERVAL,
    |call| {
        let part = |position| call.primitives::<Decimal128Type>(position);
        let rows = both(both(part(0), part(1)), both(part(2), call.integers(3)));
        call.map_to::<IntervalMonthDayNanoType, _>(rows, |((months, days), (micros, divisor))| {
            let narrow = |part: i128| i64::try_from(part).map_err(|_| out_of_range());
            match divisor {
                1 => Interval { months: narrow(months)?, days: narrow(days)?, micros: narrow(micros)? }.to_arrow(),
                _ => Interval::scaled([months, days, micros], |part| part / divisor as f64)?.to_arrow(),
            }
        })
    },
);

/// Implements PostgreSQL's `justify_hours`, `justify_days` and `justify_interval`, which turn 24 hours into a day, 30
/// days into a month, or both. Takes the interval and the function's name.
pub const JUSTIFY: Function = Function::new("justify", first, |call| {
    let name = call.option(1);
    call.map_to::<IntervalMonthDayNanoType, _>(call.intervals(0), |interval| {
        let (day, month) = (i128::from(DAY), i128::from(MONTH_DAYS * DAY));
        let (kept, span) = match name {
            "justify_hours" => {
                (Interval { months: interval.months, ..Interval::default() }, Interval { months: 0, ..interval }.span())
            }
            "justify_days" => {
                (Interval { micros: interval.micros, ..Interval::default() }, Interval { micros: 0, ..interval }.span())
            }
            _ => (Interval::default(), interval.span()),
        };
        let months = if name == "justify_hours" { 0 } else { span / month };
        let rest = span - months * month;
        kept.plus(Interval { months: months as i64, days: (rest / day) as i64, micros: (rest % day) as i64 }).to_arrow()
    })
});

fn out_of_range() -> DataFusionError {
    time_out_of_range("interval")
}

impl From<IntervalMonthDayNano> for Interval {
    fn from(interval: IntervalMonthDayNano) -> Self {
        Self { months: interval.months.into(), days: interval.days.into(), micros: interval.nanoseconds / 1_000 }
    }
}

impl Interval {
    pub fn to_arrow(self) -> Result<IntervalMonthDayNano> {
        let parts = || {
            Some(IntervalMonthDayNano::new(
                self.months.try_into().ok()?,
                self.days.try_into().ok()?,
                self.micros.checked_mul(1_000)?,
            ))
        };
        parts().ok_or_else(out_of_range)
    }

    /// The total length in microseconds, with 30-day months.
    pub fn span(self) -> i128 {
        (i128::from(self.months) * i128::from(MONTH_DAYS) + i128::from(self.days)) * i128::from(DAY)
            + i128::from(self.micros)
    }

    /// Adds two intervals. A component that overflows saturates, and [`Self::to_arrow`] later rejects it as out of
    /// range.
    fn plus(self, other: Self) -> Self {
        Self {
            months: self.months.saturating_add(other.months),
            days: self.days.saturating_add(other.days),
            micros: self.micros.saturating_add(other.micros),
        }
    }

    fn negated(self) -> Self {
        Self {
            months: self.months.saturating_neg(),
            days: self.days.saturating_neg(),
            micros: self.micros.saturating_neg(),
        }
    }

    /// Applies `scale` to the months, days and microseconds. A fraction of a month spills into the days, and a fraction
    /// of a day into the time.
    fn scaled(parts: [i128; 3], scale: impl Fn(f64) -> f64) -> Result<Self> {
        let [months, days, micros] = parts.map(|part| scale(part as f64));
        if !(months + days + micros).is_finite() {
            return Err(out_of_range());
        }
        let to_millionths = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let spilled_days = to_millionths(months.fract() * MONTH_DAYS as f64);
        let spilled_seconds = to_millionths((days.fract() + spilled_days - spilled_days.trunc()) * 86_400.0);
        Ok(Self {
            months: months as i64,
            days: (days.trunc() + spilled_days.trunc() + (spilled_seconds / 86_400.0).trunc()) as i64,
            micros: (micros + spilled_seconds % 86_400.0 * 1e6).round_ties_even() as i64,
        })
    }

    /// The interval for a quantity such as `1.5` hours. `number` is its decimal text.
    fn of(number: &str, unit: Unit) -> Option<Self> {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole = if whole.contains(char::is_numeric) { whole.parse::<i64>().ok()? } else { 0 };
        let fraction = format!("0.{fraction}").parse::<f64>().ok()? * if number.starts_with('-') { -1.0 } else { 1.0 };
        let in_days =
            |days: f64| Self { months: 0, days: days as i64, micros: (days.fract() * DAY as f64).round() as i64 };
        let of = |months: i64, days: i64, micros: i64| Self { months, days, micros };
        Some(match (unit, unit.months(), unit.micros()) {
            (Unit::Month, ..) => of(whole, 0, 0).plus(in_days(fraction * MONTH_DAYS as f64)),
            (_, Some(months), _) => {
                of(whole.checked_mul(months)?.checked_add((fraction * months as f64).round_ties_even() as i64)?, 0, 0)
            }
            (_, _, Some(length @ DAY..)) => {
                of(0, whole.checked_mul(length / DAY)?, 0).plus(in_days(fraction * (length / DAY) as f64))
            }
            (_, _, Some(length)) => {
                of(0, 0, whole.checked_mul(length)?.checked_add((fraction * length as f64).round() as i64)?)
            }
            (Unit::Nanosecond, ..) => of(0, 0, (whole as f64 / 1e3).round() as i64),
            _ => return None,
        })
    }

    /// Parses the ISO 8601 form `P1Y2M3DT4H5M6S`, given in lower case and without the `P`.
    fn from_iso(text: &str) -> Option<Self> {
        let (date, time) = text.split_once('t').unwrap_or((text, ""));
        let parts = |text: &'_ str, m: Unit| {
            text.split_inclusive(char::is_alphabetic).try_fold(Self::default(), |sum, part| {
                let (number, letter) =
                    part.split_at_checked(part.len() - 1).filter(|(number, _)| !number.is_empty())?;
                Some(sum.plus(Self::of(number, if letter == "m" { m } else { letter.parse().ok()? })?))
            })
        };
        Some(parts(date, Unit::Month)?.plus(parts(time, Unit::Minute)?)).filter(|_| !text.is_empty())
    }

    /// Parses PostgreSQL's form `1 year 2 mons 3 days 04:05:06 ago`, and the SQL standard's `1-2 3 04:05:06`.
    fn from_words(text: &str) -> Option<Self> {
        static PART: LazyLock<Regex> = LazyLock::new(|| {
            let clock = r"(?<hours>\d+):(?<minutes>[0-5]?\d)(?::(?<seconds>[0-5]?\d(?:\.\d*)?))?";
            // `1:30.5` is minutes and seconds, whereas `1:30` is hours and minutes.
            let lap = r"(?<lap_minutes>[0-5]?\d):(?<lap_seconds>[0-5]?\d\.\d*)";
            let amount = r"(?<number>\d+\.?\d*|\.\d+)\s*(?<unit>[a-z]*)";
            Regex::new(&format!(r"^(?<sign>[+-]?)\s*(?:{lap}|{clock}|(?<years>\d+)-(?<months>\d+)|{amount})[\s,]*"))
                .expect("it is valid")
        });
        let (mut rest, is_past) = text.strip_suffix("ago").map_or((text, false), |rest| (rest, true));
        let mut sum = None;
        while !rest.is_empty() {
            let part = PART.captures(rest)?;
            rest = &rest[part[0].len()..];
            let named = |name: &str| part.name(name).map_or("", |found| found.as_str());
            let of = |name: &str, unit| Self::of(named(name), unit);
            let unit = match named("unit") {
                "" if PART.captures(rest).is_some_and(|next| next[0].contains(':')) => Unit::Day,
                "" if rest.is_empty() || named("number").is_empty() => Unit::Second,
                unit => unit.parse().ok()?,
            };
            let parts = [
                ("hours", Unit::Hour),
                ("minutes", Unit::Minute),
                ("seconds", Unit::Second),
                ("lap_minutes", Unit::Minute),
                ("lap_seconds", Unit::Second),
                ("years", Unit::Year),
                ("months", Unit::Month),
                ("number", unit),
            ];
            let value =
                parts.into_iter().try_fold(Self::default(), |sum, (name, unit)| Some(sum.plus(of(name, unit)?)))?;
            sum = Some(if named("sign") == "-" { value.negated() } else { value }.plus(sum.unwrap_or_default()));
        }
        sum.map(|sum| if is_past { sum.negated() } else { sum })
    }

    /// `date_trunc`: zeroes the components smaller than `unit`. `None` if the unit does not apply to intervals.
    pub fn truncated(self, unit: Unit) -> Option<Self> {
        match (unit.months(), unit.micros()) {
            (Some(months), _) => Some(Self { months: self.months / months * months, ..Self::default() }),
            (_, Some(DAY)) => Some(Self { micros: 0, ..self }),
            (_, Some(length @ (HOUR | MINUTE | ..=SECOND))) => {
                Some(Self { micros: self.micros / length * length, ..self })
            }
            _ => None,
        }
    }
}

impl FromStr for Interval {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().trim_start_matches(['@', ' ']).to_ascii_lowercase();
        lower
            .strip_prefix('p')
            .map_or_else(|| Self::from_words(&lower), Self::from_iso)
            .ok_or_else(|| invalid(text, "interval"))
    }
}
