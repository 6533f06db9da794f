//! The distinct integers of each group.
//!
//! One hash table for all groups would miss the CPU's cache for nearly every row. So rows are first only collected. Now
//! and then they are sorted by group, and the repeats are removed from one group at a time.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::{HashSet, resources_err};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::accumulate::accumulate;
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::nulls::filtered_null_mask;

use super::converted;

/// Fewer collected rows than this are not worth sorting.
const MIN_COLLECTED_ROWS: usize = 1 << 16;
/// A group of up to this many values is sorted to find its repeats.
const MAX_SORTED_VALUES: usize = 16;
/// A group whose values span up to this much gets a bitmap, and any other a hash set.
const MAX_BITMAP_SPAN: u64 = 1 << 25;

pub struct IntegerSets {
    data_type: DataType,
    /// The distinct values, group by group. Those of group `n` end at `ends[n]`.
    values: Vec<i64>,
    ends: Vec<usize>,
    /// `(group, value)` of the rows that are not yet in `values`.
    collected: Vec<(usize, i64)>,
    groups: usize,
}

impl IntegerSets {
    pub fn new(data_type: DataType) -> Self {
        Self { data_type, values: Vec::new(), ends: Vec::new(), collected: Vec::new(), groups: 0 }
    }

    /// Ends a batch. Merging goes through all values again, so it waits until the collected rows far outnumber them.
    fn end_batch(&mut self, groups: usize) {
        self.groups = groups;
        if self.collected.len() > MIN_COLLECTED_ROWS.max(6 * self.values.len() + groups) {
            self.merge_collected();
        }
    }

    fn merge_collected(&mut self) {
        self.ends.resize(self.groups, self.values.len());
        if self.collected.is_empty() {
            return;
        }
        // First the number of collected rows in each group, and then the position of the group's next one.
        let mut cursors = vec![0; self.groups];
        self.collected.iter().for_each(|(group, _)| cursors[*group] += 1);
        let (mut all, mut start) = (Vec::with_capacity(self.values.len() + self.collected.len()), 0);
        for (cursor, end) in cursors.iter_mut().zip(&self.ends) {
            all.extend_from_slice(&self.values[std::mem::replace(&mut start, *end)..*end]);
            let collected = std::mem::replace(cursor, all.len());
            all.resize(all.len() + collected, 0);
        }
        for (group, value) in self.collected.drain(..) {
            all[cursors[group]] = value;
            cursors[group] += 1;
        }
        let (mut bitmap, mut start) = (Vec::new(), 0);
        self.values.clear();
        for (cursor, end) in cursors.into_iter().zip(&mut self.ends) {
            let values = &mut all[std::mem::replace(&mut start, cursor)..cursor];
            self.values.extend_from_slice(without_repeats(values, &mut bitmap));
            *end = self.values.len();
        }
    }

    /// Removes the first groups. Returns the number of values in each, and all their values.
    fn take(&mut self, emit_to: EmitTo) -> (Vec<usize>, Vec<i64>) {
        self.merge_collected();
        let (mut lengths, mut taken) = (emit_to.take_needed(&mut self.ends), 0);
        lengths.iter_mut().for_each(|end| *end -= std::mem::replace(&mut taken, *end));
        self.ends.iter_mut().for_each(|end| *end -= taken);
        let rest = self.values.split_off(taken);
        (self.groups, self.collected) = (self.ends.len(), Vec::new());
        (lengths, std::mem::replace(&mut self.values, rest))
    }

    fn lists(&self, lengths: impl IntoIterator<Item = usize>, values: Vec<i64>) -> Result<Vec<ArrayRef>> {
        if i32::try_from(values.len()).is_err() {
            return resources_err!("{} distinct values are too many", values.len());
        }
        let (field, values) = (Field::new_list_field(self.data_type.clone(), true), Int64Array::from(values));
        let (offsets, values) = (OffsetBuffer::from_lengths(lengths), converted(&values, &self.data_type)?);
        Ok(vec![Arc::new(ListArray::try_new(field.into(), offsets, values, None)?)])
    }
}

/// Moves one of each value to the front, and returns that part. `bitmap` is scratch space, all 0 before and after.
fn without_repeats<'a>(values: &'a mut [i64], bitmap: &mut Vec<u64>) -> &'a [i64] {
    if values.len() <= MAX_SORTED_VALUES {
        values.sort_unstable();
        let mut previous = None;
        return retain(values, |value| previous.replace(value) != Some(value));
    }
    let (least, greatest) = values.iter().fold((i64::MAX, i64::MIN), |(low, high), it| (low.min(*it), high.max(*it)));
    if greatest.abs_diff(least) >= MAX_BITMAP_SPAN {
        let mut seen: HashSet<i64> = HashSet::with_capacity_and_hasher(values.len(), Default::default());
        return retain(values, |value| seen.insert(value));
    }
    let word_of = |value: i64| (value - least) as usize / 64;
    bitmap.resize(bitmap.len().max(word_of(greatest) + 1), 0);
    let distinct = retain(values, |value| {
        let (word, bit) = (&mut bitmap[word_of(value)], 1 << ((value - least) % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    });
    distinct.iter().for_each(|value| bitmap[word_of(*value)] = 0);
    distinct
}

/// Like `Vec::retain`, without a branch that the CPU would mispredict.
fn retain(values: &mut [i64], mut is_kept: impl FnMut(i64) -> bool) -> &[i64] {
    let mut kept = 0;
    for position in 0..values.len() {
        values[kept] = values[position];
        kept += usize::from(is_kept(values[position]));
    }
    &values[..kept]
}

impl GroupsAccumulator for IntegerSets {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        let values = converted(&values[0], &DataType::Int64)?;
        accumulate(groups, values.as_primitive::<Int64Type>(), filter, |group, it| self.collected.push((group, it)));
        self.end_batch(count);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        let (lists, offsets) = (states[0].as_list::<i32>(), states[0].as_list::<i32>().offsets());
        let values = lists.values().slice(offsets[0] as usize, (offsets[lists.len()] - offsets[0]) as usize);
        let values = converted(&values, &DataType::Int64)?;
        let mut values = values.as_primitive::<Int64Type>().values().iter();
        for (group, length) in groups.iter().zip(offsets.lengths()) {
            self.collected.extend(values.by_ref().take(length).map(|value| (*group, *value)));
        }
        self.end_batch(count);
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.take(emit_to).0.into_iter().map(|length| length as i64))))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let (lengths, values) = self.take(emit_to);
        self.lists(lengths, values)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let values = converted(&values[0], &DataType::Int64)?;
        let kept = filtered_null_mask(filter, &values);
        let values = Int64Array::new(values.as_primitive::<Int64Type>().values().clone(), kept);
        self.lists(values.iter().map(|value| usize::from(value.is_some())), values.iter().flatten().collect())
    }

    fn size(&self) -> usize {
        // `merge_collected` needs as much again.
        2 * 8 * (self.values.capacity() + self.ends.capacity()) + 24 * self.collected.capacity()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_group_counts_each_value_once(
            centre in prop_oneof![Just(0), Just(i64::MIN), Just(i64::MAX)],
            rows in prop::collection::vec(
                (0..4_usize, prop::option::of(prop_oneof![200 => -90..90_i64, 1 => any::<i64>()]), any::<bool>()),
                1..400,
            ),
        ) {
            let (mut merged, mut expected) = (IntegerSets::new(DataType::Int64), [(); 5].map(|()| BTreeSet::new()));
            for (position, rows) in rows.chunks(150).enumerate() {
                let values = Int64Array::from_iter(rows.iter().map(|row| row.1.map(|step| centre.saturating_add(step))));
                let (groups, kept): (Vec<_>, Vec<_>) = rows.iter().map(|row| (row.0, row.2)).unzip();
                for (row, value) in values.iter().enumerate().filter(|(row, _)| kept[*row]) {
                    expected[groups[row]].extend(value);
                }
                let (values, kept) = ([Arc::new(values) as _], BooleanArray::from(kept));
                let mut partial = IntegerSets::new(DataType::Int64);
                if position == 1 {
                    merged.merge_batch(&partial.convert_to_state(&values, Some(&kept)).unwrap(), &groups, 5).unwrap();
                } else {
                    partial.update_batch(&values, &groups, Some(&kept), 5).unwrap();
                    let state = partial.state(EmitTo::All).unwrap().remove(0);
                    merged.merge_batch(&[state.slice(0, 2)], &[0, 1], 5).unwrap();
                    merged.merge_batch(&[state.slice(2, 3)], &[2, 3, 4], 5).unwrap();
                }
                merged.merge_collected();
            }
            let counts = [EmitTo::First(2), EmitTo::All].map(|groups| merged.evaluate(groups).unwrap());
            let counts = counts.iter().flat_map(|counts| counts.as_primitive::<Int64Type>().values().to_vec());
            prop_assert_eq!(Vec::from_iter(counts), expected.map(|values| values.len() as i64));
        }
    }
}
