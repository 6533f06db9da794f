//! Turns an analyzed logical plan into a physical plan. This file lists every rewrite, in the order they run.
//!
//! 1. [`repeated_rules`] simplify the logical plan, and push filters and limits down to the scans.
//! 2. [`final_rules`] run once each: hinted JSON paths, lazy materialization, and short-circuit guards.
//! 3. DataFusion builds a physical plan, and applies [`physical_rules`].
//! 4. A large query is [distributed](crate::distributed).
//! 5. [`finish`] adds dynamic filters, aggregation in scans and by buckets, workarounds and metering. These run after
//!    distribution, because the plan nodes that they add cannot be serialized for another server.
//!
//! DataFusion's logical rules are listed explicitly, so that an upgrade cannot bring in an untested one. Subqueries,
//! DISTINCT and type coercion need no rule, since the analyzer has already rewritten them. [`simplify`] replaces
//! DataFusion's `SimplifyExpressions`, which has two faults. It can turn a NULL result into another value, and it can
//! drop a condition that keeps another from failing, such as a check for zero before a division.
//!
//! The plans shown in each rule's file are abridged.

mod dynamic_filter;
mod fences;
mod guard;
mod hints;
mod lazy;
mod metering;
mod prune_columns;
mod restricted;
mod scan_aggregation;
mod scan_filters;
mod simplify;
mod two_level;
mod workarounds;

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::OptimizerRule;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
pub use lazy::Decision;
use lazy::LazyMaterialization;

use crate::exec::fetch::lookup::LookupPlanner;
use crate::exec::materialize::MaterializePlanner;
use crate::exec::table::OpenTable;
use crate::exec::wrapped::PlanNode;

/// The logical rules that DataFusion repeats until the plan stops changing, for at most three passes.
pub fn repeated_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    vec![
        Arc::new(simplify::Simplify),
        Arc::new(scan_filters::ScanFilters),
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(EliminateFilter::new()),
        Arc::new(restricted::reorder_joins()),
        Arc::new(EliminateLimit::new()),
        Arc::new(EliminateOuterJoin::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(simplify::PushDownSimplified),
        Arc::new(restricted::share_expressions()),
        Arc::new(prune_columns::PruneColumns),
    ]
}

/// The logical rules that run once. [`guard`] comes last, because it turns AND and OR into CASE, and the other rules
/// cannot see the conditions inside a CASE.
fn final_rules(lazy: &LazyMaterialization) -> [&dyn OptimizerRule; 3] {
    [&hints::HintedColumns, lazy, &guard::GuardOperands]
}

/// DataFusion's physical rules, with [`fences`] inserted after `join_selection` has chosen each join's sides.
pub fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = Vec::new();
    for rule in PhysicalOptimizer::new().rules {
        let selects_joins = rule.name() == "join_selection";
        rules.push(rule);
        rules.extend(selects_joins.then(|| Arc::new(PhysicalRule("fences", fences::add)) as _));
    }
    rules
}

/// Optimizes `logical` and builds its physical plan, not yet distributed. Also returns the lazy materialization
/// decision for each scan that was considered. `session` must have [`repeated_rules`] and [`physical_rules`].
pub async fn plan(logical: LogicalPlan, session: &SessionState) -> Result<(PlanNode, Vec<Decision>)> {
    let mut logical = session.optimizer().optimize(logical, session, |_, _| {})?;
    let lazy = LazyMaterialization::default();
    for rule in final_rules(&lazy) {
        logical = rule.rewrite(logical, session)?.data;
    }
    let planner =
        DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LookupPlanner), Arc::new(MaterializePlanner)]);
    Ok((planner.create_physical_plan(&logical, session).await?, lazy.into_decisions()))
}

/// Applies the rules that run after a plan is distributed, on the server that received the query.
pub fn finish(plan: PlanNode, tables: &[Arc<OpenTable>]) -> Result<PlanNode> {
    let plan = scan_aggregation::apply(dynamic_filter::connect(plan)?)?;
    metering::apply(workarounds::apply(two_level::apply(plan, tables)?)?)
}

/// Like [`finish`], for a task of a distributed query, which gets no dynamic filter and no buckets.
pub fn finish_task(plan: PlanNode) -> Result<PlanNode> {
    metering::apply(workarounds::apply(scan_aggregation::apply_to_task(plan)?)?)
}

/// A rule's name, and its rewrite.
#[derive(Debug)]
struct PhysicalRule(&'static str, fn(PlanNode) -> Result<PlanNode>);

impl PhysicalOptimizerRule for PhysicalRule {
    fn name(&self) -> &str {
        self.0
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: PlanNode, _: &ConfigOptions) -> Result<PlanNode> {
        self.1(plan)
    }
}
