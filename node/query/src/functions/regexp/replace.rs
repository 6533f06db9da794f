//! `regexp_replace`.

use std::cell::RefCell;
use std::fmt::Write;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::StringBuilder;
use datafusion::error::Result;
use regex::{CaptureLocations, Regex};
use regex_syntax::hir::Hir;
use regex_syntax::parse;

use super::{from_one, offset_after, offset_of, searches};
use crate::functions::limits::{max_bytes, too_large};
use crate::functions::pattern::compile;
use crate::functions::{Function, both, cached, text};

/// Takes `(text, pattern, start, occurrence, replacement)`. Occurrence 0 replaces all matches.
pub const REPLACE: Function = Function::new("regexp_replaced", text, |call| {
    let (mut compiled, mut results, mut bytes, most) = (cached(Pattern::new), StringBuilder::new(), 0, max_bytes());
    for row in both(searches(call), both(call.integers(3), call.texts(4))) {
        let Some((((text, pattern), start), (occurrence, replacement))) = row else {
            results.append_null();
            continue;
        };
        let wanted = if occurrence == 0 { 0..usize::MAX } else { from_one(occurrence)?..occurrence as usize };
        let (pattern, mut from, mut copied) = (compiled(pattern)?, offset_of(text, start)?, 0);
        let needs_groups = replacement.contains('\\');
        for number in 0..wanted.end {
            let Some(found) = from.and_then(|from| pattern.find_at(text, from, needs_groups)) else { break };
            from = offset_after(text, found.clone());
            if number < wanted.start {
                continue;
            }
            let group = |number| if number == 0 { &text[found.clone()] } else { &text[pattern.group(number)] };
            for piece in std::iter::once(&text[copied..found.start]).chain(pieces(replacement, group)) {
                bytes += piece.len();
                if bytes > most {
                    return Err(too_large("regexp_replace"));
                }
                results.write_str(piece)?;
            }
            copied = found.end;
        }
        results.append_value(&text[copied..]);
    }
    Ok(Arc::new(results.finish()))
});

struct Pattern {
    regex: Rc<Regex>,
    /// Whether the pattern ended in `.*` or `.*$`, as it does when it is used to extract a part. `regex` lacks that
    /// end, which would only step through the rest of the text.
    takes_rest: bool,
    /// The capture groups of the latest match.
    groups: RefCell<CaptureLocations>,
}

impl Pattern {
    fn new(pattern: &str) -> Result<Rc<Self>> {
        let without = |end: &str| {
            let front = pattern.strip_suffix(end)?;
            // The end may mean something else, as after a backslash, a `|` or a flag.
            let parts = vec![parse(front).ok()?, parse(&format!("(?s){end}")).ok()?];
            (parse(pattern).ok()? == Hir::concat(parts)).then_some(front)
        };
        let front = without(".*$").or_else(|| without(".*"));
        let regex = compile(front.unwrap_or(pattern))?;
        Ok(Rc::new(Self { groups: regex.capture_locations().into(), regex, takes_rest: front.is_some() }))
    }

    fn find_at(&self, text: &str, from: usize, needs_groups: bool) -> Option<Range<usize>> {
        let found = match needs_groups {
            true => self.regex.captures_read_at(&mut self.groups.borrow_mut(), text, from),
            false => self.regex.find_at(text, from),
        }?;
        Some(found.start()..if self.takes_rest { text.len() } else { found.end() })
    }

    /// A capture group of the latest match. It is empty if the group matched nothing.
    fn group(&self, number: u8) -> Range<usize> {
        self.groups.borrow().get(number.into()).map_or(0..0, |(start, end)| start..end)
    }
}

/// Expands a replacement string, piece by piece: `\1` to `\9` are capture groups, and `\&` is the whole match.
fn pieces<'a>(mut rest: &'a str, group: impl Fn(u8) -> &'a str) -> impl Iterator<Item = &'a str> {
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
