//! Splits CSV text into records and their fields.

use std::io::BufRead;

use eddyline_api::{Error, Result};

use crate::decode::input::{read_failure, row_too_large};
use crate::decode::{LINES_ADVICE, ReadOptions, Step, quoted};

const MAX_FIELDS: usize = 100_000;

pub const NO_QUOTES_ADVICE: &str = "if quotes are plain text there, set quotes=false (--quotes false)";

pub const LINE_END_ADVICE: &str = "the input has no line end; with curl, send a file with --data-binary, not -d";

#[derive(Default)]
pub struct Record {
    pub raw: Vec<u8>,
    pub content: Vec<u8>,
    /// Where each field ends in `content`, and whether it was quoted.
    pub fields: Vec<(usize, bool)>,
    pub has_stray_quote: bool,
    pub has_line_end: bool,
    /// Treat quotes as ordinary characters.
    ignores_quotes: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The field has only spaces so far.
    Start,
    Unquoted,
    Quoted,
    /// Just after a quote inside a quoted field. The quote either closes the field or is the first of a doubled pair.
    Quote,
    Closed,
}

impl Record {
    pub fn new(options: &ReadOptions) -> Self {
        Self { ignores_quotes: options.quotes == Some(false), ..Self::default() }
    }

    /// The record's original bytes, without the line ending.
    pub fn raw(&self) -> &[u8] {
        &self.raw
    }

    pub fn fields(&self) -> impl Iterator<Item = (&[u8], bool)> {
        let starts = std::iter::once(0).chain(self.fields.iter().map(|(end, _)| *end));
        starts.zip(&self.fields).map(|(start, (end, quoted))| (&self.content[start..*end], *quoted))
    }

    /// Reads the next record that is not a blank line.
    pub fn read(&mut self, input: &mut dyn BufRead, delimiter: u8, max_bytes: u64) -> Result<Step> {
        loop {
            self.read_line(input, delimiter, max_bytes)?;
            if self.fields.len() > 1 || !self.raw.trim_ascii().is_empty() {
                return Ok(Step::Read);
            }
            if !self.has_line_end {
                return Ok(Step::End);
            }
        }
    }

    pub fn read_line(&mut self, input: &mut dyn BufRead, delimiter: u8, max_bytes: u64) -> Result<()> {
        self.raw.clear();
        self.content.clear();
        self.fields.clear();
        (self.has_stray_quote, self.has_line_end) = (false, false);
        let (mut state, mut ends_with_return) = (State::Start, false);
        while !self.has_line_end {
            let buffer = input.fill_buf().map_err(read_failure)?;
            if buffer.is_empty() {
                break;
            }
            let mut used = 0;
            while used < buffer.len() && !self.has_line_end {
                state = self.step(state, buffer[used], delimiter);
                used += 1;
            }
            self.raw.extend_from_slice(&buffer[..used - usize::from(self.has_line_end)]);
            ends_with_return = buffer[used - 1] == b'\r';
            input.consume(used);
            if self.raw.len() as u64 > max_bytes {
                return Err(row_too_large(max_bytes));
            }
            if self.fields.len() > MAX_FIELDS {
                return Err(Error::invalid_request(format!(
                    "a line has over {MAX_FIELDS} fields; perhaps {LINE_END_ADVICE}"
                )));
            }
        }
        if state == State::Quoted {
            let start = quoted(&String::from_utf8_lossy(&self.raw));
            return Err(Error::invalid_request(format!(
                "a quote is never closed in the CSV line that starts {start}; {NO_QUOTES_ADVICE}; {LINES_ADVICE}"
            )));
        }
        if !self.has_line_end {
            self.step(state, delimiter, delimiter);
        }
        if ends_with_return && input.fill_buf().map_err(read_failure)?.starts_with(b"\n") {
            input.consume(1);
        }
        Ok(())
    }

    fn step(&mut self, state: State, byte: u8, delimiter: u8) -> State {
        let (next, is_content) = match (state, byte) {
            (State::Quoted, b'"') => (State::Quote, false),
            (State::Quoted, _) | (State::Quote, b'"') => (State::Quoted, true),
            _ if byte == delimiter || byte == b'\n' || byte == b'\r' => {
                self.fields.push((self.content.len(), matches!(state, State::Quote | State::Closed)));
                self.has_line_end = byte != delimiter;
                (State::Start, false)
            }
            (State::Start, b'"') if !self.ignores_quotes => {
                self.content.truncate(self.fields.last().map_or(0, |(end, _)| *end));
                (State::Quoted, false)
            }
            (State::Start, b' ') => (State::Start, true),
            (State::Start | State::Unquoted, _) => (State::Unquoted, true),
            (State::Quote | State::Closed, _) => {
                self.has_stray_quote |= byte != b' ';
                (State::Closed, false)
            }
        };
        if is_content {
            self.content.push(byte);
        }
        next
    }
}
