//! This node's heartbeat, and its list of the live nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use eddyline_api::wire::CATALOG_IN_USE;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, Heartbeat, Server, ServerId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::pins::{Pin, Pins};
use crate::query_load::{QueryLoad, RunningQuery};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    All,
    StreamServer,
    QueryServer,
    CompactionWorker,
}

/// A node that is about to join.
pub struct Applicant {
    pub url: String,
    /// The name of its cluster, or empty to join any.
    pub cluster: String,
    pub role: Role,
}

pub struct Membership {
    pub id: ServerId,
    pub url: String,
    /// A node that sends no heartbeat for this long counts as dead.
    pub timeout: Duration,
    pub role: Role,
    cluster: String,
    catalog: Catalog,
    is_leaving: AtomicBool,
    /// Whether a stream server has joined since the last call of `should_shed_streams`.
    has_newcomer: AtomicBool,
    servers: Mutex<Vec<Server>>,
    appended_bytes: AtomicU64,
    query_load: QueryLoad,
    /// The time of the last heartbeat, and `appended_bytes` and the total of `query_load` at that time. The lock is
    /// held throughout a heartbeat, so that an older heartbeat cannot overwrite a newer one.
    last_beat: tokio::sync::Mutex<(Instant, u64, Duration)>,
    /// The times of the first and the last heartbeat in the current streak of successful ones. A gap of `timeout / 2`
    /// starts a new streak.
    series: Mutex<Option<(Instant, Instant)>>,
    pins: Pins,
}

impl Membership {
    /// Registers this node under a new id. A restarted node is therefore a new node, and its old logs are taken over
    /// like those of any dead node.
    pub async fn join(catalog: Catalog, applicant: Applicant, timeout: Duration) -> Result<Arc<Self>> {
        let Applicant { url, cluster, role } = applicant;
        let membership = Self {
            id: ServerId(catalog.new_id().await?),
            url,
            timeout,
            role,
            cluster,
            is_leaving: false.into(),
            has_newcomer: false.into(),
            servers: Mutex::default(),
            appended_bytes: 0.into(),
            query_load: QueryLoad::new(),
            last_beat: (Instant::now(), 0, Duration::ZERO).into(),
            series: Mutex::default(),
            pins: Pins::new(catalog.now().await?),
            catalog,
        };
        membership.check_no_other_cluster().await?;
        membership.beat().await?;
        // Of two clusters that start at the same moment, at least one sees the other now.
        if let Err(error) = membership.check_no_other_cluster().await {
            return membership.catalog.remove_server(membership.id).await.and(Err(error));
        }
        Ok(Arc::new(membership))
    }

    /// Nodes of two clusters would forward appends to each other, under tokens and certificates that differ.
    async fn check_no_other_cluster(&self) -> Result<()> {
        if self.cluster.is_empty() {
            return Ok(());
        }
        let mut other = self.catalog.other_cluster(&self.cluster).await?;
        if other.as_ref().is_some_and(|(_, silence)| *silence >= self.timeout) && self.series.lock().is_none() {
            // After an outage of the catalog, its nodes need a moment to be heard again.
            tokio::time::sleep(2 * self.timeout).await;
            other = self.catalog.other_cluster(&self.cluster).await?;
        }
        match other.filter(|(_, silence)| *silence < self.timeout) {
            Some((name, _)) => {
                Err(Error::invalid_request(format!("{CATALOG_IN_USE}, {name}; give each cluster its own database")))
            }
            None => Ok(()),
        }
    }

    /// Adds to the query load that heartbeats report, until the result is dropped.
    pub fn begin_query(&self) -> RunningQuery {
        self.query_load.begin()
    }

    /// Adds to the write load that heartbeats report. Stream placement uses that load.
    pub fn record_load(&self, appended_bytes: u64) {
        self.appended_bytes.fetch_add(appended_bytes, SeqCst);
    }

    pub fn beat_interval(&self) -> Duration {
        (self.timeout / 5).min(Duration::from_secs(1))
    }

    /// Sends a heartbeat and reloads the live nodes. If this node [`is_steady`](Self::is_steady), also deregisters the
    /// nodes that have been silent for twice `timeout`.
    pub async fn beat(&self) -> Result<()> {
        let mut last_beat = self.last_beat.lock().await;
        let (now, bytes, query_time) = (Instant::now(), self.appended_bytes.load(SeqCst), self.query_load.total());
        let per_second = |amount: u64| (amount as f64 / (now - last_beat.0).as_secs_f64().max(0.1)).ceil() as u64;
        let heartbeat = Heartbeat {
            id: self.id,
            url: self.url.clone(),
            cluster: self.cluster.clone(),
            takes_streams: self.takes_streams(),
            is_query_server: self.role == Role::QueryServer && !self.is_leaving.load(SeqCst),
            bytes_per_second: per_second(bytes - last_beat.1),
            query_millis_per_second: per_second((query_time - last_beat.2).as_millis() as u64),
            pinned_since: self.pins.oldest(),
        };
        self.pins.set_time(self.catalog.heartbeat(&heartbeat).await?);
        *last_beat = (now, bytes, query_time);
        let series = self.series.lock().filter(|(_, last)| last.elapsed() < self.timeout / 2);
        *self.series.lock() = Some((series.map_or(now, |(first, _)| first), now));
        self.refresh().await?;
        if self.is_steady() {
            self.catalog.remove_silent_servers(2 * self.timeout).await?;
        }
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        let live = self.catalog.live_servers(self.timeout).await?;
        let mut known = self.servers.lock();
        if live.iter().any(|server| server.takes_streams && known.iter().all(|old| old.id != server.id)) {
            self.has_newcomer.store(true, SeqCst);
        }
        *known = live;
        Ok(())
    }

    /// Whether this node's own heartbeats have been succeeding for at least `timeout / 2`. A node must be steady before
    /// it declares another node dead. Right after a catalog outage, every node's last heartbeat is old, so live nodes
    /// look dead until they have had time to send a new one.
    pub fn is_steady(&self) -> bool {
        self.series
            .lock()
            .is_some_and(|(first, last)| last - first >= self.timeout / 2 && last.elapsed() < self.timeout / 2)
    }

    /// Whether this node's last few heartbeats have failed, so that a request to the catalog will probably fail too.
    pub fn is_cut_off(&self) -> bool {
        self.series.lock().is_none_or(|(_, last)| last.elapsed() > 3 * self.beat_interval())
    }

    /// The other nodes that were live and took streams at the latest heartbeat.
    pub fn other_stream_servers(&self) -> Vec<Server> {
        self.servers.lock().iter().filter(|server| server.takes_streams && server.id != self.id).cloned().collect()
    }

    /// The server, if it was live at the latest heartbeat.
    pub fn live(&self, id: ServerId) -> Option<Server> {
        self.servers.lock().iter().find(|server| server.id == id).cloned()
    }

    /// The URLs of the live nodes that take streams, which excludes those that are shutting down.
    pub fn stream_servers(&self) -> Vec<String> {
        self.servers.lock().iter().filter(|server| server.takes_streams).map(|server| server.url.clone()).collect()
    }

    /// The URLs of the live query servers that are not shutting down.
    pub fn query_servers(&self) -> Vec<String> {
        self.servers.lock().iter().filter(|server| server.is_query_server).map(|server| server.url.clone()).collect()
    }

    /// Like `live`, but first reloads the live nodes from the catalog if `id` is not among them.
    pub async fn find(&self, id: ServerId) -> Option<Server> {
        if self.live(id).is_none() {
            self.refresh().await.ok()?;
        }
        self.live(id)
    }

    /// Whether the node `id` may be treated as dead. Always false unless this node `is_steady` and can reach the
    /// catalog.
    pub async fn is_gone(&self, id: ServerId) -> bool {
        self.is_steady() && self.live(id).is_none() && self.refresh().await.is_ok() && self.live(id).is_none()
    }

    /// Whether this is the oldest live node.
    pub fn is_leader(&self) -> bool {
        self.servers.lock().iter().all(|server| server.id >= self.id)
    }

    pub fn takes_streams(&self) -> bool {
        matches!(self.role, Role::All | Role::StreamServer) && !self.is_leaving.load(SeqCst)
    }

    pub async fn stop_taking_streams(&self) -> Result<()> {
        self.is_leaving.store(true, SeqCst);
        self.beat().await
    }

    /// Whether this server should hand streams over to a new server. True if a stream server has joined since the last
    /// call, and this server has more streams than the average, rounded up.
    pub fn should_shed_streams(&self) -> bool {
        let servers = self.servers.lock();
        let takers = servers.iter().filter(|server| server.takes_streams);
        let share = takers.clone().map(|server| server.streams).sum::<u64>().div_ceil(takers.count().max(1) as u64);
        self.has_newcomer.swap(false, SeqCst)
            && servers.iter().any(|server| server.id == self.id && server.streams > share)
    }

    pub fn pin(&self) -> Pin {
        self.pins.pin()
    }
}
