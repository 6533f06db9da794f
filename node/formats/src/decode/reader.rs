//! Opens input: detects its compression, format and character encoding, and creates the matching reader.

use std::fs::File;
use std::io::{self, BufReader, Cursor};

use eddyline_api::{Error, Result, TableSpec};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::columnar::ARROW_FILE_MAGIC;
use super::columnar::ColumnarReader;
use super::compression::decompressing;
use super::csv::CsvReader;
use super::debezium::{Events, Unwrapper};
use super::input::{Input, Stream, peek, read_failure};
use super::json::JsonReader;
use super::lines::LineReader;
use super::rows::RowBuilder;
use super::{InputFormat, ReadOptions, Step, text_format};

const SAMPLE_BYTES: u64 = 256 << 10;
/// Unsupported formats that get a helpful error, as `(offset, magic bytes, description)`.
const OTHER_MAGICS: [(usize, &[u8], &str); 7] = [
    (257, b"ustar\0", "a tar archive"),
    (257, b"ustar  \0", "a tar archive"),
    (0, b"PK\x03\x04", "a ZIP archive or an Excel workbook"),
    (0, b"\xD0\xCF\x11\xE0", "an Excel workbook"),
    (0, b"\xFD7zXZ", "compressed with xz"),
    (0, b"BZh91AY", "compressed with bzip2"),
    (0, b"\x04\x22\x4D\x18", "compressed with lz4"),
];

pub enum Reader {
    Csv(CsvReader),
    Json(JsonReader),
    Lines(LineReader),
    Columnar(ColumnarReader),
}

/// Returns a file in which a reader can seek. An uncompressed `file` is returned as it is. For a compressed one,
/// `content` must yield the decompressed bytes, which are copied to a temporary file.
fn seekable(file: File, is_compressed: bool, mut content: Stream) -> Result<File> {
    if !is_compressed {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile().map_err(read_failure)?;
    io::copy(&mut content, &mut copy).map_err(read_failure)?;
    Ok(copy)
}

impl Reader {
    pub fn open(source: Input, options: &ReadOptions, spec: Option<&TableSpec>, max_bytes: u64) -> Result<Self> {
        options.check()?;
        let (stream, is_compressed) = match &source {
            Input::Bytes(bytes) => (Box::new(Cursor::new(bytes.clone())) as Stream, false),
            Input::File(file) => decompressing(Box::new(file.try_clone().map_err(read_failure)?))?,
        };
        let (start, stream) = peek(stream, 512)?;
        let has_at = |offset: usize, magic: &[u8]| start.get(offset..).is_some_and(|rest| rest.starts_with(magic));
        if let Some((.., kind)) = OTHER_MAGICS.iter().find(|(offset, magic, _)| has_at(*offset, magic)) {
            return Err(Error::invalid_request(format!("the input is {kind}; unpack it, or save it as CSV")));
        }
        let is_arrow_file = start.starts_with(ARROW_FILE_MAGIC);
        let is_arrow = is_arrow_file || start.starts_with(&[0xFF; 4]);
        let is_parquet = start.starts_with(b"PAR1") && start.get(4).is_some_and(u8::is_ascii_control);
        let sniffed = is_arrow.then_some(InputFormat::Arrow).or(is_parquet.then_some(InputFormat::Parquet));
        let columnar = match (options.format.or(sniffed), source) {
            (Some(InputFormat::Arrow), _) if !is_arrow_file => ColumnarReader::arrow_stream(stream, max_bytes),
            (Some(InputFormat::Arrow), Input::Bytes(bytes)) => ColumnarReader::arrow_file(bytes, max_bytes),
            (Some(InputFormat::Arrow), Input::File(file)) => {
                ColumnarReader::arrow_file(seekable(file, is_compressed, stream)?, max_bytes)
            }
            (Some(InputFormat::Parquet), Input::Bytes(bytes)) => ColumnarReader::parquet(bytes, max_bytes),
            (Some(InputFormat::Parquet), Input::File(file)) => {
                ColumnarReader::parquet(seekable(file, is_compressed, stream)?, u64::MAX)
            }
            _ => return Self::open_text(stream, &start, options, spec, max_bytes),
        };
        columnar.map(Self::Columnar)
    }

    fn open_text(
        stream: Stream,
        start: &[u8],
        options: &ReadOptions,
        spec: Option<&TableSpec>,
        max_bytes: u64,
    ) -> Result<Self> {
        // UTF-8 is not passed through the transcoder, which would turn an invalid byte into a replacement character.
        // Such a byte must be an error.
        let encoding = Encoding::for_bom(start).map(|(marked, _)| marked).or(options.encoding);
        let encoding = encoding.filter(|encoding| *encoding != UTF_8);
        let mut builder = DecodeReaderBytesBuilder::new();
        let stream = builder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(stream);
        let (start, stream) = peek(Box::new(stream), SAMPLE_BYTES)?;
        // UTF-16 without a byte order mark can be valid UTF-8, and would be misread silently.
        if options.encoding.is_none() && is_unmarked_utf16(&start) {
            return Err(Error::invalid_request(
                "the first line has NUL bytes; if it is UTF-16, name its encoding, as in encoding=utf-16le",
            ));
        }
        let input = Box::new(BufReader::with_capacity(64 << 10, stream));
        let format = match options.format {
            Some(format) => format,
            None => text_format::detect(&start, spec.is_none() && options.header.is_none())?,
        };
        match format {
            InputFormat::Csv => CsvReader::new(input, &start, options, spec, max_bytes).map(Self::Csv),
            InputFormat::Lines => LineReader::new(input, &start, options, spec, max_bytes).map(Self::Lines),
            _ => Ok(Self::Json(JsonReader::new(input, &start, format == InputFormat::Ndjson, max_bytes))),
        }
    }

    /// Feeds rows to the builder until it holds about `batch_bytes`.
    pub fn fill(
        &mut self,
        builder: &mut RowBuilder,
        mut events: Option<&mut Events>,
        batch_bytes: u64,
    ) -> Result<Step> {
        let mut filled = Step::End;
        while builder.bytes() < batch_bytes {
            let step = match self {
                Self::Csv(reader) => reader.read_row(builder)?,
                Self::Json(reader) => match events.as_deref_mut() {
                    Some(events) => reader.read_row(&mut Unwrapper { events, builder, fault: None })?,
                    None => reader.read_row(builder)?,
                },
                Self::Lines(reader) => reader.read_row(builder)?,
                Self::Columnar(reader) => return reader.fill(builder, batch_bytes),
            };
            if step == Step::End {
                break;
            }
            filled = Step::Read;
        }
        Ok(filled)
    }
}

/// Whether the text looks like UTF-16 without a byte order mark. In UTF-16 every ASCII character has a NUL byte, so
/// this looks for one in the first four bytes and around the first line feed.
fn is_unmarked_utf16(start: &[u8]) -> bool {
    let line_end = start.iter().position(|byte| *byte == b'\n').unwrap_or(start.len());
    start.iter().take(4).chain(start.iter().skip(line_end.saturating_sub(1)).take(3)).any(|byte| *byte == 0)
}
