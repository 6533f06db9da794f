//! The compactor: converts logs to Parquet, keeps the files few and sorted, and deletes garbage.
//!
//! Files are immutable. A file's *mask*, kept in the catalog, lists its removed rows and its tombstones. A *run* is a
//! sequence of files that is sorted as a whole. There are four kinds of [`jobs`]:
//! - *Convert* rewrites closed log fragments as files.
//! - *Settle* masks superseded row versions, in a table with a primary key.
//! - *Expire* masks rows that are past their retention.
//! - *Merge* rewrites several runs as one, dropping the removed rows.
//!
//! The [`scheduler`] polls the tables, and the [`policy`] picks each job's inputs. A job *leases* its inputs in the
//! catalog, writes its output files, and swaps inputs for outputs in one transaction. Any number of nodes can therefore
//! compact at once, and a node that dies or stalls loses only its own work.
//!
//! To change a mask or retire a file, a job must hold the table's *mutation lock*, so jobs wait for each other instead
//! of conflicting. DELETE and UPDATE hold that lock through a [`Mutation`].

mod garbage;
mod jobs;
mod metrics;
mod optimize;
mod permits;
mod policy;
mod scheduler;
mod verify;

use std::sync::Arc;
use std::time::Duration;

use eddyline_catalog::Catalog;
use eddyline_cluster::Membership;
use eddyline_memory::Budget;
use eddyline_storage::{Journal, Storage};
pub use jobs::mutation::Mutation;
use optimize::Optimizing;
pub use permits::JobKind;
use permits::Permits;
pub use scheduler::Round;
use scheduler::watch::Watch;
pub use verify::verify_table;

/// The target decoded size of a file. A node with little memory uses a smaller one.
const FILE_BYTES: u64 = 64 << 20;

/// Whether work may be left after a round of jobs or of garbage collection.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Pending {
    #[default]
    Nothing,
    /// Start the next round at once.
    More,
}

/// Runs a node's compaction jobs. Clones share the same concurrency limits.
#[derive(Clone)]
pub struct Compactor {
    catalog: Catalog,
    journal: Arc<Journal>,
    storage: Storage,
    membership: Arc<Membership>,
    permits: Arc<Permits>,
    memory: Arc<Budget>,
    /// The target decoded size of a file on this node. A whole file is sorted and encoded in memory, so this bounds the
    /// memory of a job.
    file_bytes: u64,
    watch: Arc<Watch>,
    optimizing: Arc<Optimizing>,
    /// A table that gets no new file for this long counts as idle, and is merged more thoroughly.
    idle_after: Duration,
}

impl Compactor {
    /// Creates a compactor that runs at most `conversions` convert jobs at once, and half as many merge jobs, rounded
    /// up. If `conversions` is 1, a second convert job may run while no merge job does.
    pub fn new(
        catalog: Catalog,
        journal: Arc<Journal>,
        storage: Storage,
        membership: Arc<Membership>,
        memory: Arc<Budget>,
        conversions: usize,
        idle_after: Duration,
    ) -> Self {
        std::sync::LazyLock::force(&metrics::METRICS);
        Self {
            catalog,
            journal,
            storage,
            membership,
            permits: Arc::new(Permits::new(conversions)),
            file_bytes: (memory.limits().total / 32).clamp(FILE_BYTES / 16, FILE_BYTES),
            memory,
            watch: Arc::default(),
            optimizing: Arc::default(),
            idle_after,
        }
    }
}
