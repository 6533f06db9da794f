//! Simplifications that hold in three-valued logic.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion::physical_expr::create_physical_expr;

use crate::functions::value::ROW_KEY;

#[derive(Debug)]
pub struct Simplify;

impl OptimizerRule for Simplify {
    fn name(&self) -> &str {
        "simplify"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    /// The analyzer has folded all expressions, but conditions change as they move through projections.
    fn rewrite(&self, mut plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match &mut plan {
            LogicalPlan::Filter(filter) => {
                filter.predicate =
                    with_row_keys(condition(std::mem::take(&mut filter.predicate))?, filter.input.as_ref())
            }
            LogicalPlan::Join(join) => join.filter = join.filter.take().map(condition).transpose()?.map(row_keys),
            LogicalPlan::TableScan(scan) => {
                let filters = scan.filters.drain(..).map(condition).collect::<Result<Vec<_>>>()?;
                scan.filters =
                    filters.iter().flat_map(split_conjunction).filter(|part| **part != lit(true)).cloned().collect();
            }
            _ => return Ok(Transformed::no(plan)),
        }
        Ok(Transformed::yes(plan))
    }
}

/// The value of `expr`, if its operands are constants. One that fails is left to fail when a row needs it.
fn fold(expr: Expr) -> Expr {
    let mut is_constant = !matches!(expr, Expr::Column(_) | Expr::Literal(..)) && !expr.is_volatile_node();
    drop(expr.apply_children(|operand| {
        is_constant &= operand.as_literal().is_some();
        Ok(TreeNodeRecursion::Continue)
    }));
    is_constant.then(|| evaluate(&expr).ok()).flatten().map_or(expr, lit)
}

pub fn evaluate(constant: &Expr) -> Result<ScalarValue> {
    let physical = create_physical_expr(
        constant,
        &DFSchema::empty(),
        &ExecutionProps::new(),
        &PhysicalPlanningContext::default(),
    )?;
    let row = RecordBatch::try_new_with_options(
        Arc::new(Schema::empty()),
        Vec::new(),
        &RecordBatchOptions::new().with_row_count(Some(1)),
    )?;
    ScalarValue::try_from_array(&physical.evaluate(&row)?.into_array(1)?, 0)
}

/// A simpler expression that is true where `expr` is. It may be false where `expr` is NULL.
pub fn condition(expr: Expr) -> Result<Expr> {
    Ok(only_truth(expr.transform_up(|expr| Ok(Transformed::yes(simplified(expr))))?.data))
}

fn only_truth(expr: Expr) -> Expr {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            simplified(only_truth(*left).and(only_truth(*right)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            factored(only_truth(*left), only_truth(*right))
        }
        Expr::IsTrue(inner) => only_truth(*inner),
        Expr::Literal(value, _) if value.is_null() => lit(false),
        other => other,
    }
}

/// `(a AND b) OR (a AND c)` as `a AND (b OR c)`, where `a` can be a join's key.
fn factored(left: Expr, right: Expr) -> Expr {
    let (left_parts, right_parts) = (split_conjunction(&left), split_conjunction(&right));
    let common: Vec<_> =
        left_parts.iter().filter(|part| right_parts.contains(part) && !part.is_volatile()).copied().collect();
    if common.is_empty() {
        return simplified(left.or(right));
    }
    let rest = |parts: &[&Expr]| {
        conjunction(parts.iter().filter(|part| !common.contains(part)).copied().cloned()).unwrap_or(lit(true))
    };
    let either = simplified(rest(&left_parts).or(rest(&right_parts)));
    common.into_iter().rev().fold(either, |all, part| simplified(part.clone().and(all)))
}

/// One step of simplification, for an expression whose operands have had theirs.
pub fn simplified(expr: Expr) -> Expr {
    match fold(expr) {
        Expr::Not(inner) => negated(*inner),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let (neutral, decisive) = (lit(op == Operator::And), lit(op == Operator::Or));
            match (*left, *right) {
                (left, right) if left == decisive || right == decisive => decisive,
                (left, kept) if left == neutral => kept,
                (kept, right) if right == neutral => kept,
                (left, right) => binary_expr(left, op, right),
            }
        }
        // DataFusion compares the bounds on a column rightly only if each has the column first.
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if left.as_literal().is_some() && is_comparison(op) => {
            binary_expr(*right, op.swap().unwrap_or(op), *left)
        }
        other => other,
    }
}

fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

fn negated(expr: Expr) -> Expr {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            simplified(negated(*left).or(negated(*right)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            simplified(negated(*left).and(negated(*right)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(op) => {
            binary_expr(*left, op.negate().unwrap_or(op), *right)
        }
        Expr::Not(inner) => *inner,
        Expr::IsNull(inner) => Expr::IsNotNull(inner),
        Expr::IsNotNull(inner) => Expr::IsNull(inner),
        Expr::InList(list) => list.expr.in_list(list.list, !list.negated),
        other => fold(!other),
    }
}

/// Above a join, where DataFusion would make the condition that join's.
fn with_row_keys(condition: Expr, input: &LogicalPlan) -> Expr {
    if matches!(input, LogicalPlan::Join(_)) { row_keys(condition) } else { condition }
}

/// `IS NOT DISTINCT FROM` as an equality. As a key of its own kind, it would make the join's other keys match NULLs too.
fn row_keys(condition: Expr) -> Expr {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => row_keys(*left).and(row_keys(*right)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::IsNotDistinctFrom, right })
            if right.as_literal().is_none() =>
        {
            ROW_KEY.call(vec![*left]).eq(ROW_KEY.call(vec![*right]))
        }
        other => other,
    }
}
