//! Pushes an `ORDER BY … LIMIT` down through projections and UNION ALL, into the scans.
//!
//! If a single scan returns exactly the result, in order, the Top-N is *served* and the sort is removed. Otherwise the
//! sort stays, and merges the scans' top rows:
//!
//! ```text
//! SELECT * FROM a UNION ALL SELECT * FROM b ORDER BY at LIMIT 10
//!
//! Before               After
//! Sort at, fetch=10    Sort at, fetch=10
//!   Union                Union
//!     Scan a               TopNScan a, top 10 by at
//!     Scan b               TopNScan b, top 10 by at
//! ```

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use eddyline_api::Settings;

use super::cut::{Cut, is_worth_distributing};
use super::{Decision, Gate};
use crate::exec::provider::Provider;
use crate::exec::scan::TopN;
use crate::expr::is_row_wise;
use crate::optimizer::hints::Hinted;

/// Pushes `top_n`, whose expressions refer to `plan`'s output, into the scans below. Also returns whether the new plan
/// gives exactly the wanted rows, in order, so that the caller can remove its sort.
pub fn push_down(plan: LogicalPlan, top_n: TopN, decisions: &mut Vec<Decision>) -> Result<(LogicalPlan, bool)> {
    let schema = plan.schema().clone();
    let mut is_served = false;
    let (replacements, top_n) = match &plan {
        LogicalPlan::TableScan(scan) if !top_n.groups.is_empty() => {
            return Ok((push_groups_to_scan(scan, top_n), false));
        }
        LogicalPlan::TableScan(scan) => return push_to_scan(scan.clone(), top_n, decisions),
        LogicalPlan::Projection(projection) => (Some(projection.expr.clone()), top_n),
        LogicalPlan::SubqueryAlias(_) => (None, top_n),
        // Drop this sort, since the Top-N above reorders the rows anyway.
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
            return push_down(LogicalPlan::clone(&sort.input), top_n, decisions);
        }
        // The overall top rows are among each branch's top `skip + limit`. The OFFSET applies only after the union.
        LogicalPlan::Union(_) => (None, TopN { drops_skipped: false, ..top_n }),
        other => {
            decisions.extend(top_n.groups.is_empty().then(|| Decision::Eager(Gate::Shape(node_name(other)))));
            return Ok((plan, false));
        }
    };
    let plan = plan.map_children(|input| {
        let by_position = || input.schema().columns().into_iter().map(Expr::Column).collect();
        let replacements = replacements.clone().unwrap_or_else(by_position);
        let input = push_down(input, top_n.clone().map(|expr| substitute(expr, &schema, &replacements))?, decisions)?;
        is_served = input.1;
        Ok(Transformed::yes(input.0))
    })?;
    Ok((plan.data, is_served))
}

/// Pushes `top_n` into the input of the first window below `plan`. The expressions of `top_n` refer to that input.
pub fn push_below_window(plan: LogicalPlan, top_n: &TopN, decisions: &mut Vec<Decision>) -> Result<LogicalPlan> {
    let is_window = matches!(plan, LogicalPlan::Window(_));
    let push_on = |input| match is_window {
        true => push_down(input, top_n.clone(), decisions).map(|(input, _)| Transformed::yes(input)),
        false => push_below_window(input, top_n, decisions).map(Transformed::yes),
    };
    Ok(plan.map_children(push_on)?.data)
}

fn push_groups_to_scan(scan: &TableScan, top_n: TopN) -> LogicalPlan {
    let mut exprs = top_n.keys.iter().map(|key| &key.expr).chain(&top_n.groups);
    let (mut scan, can_rank) = (scan.clone(), scan.fetch.is_none() && exprs.all(is_row_wise));
    // A per-group top-K reads the other columns only for the rows that it keeps. That is a lazy read, so the setting
    // for lazy materialization must be on too.
    let is_on =
        |settings: &Settings| settings.use_top_k_dynamic_filtering && settings.query_plan_optimize_lazy_materialization;
    let provider = Provider::of(&scan).filter(|provider| can_rank && is_on(&provider.table.settings));
    if let Some(provider) = provider {
        scan.source = provider_as_source(Arc::new(Provider { top_n: Some(top_n), ..provider }));
    }
    LogicalPlan::TableScan(scan)
}

fn push_to_scan(mut scan: TableScan, mut top_n: TopN, decisions: &mut Vec<Decision>) -> Result<(LogicalPlan, bool)> {
    let Some(provider) = Provider::of(&scan) else { return Ok((LogicalPlan::TableScan(scan), false)) };
    let table = &provider.table;
    if let Some(hinted) = Hinted::of(table) {
        top_n = top_n.map(|expr| Ok(hinted.substitute(expr.unalias_nested().data)?.data))?;
    }
    let early = top_n.keys.iter().map(|key| &key.expr).chain(&scan.filters).flat_map(Expr::column_refs);
    let early =
        Vec::from_iter(early.filter_map(|column| table.schema.index_of(&column.name).ok()).collect::<HashSet<_>>());
    let mut late = Provider::columns_of(&scan);
    late.retain(|column| !early.contains(column) && *column != table.row_id_column());

    top_n.is_distributed = provider.returns_ids(&scan) && is_worth_distributing(&scan, &top_n.keys);
    top_n.drops_skipped &= !top_n.is_distributed;
    // `limit` is the number of rows whose columns the scan would fetch. If the scan does not apply the OFFSET itself,
    // that number includes the skipped rows.
    let limit = if top_n.drops_skipped { top_n.limit } else { top_n.skip + top_n.limit };
    let decision = match Decision::new(table, Cut::TopN { skip: 0, limit }, 0, &early, &late) {
        closed @ Decision::Eager(Gate::Disabled | Gate::Limit { .. }) => closed,
        _ if !top_n.keys.iter().all(|key| is_row_wise(&key.expr)) => Decision::Eager(Gate::Volatile),
        _ if scan.fetch.is_some() => Decision::Eager(Gate::Shape("a LIMIT")),
        decision => decision,
    };
    top_n.is_lazy = matches!(decision, Decision::Lazy(_));
    // Even if no column is worth reading lazily, a top-K scan pays off, since it visits the best granules first.
    let is_narrow = matches!(decision, Decision::Eager(Gate::NothingToDefer | Gate::Cost(_)));
    let takes_over = top_n.is_lazy || (is_narrow && table.settings.use_top_k_dynamic_filtering);
    // If the scan returns row ids, `Deferral` has already recorded a decision for it. In that case, record a second one
    // only if the Top-N reads further columns lazily.
    decisions.extend((top_n.is_lazy || !provider.returns_ids(&scan)).then_some(decision));
    let is_served = takes_over && top_n.drops_skipped && top_n.limit > 0;
    top_n.drops_skipped = is_served;
    if takes_over {
        scan.source = provider_as_source(Arc::new(Provider { top_n: Some(top_n), ..provider }));
    }
    Ok((LogicalPlan::TableScan(scan), is_served))
}

/// Replaces each column of `schema` in `expr` with the expression at the same position in `replacements`.
fn substitute(expr: Expr, schema: &DFSchema, replacements: &[Expr]) -> Result<Expr> {
    let replace = |column: &Column| Ok(replacements[schema.index_of_column(column)?].clone().unalias_nested().data);
    let expr = expr.transform_up(|expr| match &expr {
        Expr::Column(column) => replace(column).map(Transformed::yes),
        _ => Ok(Transformed::no(expr)),
    });
    Ok(expr?.data.unalias_nested().data)
}

fn node_name(plan: &LogicalPlan) -> &'static str {
    match plan {
        LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(_) => "an aggregation",
        LogicalPlan::Join(_) => "a join",
        LogicalPlan::Window(_) => "a window function",
        LogicalPlan::Unnest(_) => "unnest",
        LogicalPlan::Filter(_) => "a filter that the scan cannot apply",
        LogicalPlan::Limit(_) | LogicalPlan::Sort(_) => "a LIMIT",
        _ => "another step",
    }
}
