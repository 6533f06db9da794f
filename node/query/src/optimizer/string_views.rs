//! Makes a GROUP BY directly above a scan take its text keys as string views (`Utf8View`).
//!
//! Dictionary-encoded text becomes views without being copied, and a short view is hashed and compared as one integer.
//!
//! ```text
//! SELECT host, count(*) FROM logs GROUP BY host
//!
//! Before                      After
//! Aggregate by host           Projection CAST(host AS Utf8), count
//!   Scan logs [host: Utf8]      Aggregate by host
//!                                 Scan logs [host: Utf8View]
//! ```

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_distributed::NetworkBoundaryExt;

use crate::exec::provider::ScanExec;
use crate::exec::wrapped::PlanNode;

/// Rewrites `node` and its inputs, down to any network boundary. A distributed task rewrites its own plan.
pub fn apply(node: PlanNode) -> Result<PlanNode> {
    if node.is_network_boundary() {
        return Ok(node);
    }
    let node = with_views(&node)?.unwrap_or(node);
    Ok(node.map_children(|input| apply(input).map(Transformed::yes))?.data)
}

/// If `node` groups a scan's rows by text columns, returns a replacement that uses views. The output types are
/// unchanged.
fn with_views(node: &PlanNode) -> Result<Option<PlanNode>> {
    let Some(aggregate) = node.downcast_ref::<AggregateExec>() else { return Ok(None) };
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

/// The positions of the input's text columns that are used only as grouping keys.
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
