//! Wraps two of DataFusion's rules that rewrite certain plan shapes wrongly. If such a shape occurs anywhere in a plan,
//! the rule is skipped for the whole plan.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub struct Restricted<Rule> {
    /// The wrapped rule. `Restricted` calls it only on the root of the plan, so it must be a rule that walks the plan
    /// itself: one whose `apply_order` is `None`.
    rule: Rule,
    is_unsafe: fn(&LogicalPlan) -> bool,
}

/// Returns DataFusion's rule that computes a repeated expression only once. The rule is skipped if one window node
/// reads directly from another. In such a plan, it would mistake `rank() OVER (PARTITION BY a)` and
/// `rank() OVER (ORDER BY a)` for the same call.
pub fn share_expressions() -> Restricted<CommonSubexprEliminate> {
    fn is_window(node: &LogicalPlan) -> bool {
        matches!(node, LogicalPlan::Window(_))
    }
    let is_unsafe = |node: &LogicalPlan| is_window(node) && node.inputs().into_iter().any(is_window);
    Restricted { rule: CommonSubexprEliminate::new(), is_unsafe }
}

/// Returns DataFusion's rule that reorders inner joins so that each has a join key. The rule is skipped if one side of
/// a key may span several tables, as in `a.x = b.y + c.z`. It would lose that key if its new order did not join `b` and
/// `c` first.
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
