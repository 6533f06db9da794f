//! Reads plain text: each non-empty line is a row with one field.

use std::io::BufRead;

use eddyline_api::{Error, Result, TableSpec, UnknownFields};

use super::input::{not_utf8, read_line};
use super::{ReadOptions, Sink, Step, Value, quoted};

const DEFAULT_COLUMN: &str = "line";

pub struct LineReader {
    pub column: String,
    input: Box<dyn BufRead + Send>,
    /// The byte that ends a line. It is `\n`, unless the start of the input contains `\r` and no `\n`; then it is `\r`.
    line_end: u8,
    line: Vec<u8>,
    max_row_bytes: u64,
}

impl LineReader {
    pub fn new(
        input: Box<dyn BufRead + Send>,
        start: &[u8],
        options: &ReadOptions,
        spec: Option<&TableSpec>,
        max_row_bytes: u64,
    ) -> Result<Self> {
        let column = options.line_column.as_deref().unwrap_or(DEFAULT_COLUMN).trim().to_owned();
        // Fail now if the table has no column for the lines. Otherwise, under `unknownFields: ignore`, every row would
        // be stored without its text.
        if spec.is_some_and(|spec| spec.position(&column).is_none() && spec.input.unknown_fields != UnknownFields::Keep)
        {
            return Err(Error::invalid_request(format!(
                "the table has no column {} for the lines; name one with lineColumn (--line-column)",
                quoted(&column)
            )));
        }
        let line_end = if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
        Ok(Self { column, input, line_end, line: Vec::new(), max_row_bytes })
    }

    pub fn read_row(&mut self, sink: &mut dyn Sink) -> Result<Step> {
        self.line.clear();
        while self.line.is_empty() {
            let length = read_line(&mut self.input, self.line_end, self.max_row_bytes, &mut self.line)?;
            if length == 0 {
                return Ok(Step::End);
            }
            if length as u64 > self.max_row_bytes {
                return Err(Error::too_large("the size of a line", self.max_row_bytes, "split it"));
            }
            if self.line.pop_if(|last| *last == self.line_end).is_some() {
                self.line.pop_if(|last| *last == b'\r');
            }
        }
        match str::from_utf8(&self.line) {
            Ok(text) => sink.field(&self.column, Value::Text(text)),
            Err(_) => sink.fail(Some(self.column.as_str()), not_utf8()),
        }
        sink.end_row(&mut || String::from_utf8_lossy(&self.line).into_owned());
        Ok(Step::Read)
    }
}
