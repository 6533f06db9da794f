//! Computes an expression once if it occurs several times. This is DataFusion's rule, except that it leaves a plan
//! alone if one window reads straight from another.
//!
//! The rule compares the calls of such windows with each other, and takes `rank() OVER (PARTITION BY a)` and
//! `rank() OVER (ORDER BY a)` for the same call.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub struct ShareExpressions;

impl OptimizerRule for ShareExpressions {
    fn name(&self) -> &str {
        "share_expressions"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let is_window = |node: &LogicalPlan| matches!(node, LogicalPlan::Window(_));
        if plan.exists(|node| Ok(is_window(node) && node.inputs().into_iter().any(is_window)))? {
            return Ok(Transformed::no(plan));
        }
        CommonSubexprEliminate::new().rewrite(plan, config)
    }
}
