//! The query engine: SQL over a table's logs and Parquet files together, on DataFusion.
//!
//! The [`Engine`] plans a statement in three stages:
//! 1. [`sql`] parses the text. The engine then takes a snapshot of each table that it names.
//! 2. [`analyzer`] resolves names and types by PostgreSQL's rules. Its plans call our [`functions`] wherever
//!    DataFusion's behave differently.
//! 3. [`optimizer`] rewrites the plan. Its main rewrite is *lazy materialization*: columns that only the result needs
//!    are read last, for the few rows that remain.
//!
//! The outcome is a [`Prepared`] statement. Running that gives an [`Execution`], which streams the result.
//!
//! [`exec`] has the operators that read tables. [`dml`] applies a DELETE or an UPDATE, [`explain`] describes a plan,
//! and [`distributed`] runs a large query on all stream servers.

mod analyzer;
mod distributed;
mod dml;
mod engine;
mod exec;
mod execution;
mod explain;
mod expr;
mod failure;
mod functions;
mod metrics;
mod optimizer;
mod session;
mod sql;

use arrow::array::RecordBatch;
use async_trait::async_trait;
pub use distributed::Cluster;
use eddyline_api::Result;
use eddyline_compaction::Mutation;
use eddyline_storage::Meter;
use eddyline_table::Snapshot;
pub use engine::{Attempt, Engine, Prepared};
pub use execution::{Deadline, Execution};
pub use session::Spill;
pub use sql::query_to_kill;

/// The engine's access to tables, on behalf of one caller and with that caller's permissions.
#[async_trait]
pub trait TableAccess: Send + Sync {
    async fn snapshot(&self, name: &str, meter: &Meter) -> Result<Snapshot>;
    async fn names(&self) -> Result<Vec<String>>;
    /// The rows of `system.{name}`.
    async fn system_table(&self, name: &str) -> Result<RecordBatch>;
    /// Whether this query may run on several servers. Called at most once, and only if the query is large enough.
    fn may_distribute(&self) -> bool;
    /// Starts a DELETE or an UPDATE. On return, every visible row is in a file and the table's mutation lock is held.
    async fn begin_mutation(&self, name: &str) -> Result<Mutation>;
}
