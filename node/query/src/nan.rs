//! NaN is greater than every number. Arrow orders floats by their bits, so a NaN with its sign set would be the
//! least, and arithmetic makes such NaNs. Stored ones never have the sign; this rule clears it on computed ones.

mod extreme;

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
pub use extreme::Extreme;

use crate::session::rewrite_expressions;

#[derive(Debug)]
pub struct UnsignedNan(pub ScalarUDF);

impl Default for UnsignedNan {
    fn default() -> Self {
        Self(ClearSign(Signature::any(1, Volatility::Immutable)).into())
    }
}

impl AnalyzerRule for UnsignedNan {
    fn name(&self) -> &str {
        "unsigned_nan"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_expressions(plan, |expr, schema| self.wrap(expr, schema))
    }
}

impl UnsignedNan {
    fn wrap(&self, mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
        if let Expr::AggregateFunction(call) = &mut expr
            && let Some(extreme) = Extreme::instead_of(call.func.name())
            && call.params.args.iter().all(|values| values.get_type(schema).is_ok_and(|found| found.is_floating()))
        {
            call.func = extreme;
            return Transformed::yes(expr);
        }
        let computes = matches!(expr, Expr::BinaryExpr(_) | Expr::Negative(_) | Expr::ScalarFunction(_));
        match computes && matches!(expr.get_type(schema), Ok(DataType::Float32 | DataType::Float64)) {
            true => Transformed::yes(self.0.call(vec![expr])),
            false => Transformed::no(expr),
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ClearSign(Signature);

impl ScalarUDFImpl for ClearSign {
    fn name(&self) -> &str {
        "unsigned_nan"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        Ok(arguments.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(match values.as_primitive_opt::<Float32Type>() {
            Some(narrow) => {
                Arc::new(narrow.unary::<_, Float32Type>(|value| if value.is_nan() { f32::NAN } else { value }))
            }
            None => {
                let wide = values.as_primitive::<Float64Type>();
                Arc::new(wide.unary::<_, Float64Type>(|value| if value.is_nan() { f64::NAN } else { value }))
            }
        }))
    }
}
