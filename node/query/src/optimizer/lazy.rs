//! Lazy materialization: drops most rows first, and then reads the columns that only the result needs.
//!
//! The rule looks for *cuts*: plan nodes that return few of their input rows, such as a sort with a limit ([`cut`]). A
//! column is *early* if something at or below the cut needs it. Otherwise it is *late*, and can be *deferred*. There
//! are two rewrites:
//!
//! - [`top_n`] pushes an `ORDER BY … LIMIT` into the scans, also through a UNION ALL. The scans then read late columns
//!   for the top rows only.
//! - [`defer`] makes a scan return a row id instead of its late columns. A `Lookup` above the cut then fetches them.
//!   This serves scans that `top_n` cannot reach, as below a join or a window, and scans that are worth distributing.
//!
//! ```text
//! SELECT at, message FROM logs ORDER BY at DESC LIMIT 10
//!
//! Before                       After
//! Sort at DESC, fetch=10       TopNScan logs [at, message], top 10 by at DESC
//!   Scan logs [at, message]      (reads message for 10 rows)
//! ```
//!
//! A *gate* is a setting or a cost check that keeps a scan *eager*, that is, not lazy ([`decision`]).

mod cut;
mod decision;
mod defer;
mod top_n;

use std::sync::Arc;

use cut::Cut;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
pub use decision::{Decision, Gate};
use defer::Deferral;
use parking_lot::Mutex;

use crate::exec::scan::TopN;

/// The optimizer rule. Create one per query, since it stores its decisions for EXPLAIN and the metrics.
#[derive(Debug, Default)]
pub struct LazyMaterialization(Mutex<Vec<Decision>>);

impl LazyMaterialization {
    pub fn into_decisions(self) -> Vec<Decision> {
        self.0.into_inner()
    }
}

impl OptimizerRule for LazyMaterialization {
    fn name(&self) -> &str {
        "lazy_materialization"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let mut visitor = Visitor::default();
        let plan = visitor.visit(plan)?;
        *self.0.lock() = visitor.decisions;
        Ok(Transformed::yes(plan))
    }
}

#[derive(Default)]
struct Visitor {
    decisions: Vec<Decision>,
    /// The number of row id columns so far, used to give each a unique name.
    ids: usize,
}

impl Visitor {
    fn visit(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let Some(cut) = Cut::of(&plan)? else { return self.visit_below(plan) };
        let (schema, mut deferral) = (plan.schema().clone(), Deferral::new(cut, &mut self.ids));
        let (plan, late) =
            if cut.lies_on_a_scan(&plan) { (plan, Default::default()) } else { deferral.start(&plan)? };
        let (mut decisions, mut handed_down) = (deferral.decisions, Vec::new());
        let plan = match cut {
            Cut::TopN { skip, limit } => self.visit_top_n(plan, skip, limit, &mut handed_down)?,
            _ => {
                let plan = match cut::first_ranks(&plan) {
                    Some(top_n) => top_n::push_below_window(plan, &top_n, &mut handed_down)?,
                    None => plan,
                };
                self.visit_below(plan)?
            }
        };
        // Keep EXPLAIN from giving two reasons why the same scan is eager. `decisions` comes from `Deferral`, and
        // `handed_down` from the Top-N pushdown. If `Deferral` decided anything, drop the pushdown's `Eager` decisions.
        handed_down.retain(|decision| decisions.is_empty() || matches!(decision, Decision::Lazy(_)));
        decisions.extend(handed_down);
        // A scan below several limits is checked once for each, so report each reason for an eager read only once.
        decisions.retain(|decision| matches!(decision, Decision::Lazy(_)) || !self.decisions.contains(decision));
        self.decisions.extend(decisions);
        Ok(late.look_up_above(plan, schema))
    }

    fn visit_below(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = plan.map_subqueries(|subquery| self.visit(subquery).map(Transformed::yes))?.data;
        Ok(plan.map_children(|input| self.visit(input).map(Transformed::yes))?.data)
    }

    /// Pushes a Top-N into the scans. `plan` is the sort, or the OFFSET above the sort. If a single scan can return
    /// exactly the result, the sort and the OFFSET are removed. That scan then applies the OFFSET itself, and fetches
    /// no columns for the skipped rows.
    fn visit_top_n(
        &mut self,
        plan: LogicalPlan,
        skip: usize,
        limit: usize,
        decisions: &mut Vec<Decision>,
    ) -> Result<LogicalPlan> {
        let (offset, plan) = match plan {
            LogicalPlan::Limit(offset) => (Some(offset.clone()), Arc::unwrap_or_clone(offset.input)),
            sort => (None, sort),
        };
        let LogicalPlan::Sort(mut sort) = plan else { return Ok(plan) };
        let top_n = TopN::new(sort.expr.clone(), skip, limit);
        let (input, is_served) = top_n::push_down(Arc::unwrap_or_clone(sort.input), top_n, decisions)?;
        if is_served {
            return self.visit(input);
        }
        sort.input = Arc::new(input);
        let sort = self.visit_below(LogicalPlan::Sort(sort))?;
        let Some(mut offset) = offset else { return Ok(sort) };
        offset.input = Arc::new(sort);
        Ok(LogicalPlan::Limit(offset))
    }
}
