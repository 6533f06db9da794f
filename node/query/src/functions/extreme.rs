//! `min` and `max` of floats. With GROUP BY, DataFusion's versions forget a NaN as soon as a number follows it, and
//! mishandle the infinities.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::datatypes::{ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Float32Type, Float64Type};
use datafusion::error::Result;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Extreme {
    /// A value replaces the best so far if `value.compare(best)` equals this: `Less` for `min`, `Greater` for `max`.
    wins: Ordering,
    stock: Arc<AggregateUDF>,
}

impl Extreme {
    /// Returns the aggregate to use on floats in place of DataFusion's `min` or `max`. `None` for any other `name`.
    pub fn instead_of(name: &str) -> Option<Arc<AggregateUDF>> {
        let extreme = match name {
            "min" => Self { wins: Ordering::Less, stock: min_udaf() },
            "max" => Self { wins: Ordering::Greater, stock: max_udaf() },
            _ => return None,
        };
        Some(Arc::new(extreme.into()))
    }

    fn for_groups<T: ArrowPrimitiveType + Send>(
        &self,
        least: T::Native,
        greatest: T::Native,
    ) -> Box<dyn GroupsAccumulator> {
        let wins = self.wins;
        let keep_better = move |best: &mut T::Native, value: T::Native| {
            if value.compare(*best) == wins {
                *best = value;
            }
        };
        let worst = if wins == Ordering::Less { greatest } else { least };
        Box::new(PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, keep_better).with_starting_value(worst))
    }
}

impl AggregateUDFImpl for Extreme {
    fn name(&self) -> &str {
        if self.wins == Ordering::Less { "float_min" } else { "float_max" }
    }

    fn signature(&self) -> &Signature {
        self.stock.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.stock.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.stock.return_type(arguments)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        self.stock.accumulator(call)
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs<'_>) -> bool {
        matches!(call.return_type(), DataType::Float32 | DataType::Float64)
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(match call.return_type() {
            DataType::Float32 => self.for_groups::<Float32Type>(f32::NEG_INFINITY, f32::NAN),
            _ => self.for_groups::<Float64Type>(f64::NEG_INFINITY, f64::NAN),
        })
    }
}
