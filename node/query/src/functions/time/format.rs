//! Formats dates and timestamps for a cast to text.

use chrono::Datelike;
use datafusion::error::Result;
use eddyline_formats::encode::clock_text;

use super::{DAY, civil, era_year};

pub fn date(days: i32) -> Result<String> {
    with_date(i64::from(days).saturating_mul(DAY), "")
}

pub fn timestamp(micros: i64, zone: &str) -> Result<String> {
    with_date(micros, &format!(" {}{zone}", clock_text(micros.rem_euclid(DAY).unsigned_abs())))
}

fn with_date(micros: i64, time: &str) -> Result<String> {
    let date = civil(micros)?;
    let (year, era) = (era_year(date.year()).abs(), if date.year() <= 0 { " BC" } else { "" });
    Ok(format!("{year:04}-{:02}-{:02}{time}{era}", date.month(), date.day()))
}
