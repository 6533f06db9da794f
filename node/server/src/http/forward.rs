//! Passing a request on to its stream's owner, with the caller's own token.

use std::time::Duration;

use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eddyline_api::client::transport_error;
use eddyline_api::wire::OWNER_HEADER;
use eddyline_api::{Error, Result};
use eddyline_catalog::Server;
use eddyline_ingest::Routed;
use serde::Serialize;

use super::Call;

const HOPS_HEADER: HeaderName = HeaderName::from_static("eddyline-hops");
/// The second is for an owner that has just handed the stream over.
const MAX_HOPS: u8 = 2;
const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn answer_or_forward(call: &Call, routed: Routed<impl Serialize>, body: &Bytes) -> Result<Response> {
    let owner = match routed {
        Routed::Done(reply) => {
            return Ok(([(OWNER_HEADER, &call.node.membership.url)], axum::Json(reply)).into_response());
        }
        Routed::Elsewhere(owner) => owner,
    };
    let membership = &call.node.membership;
    // An owner that is paused never answers, and its streams have moved by the time it counts as gone.
    let gone = async {
        tokio::time::sleep(membership.beat_interval()).await;
        while !membership.is_gone(owner.id).await {
            tokio::time::sleep(membership.beat_interval() / 4).await;
        }
    };
    tokio::select! {
        outcome = forward(call, &owner, body.clone()) => outcome,
        () = gone => Err(Error::unavailable(format!("the stream's server {} fell silent; retry", owner.url))),
    }
}

async fn forward(call: &Call, owner: &Server, body: Bytes) -> Result<Response> {
    let hops = call.header(HOPS_HEADER).and_then(|hops| hops.parse::<u8>().ok()).unwrap_or(0);
    if hops >= MAX_HOPS {
        return Err(Error::unavailable("the stream is moving between servers; retry"));
    }
    let path = call.head.uri.path_and_query().map_or("", |path| path.as_str());
    let request = (call.node.http.post(format!("{}{path}", owner.url)))
        .headers(only(&call.head.headers, &[AUTHORIZATION, CONTENT_TYPE, CONTENT_ENCODING]))
        .header(HOPS_HEADER, u16::from(hops + 1));
    let response = request.timeout(TIMEOUT).body(body).send().await.map_err(transport_error)?;
    let headers = only(response.headers(), &[CONTENT_TYPE, RETRY_AFTER, HeaderName::from_static(OWNER_HEADER)]);
    Ok((response.status(), headers, response.bytes().await.map_err(transport_error)?).into_response())
}

fn only(headers: &HeaderMap, names: &[HeaderName]) -> HeaderMap {
    names.iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}
