//! Where DataFusion's own choice of a common type would lose values. Its timestamps count nanoseconds and end in
//! 2262, while ours count microseconds and reach 9999; and it reads `1.1` as a float, also beside a decimal.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{
    Cast, Distinct, DistinctOn, Expr, ExprSchemable, LogicalPlan, SortExpr, TryCast, WindowFrame, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::sql::sqlparser::ast;
use eddyline_api::ColumnType;
use eddyline_storage::{arrow_field, arrow_type};

use crate::session::rewrite_expressions;

#[derive(Debug)]
pub struct Operands;

impl TypePlanner for Operands {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let is_timestamp = matches!(sql_type, ast::DataType::Timestamp(None, _) | ast::DataType::Datetime(None));
        Ok(is_timestamp.then(|| Arc::new(arrow_field("", &ColumnType::Timestamp, true))))
    }
}

/// Must run before DataFusion's type coercion.
impl AnalyzerRule for Operands {
    fn name(&self) -> &str {
        "operands"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let plan = plan.transform_up_with_subqueries(|mut step| {
            if let LogicalPlan::Distinct(Distinct::On(DistinctOn { sort_expr: Some(keys), .. })) = &mut step {
                drop_repeated(keys);
            }
            Ok(Transformed::yes(step))
        });
        rewrite_expressions(plan?.data, align)
    }
}

/// A sort key that comes again decides nothing, but makes `first_value` and `last_value` panic.
fn drop_repeated(keys: &mut Vec<SortExpr>) {
    let mut seen = HashSet::new();
    keys.retain(|key| seen.insert(key.expr.clone()));
}

fn align(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    if let Expr::WindowFunction(call) = &mut expr
        && ["row_number", "rank", "dense_rank"].contains(&call.fun.name())
    {
        // They ignore their frame, and the default one cannot range over bytes.
        call.params.window_frame = WindowFrame::new(Some(true));
        return Transformed::yes(expr);
    }
    if let Expr::AggregateFunction(call) = &mut expr {
        drop_repeated(&mut call.params.order_by);
        return Transformed::yes(expr);
    }
    if matches!(&expr, Expr::ScalarFunction(call) if call.name() == "now") {
        return Transformed::yes(cast(expr, arrow_type(&ColumnType::Timestamp)));
    }
    if let Expr::InList(list) = &mut expr
        && list.expr.get_type(schema).is_ok_and(|found| found.is_floating())
        && list.list.iter().any(|value| *value == lit(0_i64) || *value == lit(0.0_f64))
    {
        // A long list is matched by the bits, but -0.0 equals 0.
        list.list.push(lit(-0.0_f64));
    }
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::Cast(Cast { expr: inner, field }) | Expr::TryCast(TryCast { expr: inner, field })
            if field.data_type().is_decimal() =>
        {
            make_decimal(inner);
            Vec::new()
        }
        Expr::BinaryExpr(binary)
            if binary.op.is_numerical_operators() || binary.op.negate().and(binary.op.swap()).is_some() =>
        {
            vec![&mut binary.left, &mut binary.right]
        }
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => std::iter::once(&mut *list.expr).chain(&mut list.list).collect(),
        Expr::Case(case) => {
            case.when_then_expr.iter_mut().map(|(_, then)| &mut **then).chain(case.else_expr.as_deref_mut()).collect()
        }
        Expr::ScalarFunction(call) if ["coalesce", "nvl", "nullif", "greatest", "least"].contains(&call.name()) => {
            call.args.iter_mut().collect()
        }
        _ => return Transformed::no(expr),
    };
    let types: Vec<_> = operands.iter().map(|operand| operand.get_type(schema).unwrap_or(DataType::Null)).collect();
    let timestamp = types.iter().find(|found| matches!(found, DataType::Timestamp(TimeUnit::Microsecond, _)));
    let has_float = operands
        .iter()
        .zip(&types)
        .any(|(operand, found)| found.is_floating() && !matches!(operand, Expr::Literal(..)));
    for (operand, found) in operands.into_iter().zip(&types) {
        match (found, timestamp) {
            (DataType::Utf8 | DataType::Utf8View | DataType::Date32, Some(timestamp)) => {
                if let Expr::Literal(ScalarValue::Utf8(Some(text)), _) = operand
                    && text.len() == "2024-03-01 12:00".len()
                {
                    text.push_str(":00");
                }
                *operand = cast(std::mem::take(operand), timestamp.clone());
            }
            // A decimal has no room for NaN or for a large float.
            _ if found.is_decimal() && has_float => *operand = cast(std::mem::take(operand), DataType::Float64),
            _ if !has_float && types.iter().any(DataType::is_decimal) => make_decimal(operand),
            _ => {}
        }
    }
    Transformed::yes(expr)
}

/// Turns a float literal back into the digits that were written.
fn make_decimal(operand: &mut Expr) {
    let Expr::Literal(ScalarValue::Float64(Some(float)), _) = operand else { return };
    let text = float.to_string();
    let (scale, digits) = (text.split_once('.').map_or(0, |(_, fraction)| fraction.len()), text.replace('.', ""));
    if let (Ok(value), Ok(precision @ ..=38)) = (digits.parse(), u8::try_from(digits.trim_start_matches('-').len())) {
        *operand = lit(ScalarValue::Decimal128(Some(value), precision, scale as i8));
    }
}
