//! PostgreSQL's `regexp_` functions. The first two arguments of each are a text and a [translated](super::pattern)
//! pattern. Positions count characters from 1.

use arrow::array::{Int64Array, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result;
use regex::{Captures, Match, Regex};

use super::limits::{max_bytes, too_large};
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

/// `regexp_replace`. Takes `(text, pattern, start, occurrence, replacement)`. Occurrence 0 replaces all matches.
pub const REPLACE: Function = Function::new("regexp_replaced", text, |call| {
    let (mut compiled, mut bytes, most) = (cached(compile), 0, max_bytes());
    let rows = both(searches(call), both(call.integers(3), call.texts(4)));
    map::<StringArray, _, _>(rows, |(((text, pattern), start), (occurrence, replacement))| {
        let (skipped, count) = if occurrence == 0 { (0, usize::MAX) } else { (from_one(occurrence)?, 1) };
        let (regex, mut replaced, mut copied) = (compiled(pattern)?, String::new(), 0);
        for found in occurrences(&regex, text, start)?.skip(skipped).take(count) {
            replaced.push_str(&text[copied..found.start()]);
            copied = found.end();
            let groups = replacement.contains('\\').then(|| regex.captures_at(text, found.start())).flatten();
            for piece in pieces(replacement, groups.as_ref()) {
                replaced.push_str(piece);
                if bytes + replaced.len() > most {
                    return Err(too_large("regexp_replace"));
                }
            }
        }
        bytes += replaced.len();
        Ok(Some(replaced + &text[copied..]))
    })
});

fn searches(call: &Arguments) -> impl Iterator<Item = Option<((&str, &str), i64)>> {
    both(both(call.texts(0), call.texts(1)), call.integers(2))
}

fn from_one(number: i64) -> Result<usize> {
    if number < 1 { exec_err!("positions and occurrences count from 1, not {number}") } else { Ok(number as usize - 1) }
}

/// The matches from position `start` on. Unlike `Regex::find_iter`, it allows an empty match directly after another
/// match.
fn occurrences<'a>(regex: &Regex, text: &'a str, start: i64) -> Result<impl Iterator<Item = Match<'a>>> {
    let mut from = text.char_indices().map(|(offset, _)| offset).chain([text.len()]).nth(from_one(start)?);
    Ok(std::iter::from_fn(move || {
        let found = regex.find_at(text, from?)?;
        let step = if found.is_empty() { text[found.end()..].chars().next().map(char::len_utf8) } else { Some(0) };
        from = step.map(|step| found.end() + step);
        Some(found)
    }))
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

/// Expands a replacement string, piece by piece: `\1` to `\9` are capture groups, and `\&` is the whole match.
fn pieces<'a>(mut rest: &'a str, groups: Option<&Captures<'a>>) -> impl Iterator<Item = &'a str> {
    let group = move |number: u8| groups.and_then(|groups| groups.get(number.into())).map_or("", |part| part.as_str());
    std::iter::from_fn(move || {
        let (piece, length) = match rest.as_bytes() {
            [] => return None,
            [b'\\', digit @ b'1'..=b'9', ..] => (group(digit - b'0'), 2),
            [b'\\', b'&', ..] => (group(0), 2),
            [b'\\', b'\\', ..] => ("\\", 2),
            [b'\\', ..] => ("\\", 1),
            _ => rest.split('\\').next().map(|plain| (plain, plain.len()))?,
        };
        rest = &rest[length..];
        Some(piece)
    })
}
