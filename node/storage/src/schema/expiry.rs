//! Tells expired rows from live ones. Scans use this to hide expired rows, and the compactor to remove them.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use eddyline_api::{ColumnType, Error, Period, Result};

use super::layout::Layout;
use crate::index::Zones;

const DAY_MILLIS: i64 = 86_400_000;

/// A row has expired if its value in `column` is below a cutoff. A row with NULL there never expires.
#[derive(Debug, Clone, Copy)]
pub struct Expiry {
    /// A position in the layout's `file_columns`.
    pub column: usize,
    cutoff: i64,
}

pub(crate) fn integers(times: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(times, &DataType::Int64).map_err(Error::internal)?.as_primitive::<Int64Type>().clone())
}

impl Expiry {
    /// The rule that a row expires `period` after the time in its `column`. `now` is in milliseconds since 1970.
    pub fn new(layout: &Layout, column: usize, period: Period, now: u64) -> Self {
        let millis = now.cast_signed() - period.millis().cast_signed();
        // Round down for a date, so that it expires only once its whole day lies before `millis`.
        let is_date = layout.file_columns[column].column_type == ColumnType::Date;
        Self { column, cutoff: if is_date { millis.div_euclid(DAY_MILLIS) } else { millis * 1_000 } }
    }

    /// The rule that the table's `retention` sets. `None` if the table has no `retention`.
    pub fn of_rows(layout: &Layout, now: u64) -> Option<Self> {
        layout.retention.map(|(column, period)| Self::new(layout, column, period, now))
    }

    /// Whether a value of the column, as an integer, has expired.
    pub(crate) fn has_passed(&self, time: i64) -> bool {
        time < self.cutoff
    }

    /// Which of the column's values have not expired.
    pub fn live(&self, times: &ArrayRef) -> Result<BooleanArray> {
        Ok(BooleanArray::from_iter(integers(times)?.iter().map(|time| time.is_none_or(|time| time >= self.cutoff))))
    }

    /// Returns `(some, all)` for each zone: whether some of its rows may have expired, and whether all of them have.
    /// `rows` gives the number of rows that each zone covers.
    pub fn judge(&self, zones: &Zones, rows: impl Iterator<Item = usize>) -> Result<Vec<(bool, bool)>> {
        let (min, max) = (integers(&zones.min)?, integers(&zones.max)?);
        let is_below = |bounds: &Int64Array, zone| bounds.is_valid(zone).then(|| bounds.value(zone) < self.cutoff);
        let judge = |(zone, (nulls, rows)): (usize, (Option<u64>, usize))| {
            let some = nulls != Some(rows as u64) && is_below(&min, zone) != Some(false);
            (some, nulls == Some(0) && is_below(&max, zone) == Some(true))
        };
        Ok(zones.nulls.iter().zip(rows).enumerate().map(judge).collect())
    }
}
