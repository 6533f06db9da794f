//! DataFusion's rules that get some plans wrong. Each is skipped for a plan that has such a shape anywhere.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub struct Restricted<Rule> {
    /// It must walk the plan itself, which means that its `apply_order` is `None`.
    rule: Rule,
    is_unsafe: fn(&LogicalPlan) -> bool,
}

/// Computes a repeated expression once. If one window reads straight from another, the rule compares their calls, and
/// takes `rank() OVER (PARTITION BY a)` and `rank() OVER (ORDER BY a)` for the same call.
pub fn share_expressions() -> Restricted<CommonSubexprEliminate> {
    fn is_window(node: &LogicalPlan) -> bool {
        matches!(node, LogicalPlan::Window(_))
    }
    let is_unsafe = |node: &LogicalPlan| is_window(node) && node.inputs().into_iter().any(is_window);
    Restricted { rule: CommonSubexprEliminate::new(), is_unsafe }
}

/// Reorders inner joins so that each has a key. The rule drops a key such as `a.x = b.y + c.z` if its new order does
/// not join `b` and `c` first.
pub fn reorder_joins() -> Restricted<EliminateCrossJoin> {
    fn inner_join(node: &LogicalPlan) -> Option<&Join> {
        if let LogicalPlan::Join(join) = node { (join.join_type == JoinType::Inner).then_some(join) } else { None }
    }
    fn may_span_tables(key: &Expr, side: &LogicalPlan) -> bool {
        inner_join(side).is_some() && key.column_refs().len() > 1
    }
    let is_unsafe = |node: &LogicalPlan| {
        inner_join(node).is_some_and(|join| {
            join.on.iter().any(|(left, right)| may_span_tables(left, &join.left) || may_span_tables(right, &join.right))
        })
    };
    Restricted { rule: EliminateCrossJoin::new(), is_unsafe }
}

impl<Rule: OptimizerRule> OptimizerRule for Restricted<Rule> {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if plan.exists(|node| Ok((self.is_unsafe)(node)))? {
            return Ok(Transformed::no(plan));
        }
        self.rule.rewrite(plan, config)
    }
}
