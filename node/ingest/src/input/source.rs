//! Opening input: its format and its character encoding.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};

use bytes::Bytes;
use eddyline_api::{Error, Result, TableSpec};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::assembler::Assembler;
use super::columnar::ColumnarReader;
use super::compression::decompressing;
use super::csv::CsvReader;
use super::ipc::ARROW_FILE_MAGIC;
use super::json::JsonReader;
use super::lines::LineReader;
use super::{InputFormat, ReadOptions, text_format};

const SAMPLE_BYTES: u64 = 256 << 10;
/// Each with its offset.
const OTHER_MAGICS: [(usize, &[u8], &str); 7] = [
    (257, b"ustar\0", "a tar archive"),
    (257, b"ustar  \0", "a tar archive"),
    (0, b"PK\x03\x04", "a ZIP archive or an Excel workbook"),
    (0, b"\xD0\xCF\x11\xE0", "an Excel workbook"),
    (0, b"\xFD7zXZ", "compressed with xz"),
    (0, b"BZh91AY", "compressed with bzip2"),
    (0, b"\x04\x22\x4D\x18", "compressed with lz4"),
];

pub type Stream = Box<dyn Read + Send>;

pub enum Source {
    /// Already decompressed.
    Bytes(Bytes),
    /// Perhaps compressed with gzip, zstd or framed snappy.
    File(File),
}

pub enum Reader {
    Csv(CsvReader),
    Json(JsonReader),
    Lines(LineReader),
    Columnar(ColumnarReader),
}

pub fn read_failure(error: io::Error) -> Error {
    let fault = if error.kind() == io::ErrorKind::UnexpectedEof { "is cut short" } else { "cannot be read" };
    Error::invalid_request(format!("the input {fault}: {error}"))
}

pub fn row_too_large(limit: u64) -> Error {
    Error::too_large("the size of a row", limit, "look for a quote or a bracket that is not closed")
}

pub fn not_utf8() -> String {
    "the text is not UTF-8, or is cut inside a character; name its encoding, as in encoding=windows-1252".into()
}

/// The first bytes of `stream`, and the whole of it.
pub fn peek(mut stream: Stream, bytes: u64) -> Result<(Bytes, Stream)> {
    let mut start = Vec::new();
    stream.by_ref().take(bytes).read_to_end(&mut start).map_err(read_failure)?;
    let start = Bytes::from(start);
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

/// A file to seek in: `file` itself, or a copy of its decompressed `content`.
fn seekable(file: File, is_compressed: bool, mut content: Stream) -> Result<File> {
    if !is_compressed {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile().map_err(read_failure)?;
    io::copy(&mut content, &mut copy).map_err(read_failure)?;
    Ok(copy)
}

impl Reader {
    pub fn open(source: Source, options: &ReadOptions, spec: Option<&TableSpec>, max_bytes: u64) -> Result<Self> {
        options.check()?;
        let (stream, is_compressed) = match &source {
            Source::Bytes(bytes) => (Box::new(Cursor::new(bytes.clone())) as Stream, false),
            Source::File(file) => decompressing(Box::new(file.try_clone().map_err(read_failure)?))?,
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
            (Some(InputFormat::Arrow), Source::Bytes(bytes)) => ColumnarReader::arrow_file(bytes, max_bytes),
            (Some(InputFormat::Arrow), Source::File(file)) => {
                ColumnarReader::arrow_file(seekable(file, is_compressed, stream)?, max_bytes)
            }
            (Some(InputFormat::Parquet), Source::Bytes(bytes)) => ColumnarReader::parquet(bytes, max_bytes),
            (Some(InputFormat::Parquet), Source::File(file)) => {
                ColumnarReader::parquet(seekable(file, is_compressed, stream)?, u64::MAX)
            }
            _ => return Self::open_text(&start, stream, options, spec, max_bytes),
        };
        columnar.map(Self::Columnar)
    }

    fn open_text(
        start: &[u8],
        stream: Stream,
        options: &ReadOptions,
        spec: Option<&TableSpec>,
        max_bytes: u64,
    ) -> Result<Self> {
        let unmarked_utf16 = match start {
            [1..=0x7F, 0, _, 0, ..] => Some(UTF_16LE),
            [0, 1..=0x7F, 0, ..] => Some(UTF_16BE),
            _ => None,
        };
        // UTF-8 passes through unchanged, so that a bad byte is an error and not a replacement character.
        let encoding = options.encoding.or(unmarked_utf16).filter(|encoding| *encoding != UTF_8);
        let mut builder = DecodeReaderBytesBuilder::new();
        let stream = builder.encoding(encoding).utf8_passthru(true).strip_bom(true).bom_override(true).build(stream);
        let (start, stream) = peek(Box::new(stream), SAMPLE_BYTES)?;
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

    /// Gives the assembler about `batch_bytes` of rows. Returns false if none were left.
    pub fn fill(&mut self, assembler: &mut Assembler, batch_bytes: u64) -> Result<bool> {
        let mut has_rows = false;
        while assembler.bytes() < batch_bytes {
            let has_row = match self {
                Self::Csv(reader) => reader.read_row(assembler)?,
                Self::Json(reader) => reader.read_row(assembler)?,
                Self::Lines(reader) => reader.read_row(assembler)?,
                Self::Columnar(reader) => return reader.fill(assembler, batch_bytes),
            };
            if !has_row {
                break;
            }
            has_rows = true;
        }
        Ok(has_rows)
    }
}
