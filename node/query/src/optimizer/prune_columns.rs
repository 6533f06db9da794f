//! Removes the columns that nothing reads, with DataFusion's `OptimizeProjections`.
//!
//! That rule also removes a grouping key if the plan's *functional dependencies* say that the other keys determine its
//! value. DataFusion infers wrong dependencies above a join that has an aggregate as one input, so the rule would merge
//! distinct groups. This wrapper therefore hides the dependencies from the rule.
//!
//! ```text
//! SELECT count(*) FROM (SELECT a, b, c FROM t) GROUP BY a
//!
//! Before                 After
//! Aggregate by a         Aggregate by a
//!   Projection a, b, c     Scan t: a
//!     Scan t: a, b, c
//! ```

use std::sync::Arc;

use datafusion::common::FunctionalDependencies;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub struct PruneColumns;

impl OptimizerRule for PruneColumns {
    fn name(&self) -> &str {
        "prune_columns"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        plan.transform_up(hide_dependencies)?.transform_data(|plan| OptimizeProjections::new().rewrite(plan, config))
    }
}

/// If `plan` is an aggregate, hides its input's functional dependencies behind a projection that declares none. The
/// projection changes no column, so `OptimizeProjections` removes it again.
fn hide_dependencies(mut plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Aggregate(aggregate) = &mut plan else { return Ok(Transformed::no(plan)) };
    if aggregate.input.schema().functional_dependencies().is_empty() {
        return Ok(Transformed::no(plan));
    }
    let schema =
        aggregate.input.schema().as_ref().clone().with_functional_dependencies(FunctionalDependencies::empty())?;
    let columns = schema.columns().into_iter().map(Expr::Column).collect();
    let projection = Projection::try_new_with_schema(columns, aggregate.input.clone(), Arc::new(schema))?;
    aggregate.input = Arc::new(LogicalPlan::Projection(projection));
    Ok(Transformed::yes(plan))
}
