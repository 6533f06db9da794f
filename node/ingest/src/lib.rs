//! The write path of a stream server: makes batches of rows durable. An append that gives an offset is stored at most
//! once, however often it is retried.
//!
//! A *stream* is a sequence of rows, numbered by offset. Its *position* is how far it has got: its next offset, its
//! flushed rows and its checkpoint.
//!
//! A *streamlet* is a log with a single writer. A stream is *attached* to the streamlet that takes its rows. A server
//! has one shared streamlet for each table that it writes, and one more for each buffered or pending stream. An *entry*
//! is one atomic record of a log. A *fragment* is a range of consecutive entries that are converted to Parquet
//! together.
//!
//! A [`Write`] goes through three steps:
//! 1. `routing` finds the stream's writer on this server, or names the server that owns the stream.
//! 2. `writer` checks the offset and makes the rows durable, in a group commit with other queued writes.
//! 3. `ledger` records the new entry, for the writer's next progress report to the catalog.
//!
//! To *seal* a streamlet is to close it for good. Normally its writer does that. If the writer cannot, any server can
//! run a `takeover`: fence the log in the store, and then seal it.
//!
//! Correctness depends on neither clocks nor caches. A cached table or route is used only to find a writer, and any
//! change that makes the cache stale also seals that writer. A write that relies on a stale cache is therefore refused
//! by the sealed writer, and routed again.

mod ledger;
mod metrics;
mod operation;
mod routing;
mod streams;
mod takeover;
mod write;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::Result;
use eddyline_catalog::Catalog;
use eddyline_cluster::{Membership, Peers};
use eddyline_storage::{Journal, Storage};
use eddyline_table::Tables;
pub use operation::{Applied, Operation};
pub use streams::WithoutKey;
pub use write::{Routed, Write};

#[derive(Debug, Clone)]
pub struct Options {
    /// A fragment closes when its decoded size reaches `fragment_bytes` or its age reaches `fragment_age`, or sooner if
    /// it has `MAX_FRAGMENT_ENTRIES` entries.
    pub fragment_bytes: u64,
    pub fragment_age: Duration,
    /// A streamlet that is not written for this long is sealed.
    pub idle_after: Duration,
}

pub struct StreamServer {
    catalog: Catalog,
    journal: Arc<Journal>,
    storage: Storage,
    membership: Arc<Membership>,
    peers: Peers,
    tables: Arc<Tables>,
    options: Options,
    writers: routing::Writers,
}

impl StreamServer {
    pub fn new(
        catalog: Catalog,
        journal: Arc<Journal>,
        storage: Storage,
        membership: Arc<Membership>,
        peers: Peers,
        tables: Arc<Tables>,
        options: Options,
    ) -> Self {
        std::sync::LazyLock::force(&metrics::METRICS);
        Self { catalog, journal, storage, membership, peers, tables, options, writers: routing::Writers::default() }
    }

    /// Releases this server's named streams to other servers, and seals its streamlets. Appends to default streams
    /// still work afterwards.
    pub async fn hand_over(&self) -> Result<()> {
        let announced = self.membership.stop_taking_streams().await;
        self.writers.seal_all(|_| true).await;
        announced
    }
}
