//! `sum` of integers, in 128 bits, so that no realistic number of rows overflows it. DataFusion's `sum` would have to
//! be given decimals for that, and the cast costs more than the sum.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, PrimitiveArray, downcast_integer};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type};
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::accumulate::NullState;
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::nulls::filtered_null_mask;

/// The type of DataFusion's `sum` of 20-digit decimals.
const DIGITS: u8 = 30;
const SUM: DataType = DataType::Decimal128(DIGITS, 0);

/// Evaluates `$body` with `$values` bound to `$array` as an array of integers, or of sums.
macro_rules! with_values {
    ($array:expr, |$values:ident| $body:expr) => {{
        macro_rules! as_type {
            ($type:ty) => {{
                let $values = $array.as_primitive::<$type>();
                Ok($body)
            }};
        }
        downcast_integer! {
            $array.data_type() => (as_type),
            DataType::Decimal128(..) => as_type!(Decimal128Type),
            other => internal_err!("{other} is not an integer")
        }
    }};
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct IntegerSum;

impl IntegerSum {
    pub const NAME: &str = "integer_sum";

    pub fn function() -> Arc<AggregateUDF> {
        Arc::new(Self.into())
    }
}

impl AggregateUDFImpl for IntegerSum {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(SUM)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Sum(None)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Sums::default()))
    }
}

/// `None` until it has been given a value that is not NULL.
#[derive(Debug)]
struct Sum(Option<i128>);

fn sum<T: ArrowPrimitiveType<Native: Into<i128>>>(values: &PrimitiveArray<T>) -> i128 {
    match values.nulls().filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => nulls.valid_indices().map(|row| values.value(row).into()).sum(),
        // 64 bits are enough for one batch of narrow integers, and let the compiler use SIMD.
        None if size_of::<T::Native>() < 8 => values.values().iter().map(|it| (*it).into() as i64).sum::<i64>().into(),
        None => values.values().iter().map(|value| (*value).into()).sum(),
    }
}

impl Accumulator for Sum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        if values[0].null_count() < values[0].len() {
            *self.0.get_or_insert(0) += with_values!(values[0], |values| sum(values))?;
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Decimal128(self.0, DIGITS, 0))
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

#[derive(Default)]
struct Sums {
    sums: Vec<i128>,
    nulls: NullState,
}

fn array(sums: Vec<i128>, nulls: Option<NullBuffer>) -> ArrayRef {
    Arc::new(Decimal128Array::new(sums.into(), nulls).with_data_type(SUM))
}

fn widened<T: ArrowPrimitiveType<Native: Into<i128>>>(values: &PrimitiveArray<T>) -> Vec<i128> {
    values.values().iter().map(|value| (*value).into()).collect()
}

impl Sums {
    fn add<T>(&mut self, values: &PrimitiveArray<T>, groups: &[usize], filter: Option<&BooleanArray>)
    where
        T: ArrowPrimitiveType<Native: Into<i128>> + Send,
    {
        let sums = &mut self.sums[..];
        self.nulls.accumulate(groups, values, filter, sums.len(), |group, value| sums[group] += value.into());
    }
}

impl GroupsAccumulator for Sums {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.sums.resize(count, 0);
        with_values!(values[0], |values| self.add(values, groups, filter))
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(states, groups, None, count)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        Ok(array(emit_to.take_needed(&mut self.sums), self.nulls.build(emit_to)))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit_to)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let sums = with_values!(values[0], |values| widened(values))?;
        Ok(vec![array(sums, filtered_null_mask(filter, &values[0]))])
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.nulls.size()
    }
}
