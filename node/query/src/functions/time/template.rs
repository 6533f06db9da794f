//! Format patterns for `to_char`, `to_timestamp` and `to_date`. A pattern with a `%` specifier follows `strftime`, and
//! any other follows PostgreSQL.

use std::fmt::Write;
use std::rc::Rc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::TimestampMicrosecondType;
use chrono::format::{Item, Parsed, StrftimeItems, parse};
use chrono::{Datelike, NaiveDateTime, Timelike};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;

use super::fields::JULIAN_EPOCH;
use super::{DAY, SECOND, checked, civil, era_year, micros, micros_of_minute, timestamp_type};
use crate::functions::{Arguments, Function, both, cached, map, text};

/// PostgreSQL's field names. The first match wins, so a name such as `DDD` must come before its prefix `DD`.
const FIELDS: [&str; 52] = [
    "A.D.", "A.M.", "AD", "AM", "B.C.", "BC", "CC", "DAY", "DDD", "DD", "DY", "D", "FF1", "FF2", "FF3", "FF4", "FF5",
    "FF6", "FX", "HH24", "HH12", "HH", "IDDD", "ID", "IW", "IYYY", "IYY", "IY", "I", "J", "MI", "MM", "MONTH", "MON",
    "MS", "OF", "P.M.", "PM", "Q", "RM", "SSSSS", "SSSS", "SS", "TZH", "TZM", "TZ", "US", "WW", "W", "Y,YYY", "YYYY",
    "YYY",
];
const SHORT_YEARS: [&str; 2] = ["YY", "Y"];
const ROMAN_MONTHS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

/// `to_char`. Takes a timestamp, a pattern, and the text to print for `TZ`.
pub const TO_CHAR: Function = Function::new("format_time", text, |call| {
    let (mut template, zone) = (cached(|pattern| Ok(Rc::new(Template::new(pattern)))), call.option(2));
    map::<StringArray, _, _>(both(call.timestamps(0), call.texts(1)), |(time, pattern)| {
        let (time, mut written) = (civil(time)?, String::new());
        match &*template(pattern)? {
            Template::Strftime(items) => write!(written, "{}", time.and_utc().format_with_items(items.iter()))
                .map_err(|_| exec_datafusion_err!("'{pattern:.100}' is not a valid pattern"))?,
            Template::Postgres(parts) => parts.iter().for_each(|part| written.push_str(&part.write(time, zone))),
        }
        Ok((!pattern.is_empty()).then_some(written))
    })
});

/// `to_timestamp`. Takes a text and one or more patterns, and uses the first pattern that matches.
pub const READ: Function = Function::new("read_time", timestamp_type, |call| read_all(call, Offset::Apply));
/// Like [`READ`], but ignores a UTC offset in the text, so that `to_date` returns the date as it is written.
pub const READ_LOCAL: Function =
    Function::new("read_local_time", timestamp_type, |call| read_all(call, Offset::Ignore));

/// What to do with a UTC offset in the text.
#[derive(Clone, Copy, PartialEq)]
enum Offset {
    Apply,
    Ignore,
}

fn read_all(call: &Arguments, offset: Offset) -> Result<ArrayRef> {
    let mut patterns: Vec<_> = (1..call.values.len()).map(|position| call.texts(position)).collect();
    let rows = call.texts(0).map(|text| {
        text.zip(
            patterns
                .iter_mut()
                .map(|column| column.next().flatten())
                .collect::<Vec<_>>()
                .into_iter()
                .collect::<Option<Vec<_>>>(),
        )
    });
    call.map_to::<TimestampMicrosecondType, _>(rows, |(text, patterns)| {
        for pattern in &patterns {
            if let Some(time) = read(text, &Template::new(pattern).into_items()?, offset) {
                return checked(time);
            }
        }
        exec_err!("'{text:.100}' does not fit the pattern '{:.100}'", patterns[0])
    })
}

/// Parses `text` with one pattern. Missing fields default to January, the first day, midnight and UTC.
fn read(text: &str, items: &[Item<'_>], offset: Offset) -> Option<i64> {
    let mut parsed = Parsed::new();
    parse(&mut parsed, text.trim(), items.iter()).ok()?;
    if parsed.timestamp().is_none() {
        if parsed.to_naive_date().is_err() {
            let _unless_set = (parsed.set_month(1), parsed.set_day(1));
        }
        let _unless_set = (parsed.set_ampm(false), parsed.set_hour12(12), parsed.set_minute(0), parsed.set_second(0));
    }
    let seconds_east = parsed.offset().unwrap_or_default();
    // Reject years before 1, which chrono and PostgreSQL number differently.
    let local = parsed.to_naive_datetime_with_offset(seconds_east).ok().filter(|local| local.year() > 0)?;
    Some(micros(local) - if offset == Offset::Apply { i64::from(seconds_east) * SECOND } else { 0 })
}

enum Template<'a> {
    Strftime(Vec<Item<'a>>),
    Postgres(Vec<Part<'a>>),
}

enum Part<'a> {
    Literal(char),
    Field {
        name: &'static str,
        /// The name as written in the pattern. Its case sets that of the output: `MON`, `Mon` or `mon`.
        written: &'a str,
        /// False if the field has the prefix `FM` or `TM`.
        is_padded: bool,
        /// The suffix `TH` or `th`, if the field has one.
        ordinal: Option<&'a str>,
    },
}

impl<'a> Template<'a> {
    fn new(pattern: &'a str) -> Self {
        let has_field =
            StrftimeItems::new_lenient(pattern).any(|item| matches!(item, Item::Numeric(..) | Item::Fixed(_)));
        if has_field { Self::Strftime(StrftimeItems::new(pattern).collect()) } else { Self::Postgres(parts(pattern)) }
    }

    /// Converts the pattern to chrono's items, for parsing.
    fn into_items(self) -> Result<Vec<Item<'a>>> {
        let parts = match self {
            Self::Strftime(items) => return Ok(items),
            Self::Postgres(parts) => parts,
        };
        let mut items = Vec::new();
        for part in parts {
            let specifier = match part {
                Part::Literal(char) => {
                    items.push(Item::OwnedLiteral(char.to_string().into()));
                    continue;
                }
                Part::Field { name: "YYYY", .. } => "%Y",
                Part::Field { name: "YY", .. } => "%y",
                Part::Field { name: "MM", .. } => "%m",
                Part::Field { name: "MON" | "MONTH", .. } => "%B",
                Part::Field { name: "DD", .. } => "%d",
                Part::Field { name: "DDD", .. } => "%j",
                Part::Field { name: "DY" | "DAY", .. } => "%A",
                Part::Field { name: "HH24", .. } => "%H",
                Part::Field { name: "HH" | "HH12", .. } => "%I",
                Part::Field { name: "AM" | "PM", .. } => "%p",
                Part::Field { name: "MI", .. } => "%M",
                Part::Field { name: "SS", .. } => "%S",
                // After a decimal point, accept any number of digits, so that `SS.MS` reads `01.5` as 1.5 seconds.
                Part::Field { name: "MS" | "FF3" | "US" | "FF6", .. }
                    if items.last() == Some(&Item::OwnedLiteral(".".into())) =>
                {
                    items.pop();
                    "%.f"
                }
                Part::Field { name: "MS" | "FF3", .. } => "%3f",
                Part::Field { name: "US" | "FF6", .. } => "%6f",
                Part::Field { name: "OF", .. } => "%#z",
                Part::Field { name, .. } => return exec_err!("{name} is not supported in a pattern for reading"),
            };
            items.extend(StrftimeItems::new(specifier));
        }
        Ok(items)
    }
}

fn parts(mut rest: &str) -> Vec<Part<'_>> {
    let (mut parts, mut is_quoted) = (Vec::new(), false);
    while let Some(char) = rest.chars().next() {
        if let Some((part, after)) = field(rest).filter(|_| !is_quoted) {
            parts.push(part);
            rest = after;
            continue;
        }
        rest = &rest[char.len_utf8()..];
        match (char, rest.chars().next()) {
            ('"', _) => is_quoted = !is_quoted,
            ('\\', Some(escaped)) if is_quoted || escaped == '"' => {
                parts.push(Part::Literal(escaped));
                rest = &rest[escaped.len_utf8()..];
            }
            _ => parts.push(Part::Literal(char)),
        }
    }
    parts
}

/// Parses the field at the start of `text`, and returns it with the rest.
fn field(text: &str) -> Option<(Part<'_>, &str)> {
    let unpadded = ["FM", "fm", "TM", "tm"].iter().find_map(|prefix| text.strip_prefix(prefix));
    let text = unpadded.unwrap_or(text);
    let is_written = |name: &&str| {
        let is_word = ["DAY", "DY", "MONTH", "MON"].contains(name);
        let is_capitalized = || is_word && text.starts_with(&capitalized(name));
        text.starts_with(name) || text.starts_with(&name.to_lowercase()) || is_capitalized()
    };
    let name = FIELDS.into_iter().chain(SHORT_YEARS).find(is_written)?;
    let (written, rest) = text.split_at(name.len());
    let ordinal = rest.get(..2).filter(|suffix| ["TH", "th"].contains(suffix));
    // PostgreSQL accepts the suffix `SP`, and ignores it.
    let rest = rest.strip_prefix(ordinal.unwrap_or("SP")).unwrap_or(rest);
    Some((Part::Field { name, written, is_padded: unpadded.is_none(), ordinal }, rest))
}

fn capitalized(word: &str) -> String {
    word[..1].to_uppercase() + &word[1..].to_lowercase()
}

impl Part<'_> {
    fn write(&self, time: NaiveDateTime, zone: &str) -> String {
        let (name, written, is_padded, ordinal) = match *self {
            Self::Literal(char) => return char.to_string(),
            Self::Field { name, written, is_padded, ordinal } => (name, written, is_padded, ordinal),
        };
        let Some((number, width)) = number(name, time) else {
            let (word, width) = word(name, time, zone);
            let word = match written {
                _ if written == name => word.to_uppercase(),
                _ if written.starts_with(char::is_uppercase) => word,
                _ => word.to_lowercase(),
            };
            return format!("{word:<0$}", if is_padded { width } else { 0 });
        };
        let is_fraction = name.starts_with("FF") || ["MS", "US"].contains(&name);
        let digits = match name {
            "Y,YYY" => format!("{},{:03}", number / 1_000, number % 1_000),
            _ => format!("{number:00$}", if is_padded || is_fraction { width + usize::from(number < 0) } else { 0 }),
        };
        let suffix = match (number.abs() % 100, number.abs() % 10) {
            (11..=13, _) | (_, 0 | 4..) => "th",
            (_, 1) => "st",
            (_, 2) => "nd",
            _ => "rd",
        };
        match ordinal {
            Some("TH") => digits + &suffix.to_uppercase(),
            Some(_) => digits + suffix,
            None => digits,
        }
    }
}

/// The value of the numeric field `name`, and the width to pad it to. `None` if the field is not numeric.
fn number(name: &str, time: NaiveDateTime) -> Option<(i64, usize)> {
    let (year, iso_year) = (era_year(time.year()), era_year(time.iso_week().year()));
    let last_digits = |year: i64| (year.abs() % 10_i64.pow(name.len() as u32), name.len());
    let fraction = |digits: u32| (micros_of_minute(time) % SECOND / 10_i64.pow(6 - digits), digits as usize);
    let (weekday, week) = (time.weekday().number_from_monday(), time.iso_week().week());
    Some(match name {
        "CC" => (year.signum() * ((year.abs() + 99) / 100), 2),
        "YYYY" | "Y,YYY" => (year.abs(), 4),
        "YYY" | "YY" | "Y" => last_digits(year),
        "IYYY" => (iso_year.abs(), 4),
        "IYY" | "IY" | "I" => last_digits(iso_year),
        "Q" => (time.quarter().into(), 1),
        "MM" => (time.month().into(), 2),
        "WW" => ((time.ordinal0() / 7 + 1).into(), 2),
        "W" => ((time.day0() / 7 + 1).into(), 1),
        "IW" => (week.into(), 2),
        "DDD" => (time.ordinal().into(), 3),
        "IDDD" => (((week - 1) * 7 + weekday).into(), 3),
        "DD" => (time.day().into(), 2),
        "D" => (time.weekday().number_from_sunday().into(), 1),
        "ID" => (weekday.into(), 1),
        "J" => (micros(time).div_euclid(DAY) + JULIAN_EPOCH, 1),
        "HH24" => (time.hour().into(), 2),
        "HH" | "HH12" => (time.hour12().1.into(), 2),
        "MI" => (time.minute().into(), 2),
        "SS" => (time.second().into(), 2),
        "SSSS" | "SSSSS" => (time.num_seconds_from_midnight().into(), 1),
        "MS" => fraction(3),
        "US" => fraction(6),
        _ => fraction(name.strip_prefix("FF")?.parse().ok()?),
    })
}

/// The value of the text field `name`, and the width to pad it to.
fn word(name: &str, time: NaiveDateTime, zone: &str) -> (String, usize) {
    let dotted = |word: &str| {
        if name.contains('.') { word.chars().flat_map(|letter| [letter, '.']).collect() } else { word.to_owned() }
    };
    match name {
        "MONTH" => (time.format("%B").to_string(), 9),
        "MON" => (time.format("%b").to_string(), 3),
        "DAY" => (time.format("%A").to_string(), 9),
        "DY" => (time.format("%a").to_string(), 3),
        "RM" => (ROMAN_MONTHS[time.month0() as usize].to_owned(), 4),
        "AM" | "PM" | "A.M." | "P.M." => (dotted(if time.hour12().0 { "PM" } else { "AM" }), 0),
        "AD" | "BC" | "A.D." | "B.C." => (dotted(if time.year() <= 0 { "BC" } else { "AD" }), 0),
        "TZ" => (zone.to_owned(), 0),
        "TZH" | "OF" => ("+00".to_owned(), 0),
        "TZM" => ("00".to_owned(), 0),
        _ => (String::new(), 0),
    }
}
