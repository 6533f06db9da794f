//! SQL over a table's log and files together, on DataFusion.
//!
//! [`sql`] parses the text. [`analyzer`] resolves its names and types into a [`relation`], which becomes a plan that
//! calls our [`functions`] where DataFusion's differ from PostgreSQL's. [`optimizer`] lists the rules that rewrite it.
//! [`scan`] reads tables: it skips what zones and indexes rule out, hides replaced rows, and reads a filter's columns
//! before the rest. [`lazy`] finds the steps that keep few rows, and has the wide columns read for those rows only.
//! [`change`] runs DELETE and UPDATE, and [`distributed`] spreads large queries over the servers.

mod analyzer;
mod change;
mod distributed;
mod engine;
mod execution;
mod explain;
mod failure;
mod feedback;
mod functions;
mod grouping;
mod hints;
mod lazy;
mod materialize;
mod memory;
mod metrics;
mod notes;
mod optimizer;
mod read;
mod relation;
mod repairs;
mod scan;
mod session;
mod sql;
mod wrapped;

use arrow::array::RecordBatch;
use async_trait::async_trait;
pub use distributed::Cluster;
use eddyline_api::Result;
use eddyline_compaction::Change;
use eddyline_ingest::View;
use eddyline_storage::Meter;
pub use engine::Engine;
pub use execution::{Deadline, Execution};

/// The tables that one caller may use.
#[async_trait]
pub trait Tables: Send + Sync {
    async fn view(&self, name: &str, meter: &Meter) -> Result<View>;
    async fn names(&self) -> Result<Vec<String>>;
    /// The rows of `system.{name}`.
    async fn system_table(&self, name: &str) -> Result<RecordBatch>;
    /// Asked of a query that is large enough to be spread over the servers.
    fn may_spread(&self) -> bool;
    /// Returns once every visible row is in a file, and nobody else can change the table's files.
    async fn begin_change(&self, name: &str) -> Result<Change>;
}
