//! Finds the group of each row. If the rows have [`Codes`], only one row with each code is looked up.
//!
//! Each grouping key has a hash table that numbers its values, so a dictionary's values are looked up once, not once
//! per row. With several keys, further tables number the pairs: the first key's number with the second's, that pair's
//! number with the third key's, and so on.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::HashMap;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use eddyline_storage::Encoded;

use crate::exec::scan::codes::Codes;
use crate::expr::size::widest_row;

/// The groups seen so far, numbered from 0.
pub struct Groups {
    /// The values of each key.
    values: Vec<Box<dyn GroupValues>>,
    /// One table for each key after the first. The last table numbers the groups.
    pairs: Vec<Pairs>,
    /// With several keys, a bound on the size of one group's keys.
    widest: usize,
    schema: SchemaRef,
}

#[derive(Default)]
struct Pairs {
    numbers: HashMap<u64, u32>,
    by_number: Vec<(u32, u32)>,
}

impl Pairs {
    fn number(&mut self, left: usize, right: usize) -> usize {
        let add = || {
            self.by_number.push((left as u32, right as u32));
            self.by_number.len() as u32 - 1
        };
        *self.numbers.entry((left as u64) << 32 | right as u64).or_insert_with(add) as usize
    }
}

impl Groups {
    /// `schema` has a field for each grouping key.
    pub fn new(schema: SchemaRef) -> Result<Self> {
        let table = |field: &_| new_group_values(Schema::new([Arc::clone(field)]).into(), &GroupOrdering::None);
        let values: Vec<_> = schema.fields().iter().map(table).collect::<Result<_>>()?;
        Ok(Self { pairs: values[1..].iter().map(|_| Pairs::default()).collect(), values, widest: 0, schema })
    }

    pub fn count(&self) -> usize {
        self.pairs.last().map_or(self.values[0].len(), |pairs| pairs.by_number.len())
    }

    /// Includes the keys that [`Self::take`] would build.
    pub fn memory_bytes(&self) -> usize {
        let pairs = self.pairs.iter().map(|pairs| pairs.numbers.allocation_size() + 8 * pairs.by_number.capacity());
        self.values.iter().map(|values| values.size()).chain(pairs).sum::<usize>() + self.count() * self.widest
    }

    /// Returns the keys of all groups in order, and forgets the groups.
    pub fn take(&mut self) -> Result<Vec<ArrayRef>> {
        let mut numbers = Vec::from_iter(0..self.count() as u32);
        let Self { values, pairs, .. } = std::mem::replace(self, Self::new(self.schema.clone())?);
        let mut keys = Vec::new();
        for mut values in values {
            keys.extend(values.emit(EmitTo::All)?);
        }
        for (key, pairs) in keys[1..].iter_mut().zip(&pairs).rev() {
            let own: Vec<_>;
            (numbers, own) = numbers.iter().map(|number| pairs.by_number[*number as usize]).unzip();
            *key = take(key, &UInt32Array::from(own), None)?;
        }
        if !pairs.is_empty() {
            keys[0] = take(&keys[0], &UInt32Array::from(numbers), None)?;
        }
        Ok(keys)
    }

    /// Sets `groups` to the group number of each row, and adds the groups that are new.
    pub fn find(&mut self, keys: &[Encoded], groups: &mut Vec<usize>) -> Result<()> {
        let Some(codes) = Codes::of(keys)? else { return self.look_up(keys, groups) };
        let mut found = Vec::new();
        self.look_up(&codes.first_rows_of(keys)?, &mut found)?;
        groups.clear();
        groups.extend(codes.spread(&found));
        Ok(())
    }

    fn look_up(&mut self, keys: &[Encoded], groups: &mut Vec<usize>) -> Result<()> {
        groups.clear();
        if let [key] = keys {
            return self.values[0].intern(&[key.decoded()?], groups);
        }
        self.widest = self.widest.max(widest_row(keys.iter().map(|key| &key.values)) as usize);
        *groups = numbers_of(&mut *self.values[0], &keys[0])?;
        for ((key, values), pairs) in keys[1..].iter().zip(&mut self.values[1..]).zip(&mut self.pairs) {
            for (group, number) in groups.iter_mut().zip(numbers_of(&mut **values, key)?) {
                *group = pairs.number(*group, number);
            }
        }
        Ok(())
    }
}

/// The number of each row's value in `values`. This may also add values that no row has.
fn numbers_of(values: &mut dyn GroupValues, key: &Encoded) -> Result<Vec<usize>> {
    let mut numbers = Vec::new();
    let Some(keys) = key.keys.as_ref().filter(|_| key.values.len() < key.rows()) else {
        return values.intern(&[key.decoded()?], &mut numbers).map(|()| numbers);
    };
    values.intern(std::slice::from_ref(&key.values), &mut numbers)?;
    Ok(keys.values().iter().map(|key| numbers[usize::from(*key)]).collect())
}
