//! Functions that carry PREWHERE, LIMIT BY and WITH TIES through DataFusion's planner.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::functions_window::expr_fn::{rank, row_number};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDFImpl,
    Signature, Sort, SortExpr, Volatility, ident, lit,
};

/// Returns its condition. A scan tests it before the others.
pub const PREWHERE: &str = "_eddyline_prewhere";
/// The last keys of a sort. Each takes a `bounds_text`, and `LIMIT_BY` then the expressions after BY.
pub const LIMIT_BY: &str = "_eddyline_limit_by";
pub const WITH_TIES: &str = "_eddyline_with_ties";
const RANK: &str = "_eddyline_rank";

#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker(&'static str, Signature);

pub fn register(state: &mut SessionState) -> Result<()> {
    let condition = Signature::exact(vec![DataType::Boolean], Volatility::Immutable);
    // Volatile, so that one that `expand` does not reach fails, and is not folded away.
    let limit = || Signature::variadic_any(Volatility::Volatile);
    for marker in [Marker(PREWHERE, condition), Marker(LIMIT_BY, limit()), Marker(WITH_TIES, limit())] {
        state.register_udf(Arc::new(marker.into()))?;
    }
    Ok(())
}

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match call.args.pop() {
            Some(condition) if self.0 == PREWHERE => Ok(condition),
            _ => exec_err!("LIMIT BY and WITH TIES cannot stand here; put the rest of the query in a subquery"),
        }
    }
}

/// The arguments of `expr` if it calls `marker`.
pub fn arguments<'a>(expr: &'a Expr, marker: &str) -> Option<&'a [Expr]> {
    match expr {
        Expr::ScalarFunction(ScalarFunction { func, args }) if func.name() == marker => Some(args),
        Expr::Alias(alias) => arguments(&alias.expr, marker),
        _ => None,
    }
}

/// Turns LIMIT BY and WITH TIES into filters on `row_number()` and `rank()`.
pub fn expand(plan: LogicalPlan) -> Result<LogicalPlan> {
    let is_marker = |key: &SortExpr| arguments(&key.expr, LIMIT_BY).or(arguments(&key.expr, WITH_TIES)).is_some();
    let expanded = plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Sort(Sort { mut expr, input, fetch: None }) if expr.iter().any(is_marker) => {
            let markers: Vec<_> = expr.extract_if(.., |key| is_marker(key)).map(|key| key.expr).collect();
            expand_sort(expr, &markers, Arc::unwrap_or_clone(input)).map(Transformed::yes)
        }
        plan => Ok(Transformed::no(plan)),
    });
    Ok(expanded?.data)
}

fn expand_sort(keys: Vec<SortExpr>, markers: &[Expr], mut plan: LogicalPlan) -> Result<LogicalPlan> {
    if keys.iter().any(|key| key.expr.is_volatile())
        && markers.iter().any(|marker| arguments(marker, WITH_TIES).is_some())
    {
        return plan_err!("WITH TIES takes no volatile sort key; select it under a name first");
    }
    let mut skip = 0;
    for (position, marker) in markers.iter().enumerate() {
        let (window, condition) = match (arguments(marker, LIMIT_BY), arguments(marker, WITH_TIES)) {
            (Some([bounds, groups @ ..]), _) => {
                if groups.iter().any(|group| matches!(group, Expr::Literal(..))) {
                    return plan_err!("LIMIT BY takes names and expressions, not positions");
                }
                let (count, offset) = parse_bounds(bounds)?;
                let condition = ident(RANK).gt(lit(offset)).and(ident(RANK).lt_eq(lit(offset + count)));
                (row_number().partition_by(groups.to_vec()), condition)
            }
            (_, Some([bounds])) if !keys.is_empty() && position + 1 == markers.len() => {
                let count;
                (count, skip) = parse_bounds(bounds)?;
                (rank().partition_by(Vec::new()), ident(RANK).lt_eq(lit(if count == 0 { 0 } else { skip + count })))
            }
            _ => return plan_err!("WITH TIES needs an ORDER BY, and comes after LIMIT BY"),
        };
        let window = if keys.is_empty() { window } else { window.order_by(keys.clone()) }.build()?;
        let columns = plan.schema().columns().into_iter().map(Expr::Column);
        plan = LogicalPlanBuilder::from(plan)
            .window([window.alias(RANK)])?
            .filter(condition)?
            .project(columns)?
            .build()?;
    }
    let sorted =
        if keys.is_empty() { plan } else { LogicalPlan::Sort(Sort { expr: keys, input: Arc::new(plan), fetch: None }) };
    if skip == 0 { Ok(sorted) } else { LogicalPlanBuilder::from(sorted).limit(skip as usize, None)?.build() }
}

/// Not as numbers: the planner would take one that is also in the select list for that column.
pub fn bounds_text(count: u64, offset: u64) -> String {
    format!("{RANK} {count} {offset}")
}

fn parse_bounds(expr: &Expr) -> Result<(u64, u64)> {
    let text = expr.as_literal().and_then(|literal| literal.try_as_str().flatten()).unwrap_or_default();
    match Vec::from_iter(text.split(' ').filter_map(|word| word.parse::<i64>().ok()?.try_into().ok()))[..] {
        [count, offset] => Ok((count, offset)),
        _ => plan_err!("{expr} is not a count and an offset"),
    }
}
