//! Parses dates and timestamps from text.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use chrono::{DateTime, Month, NaiveDate, NaiveTime, Timelike, Weekday};
use eddyline_api::EpochUnit;

use super::numbers::{self, Fault};
use super::{DateOrder, quoted};

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// The years 1 to 9999, in days since 1970.
pub const DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
pub const MICROS: RangeInclusive<i64> = *DAYS.start() * MICROS_PER_DAY..=(*DAYS.end() + 1) * MICROS_PER_DAY - 1;

/// Parses the dates of one input, and remembers whether they put the day or the month first.
#[derive(Debug, Default)]
pub struct Dates {
    /// Whether the day or the month comes first. The user sets this, or it is learned from the first date that can be
    /// read in only one way, such as `13/02/2024`.
    pub order: Option<DateOrder>,
    pub refused_as_ambiguous: bool,
}

enum Problem {
    Unreadable,
    Ambiguous,
    Year,
    Zone,
}

impl Dates {
    /// Parses a timestamp into microseconds since 1970, UTC. A plain number is an epoch time in `unit`.
    pub fn timestamp(&mut self, text: &str, unit: EpochUnit) -> Result<i64, String> {
        // Where RFC 3339 has its first colon.
        if text.as_bytes().get(13) == Some(&b':') {
            return self.written(text).map(|(micros, _)| micros);
        }
        let micros = match micros_of(text, unit) {
            Err(Fault::NotANumber) => return self.written(text).map(|(micros, _)| micros),
            Ok(micros) | Err(Fault::Inexact(micros)) => i64::try_from(micros).ok(),
            Err(Fault::TooLarge) => None,
        };
        micros.filter(|micros| MICROS.contains(micros)).ok_or_else(|| {
            format!("{} lies outside the years 1 to 9999; set the column's epochUnit to s, ms, us or ns", quoted(text))
        })
    }

    /// Parses a date into days since 1970. A time of day is accepted only if it is midnight.
    pub fn date(&mut self, text: &str) -> Result<i64, String> {
        match self.written(text)? {
            (micros, offset) if (micros + offset) % MICROS_PER_DAY == 0 => Ok((micros + offset) / MICROS_PER_DAY),
            _ => Err(format!("{} has a time of day, which a date cannot keep; use a timestamp column", quoted(text))),
        }
    }

    /// Parses a calendar date or time into `(time since 1970 in UTC, zone offset)`, both in microseconds.
    fn written(&mut self, text: &str) -> Result<(i64, i64), String> {
        self.parse(text).map_err(|problem| {
            let fault = match (problem, self.order) {
                (Problem::Ambiguous, _) => {
                    "is ambiguous: day or month could come first; set dateOrder (--date-order) to dmy or mdy"
                }
                (Problem::Year, _) => "needs a year of four digits, from 0001 to 9999",
                (Problem::Zone, _) => "has an unknown time zone; write Z, UTC or an offset such as +09:00",
                (Problem::Unreadable, Some(DateOrder::DayFirst)) => "is not a date or time, with dateOrder dmy",
                (Problem::Unreadable, Some(DateOrder::MonthFirst)) => "is not a date or time, with dateOrder mdy",
                (Problem::Unreadable, None) => "is not a date or time like 2024-03-01 or 2024-03-01T12:00:00Z",
            };
            format!("{} {fault}", quoted(text))
        })
    }

    fn parse(&mut self, text: &str) -> Result<(i64, i64), Problem> {
        let (micros, offset) = match DateTime::parse_from_rfc3339(text).ok().filter(is_not_leap_second) {
            Some(moment) => (moment.timestamp_micros(), i64::from(moment.offset().local_minus_utc()) * 1_000_000),
            None => {
                let (date, clock) = split_date_and_time(text);
                let day = self.day(date)?;
                let (time, offset) = clock.map_or(Ok((0, 0)), |clock| time_of_day(&clock))?;
                (day * MICROS_PER_DAY + time - offset, offset)
            }
        };
        if MICROS.contains(&micros) { Ok((micros, offset)) } else { Err(Problem::Year) }
    }

    fn day(&mut self, text: &str) -> Result<i64, Problem> {
        if text.starts_with(['-', '+']) {
            return Err(Problem::Year);
        }
        let is_part = |part: &&str| !part.is_empty() && (is_digits(part) || part.parse::<Weekday>().is_err());
        let mut parts = text.split(['-', '/', '.', ' ', ',']).filter(is_part);
        let (year, month, day) = match [parts.next(), parts.next(), parts.next(), parts.next()] {
            [Some(all), None, ..] if all.len() == 8 && is_digits(all) => (&all[..4], &all[4..6], &all[6..]),
            [Some(year), Some(month), Some(day), None] if year.len() > 2 && is_digits(year) => (year, month, day),
            [Some(first), Some(second), Some(year), None] if year.len() == 4 => match self.order_of(first, second)? {
                DateOrder::DayFirst => (year, second, first),
                DateOrder::MonthFirst => (year, first, second),
            },
            [Some(_), Some(_), Some(year), None] => (year, "", ""),
            _ => return Err(Problem::Unreadable),
        };
        if is_digits(year) && year.len() != 4 {
            return Err(Problem::Year);
        }
        let month = number(month)
            .or_else(|_| month.parse().map(|name: Month| name.number_from_month()).map_err(|_| Problem::Unreadable));
        let date = NaiveDate::from_ymd_opt(number(year)?.cast_signed(), month?, number(day)?);
        Ok(date.ok_or(Problem::Unreadable)?.to_epoch_days().into())
    }

    fn order_of(&mut self, first: &str, second: &str) -> Result<DateOrder, Problem> {
        let shown = match (number(first), number(second), self.order) {
            (Err(_), ..) => return Ok(DateOrder::MonthFirst),
            (_, Err(_), _) => return Ok(DateOrder::DayFirst),
            (.., Some(order)) => order,
            (Ok(first), Ok(second), _) if first == second => return Ok(DateOrder::DayFirst),
            (Ok(13..=31), Ok(1..=12), _) => DateOrder::DayFirst,
            (Ok(1..=12), Ok(13..=31), _) => DateOrder::MonthFirst,
            (Ok(1..=12), Ok(1..=12), _) => {
                self.refused_as_ambiguous = true;
                return Err(Problem::Ambiguous);
            }
            _ => return Err(Problem::Unreadable),
        };
        Ok(*self.order.insert(shown))
    }
}

/// Whether `text` is a date or a timestamp, with either the day or the month first. A plain number does not count.
pub fn is_written_time(text: &str) -> bool {
    let reads = |order| Dates { order: Some(order), ..Dates::default() }.parse(text).is_ok();
    text.parse::<f64>().is_err() && (reads(DateOrder::DayFirst) || reads(DateOrder::MonthFirst))
}

pub fn has_time_of_day(text: &str) -> bool {
    split_date_and_time(text).1.is_some()
}

/// Splits `text` into the date, and the time of day with its zone. The time is normalized to have colons.
fn split_date_and_time(text: &str) -> (&str, Option<Cow<'_, str>>) {
    let is_digit = |digit: char| digit.is_ascii_digit();
    // ISO 8601's basic form: 20260301T120000Z.
    if let Some((date, time)) = text.split_once(['T', 't']).filter(|(date, _)| date.ends_with(is_digit)) {
        match time.bytes().take_while(u8::is_ascii_digit).count() {
            4 => return (date, Some(format!("{}:{}", &time[..2], &time[2..]).into())),
            6 => return (date, Some(format!("{}:{}:{}", &time[..2], &time[2..4], &time[4..]).into())),
            _ => {}
        }
    }
    let Some((before_colon, after_colon)) = text.split_once(':') else { return (text, None) };
    let date = before_colon.trim_end_matches(is_digit);
    // The Common Log Format: 01/Mar/2026:12:00:00 +0000, possibly in square brackets.
    if date.ends_with('/') {
        let bare = before_colon.strip_prefix('[').zip(after_colon.strip_suffix(']'));
        let (date, time) = bare.unwrap_or((before_colon, after_colon));
        return (date, Some(time.into()));
    }
    (date.strip_suffix(['T', 't']).unwrap_or(date), Some(Cow::Borrowed(&text[date.len()..])))
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|digit| digit.is_ascii_digit())
}

fn number(text: &str) -> Result<u32, Problem> {
    text.parse().ok().filter(|_| is_digits(text)).ok_or(Problem::Unreadable)
}

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(word.len())?;
    start.eq_ignore_ascii_case(word).then(|| rest.trim_start())
}

fn micros_of(number: &str, unit: EpochUnit) -> Result<i128, Fault> {
    let scale = match unit {
        EpochUnit::S => 6,
        EpochUnit::Ms => 3,
        EpochUnit::Us => 0,
        EpochUnit::Ns => -3,
    };
    numbers::scaled(number, scale)
}

/// Parses a time of day into microseconds since midnight. A plain number counts in `unit`.
pub fn time(text: &str, unit: Option<EpochUnit>) -> Result<i64, String> {
    let fault = match (micros_of(text, unit.unwrap_or_default()), unit) {
        (Err(Fault::NotANumber), _) => match time_of_day(text) {
            Ok((micros, 0)) => return Ok(micros),
            Ok(_) => "has a time zone, which a time cannot keep",
            Err(_) => "is not a time such as 13:45:00, before 24:00",
        },
        (_, None) => "is a number of an unknown unit; set the column's epochUnit",
        (Ok(micros) | Err(Fault::Inexact(micros)), _) if (0..MICROS_PER_DAY.into()).contains(&micros) => {
            return Ok(micros as i64);
        }
        _ => "is not within a day",
    };
    Err(format!("{} {fault}", quoted(text)))
}

/// The time since midnight and the zone's offset, in microseconds.
fn time_of_day(text: &str) -> Result<(i64, i64), Problem> {
    let (clock, rest) =
        text.split_at(text.find(|mark| !matches!(mark, '0'..='9' | ':' | '.' | ',')).unwrap_or(text.len()));
    let clock = if clock.contains(',') { clock.replace(',', ".").into() } else { Cow::Borrowed(clock) };
    let time: NaiveTime = clock.parse().ok().filter(is_not_leap_second).ok_or(Problem::Unreadable)?;
    let rest = rest.trim_start();
    let (hour, zone) = match (strip_word(rest, "am"), strip_word(rest, "pm"), time.hour()) {
        (Some(zone), _, hour @ 1..=12) => (hour % 12, zone),
        (_, Some(zone), hour @ 1..=12) => (hour % 12 + 12, zone),
        (None, None, hour) => (hour, rest),
        _ => return Err(Problem::Unreadable),
    };
    let micros = time.with_hour(hour).and_then(|time| (time - NaiveTime::MIN).num_microseconds());
    Ok((micros.ok_or(Problem::Unreadable)?, zone_offset(zone).ok_or(Problem::Zone)?))
}

/// False for a leap second such as `23:59:60`, which a timestamp column cannot hold. chrono represents one by a
/// nanosecond count of a billion or more.
fn is_not_leap_second(time: &impl Timelike) -> bool {
    time.nanosecond() < 1_000_000_000
}

fn zone_offset(zone: &str) -> Option<i64> {
    let offset = ["UTC", "GMT", "Z"].into_iter().find_map(|name| strip_word(zone, name)).unwrap_or(zone);
    if offset.is_empty() {
        return Some(0);
    }
    // Go writes the zone's name after its offset, as in `+0900 JST`. The name is ignored.
    let (offset, name) = offset.split_once(' ').unwrap_or((offset, ""));
    let digits = offset.strip_prefix(['+', '-']).filter(|_| name.bytes().all(|letter| letter.is_ascii_alphabetic()))?;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "0"),
    };
    let (hours @ 0..=23, minutes @ 0..=59) = (number(hours).ok()?, number(minutes).ok()?) else { return None };
    Some(i64::from(hours * 60 + minutes) * if offset.starts_with('-') { -60_000_000 } else { 60_000_000 })
}
