//! Rules out files, row groups and granules without reading their rows, using zones and bloom indexes.
//!
//! A *zone* is a column's minimum, maximum and NULL count over one file, row group or granule.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use datafusion::catalog::Session;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::conjunction;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use eddyline_storage::index::{Probes, Zones};
use eddyline_storage::ros::Granules;
use futures::future::try_join_all;

use super::expression::Expression;
use crate::exec::table::part::OpenFile;
use crate::exec::table::{Layer, OpenTable};
use crate::failure::external;

/// The most values to look up in a bloom index. With more, few granules would be ruled out.
const MAX_PROBES: usize = 1_000;

#[derive(Debug, Default)]
pub struct Pruning {
    predicate: Option<ZoneTest>,
    /// The columns whose zones the predicate may use.
    columns: Vec<usize>,
    /// Bloom index lookups, as `(column, values)`. A matching row must have one of the values in that column.
    probes: Vec<(usize, Probes)>,
}

impl Pruning {
    pub fn new(table: &OpenTable, session: &dyn Session, conditions: Vec<Expr>) -> Result<Self> {
        let mut pruning = Self::default();
        if let Some(whole) = conjunction_of(table, session, conditions)? {
            pruning.probes = if table.settings.use_skip_indexes { probes(table, &whole) } else { Vec::new() };
            pruning.predicate = ZoneTest::new(&whole);
            pruning.columns = if pruning.predicate.is_some() { whole.columns } else { Vec::new() };
        }
        let (settings, is_key) = (&table.settings, |column: &usize| table.layout.cluster_by.contains(column));
        pruning
            .columns
            .retain(|column| if is_key(column) { settings.use_primary_key } else { settings.use_skip_indexes });

        let (keys, others): (Vec<_>, Vec<_>) = pruning.columns.iter().copied().partition(is_key);
        table.annotations.add_switch("use_primary_key", settings.use_primary_key, &table.column_names(keys));
        let zones = table.column_names(others).into_iter().map(|name| format!("min/max of {name}"));
        let blooms = table.column_names(pruning.probes.iter().map(|(column, _)| *column));
        let indexes: Vec<_> = zones.chain(blooms.into_iter().map(|name| format!("bloom of {name}"))).collect();
        table.annotations.add_switch("use_skip_indexes", settings.use_skip_indexes, &indexes);
        Ok(pruning)
    }

    pub fn has_probes(&self) -> bool {
        !self.probes.is_empty()
    }

    /// For each of the table's files, whether it may hold a matching row. `None` means that all may. If `counts` is
    /// true, the rows of the other files are counted as skipped.
    pub fn files(&self, table: &OpenTable, counts: bool) -> Result<Option<Vec<bool>>> {
        if self.columns.is_empty() {
            return Ok(None);
        }
        let zones = self.columns.iter().map(|column| table.file_zones(*column)).collect::<Result<_>>()?;
        let rows = Vec::from_iter(table.snapshot.state.files.iter().map(|file| file.rows as usize));
        Ok(Some(self.prune(table, zones, &rows, counts.then_some(Layer::FileZones))))
    }

    /// For each of the file's row groups, whether it may hold a matching row.
    pub async fn row_groups(&self, table: &OpenTable, file: &OpenFile, counts: bool) -> Result<Vec<bool>> {
        let zones = try_join_all(self.columns.iter().map(|column| file.reader.row_group_zones(table.column(*column))));
        Ok(self.prune(
            table,
            zones.await.map_err(external)?,
            file.reader.row_groups(),
            counts.then_some(Layer::RowGroupZones),
        ))
    }

    /// The granules that may hold a matching row.
    pub async fn granules(&self, table: &OpenTable, file: &OpenFile, row_group: usize) -> Result<Granules> {
        let (reader, rows) = (&file.reader, file.reader.row_groups()[row_group]);
        if self.columns.is_empty() && self.probes.is_empty() {
            return Ok(Granules::from_iter(Granules::ranges(rows).map(|_| true)));
        }
        let zones =
            try_join_all(self.columns.iter().map(|column| reader.granule_zones(table.column(*column), row_group)));
        let sizes: Vec<_> = Granules::ranges(rows).map(|granule| granule.len()).collect();
        let mut granules =
            Granules::from_iter(self.prune(table, zones.await.map_err(external)?, &sizes, Some(Layer::GranuleZones)));
        for (column, probes) in &self.probes {
            if granules != Granules::default() {
                let found = Box::pin(reader.granules_with(table.column(*column), row_group, probes)).await;
                granules = narrow(table, Layer::Bloom, rows, granules, found.map_err(external)?);
            }
        }
        Ok(granules)
    }

    fn prune(&self, table: &OpenTable, zones: Vec<Zones>, rows: &[usize], layer: Option<Layer>) -> Vec<bool> {
        let predicate = self.predicate.as_ref().filter(|_| !self.columns.is_empty());
        let may_match = predicate
            .map_or_else(|| vec![true; rows.len()], |predicate| predicate.may_match(table, &self.columns, zones, rows));
        if let Some(layer) = layer {
            table.count_skipped(
                layer,
                rows.iter().zip(&may_match).filter(|(_, kept)| !**kept).map(|(rows, _)| rows).sum(),
            );
        }
        may_match
    }
}

/// Combines `conditions` with AND into one expression to test zones against. `None` if there are none.
pub fn conjunction_of(table: &OpenTable, session: &dyn Session, conditions: Vec<Expr>) -> Result<Option<Expression>> {
    conjunction(conditions).map(|whole| Expression::new(table, session, &whole)).transpose()
}

/// A condition, rewritten to tell from zones whether any row may match.
#[derive(Debug)]
pub struct ZoneTest(PruningPredicate);

impl ZoneTest {
    /// Returns `None` if zones could never show that `condition` matches no row.
    pub fn new(condition: &Expression) -> Option<Self> {
        let predicate =
            PruningPredicateBuilder::new().with_file_schema(condition.schema.clone()).try_build(condition.expr.clone());
        predicate.ok().filter(|predicate| !predicate.always_true()).map(Self)
    }

    /// For each unit (a file, row group, granule or projection block), whether it may hold a match. `zones` has one
    /// entry per column in `columns`, and `rows` has each unit's row count.
    pub fn may_match(&self, table: &OpenTable, columns: &[usize], zones: Vec<Zones>, rows: &[usize]) -> Vec<bool> {
        let statistics =
            Statistics { zones: table.column_names(columns.to_vec()).into_iter().zip(zones).collect(), rows };
        // On an error, prune nothing. The minimum or maximum that caused the error may belong to a removed row, which
        // must not fail the query.
        self.0.prune(&statistics).unwrap_or_else(|_| vec![true; rows.len()])
    }
}

/// Returns `granules & allowed`, and counts the rows removed as skipped by `layer`. `rows` is the row group's size.
pub fn narrow(table: &OpenTable, layer: Layer, rows: usize, granules: Granules, allowed: Granules) -> Granules {
    table.count_skipped(layer, Granules(granules.0 & !allowed.0).selection(rows).count());
    granules & allowed
}

/// Finds the `=` and `IN` conditions on columns that have a bloom index.
fn probes(table: &OpenTable, condition: &Expression) -> Vec<(usize, Probes)> {
    if !condition.columns.iter().any(|column| table.layout.blooms.contains(column)) {
        return Vec::new();
    }
    let probes = |LiteralGuarantee { column, guarantee, literals }| {
        let column = table.schema.index_of(&column.name).ok().filter(|column| table.layout.blooms.contains(column))?;
        let is_usable = guarantee == Guarantee::In && literals.len() <= MAX_PROBES;
        let values = is_usable.then(|| ScalarValue::iter_to_array(literals))?.ok()?;
        (values.data_type() == table.schema.field(column).data_type()).then(|| (column, Probes::new(&values)))
    };
    LiteralGuarantee::analyze(&condition.expr).into_iter().filter_map(probes).collect()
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
