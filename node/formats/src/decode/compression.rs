//! Decompresses input. gzip, zstd and framed snappy are detected by magic bytes; other codecs must be declared.

use std::fmt::Display;
use std::io::{Cursor, Read};

use bytes::Bytes;
use eddyline_api::{Error, Result};

use super::input::{Stream, peek, read_failure};

const GZIP_MAGIC: &[u8] = &[0x1F, 0x8B];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xB5, 0x2F, 0xFD];
const SNAPPY_FRAMES_MAGIC: &[u8] = b"\xFF\x06\0\0sNaPpY";

/// A body's compression, according to its `Content-Encoding`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compression {
    /// Detect the codec, if any, from the magic bytes.
    #[default]
    Detect,
    /// Deflate in a zlib wrapper, as RFC 9110 defines `deflate`.
    Deflate,
    /// Either the framed format or one raw block.
    Snappy,
}

impl Compression {
    pub fn of_content_encoding(encoding: &str) -> Result<Self> {
        match encoding.to_ascii_lowercase().as_str() {
            "identity" | "gzip" | "x-gzip" | "zstd" | "x-snappy-framed" => Ok(Self::Detect),
            "deflate" => Ok(Self::Deflate),
            "snappy" => Ok(Self::Snappy),
            _ => Err(Error::invalid_request(format!(
                "Content-Encoding takes gzip, zstd, deflate or snappy, not {encoding:?}"
            ))),
        }
    }
}

/// Wraps `stream` in the decompressor that its magic bytes call for, if any. Also returns whether it was compressed.
pub fn decompressing(stream: Stream) -> Result<(Stream, bool)> {
    let (start, stream) = peek(stream, SNAPPY_FRAMES_MAGIC.len() as u64)?;
    let plain: Stream = if start.starts_with(GZIP_MAGIC) {
        Box::new(flate2::read::MultiGzDecoder::new(stream))
    } else if start.starts_with(ZSTD_MAGIC) {
        Box::new(zstd::Decoder::new(stream).map_err(read_failure)?)
    } else if start.starts_with(SNAPPY_FRAMES_MAGIC) {
        Box::new(snap::read::FrameDecoder::new(stream))
    } else {
        return Ok((stream, false));
    };
    Ok((plain, true))
}

/// Decompresses `body`. `admit` is called with the output size as it grows, and can abort by returning an error.
pub fn decompress(body: Bytes, declared: Compression, mut admit: impl FnMut(u64) -> Result<()>) -> Result<Bytes> {
    match declared {
        Compression::Deflate => {
            let mut decoder = flate2::bufread::ZlibDecoder::new(&body[..]);
            let plain = read_all(&mut decoder, not_deflate, admit)?;
            if decoder.get_ref().is_empty() { Ok(plain) } else { Err(not_deflate("bytes follow its end")) }
        }
        Compression::Snappy if !body.starts_with(SNAPPY_FRAMES_MAGIC) => {
            admit(snap::raw::decompress_len(&body).map_err(not_snappy)? as u64)?;
            snap::raw::Decoder::new().decompress_vec(&body).map(Bytes::from).map_err(not_snappy)
        }
        Compression::Snappy | Compression::Detect => match decompressing(Box::new(Cursor::new(body.clone())))? {
            (mut stream, true) => read_all(&mut stream, read_failure, admit),
            (_, false) => Ok(body),
        },
    }
}

fn read_all(
    stream: &mut impl Read,
    failure: impl Fn(std::io::Error) -> Error,
    mut admit: impl FnMut(u64) -> Result<()>,
) -> Result<Bytes> {
    let mut plain = Vec::new();
    while stream.by_ref().take(1 << 20).read_to_end(&mut plain).map_err(&failure)? > 0 {
        admit(plain.len() as u64)?;
    }
    Ok(plain.into())
}

fn not_deflate(fault: impl Display) -> Error {
    Error::invalid_request(format!("the body is not deflate in a zlib wrapper, as Content-Encoding says: {fault}"))
}

fn not_snappy(fault: snap::Error) -> Error {
    Error::invalid_request(format!("the body is not snappy, as Content-Encoding says: {fault}"))
}
