//! Detects whether text of undeclared format is JSON or CSV. Plain lines must always be declared.

use eddyline_api::{Error, Result};
use serde::de::IgnoredAny;

use super::csv::MAX_TITLE_LINES;
use super::{InputFormat, LINES_ADVICE, is_comment, quoted};

/// Detects the format from `start`, a sample from the beginning of the text.
///
/// Set `is_header_unchecked` if there is neither a table nor a `header` option to confirm a CSV's header. Text is then
/// refused if it starts like CSV but has a JSON object among its first lines. Such text is probably JSON below a title,
/// and the title would be mistaken for a CSV header.
pub fn detect(start: &[u8], is_header_unchecked: bool) -> Result<InputFormat> {
    let start = start.trim_ascii_start();
    let lines = || start.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let Some(first_line) = lines().next() else { return Err(Error::invalid_request("the input is empty")) };
    let refuse = |fault: &str| {
        let line = quoted(&String::from_utf8_lossy(first_line));
        Err(Error::invalid_request(format!("the first line, {line}, {fault}; {LINES_ADVICE}")))
    };
    if start.starts_with(b"{") || starts_array(start) {
        return Ok(InputFormat::Json);
    }
    if start.starts_with(b"[") {
        return refuse("starts with a bracket and is not JSON; if it is a CSV header, set format=csv (--format csv)");
    }
    let below_comments = lines().find(|line| !is_comment(line)).unwrap_or_default();
    if below_comments.starts_with(b"{") || below_comments.starts_with(b"[{") || matches!(below_comments, [b'[']) {
        return refuse("is a comment, which JSON cannot have; remove it");
    }
    if is_header_unchecked && lines().take(MAX_TITLE_LINES + 1).any(is_object) {
        return refuse("stands above JSON; if it is a title, remove it; if a CSV header, set --format csv");
    }
    Ok(InputFormat::Csv)
}

/// Whether `start` begins a JSON array. Anything that starts with `[{` counts, even if it is malformed further on, so
/// that the JSON reader can say which row is bad.
fn starts_array(start: &[u8]) -> bool {
    let Some(elements) = start.strip_prefix(b"[") else { return false };
    matches!(elements.trim_ascii_start().first(), Some(b'{' | b']'))
        || serde_json::from_slice::<IgnoredAny>(start).err().is_none_or(|error| error.is_eof())
}

fn is_object(line: &[u8]) -> bool {
    line.starts_with(b"{\"") && serde_json::from_slice::<IgnoredAny>(line).is_ok()
}
