//! `count(DISTINCT …)` of integers. Ids and counters usually lie close together, so their repeats are found with a
//! bitmap instead of a hash set.

mod grouped;
mod set;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature};
use grouped::IntegerSets;
use set::IntegerSet;

/// Converts between integer types. Arrow's default cast is several times slower, since it tracks which values fit.
fn converted(values: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// Its state is that of DataFusion's `count`: a list of the distinct values.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct CountDistinct(Arc<AggregateUDF>);

impl CountDistinct {
    pub const NAME: &str = "integer_count_distinct";

    pub fn function() -> Arc<AggregateUDF> {
        Arc::new(Self(count_udaf()).into())
    }
}

impl AggregateUDFImpl for CountDistinct {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn is_nullable(&self) -> bool {
        false
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        Ok(0_i64.into())
    }

    fn state_fields(&self, call: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        self.0.state_fields(call)
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(IntegerSet::new(call.expr_fields[0].data_type().clone())))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(IntegerSets::new(call.expr_fields[0].data_type().clone())))
    }
}
