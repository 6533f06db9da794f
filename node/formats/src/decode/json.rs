//! Reads JSON: an array of objects, one object per line, or concatenated objects.

use std::borrow::Cow;
use std::io::BufRead;

use eddyline_api::{Error, Result};
use jiter::{Jiter, JiterError, Peek};

use super::input::{not_utf8, read_failure, read_line, row_too_large};
use super::{LINES_ADVICE, Sink, Step, Value, is_comment, quoted, surrogates};

const MAX_DEPTH: usize = 100;

pub struct JsonReader {
    input: Box<dyn BufRead + Send>,
    framing: Framing,
    record: Vec<u8>,
    max_row_bytes: u64,
}

#[derive(PartialEq)]
enum Framing {
    /// One row per line. A malformed line is a bad row, and does not affect the other lines.
    Lines,
    /// Rows are delimited by matching brackets, so unbalanced brackets fail the whole input.
    Values { in_array: bool },
}

/// Tracks the nesting depth and string state while stepping through JSON text.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    fn step(&mut self, byte: u8) {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

fn too_deep() -> String {
    format!("JSON may nest at most {MAX_DEPTH} deep")
}

/// Appends a likely cause to `fault` if the record does not even start like a JSON object.
fn explained(fault: String, record: &[u8]) -> String {
    let begins_well = record.strip_prefix(b"{").is_some_and(|members| members.trim_ascii_start().starts_with(b"\""));
    if begins_well || record.is_empty() {
        fault
    } else if is_comment(record) {
        format!("{fault}; JSON cannot have comments")
    } else {
        format!("{fault}; {LINES_ADVICE}")
    }
}

impl JsonReader {
    /// `start` is a sample from the beginning of `input`. `says_lines` is whether the input was declared as NDJSON.
    pub fn new(input: Box<dyn BufRead + Send>, start: &[u8], says_lines: bool, max_row_bytes: u64) -> Self {
        let first_line = start.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default().trim_ascii();
        let text = String::from_utf8_lossy(first_line);
        let mended = surrogates::replace_lone(&text);
        let mut parser = Jiter::new(mended.as_bytes()).with_allow_inf_nan();
        let (is_whole, is_alone) = (parser.next_skip().is_ok(), parser.finish().is_ok());
        let has_lines =
            !first_line.starts_with(b"[") && if is_whole { is_alone } else { says_lines && first_line != b"{" };
        let framing = if has_lines { Framing::Lines } else { Framing::Values { in_array: false } };
        Self { input, framing, record: Vec::new(), max_row_bytes }
    }

    pub fn read_row(&mut self, sink: &mut dyn Sink) -> Result<Step> {
        self.record.clear();
        let step = if self.framing == Framing::Lines { self.next_line()? } else { self.next_value()? };
        if step == Step::End {
            return Ok(Step::End);
        }
        let record = self.record.trim_ascii();
        let outcome = str::from_utf8(record).map_err(|_| not_utf8()).and_then(|text| {
            for_each_member(&surrogates::replace_lone(text), |name, value| {
                sink.field(name, Value::Json(value));
                Ok(())
            })
        });
        if let Err(fault) = outcome {
            sink.fail(None, explained(fault, record));
        }
        sink.end_row(&mut || String::from_utf8_lossy(record).into_owned());
        Ok(Step::Read)
    }

    fn next_line(&mut self) -> Result<Step> {
        while self.record.trim_ascii().is_empty() {
            self.record.clear();
            match read_line(&mut self.input, b'\n', self.max_row_bytes, &mut self.record)? {
                0 => return Ok(Step::End),
                length if length as u64 > self.max_row_bytes => return Err(row_too_large(self.max_row_bytes)),
                _ => {}
            }
        }
        Ok(Step::Read)
    }

    fn next_value(&mut self) -> Result<Step> {
        let Framing::Values { in_array } = &mut self.framing else { return Ok(Step::End) };
        let mut scanner = Scanner::default();
        loop {
            let buffer = self.input.fill_buf().map_err(read_failure)?;
            if buffer.is_empty() {
                return match *in_array || scanner.depth > 0 || scanner.in_string {
                    true => {
                        let fault = "the JSON is cut short: a bracket or a quote is not closed".to_owned();
                        Err(Error::invalid_request(explained(fault, &self.record)))
                    }
                    false if self.record.is_empty() => Ok(Step::End),
                    false => Ok(Step::Read),
                };
            }
            let (mut used, mut is_complete) = (0, false);
            for &byte in buffer {
                let is_outside = scanner.depth == 0 && !scanner.in_string;
                let is_separator =
                    is_outside && (byte.is_ascii_whitespace() || byte == b',' || (byte == b']' && *in_array));
                if is_separator && !self.record.is_empty() {
                    is_complete = true;
                    break;
                }
                used += 1;
                if is_separator || (is_outside && byte == b'[' && !*in_array) {
                    *in_array ^= matches!(byte, b'[' | b']');
                    continue;
                }
                scanner.step(byte);
                self.record.push(byte);
                if scanner.depth > MAX_DEPTH {
                    return Err(Error::invalid_request(too_deep()));
                }
                if scanner.depth == 0 && !scanner.in_string && matches!(byte, b'}' | b']') {
                    is_complete = true;
                    break;
                }
            }
            self.input.consume(used);
            if self.record.len() as u64 > self.max_row_bytes {
                return Err(row_too_large(self.max_row_bytes));
            }
            if is_complete {
                return Ok(Step::Read);
            }
        }
    }
}

fn malformed(error: JiterError) -> String {
    match error.error_type {
        jiter::JiterErrorType::JsonError(jiter::JsonErrorType::RecursionLimitExceeded) => too_deep(),
        _ => format!("the JSON is malformed: {error}"),
    }
}

fn skip<'a>(text: &'a str, parser: &mut Jiter<'a>, peek: Peek) -> Result<&'a str, String> {
    let start = parser.current_index();
    parser.known_skip(peek).map_err(malformed)?;
    Ok(&text[start..parser.current_index()])
}

/// `part` with the lifetime of `text`, if it lies there. The parser lends a key without escapes straight from the text.
fn part_of<'a>(text: &'a str, part: &str) -> Option<&'a str> {
    text.get(part.as_ptr().addr().checked_sub(text.as_ptr().addr())?..)?.get(..part.len())
}

/// Visits each name and value of a JSON object.
pub fn for_each_member<'a>(
    text: &'a str,
    mut visit: impl FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<(), String> {
    let mut parser = Jiter::new(text.as_bytes()).with_allow_inf_nan();
    if parser.peek().ok() != Some(Peek::Object) {
        return Err(format!("{} is not a JSON object", quoted(text)));
    }
    let mut next = parser.known_object().map_err(malformed)?;
    while let Some(key) = next {
        let name = part_of(text, key).map_or_else(|| Cow::Owned(key.to_owned()), Cow::Borrowed);
        let peek = parser.peek().map_err(malformed)?;
        visit(&name, skip(text, &mut parser, peek)?)?;
        next = parser.next_key().map_err(malformed)?;
    }
    parser.finish().map_err(malformed)
}

pub fn for_each_element<'a>(text: &'a str, mut visit: impl FnMut(&'a str) -> Result<(), String>) -> Result<(), String> {
    let mut parser = Jiter::new(text.as_bytes()).with_allow_inf_nan();
    if parser.peek().ok() != Some(Peek::Array) {
        return Err(format!("{} is not a JSON array", quoted(text)));
    }
    let mut next = parser.known_array().map_err(malformed)?;
    while let Some(peek) = next {
        visit(skip(text, &mut parser, peek)?)?;
        next = parser.array_step().map_err(malformed)?;
    }
    parser.finish().map_err(malformed)
}

/// The content of a JSON string that has no escapes. `None` for any other JSON value.
pub fn plain_string(json: &str) -> Option<&str> {
    json.strip_prefix('"')?.strip_suffix('"').filter(|content| memchr::memchr(b'\\', content.as_bytes()).is_none())
}

/// The unescaped content of a JSON string. Any other JSON value is returned unchanged.
pub fn unquote(json: &str) -> Result<Cow<'_, str>, String> {
    match plain_string(json) {
        Some(content) => Ok(content.into()),
        None if !json.starts_with('"') => Ok(json.into()),
        None => Ok(Jiter::new(json.as_bytes()).next_str().map_err(malformed)?.to_owned().into()),
    }
}

/// Validates JSON text and removes the whitespace between tokens. Numbers are kept exactly as written.
pub fn compact(text: &str) -> Result<Cow<'_, str>, String> {
    let mut parser = Jiter::new(text.as_bytes());
    parser.next_skip().and_then(|()| parser.finish()).map_err(malformed)?;
    // Programs mostly send JSON that is already compact, and has too few brackets to be too deep.
    let count = |is_counted: fn(u8) -> bool| text.bytes().map(|byte| u32::from(is_counted(byte))).sum::<u32>();
    if count(|byte| byte <= b' ') == 0 && count(|byte| byte == b'{' || byte == b'[') as usize <= MAX_DEPTH {
        return Ok(text.into());
    }
    let (mut scanner, mut deepest, mut compact) = (Scanner::default(), 0, text.to_owned());
    compact.retain(|character| {
        scanner.step(u8::try_from(character).unwrap_or(b'?'));
        deepest = deepest.max(scanner.depth);
        scanner.in_string || !character.is_ascii_whitespace()
    });
    if deepest > MAX_DEPTH { Err(too_deep()) } else { Ok(compact.into()) }
}
