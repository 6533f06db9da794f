//! Options for reading input. Options that are not set are detected from the content.

use eddyline_api::wire::Format;
use eddyline_api::{Error, Result};
use encoding_rs::Encoding;

use super::Compression;

/// The formats that input may have: each [`Format`] of the API, and plain text with one row per line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    Json,
    Ndjson,
    Csv,
    Arrow,
    Parquet,
    Lines,
}

impl From<Format> for InputFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Json => Self::Json,
            Format::Ndjson => Self::Ndjson,
            Format::Csv => Self::Csv,
            Format::Arrow => Self::Arrow,
            Format::Parquet => Self::Parquet,
        }
    }
}

/// The order of day and month in a date that ends with its year.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    pub format: Option<InputFormat>,
    pub compression: Compression,
    pub date_order: Option<DateOrder>,
    /// Whether CSV has a header line. If unset, a header is assumed, but `infer` refuses one that looks doubtful.
    pub(super) header: Option<bool>,
    pub(super) delimiter: Option<u8>,
    /// Whether CSV fields may be quoted.
    pub(super) quotes: Option<bool>,
    /// The unquoted CSV field that means NULL in any column. The default is the empty field.
    pub(super) null: Option<String>,
    pub(super) encoding: Option<&'static Encoding>,
    pub(super) line_column: Option<String>,
}

impl ReadOptions {
    /// The option names that `set` accepts.
    pub const NAMES: [&str; 8] =
        ["header", "delimiter", "null", "dateOrder", "encoding", "format", "lineColumn", "quotes"];

    pub fn of_format(format: Option<Format>) -> Self {
        Self { format: format.map(InputFormat::from), ..Self::default() }
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let invalid = |expected: &str| Error::invalid_request(format!("{name} takes {expected}, not {value:?}"));
        match (name, value.to_ascii_lowercase().as_str()) {
            ("format", "json") => self.format = Some(InputFormat::Json),
            ("format", "ndjson") => self.format = Some(InputFormat::Ndjson),
            ("format", "csv") => self.format = Some(InputFormat::Csv),
            ("format", "arrow") => self.format = Some(InputFormat::Arrow),
            ("format", "parquet") => self.format = Some(InputFormat::Parquet),
            ("format", "lines") => self.format = Some(InputFormat::Lines),
            ("format", _) => return Err(invalid("json, ndjson, csv, arrow, parquet or lines")),
            ("lineColumn", _) => self.line_column = Some(value.to_owned()),
            ("header", "true" | "1") => self.header = Some(true),
            ("header", "false" | "0") => self.header = Some(false),
            ("quotes", "true" | "1") => self.quotes = Some(true),
            ("quotes", "false" | "0") => self.quotes = Some(false),
            ("header" | "quotes", _) => return Err(invalid("true or false")),
            ("delimiter", "tab" | "\\t") => self.delimiter = Some(b'\t'),
            ("delimiter", _) => match value.as_bytes() {
                [byte] if !b"\"\r\n".contains(byte) => self.delimiter = Some(*byte),
                _ => return Err(invalid("one ASCII character, or tab")),
            },
            ("null", _) => self.null = Some(value.to_owned()),
            ("dateOrder", "dmy") => self.date_order = Some(DateOrder::DayFirst),
            ("dateOrder", "mdy") => self.date_order = Some(DateOrder::MonthFirst),
            // `ymd` needs no `DateOrder`, because a date that starts with its year is never ambiguous.
            ("dateOrder", "ymd") => self.date_order = None,
            ("dateOrder", _) => return Err(invalid("dmy, mdy or ymd")),
            ("encoding", label) => {
                let encoding = Encoding::for_label_no_replacement(label.as_bytes());
                self.encoding =
                    Some(encoding.ok_or_else(|| invalid("a name such as utf-8, utf-16le or windows-1252"))?);
            }
            _ => return Err(Error::invalid_request(format!("there is no input option {name:?}"))),
        }
        Ok(())
    }

    /// Checks that the options fit together.
    pub(super) fn check(&self) -> Result<()> {
        if self.line_column.is_some() && self.format != Some(InputFormat::Lines) {
            return Err(Error::invalid_request("lineColumn (--line-column) needs format=lines (--format lines)"));
        }
        Ok(())
    }
}
