//! Decides whether a scan is lazy, and records the reason if it is not. A lazy scan *defers* the columns that only the
//! result needs: they are read after a plan node such as a limit (a [`Cut`]) has dropped most rows.

use std::fmt;

use super::cut::Cut;
use crate::exec::table::OpenTable;

/// A table with fewer rows than this skips the cost checks in `too_costly`. It is fast to read, lazily or not.
const SMALL_TABLE_ROWS: u64 = 4_096;
/// A scan is lazy only if the columns that it would read later make up at least this share of its bytes. A smaller
/// saving is not worth the extra round trip to the store.
const MIN_DEFERRED_SHARE: f64 = 0.05;
/// If no LIMIT bounds the number of rows to fetch, a lazy read must defer at least this many stored bytes per row, on
/// average. Otherwise the scan stays eager.
const MIN_UNBOUNDED_ROW_BYTES: f64 = 32.0;

/// The reason that a scan is eager, reading all its columns at once.
#[derive(Debug, Clone, PartialEq)]
pub enum Gate {
    Disabled,
    Limit {
        limit: usize,
        max: u64,
    },
    JoinLimit {
        limit: usize,
        max: u64,
    },
    JoinColumns {
        columns: usize,
        min: u64,
    },
    NothingToDefer,
    /// A lazy read would not pay off. The text says why, for EXPLAIN.
    Cost(&'static str),
    Volatile,
    /// The Top-N cannot be pushed through a plan node. The text names the node, for EXPLAIN.
    Shape(&'static str),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// The names of the columns that are read lazily.
    Lazy(Vec<String>),
    Eager(Gate),
}

impl Decision {
    /// Decides whether one scan is lazy. `cut` is the plan node above the scan that drops most rows, and `joins` is the
    /// number of joins between `cut` and the scan. `early` lists the columns that the scan must read in any case, and
    /// `late` lists those that it could read lazily.
    pub(super) fn new(table: &OpenTable, cut: Cut, joins: usize, early: &[usize], late: &[usize]) -> Self {
        let (settings, limit, columns) = (&table.settings, cut.limit().unwrap_or(0), late.len());
        let is_above = |max: u64| max > 0 && limit as u64 > max;
        let (max, join_max) = (
            settings.query_plan_max_limit_for_lazy_materialization,
            settings.query_plan_max_limit_for_join_lazy_indexing,
        );
        let min = settings.query_plan_min_columns_for_join_lazy_indexing;
        let gate = match () {
            () if !settings.query_plan_optimize_lazy_materialization => Some(Gate::Disabled),
            () if joins > 0 && is_above(join_max) => Some(Gate::JoinLimit { limit, max: join_max }),
            () if is_above(max) => Some(Gate::Limit { limit, max }),
            () if late.is_empty() => Some(Gate::NothingToDefer),
            () if joins > 0 && (min == 0 || (columns as u64) < min) => Some(Gate::JoinColumns { columns, min }),
            () => too_costly(table, cut, early, late).map(Gate::Cost),
        };
        gate.map_or_else(
            || Self::Lazy(late.iter().map(|column| table.schema.field(*column).name().clone()).collect()),
            Self::Eager,
        )
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Lazy(_) => "lazy",
            Self::Eager(Gate::Disabled) => "disabled",
            Self::Eager(Gate::Limit { .. }) => "limit",
            Self::Eager(Gate::JoinLimit { .. }) => "join_limit",
            Self::Eager(Gate::JoinColumns { .. }) => "join_columns",
            Self::Eager(Gate::NothingToDefer) => "nothing_to_defer",
            Self::Eager(Gate::Cost(_)) => "cost",
            Self::Eager(Gate::Volatile) => "volatile",
            Self::Eager(Gate::Shape(_)) => "shape",
        }
    }
}

fn too_costly(table: &OpenTable, cut: Cut, early: &[usize], late: &[usize]) -> Option<&'static str> {
    if table.rows() < SMALL_TABLE_ROWS {
        return None;
    }
    if cut.limit().is_some_and(|limit| limit as u64 >= table.rows()) {
        return Some("the LIMIT takes every row");
    }
    let (early, late) = (table.row_bytes(early.to_vec())?, table.row_bytes(late.to_vec())?);
    let is_small =
        late < MIN_DEFERRED_SHARE * (early + late) || (cut.limit().is_none() && late < MIN_UNBOUNDED_ROW_BYTES);
    is_small.then_some("the other columns are too small")
}

impl fmt::Display for Decision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const JOIN_COLUMNS: &str = "query_plan_min_columns_for_join_lazy_indexing";
        let gate = match self {
            Self::Lazy(columns) => return write!(formatter, "Lazily read columns: {}", columns.join(", ")),
            Self::Eager(gate) => gate,
        };
        formatter.write_str("Eager read: ")?;
        match gate {
            Gate::Disabled => formatter.write_str("query_plan_optimize_lazy_materialization is off"),
            Gate::Limit { limit, max } => {
                write!(formatter, "LIMIT {limit} is above query_plan_max_limit_for_lazy_materialization = {max}")
            }
            Gate::JoinLimit { limit, max } => {
                write!(formatter, "LIMIT {limit} is above query_plan_max_limit_for_join_lazy_indexing = {max}")
            }
            Gate::JoinColumns { min: 0, .. } => write!(formatter, "{JOIN_COLUMNS} is 0"),
            Gate::JoinColumns { columns, min } => {
                write!(formatter, "the columns to defer number {columns}, below {JOIN_COLUMNS} = {min}")
            }
            Gate::NothingToDefer => formatter.write_str("the sort, the join and the filter need every column"),
            Gate::Cost(cause) => write!(formatter, "nothing is worth deferring, since {cause}"),
            Gate::Volatile => formatter.write_str("a sort key is volatile"),
            Gate::Shape(node) => write!(formatter, "{node} lies between the sort and the table"),
        }
    }
}
