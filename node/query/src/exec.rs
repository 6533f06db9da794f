//! Our physical operators, which run in a plan alongside DataFusion's.
//!
//! A table is read in *parts*: a part is one row group of a file, or a few log blocks (not the "part" of a bulk read).
//! A *row id* gives a row's location for the duration of one query, so that its other columns can be read later.
//!
//! - [`table`] is one table as one query sees it, and reads the columns of its parts.
//! - [`scan`] finds the rows of a part that match a filter. It skips what zones and indexes rule out, hides deleted and
//!   replaced rows, and reads the filter's columns before the rest.
//! - [`top_k`] is the scan for `ORDER BY … LIMIT`. It visits the most promising parts first, and stops early.
//! - [`fetch`] reads the remaining columns of the few rows that are left, by row id.
//! - [`aggregate`] groups the rows of a scan without decoding them, and [`two_level`] merges very many groups.
//! - [`provider`] presents all this to DataFusion as a table provider and a scan operator.
//!
//! [`materialize`] computes a CTE once for several readers, [`memory`] tells operators when to spill, and [`metered`]
//! sizes batches by bytes. [`tasks`] spreads reads over threads. [`fence`] and [`wrapped`] let the optimizer correct
//! DataFusion's own operators.

pub mod aggregate;
pub mod fence;
pub mod fetch;
pub mod materialize;
pub mod memory;
pub mod metered;
pub mod provider;
pub mod scan;
pub mod table;
mod tasks;
mod top_k;
pub mod two_level;
pub mod wrapped;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{Partitioning, PlanProperties};

/// Plan properties for an operator whose output is neither sorted nor partitioned by key.
pub fn leaf_properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let partitioning = Partitioning::UnknownPartitioning(partitions);
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        partitioning,
        EmissionType::Incremental,
        Boundedness::Bounded,
    ))
}
