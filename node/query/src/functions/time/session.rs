//! The casts and the arithmetic that depend on the session's time zone. In UTC, none of this is used.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::TimestampMicrosecondType;
use datafusion::error::Result;

use super::zone::Zone;
use super::{HOUR, Interval, MINUTE, SECOND, checked, format, parse, shift, timestamp_type};
use crate::functions::list::map_leaves;
use crate::functions::{Function, both, first, last, map};

/// Takes values or lists of them, the zone's name, one of the conversions of [`convert`], and a NULL of the result type.
pub const CONVERT: Function =
    Function::new("in_zone", last, |call| convert(&call.array(0)?, call.option(1).parse()?, call.option(2)));

/// A `timestamptz` plus an interval. Also takes the zone's name.
pub const SHIFT: Function = Function::new("add_interval_in_zone", first, |call| {
    let zone = call.option(2).parse()?;
    call.map_to::<TimestampMicrosecondType, _>(both(call.timestamps(0), call.intervals(1)), |(from, by)| {
        shift_in(zone, from, by)
    })
});

/// The months and then the days move the local date, and keep the local time. The rest is elapsed time.
pub fn shift_in(zone: Zone, mut from: i64, Interval { months, days, micros }: Interval) -> Result<i64> {
    for (months, days) in [(months, 0), (0, days)].into_iter().filter(|step| *step != (0, 0)) {
        from = zone.instant(shift(from + zone.offset_at(from)?, Interval { months, days, micros: 0 })?)?;
    }
    checked(from.saturating_add(micros))
}

/// Converts instants to `local` times, to `text` or to the text in `json`; local times to an `instant`; and text to
/// instants, by `parse` or `try_parse`.
pub fn convert(values: &ArrayRef, zone: Zone, conversion: &str) -> Result<ArrayRef> {
    let timestamps = |results: Result<TimestampMicrosecondArray>| -> Result<ArrayRef> {
        Ok(Arc::new(results?.with_data_type(timestamp_type(&[]))))
    };
    map_leaves(values, &|values| {
        let times = || values.as_primitive::<TimestampMicrosecondType>();
        let parsed =
            || values.as_string::<i32>().iter().map(|text| text.map(|text| parse::instant_in(text, Some(zone))));
        match conversion {
            "local" => timestamps(times().try_unary(|instant| checked(instant + zone.offset_at(instant)?))),
            "instant" => timestamps(times().try_unary(|local| zone.instant(local))),
            "parse" => timestamps(parsed().map(Option::transpose).collect()),
            "try_parse" => timestamps(Ok(parsed().map(|instant| instant?.ok()).collect())),
            _ => map::<StringArray, _, _>(times().iter(), |instant| {
                let (offset, is_json) = (zone.offset_at(instant)?, conversion == "json");
                let text = format::timestamp(instant + offset, &offset_text(offset, is_json))?;
                Ok(Some(if is_json { text.replacen(' ', "T", 1) } else { text }))
            }),
        }
    })
}

fn offset_text(offset: i64, needs_minutes: bool) -> String {
    let (sign, size) = (if offset < 0 { '-' } else { '+' }, offset.abs());
    match (size / HOUR, size % HOUR / MINUTE, size % MINUTE / SECOND) {
        (hours, 0, 0) if !needs_minutes => format!("{sign}{hours:02}"),
        (hours, minutes, 0) => format!("{sign}{hours:02}:{minutes:02}"),
        (hours, minutes, seconds) => format!("{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    }
}
