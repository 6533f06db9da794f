//! Parses dates and times from text. Only unambiguous formats are accepted, so `01/02/2024` is not.

use std::sync::LazyLock;

use chrono::{Datelike, NaiveDate};
use datafusion::common::exec_err;
use datafusion::error::Result;
use regex::Regex;

use super::zone::{Zone, offset};
use super::{DAY, HOUR, MINUTE, SECOND, checked, micros};
use crate::functions::invalid;

const CLOCK: &str = r"(?<hour>\d\d?):?(?<minute>\d\d)(?::?(?<second>\d\d)(?<fraction>\.\d*)?)?\s*(?<half>[ap]m\b)?";
const ZONE: &str = r"(?<zone>[+-]\d[\d:]*|[a-z][\w/+:-]*)??\s*(?<era>\b(?:bc|ad))?";

struct Parsed {
    midnight: i64,
    time: i64,
    zone: Option<Zone>,
}

pub fn instant(text: &str) -> Result<i64> {
    instant_in(text, None)
}

/// A text that names no zone is in `default`, or else in UTC.
pub fn instant_in(text: &str, default: Option<Zone>) -> Result<i64> {
    let Parsed { midnight, time, zone } = timestamp(text).ok_or_else(|| invalid(text, "timestamp"))?;
    zone.or(default).unwrap_or(Zone::Fixed(0)).instant(checked(midnight + time)?)
}

/// Parses a `timestamp` without time zone. A non-zero UTC offset in the text is an error here. PostgreSQL ignores the
/// offset, which is seldom what the user meant.
pub fn local(text: &str) -> Result<i64> {
    let Parsed { midnight, time, .. } = timestamp(text).ok_or_else(|| invalid(text, "timestamp"))?;
    if instant(text)? != midnight + time {
        return exec_err!("'{text:.100}' names a zone, which TIMESTAMP cannot keep; write TIMESTAMPTZ");
    }
    Ok(midnight + time)
}

/// Like [`local`], but ignores a zone. The JDBC driver adds one to each parameter of this type.
pub fn without_zone(text: &str) -> Result<i64> {
    let Parsed { midnight, time, .. } = timestamp(text).ok_or_else(|| invalid(text, "timestamp"))?;
    checked(midnight + time)
}

pub fn date(text: &str) -> Result<i32> {
    Ok((checked(timestamp(text).ok_or_else(|| invalid(text, "date"))?.midnight)? / DAY) as i32)
}

pub fn time_of_day(text: &str) -> Result<i64> {
    let parsed = timestamp(&format!("1970-01-01 {text}")).or_else(|| timestamp(text)).filter(|_| text.contains(':'));
    parsed.map(|parsed| parsed.time).filter(|time| *time < DAY).ok_or_else(|| invalid(text, "time"))
}

fn timestamp(text: &str) -> Option<Parsed> {
    static AFTER_DATE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!(r"(?i-u)^(?:[t\s]\s*{CLOCK})?\s*{ZONE}$")).expect("it is valid"));
    let text = if text.trim().eq_ignore_ascii_case("epoch") { "1970-01-01" } else { text.trim() };
    let (date, rest) = split_date(text)?;
    let parts = AFTER_DATE.captures(rest)?;
    let named = |name: &str| parts.name(name).map(|found| found.as_str());
    let number = |name: &str, most: i64| {
        named(name).map_or(Some(0), |digits| digits.parse().ok().filter(|number| *number <= most))
    };
    let hour = match named("half") {
        Some(half) => number("hour", 12)? % 12 + if half.eq_ignore_ascii_case("pm") { 12 } else { 0 },
        None => number("hour", 24)?,
    };
    let fraction = format!("0{}", named("fraction").unwrap_or_default()).parse::<f64>().ok()?;
    let time = hour * HOUR + number("minute", 59)? * MINUTE + number("second", 60)? * SECOND;
    let time = Some(time + (fraction * SECOND as f64).round_ties_even() as i64).filter(|time| *time <= DAY)?;
    let is_bc = named("era").is_some_and(|era| era.eq_ignore_ascii_case("bc"));
    let date = if is_bc { date.with_year(1 - date.year())? } else { date };
    let zone = match named("zone") {
        Some(signed) if signed.starts_with(['+', '-']) => Some(Zone::Fixed(match signed.len() {
            4 | 5 if !signed.contains(':') => {
                offset(&format!("{}:{}", &signed[..signed.len() - 2], &signed[signed.len() - 2..]))?
            }
            _ => offset(signed)?,
        })),
        Some(name) => Some(name.parse().ok()?),
        None => None,
    };
    Some(Parsed { midnight: micros(date.into()), time, zone })
}

/// Parses the date at the start of `text`, and returns it with the rest. Two-digit years are rejected.
fn split_date(text: &str) -> Option<(NaiveDate, &str)> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let formats: &[&str] = match digits {
        0 => &["%B %d, %Y", "%B %d %Y"],
        1 | 2 => &["%d %B %Y", "%d-%B-%Y"],
        4 => &["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%B-%d"],
        8 => &["%Y%m%d"],
        _ => return None,
    };
    let first_year = if digits < 4 { 100 } else { 1 };
    formats
        .iter()
        .find_map(|format| NaiveDate::parse_and_remainder(text, format).ok())
        .filter(|(date, _)| date.year() >= first_year)
}
