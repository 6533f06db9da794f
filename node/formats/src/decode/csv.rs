//! Reads CSV. The parser is custom because it must tell a quoted empty field (text) from an unquoted one (NULL).

use std::io::BufRead;

use eddyline_api::{Error, Result, TableSpec, fold_case};

use super::dialect::{self, Dialect};
use super::input::{not_utf8, read_failure, row_too_large};
use super::{LINES_ADVICE, ReadOptions, Sink, Step, Value, quoted};

const MAX_FIELDS: usize = 100_000;
const STRAY_QUOTE: &str = "text follows a closing quote; within quotes, write a quote twice";
const NO_HEADER_ADVICE: &str = "if that line is a row, set header=false (--header false)";
const NO_QUOTES_ADVICE: &str = "if quotes are plain text there, set quotes=false (--quotes false)";
const LINE_END_ADVICE: &str = "the input has no line end; with curl, send a file with --data-binary, not -d";

#[derive(Default)]
pub struct Record {
    raw: Vec<u8>,
    content: Vec<u8>,
    /// Where each field ends in `content`, and whether it was quoted.
    fields: Vec<(usize, bool)>,
    has_stray_quote: bool,
    has_line_end: bool,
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

    fn read_line(&mut self, input: &mut dyn BufRead, delimiter: u8, max_bytes: u64) -> Result<()> {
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

pub struct CsvReader {
    input: Box<dyn BufRead + Send>,
    delimiter: u8,
    /// Each field's name, and whether that name was generated because the header's was blank.
    names: Vec<(String, bool)>,
    null: String,
    /// Whether the user declared the format, as opposed to it being detected.
    is_declared: bool,
    /// True for TSV without a `quotes` option. Some programs quote TSV fields and some do not, so quotes are ambiguous.
    has_doubtful_quotes: bool,
    record: Record,
    max_row_bytes: u64,
}

impl CsvReader {
    /// `start` is a sample from the beginning of `input`, for detecting the dialect.
    pub fn new(
        input: Box<dyn BufRead + Send>,
        start: &[u8],
        options: &ReadOptions,
        spec: Option<&TableSpec>,
        max_row_bytes: u64,
    ) -> Result<Self> {
        let Dialect { delimiter, title_lines, width } = dialect::detect(start, options, spec)?;
        let null = options.null.clone().unwrap_or_default();
        let is_declared = options.format.is_some();
        let has_doubtful_quotes = delimiter == b'\t' && options.quotes.is_none();
        let record = Record::new(options);
        let mut reader =
            Self { input, delimiter, names: Vec::new(), null, is_declared, has_doubtful_quotes, record, max_row_bytes };
        if options.header == Some(false) {
            reader.names = match spec {
                Some(spec) => spec.columns.iter().map(|column| (column.name.clone(), false)).collect(),
                None => (1..=width).map(|number| (format!("column{number}"), false)).collect(),
            };
            return Ok(reader);
        }
        for _ in 0..=title_lines {
            if reader.record.read(&mut reader.input, delimiter, max_row_bytes)? == Step::End {
                return Ok(reader);
            }
        }
        reader.take_header(spec).map_err(Error::invalid_request)?;
        Ok(reader)
    }

    fn take_header(&mut self, spec: Option<&TableSpec>) -> Result<(), String> {
        if !self.record.has_line_end {
            return Err(format!("the CSV has a header and no rows: {LINE_END_ADVICE}; {LINES_ADVICE}"));
        }
        if self.record.has_stray_quote {
            return Err(format!("in the CSV header, {STRAY_QUOTE}; {LINES_ADVICE}"));
        }
        for (number, (name, _)) in (1..).zip(self.record.fields()) {
            let name = str::from_utf8(name).map_err(|_| format!("in the CSV header, {}", not_utf8()))?;
            let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
            self.names.push(if name.is_empty() { (format!("column{number}"), true) } else { (name, false) });
        }
        let mut seen = std::collections::HashSet::new();
        if let Some((name, _)) = self.names.iter().find(|(name, _)| !seen.insert(fold_case(name))) {
            return Err(format!("the CSV header has {} twice; {NO_HEADER_ADVICE}; {LINES_ADVICE}", quoted(name)));
        }
        let Some(spec) = spec.filter(|spec| spec.input.keep_in.is_none() || spec.columns.len() > 1) else {
            return Ok(());
        };
        if !spec.columns.iter().any(|column| seen.contains(&fold_case(&column.name))) {
            let line = quoted(&String::from_utf8_lossy(&self.record.raw));
            return Err(format!(
                "the CSV header {line} names none of the table's columns; {NO_HEADER_ADVICE}; {LINES_ADVICE}"
            ));
        }
        Ok(())
    }

    /// Each field's name, and whether that name was generated because the header's was blank.
    pub fn names(&self) -> &[(String, bool)] {
        &self.names
    }

    pub fn read_row(&mut self, sink: &mut dyn Sink) -> Result<Step> {
        // In a one-column CSV, a blank line is a row with a NULL.
        let has_row = if self.names.len() == 1 {
            self.record.read_line(&mut self.input, self.delimiter, self.max_row_bytes)?;
            self.record.has_line_end || !self.record.raw.is_empty()
        } else {
            self.record.read(&mut self.input, self.delimiter, self.max_row_bytes)? == Step::Read
        };
        if !has_row {
            return Ok(Step::End);
        }
        if let Some(fault) = self.shape_fault() {
            sink.fail(None, if self.may_be_plain_text() { format!("{fault}; {LINES_ADVICE}") } else { fault });
        }
        for ((name, is_unnamed), (bytes, is_quoted)) in self.names.iter().zip(self.record.fields()) {
            match str::from_utf8(bytes) {
                Ok("") if *is_unnamed => {}
                Ok(text) if text == self.null && !is_quoted => sink.field(name, Value::Null),
                Ok(text) => sink.field(name, Value::Text(text)),
                Err(_) => sink.fail(Some(name), not_utf8()),
            }
        }
        sink.end_row(&mut || String::from_utf8_lossy(&self.record.raw).into_owned());
        Ok(Step::Read)
    }

    fn may_be_plain_text(&self) -> bool {
        !self.is_declared && (self.names.len() == 1 || self.names.iter().any(|(name, _)| name.contains(' ')))
    }

    fn shape_fault(&self) -> Option<String> {
        let (record, expected) = (&self.record, self.names.len());
        let needed = self.names.iter().rposition(|(_, is_unnamed)| !is_unnamed).map_or(0, |last| last + 1);
        let has_surplus = record.fields.len() > expected && record.fields[expected - 1].0 < record.content.len();
        if record.has_stray_quote {
            return Some(format!("{STRAY_QUOTE}; {NO_QUOTES_ADVICE}"));
        }
        let is_whole_row = |line: &[u8]| line.split(|byte| *byte == self.delimiter).count() == expected;
        let mut lines = record.raw.split(|byte| *byte == b'\n');
        if self.has_doubtful_quotes && record.raw.contains(&b'\n') && lines.all(is_whole_row) {
            return Some(format!(
                "quotes join lines that could each be a row; {NO_QUOTES_ADVICE}, or else quotes=true"
            ));
        }
        if record.fields.len() >= needed && !has_surplus {
            return None;
        }
        let advice = match (has_surplus, record.has_line_end) {
            (true, false) => format!("; quote a field that holds the delimiter, or perhaps {LINE_END_ADVICE}"),
            (true, true) => "; quote a field that holds the delimiter".into(),
            (false, _) => String::new(),
        };
        Some(format!("the line has {} fields instead of {expected}{advice}", record.fields.len()))
    }
}
