//! What EXPLAIN and DESCRIBE show.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringArray};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use eddyline_storage::Layout;

use crate::lazy::Decision;
use crate::scan::{Layer, OpenTable};

/// `analyzed` holds the tables if the plan has run.
pub fn lines(plan: &dyn ExecutionPlan, decisions: &[Decision], analyzed: Option<&[Arc<OpenTable>]>) -> Vec<String> {
    let tree = if analyzed.is_some() { DisplayableExecutionPlan::with_metrics(plan) } else { displayable(plan) };
    let mut lines: Vec<_> = tree.indent(false).to_string().lines().map(str::to_owned).collect();
    lines.extend(decisions.iter().map(ToString::to_string));
    for table in analyzed.unwrap_or_default() {
        let skipped = Layer::ALL.map(|layer| format!("{} {}", layer.name(), table.skipped_rows(layer))).join(", ");
        lines.push(format!(
            "Table {}: {} rows, {} read; skipped by {skipped}",
            table.name(),
            table.rows(),
            table.rows_read()
        ));
    }
    lines
}

pub fn columns(layout: &Layout) -> [(&'static str, ArrayRef); 3] {
    let columns = || layout.columns.iter();
    [
        ("name", Arc::new(StringArray::from_iter_values(columns().map(|column| column.field.name())))),
        ("type", Arc::new(StringArray::from_iter_values(columns().map(|column| column.column_type.to_string())))),
        ("nullable", Arc::new(BooleanArray::from_iter(columns().map(|column| column.field.is_nullable())))),
    ]
}
