//! A node's operations, independent of any wire protocol.
//!
//! A protocol turns its credentials into a [`Caller`] with [`Service::authenticate`], and its requests into calls on
//! [`Service`]. Each method checks the caller's rights, applies the node's memory and concurrency limits, and retries
//! or forwards the request where that is safe. A protocol therefore only has to translate.
//!
//! Two kinds of limit apply. *Admission* reserves memory for an append, and slows or refuses it under `back_pressure`.
//! A *permit* is one of a fixed number of places for running queries. Queries run on the *query threads*, a runtime of
//! their own, so that they cannot delay appends and heartbeats.
//!
//! | To | See |
//! |---|---|
//! | Append, flush, finalize | `appends` decodes; `forward` delivers; `outage` finds a writer without the catalog |
//! | Run SQL | `queries`, which runs `eddyline_query` on a `table_access`, and gives the rows to a [`ResultSink`] |
//! | INSERT and COPY; CREATE, ALTER and DROP | `insertion`; `definitions` |
//! | End a query | `kill` |
//! | Try new settings on a share of the queries | `canary` |
//! | Read in bulk; follow new rows | `reads`; `live_tail` |
//! | Manage tables and streams | `tables` |
//! | Take a change back | `undo` |
//! | Back up; restore, or rebuild a lost catalog | `backups`; `recovery` |
//! | Describe the node, answer other nodes | `status`, `peers` |
//!
//! `lifecycle` builds a service from a [`Config`]. [`Background`] runs the periodic tasks, such as heartbeats and
//! compaction.

mod access;
mod appends;
mod back_pressure;
mod background;
mod backups;
mod canary;
mod config;
mod definitions;
mod forward;
mod insertion;
mod kill;
mod lifecycle;
mod live_tail;
mod metrics;
mod outage;
mod peers;
mod queries;
mod query_log;
mod reads;
mod recovery;
mod reload;
mod status;
mod system_tables;
mod table_access;
mod table_metrics;
mod tables;
mod undo;

use std::sync::Arc;

pub use access::Caller;
pub use appends::{AppendOptions, Written};
pub use background::Background;
pub use config::{Config, Location};
use eddyline_catalog::Catalog;
pub use eddyline_catalog::StreamletId;
use eddyline_cluster::{Membership, Peers};
pub use eddyline_cluster::{PeerRequest, Role, Transport, Tunnel};
use eddyline_compaction::Compactor;
use eddyline_ingest::StreamServer;
use eddyline_memory::Budget;
pub use eddyline_memory::Reservation;
use eddyline_query::Engine;
pub use eddyline_query::{
    Action, Control, CopyInput, DATABASE, Parameter, Piece, Request, Session, Spill, sent_text, split,
};
pub use eddyline_storage::ros::DiskCacheConfig;
pub use eddyline_storage::{BackupOptions, Backups};
use eddyline_storage::{Journal, Storage};
use eddyline_table::Tables;
pub use lifecycle::Backends;
pub use live_tail::LiveTail;
use parking_lot::Mutex;
pub use peers::Peer;
pub use queries::ResultSink;
pub use query_log::QueryId;
pub use recovery::Recovered;
pub use reload::{Reload, Reloadable};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub struct Service {
    config: Config,
    catalog: Catalog,
    journal: Arc<Journal>,
    storage: Storage,
    membership: Arc<Membership>,
    peers: Peers,
    /// The shared secret with which this cluster's nodes authenticate to each other.
    secret: String,
    tables: Arc<Tables>,
    streams: StreamServer,
    compactor: Compactor,
    engine: Engine,
    /// Queries have their own threads, so that they cannot delay appends and heartbeats.
    query_threads: Handle,
    /// The other threads. A statement's writes run there, since the log writers that they start outlive the statement.
    main_threads: Handle,
    query_permits: Semaphore,
    /// Keeps DELETE and UPDATE statements from taking all of `query_permits`, which they could hold for a long time
    /// while they wait for a table's mutation lock. Each such statement needs a permit of both kinds, and there are
    /// fewer of this kind.
    mutation_permits: Semaphore,
    /// Limits the requests to cancel that are passed on to other servers at once. They need no token.
    cancel_permits: Semaphore,
    tail_permits: Arc<Semaphore>,
    query_log: Arc<query_log::QueryLog>,
    memory: Arc<Budget>,
    back_pressure: back_pressure::BackPressure,
    settings: Arc<Reloadable<reload::SettingsFile>>,
    tokens: Option<Arc<Reloadable<access::Tokens>>>,
    reloaded: Mutex<Vec<Arc<dyn Reload>>>,
    table_metrics: Mutex<table_metrics::Labels>,
    stopping: CancellationToken,
}
