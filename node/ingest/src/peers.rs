//! Questions to other stream servers. Each has an answer without them.

use std::time::Duration;

use eddyline_api::{Error, Result, client};
use eddyline_catalog::{Server, StreamletId};
use reqwest::Version;
use reqwest::header::{CONNECTION, UPGRADE};
use serde::{Deserialize, Serialize};

const LENGTH_TIMEOUT: Duration = Duration::from_secs(1);
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(5);
const SEAL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct LogLength {
    /// `None` if the server does not write the log.
    pub entries: Option<u64>,
}

#[derive(Clone)]
pub struct Peers {
    http: reqwest::Client,
    secret: String,
}

impl Peers {
    pub const LENGTH_ROUTE: &str = "/internal/v1/streamlets/{id}/length";
    pub const SEAL_ROUTE: &str = "/internal/v1/streamlets/{id}/seal";
    pub const TASKS_ROUTE: &str = "/internal/v1/tasks";
    /// What a request to `TASKS_ROUTE` upgrades to. Raise its number with any change to what a plan means.
    pub const TASKS_PROTOCOL: &str = "eddyline-tasks/2";

    pub fn new(http: reqwest::Client, secret: String) -> Self {
        Self { http, secret }
    }

    /// A connection on which the server at `url` takes the tasks of distributed queries.
    pub async fn open_tunnel(&self, url: &str) -> Result<reqwest::Upgraded> {
        let request = self.http.get(format!("{url}{}", Self::TASKS_ROUTE)).bearer_auth(&self.secret);
        let sending = request
            .version(Version::HTTP_11)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, Self::TASKS_PROTOCOL)
            .send();
        let response = tokio::time::timeout(TUNNEL_TIMEOUT, sending)
            .await
            .map_err(|_| Error::unavailable(format!("{url} is silent")))?;
        response
            .map_err(client::transport_error)?
            .upgrade()
            .await
            .map_err(|_| Error::unavailable(format!("{url} takes no tasks of this release")))
    }

    pub(crate) async fn log_length(&self, owner: &Server, streamlet: StreamletId) -> Option<u64> {
        let request = self.http.get(url(owner, Self::LENGTH_ROUTE, streamlet)).timeout(LENGTH_TIMEOUT);
        let response = client::send(request.bearer_auth(&self.secret)).await;
        let response = response.inspect_err(|error| tracing::debug!(%error, "a log's owner is silent")).ok()?;
        client::parse::<LogLength>(response).await.ok()?.entries
    }

    pub(crate) async fn ask_to_seal(&self, owner: &Server, streamlet: StreamletId) {
        let request = self.http.post(url(owner, Self::SEAL_ROUTE, streamlet)).timeout(SEAL_TIMEOUT);
        if let Err(error) = client::send(request.bearer_auth(&self.secret)).await {
            tracing::info!(streamlet = streamlet.0, %error, "a log's owner did not seal it");
        }
    }
}

fn url(server: &Server, route: &str, streamlet: StreamletId) -> String {
    format!("{}{}", server.url, route.replace("{id}", &streamlet.to_string()))
}
