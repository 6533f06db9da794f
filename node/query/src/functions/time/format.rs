//! Formats dates and timestamps for a cast to text. Results have millions of them, so this avoids `format!`.

use chrono::Datelike;
use datafusion::error::Result;

use super::{DAY, HOUR, MINUTE, SECOND, civil, era_year};

pub fn date(days: i32) -> Result<String> {
    with_date(i64::from(days).saturating_mul(DAY), |_| {})
}

pub fn timestamp(micros: i64, zone: &str) -> Result<String> {
    with_date(micros, |text| {
        let clock = micros.rem_euclid(DAY);
        for (separator, field) in [(' ', clock / HOUR), (':', clock % HOUR / MINUTE), (':', clock % MINUTE / SECOND)] {
            text.push(separator);
            push_digits(text, field as u32, 2);
        }
        if clock % SECOND != 0 {
            text.push('.');
            push_digits(text, (clock % SECOND) as u32, 6);
            text.truncate(text.trim_end_matches('0').len());
        }
        text.push_str(zone);
    })
}

fn with_date(micros: i64, push_time: impl FnOnce(&mut String)) -> Result<String> {
    let (date, mut text) = (civil(micros)?, String::with_capacity(32));
    let year = era_year(date.year()).unsigned_abs() as u32;
    push_digits(&mut text, year, year.max(1_000).ilog10() + 1);
    for field in [date.month(), date.day()] {
        text.push('-');
        push_digits(&mut text, field, 2);
    }
    push_time(&mut text);
    Ok(if date.year() <= 0 { text + " BC" } else { text })
}

#[inline]
fn push_digits(text: &mut String, number: u32, width: u32) {
    text.extend((0..width).rev().map(|place| char::from(b'0' + (number / 10_u32.pow(place) % 10) as u8)));
}
