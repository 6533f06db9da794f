//! Short-circuit evaluation. DataFusion computes both sides of AND and OR for a whole batch, so
//! `n = 0 OR total / n > 1` would divide by zero. A side that can fail is put in a CASE, which computes it only for
//! the rows that need it.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, LogicalPlan, Operator, binary_expr, lit};

use crate::functions::can_fail;

/// The CASE for a value has the right side twice, so nested ones double at each step.
const MAX_REPEATED_NODES: usize = 500;

/// Runs last, since a CASE hides its conditions from the other rules. A scan guards its own filters.
pub fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up(|step| match step {
        LogicalPlan::Filter(_) => step.map_expressions(|condition| guarded_condition(condition).map(Transformed::yes)),
        LogicalPlan::Projection(_) | LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => {
            step.map_expressions(guard)
        }
        _ => Ok(Transformed::no(step)),
    });
    Ok(rewritten?.data)
}

pub fn guarded(value: Expr) -> Result<Expr> {
    Ok(guard(value)?.data)
}

/// For a filter, in which NULL and false are alike.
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

fn guard(value: Expr) -> Result<Transformed<Expr>> {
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
