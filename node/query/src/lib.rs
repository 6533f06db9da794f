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
//! [`exec`] has the operators that read tables. [`dml`] applies the statements that change rows, [`explain`] describes
//! a plan, and [`distributed`] runs a large query on all stream servers.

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
mod request;
mod session;
mod sql;

pub use analyzer::FIRST_USER_OID;
use arrow::array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
pub use distributed::Cluster;
use eddyline_api::{Result, TableSpec};
use eddyline_catalog::{Author, View, ViewDefinition};
use eddyline_compaction::Mutation;
use eddyline_storage::Meter;
use eddyline_table::Snapshot;
pub use engine::{Attempt, Engine, Prepared};
pub use execution::{Deadline, Execution};
pub use functions::catalog::quote_identifier;
pub use request::{CopyInput, DATABASE, Parameter, Protocol, Request, Session};
pub use session::Spill;
pub use sql::ddl::{Alter, Kind, Removal, default_text, edited};
pub use sql::{Action, Control, OBJECTS, Piece, Schema, query_to_kill, shape, split};

/// The engine's access to tables, on behalf of one caller and with that caller's permissions.
#[async_trait]
pub trait TableAccess: Send + Sync {
    async fn snapshot(&self, name: &str, meter: &Meter) -> Result<Snapshot>;
    /// Needs only the right to read the table or to append to it.
    async fn spec(&self, name: &str) -> Result<TableSpec>;
    /// With its query decrypted.
    async fn view(&self, name: &str) -> Result<Option<View>>;
    /// Those of the tables and the views, sorted.
    async fn names(&self) -> Result<Vec<String>>;
    async fn system_table(&self, schema: Schema, name: &str) -> Result<RecordBatch>;
    /// Whether this query may run on several servers. Called at most once, and only if the query is large enough.
    fn may_distribute(&self) -> bool;
    /// Starts a DELETE or an UPDATE. On return, every visible row is in a file and the table's mutation lock is held.
    /// The table's `snapshot` is then that of the mutation.
    async fn begin_mutation(&self, name: &str) -> Result<Mutation>;
    /// Starts to add rows. With `new`, the table is created with them, and must not exist.
    async fn begin_insertion(&self, name: &str, new: Option<TableSpec>) -> Result<Box<dyn Insertion>>;
    async fn define(&self, definition: Definition) -> Result<()>;

    /// Returns the number of rows that come back.
    async fn undo(&self, mutation: String) -> Result<u64>;

    /// The caller and the statement, as `system.mutations` shows them.
    fn author(&self) -> Author;
}

/// Rows on their way into a table. None of them is visible before the commit, and dropping this discards them.
#[async_trait]
pub trait Insertion: Send {
    /// The batch's columns are matched to the table's by name, and the others get their defaults.
    async fn write(&mut self, rows: RecordBatch) -> Result<()>;
    async fn commit(self: Box<Self>) -> Result<()>;
}

/// A change to the tables and views that exist.
pub enum Definition {
    Table { name: String, spec: Box<TableSpec>, if_not_exists: bool },
    View { name: String, definition: ViewDefinition, or_replace: bool },
    Alter(Alter),
    Drop(Removal),
    Undrop(String),
}

/// The values in the text format of PostgreSQL's protocol, for a session in `zone`.
pub fn sent_text(values: &ArrayRef, zone: Option<&str>) -> Result<ArrayRef> {
    functions::text::sent_text(values, zone).map_err(failure::from_datafusion)
}
