//! Chooses how DISTINCT aggregates remove repeats.
//!
//! Each call can keep a set of the values that it has seen in each group. If all calls take the same column, an inner
//! aggregate can remove the repeats instead, by grouping on the keys and that column. The inner aggregate runs in
//! parallel and can spill, so it is usually better. Only [`CountDistinct`]'s sets beat it, if they fit in memory.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ExprSchema};
use datafusion::error::Result;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::Definition;
use crate::exec::provider::Provider;
use crate::functions::distinct::CountDistinct;

/// The most memory that [`CountDistinct`] takes for one row, in all phases together.
const BYTES_PER_ROW: u64 = 128;

/// Returns the column that an inner aggregate should group by, if any. It then removes DISTINCT from `calls`.
pub fn take_column_to_group_by(
    keys: &[Column],
    calls: &mut [Definition],
    input: &LogicalPlan,
) -> Result<Option<Column>> {
    let Some(column) = only_column(calls).filter(|column| !keys.contains(column)) else { return Ok(None) };
    let (mut rows, mut is_optimized) = (0_u64, true);
    input.apply(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(Provider { table, .. }) = Provider::of(scan)
        {
            rows += table.rows();
            is_optimized &= table.settings.count_distinct_optimization;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let counts_integers = functions(calls).all(|call| call.func.name() == CountDistinct::NAME);
    let is_better = match keys.is_empty() {
        true => is_optimized && !input.schema().data_type(&column)?.is_primitive(),
        false => !counts_integers || rows * BYTES_PER_ROW > eddyline_memory::available(),
    };
    if !is_better {
        return Ok(None);
    }
    for call in functions(calls) {
        call.params.distinct = false;
        if call.func.name() == CountDistinct::NAME {
            call.func = count_udaf();
        }
    }
    Ok(Some(column))
}

fn functions(calls: &mut [Definition]) -> impl Iterator<Item = &mut AggregateFunction> {
    calls.iter_mut().filter_map(|(_, call)| if let Expr::AggregateFunction(call) = call { Some(call) } else { None })
}

/// The argument of `calls`, if all of them are DISTINCT aggregates of the same column.
fn only_column(calls: &[Definition]) -> Option<Column> {
    let mut columns = calls.iter().map(|(_, call)| match call {
        Expr::AggregateFunction(call) if call.params.distinct && call.params.filter.is_none() => {
            match &call.params.args[..] {
                [Expr::Column(column)] => Some(column),
                _ => None,
            }
        }
        _ => None,
    });
    let first = columns.next()??;
    columns.all(|column| column == Some(first)).then(|| first.clone())
}
