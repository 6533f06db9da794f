//! Short-circuit evaluation of AND and OR.
//!
//! DataFusion evaluates both operands for a whole batch, so `n = 0 OR total / n > 1` would divide by zero. To *guard* a
//! right operand that can fail is to put it in a CASE, which evaluates it only for the rows that need it.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator, binary_expr, lit};

use crate::functions::can_fail;

/// [`guard`] leaves an AND or an OR alone if its right operand has more expression nodes than this. The CASE that
/// `guard` builds contains that operand twice, so without a limit an expression could double in size with each level of
/// nesting.
const MAX_REPEATED_NODES: usize = 500;

pub fn guarded(value: Expr) -> Result<Expr> {
    Ok(guard(value)?.data)
}

/// Makes AND and OR in a filter short-circuit if their right operand can fail. A filter treats NULL as false, so a
/// simpler CASE than that of [`guard`] will do: `a AND b` becomes `CASE WHEN a THEN b ELSE false END`.
pub fn guarded_condition(condition: Expr) -> Result<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) = condition else {
        return guarded(condition);
    };
    let needs_guard = can_fail(&right);
    let (left, right) = (guarded_condition(*left)?, guarded_condition(*right)?);
    let (if_true, otherwise) = match op {
        _ if !needs_guard => return Ok(binary_expr(left, op, right)),
        Operator::And => (right, lit(false)),
        _ => (lit(true), right),
    };
    Ok(Expr::Case(Case::new(None, vec![(Box::new(left), Box::new(if_true))], Some(Box::new(otherwise)))))
}

/// Makes AND and OR short-circuit if their right operand can fail and has at most [`MAX_REPEATED_NODES`] nodes. NULL
/// results are preserved: `a OR b` becomes `CASE a WHEN true THEN true WHEN false THEN b ELSE b OR NULL END`.
pub fn guard(value: Expr) -> Result<Transformed<Expr>> {
    value.transform_up(|expr| match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right })
            if can_fail(&right) && is_small(&right) =>
        {
            let decisive = op == Operator::Or;
            let beside_null = binary_expr(Expr::clone(&right), op, lit(ScalarValue::Boolean(None)));
            let branches = vec![(Box::new(lit(decisive)), Box::new(lit(decisive))), (Box::new(lit(!decisive)), right)];
            Ok(Transformed::yes(Expr::Case(Case::new(Some(left), branches, Some(Box::new(beside_null))))))
        }
        other => Ok(Transformed::no(other)),
    })
}

fn is_small(expr: &Expr) -> bool {
    let mut nodes = 0;
    let is_too_large = expr.exists(|_| {
        nodes += 1;
        Ok(nodes > MAX_REPEATED_NODES)
    });
    is_too_large.is_ok_and(|is_too_large| !is_too_large)
}
