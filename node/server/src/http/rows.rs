//! Routes that write to a stream.

use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::Response;
use eddyline_api::wire::{FlushRequest, Format};
use eddyline_api::{Error, Result};
use eddyline_ingest::input::{Compression, ReadOptions};
use eddyline_ingest::{AppendOptions, Body};

use super::Call;
use super::call::parse_json;
use super::forward::answer_or_forward;

pub async fn append(call: Call) -> Result<Response> {
    let body = body(&call).await?;
    answer_or_forward(&call, call.node.streams.append(call.table(), &body).await?, &body.bytes).await
}

pub async fn append_to_stream(call: Call) -> Result<Response> {
    let options = AppendOptions {
        offset: call.parsed("offset", "a whole number, 0 or more")?,
        checkpoint: call.value("checkpoint").map(str::to_owned),
        pipelined: call.parsed("pipelined", "true or false")?.unwrap_or(false),
    };
    let body = body(&call).await?;
    let routed = call.node.streams.append_to(call.table(), call.stream(), body.clone(), options).await?;
    answer_or_forward(&call, routed, &body.bytes).await
}

pub async fn flush(call: Call) -> Result<Response> {
    let body = call.small_body().await?;
    let FlushRequest { offset } = parse_json(&body)?;
    answer_or_forward(&call, call.node.streams.flush(call.table(), call.stream(), offset).await?, &body).await
}

pub async fn finalize(call: Call) -> Result<Response> {
    let body = call.small_body().await?;
    if !parse_json::<serde_json::Map<_, _>>(&body)?.is_empty() {
        return Err(Error::invalid_request("finalize takes no body"));
    }
    answer_or_forward(&call, call.node.streams.finalize(call.table(), call.stream()).await?, &body).await
}

async fn body(call: &Call) -> Result<Body> {
    let mut options = ReadOptions::of_format(call.header(CONTENT_TYPE).and_then(Format::from_media_type));
    let parameters =
        call.header(CONTENT_TYPE).unwrap_or_default().split(';').filter_map(|parameter| parameter.split_once('='));
    for (_, charset) in parameters.filter(|(name, _)| name.trim().eq_ignore_ascii_case("charset")) {
        options.set("encoding", charset.trim().trim_matches('"'))?;
    }
    for name in ReadOptions::NAMES {
        call.value(name).map(|value| options.set(name, value)).transpose()?;
    }
    options.compression = Compression::of_content_encoding(call.header(CONTENT_ENCODING).unwrap_or("identity"))?;
    let (bytes, reservation) = call.rows_body().await?;
    Ok(Body::new(bytes, options, reservation))
}
