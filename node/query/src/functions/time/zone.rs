//! Time zones, and `AT TIME ZONE`.

use std::str::FromStr;

use arrow::datatypes::TimestampMicrosecondType;
use chrono::{Datelike, NaiveDate, NaiveDateTime, Offset, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};

use super::{DAY, HOUR, MINUTE, SECOND, checked, civil};
use crate::functions::{Function, both, cached, first};

/// The time zone data lists transitions up to this year. Later years follow the same rules.
const LAST_LISTED_YEAR: i32 = 2099;

/// Abbreviations with their fixed offsets, in minutes east of UTC. They take precedence over zones of the same name.
const ABBREVIATIONS: [(&str, i64); 30] = [
    ("Z", 0),
    ("WET", 0),
    ("BST", 60),
    ("CET", 60),
    ("MET", 60),
    ("CEST", 120),
    ("EET", 120),
    ("SAST", 120),
    ("EEST", 180),
    ("HKT", 480),
    ("AWST", 480),
    ("JST", 540),
    ("KST", 540),
    ("ACST", 570),
    ("AEST", 600),
    ("AEDT", 660),
    ("NZST", 720),
    ("NZDT", 780),
    ("AST", -240),
    ("EDT", -240),
    ("EST", -300),
    ("CDT", -300),
    ("CST", -360),
    ("MDT", -360),
    ("MST", -420),
    ("PDT", -420),
    ("PST", -480),
    ("AKDT", -480),
    ("AKST", -540),
    ("HST", -600),
];

/// `timestamptz AT TIME ZONE name`. Takes the timestamp and the zone's name.
pub const TO_LOCAL: Function = Function::new("to_local", first, |call| {
    let mut zone = cached(Zone::from_str);
    let rows = both(call.timestamps(0), call.texts(1));
    call.map_to::<TimestampMicrosecondType, _>(rows, |(instant, name)| {
        checked(instant + zone(name)?.offset_at(instant)?)
    })
});
/// `timestamp AT TIME ZONE name`, the inverse of [`TO_LOCAL`].
pub const FROM_LOCAL: Function = Function::new("from_local", first, |call| {
    let mut zone = cached(Zone::from_str);
    call.map_to::<TimestampMicrosecondType, _>(both(call.timestamps(0), call.texts(1)), |(local, name)| {
        zone(name)?.instant(local)
    })
});

#[derive(Clone, Copy)]
pub enum Zone {
    /// Microseconds east of Greenwich.
    Fixed(i64),
    Named(Tz),
}

/// Parses a zone's name, abbreviation or offset. As in PostgreSQL and POSIX, a positive offset is west of Greenwich, so
/// `UTC+2` and `+02:00` are both two hours behind UTC.
impl FromStr for Zone {
    type Err = DataFusionError;

    fn from_str(name: &str) -> Result<Self> {
        let fixed = ABBREVIATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let named = || TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name));
        let posix = || offset(name.trim_start_matches(|letter: char| letter.is_ascii_alphabetic()));
        fixed
            .map(|(_, minutes)| Self::Fixed(minutes * MINUTE))
            .or_else(|| named().copied().map(Self::Named))
            .or_else(|| posix().map(|west| Self::Fixed(-west)))
            .ok_or_else(|| exec_datafusion_err!("'{name:.60}' is not a time zone; name one like 'Europe/Paris'"))
    }
}

/// Parses an offset such as `+2`, `-03:30` or `5:45:10` into microseconds.
pub fn offset(text: &str) -> Option<i64> {
    let parts: Vec<_> = text.strip_prefix(['+', '-']).unwrap_or(text).split(':').collect();
    let units = [(HOUR, 167), (MINUTE, 59), (SECOND, 59)];
    let part = |(digits, (unit, most)): (&&str, (i64, u8))| {
        Some(unit * i64::from(digits.parse::<u8>().ok().filter(|count| *count <= most)?))
    };
    let size = parts.iter().zip(units).map(part).sum::<Option<i64>>().filter(|_| parts.len() <= units.len())?;
    Some(if text.starts_with('-') { -size } else { size })
}

/// The name under which a session keeps the zone that `SET TimeZone` names. There, a bare number is hours *east* of
/// Greenwich, and a zone's name takes precedence over an abbreviation.
pub fn session_name(written: &str) -> Option<String> {
    if let Ok(hours) = written.parse::<f64>() {
        let (minutes, west) = ((hours.abs() * 60.0).round() as u32, if hours > 0.0 { '-' } else { '+' });
        return (hours.abs() <= 24.0).then(|| format!("UTC{west}{:02}:{:02}", minutes / 60, minutes % 60));
    }
    let name = match written.to_ascii_uppercase().as_str() {
        "CET" | "MET" => "Europe/Brussels",
        "EET" => "Europe/Athens",
        "WET" => "Europe/Lisbon",
        _ => written,
    };
    Some(if let Zone::Named(zone) = name.parse().ok()? { zone.name() } else { name }.to_owned())
}

impl Zone {
    pub fn is_utc(self) -> bool {
        matches!(self, Self::Fixed(0) | Self::Named(Tz::UTC | Tz::Etc__UTC | Tz::GMT | Tz::Etc__GMT))
    }

    pub fn offset_at(self, instant: i64) -> Result<i64> {
        match self {
            Self::Fixed(offset) => Ok(offset),
            Self::Named(zone) => {
                let offset = zone.offset_from_utc_datetime(&in_listed_year(civil(instant)?));
                Ok(i64::from(offset.fix().local_minus_utc()) * SECOND)
            }
        }
    }

    /// Converts a local time in this zone to UTC. A time that is skipped when the clocks go forward uses the offset
    /// from before the change. A time that occurs twice when they go back uses the offset from after it.
    pub fn instant(self, local: i64) -> Result<i64> {
        let (before, after) = (self.offset_at(local - DAY)?, self.offset_at(local + DAY)?);
        checked(local - if self.offset_at(local - after)? == after { after } else { before })
    }
}

/// Moves `time` into a year that the time zone data covers. A time after [`LAST_LISTED_YEAR`] moves to the latest
/// covered year whose dates fall on the same weekdays, so that its clocks change on the same dates. An earlier time is
/// returned unchanged.
fn in_listed_year(time: NaiveDateTime) -> NaiveDateTime {
    if time.year() <= LAST_LISTED_YEAR {
        return time;
    }
    let calendar = |year| NaiveDate::from_yo_opt(year, 1).map(|first| (first.weekday(), first.leap_year()));
    let twin = (0..=LAST_LISTED_YEAR).rev().find(|year| calendar(*year) == calendar(time.year()));
    twin.and_then(|year| time.with_year(year)).unwrap_or(time)
}
