//! Finds the rows of a table that match a filter.
//!
//! Each part (a row group, or a few log blocks) goes through these steps:
//! 1. [`prune`] and [`index_scan`] rule out rows by zones and indexes, without reading them. The rest are *candidates*.
//! 2. [`filter`] drops the masked rows, and the rows that [`merge_on_read`] found to be replaced by a newer version.
//! 3. [`filter`] then tests each condition, an [`expression`], on the rows that passed the previous ones.
//! 4. A dynamic filter from a sort above a join ([`threshold`]) or a [`per_group`] top-K may drop more rows.
//!
//! [`plain`] drives these steps for every part, and reads the output columns for the rows that remain. The top-K scan
//! uses steps 1 to 3 too, but picks its own order of parts.

pub mod codes;
pub mod expression;
pub mod filter;
mod flags;
pub mod index_scan;
pub mod merge_on_read;
pub mod per_group;
pub mod plain;
mod prune;
mod text_search;
pub mod threshold;
mod words;

use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, SortExpr};
use eddyline_storage::versions::RowsBySource;
use filter::Filter;
use merge_on_read::Strategy;
use per_group::PerGroupTopK;
use threshold::Threshold;
use tokio::sync::OnceCell;

use super::table::OpenTable;

/// Asks a scan for the first `skip + limit` rows in the order of `keys`.
#[derive(Debug, Clone)]
pub struct TopN {
    pub keys: Vec<SortExpr>,
    /// Grouping keys. If there are any, the limit applies per group, and the scan may return more rows than asked for.
    pub groups: Vec<Expr>,
    pub skip: usize,
    pub limit: usize,
    /// Whether the scan itself drops the first `skip` rows. Otherwise it returns them, for an OFFSET above to drop.
    pub drops_skipped: bool,
    /// Whether the columns that neither the sort keys nor the filter need are read last, for the top rows only.
    pub is_lazy: bool,
    /// Whether rows that tie with the last row are returned too.
    pub with_ties: bool,
    /// Whether the scan may be split into partitions. Each partition then returns its own top rows, and a sort above
    /// merges them. A scan with `groups` may be split even if this is false.
    pub is_distributed: bool,
}

impl TopN {
    pub fn new(keys: Vec<SortExpr>, skip: usize, limit: usize) -> Self {
        Self {
            keys,
            groups: Vec::new(),
            skip,
            limit,
            drops_skipped: true,
            is_lazy: true,
            with_ties: false,
            is_distributed: false,
        }
    }

    /// Applies `rewrite` to each sort key and grouping key.
    pub fn map(self, rewrite: impl Fn(Expr) -> Result<Expr>) -> Result<Self> {
        let keys = self.keys.into_iter().map(|key| Ok(SortExpr { expr: rewrite(key.expr)?, ..key }));
        let groups = self.groups.into_iter().map(&rewrite);
        Ok(Self { keys: keys.collect::<Result<_>>()?, groups: groups.collect::<Result<_>>()?, ..self })
    }
}

/// The state that all partitions of one scan share.
#[derive(Debug)]
pub struct Scan {
    pub table: Arc<OpenTable>,
    /// The output columns, as positions in the table. `schema` has their fields.
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub filter: Filter,
    /// A pushed-down LIMIT: the scan need not return more rows than this.
    pub limit: Option<usize>,
    pub per_group: Option<PerGroupTopK>,
    /// A bound from a Top-N sort above, if the optimizer attached one. The scan skips rows that sort after the bound.
    pub threshold: OnceLock<Arc<Threshold>>,
    /// How to find the rows that a newer version of their primary key has replaced.
    pub strategy: Strategy,
    /// The replaced rows, computed on first use.
    pub replaced: OnceCell<Arc<RowsBySource>>,
}
