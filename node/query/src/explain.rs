//! Formats the output of EXPLAIN and DESCRIBE.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringArray};
use arrow::datatypes::Schema;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use eddyline_formats::decode::column_type_of;
use eddyline_storage::Layout;

use crate::exec::table::{Layer, OpenTable};
use crate::optimizer::Decision;

/// The lines of EXPLAIN: the plan, the lazy materialization decisions, then each table's annotations. With `has_run`
/// (EXPLAIN ANALYZE), adds operator metrics and the rows read and skipped.
pub fn lines(
    plan: &dyn ExecutionPlan,
    decisions: &[Decision],
    tables: &[Arc<OpenTable>],
    has_run: bool,
) -> Vec<String> {
    let tree = if has_run { DisplayableExecutionPlan::with_metrics(plan) } else { displayable(plan) };
    let mut lines: Vec<_> = tree.indent(false).to_string().lines().map(str::to_owned).collect();
    lines.extend(decisions.iter().map(ToString::to_string));
    for table in tables {
        let name = table.name();
        lines.extend(table.annotations.lines().iter().map(|annotation| format!("Table {name}: {annotation}")));
        if has_run {
            let skipped = Layer::ALL.map(|layer| format!("{} {}", layer.name(), table.skipped_rows(layer))).join(", ");
            lines.push(format!(
                "Table {name}: {} rows, {} read; skipped by {skipped}",
                table.rows(),
                table.rows_read()
            ));
        }
    }
    lines
}

/// DESCRIBE for a stored table.
pub fn columns(layout: &Layout) -> [(&'static str, ArrayRef); 3] {
    describe(layout.columns.iter().map(|column| (column.field.name(), column.column_type.clone(), column.nullable)))
}

/// DESCRIBE for a system table.
pub fn fields(schema: &Schema) -> [(&'static str, ArrayRef); 3] {
    describe(schema.fields().iter().map(|field| (field.name(), column_type_of(field), field.is_nullable())))
}

pub fn describe<'a>(
    columns: impl Iterator<Item = (&'a String, impl ToString, bool)> + Clone,
) -> [(&'static str, ArrayRef); 3] {
    [
        ("name", Arc::new(StringArray::from_iter_values(columns.clone().map(|(name, ..)| name)))),
        ("type", Arc::new(StringArray::from_iter_values(columns.clone().map(|(_, kind, _)| kind.to_string())))),
        ("nullable", Arc::new(BooleanArray::from_iter(columns.map(|(.., nullable)| nullable)))),
    ]
}
