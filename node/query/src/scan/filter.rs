//! A scan's conditions: ruling out files, row groups and granules by their zones, then testing the rows left.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use eddyline_storage::ros::{FileReader, GRANULE_ROWS, Selection, Zones};
use futures::future::try_join_all;

use super::part::{Part, Rows};
use super::{Layer, OpenTable};
use crate::failure::external;

/// An expression over some of the table's columns.
#[derive(Debug)]
pub struct Formula {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub expr: Arc<dyn PhysicalExpr>,
}

impl Formula {
    pub fn new(table: &OpenTable, session: &dyn Session, expr: &Expr) -> Result<Self> {
        let positions = expr.column_refs().into_iter().map(|column| table.schema.index_of(&column.name));
        let columns = Vec::from_iter(positions.collect::<Result<BTreeSet<_>, _>>()?);
        let schema = Arc::new(table.schema.project(&columns)?);
        let expr = session.create_physical_expr(unnormalize_col(expr.clone()), &DFSchema::try_from(schema.clone())?)?;
        Ok(Self { columns, schema, expr })
    }

    pub async fn evaluate(&self, rows: &mut Rows<'_>) -> Result<ArrayRef> {
        let batch: RecordBatch = rows.batch(&self.columns, &self.schema).await?;
        self.expr.evaluate(&batch)?.into_array(batch.num_rows())
    }
}

#[derive(Debug)]
pub struct Filter {
    /// Each is tested on the rows that passed those before it.
    steps: Vec<Formula>,
    /// With the columns whose zones it may use.
    pruning: Option<(PruningPredicate, Vec<usize>)>,
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| write!(formatter, ", filter={}", step.expr))
    }
}

/// Whether the condition is cheap and cannot fail, so that it may go before one that was written to guard it.
fn is_simple(table: &OpenTable, condition: &Expr) -> bool {
    let is_complex = |expr: &Expr| {
        Ok(match expr {
            Expr::Column(column) => {
                !table.schema.field_with_name(&column.name).is_ok_and(|field| field.data_type().is_primitive())
            }
            Expr::BinaryExpr(binary) => {
                binary.op.negate().is_none() && !matches!(binary.op, Operator::And | Operator::Or)
            }
            other => !matches!(other, Expr::Literal(..) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::InList(_)),
        })
    };
    condition.exists(is_complex).is_ok_and(|found| !found)
}

impl Filter {
    pub fn new(table: &OpenTable, session: &dyn Session, conditions: &[Expr]) -> Result<Self> {
        let mut conditions = conditions.to_vec();
        conditions.sort_by_key(|condition| !is_simple(table, condition));
        let steps =
            conditions.iter().map(|condition| Formula::new(table, session, condition)).collect::<Result<_>>()?;
        // Negating the least integer gives itself, which turns a zone's bounds inside out.
        conditions.retain(|condition| {
            condition.exists(|expr| Ok(matches!(expr, Expr::Negative(_)))).is_ok_and(|found| !found)
        });
        let Some(whole) = conjunction(conditions) else { return Ok(Self { steps, pruning: None }) };
        let Formula { mut columns, schema, expr } = Formula::new(table, session, &whole)?;
        let predicate = PruningPredicateBuilder::new()
            .with_file_schema(schema)
            .try_build(expr)
            .ok()
            .filter(|predicate| !predicate.always_true());
        columns.retain(|column| match table.layout.cluster_by.contains(column) {
            true => table.settings.use_primary_key,
            false => table.settings.use_skip_indexes,
        });
        Ok(Self { steps, pruning: predicate.filter(|_| !columns.is_empty()).map(|predicate| (predicate, columns)) })
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().flat_map(|step| step.columns.iter().copied())
    }

    /// The table's files that may hold a matching row. `counts` says whether the others count as skipped.
    pub fn files(&self, table: &OpenTable, counts: bool) -> Result<Vec<Arc<FileReader>>> {
        let files = table.files()?;
        let zones = self.zone_columns().iter().map(|column| table.column(*column));
        let zones =
            zones.map(|column| Zones::new(column, files.iter().map(|file| file.zone(column))).map_err(external));
        let rows: Vec<_> = files.iter().map(|file| file.row_groups().iter().sum()).collect();
        let may_match = self.prune(table, zones.collect::<Result<_>>()?, &rows, counts.then_some(Layer::FileZones));
        Ok(files.into_iter().zip(may_match).filter_map(|(file, may_match)| may_match.then_some(file)).collect())
    }

    /// For each of the file's row groups, whether it may hold a matching row.
    pub async fn row_groups(&self, table: &OpenTable, file: &FileReader, counts: bool) -> Result<Vec<bool>> {
        let zones = try_join_all(self.zone_columns().iter().map(|column| file.row_group_zones(table.column(*column))));
        Ok(self.prune(table, zones.await.map_err(external)?, file.row_groups(), counts.then_some(Layer::RowGroupZones)))
    }

    /// The rows of each granule, and whether it may hold a matching one.
    pub async fn granules(
        &self,
        table: &OpenTable,
        file: &FileReader,
        row_group: usize,
    ) -> Result<Vec<(std::ops::Range<usize>, bool)>> {
        let end = file.row_groups()[row_group];
        let granules: Vec<_> =
            (0..end).step_by(GRANULE_ROWS).map(|start| start..end.min(start + GRANULE_ROWS)).collect();
        let zones =
            try_join_all(self.zone_columns().iter().map(|column| file.granule_zones(table.column(*column), row_group)));
        let rows: Vec<_> = granules.iter().map(ExactSizeIterator::len).collect();
        let may_match = self.prune(table, zones.await.map_err(external)?, &rows, Some(Layer::GranuleZones));
        Ok(granules.into_iter().zip(may_match).collect())
    }

    /// The part's rows that the zones do not rule out.
    pub async fn candidates(&self, table: &OpenTable, part: &Part) -> Result<Selection> {
        let Part::RowGroup(file, row_group) = part else { return Ok(part.all_rows()) };
        let granules = self.granules(table, file, *row_group).await?;
        Ok(granules.into_iter().filter_map(|(rows, may_match)| may_match.then_some(rows)).collect())
    }

    /// Narrows `rows` to those that match. `later` holds the columns that will be read for them.
    pub async fn apply(&self, table: &OpenTable, rows: &mut Rows<'_>, later: &[usize]) -> Result<()> {
        let before = rows.selection.count();
        table.count_read(before);
        if !table.settings.optimize_move_to_prewhere {
            rows.load(&Vec::from_iter(self.columns().chain(later.iter().copied()).collect::<BTreeSet<_>>())).await?;
        }
        for step in &self.steps {
            if rows.selection.count() > 0 {
                let mask = cast(&step.evaluate(rows).await?, &DataType::Boolean)?;
                rows.retain(as_boolean_array(&mask)?)?;
            }
        }
        if table.settings.optimize_move_to_prewhere {
            table.count_skipped(Layer::Prewhere, before - rows.selection.count());
        }
        Ok(())
    }

    fn zone_columns(&self) -> &[usize] {
        self.pruning.as_ref().map_or(&[], |(_, columns)| columns)
    }

    fn prune(&self, table: &OpenTable, zones: Vec<Zones>, rows: &[usize], layer: Option<Layer>) -> Vec<bool> {
        let names = self.zone_columns().iter().map(|column| table.schema.field(*column).name().as_str());
        let statistics = Statistics { zones: names.zip(zones).collect(), rows };
        // A condition may fail on a bound that is no row's value. Then the rows decide.
        let pruned = self.pruning.as_ref().and_then(|(predicate, _)| predicate.prune(&statistics).ok());
        let may_match = pruned.unwrap_or_else(|| vec![true; rows.len()]);
        if let Some(layer) = layer {
            table.count_skipped(
                layer,
                rows.iter().zip(&may_match).filter(|(_, kept)| !**kept).map(|(rows, _)| rows).sum(),
            );
        }
        may_match
    }
}

struct Statistics<'a> {
    zones: HashMap<&'a str, Zones>,
    rows: &'a [usize],
}

impl PruningStatistics for Statistics<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.zones.get(column.name())?.min.clone())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.zones.get(column.name())?.max.clone())
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.zones.get(column.name())?.nulls.clone()))
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(self.rows.iter().map(|rows| *rows as u64))))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
