//! Narrows a scan to individual rows, using text indexes and projections (sorted copies of some columns).
//!
//! The filter still tests the rows afterwards, so an index scan may return false positives but must miss no match.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use eddyline_storage::Projection;
use eddyline_storage::index::{ProjectedRows, Words};
use eddyline_storage::ros::Selection;
use futures::future::try_join_all;
use roaring::RoaringBitmap;
use tokio::sync::OnceCell;

use super::expression::Expression;
use super::prune::{ZoneTest, conjunction_of};
use super::words;
use crate::exec::table::part::OpenFile;
use crate::exec::table::{Layer, OpenTable};
use crate::failure::external;
use crate::functions::can_fail;

pub const USE_PROJECTIONS: &str = "optimize_use_projections";

/// A projection is worth using if at most about a quarter of its blocks must be read. `blocks` is the number to read,
/// and `of` is the total.
pub fn is_worth_reading(blocks: usize, of: usize) -> bool {
    blocks <= of.div_ceil(4)
}

#[derive(Debug, Default)]
pub struct IndexScans {
    /// What to look up in text indexes.
    words: Option<Words>,
    by_projection: Option<ProjectionSearch>,
}

#[derive(Debug)]
struct ProjectionSearch {
    /// The projection's position in `Layout::projections`.
    projection: usize,
    /// The conjunction of the conditions that use only the projection's columns.
    condition: Expression,
    zone_test: ZoneTest,
    /// The cached result of `find` for each file.
    found: Vec<OnceCell<Option<Arc<RoaringBitmap>>>>,
}

impl IndexScans {
    pub fn new(table: &OpenTable, session: &dyn Session, conditions: &[Expr]) -> Result<Self> {
        let (settings, mut index_scans) = (&table.settings, Self::default());
        let searches =
            conditions.iter().filter(|_| settings.use_skip_indexes).filter_map(|it| words::required(table, it));
        if let Some((words, columns)) = words::combined(Words::All, searches.collect()) {
            index_scans.words = Some(words);
            let names = table.column_names(columns);
            table.annotations.add("use_skip_indexes", "text_index", names.join(", "));
            table.annotations.add_switch(
                "allow_experimental_text_index_lazy_apply",
                settings.allow_experimental_text_index_lazy_apply,
                &names,
            );
        }
        if !table.layout.projections.is_empty() {
            index_scans.by_projection = if settings.optimize_use_projections {
                ProjectionSearch::best(table, session, conditions)?
            } else {
                None
            };
            let name =
                index_scans.by_projection.as_ref().map(|search| &table.layout.projections[search.projection].name);
            table.annotations.add_switch(USE_PROJECTIONS, settings.optimize_use_projections, name.as_slice());
        }
        Ok(index_scans)
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_none() && self.by_projection.is_none()
    }

    pub async fn narrow(
        &self,
        table: &OpenTable,
        file: &OpenFile,
        row_group: usize,
        mut rows: Selection,
    ) -> Result<Selection> {
        if let Some(search) = self.by_projection.as_ref().filter(|_| !rows.is_empty())
            && let Some(found) = search.found[file.source].get_or_try_init(|| search.find(table, file)).await?
        {
            let before = rows.count();
            rows = rows.only(found, file.reader.first_row(row_group));
            table.count_skipped(Layer::Projection, before - rows.count());
        }
        if let Some(words) = self.words.as_ref().filter(|_| !rows.is_empty()) {
            let (before, lazily) = (rows.count(), table.settings.allow_experimental_text_index_lazy_apply);
            rows = file.reader.rows_with_words(row_group, rows, words, lazily).await.map_err(external)?;
            table.count_skipped(Layer::TextIndex, before - rows.count());
        }
        Ok(rows)
    }
}

impl ProjectionSearch {
    /// Picks the projection that suits `conditions` best. A sort order scores one point for each of its leading columns
    /// that the conditions use: with conditions on `a` and `c`, the order `(a, b, c)` scores 1.
    ///
    /// Returns `None` if no projection scores higher than the table's own `clusterBy` order, or if zones cannot test
    /// the conditions.
    fn best(table: &OpenTable, session: &dyn Session, conditions: &[Expr]) -> Result<Option<Self>> {
        let columns_of = |condition: &Expr| {
            Vec::from_iter(
                condition.column_refs().into_iter().filter_map(|column| table.schema.index_of(&column.name).ok()),
            )
        };
        // Use only conditions that cannot fail. A projection includes masked rows, which must not raise an error.
        let on = |columns: &[usize]| {
            let is_on = |condition: &&Expr| {
                !can_fail(condition) && columns_of(condition).iter().all(|column| columns.contains(column))
            };
            conditions.iter().filter(is_on).cloned().collect::<Vec<_>>()
        };
        let prefix_length = |columns: &[usize]| {
            let named: Vec<_> = on(columns).iter().flat_map(columns_of).collect();
            columns.iter().take_while(|column| named.contains(column)).count()
        };
        let layout = &table.layout;
        let projections = layout
            .projections
            .iter()
            .enumerate()
            .filter(|(_, projection)| prefix_length(&projection.columns) > prefix_length(&layout.cluster_by));
        let Some((projection, Projection { columns, .. })) =
            projections.max_by_key(|(_, projection)| prefix_length(&projection.columns))
        else {
            return Ok(None);
        };
        let Some(condition) = conjunction_of(table, session, on(columns))? else { return Ok(None) };
        let found = table.snapshot.state.files.iter().map(|_| OnceCell::new()).collect();
        Ok(ZoneTest::new(&condition).map(|zone_test| Self { projection, condition, zone_test, found }))
    }

    /// The positions of the file's matching rows. `None` if the file lacks the projection, or too much of it would have
    /// to be read.
    async fn find(&self, table: &OpenTable, file: &OpenFile) -> Result<Option<Arc<RoaringBitmap>>> {
        let projection = &table.layout.projections[self.projection];
        let Some(reader) = file.reader.projection(projection).await.map_err(external)? else { return Ok(None) };
        let positions =
            self.condition.columns.iter().filter_map(|column| projection.columns.iter().position(|own| own == column));
        let (positions, sizes) = (Vec::from_iter(positions), reader.blocks());
        let zones =
            positions.iter().map(|position| reader.zones(*position)).collect::<Result<_, _>>().map_err(external)?;
        let may_match = self.zone_test.may_match(table, &self.condition.columns, zones, &sizes);
        let blocks: Vec<_> = (0..sizes.len()).filter(|block| may_match[*block]).collect();
        if !is_worth_reading(blocks.len(), sizes.len()) {
            return Ok(None);
        }
        let mut found = RoaringBitmap::new();
        for ProjectedRows { keys, positions: rows } in
            try_join_all(blocks.into_iter().map(|block| reader.read(block))).await.map_err(external)?
        {
            let keys = RecordBatch::try_new(
                self.condition.schema.clone(),
                positions.iter().map(|position| keys[*position].clone()).collect(),
            )?;
            let matches = self.condition.expr.evaluate(&keys)?.into_array(keys.num_rows())?;
            let Some(matches) = matches.as_boolean_opt() else { return Ok(None) };
            found.extend(
                matches.iter().zip(rows.values()).filter(|(matches, _)| *matches == Some(true)).map(|(_, row)| *row),
            );
        }
        Ok(Some(Arc::new(found)))
    }
}
