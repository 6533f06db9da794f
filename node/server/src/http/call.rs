//! One request, checked: its caller, its parameters and its body.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{RawPathParams, Request};
use axum::http::HeaderName;
use axum::http::header::CONTENT_LENGTH;
use axum::http::request::Parts;
use bytes::Bytes;
use eddyline_api::{Error, Result, check_stream_name, check_table_name, from_json};
use eddyline_ingest::Reservation;
use futures::StreamExt;
use serde::de::DeserializeOwned;

use super::operations::{Access, Operation};
use crate::access::{Caller, check_not_cross_site, presents, unauthenticated};
use crate::node::Node;

const MAX_JSON_BYTES: u64 = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);
/// What a request costs beside its body, so that the budget also bounds their number.
const REQUEST_BYTES: u64 = 4 << 10;

pub struct Call {
    pub node: Arc<Node>,
    pub caller: Caller,
    pub head: Parts,
    /// From the path and the query string.
    values: HashMap<String, String>,
    body: Unread,
}

/// The rest of a body. A client that is still sending would see a broken connection instead of our refusal, so
/// what nobody reads is discarded.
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
    pub fn new(node: Arc<Node>, operation: &Operation, path: Result<RawPathParams>, request: Request) -> Result<Self> {
        let (head, body) = request.into_parts();
        let body = Unread(Some(body.into_data_stream()).into());
        let values = path?.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut call = Self { node, caller: Caller::default(), head, values, body };
        call.authorize(operation.access)?;
        call.value("table").map(check_table_name).transpose()?;
        call.value("stream").map(check_stream_name).transpose()?;

        let query = call.head.uri.query().unwrap_or_default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let fault = if !operation.parameters.iter().any(|(known, _)| *known == name) {
                let known: Vec<_> = operation.parameters.iter().map(|(name, _)| *name).collect();
                format!("is unknown; this route takes [{}]", known.join(", "))
            } else if value.contains('\u{fffd}') && !query.to_ascii_uppercase().contains("%EF%BF%BD") {
                "is not UTF-8".to_owned()
            } else if call.values.insert(name.to_string(), value.into_owned()).is_some() {
                "is given twice".to_owned()
            } else {
                continue;
            };
            return Err(Error::invalid_request(format!("the parameter {name:?} {fault}")));
        }
        Ok(call)
    }

    fn authorize(&mut self, access: Access) -> Result<()> {
        let (node, headers) = (&self.node, &self.head.headers);
        let needed = match access {
            Access::Anyone => return Ok(()),
            Access::Nodes => return presents(headers, &node.secret).then_some(()).ok_or_else(unauthenticated),
            Access::Users(needed) => needed,
        };
        let own_host = node.flags.advertise.as_ref().and_then(|url| url.host_str()).unwrap_or_default();
        check_not_cross_site(headers, (node.tokens.is_none() && !node.flags.no_auth).then_some(own_host))?;
        if let Some(tokens) = &node.tokens {
            self.caller = tokens.get().caller(headers)?;
        }
        self.caller.check(needed, self.value("table"))
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// `expected` says what a valid value is.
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

    /// A body that is not rows.
    pub async fn small_body(&self) -> Result<Bytes> {
        self.read(MAX_JSON_BYTES, |_| Ok(())).await
    }

    pub async fn json<T: DeserializeOwned>(&self) -> Result<T> {
        parse_json(&self.small_body().await?)
    }

    /// A body of rows, with the memory that it takes from the node's budget.
    pub async fn rows_body(&self) -> Result<(Bytes, Reservation)> {
        let mut reservation = self.node.append_memory.reservation();
        let bytes =
            self.read(self.node.flags.max_body_bytes, |bytes| reservation.resize(REQUEST_BYTES + bytes)).await?;
        Ok((bytes, reservation))
    }

    async fn read(&self, limit: u64, mut admit: impl FnMut(u64) -> Result<()>) -> Result<Bytes> {
        let declared = self.header(CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0);
        let check = |bytes: u64| match bytes > limit {
            true => Err(Error::too_large("the body's size in bytes", limit, "send less at a time")),
            false => Ok(()),
        };
        check(declared)?;
        // Bytes count once they have come, or clients that only announce large bodies would take all the room.
        admit(0)?;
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
            let chunk = chunk.map_err(|error| Error::invalid_request(format!("the body was cut off: {error}")))?;
            let length = (bytes.len() + chunk.len()) as u64;
            check(length).and_then(|()| admit(length))?;
            bytes.extend_from_slice(&chunk);
        }
    }
}

/// An empty body is an empty object.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    from_json(if body.trim_ascii().is_empty() { b"{}" } else { body })
}
