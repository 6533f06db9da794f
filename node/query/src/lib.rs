//! SQL over a table's log and files together, on DataFusion.
//!
//! [`sql`] turns the text into a statement that DataFusion can plan. [`scan`] reads tables: it skips what the
//! zones rule out, and reads a filter's columns before the rest. [`lazy`] finds the scans below an ORDER BY with a
//! LIMIT, and has them read the other columns for the winning rows only.

mod engine;
mod explain;
mod failure;
mod json;
mod lazy;
mod memory;
mod metrics;
mod nan;
mod operands;
mod output;
mod scan;
mod session;
mod sql;

use async_trait::async_trait;
use eddyline_api::Result;
use eddyline_ingest::View;
use eddyline_storage::Meter;
pub use engine::{Deadline, Engine, Execution};

/// The tables that one caller may read.
#[async_trait]
pub trait Tables: Send + Sync {
    async fn view(&self, name: &str, meter: &Meter) -> Result<View>;
    async fn names(&self) -> Result<Vec<String>>;
}
