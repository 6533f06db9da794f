//! Timestamps count microseconds, and reach from the year 1 to 9999. DataFusion's own count nanoseconds and end in
//! 2262, so SQL's TIMESTAMP and whatever is compared with a timestamp get our type instead.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast};
use datafusion::optimizer::AnalyzerRule;
use datafusion::sql::sqlparser::ast;
use eddyline_api::ColumnType;
use eddyline_storage::arrow_field;

use crate::session::rewrite_expressions;

#[derive(Debug)]
pub struct Timestamps;

impl TypePlanner for Timestamps {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let is_timestamp = matches!(sql_type, ast::DataType::Timestamp(None, _) | ast::DataType::Datetime(None));
        Ok(is_timestamp.then(|| Arc::new(arrow_field("", &ColumnType::Timestamp, true))))
    }
}

/// Must run before DataFusion's type coercion.
impl AnalyzerRule for Timestamps {
    fn name(&self) -> &str {
        "timestamps"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_expressions(plan, align)
    }
}

fn align(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::BinaryExpr(binary) if binary.op.negate().is_some() && binary.op.swap().is_some() => {
            vec![&mut binary.left, &mut binary.right]
        }
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => std::iter::once(&mut *list.expr).chain(&mut list.list).collect(),
        _ => Vec::new(),
    };
    let types: Vec<_> = operands.iter().map(|operand| operand.get_type(schema).ok()).collect();
    let Some(ours) =
        types.iter().flatten().find(|found| matches!(found, DataType::Timestamp(TimeUnit::Microsecond, _)))
    else {
        return Transformed::no(expr);
    };
    for (operand, found) in operands.into_iter().zip(&types) {
        if matches!(found, Some(DataType::Utf8 | DataType::Utf8View | DataType::Date32)) {
            *operand = cast(std::mem::take(operand), ours.clone());
        }
    }
    Transformed::yes(expr)
}
