//! Splits the data of `COPY … FROM STDIN` into rows, and yields each column as text. The data may be cut anywhere.

use std::mem::take;

use arrow::array::{StringArray, StringBuilder};
use eddyline_api::{Error, Result, fold_case, sqlstate};

use super::{COPY_SIGNATURE, CopyFormat, Header, Layout, PgType, text_of_binary};

const MAX_ROW_BYTES: usize = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

pub struct CopyDecoder {
    format: CopyFormat,
    columns: Vec<(String, PgType)>,
    values: Vec<StringBuilder>,
    /// The start of a row whose end has not arrived.
    record: Vec<u8>,
    scanner: Scanner,
    /// The records so far, including the header.
    records: u64,
    /// The line of each row, and the bytes of their data, since the last [`Self::take`].
    lines: Vec<u64>,
    bytes: usize,
    has_ended: bool,
}

pub struct CopiedRows {
    pub columns: Vec<StringArray>,
    /// Where each row is in the data, from 1.
    pub lines: Vec<u64>,
}

/// Finds the ends of the records in text and CSV.
#[derive(Default)]
struct Scanner {
    in_quotes: bool,
    is_escaped: bool,
    follows_return: bool,
    /// The byte that ended the first record. All must end alike, or a stray line end in a value would go unnoticed.
    line_end: Option<u8>,
    /// Whether a line feed follows each carriage return.
    has_both: Option<bool>,
}

impl CopyDecoder {
    /// `columns` has the name and type of each field.
    pub fn new(format: CopyFormat, columns: Vec<(String, PgType)>) -> Self {
        let values = columns.iter().map(|_| StringBuilder::with_capacity(0, 0)).collect();
        let scanner = Scanner::default();
        Self {
            format,
            columns,
            values,
            record: Vec::new(),
            scanner,
            records: 0,
            lines: Vec::new(),
            bytes: 0,
            has_ended: false,
        }
    }

    pub fn push(&mut self, data: &[u8]) -> Result<()> {
        self.bytes += data.len();
        if self.format.layout == Layout::Binary {
            self.push_binary(data)?
        } else {
            self.push_text(data)?
        }
        match self.record.len() > MAX_ROW_BYTES {
            true => Err(self.fault(format!("a row is over {MAX_ROW_BYTES} bytes long; is a quote left open?"))),
            false => Ok(()),
        }
    }

    /// Call this after the last [`Self::push`].
    pub fn finish(&mut self) -> Result<()> {
        match self.format.layout {
            _ if self.scanner.in_quotes => Err(self.fault("a quote is not closed")),
            _ if self.record.is_empty() => Ok(()),
            Layout::Binary => Err(self.fault("the data ends within a row")),
            Layout::Text | Layout::Csv => self.end_record(),
        }
    }

    /// About how much memory the rows that were not taken yet need.
    pub fn held_bytes(&self) -> usize {
        self.bytes + self.lines.len() * (1 + self.columns.len()) * size_of::<i64>()
    }

    /// The complete rows since the last call.
    pub fn take(&mut self) -> CopiedRows {
        self.bytes = 0;
        CopiedRows {
            columns: self.values.iter_mut().map(StringBuilder::finish).collect(),
            lines: take(&mut self.lines),
        }
    }

    fn fault(&self, fault: impl std::fmt::Display) -> Error {
        Error::sql(sqlstate::BAD_COPY_FORMAT, format!("line {} of the data: {fault}", self.records + 1))
    }

    fn push_text(&mut self, data: &[u8]) -> Result<()> {
        let (&CopyFormat { layout, quote, escape, .. }, mut start) = (&self.format, 0);
        let mixed = "its line end differs from that of the first line; quote or escape line ends within values";
        for (position, &byte) in data.iter().enumerate() {
            let scanner = &mut self.scanner;
            if take(&mut scanner.follows_return) {
                if *scanner.has_both.get_or_insert(byte == b'\n') != (byte == b'\n') {
                    return Err(self.fault(mixed));
                }
                if byte == b'\n' {
                    start = position + 1;
                    continue;
                }
            }
            match byte {
                _ if take(&mut scanner.is_escaped) => {}
                b'\\' if layout == Layout::Text => scanner.is_escaped = true,
                _ if layout == Layout::Csv && byte == quote => scanner.in_quotes = !scanner.in_quotes,
                _ if scanner.in_quotes => scanner.is_escaped = byte == escape,
                b'\n' | b'\r' => {
                    scanner.follows_return = byte == b'\r';
                    if *scanner.line_end.get_or_insert(byte) != byte {
                        return Err(self.fault(mixed));
                    }
                    self.record.extend_from_slice(&data[start..position]);
                    start = position + 1;
                    self.end_record()?;
                }
                _ => {}
            }
        }
        self.record.extend_from_slice(&data[start..]);
        Ok(())
    }

    fn end_record(&mut self) -> Result<()> {
        let mut record = take(&mut self.record);
        let text = record.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.records == 0).unwrap_or(&record);
        match text {
            [] if self.has_ended || self.columns.len() > 1 => {}
            _ if self.has_ended => return Err(self.fault("it follows the end marker \\.")),
            b"\\." if self.format.layout == Layout::Text || self.columns.len() > 1 => self.has_ended = true,
            _ if self.records == 0 && self.format.header != Header::None => self.check_header(text)?,
            _ => self.add_row(text)?,
        }
        self.records += 1;
        record.clear();
        self.record = record;
        Ok(())
    }

    fn check_header(&self, mut rest: &[u8]) -> Result<()> {
        let (mut names, mut field) = (Vec::new(), Vec::new());
        while self.format.header == Header::Match && names.len() <= self.columns.len() {
            let (_, after) = self.format.split_field(rest, &mut field);
            names.push(fold_case(&String::from_utf8_lossy(&field)));
            let Some(after) = after else { break };
            rest = after;
        }
        let wanted = Vec::from_iter(self.columns.iter().map(|(name, _)| fold_case(name)));
        match self.format.header == Header::Match && names != wanted {
            true => Err(self.fault(format!("the header must name {}", wanted.join(", ")))),
            false => Ok(()),
        }
    }

    fn add_row(&mut self, record: &[u8]) -> Result<()> {
        let (mut rest, mut field) = (Some(record), Vec::new());
        for column in 0..self.columns.len() {
            let name = &self.columns[column].0;
            let text = rest.ok_or_else(|| self.fault(format!("it has no field for the column {name:?}")))?;
            let is_null;
            (is_null, rest) = self.format.split_field(text, &mut field);
            let text = str::from_utf8(&field).ok().filter(|_| self.records > 0 || !field.contains(&0));
            let text = text.ok_or_else(|| self.fault("it is not UTF-8; save the file as UTF-8"))?;
            self.values[column].append_option((!is_null).then_some(text));
        }
        self.lines.push(self.records + 1);
        rest.map_or(Ok(()), |_| Err(self.fault(format!("it has over {} fields", self.columns.len()))))
    }

    fn push_binary(&mut self, data: &[u8]) -> Result<()> {
        let mut buffer = take(&mut self.record);
        buffer.extend_from_slice(data);
        let mut rest = buffer.as_slice();
        while let Some(after) = self.binary_record(rest)? {
            (rest, self.records) = (after, self.records + 1);
        }
        let used = buffer.len() - rest.len();
        buffer.drain(..used);
        self.record = buffer;
        Ok(())
    }

    /// Reads the header, a row or the trailer, and returns what follows. `None` if `data` holds only its start.
    fn binary_record<'a>(&mut self, mut data: &'a [u8]) -> Result<Option<&'a [u8]>> {
        if self.records == 0 {
            return match data.split_off(..COPY_SIGNATURE.len() + 8) {
                Some(header) if header != [COPY_SIGNATURE, &[0; 8]].concat() => {
                    Err(self.fault("it is not in the binary format of COPY"))
                }
                header => Ok(header.map(|_| data)),
            };
        }
        let Some((count, mut data)) = data.split_first_chunk() else { return Ok(None) };
        match i16::from_be_bytes(*count) {
            _ if self.has_ended => return Err(self.fault("it follows the trailer")),
            -1 => self.has_ended = true,
            count if count as usize != self.columns.len() => {
                return Err(self.fault(format!("it has {count} fields, not {}", self.columns.len())));
            }
            count => {
                let field = |_| {
                    let length = i32::from_be_bytes(data.split_off(..4)?.try_into().ok()?);
                    usize::try_from(length).map_or(Some(None), |length| data.split_off(..length).map(Some))
                };
                let Some(fields) = (0..count).map(field).collect::<Option<Vec<_>>>() else { return Ok(None) };
                for (((name, ty), values), field) in self.columns.iter().zip(&mut self.values).zip(fields) {
                    let text = field.map(|bytes| text_of_binary(bytes, *ty)).transpose();
                    values.append_option(text.map_err(|error| error.within(format!("column {name:?}")))?);
                }
                self.lines.push(self.records);
            }
        }
        Ok(Some(data))
    }
}

impl CopyFormat {
    /// Puts the first field of `record` in `field`, without its quotes and escapes. Returns whether it is NULL, and
    /// what follows its delimiter, if it has one.
    fn split_field<'a>(&self, record: &'a [u8], field: &mut Vec<u8>) -> (bool, Option<&'a [u8]>) {
        field.clear();
        let (mut rest, mut in_quotes) = (record, false);
        while let Some((&byte, after)) = rest.split_first().filter(|(byte, _)| in_quotes || **byte != self.delimiter) {
            rest = after;
            match (self.layout, rest.first()) {
                (Layout::Text, Some(_)) if byte == b'\\' => field.push(unescape(&mut rest)),
                (Layout::Csv, Some(&next))
                    if in_quotes && byte == self.escape && [self.quote, byte].contains(&next) =>
                {
                    field.push(next);
                    rest = &rest[1..];
                }
                (Layout::Csv, _) if byte == self.quote => in_quotes = !in_quotes,
                _ => field.push(byte),
            }
        }
        (record[..record.len() - rest.len()] == *self.null.as_bytes(), rest.get(1..))
    }
}

/// Reads what follows a backslash in the text format. `rest` must not be empty.
fn unescape(rest: &mut &[u8]) -> u8 {
    let (skipped, radix, most) = if rest[0] == b'x' { (1, 16, 2) } else { (0, 8, 3) };
    let digits = rest[skipped..].iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
    let (count, number) = digits.fold((0, 0), |(count, number), digit| (count + 1, number * radix + digit));
    let (length, byte) = match b"btnvfr".iter().position(|letter| *letter == rest[0]) {
        _ if count > 0 => (skipped + count, number as u8),
        Some(position) => (1, 0x08 + position as u8),
        None => (1, rest[0]),
    };
    *rest = &rest[length..];
    byte
}
