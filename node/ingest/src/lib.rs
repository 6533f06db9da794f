//! The stream server. It decodes input, checks offsets, writes each streamlet's log by group commit, reports to
//! the catalog, takes over the logs of servers that are gone, and tells readers which rows are visible.
//!
//! Nothing here trusts a clock or a cache for correctness. A cached table or route is used only to reach a
//! writer, and whatever would make it stale seals that writer first.

mod append;
mod budget;
pub mod input;
mod json_encoder;
mod ledger;
mod membership;
mod metrics;
mod peers;
mod routing;
mod streams;
mod tables;
mod takeover;
mod time_text;
mod view;
mod writer;

use std::sync::Arc;
use std::time::Duration;

pub use append::{AppendOptions, Body};
pub use budget::{Budget, Reservation};
use eddyline_api::Result;
use eddyline_catalog::{Catalog, Snapshot, Table};
use eddyline_storage::Storage;
pub use json_encoder::JsonEncoder;
pub use membership::{Membership, Pin};
pub use peers::{LogLength, Peers};
use quick_cache::sync::Cache;
pub use routing::Routed;
pub use tables::rejected_table_name;
pub use time_text::{clock_text, interval_text};
pub use view::View;

const CACHED_TABLES: usize = 1_000;

#[derive(Debug, Clone)]
pub struct Options {
    /// A fragment closes at this decoded size, or at this age.
    pub fragment_bytes: u64,
    pub fragment_age: Duration,
    /// A streamlet that is not written for this long is sealed.
    pub idle_after: Duration,
    /// The largest body, before and after decompression.
    pub max_body_bytes: u64,
}

pub struct StreamServer {
    catalog: Catalog,
    storage: Storage,
    membership: Arc<Membership>,
    peers: Peers,
    options: Options,
    writers: routing::Writers,
    /// Both by folded name.
    tables: Cache<String, Arc<Table>>,
    snapshots: Cache<String, Arc<Snapshot>>,
}

impl StreamServer {
    pub fn new(
        catalog: Catalog,
        storage: Storage,
        membership: Arc<Membership>,
        peers: Peers,
        options: Options,
    ) -> Self {
        std::sync::LazyLock::force(&metrics::METRICS);
        let (tables, snapshots) = (Cache::new(CACHED_TABLES), Cache::new(CACHED_TABLES));
        Self { catalog, storage, membership, peers, options, writers: routing::Writers::default(), tables, snapshots }
    }

    /// Gives up this server's named streams, and seals its streamlets. Default streams still work afterwards.
    pub async fn hand_over(&self) -> Result<()> {
        let announced = self.membership.stop_taking_streams().await;
        self.writers.seal_all(|_| true).await;
        announced
    }
}
