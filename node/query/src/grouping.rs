//! Grouping by text as views. A dictionary's codes become views without a copy of the text, and a short value is
//! hashed and compared as one number.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::scan::ScanExec;
use crate::wrapped::Step;

/// What stands in for `step`, if that groups a scan's rows by columns of text. Its result has the same types.
pub fn with_views(step: &Step) -> Result<Option<Step>> {
    let Some(aggregate) = step.downcast_ref::<AggregateExec>() else { return Ok(None) };
    let input = aggregate.input().downcast_ref::<CooperativeExec>().map_or(aggregate.input(), CooperativeExec::input);
    let Some(scan) = input.downcast_ref::<ScanExec>() else { return Ok(None) };
    let keys = text_keys(aggregate);
    let Some(scan) = scan.with_views(&keys).filter(|_| !keys.is_empty()) else { return Ok(None) };

    let (schema, input) = (scan.schema(), Arc::new(CooperativeExec::new(Arc::new(scan))));
    let (groups, functions, filters) = (aggregate.group_expr(), aggregate.aggr_expr(), aggregate.filter_expr());
    let viewed =
        AggregateExec::try_new(*aggregate.mode(), groups.clone(), functions.to_vec(), filters.to_vec(), input, schema)?;
    let (viewed, wanted) = (Arc::new(viewed), aggregate.schema());
    let columns = wanted.fields().iter().enumerate().map(|(position, field)| {
        let column = Arc::new(Column::new(field.name(), position));
        Ok((cast(column, &viewed.schema(), field.data_type().clone())?, field.name().clone()))
    });
    Ok(Some(Arc::new(ProjectionExec::try_new(columns.collect::<Result<Vec<_>>>()?, viewed)?)))
}

/// The input's columns of text that serve as keys and as nothing else.
fn text_keys(aggregate: &AggregateExec) -> Vec<usize> {
    let is_plain = aggregate.mode().input_mode() == AggregateInputMode::Raw
        && !aggregate.group_expr().has_grouping_set()
        && aggregate.limit_options().is_none();
    if !is_plain {
        return Vec::new();
    }
    let (keys, mut others): (Vec<_>, Vec<Arc<dyn PhysicalExpr>>) =
        aggregate.group_expr().input_exprs().into_iter().partition(|key| key.is::<Column>());
    for function in aggregate.aggr_expr() {
        others.extend(function.expressions());
        others.extend(function.order_bys().iter().map(|order| order.expr.clone()));
    }
    others.extend(aggregate.filter_expr().iter().flatten().cloned());
    let positions = |exprs: &[_]| Vec::from_iter(exprs.iter().flat_map(collect_columns).map(|column| column.index()));
    let (mut keys, others, schema) = (positions(&keys), positions(&others), aggregate.input().schema());
    keys.retain(|key| *schema.field(*key).data_type() == DataType::Utf8 && !others.contains(key));
    keys
}
