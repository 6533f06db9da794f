//! Rewrites of single expressions, shared by the analyzer, the optimizer and the scans.
//!
//! [`simplify`] folds constants and simplifies conditions. [`guard`] makes AND and OR short-circuit when their right
//! operand can fail. [`size`] estimates the memory that evaluating an expression takes.

pub mod guard;
pub mod simplify;
pub mod size;

use datafusion::logical_expr::Expr;

/// Whether `expr` depends only on the row's values, unlike `random()`. If so, it may be moved within a plan.
pub fn is_row_wise(expr: &Expr) -> bool {
    !expr.is_volatile()
}
