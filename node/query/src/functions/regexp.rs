//! PostgreSQL's `regexp_` functions. The first two arguments of each are a text and a [translated](super::pattern)
//! pattern. Positions count characters from 1.

mod replace;

use std::ops::Range;

use arrow::array::{Int64Array, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result;
use regex::{Match, Regex};
pub use replace::REPLACE;

use super::list::{self, list_of};
use super::pattern::compile;
use super::{Arguments, Function, both, cached, map, text};

pub const ALL: &[&Function] = &[&COUNT, &GROUPS, &PART, &POSITION, &REPLACE];

/// `regexp_match`: the capture groups of the first match, or the whole match if the pattern has no groups.
pub const GROUPS: Function = Function::new(
    "regexp_groups",
    |_| list_of(DataType::Utf8),
    |call| {
        let mut compiled = cached(compile);
        let lists = both(call.texts(0), call.texts(1)).map(|row| {
            let Some((text, pattern)) = row else { return Ok(None) };
            Ok(compiled(pattern)?.captures(text).map(|groups| {
                let parts = groups.iter().skip(usize::from(groups.len() > 1));
                parts.map(|part| Some(part?.as_str().to_owned())).collect()
            }))
        });
        Ok(list::of_texts(lists.collect::<Result<_>>()?))
    },
);

/// `regexp_count(text, pattern, start)`.
pub const COUNT: Function = Function::new(
    "regexp_occurrences",
    |_| DataType::Int64,
    |call| {
        let mut compiled = cached(compile);
        map::<Int64Array, _, _>(searches(call), |((text, pattern), start)| {
            Ok(Some(occurrences(&*compiled(pattern)?, text, start)?.count() as i64))
        })
    },
);

/// `regexp_substr`. Takes `(text, pattern, start, occurrence, group)`.
pub const PART: Function = Function::new("regexp_part", text, |call| {
    let parts = chosen_groups(call)?.into_iter().map(|row| row?.1);
    map::<StringArray, _, _>(parts, |part| Ok(Some(part.as_str())))
});

/// `regexp_instr`. Takes the arguments of [`PART`], and then 0 for the start of the match or 1 for its end. Returns 0
/// if there is no match.
pub const POSITION: Function = Function::new(
    "regexp_position",
    |_| DataType::Int64,
    |call| {
        map::<Int64Array, _, _>(both(chosen_groups(call)?.into_iter(), call.integers(5)), |((text, part), edge)| {
            let offset = match edge {
                0 => part.map(|part| part.start()),
                1 => part.map(|part| part.end()),
                _ => return exec_err!("the end option of regexp_instr is 0 or 1"),
            };
            Ok(Some(offset.map_or(0, |offset| text[..offset].chars().count() as i64 + 1)))
        })
    },
);

fn searches(call: &Arguments) -> impl Iterator<Item = Option<((&str, &str), i64)>> {
    both(both(call.texts(0), call.texts(1)), call.integers(2))
}

fn from_one(number: i64) -> Result<usize> {
    if number < 1 { exec_err!("positions and occurrences count from 1, not {number}") } else { Ok(number as usize - 1) }
}

/// The matches from position `start` on. Unlike `Regex::find_iter`, it allows an empty match directly after another
/// match.
fn occurrences<'a>(regex: &Regex, text: &'a str, start: i64) -> Result<impl Iterator<Item = Match<'a>>> {
    let mut from = offset_of(text, start)?;
    Ok(std::iter::from_fn(move || {
        let found = regex.find_at(text, from?)?;
        from = offset_after(text, found.range());
        Some(found)
    }))
}

/// The byte offset of a position. `None` if it lies past the end of the text.
fn offset_of(text: &str, position: i64) -> Result<Option<usize>> {
    Ok(text.char_indices().map(|(offset, _)| offset).chain([text.len()]).nth(from_one(position)?))
}

/// Where to search for the match that follows `found`.
fn offset_after(text: &str, found: Range<usize>) -> Option<usize> {
    Some(found.end + if found.is_empty() { text[found.end..].chars().next()?.len_utf8() } else { 0 })
}

/// A text, and the match of the requested capture group in it.
type Chosen<'a> = (&'a str, Option<Match<'a>>);

fn chosen_groups(call: &Arguments) -> Result<Vec<Option<Chosen<'_>>>> {
    let mut compiled = cached(compile);
    let rows = both(searches(call), both(call.integers(3), call.integers(4))).map(|row| {
        let Some((((text, pattern), start), (occurrence, group))) = row else { return Ok(None) };
        let Ok(group) = usize::try_from(group) else { return exec_err!("a pattern has no group {group}") };
        let regex = compiled(pattern)?;
        let found = occurrences(&regex, text, start)?.nth(from_one(occurrence)?);
        // If the pattern has no capture groups, group 1 is the whole match.
        let is_whole = group == 0 || group == 1 && regex.captures_len() == 1;
        let part =
            if is_whole { found } else { found.and_then(|found| regex.captures_at(text, found.start())?.get(group)) };
        Ok(Some((text, part)))
    });
    rows.collect()
}
