//! Recognizes *cuts*: plan nodes that return few of their input rows, such as a sort with a limit. It pays to *defer*
//! columns past a cut, that is, to read them only for the rows that it returns.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, FetchType, Filter, LogicalPlan, Operator, SkipType, SortExpr, TableScan,
};

use crate::exec::provider::Provider;
use crate::exec::scan::TopN;
use crate::functions::float::sorted_column;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cut {
    /// A sort with a limit, or the OFFSET above one.
    TopN { skip: usize, limit: usize },
    /// A LIMIT without ORDER BY, above a join.
    Limit(usize),
    /// A node that keeps only the first N rows of each group (LIMIT BY, DISTINCT ON), or the first N rows and their
    /// ties.
    Ranks(usize),
    /// Two or more joins, with a filter or a limit somewhere below.
    Joins,
}

impl Cut {
    pub fn of(plan: &LogicalPlan) -> Result<Option<Self>> {
        Ok(match plan {
            LogicalPlan::Sort(sort) => sort.fetch.map(|limit| Self::TopN { skip: 0, limit }),
            LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?, &*limit.input) {
                (SkipType::Literal(skip), FetchType::Literal(Some(limit)), LogicalPlan::Sort(sort)) => {
                    (sort.fetch == skip.checked_add(limit)).then_some(Self::TopN { skip, limit })
                }
                (_, FetchType::Literal(Some(limit)), input) if !is_sorted(input) && has_join(input)? => {
                    Some(Self::Limit(limit))
                }
                _ => None,
            },
            LogicalPlan::Filter(filter) => rank_bound(filter).map(|(bound, _)| Self::Ranks(bound)),
            LogicalPlan::Aggregate(aggregate) => first_values(aggregate).map(|_| Self::Ranks(1)),
            LogicalPlan::Join(join) if has_join(&join.left)? || has_join(&join.right)? => {
                let is_filtered = |node: &LogicalPlan| match node {
                    LogicalPlan::TableScan(scan) => Ok(!scan.filters.is_empty()),
                    node => Ok(matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Limit(_))),
                };
                plan.exists(is_filtered)?.then_some(Self::Joins)
            }
            _ => None,
        })
    }

    /// The row limit, to compare with settings such as `query_plan_max_limit_for_lazy_materialization`.
    pub fn limit(self) -> Option<usize> {
        match self {
            Self::TopN { limit, .. } | Self::Limit(limit) | Self::Ranks(limit) => Some(limit),
            Self::Joins => None,
        }
    }

    /// How many joins must lie between this node and a scan before a lazy read of that scan pays off.
    pub fn fewest_joins(self) -> usize {
        match self {
            Self::TopN { .. } | Self::Ranks(_) => 0,
            Self::Limit(_) => 1,
            Self::Joins => 2,
        }
    }

    /// Whether the scan below this cut can read lazily by itself, without a `Lookup`. `plan` is the cut's plan node.
    /// This holds if the cut is a Top-N, only projections lie between it and the scan, and the scan is not worth
    /// distributing.
    pub fn lies_on_a_scan(self, plan: &LogicalPlan) -> bool {
        let sort = if let LogicalPlan::Limit(limit) = plan { &limit.input } else { plan };
        let (Self::TopN { .. }, LogicalPlan::Sort(sort)) = (self, sort) else { return false };
        matches!(skip_projections(&sort.input), LogicalPlan::TableScan(scan) if !is_worth_distributing(scan, &sort.expr))
    }
}

/// The first node at or below `plan` that is neither a projection nor an alias.
fn skip_projections(plan: &LogicalPlan) -> &LogicalPlan {
    match plan {
        LogicalPlan::Projection(projection) => skip_projections(&projection.input),
        LogicalPlan::SubqueryAlias(alias) => skip_projections(&alias.input),
        plan => plan,
    }
}

fn is_sorted(plan: &LogicalPlan) -> bool {
    matches!(skip_projections(plan), LogicalPlan::Sort(_) | LogicalPlan::Limit(_))
}

fn has_join(plan: &LogicalPlan) -> Result<bool> {
    plan.exists(|node| Ok(matches!(node, LogicalPlan::Join(_))))
}

/// If `filter` bounds a ranking window function, as in `rank <= 3`, returns the tightest bound and that function.
fn rank_bound(filter: &Filter) -> Option<(usize, WindowFunction)> {
    let bound = |condition: &Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Lt | Operator::LtEq | Operator::Eq), right }) =
            condition
        else {
            return None;
        };
        // Look through the cast: DataFusion's ranks are `UInt64`, which queries see as bigint.
        let rank = if let Expr::Cast(cast) = &**left { &cast.expr } else { left }.try_as_col()?;
        let bound = match right.as_literal()? {
            ScalarValue::UInt64(bound) => (*bound)?,
            ScalarValue::Int64(bound) => u64::try_from((*bound)?).ok()?,
            _ => return None,
        };
        let call = window_call(&filter.input, filter.input.schema().index_of_column(rank).ok()?)?;
        let bound = bound.saturating_sub(u64::from(*op == Operator::Lt)) as usize;
        ["row_number", "rank", "dense_rank"].contains(&call.fun.name()).then_some((bound, call))
    };
    split_conjunction(&filter.predicate).into_iter().filter_map(bound).min_by_key(|(bound, _)| *bound)
}

/// The window function that produces column `position` of `plan`, if any.
fn window_call(plan: &LogicalPlan, position: usize) -> Option<WindowFunction> {
    let (expr, input) = match plan {
        LogicalPlan::SubqueryAlias(alias) => return window_call(&alias.input, position),
        LogicalPlan::Projection(projection) => (&projection.expr[position], &projection.input),
        LogicalPlan::Window(window) => match position.checked_sub(window.input.schema().fields().len()) {
            Some(own) => (&window.window_expr[own], &window.input),
            None => return window_call(&window.input, position),
        },
        _ => return None,
    };
    match expr.clone().unalias_nested().data {
        Expr::WindowFunction(call) => Some(*call),
        Expr::Column(column) => window_call(input, input.schema().index_of_column(&column).ok()?),
        Expr::Cast(cast) => window_call(input, input.schema().index_of_column(cast.expr.try_as_col()?).ok()?),
        _ => None,
    }
}

/// If `plan` filters on a window's `row_number` or `rank`, as WITH TIES and LIMIT BY do, the window needs only the top
/// rows of its input. Returns the Top-N that selects them.
pub fn first_ranks(plan: &LogicalPlan) -> Option<TopN> {
    let LogicalPlan::Filter(filter) = plan else { return None };
    let (LogicalPlan::Window(window), (limit, call)) = (skip_projections(&filter.input), rank_bound(filter)?) else {
        return None;
    };
    // The rank must be the window's only function. Another function might need the rows that the Top-N would drop.
    let is_only_function = window.window_expr.len() == 1
        && window.window_expr[0].clone().unalias_nested().data == Expr::from(call.clone());
    let (name, keys, groups) = (call.fun.name(), call.params.order_by.clone(), call.params.partition_by.clone());
    (is_only_function && !keys.is_empty() && name != "dense_rank").then(|| TopN {
        groups,
        with_ties: name == "rank",
        ..TopN::new(keys, 0, limit)
    })
}

/// If the aggregate only picks one row per group, as DISTINCT ON does, returns its `first_value` calls.
pub fn first_values(aggregate: &Aggregate) -> Option<Vec<AggregateFunction>> {
    let call = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::AggregateFunction(call) if call.func.name() == "first_value" => Some(call),
        _ => None,
    };
    let calls: Vec<_> = aggregate.aggr_expr.iter().map(call).collect::<Option<_>>()?;
    let order = &calls.first()?.params.order_by;
    let is_plain = |AggregateFunction { params, .. }: &AggregateFunction| {
        params.order_by == *order && !params.distinct && params.filter.is_none() && params.null_treatment.is_none()
    };
    let has_sets = aggregate.group_expr.iter().any(|group| matches!(group, Expr::GroupingSet(_)));
    (calls.iter().all(is_plain) && !has_sets && !aggregate.group_expr.is_empty()).then_some(calls)
}

/// Whether to distribute a Top-N scan. That pays if the table is large and zones cannot lead the scan straight to the
/// top rows. Zones cannot do so in two cases:
///
/// - The first sort key is not a plain column.
/// - The scan has a filter, and the first sort key is not the first `clusterBy` column.
pub fn is_worth_distributing(scan: &TableScan, keys: &[SortExpr]) -> bool {
    let Some(Provider { table, .. }) = Provider::of(scan).filter(|provider| provider.table.is_large) else {
        return false;
    };
    let first = keys.first().and_then(|key| table.schema.index_of(&sorted_column(&key.expr)?.name).ok());
    first.is_none_or(|first| !scan.filters.is_empty() && table.layout.cluster_by.first() != Some(&first))
}
