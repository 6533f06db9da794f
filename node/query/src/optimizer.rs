//! The rules that rewrite a plan, in their order.
//!
//! DataFusion's rules are listed one by one, so that a new one runs only once it has been tested. The analyzer leaves
//! no subquery, DISTINCT or coercion for them. Its `SimplifyExpressions` loses NULLs and guards, and [`simplify`] takes
//! its place.

mod fence;
pub mod guard;
mod scan_filters;
mod simplify;

use std::sync::Arc;

use datafusion::optimizer::OptimizerRule;
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
pub use fence::FenceExec;
pub use simplify::{condition, evaluate, simplified};

/// They run again while the plan changes, up to three times.
pub fn logical_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    vec![
        Arc::new(simplify::Simplify),
        Arc::new(scan_filters::ScanFilters),
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::new()),
        Arc::new(EliminateLimit::new()),
        Arc::new(EliminateOuterJoin::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(PushDownFilter::new()),
        Arc::new(CommonSubexprEliminate::new()),
        Arc::new(OptimizeProjections::new()),
    ]
}

/// DataFusion's, with fences put in once the joins have their sides.
pub fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = Vec::new();
    for rule in PhysicalOptimizer::new().rules {
        let selects_joins = rule.name() == "join_selection";
        rules.push(rule);
        rules.extend(selects_joins.then(|| Arc::new(fence::AddFences) as _));
    }
    rules
}
