//! The `->` operator yields an Arrow union, which can neither be sorted nor written to most formats.

use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use datafusion_functions_json::JSON_UNION_DATA_TYPE;
use datafusion_functions_json::functions::json_union_to_text;

/// Turns such result columns into JSON text, and says which they are. Refuses to sort by one.
pub fn without_unions(plan: LogicalPlan) -> Result<(LogicalPlan, Vec<bool>)> {
    plan.apply_with_subqueries(|step| {
        if let LogicalPlan::Sort(sort) = step
            && sort
                .expr
                .iter()
                .any(|key| key.expr.get_type(sort.input.schema()).is_ok_and(|found| found == *JSON_UNION_DATA_TYPE))
        {
            return plan_err!("a JSON value has no order; cast it, as in (doc -> 'n')::bigint, or use ->>");
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let schema = plan.schema().clone();
    let are_unions: Vec<_> = schema.fields().iter().map(|field| *field.data_type() == *JSON_UNION_DATA_TYPE).collect();
    if !are_unions.contains(&true) {
        return Ok((plan, are_unions));
    }
    let columns = schema.columns().into_iter().zip(&are_unions).map(|(column, is_union)| match is_union {
        true => json_union_to_text(Expr::Column(column.clone())).alias(column.name),
        false => Expr::Column(column),
    });
    Ok((LogicalPlanBuilder::from(plan).project(columns)?.build()?, are_unions))
}
