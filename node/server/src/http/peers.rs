//! Node-to-node requests over HTTP: the client and the handlers. The bearer token is the cluster's secret.

use async_trait::async_trait;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{StatusCode, Version};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eddyline_api::client::{self, http_client, transport_error};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_service::{PeerRequest, StreamletId, Transport, Tunnel};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::call::Call;
use super::json;

pub const LENGTH_ROUTE: &str = "/internal/v1/streamlets/{id}/length";
pub const ENTRIES_ROUTE: &str = "/internal/v1/streamlets/{id}/entries/{first}/{end}";
pub const SEAL_ROUTE: &str = "/internal/v1/streamlets/{id}/seal";
pub const WRITE_ROUTE: &str = "/internal/v1/writes";
pub const QUERIES_ROUTE: &str = "/internal/v1/queries";
pub const QUERY_ROUTE: &str = "/internal/v1/queries/{id}";
pub const WRITER_ROUTE: &str = "/internal/v1/tables/{table}/writer";
pub const TASKS_ROUTE: &str = "/internal/v1/tasks";
/// The protocol that a request to `TASKS_ROUTE` upgrades to, which carries the tasks of distributed queries. Raise the
/// version whenever the meaning of a serialized plan changes, so that servers refuse plans that they would misread.
const TASKS_PROTOCOL: &str = "eddyline-tasks/3";

pub struct HttpTransport(reqwest::Client);

impl HttpTransport {
    pub fn new(trusted_pem: Option<&[u8]>, peer_name: Option<&str>) -> anyhow::Result<Self> {
        Ok(Self(http_client(trusted_pem, peer_name)?.no_proxy().build()?))
    }
}

#[async_trait]
impl Transport for HttpTransport {
    async fn send(&self, url: &str, secret: &str, request: PeerRequest) -> Result<Bytes> {
        let of_streamlet = |route: &str, id: StreamletId| format!("{url}{}", route.replace("{id}", &id.to_string()));
        let request = match request {
            PeerRequest::LogLength(id) => self.0.get(of_streamlet(LENGTH_ROUTE, id)),
            PeerRequest::LogEntries(id, numbers) => {
                let route = ENTRIES_ROUTE.replace("{first}/{end}", &format!("{}/{}", numbers.start, numbers.end));
                self.0.get(of_streamlet(&route, id))
            }
            PeerRequest::Seal(id) => self.0.post(of_streamlet(SEAL_ROUTE, id)),
            PeerRequest::Write(message) => self.0.post(format!("{url}{WRITE_ROUTE}")).body(message),
            PeerRequest::Queries => self.0.get(format!("{url}{QUERIES_ROUTE}")),
            PeerRequest::Kill(id) => self.0.delete(format!("{url}{}", QUERY_ROUTE.replace("{id}", &id))),
            PeerRequest::FindWriter { table, stream } => {
                self.0.get(format!("{url}{}", WRITER_ROUTE.replace("{table}", &table))).query(&[("stream", stream)])
            }
        };
        // `route_not_found` or `unauthenticated` from a peer means that the peer is misconfigured. The user would take
        // either code for a fault in their own request, so report `unavailable` instead.
        let response = client::send(request.bearer_auth(secret)).await.map_err(|error| match error.code {
            ErrorCode::RouteNotFound | ErrorCode::Unauthenticated => {
                Error::unavailable(format!("{url} is not a stream server of this cluster and release; retry"))
            }
            _ => error,
        });
        response?.bytes().await.map_err(transport_error)
    }

    async fn open_tunnel(&self, url: &str, secret: &str) -> Result<Box<dyn Tunnel>> {
        let request = self.0.get(format!("{url}{TASKS_ROUTE}")).bearer_auth(secret).version(Version::HTTP_11);
        let response = request.header(CONNECTION, "upgrade").header(UPGRADE, TASKS_PROTOCOL).send().await;
        let tunnel = response.map_err(transport_error)?.upgrade().await;
        Ok(Box::new(tunnel.map_err(|_| Error::unavailable(format!("{url} takes no tasks of this release")))?))
    }
}

fn streamlet(call: &Call) -> Result<StreamletId> {
    Ok(StreamletId(call.parsed("id", "a number")?.unwrap_or_default()))
}

pub async fn log_length(call: Call) -> Result<Response> {
    json(call.peer()?.answer(PeerRequest::LogLength(streamlet(&call)?)).await?)
}

pub async fn log_entries(call: Call) -> Result<Response> {
    let number = |name| call.parsed(name, "a number").map(Option::unwrap_or_default);
    json(call.peer()?.answer(PeerRequest::LogEntries(streamlet(&call)?, number("first")?..number("end")?)).await?)
}

pub async fn seal_log(call: Call) -> Result<Response> {
    json(call.peer()?.answer(PeerRequest::Seal(streamlet(&call)?)).await?)
}

pub async fn write(call: Call) -> Result<Response> {
    let peer = call.peer()?;
    let mut memory = peer.admit_write()?;
    // Read with no size limit (`u64::MAX`), because the server that forwarded this write has already checked its size.
    // The memory budget for appends still applies.
    let message = call.rows_body(u64::MAX, &mut memory).await?;
    json(peer.answer(PeerRequest::Write(message)).await?)
}

pub async fn queries(call: Call) -> Result<Response> {
    json(call.peer()?.answer(PeerRequest::Queries).await?)
}

pub async fn kill(call: Call) -> Result<Response> {
    json(call.peer()?.answer(PeerRequest::Kill(call.value("id").unwrap_or_default().to_owned())).await?)
}

pub async fn find_writer(call: Call) -> Result<Response> {
    let (table, stream) = (call.table().to_owned(), call.value("stream").map(str::to_owned));
    json(call.peer()?.answer(PeerRequest::FindWriter { table, stream }).await?)
}

pub async fn run_tasks(mut call: Call) -> Result<Response> {
    let upgrade = call.head.extensions.remove::<OnUpgrade>().filter(|_| call.header(UPGRADE) == Some(TASKS_PROTOCOL));
    let upgrade = upgrade.ok_or_else(|| Error::invalid_request(format!("this node speaks {TASKS_PROTOCOL}")))?;
    call.peer()?.serve_tasks(async { upgrade.await.ok().map(TokioIo::new) });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TASKS_PROTOCOL)]).into_response())
}
