//! NaN is greater than every number, and -0.0 equals 0. Arrow orders floats by their bits, so a NaN with its sign set
//! would be the least, and -0.0 would come before 0. Stored NaNs never have the sign; this rule clears it on computed
//! ones, and on the zeros of sort keys.

mod extreme;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Distinct, DistinctOn, Expr, ExprSchemable, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Sort, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
pub use extreme::Extreme;

use crate::markers::arguments;
use crate::session::rewrite_expressions;

const VALUE: &str = "unsigned_nan";
const SORT_KEY: &str = "sort_key";

pub fn functions() -> [ScalarUDF; 2] {
    [VALUE, SORT_KEY].map(function)
}

fn function(name: &'static str) -> ScalarUDF {
    ClearSign(name, Signature::any(1, Volatility::Immutable)).into()
}

/// The column by which `key` sorts, if it does no more than `as_sort_key` to one.
pub fn sorted_column(key: &Expr) -> Option<&Column> {
    match arguments(key, SORT_KEY).or(arguments(key, VALUE)) {
        Some([inner]) => sorted_column(inner),
        _ => key.try_as_col(),
    }
}

/// The values with one form for those that tie.
pub fn as_sort_key(values: &ArrayRef) -> ArrayRef {
    clear_signs(values, 0.0)
}

/// Adding 0.0 turns -0.0 into 0.0, and adding -0.0 changes nothing.
fn clear_signs(values: &ArrayRef, zero: f32) -> ArrayRef {
    match (values.as_primitive_opt::<Float32Type>(), values.as_primitive_opt::<Float64Type>()) {
        (Some(narrow), _) => {
            Arc::new(narrow.unary::<_, Float32Type>(|value| if value.is_nan() { f32::NAN } else { value + zero }))
        }
        (_, Some(wide)) => Arc::new(
            wide.unary::<_, Float64Type>(|value| if value.is_nan() { f64::NAN } else { value + f64::from(zero) }),
        ),
        _ => values.clone(),
    }
}

#[derive(Debug)]
pub struct UnsignedNan;

impl AnalyzerRule for UnsignedNan {
    fn name(&self) -> &str {
        "unsigned_nan"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let plan = rewrite_expressions(plan, wrap)?.transform_up_with_subqueries(|mut step| {
            match &mut step {
                LogicalPlan::Sort(Sort { expr, input, .. }) => {
                    wrap_keys(expr.iter_mut().map(|key| &mut key.expr), input.schema())
                }
                LogicalPlan::Distinct(Distinct::On(DistinctOn { on_expr, sort_expr: Some(keys), input, .. })) => {
                    wrap_keys(keys.iter_mut().skip(on_expr.len()).map(|key| &mut key.expr), input.schema());
                }
                _ => return Ok(Transformed::no(step)),
            }
            Ok(Transformed::yes(step))
        });
        Ok(plan?.data)
    }
}

fn is_float(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(expr.get_type(schema), Ok(DataType::Float32 | DataType::Float64))
}

fn wrap_keys<'a>(keys: impl Iterator<Item = &'a mut Expr>, schema: &DFSchema) {
    for key in keys.filter(|key| is_float(key, schema)) {
        *key = function(SORT_KEY).call(vec![std::mem::take(key)]);
    }
}

fn wrap(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let computes = matches!(expr, Expr::BinaryExpr(_) | Expr::Negative(_) | Expr::ScalarFunction(_));
    if computes && is_float(&expr, schema) {
        return Transformed::yes(function(VALUE).call(vec![expr]));
    }
    match &mut expr {
        Expr::WindowFunction(call) => {
            let keys = call.params.order_by.iter_mut().map(|key| &mut key.expr);
            wrap_keys(keys.chain(&mut call.params.partition_by), schema);
        }
        Expr::AggregateFunction(call) if ["first_value", "last_value"].contains(&call.func.name()) => {
            wrap_keys(call.params.order_by.iter_mut().map(|key| &mut key.expr), schema);
        }
        Expr::AggregateFunction(call) if call.params.args.iter().all(|values| is_float(values, schema)) => {
            call.func = Extreme::instead_of(call.func.name()).unwrap_or(call.func.clone());
        }
        _ => return Transformed::no(expr),
    }
    Transformed::yes(expr)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ClearSign(&'static str, Signature);

impl ScalarUDFImpl for ClearSign {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        Ok(arguments.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(clear_signs(&values, if self.0 == SORT_KEY { 0.0 } else { -0.0 })))
    }
}
