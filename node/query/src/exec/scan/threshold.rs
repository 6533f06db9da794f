//! The dynamic filter between a Top-N sort and a scan below its joins.
//!
//! A [`Threshold`] watches the rows that arrive at the sort, and tracks the Nth best value of the first sort key so
//! far. The scan skips granules and rows that sort after that value. This file also has helpers for comparing sort
//! keys, which `top_k` and `per_group` use too.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, Scalar, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use arrow::compute::{SortOptions, concat, is_null, or_kleene, sort_limit};
use datafusion::error::Result;
use datafusion::logical_expr::SortExpr;
use eddyline_storage::Encoded;
use eddyline_storage::ros::{Granules, Selection};
use parking_lot::Mutex;

use super::flags::true_rows;
use crate::exec::table::part::Part;
use crate::exec::table::rows::PartRows;
use crate::exec::table::{Layer, OpenTable};
use crate::failure::external;

/// The largest LIMIT that gets a dynamic filter. Beyond it, keeping the best values sorted costs more than it saves.
const MAX_WANTED: usize = 10_000;

/// For each value, whether it *reaches* `threshold`: sorts before it or ties with it. `threshold` is a single non-NULL
/// value. NULL in the result means false.
fn reaches(values: &ArrayRef, threshold: &ArrayRef, options: SortOptions) -> Result<BooleanArray> {
    let reaches = if options.descending { gt_eq } else { lt_eq }(values, &Scalar::new(threshold))?;
    Ok(if options.nulls_first { or_kleene(&reaches, &is_null(values)?)? } else { reaches })
}

#[derive(Debug)]
pub struct Threshold {
    column: usize,
    options: SortOptions,
    wanted: usize,
    /// The best `wanted` values so far, sorted. Once there are that many, the last is the threshold.
    best: Mutex<ArrayRef>,
}

impl Threshold {
    /// Returns `None` unless the column holds integers, decimals or times, and `wanted` is in `1..=MAX_WANTED`.
    pub fn new(table: &OpenTable, column: usize, options: SortOptions, wanted: usize) -> Option<Self> {
        let data_type = table.layout.file_columns.get(column)?.field.data_type();
        (data_type.is_primitive() && !data_type.is_floating() && (1..=MAX_WANTED).contains(&wanted)).then(|| Self {
            column,
            options,
            wanted,
            best: Mutex::new(new_empty_array(data_type)),
        })
    }

    /// Tightens the threshold with `values`, the first sort key of rows that have arrived at the sort.
    pub fn raise(&self, values: &ArrayRef) -> Result<()> {
        let mut best = self.best.lock();
        *best = sort_limit(&concat(&[&**best, values])?, Some(self.options), Some(self.wanted))?;
        Ok(())
    }

    fn threshold(&self) -> Option<ArrayRef> {
        let best = self.best.lock();
        (best.len() == self.wanted && best.is_valid(self.wanted - 1)).then(|| best.slice(self.wanted - 1, 1))
    }

    /// Removes from `rows` the granules whose zones show that every row sorts after the threshold.
    pub async fn prune(&self, table: &OpenTable, part: &Part, rows: Selection) -> Result<Selection> {
        let (Some(threshold), Part::RowGroup(file, row_group), false) = (self.threshold(), part, rows.is_empty())
        else {
            return Ok(rows);
        };
        let zones = file.reader.granule_zones(table.column(self.column), *row_group).await.map_err(external)?;
        let bounds = reaches(if self.options.descending { &zones.max } else { &zones.min }, &threshold, self.options)?;
        let may_win = |(reaches, nulls): (Option<bool>, Option<u64>)| {
            reaches != Some(false) || (self.options.nulls_first && nulls != Some(0))
        };
        let granules = Granules::from_iter(bounds.iter().zip(&zones.nulls).map(may_win)).selection(part.rows());
        let left: Selection =
            granules.ranges().flat_map(|granules| rows.within(&granules).ranges().collect::<Vec<_>>()).collect();
        table.count_skipped(Layer::TopN, rows.count() - left.count());
        Ok(left)
    }

    /// Reads the first sort key's column, and drops the rows that sort after the threshold.
    pub async fn narrow(&self, rows: &mut PartRows<'_>) -> Result<()> {
        let Some(threshold) = self.threshold() else { return Ok(()) };
        let values = rows.encoded(&[self.column]).await?;
        rows.retain(&reaching_rows(&values[0], &threshold, self.options)?.into());
        Ok(())
    }
}

/// A row's sort keys, encoded so that byte order is the query's order. Within a column, no value's encoding is a prefix
/// of another's, so a comparison of bytes is decided by the first column that differs.
pub type SortKey = Vec<u8>;

/// The rows that reach `threshold`, which must be a single non-NULL value: they sort before it or tie with it.
pub fn reaching_rows(values: &Encoded, threshold: &ArrayRef, options: SortOptions) -> Result<BooleanBuffer> {
    let mut flags = values.clone();
    flags.values = Arc::new(reaches(&values.values, threshold, options)?);
    true_rows(&flags)
}

pub fn sort_options(key: &SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}
