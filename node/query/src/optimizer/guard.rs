//! Makes AND and OR short-circuit, by applying [`guard`](crate::expr::guard) to a plan's expressions. The filters of a
//! scan are left alone, since the scan applies `guard` to them itself.
//!
//! ```text
//! SELECT n = 0 OR total / n > 1 FROM t
//!
//! Before  Projection n = 0 OR total / n > 1
//! After   Projection CASE n = 0 WHEN true THEN true WHEN false THEN total / n > 1 ELSE total / n > 1 OR NULL END
//! ```

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::expr::guard::{guard, guarded_condition};

#[derive(Debug)]
pub struct GuardOperands;

impl OptimizerRule for GuardOperands {
    fn name(&self) -> &str {
        "guard_operands"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        plan.transform_up(|node| match node {
            LogicalPlan::Filter(_) => {
                node.map_expressions(|condition| guarded_condition(condition).map(Transformed::yes))
            }
            LogicalPlan::Projection(_) | LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => {
                node.map_expressions(guard)
            }
            _ => Ok(Transformed::no(node)),
        })
    }
}
