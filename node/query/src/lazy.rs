//! The rule for lazy materialization. It hands an ORDER BY with a LIMIT down to the scans below it, which then
//! return the winning rows only. The sort stays in the plan, and orders those few.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, FetchType, Limit, LogicalPlan, SkipType, Sort, SortExpr, TableScan, lit};

use crate::scan::{Provider, TopN, is_row_wise};

/// Why a Top-N reads all its columns at once.
#[derive(Debug, Clone, PartialEq)]
pub enum Gate {
    Disabled,
    Limit {
        limit: usize,
        max: u64,
    },
    NothingToDefer,
    Volatile,
    /// The kind of step that stands between the sort and the table.
    Shape(&'static str),
}

impl Gate {
    pub const REASONS: [&str; 5] = ["disabled", "limit", "nothing_to_defer", "volatile", "shape"];
}

#[derive(Debug, Clone)]
pub enum Decision {
    Lazy(Vec<String>),
    Eager(Gate),
}

impl Decision {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Lazy(_) => "lazy",
            Self::Eager(Gate::Disabled) => "disabled",
            Self::Eager(Gate::Limit { .. }) => "limit",
            Self::Eager(Gate::NothingToDefer) => "nothing_to_defer",
            Self::Eager(Gate::Volatile) => "volatile",
            Self::Eager(Gate::Shape(_)) => "shape",
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gate = match self {
            Self::Lazy(columns) => return write!(formatter, "Lazily read columns: {}", columns.join(", ")),
            Self::Eager(gate) => gate,
        };
        formatter.write_str("Eager read: ")?;
        match gate {
            Gate::Disabled => formatter.write_str("query_plan_optimize_lazy_materialization is off"),
            Gate::Limit { limit, max } => {
                write!(formatter, "LIMIT {limit} is above query_plan_max_limit_for_lazy_materialization = {max}")
            }
            Gate::NothingToDefer => formatter.write_str("the sort and the filter need every column"),
            Gate::Volatile => formatter.write_str("a sort key is volatile or holds a subquery"),
            Gate::Shape(step) => write!(formatter, "{step} lies between the sort and the table"),
        }
    }
}

pub fn rewrite(plan: LogicalPlan) -> Result<(LogicalPlan, Vec<Decision>)> {
    let mut rule = Rule::default();
    let plan = plan.transform_down_with_subqueries(|plan| rule.visit(plan))?.data;
    Ok((plan, rule.decisions))
}

#[derive(Default)]
struct Rule {
    decisions: Vec<Decision>,
    /// The next sort has been dealt with already, together with the OFFSET above it.
    next_sort_is_done: bool,
}

impl Rule {
    fn visit(&mut self, plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        match plan {
            LogicalPlan::Limit(limit) => self.visit_limit(limit),
            LogicalPlan::Sort(_) if std::mem::take(&mut self.next_sort_is_done) => Ok(Transformed::no(plan)),
            LogicalPlan::Sort(sort) => Ok(Transformed::yes(LogicalPlan::Sort(self.visit_sort(sort, 0)?.0))),
            plan => Ok(Transformed::no(plan)),
        }
    }

    /// The rows that an OFFSET passes over are never fetched, if the scan can drop them itself.
    fn visit_limit(&mut self, mut limit: Limit) -> Result<Transformed<LogicalPlan>> {
        if let (SkipType::Literal(skip @ 1..), FetchType::Literal(Some(rows))) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
            && let LogicalPlan::Sort(sort) = &*limit.input
            && sort.fetch == skip.checked_add(rows)
        {
            let (sort, has_skipped) = self.visit_sort(sort.clone(), skip)?;
            if has_skipped {
                limit.skip = Some(Box::new(lit(0_i64)));
            }
            limit.input = Arc::new(LogicalPlan::Sort(sort));
            self.next_sort_is_done = true;
        }
        Ok(Transformed::yes(LogicalPlan::Limit(limit)))
    }

    /// Also returns whether the first `skip` rows are gone from the sort's input.
    fn visit_sort(&mut self, mut sort: Sort, skip: usize) -> Result<(Sort, bool)> {
        let Some(fetch) = sort.fetch else { return Ok((sort, false)) };
        let top_n = TopN { keys: sort.expr.clone(), skip, limit: fetch - skip, drops_skipped: true };
        let (input, has_skipped) = self.push_down(Arc::unwrap_or_clone(sort.input), top_n)?;
        sort.input = Arc::new(input);
        Ok((sort, has_skipped))
    }

    /// `top_n` is in terms of the output of `plan`.
    fn push_down(&mut self, plan: LogicalPlan, top_n: TopN) -> Result<(LogicalPlan, bool)> {
        let schema = plan.schema().clone();
        let mut has_skipped = false;
        let (replacements, top_n) = match &plan {
            LogicalPlan::TableScan(scan) => return self.visit_scan(scan.clone(), top_n),
            LogicalPlan::Projection(projection) => (Some(projection.expr.clone()), top_n),
            LogicalPlan::SubqueryAlias(_) => (None, top_n),
            // The winners of the whole are among the winners of the branches.
            LogicalPlan::Union(_) => (None, TopN { drops_skipped: false, ..top_n }),
            other => {
                self.decisions.push(Decision::Eager(Gate::Shape(step_name(other))));
                return Ok((plan, false));
            }
        };
        let plan = plan.map_children(|input| {
            let by_position = || input.schema().columns().into_iter().map(Expr::Column).collect();
            let keys = substitute(&top_n.keys, &schema, &replacements.clone().unwrap_or_else(by_position))?;
            let input = self.push_down(input, TopN { keys, ..top_n.clone() })?;
            has_skipped = input.1;
            Ok(Transformed::yes(input.0))
        })?;
        Ok((plan.data, has_skipped))
    }

    fn visit_scan(&mut self, mut scan: TableScan, top_n: TopN) -> Result<(LogicalPlan, bool)> {
        let source = source_as_provider(&scan.source)?;
        let Some(Provider { table, .. }) = source.downcast_ref::<Provider>() else {
            return Ok((LogicalPlan::TableScan(scan), false));
        };
        let early = top_n.keys.iter().map(|key| &key.expr).chain(&scan.filters);
        let early: HashSet<_> = early.flat_map(Expr::column_refs).map(|column| &column.name).collect();
        let fields = scan.projected_schema.fields().iter();
        let deferred: Vec<_> = fields.map(|field| field.name().clone()).filter(|name| !early.contains(name)).collect();

        let max = table.settings.query_plan_max_limit_for_lazy_materialization;
        let decision = match () {
            () if !table.settings.query_plan_optimize_lazy_materialization => Decision::Eager(Gate::Disabled),
            () if max > 0 && top_n.limit as u64 > max => Decision::Eager(Gate::Limit { limit: top_n.limit, max }),
            () if !top_n.keys.iter().all(|key| is_row_wise(&key.expr)) => Decision::Eager(Gate::Volatile),
            () if scan.fetch.is_some() => Decision::Eager(Gate::Shape("a LIMIT")),
            () if deferred.is_empty() => Decision::Eager(Gate::NothingToDefer),
            () => Decision::Lazy(deferred),
        };
        // With nothing to defer, visiting the best pages first still pays.
        let takes_over = match &decision {
            Decision::Lazy(_) => true,
            Decision::Eager(gate) => *gate == Gate::NothingToDefer && table.settings.use_top_k_dynamic_filtering,
        };
        self.decisions.push(decision);
        let has_skipped = takes_over && top_n.drops_skipped;
        if takes_over {
            scan.source = provider_as_source(Arc::new(Provider { table: table.clone(), top_n: Some(top_n) }));
        }
        Ok((LogicalPlan::TableScan(scan), has_skipped))
    }
}

/// Replaces each column of `schema` in the keys by the expression at its position.
fn substitute(keys: &[SortExpr], schema: &DFSchema, replacements: &[Expr]) -> Result<Vec<SortExpr>> {
    let replace = |column: &Column| Ok(replacements[schema.index_of_column(column)?].clone().unalias_nested().data);
    let substitute = |key: &SortExpr| {
        let expr = key.expr.clone().transform_up(|expr| match &expr {
            Expr::Column(column) => replace(column).map(Transformed::yes),
            _ => Ok(Transformed::no(expr)),
        });
        Ok(key.with_expr(expr?.data))
    };
    keys.iter().map(substitute).collect()
}

fn step_name(plan: &LogicalPlan) -> &'static str {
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
