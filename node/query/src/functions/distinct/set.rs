//! The distinct integers of a query without GROUP BY.

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::{max, min};
use arrow::datatypes::{DataType, Int64Type};
use arrow::util::bit_iterator::BitIndexIterator;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{HashSet, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::Accumulator;

use super::converted;

/// A bitmap may always have this many bytes. Beyond it, a bitmap may have `BYTES_PER_ROW` for each row added, which is
/// no more than a hash set of those rows could take.
const FREE_BYTES: u64 = 2 << 20;
const BYTES_PER_ROW: u64 = 8;
const MAX_BITMAP_BYTES: u64 = 32 << 20;

/// A set of signed integers. Each member is in either `bitmap` or `hashed`, and one of the two is always empty.
#[derive(Debug)]
pub struct IntegerSet {
    data_type: DataType,
    /// Bit `n` stands for the value `8 * first_byte + n`.
    bitmap: Vec<u8>,
    first_byte: i64,
    hashed: HashSet<i64>,
    /// The least and the greatest member.
    extremes: Option<(i64, i64)>,
    rows: u64,
}

impl IntegerSet {
    pub fn new(data_type: DataType) -> Self {
        Self { data_type, bitmap: Vec::new(), first_byte: 0, hashed: HashSet::default(), extremes: None, rows: 0 }
    }

    fn in_bitmap(&self) -> impl Iterator<Item = i64> {
        BitIndexIterator::new(&self.bitmap, 0, 8 * self.bitmap.len()).map(|bit| 8 * self.first_byte + bit as i64)
    }

    fn add(&mut self, values: &ArrayRef) -> Result<()> {
        let values = converted(values, &DataType::Int64)?;
        let values = values.as_primitive::<Int64Type>();
        let Some((least, greatest)) = min(values).zip(max(values)) else { return Ok(()) };
        let (least, greatest) = self.extremes.map_or((least, greatest), |old| (old.0.min(least), old.1.max(greatest)));
        (self.extremes, self.rows) = (Some((least, greatest)), self.rows + values.len() as u64);
        let bytes = (greatest >> 3).abs_diff(least >> 3) + 1;
        if bytes > (BYTES_PER_ROW * self.rows).clamp(FREE_BYTES, MAX_BITMAP_BYTES) {
            let moved = Vec::from_iter(self.in_bitmap());
            self.bitmap = Vec::new();
            self.hashed.extend(moved.into_iter().chain(values.iter().flatten()));
            return Ok(());
        }
        self.cover(least >> 3, bytes as usize);
        let (bitmap, first_byte) = (&mut self.bitmap[..], self.first_byte);
        let mut set = |value: i64| bitmap[((value >> 3) - first_byte) as usize] |= 1 << (value & 7);
        std::mem::take(&mut self.hashed).into_iter().for_each(&mut set);
        match values.nulls() {
            Some(_) => values.iter().flatten().for_each(set),
            None => values.values().iter().copied().for_each(set),
        }
        Ok(())
    }

    /// Grows the bitmap so that it starts at `first_byte` and has this many `bytes`.
    fn cover(&mut self, first_byte: i64, bytes: usize) {
        if !self.bitmap.is_empty() && first_byte < self.first_byte {
            self.bitmap.splice(0..0, std::iter::repeat_n(0, (self.first_byte - first_byte) as usize));
        }
        self.first_byte = first_byte;
        self.bitmap.resize(bytes, 0);
    }
}

impl Accumulator for IntegerSet {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|values| self.add(&values))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = Int64Array::from(Vec::from_iter(self.in_bitmap().chain(self.hashed.iter().copied())));
        Ok(vec![SingleRowListArrayBuilder::new(converted(&values, &self.data_type)?).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let in_bitmap: usize = self.bitmap.iter().map(|byte| byte.count_ones() as usize).sum();
        Ok(((in_bitmap + self.hashed.len()) as i64).into())
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.bitmap.capacity() + self.hashed.capacity() * (size_of::<i64>() + 2)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn merged_sets_count_each_value_once(
            centre in prop_oneof![Just(0), Just(i64::MIN), Just(i64::MAX)],
            batches in prop::collection::vec(
                prop::collection::vec(prop::option::of(prop_oneof![30 => -40..40_i64, 1 => any::<i64>()]), 0..12),
                0..6,
            ),
        ) {
            let mut sets = [(); 3].map(|()| IntegerSet::new(DataType::Int64));
            let mut expected = BTreeSet::new();
            for (position, batch) in batches.iter().enumerate() {
                let values = Int64Array::from_iter(batch.iter().map(|step| step.map(|step| centre.saturating_add(step))));
                expected.extend(values.iter().flatten());
                sets[position % 2].update_batch(&[Arc::new(values)]).unwrap();
            }
            for position in 0..2 {
                let state = sets[position].state().unwrap()[0].to_array().unwrap();
                sets[2].merge_batch(&[state]).unwrap();
            }
            prop_assert_eq!(sets[2].evaluate().unwrap(), (expected.len() as i64).into());
        }
    }

    #[test]
    fn values_move_back_to_a_bitmap_once_there_are_enough_of_them() {
        let mut set = IntegerSet::new(DataType::Int64);
        set.add(&(Arc::new(Int64Array::from(vec![-1, 18_000_000])) as _)).unwrap();
        assert_eq!(set.hashed.len(), 2);
        set.add(&(Arc::new(Int64Array::from_iter_values(-5..300_000)) as _)).unwrap();
        assert_eq!((set.hashed.len(), set.evaluate().unwrap()), (0, 300_006_i64.into()));
    }
}
