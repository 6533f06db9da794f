//! Frames the messages of a connection. pgwire decodes and encodes their contents.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use eddyline_api::{Error, sqlstate};
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::allowance::{Allowance, Held};

/// Drivers prepare a statement again when they get this error of PostgreSQL's, with the name of its routine there.
pub const CHANGED_RESULT: &str = "cached plan must not change result type";
/// As over HTTP, with a little room for the name and the types of a prepared statement.
const MAX_STATEMENT_BYTES: usize = (1 << 20) + (4 << 16);
/// The limit on the messages that hold neither SQL nor values, and on all before the client is authenticated.
pub const MAX_SMALL_BYTES: usize = 10_000;
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 16 << 10;
const WRITE_BYTES: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub enum Received {
    Message(PgWireFrontendMessage),
    /// A piece of a `CopyData`, which may be of any length.
    CopyData(Bytes),
    /// A message of this type was skipped.
    Refused(u8, Error),
}

/// How far the current message has been read.
enum Reading {
    Header,
    Body { length: usize, _held: Held },
    CopyData { left: usize },
    Skipped { left: usize, tag: u8, error: Box<Error> },
}

pub struct Wire {
    stream: Box<dyn Stream>,
    input: BytesMut,
    output: BytesMut,
    reading: Reading,
    /// `None` until the client is authenticated.
    pub allowance: Option<Allowance>,
}

pub fn violation(fault: impl std::fmt::Display) -> Error {
    Error::sql(sqlstate::PROTOCOL_VIOLATION, fault)
}

/// A text as the protocol can carry it.
pub fn without_nul(text: &str) -> String {
    text.replace('\0', "\\0")
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, input: BytesMut::new(), output: BytesMut::new(), reading: Reading::Header, allowance: None }
    }

    /// Fails with `InvalidData` if the client has lost track of the messages. Safe to cancel.
    pub async fn receive(&mut self) -> io::Result<Received> {
        loop {
            match self.next()? {
                Some(received) => return Ok(received),
                None => self.fill().await?,
            }
        }
    }

    /// Returns only if the client has gone. Safe to cancel.
    pub async fn closed(&mut self) -> io::Error {
        while self.input.len() < READ_BYTES {
            if let Err(error) = self.fill().await {
                return error;
            }
        }
        std::future::pending().await
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.input.reserve(READ_BYTES);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    fn next(&mut self) -> io::Result<Option<Received>> {
        loop {
            match std::mem::replace(&mut self.reading, Reading::Header) {
                Reading::Header => match self.input.split_first_chunk::<HEADER_BYTES>() {
                    Some((&[tag, length @ ..], _)) => self.reading = self.begin(tag, u32::from_be_bytes(length))?,
                    None => return Ok(None),
                },
                Reading::Body { length, .. } if self.input.len() >= length => {
                    let frame = self.input.split_to(length);
                    if length > WRITE_BYTES {
                        self.input = BytesMut::from(&self.input[..]);
                    }
                    return Ok(Some(decode(frame)));
                }
                Reading::CopyData { left: 0 } => {}
                Reading::CopyData { left } if !self.input.is_empty() => {
                    let piece = self.input.split_to(left.min(self.input.len()));
                    self.reading = Reading::CopyData { left: left - piece.len() };
                    return Ok(Some(Received::CopyData(piece.freeze())));
                }
                Reading::Skipped { left, tag, error } if self.input.len() >= left => {
                    self.input.advance(left);
                    return Ok(Some(Received::Refused(tag, *error)));
                }
                Reading::Skipped { left, tag, error } => {
                    self.reading = Reading::Skipped { left: left - self.input.len(), tag, error };
                    self.input.clear();
                    return Ok(None);
                }
                unfinished => {
                    self.reading = unfinished;
                    return Ok(None);
                }
            }
        }
    }

    /// `length` counts itself, but not the tag.
    fn begin(&mut self, tag: u8, length: u32) -> io::Result<Reading> {
        let length = length as usize + 1;
        let held = match (tag, &self.allowance) {
            _ if length < HEADER_BYTES => None,
            (b'd', Some(_)) => {
                self.input.advance(HEADER_BYTES);
                return Ok(Reading::CopyData { left: length - HEADER_BYTES });
            }
            (b'Q' | b'P', Some(_)) if length > MAX_STATEMENT_BYTES => {
                Some(Err(Error::too_large("the statement's size", 1 << 20, "use parameters, or COPY")))
            }
            (b'Q' | b'P' | b'B', Some(allowance)) if length > MAX_SMALL_BYTES => Some(allowance.hold(length)),
            _ => (length <= MAX_SMALL_BYTES && b"BCDEHPQSXcfp".contains(&tag)).then(|| Ok(Held::default())),
        };
        Ok(
            match held
                .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a message has a wrong type or length"))?
            {
                Ok(held) => {
                    self.input.reserve(length.saturating_sub(self.input.len()));
                    Reading::Body { length, _held: held }
                }
                Err(error) => Reading::Skipped { left: length, tag, error: error.into() },
            },
        )
    }

    /// Queues a message.
    pub fn send(&mut self, message: impl Message) -> io::Result<()> {
        message.encode(&mut self.output).map_err(io::Error::other)
    }

    /// `severity` is `ERROR`, or `FATAL` if the connection is about to close.
    pub fn send_error(&mut self, severity: &str, error: &Error) -> io::Result<()> {
        let message = without_nul(&error.message[..error.message.floor_char_boundary(MAX_SMALL_BYTES)]);
        let state = error.sqlstate();
        let fields = [(b'S', severity), (b'V', severity), (b'C', state.as_str()), (b'M', &message)];
        let routine = (message == CHANGED_RESULT).then_some((b'R', "RevalidateCachedQuery"));
        self.send(ErrorResponse::new(
            fields.into_iter().chain(routine).map(|(field, text)| (field, text.to_owned())).collect(),
        ))
    }

    /// Sends messages that are already encoded. Waits for a slow client, once enough is queued.
    pub async fn send_encoded(&mut self, messages: &[u8]) -> io::Result<()> {
        if self.output.len() + messages.len() < WRITE_BYTES {
            self.output.extend_from_slice(messages);
            return Ok(());
        }
        self.flush().await?;
        self.stream.write_all(messages).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.output).await?;
        self.stream.flush().await
    }
}

fn decode(mut frame: BytesMut) -> Received {
    let tag = frame[0];
    // pgwire would replace the bytes that are not UTF-8, and so change the statement's constants.
    let texts =
        frame[HEADER_BYTES..].split(|byte| *byte == 0).take(if tag == b'P' { 2 } else { usize::from(tag == b'Q') });
    if texts.into_iter().any(|text| str::from_utf8(text).is_err()) {
        return Received::Refused(tag, Error::sql(sqlstate::NOT_UTF8, "the statement is not UTF-8"));
    }
    if tag == b'Q'
        && frame[HEADER_BYTES..].iter().position(|byte| *byte == 0) != frame.len().checked_sub(HEADER_BYTES + 1)
    {
        return Received::Refused(tag, violation("a statement must end at its only NUL"));
    }
    let mut context = DecodeContext::default();
    (context.awaiting_frontend_ssl, context.awaiting_frontend_startup) = (false, false);
    match PgWireFrontendMessage::decode(&mut frame, &context) {
        Ok(Some(message)) => Received::Message(message),
        _ => Received::Refused(tag, violation(format!("a message of the type {:?} is malformed", char::from(tag)))),
    }
}
