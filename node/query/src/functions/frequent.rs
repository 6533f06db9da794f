//! `approx_top_k`, by the Misra-Gries summary.
//!
//! It keeps at most twice `capacity` counters. When there are more, it subtracts the same amount from all, so that at
//! most `capacity` stay above 0. A count is therefore too low by at most `rows / capacity`, and is exact if there are
//! few different values. Summaries merge by adding their counts.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, UInt64Array};
use arrow::datatypes::{DataType, Field, FieldRef, UInt64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use datafusion::physical_expr::expressions::Literal;

use super::list::list_of;

pub const MAX_K: i64 = 10_000;
const MIN_CAPACITY: usize = 1_000;
const COUNTERS_PER_VALUE: usize = 10;

/// Takes byte strings and a constant K. Returns the K most frequent, the most frequent first, and ties in byte order.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct MostFrequent;

impl MostFrequent {
    pub fn function() -> Arc<AggregateUDF> {
        Arc::new(Self.into())
    }
}

impl AggregateUDFImpl for MostFrequent {
    fn name(&self) -> &str {
        "most_frequent_keys"
    }

    fn signature(&self) -> &Signature {
        static KEYS_AND_K: LazyLock<Signature> =
            LazyLock::new(|| Signature::exact(vec![DataType::Binary, DataType::Int64], Volatility::Immutable));
        &KEYS_AND_K
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(list_of(DataType::Binary))
    }

    fn state_fields(&self, arguments: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let field = |(name, element)| Field::new(format!("{}[{name}]", arguments.name), list_of(element), true).into();
        Ok([("keys", DataType::Binary), ("counts", DataType::UInt64)].map(field).into())
    }

    fn accumulator(&self, arguments: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        match arguments.exprs[1].downcast_ref::<Literal>().map(Literal::value) {
            Some(ScalarValue::Int64(Some(k))) => Ok(Box::new(Summary { k: *k as usize, ..Summary::default() })),
            _ => internal_err!("K is not a constant"),
        }
    }
}

#[derive(Debug, Default)]
struct Summary {
    k: usize,
    counts: HashMap<Box<[u8]>, u64>,
    key_bytes: usize,
}

impl Summary {
    fn add(&mut self, key: &[u8], count: u64) {
        if let Some(known) = self.counts.get_mut(key) {
            return *known += count;
        }
        let capacity = MIN_CAPACITY.max(COUNTERS_PER_VALUE * self.k);
        if self.counts.len() >= 2 * capacity {
            let mut counts = Vec::from_iter(self.counts.values().copied());
            let (_, &mut least, _) = counts.select_nth_unstable(capacity - 1);
            // Equal counts may all reach 0. Those that fit stay, so that there are always K values to return.
            let mut spare = capacity - counts.iter().filter(|count| **count > least).count();
            self.counts.retain(|_, count| {
                let is_kept =
                    *count > least || *count == least && spare.checked_sub(1).map(|left| spare = left).is_some();
                *count = count.saturating_sub(least);
                is_kept
            });
            self.key_bytes = self.counts.keys().map(|key| key.len()).sum();
        }
        self.key_bytes += key.len();
        self.counts.insert(key.into(), count);
    }
}

fn as_list(values: impl Array + 'static) -> ScalarValue {
    SingleRowListArrayBuilder::new(Arc::new(values)).build_list_scalar()
}

impl Accumulator for Summary {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        values[0].as_binary::<i32>().iter().flatten().for_each(|key| self.add(key, 1));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let [keys, counts] = [0, 1].map(|column| states[column].as_list::<i32>().iter().flatten());
        for (keys, counts) in keys.zip(counts) {
            let counts = counts.as_primitive::<UInt64Type>().values();
            keys.as_binary::<i32>().iter().flatten().zip(counts).for_each(|(key, count)| self.add(key, *count));
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let counts = UInt64Array::from_iter_values(self.counts.values().copied());
        Ok(vec![as_list(BinaryArray::from_iter_values(self.counts.keys())), as_list(counts)])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut ranked = Vec::from_iter(self.counts.iter().map(|(key, count)| (std::cmp::Reverse(*count), key)));
        ranked.sort_unstable();
        Ok(match ranked.is_empty() {
            true => ScalarValue::new_null_list(DataType::Binary, true, 1),
            false => as_list(BinaryArray::from_iter_values(ranked.into_iter().take(self.k).map(|(_, key)| key))),
        })
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.key_bytes + self.counts.capacity() * size_of::<(Box<[u8]>, u64)>()
    }
}
