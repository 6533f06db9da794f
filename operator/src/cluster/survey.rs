//! Asks each ready server for its settings, its health and its canary's figures.

use std::time::Duration;

use eddyline_api::canary::CanaryReply;
use eddyline_api::client::Client;
use eddyline_api::wire::{HealthReply, SettingsReply};
use eddyline_api::{ErrorCode, Result};
use eddyline_crds::cluster::ClusterSpec;
use futures::future::{OptionFuture, join_all};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use super::{PROBE_TIMEOUT, Role, pods};
use crate::nodes;

/// A node gives its catalog and its store 5 s.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(7);

pub struct Survey<'a> {
    pub servers: Vec<Answers<'a>>,
}

/// Each answer is `None` if the server gave none.
pub struct Answers<'a> {
    pub pod: &'a Pod,
    pub settings: Option<SettingsReply>,
    pub health: Option<HealthReply>,
    pub canary: Option<CanaryReply>,
    refuses_token: bool,
}

impl<'a> Survey<'a> {
    pub async fn of(pods: &'a [Pod], spec: &ClusterSpec, client: Option<&Client>, has_canary: bool) -> Self {
        let ask = |pod: &'a Pod| {
            let address = pods::ready_address(pod).filter(|_| pods::role(pod).is_some_and(Role::is_server))?;
            Some(Answers::of(pod, client.and_then(|client| client.at(&nodes::url(spec, address)).ok()), has_canary))
        };
        Self { servers: join_all(Vec::from_iter(pods.iter().filter_map(ask))).await }
    }
}

async fn within<T>(limit: Duration, call: Option<impl Future<Output = Result<T>>>) -> Option<Result<T>> {
    timeout(limit, OptionFuture::from(call)).await.ok().flatten()
}

impl<'a> Answers<'a> {
    async fn of(pod: &'a Pod, client: Option<Client>, has_canary: bool) -> Self {
        let client = client.as_ref();
        let (settings, health, canary) = tokio::join!(
            within(PROBE_TIMEOUT, client.map(|client| client.settings(None))),
            within(HEALTH_TIMEOUT, client.map(Client::health)),
            within(PROBE_TIMEOUT, client.filter(|_| has_canary).map(Client::canary)),
        );
        Self {
            pod,
            refuses_token: matches!(&settings, Some(Err(error)) if error.code == ErrorCode::Unauthenticated),
            settings: settings.and_then(Result::ok),
            health: health.and_then(Result::ok),
            canary: canary.and_then(Result::ok),
        }
    }

    /// Whether the server is known to have another token file than the one with this revision.
    pub fn lacks_tokens(&self, revision: &str) -> bool {
        let loaded = self.health.as_ref().and_then(|health| health.tokens_revision.as_deref());
        self.refuses_token || loaded.is_some_and(|loaded| loaded != revision)
    }
}
