//! Formats intervals and times of day as PostgreSQL does.

use arrow::datatypes::IntervalMonthDayNano;

/// Formats as `04:05:06.7`. The hours may exceed 23.
pub fn clock_text(micros: u64) -> String {
    let (seconds, fraction) = (micros / 1_000_000, format!(".{:06}", micros % 1_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3_600, seconds / 60 % 60, seconds % 60)
}

/// Formats as `1 year 2 mons -3 days +04:05:06`. A positive part gets a `+` if it directly follows a negative one.
pub fn interval_text(IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano) -> String {
    let (mut parts, mut plus) = (Vec::new(), "");
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            parts.push(format!(
                "{}{count} {unit}{}",
                if count > 0 { plus } else { "" },
                if count == 1 { "" } else { "s" }
            ));
            plus = if count < 0 { "+" } else { "" };
        }
    }
    if nanoseconds != 0 || parts.is_empty() {
        parts.push(format!(
            "{}{}",
            if nanoseconds < 0 { "-" } else { plus },
            clock_text(nanoseconds.unsigned_abs() / 1_000)
        ));
    }
    parts.join(" ")
}
