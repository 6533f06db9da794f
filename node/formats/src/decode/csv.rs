//! Reads CSV. The parser is custom because it must tell a quoted empty field (text) from an unquoted one (NULL).

mod dialect;
mod header;
mod record;

use std::io::BufRead;

use dialect::Dialect;
use eddyline_api::{Error, Result, TableSpec, fold_case};
pub use header::MAX_TITLE_LINES;
use record::{LINE_END_ADVICE, NO_QUOTES_ADVICE, Record};

use super::input::not_utf8;
use super::{LINES_ADVICE, ReadOptions, Sink, Step, Value, quoted};

const STRAY_QUOTE: &str = "text follows a closing quote; within quotes, write a quote twice";
const NO_HEADER_ADVICE: &str = "if that line is a row, set header=false (--header false)";

pub struct CsvReader {
    input: Box<dyn BufRead + Send>,
    delimiter: u8,
    /// Each field's name, and whether that name was generated because the header's was blank.
    names: Vec<(String, bool)>,
    null: String,
    /// True if the user declared the format, and false if it was detected.
    is_declared: bool,
    /// True for TSV without a `quotes` option. Some programs quote TSV fields and some do not, so a `"` may open a
    /// quoted field or be plain text.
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
