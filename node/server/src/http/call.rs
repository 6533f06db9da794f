//! A validated request: its authenticated caller, its parameters and its body.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{RawPathParams, Request};
use axum::http::HeaderName;
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH};
use axum::http::request::Parts;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use eddyline_api::{Error, Result, check_stream_name, check_table_name, from_json};
use eddyline_formats::decode::{Body, Compression, ReadOptions};
use eddyline_service::{Caller, Peer, QueryId, Reservation, Service};
use futures::StreamExt;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::browser::check_not_cross_site;
use super::{Access, HttpState, Protocol};

const MAX_JSON_BYTES: u64 = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Call {
    pub service: Arc<Service>,
    pub caller: Caller,
    /// The id for the query that this call runs, if it runs one.
    pub query_id: QueryId,
    pub head: Parts,
    /// The parameters from the path and the query string.
    values: HashMap<String, String>,
    body: Unread,
}

/// The part of a request body that has not been read yet. Dropping an `Unread` reads that part and discards it.
/// Otherwise a client that is still sending would see a broken connection instead of the error reply.
struct Unread(parking_lot::Mutex<Option<BodyDataStream>>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(body) = self.0.get_mut().take().filter(|body| !axum::body::HttpBody::is_end_stream(body)) {
            tokio::spawn(tokio::time::timeout(
                DISCARD_TIMEOUT,
                body.take_while(|chunk| std::future::ready(chunk.is_ok())).count(),
            ));
        }
    }
}

impl Call {
    /// Checks that the caller has `access`, before any of the body is read. `parameters` lists the query parameters
    /// that the route accepts.
    pub fn new(
        state: HttpState,
        query_id: QueryId,
        (access, protocol): (Access, Protocol),
        parameters: &[(&str, &str)],
        path: Result<RawPathParams>,
        request: Request,
    ) -> Result<Self> {
        let (head, body) = request.into_parts();
        let body = Unread(Some(body.into_data_stream()).into());
        let values = path?.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut call = Self { service: state.service, caller: Caller::default(), query_id, head, values, body };
        match access {
            Access::Anyone => {}
            Access::Nodes => drop(call.peer()?),
            Access::Users(_) | Access::ReadersAndWriters => {
                check_not_cross_site(&call.head.headers, state.only_host.as_deref())?;
                let basic = call.basic_token().filter(|_| protocol != Protocol::Eddyline);
                call.caller = call.service.authenticate(call.credentials("bearer").or(basic.as_deref()))?;
                match access {
                    Access::Users(needed) => call.caller.check(needed, call.value("table"))?,
                    _ => call.caller.check_may_use(call.value("table"))?,
                }
            }
        }
        call.value("table").map(check_table_name).transpose()?;
        call.value("stream").map(check_stream_name).transpose()?;

        let query = call.head.uri.query().filter(|_| protocol == Protocol::Eddyline).unwrap_or_default();
        percent_decode_str(query).decode_utf8().map_err(|_| Error::invalid_request("a parameter is not UTF-8"))?;
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let fault = if !parameters.iter().any(|(known, _)| *known == name) {
                let known: Vec<_> = parameters.iter().map(|(name, _)| *name).collect();
                format!("is unknown; this route takes [{}]", known.join(", "))
            } else if call.values.insert(name.to_string(), value.into_owned()).is_some() {
                "is given twice".to_owned()
            } else {
                continue;
            };
            return Err(Error::invalid_request(format!("the parameter {name:?} {fault}")));
        }
        Ok(call)
    }

    /// Authenticates the caller as another node of the cluster.
    pub fn peer(&self) -> Result<Peer> {
        self.service.authenticate_peer(self.credentials("bearer"))
    }

    fn credentials(&self, scheme: &str) -> Option<&str> {
        let (sent, credentials) = self.header(AUTHORIZATION)?.split_once(' ')?;
        sent.eq_ignore_ascii_case(scheme).then(|| credentials.trim())
    }

    /// The token is the password, and the user's name is ignored.
    fn basic_token(&self) -> Option<String> {
        let pair = String::from_utf8(STANDARD.decode(self.credentials("basic")?).ok()?).ok()?;
        Some(pair.split_once(':')?.1.to_owned())
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Parses the parameter `name`, if it is present. `expected` describes a valid value, for the error message.
    pub fn parsed<T: std::str::FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse = |value: &str| {
            value.parse().map_err(|_| Error::invalid_request(format!("{name} takes {expected}, not {value:?}")))
        };
        self.value(name).map(parse).transpose()
    }

    pub fn table(&self) -> &str {
        self.value("table").unwrap_or_default()
    }

    pub fn stream(&self) -> &str {
        self.value("stream").unwrap_or_default()
    }

    pub fn header(&self, name: impl Into<HeaderName>) -> Option<&str> {
        self.head.headers.get(name.into())?.to_str().ok()
    }

    /// Reads a body of at most `MAX_JSON_BYTES`, without charging it to the memory budget for appends.
    pub async fn small_body(&self) -> Result<Bytes> {
        self.read(MAX_JSON_BYTES, |_| Ok(())).await
    }

    pub async fn json<T: DeserializeOwned>(&self) -> Result<T> {
        parse_json(&self.small_body().await?)
    }

    /// Reads a body of at most `limit` bytes, and grows the reservation `memory` to cover the bytes as they arrive.
    pub async fn rows_body(&self, limit: u64, memory: &mut Reservation) -> Result<Bytes> {
        self.read(limit, |bytes| memory.cover_body(bytes)).await
    }

    /// Like [`Self::rows_body`] with the node's limit, and also decompresses the body.
    pub async fn plain_body(&self, mut memory: Reservation) -> Result<(Bytes, Reservation)> {
        let (mut options, max_bytes) = (ReadOptions::default(), self.service.config().max_body_bytes);
        options.compression = self.compression()?;
        let body = Body { bytes: self.rows_body(max_bytes, &mut memory).await?, options, max_bytes };
        let sent = memory.bytes();
        let decompress = move || Ok((body.decompressed(&mut |bytes| memory.resize(sent + bytes))?, memory));
        tokio::task::spawn_blocking(decompress).await?
    }

    pub fn compression(&self) -> Result<Compression> {
        Compression::of_content_encoding(self.header(CONTENT_ENCODING).unwrap_or("identity"))
    }

    async fn read(&self, limit: u64, mut admit: impl FnMut(u64) -> Result<()>) -> Result<Bytes> {
        let declared = self.header(CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0);
        let check = |bytes: u64| match bytes > limit {
            true => Err(Error::too_large("the body's size in bytes", limit, "send less at a time")),
            false => Ok(()),
        };
        check(declared)?;
        // Allocate little up front, and call `admit` only for bytes that have arrived. Otherwise clients could use up
        // the memory for appends just by declaring a large `Content-Length`.
        let mut bytes = Vec::with_capacity(declared.min(MAX_JSON_BYTES) as usize);
        let deadline = tokio::time::Instant::now() + BODY_TIMEOUT;
        loop {
            let next = std::future::poll_fn(|context| {
                self.body.0.lock().as_mut().map_or(None.into(), |body| body.poll_next_unpin(context))
            });
            let next = tokio::time::timeout_at(deadline, next).await;
            let Some(chunk) = next.map_err(|_| Error::unavailable("the body took too long to arrive; retry"))? else {
                self.body.0.lock().take();
                return Ok(bytes.into());
            };
            let chunk = chunk.map_err(|error| Error::unavailable(format!("the body was cut off: {error}; retry")))?;
            let length = (bytes.len() + chunk.len()) as u64;
            check(length).and_then(|()| admit(length))?;
            bytes.extend_from_slice(&chunk);
        }
    }
}

/// Treats an empty body as `{}`.
fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    from_json(if body.trim_ascii().is_empty() { b"{}" } else { body })
}
