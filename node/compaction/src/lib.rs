//! The storage optimizer: it converts closed fragments to Parquet, merges files into sorted runs, removes the rows
//! that were replaced, deleted or have expired, and collects garbage.
//!
//! Any number of nodes run it at once. A job leases its inputs in the catalog, writes files, and swaps the two in
//! one transaction, so a node that dies or stalls loses nothing but its own work.

mod change;
mod convert;
mod expire;
mod garbage;
mod job;
mod lanes;
mod merge;
mod metrics;
mod optimize;
mod output;
mod plan;
mod settle;
mod source;
mod verify;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub use change::Change;
use eddyline_catalog::Catalog;
use eddyline_ingest::Membership;
use eddyline_storage::Storage;
pub use lanes::Lane;
use lanes::Lanes;

/// Clones share their limits.
#[derive(Clone)]
pub struct Optimizer {
    catalog: Catalog,
    storage: Storage,
    membership: Arc<Membership>,
    lanes: Arc<Lanes>,
    /// A table that got no new file for this long is merged more thoroughly.
    idle_after: Duration,
}

impl Optimizer {
    pub fn new(
        catalog: Catalog,
        storage: Storage,
        membership: Arc<Membership>,
        conversions: usize,
        idle_after: Duration,
    ) -> Self {
        std::sync::LazyLock::force(&metrics::METRICS);
        Self { catalog, storage, membership, lanes: Arc::new(Lanes::new(conversions)), idle_after }
    }
}
