//! Collects floats into a list, in no order and without the NULLs, for a percentile. It does what `array_agg` could,
//! but several times as fast.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Float64Type};
use datafusion::common::{ScalarValue, resources_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::accumulate::accumulate;

use super::list::list_of;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct FloatList;

impl FloatList {
    pub const NAME: &str = "float_list";

    pub fn function() -> Arc<AggregateUDF> {
        Arc::new(Self.into())
    }
}

impl AggregateUDFImpl for FloatList {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn signature(&self) -> &Signature {
        static FLOAT: LazyLock<Signature> =
            LazyLock::new(|| Signature::exact(vec![DataType::Float64], Volatility::Immutable));
        &FLOAT
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(list_of(DataType::Float64))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Lists::of(1)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Lists::of(0)))
    }
}

/// The values of each group. Without GROUP BY there is one group.
#[derive(Debug)]
struct Lists {
    lists: Vec<Vec<f64>>,
    /// The total length of `lists`.
    values: usize,
}

impl Lists {
    fn of(groups: usize) -> Self {
        Self { lists: vec![Vec::new(); groups], values: 0 }
    }
}

impl GroupsAccumulator for Lists {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.lists.resize(count, Vec::new());
        accumulate(groups, values[0].as_primitive::<Float64Type>(), filter, |group, value| {
            self.lists[group].push(value);
            self.values += 1;
        });
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.lists.resize(count, Vec::new());
        let states = states[0].as_list::<i32>();
        let values = states.values().as_primitive::<Float64Type>().values();
        for (group, ends) in groups.iter().zip(states.offsets().windows(2)) {
            self.lists[*group].extend_from_slice(&values[ends[0] as usize..ends[1] as usize]);
            self.values += (ends[1] - ends[0]) as usize;
        }
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        if i32::try_from(self.values).is_err() {
            return resources_err!("{} values are too many for a percentile", self.values);
        }
        let lists = emit_to.take_needed(&mut self.lists);
        let (offsets, values) = (OffsetBuffer::from_lengths(lists.iter().map(Vec::len)), lists.concat());
        self.values -= values.len();
        let field = Field::new_list_field(DataType::Float64, true);
        Ok(Arc::new(ListArray::try_new(field.into(), offsets, Arc::new(Float64Array::from(values)), None)?))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![GroupsAccumulator::evaluate(self, emit_to)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut lists, rows) = (Self::of(0), values[0].len());
        GroupsAccumulator::update_batch(&mut lists, values, &Vec::from_iter(0..rows), filter, rows)?;
        GroupsAccumulator::state(&mut lists, EmitTo::All)
    }

    fn size(&self) -> usize {
        // A vector has room for at least 4 values, and for up to twice as many as it holds.
        self.lists.capacity() * size_of::<Vec<f64>>() + (4 * self.lists.len() + 2 * self.values) * size_of::<f64>()
    }
}

impl Accumulator for Lists {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.lists[0].extend(values[0].as_primitive::<Float64Type>().iter().flatten());
        self.values = self.lists[0].len();
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::merge_batch(self, states, &vec![0; states[0].len()], 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![Accumulator::evaluate(self)?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let list = GroupsAccumulator::evaluate(&mut std::mem::replace(self, Self::of(1)), EmitTo::All)?;
        ScalarValue::try_from_array(&list, 0)
    }

    fn size(&self) -> usize {
        GroupsAccumulator::size(self)
    }
}
