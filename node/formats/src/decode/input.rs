//! Input sources, and the errors that all readers share.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Read};

use bytes::Bytes;
use eddyline_api::{Error, Result};

pub type Stream = Box<dyn Read + Send>;

pub enum Input {
    /// Already decompressed.
    Bytes(Bytes),
    /// Possibly compressed with gzip, zstd or framed snappy.
    File(File),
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

/// Returns the first `bytes` bytes of `stream`, and a stream that still yields all of it.
pub fn peek(mut stream: Stream, bytes: u64) -> Result<(Bytes, Stream)> {
    let mut start = Vec::new();
    stream.by_ref().take(bytes).read_to_end(&mut start).map_err(read_failure)?;
    let start = Bytes::from(start);
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

/// Appends a line with its `end` to `line`, and returns its length. That is 0 after the last line, and above
/// `max_bytes` for a line that is too long, which may be cut short.
pub fn read_line(input: &mut impl BufRead, end: u8, max_bytes: u64, line: &mut Vec<u8>) -> Result<usize> {
    // The standard library searches a word at a time, which is several times slower.
    let buffered = input.fill_buf().map_err(read_failure)?;
    let Some(last) = memchr::memchr(end, buffered) else {
        return input.take(max_bytes.saturating_add(1)).read_until(end, line).map_err(read_failure);
    };
    line.extend_from_slice(&buffered[..=last]);
    input.consume(last + 1);
    Ok(last + 1)
}
