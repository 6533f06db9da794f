//! The Nth best value that has reached a sort far above the scan.

use arrow::array::{Array, ArrayRef, BooleanArray, Scalar, new_empty_array};
use arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use arrow::compute::{SortOptions, concat, is_null, or_kleene, sort_limit};
use datafusion::error::Result;
use eddyline_storage::ros::{Granules, Selection};
use parking_lot::Mutex;

use super::part::{Part, Rows};
use super::{Layer, OpenTable};
use crate::failure::external;

/// Past this, keeping the best values in order would cost more than it saves.
const MAX_WANTED: usize = 10_000;

/// Which values are at least as good as `bar`, which is one value and not NULL. A NULL in the result means no.
pub fn reaches(values: &ArrayRef, bar: &ArrayRef, options: SortOptions) -> Result<BooleanArray> {
    let reaches = if options.descending { gt_eq } else { lt_eq }(values, &Scalar::new(bar))?;
    Ok(if options.nulls_first { or_kleene(&reaches, &is_null(values)?)? } else { reaches })
}

#[derive(Debug)]
pub struct Threshold {
    column: usize,
    options: SortOptions,
    wanted: usize,
    /// The best values so far, in order.
    best: Mutex<ArrayRef>,
}

impl Threshold {
    /// `None` unless the column holds integers, decimals or times.
    pub(super) fn new(table: &OpenTable, column: usize, options: SortOptions, wanted: usize) -> Option<Self> {
        let data_type = table.layout.file_columns.get(column)?.field.data_type();
        (data_type.is_primitive() && !data_type.is_floating() && (1..=MAX_WANTED).contains(&wanted)).then(|| Self {
            column,
            options,
            wanted,
            best: Mutex::new(new_empty_array(data_type)),
        })
    }

    /// Takes note of values that have reached the sort.
    pub fn raise(&self, values: &ArrayRef) -> Result<()> {
        let mut best = self.best.lock();
        *best = sort_limit(&concat(&[&**best, values])?, Some(self.options), Some(self.wanted))?;
        Ok(())
    }

    fn bar(&self) -> Option<ArrayRef> {
        let best = self.best.lock();
        (best.len() == self.wanted && best.is_valid(self.wanted - 1)).then(|| best.slice(self.wanted - 1, 1))
    }

    /// Leaves out the granules in which no row can win.
    pub(super) async fn prune(&self, table: &OpenTable, part: &Part, rows: Selection) -> Result<Selection> {
        let (Some(bar), Part::RowGroup(file, row_group), false) = (self.bar(), part, rows.is_empty()) else {
            return Ok(rows);
        };
        let zones = file.reader.granule_zones(table.column(self.column), *row_group).await.map_err(external)?;
        let bounds = reaches(if self.options.descending { &zones.max } else { &zones.min }, &bar, self.options)?;
        let may_win = |(reaches, nulls): (Option<bool>, Option<u64>)| {
            reaches != Some(false) || (self.options.nulls_first && nulls != Some(0))
        };
        let granules = Granules::from_iter(bounds.iter().zip(&zones.nulls).map(may_win)).selection(part.rows());
        let left: Selection =
            granules.ranges().flat_map(|granules| rows.within(&granules).ranges().collect::<Vec<_>>()).collect();
        table.count_skipped(Layer::TopN, rows.count() - left.count());
        Ok(left)
    }

    /// Leaves out the rows that cannot win.
    pub(super) async fn narrow(&self, rows: &mut Rows<'_>) -> Result<()> {
        let Some(bar) = self.bar() else { return Ok(()) };
        let values = rows.arrays(&[self.column]).await?.remove(0);
        rows.retain(&reaches(&values, &bar, self.options)?);
        Ok(())
    }
}
