//! How input is to be read. What is not given is taken from the content.

use eddyline_api::wire::Format;
use eddyline_api::{Error, Result};
use encoding_rs::Encoding;

/// The order of day and month in a date that ends with its year.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    pub format: Option<Format>,
    pub date_order: Option<DateOrder>,
    pub(super) no_header: bool,
    pub(super) delimiter: Option<u8>,
    /// The unquoted CSV field that means NULL in any column, in place of the empty one.
    pub(super) null: Option<String>,
    pub(super) encoding: Option<&'static Encoding>,
}

impl ReadOptions {
    /// The options that `set` takes.
    pub const NAMES: [&str; 5] = ["header", "delimiter", "null", "dateOrder", "encoding"];

    pub fn of_format(format: Option<Format>) -> Self {
        Self { format, ..Self::default() }
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let invalid = |expected: &str| Error::invalid_request(format!("{name} takes {expected}, not {value:?}"));
        match (name, value.to_ascii_lowercase().as_str()) {
            ("header", "true" | "1") => self.no_header = false,
            ("header", "false" | "0") => self.no_header = true,
            ("header", _) => return Err(invalid("true or false")),
            ("delimiter", "tab" | "\\t") => self.delimiter = Some(b'\t'),
            ("delimiter", _) => match value.as_bytes() {
                [byte] if !b"\"\r\n".contains(byte) => self.delimiter = Some(*byte),
                _ => return Err(invalid("one ASCII character, or tab")),
            },
            ("null", _) => self.null = Some(value.to_owned()),
            ("dateOrder", "dmy") => self.date_order = Some(DateOrder::DayFirst),
            ("dateOrder", "mdy") => self.date_order = Some(DateOrder::MonthFirst),
            // A date that starts with its year is never ambiguous.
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
}
