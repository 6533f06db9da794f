//! Pipelined, exactly-once appends to one stream.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use tokio::task::JoinHandle;
use url::Url;

use super::{Client, Rows, parse, send};
use crate::wire::{AppendReply, OWNER_HEADER, StreamInfo};
use crate::{Error, ErrorCode, Result};

const MAX_APPENDS_IN_FLIGHT: usize = 4;

/// Appends to one stream with several requests in flight, and resends each at the same offset until it is stored.
///
/// Rows are known to be durable once [`wait`](Self::wait) returns. After an error the writer is unusable: ask the
/// client for a new one, and continue from its [`next_offset`](Self::next_offset) or checkpoint.
pub struct StreamWriter {
    route: Arc<Route>,
    next_offset: u64,
    checkpoint: Option<String>,
    in_flight: VecDeque<JoinHandle<Result<()>>>,
    failure: Option<Error>,
}

struct Route {
    client: Client,
    path: String,
    owner: Mutex<Owner>,
}

/// What is known about the stream's owner. Sending appends straight to the owner saves a forwarding hop.
#[derive(Default)]
struct Owner {
    reachable: Option<Url>,
    /// The owner URL at which a direct request last failed. Appends are not sent there again, since the address may
    /// work only inside the cluster.
    failed: Option<Url>,
}

impl StreamWriter {
    pub(super) fn new(client: Client, path: String, info: StreamInfo) -> Self {
        let route = Arc::new(Route { client, path, owner: Mutex::default() });
        let in_flight = VecDeque::new();
        Self { route, next_offset: info.next_offset, checkpoint: info.checkpoint, in_flight, failure: None }
    }

    /// The offset that the next appended row gets.
    pub fn next_offset(&self) -> u64 {
        self.next_offset
    }

    /// The last checkpoint passed to `append`, or else the one that the stream had when this writer was created.
    pub fn checkpoint(&self) -> Option<&str> {
        self.checkpoint.as_deref()
    }

    /// Waits until fewer than `MAX_APPENDS_IN_FLIGHT` appends are in flight, and then starts sending `rows` in the
    /// background. If this returns an error, an earlier append failed and `rows` was not sent.
    pub async fn append(&mut self, rows: Rows, checkpoint: Option<String>) -> Result<()> {
        self.wait_until_at_most(MAX_APPENDS_IN_FLIGHT - 1).await?;
        let (route, offset) = (self.route.clone(), self.next_offset);
        self.next_offset += rows.count;
        self.checkpoint = checkpoint.clone().or(self.checkpoint.take());
        self.in_flight.push_back(tokio::spawn(async move { route.deliver(offset, rows, checkpoint).await }));
        Ok(())
    }

    /// Returns the stream's length once every row appended so far is durable.
    pub async fn wait(&mut self) -> Result<u64> {
        self.wait_until_at_most(0).await.map(|()| self.next_offset)
    }

    async fn wait_until_at_most(&mut self, appends: usize) -> Result<()> {
        while self.failure.is_none() && self.in_flight.len() > appends {
            self.failure = (&mut self.in_flight[0]).await.unwrap_or_else(|error| Err(error.into())).err();
            self.in_flight.pop_front();
        }
        let Some(failure) = &self.failure else { return Ok(()) };
        self.in_flight.drain(..).for_each(|append| append.abort());
        Err(failure.clone())
    }
}

impl Drop for StreamWriter {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
    }
}

impl Route {
    async fn deliver(&self, offset: u64, rows: Rows, checkpoint: Option<String>) -> Result<()> {
        let maybe_stored = AtomicBool::new(false);
        let attempt = || async {
            let error = match self.attempt(offset, &rows, checkpoint.as_deref()).await {
                Ok(reply) if reply.rows == rows.count => return Ok(()),
                Ok(reply) => {
                    let fault = format!("the append held {} rows, not the {} declared", reply.rows, rows.count);
                    return Err(Error::invalid_request(fault));
                }
                Err(error) => error,
            };
            let covered = error.expected_offset.is_some_and(|end| end >= offset + rows.count);
            match error.code {
                // The stream already has rows at every offset of this append. If an earlier attempt ended with an
                // unknown outcome, assume that it stored those rows, and report success. Without such an attempt, the
                // rows must be another writer's, and the last arm returns the error.
                ErrorCode::OffsetAlreadyExists if covered && maybe_stored.load(Ordering::Relaxed) => Ok(()),
                // An earlier append in the pipeline has not been stored yet, so retry this one.
                ErrorCode::OffsetOutOfRange => Err(Error::unavailable(error)),
                ErrorCode::Unavailable => {
                    maybe_stored.store(true, Ordering::Relaxed);
                    Err(error)
                }
                _ => Err(error),
            }
        };
        self.client.retry(attempt).await
    }

    async fn attempt(&self, offset: u64, rows: &Rows, checkpoint: Option<&str>) -> Result<AppendReply> {
        let direct = self.owner().reachable.clone();
        let server = direct.as_ref().unwrap_or(&self.client.url);
        let request = (self.client.request(server, Method::POST, &format!("{}/rows", self.path)))
            .query(&[("offset", offset.to_string().as_str()), ("pipelined", "true")])
            .query(&[("checkpoint", checkpoint)])
            .header(CONTENT_TYPE, rows.format.media_type())
            .timeout(self.client.options.attempt_timeout);
        let outcome = send(request.body(rows.body.clone())).await;
        match &outcome {
            Ok(response) => self.learn_owner(response),
            Err(error) if error.code == ErrorCode::Unavailable && direct.is_some() => {
                *self.owner() = Owner { reachable: None, failed: direct };
            }
            Err(_) => {}
        }
        parse(outcome?).await
    }

    fn learn_owner(&self, response: &reqwest::Response) {
        let named = response.headers().get(OWNER_HEADER).and_then(|url| Url::parse(url.to_str().ok()?).ok());
        let mut owner = self.owner();
        // Requests carry the bearer token, so do not send them to an owner URL that could leak it. A URL is unsafe if
        // its scheme differs from the client's (such as HTTP instead of HTTPS), or if it is a loopback address that
        // came from a remote server.
        let is_safe =
            |url: &Url| url.scheme() == self.client.url.scheme() && (!is_local(url) || is_local(&self.client.url));
        owner.reachable = named.filter(|url| is_safe(url) && owner.failed.as_ref() != Some(url));
    }

    fn owner(&self) -> MutexGuard<'_, Owner> {
        self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_local(url: &Url) -> bool {
    let is_own = |address: std::net::IpAddr| address.is_loopback() || address.is_unspecified();
    match url.host() {
        Some(url::Host::Ipv4(address)) => is_own(address.into()),
        Some(url::Host::Ipv6(address)) => is_own(address.to_canonical()),
        Some(url::Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_of_the_own_machine_is_local() {
        let is_local = |host: &str| is_local(&format!("http://{host}:8740").parse().unwrap());
        for host in ["127.0.0.2", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]", "localhost", "LOCALHOST.", "a.localhost"] {
            assert!(is_local(host), "{host}");
        }
        assert!(!is_local("10.0.0.1") && !is_local("localhost.example"));
    }
}
