//! PostgreSQL's types, their binary format, and the formats of COPY.
//!
//! The text format of a value is that of a cast to text, and so belongs to the query engine. A binary value that
//! arrives is turned into its text, and then read like any other.

mod copy_in;
mod copy_out;
mod from_binary;
mod to_binary;
mod types;

pub use copy_in::{CopiedRows, CopyDecoder};
pub use from_binary::text_of_binary;
pub use to_binary::to_binary;
pub use types::{PgType, Scalar, TYPES, TypeInfo};

/// The days from 1970 to 2000, from where PostgreSQL counts.
const EPOCH_DAYS: i32 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;
const JSONB_VERSION: u8 = 1;
/// The sign word of a negative `numeric`. That of any other finite one is 0.
const NUMERIC_NEGATIVE: u16 = 0x4000;
const COPY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Layout {
    Text,
    Csv,
    Binary,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Header {
    None,
    Present,
    /// It must name the columns, in their order.
    Match,
}

/// The options of a COPY.
#[derive(Debug, Clone, PartialEq)]
pub struct CopyFormat {
    pub layout: Layout,
    pub header: Header,
    pub delimiter: u8,
    pub null: String,
    pub quote: u8,
    pub escape: u8,
}

impl CopyFormat {
    /// With PostgreSQL's defaults.
    pub fn new(layout: Layout) -> Self {
        let (delimiter, null) = if layout == Layout::Csv { (b',', "") } else { (b'\t', "\\N") };
        Self { layout, header: Header::None, delimiter, null: null.to_owned(), quote: b'"', escape: b'"' }
    }
}
