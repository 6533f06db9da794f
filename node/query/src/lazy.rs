//! The rule for lazy materialization. It looks for cuts: steps that pass on few of their rows.
//!
//! An ORDER BY with a LIMIT is handed down to the scans below it, which then return the winning rows only
//! ([`top_n`]). Where a join, a window or a UNION ALL lies between, the scans return row ids in the place of the
//! columns that nothing needs on the way, and a lookup above the cut reads those ([`defer`]).

mod cut;
mod decision;
mod defer;
mod top_n;

use std::sync::Arc;

use cut::Cut;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
pub use decision::{Decision, Gate};
use defer::Deferral;

use crate::scan::TopN;

pub fn rewrite(plan: LogicalPlan) -> Result<(LogicalPlan, Vec<Decision>)> {
    let mut rule = Rule::default();
    Ok((rule.visit(plan)?, rule.decisions))
}

#[derive(Default)]
struct Rule {
    decisions: Vec<Decision>,
    /// How many columns of row ids have been named.
    ids: usize,
}

impl Rule {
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
                    Some(top_n) => top_n::hand_below_window(plan, &top_n, &mut handed_down)?,
                    None => plan,
                };
                self.visit_below(plan)?
            }
        };
        // What kept a Top-N out of the scans is beside the point once a lookup was considered.
        handed_down.retain(|decision| decisions.is_empty() || matches!(decision, Decision::Lazy(_)));
        decisions.extend(handed_down);
        // Cuts that lie within each other meet the same gates.
        decisions.retain(|decision| matches!(decision, Decision::Lazy(_)) || !self.decisions.contains(decision));
        self.decisions.extend(decisions);
        Ok(late.look_up_above(plan, schema))
    }

    fn visit_below(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = plan.map_subqueries(|subquery| self.visit(subquery).map(Transformed::yes))?.data;
        Ok(plan.map_children(|input| self.visit(input).map(Transformed::yes))?.data)
    }

    /// `plan` is the sort, or the OFFSET above it. The rows that this passes over are never fetched.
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
        let (input, is_served) = top_n::hand_down(Arc::unwrap_or_clone(sort.input), top_n, decisions)?;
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
