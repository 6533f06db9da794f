//! The units and fields of time, by the names that SQL gives them.

use std::str::FromStr;

use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};

use super::{DAY, HOUR, MINUTE, SECOND};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    Nanosecond,
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoYear,
    Julian,
    Epoch,
    Offset,
}

impl FromStr for Unit {
    type Err = DataFusionError;

    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        let singular = lower.strip_suffix('s').filter(|singular| singular.len() > 1).unwrap_or(&lower);
        Ok(match singular {
            "nanosecond" | "ns" => Self::Nanosecond,
            "microsecond" | "usecond" | "usec" | "us" => Self::Microsecond,
            "millisecond" | "msecond" | "msec" | "ms" => Self::Millisecond,
            "second" | "sec" | "s" => Self::Second,
            "minute" | "min" | "m" => Self::Minute,
            "hour" | "hr" | "h" => Self::Hour,
            "day" | "d" => Self::Day,
            "week" | "w" => Self::Week,
            "month" | "mon" => Self::Month,
            "quarter" | "qtr" => Self::Quarter,
            "year" | "yr" | "y" => Self::Year,
            "decade" | "dec" => Self::Decade,
            "century" | "centurie" | "cent" | "c" => Self::Century,
            "millennium" | "millennia" | "mil" => Self::Millennium,
            "dow" => Self::DayOfWeek,
            "isodow" => Self::IsoDayOfWeek,
            "doy" => Self::DayOfYear,
            "isoyear" => Self::IsoYear,
            "julian" => Self::Julian,
            "epoch" => Self::Epoch,
            "timezone" | "timezone_hour" | "timezone_minute" => Self::Offset,
            _ => return exec_err!("'{name:.40}' is not a unit of time"),
        })
    }
}

impl Unit {
    /// The unit's length in microseconds, for the units from a microsecond to a week.
    pub fn micros(self) -> Option<i64> {
        Some(match self {
            Self::Microsecond => 1,
            Self::Millisecond => 1_000,
            Self::Second => SECOND,
            Self::Minute => MINUTE,
            Self::Hour => HOUR,
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            _ => return None,
        })
    }

    pub fn months(self) -> Option<i64> {
        Some(match self {
            Self::Month => 1,
            Self::Quarter => 3,
            Self::Year => 12,
            Self::Decade => 120,
            Self::Century => 1_200,
            Self::Millennium => 12_000,
            _ => return None,
        })
    }

    /// Whether the field is the same for all times of one day.
    pub fn is_of_date(self) -> bool {
        use Unit::{Day, DayOfWeek, DayOfYear, IsoDayOfWeek, IsoYear, Week};
        self.months().is_some() || matches!(self, Day | Week | DayOfWeek | IsoDayOfWeek | DayOfYear | IsoYear)
    }

    pub fn has_fraction(self) -> bool {
        matches!(self, Self::Millisecond | Self::Second | Self::Julian | Self::Epoch)
    }
}
