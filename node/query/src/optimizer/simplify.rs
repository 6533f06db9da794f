//! Simplifies the conditions of filters, joins and scans.
//!
//! ```text
//! SELECT * FROM a, b WHERE (a.id = b.id AND a.x > 0) OR (a.id = b.id AND b.y > 0)
//!
//! Before  Filter (a.id = b.id AND a.x > 0) OR (a.id = b.id AND b.y > 0)
//! After   Filter a.id = b.id AND (a.x > 0 OR b.y > 0)
//! ```
//!
//! Later rules can then use `a.id = b.id` as a join key.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, lit};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::expr::simplify::condition;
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

    /// Simplifies the conditions of one plan node. The analyzer has already folded constants once, but pushing a
    /// condition through a projection can expose more constants to fold.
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

/// DataFusion's rule that pushes filters down, with each filter simplified just before the rule looks at it. The rule
/// relies on simplified comparisons, and pushing a filter through a projection can create comparisons that are not.
#[derive(Debug)]
pub struct PushDownSimplified;

impl OptimizerRule for PushDownSimplified {
    fn name(&self) -> &str {
        "push_down_filter"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        PushDownFilter::new().apply_order()
    }

    fn rewrite(&self, mut plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::Filter(filter) = &mut plan {
            filter.predicate = condition(std::mem::take(&mut filter.predicate))?;
        }
        PushDownFilter::new().rewrite(plan, config)
    }
}

/// Applies [`row_keys`] to a filter's `condition` if `input` is a join, since DataFusion will then move the condition
/// into the join.
fn with_row_keys(condition: Expr, input: &LogicalPlan) -> Expr {
    if matches!(input, LogicalPlan::Join(_)) { row_keys(condition) } else { condition }
}

/// Rewrites `a IS NOT DISTINCT FROM b` as `row_key(a) = row_key(b)`, unless `b` is a literal. The two are equivalent,
/// because `row_key` encodes NULL as an ordinary value.
///
/// A DataFusion join has one switch for whether NULL equals NULL, which applies to all its keys. Without this rewrite,
/// one IS NOT DISTINCT FROM key would make the join's `=` keys match NULLs too.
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
