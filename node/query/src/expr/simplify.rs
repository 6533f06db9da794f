//! Constant folding, and simplifications that are valid in three-valued logic.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, binary_expr, lit};
use datafusion::physical_expr::create_physical_expr;

use crate::functions::only_value;

/// The memory needed to evaluate a constant expression is estimated as its operands' size times this factor.
const FOLD_COPIES: u64 = 4;
/// An expression is not folded into a literal if its value is a list or a struct of more bytes than this. Such a
/// literal would make planning slow, since DataFusion prints and hashes each element many times, and planning cannot be
/// interrupted.
const MAX_NESTED_BYTES: usize = 4 << 20;

/// Replaces a constant expression by its value. `expr` is constant if it is not volatile and all its operands are
/// literals. If the evaluation fails or lacks memory, `expr` is returned unchanged, so that an error is raised only if
/// a row needs the value.
fn fold(expr: Expr) -> Expr {
    let mut is_constant = !matches!(expr, Expr::Column(_) | Expr::Literal(..)) && !expr.is_volatile_node();
    let mut bytes = 0;
    drop(expr.apply_children(|operand| {
        is_constant &= operand.as_literal().inspect(|value| bytes += value.size() as u64).is_some();
        Ok(TreeNodeRecursion::Continue)
    }));
    let claim = is_constant.then(|| eddyline_memory::claim(FOLD_COPIES * bytes).ok()).flatten();
    let value = claim.and_then(|_claim| evaluate(&expr).ok());
    value.filter(|value| !value.data_type().is_nested() || value.size() <= MAX_NESTED_BYTES).map_or(expr, lit)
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
    only_value(&physical.evaluate(&row)?.into_array(1)?)
}

/// Simplifies a filter condition. The result is true for exactly the same rows, but may be false where `expr` is NULL.
pub fn condition(expr: Expr) -> Result<Expr> {
    Ok(only_truth(expr.transform_up(|expr| Ok(Transformed::yes(simplified(expr))))?.data))
}

/// Simplifies `expr` by treating NULL as false, as a filter does. For example, `x IS TRUE` becomes `x`.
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

/// Builds `left OR right`, factoring out common conjuncts: `(a AND b) OR (a AND c)` becomes `a AND (b OR c)`. That lets
/// `a` become a join key.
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

/// Simplifies the root of `expr`. Its operands must be simplified already.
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
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(op) => comparison(*left, op, *right),
        other => other,
    }
}

/// Builds a comparison in the one form that DataFusion's optimizer treats correctly. Given two bounds on a column, as in
/// `x > 1 AND x > 2`, it keeps only the tighter one. To find that one, it assumes that each literal is on the right, is
/// not NULL, and is not the float -0.
fn comparison(left: Expr, op: Operator, right: Expr) -> Expr {
    let (left, op, right) =
        if left.as_literal().is_some() { (right, op.swap().unwrap_or(op), left) } else { (left, op, right) };
    let right = match right.as_literal() {
        _ if matches!(op, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom) => right,
        Some(value) if value.is_null() && left.try_as_col().is_some() => return lit(ScalarValue::Boolean(None)),
        // Adding 0 turns -0 into 0, and changes no other value.
        Some(ScalarValue::Float32(Some(value))) => lit(value + 0.0),
        Some(ScalarValue::Float64(Some(value))) => lit(value + 0.0),
        _ => right,
    };
    binary_expr(left, op, right)
}

fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// `NOT expr`, with the negation pushed down as far as possible.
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
