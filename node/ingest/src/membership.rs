//! This node's heartbeat, what it knows of the other nodes, and the pins of its readers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use eddyline_api::Result;
use eddyline_catalog::{Catalog, Heartbeat, Server, ServerId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::metrics::METRICS;

pub struct Membership {
    pub id: ServerId,
    pub url: String,
    /// A node that is silent for this long counts as gone.
    pub timeout: Duration,
    catalog: Catalog,
    takes_streams: AtomicBool,
    has_newcomer: AtomicBool,
    servers: Mutex<Vec<Server>>,
    /// Held during a heartbeat, so that an older one cannot overwrite a newer.
    last_beat: tokio::sync::Mutex<(Instant, u64)>,
    /// The first and the last heartbeat of the present unbroken series.
    series: Mutex<Option<(Instant, Instant)>>,
    pins: Arc<Mutex<BTreeMap<Instant, usize>>>,
}

/// While it lives, nothing that was retired after it was taken is collected.
pub struct Pin {
    pins: Arc<Mutex<BTreeMap<Instant, usize>>>,
    since: Instant,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.pins.lock();
        if let Some(count @ 2..) = pins.remove(&self.since) {
            pins.insert(self.since, count - 1);
        }
    }
}

impl Membership {
    /// Takes a new id: a restarted node is another one, and its old logs are taken over like anyone's.
    pub async fn join(catalog: Catalog, url: String, takes_streams: bool, timeout: Duration) -> Result<Arc<Self>> {
        let (id, last_beat) = (ServerId(catalog.new_id().await?), (Instant::now(), METRICS.bytes.get()).into());
        let (has_newcomer, servers, series, pins) = Default::default();
        let takes_streams = takes_streams.into();
        let membership =
            Self { id, url, timeout, catalog, takes_streams, has_newcomer, servers, last_beat, series, pins };
        membership.beat().await?;
        Ok(Arc::new(membership))
    }

    pub fn beat_interval(&self) -> Duration {
        (self.timeout / 5).min(Duration::from_secs(1))
    }

    pub async fn beat(&self) -> Result<()> {
        let mut last_beat = self.last_beat.lock().await;
        let (now, bytes) = (Instant::now(), METRICS.bytes.get());
        let heartbeat = Heartbeat {
            id: self.id,
            url: self.url.clone(),
            takes_streams: self.takes_streams(),
            bytes_per_second: ((bytes - last_beat.1) as f64 / (now - last_beat.0).as_secs_f64().max(0.1)) as u64,
            pinned_for: self.pins.lock().keys().next().map_or(Duration::ZERO, Instant::elapsed),
        };
        self.catalog.heartbeat(&heartbeat).await?;
        *last_beat = (now, bytes);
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

    /// Whether this node has reached the catalog for long enough to judge the silence of others. After an outage
    /// of the catalog, all seem silent.
    pub fn is_steady(&self) -> bool {
        self.series
            .lock()
            .is_some_and(|(first, last)| last - first >= self.timeout / 2 && last.elapsed() < self.timeout / 2)
    }

    /// The server, if it was live at the latest heartbeat.
    pub fn live(&self, id: ServerId) -> Option<Server> {
        self.servers.lock().iter().find(|server| server.id == id).cloned()
    }

    /// The URLs of the live servers that are not leaving.
    pub fn stream_servers(&self) -> Vec<String> {
        self.servers.lock().iter().filter(|server| server.takes_streams).map(|server| server.url.clone()).collect()
    }

    /// Like `live`, but asks the catalog about a server that it has not heard of.
    pub async fn find(&self, id: ServerId) -> Option<Server> {
        if self.live(id).is_none() {
            self.refresh().await.ok()?;
        }
        self.live(id)
    }

    pub async fn is_gone(&self, id: ServerId) -> bool {
        self.is_steady() && self.live(id).is_none() && self.refresh().await.is_ok() && self.live(id).is_none()
    }

    /// Whether this is the oldest live node, which does the chores that one node is enough for.
    pub fn is_senior(&self) -> bool {
        self.servers.lock().iter().all(|server| server.id >= self.id)
    }

    pub fn takes_streams(&self) -> bool {
        self.takes_streams.load(SeqCst)
    }

    pub(crate) async fn stop_taking_streams(&self) -> Result<()> {
        self.takes_streams.store(false, SeqCst);
        self.beat().await
    }

    /// True once after a server has joined, if this one has clearly more than its share of the streams.
    pub(crate) fn should_shed_streams(&self) -> bool {
        let servers = self.servers.lock();
        let takers = servers.iter().filter(|server| server.takes_streams);
        let share = takers.clone().map(|server| server.streams).sum::<u64>().div_ceil(takers.count().max(1) as u64);
        self.has_newcomer.swap(false, SeqCst)
            && servers.iter().any(|server| server.id == self.id && server.streams > share)
    }

    pub fn pin(&self) -> Pin {
        let since = Instant::now();
        *self.pins.lock().entry(since).or_default() += 1;
        Pin { pins: self.pins.clone(), since }
    }
}
