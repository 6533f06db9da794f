//! Narrows a part (a row group, or a few log blocks) to its matching rows. First, zones and indexes rule out rows
//! without reading them. The remaining rows are *candidates*. Next, the masked candidates are dropped. Finally, each
//! condition is tested on the rest.

use std::collections::BTreeSet;
use std::fmt;

use arrow::buffer::BooleanBuffer;
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use eddyline_storage::ros::{Granules, Selection};
use eddyline_storage::versions::RowsBySource;

use super::expression::{self, Expression};
use super::flags::true_rows;
use super::index_scan::IndexScans;
use super::prune::{Pruning, narrow};
use crate::exec::table::condition_cache::ConditionId;
use crate::exec::table::part::{OpenFile, Part};
use crate::exec::table::rows::PartRows;
use crate::exec::table::{Layer, OpenTable};
use crate::failure::external;

/// Rows count as scattered if they form at least one range for each this many rows.
const MAX_ROWS_PER_RANGE: usize = 256;

#[derive(Debug, Default)]
pub struct Filter {
    /// In evaluation order. Each condition is tested only on the rows that passed the previous ones.
    pub conditions: Vec<Expression>,
    /// The number of leading conditions that are tested before the other columns are read (PREWHERE).
    early_conditions: usize,
    pub pruning: Pruning,
    index_scans: IndexScans,
    /// This filter's key in the condition cache, if it is cached.
    cached_as: Option<ConditionId>,
}

/// The granules that held a part's candidates, and how many of those candidates no mask removes.
pub struct Unmasked {
    granules: Granules,
    rows: usize,
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.conditions.iter().try_for_each(|condition| write!(formatter, ", filter={}", condition.expr))
    }
}

impl Filter {
    pub fn new(table: &OpenTable, session: &dyn Session, filters: &[Expr]) -> Result<Self> {
        if filters.is_empty() {
            return Ok(Self::default());
        }
        let ((explicit, others), settings) = (expression::split(filters), &table.settings);
        let mut conditions = expression::by_cost(table, session, &explicit)?;
        conditions.extend(expression::by_cost(table, session, &others)?);
        let early_conditions = if settings.optimize_move_to_prewhere { conditions.len() } else { explicit.len() };
        let names = |conditions: &[Expression]| {
            Vec::from_iter(
                conditions.iter().map(|condition| table.column_names(condition.columns.clone()).join(" and ")),
            )
        };
        let (written, moved) = conditions.split_at(explicit.len());
        if !written.is_empty() {
            table.annotations.add("optimize_move_to_prewhere", "explicit", names(written).join(", "));
        }
        table.annotations.add_switch("optimize_move_to_prewhere", settings.optimize_move_to_prewhere, &names(moved));

        let all = [explicit, others].concat();
        let cached_as = settings
            .use_query_condition_cache
            .then(|| table.readers.caches.conditions.id(&table.layout, &all))
            .flatten();
        table.annotations.add_switch(
            "use_query_condition_cache",
            settings.use_query_condition_cache,
            cached_as.map(|_| "").as_slice(),
        );
        Ok(Self {
            conditions,
            early_conditions,
            index_scans: IndexScans::new(table, session, &all)?,
            pruning: Pruning::new(table, session, all)?,
            cached_as,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty()
    }

    /// Whether the filter uses a bloom index, a text index or a projection.
    pub fn uses_an_index(&self) -> bool {
        self.pruning.has_probes() || !self.index_scans.is_empty()
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.conditions.iter().flat_map(|condition| condition.columns.iter().copied())
    }

    /// The granules that zones, bloom indexes and the condition cache do not rule out.
    async fn granules(&self, table: &OpenTable, file: &OpenFile, row_group: usize) -> Result<Granules> {
        let granules = self.pruning.granules(table, file, row_group).await?;
        let Some(condition) = self.cached_as else { return Ok(granules) };
        let allowed = table.readers.caches.conditions.may_match(condition, file, row_group);
        Ok(narrow(table, Layer::ConditionCache, file.reader.row_groups()[row_group], granules, allowed))
    }

    /// The rows of `part` that no zone, index or condition cache entry rules out.
    pub async fn candidates(&self, table: &OpenTable, part: &Part) -> Result<Selection> {
        let Part::RowGroup(file, row_group) = part else { return Ok(part.all_rows()) };
        let rows = self.granules(table, file, *row_group).await?.selection(part.rows());
        if self.index_scans.is_empty() {
            return Ok(rows);
        }
        Box::pin(self.index_scans.narrow(table, file, *row_group, rows)).await
    }

    /// Narrows `rows` to those that match the filter. Also drops the rows that are masked, expired, listed in
    /// `replaced`, outside a bulk read's range, or old to a live tail. `later` lists the columns that the caller will
    /// read next.
    ///
    /// The caller must not split a granule's [candidates](Self::candidates) over several calls: `rows` must hold all of
    /// them or none. Otherwise the condition cache could record that a granule has no match when only some of its rows
    /// were tested.
    pub async fn apply(
        &self,
        table: &OpenTable,
        rows: &mut PartRows<'_>,
        replaced: &RowsBySource,
        later: &[usize],
    ) -> Result<()> {
        let visible = Self::hide(table, rows, replaced).await?;
        self.test_visible(table, rows, visible, later).await
    }

    /// The first half of [`Self::apply`], which drops the rows that no filter could match.
    pub async fn hide(table: &OpenTable, rows: &mut PartRows<'_>, replaced: &RowsBySource) -> Result<Unmasked> {
        let (part, candidates) = (rows.part, rows.selection.count());
        let (start, granules) = (part.start(), rows.selection.granules());
        if let Part::RowGroup(file, _) = part {
            rows.selection =
                rows.selection.without(&file.mask.removed, start.row()).without(&file.mask.tombstones, start.row());
        }
        let unmasked = rows.selection.count();
        if let Some(replaced) = replaced.get(&start.source()) {
            rows.selection = rows.selection.without(replaced, start.row());
        }
        table.count_skipped(Layer::Masks, candidates - rows.selection.count());
        if let Some(share) = &table.share {
            let row_at = |row: u64| row.saturating_sub(part.rows_before()) as usize;
            rows.selection = rows.selection.within(&(row_at(share.start)..row_at(share.end)));
        }
        if let Some(seen) = table.seen.as_ref().filter(|_| !rows.selection.is_empty()) {
            let identity = rows.arrays(&table.layout.identity()).await?;
            rows.retain(&seen.are_new(&identity[0], &identity[1]));
        }
        if let Some(expiry) = table.expiry_in(part)?.filter(|_| !rows.selection.is_empty()) {
            let (before, times) = (rows.selection.count(), rows.encoded(&[expiry.column]).await?);
            rows.retain(&expiry.live(&times[0].decoded()?).map_err(external)?);
            table.count_skipped(Layer::Masks, before - rows.selection.count());
        }
        table.count_read(rows.selection.count());
        Ok(Unmasked { granules, rows: unmasked })
    }

    /// The second half of [`Self::apply`], which tests the conditions. The caller may drop rows between the halves.
    pub async fn test_visible(
        &self,
        table: &OpenTable,
        rows: &mut PartRows<'_>,
        Unmasked { granules, rows: unmasked }: Unmasked,
        later: &[usize],
    ) -> Result<()> {
        // Cache the result only if every unmasked candidate gets tested. A row that was dropped for another reason,
        // such as being replaced or expired, may match in another query.
        let is_all_tested = rows.selection.count() == unmasked;
        self.test(table, rows, later).await?;
        if let (Some(condition), Part::RowGroup(file, row_group), true) = (self.cached_as, rows.part, is_all_tested) {
            table.readers.caches.conditions.record(condition, file, *row_group, granules, rows.selection.granules());
        }
        Ok(())
    }

    async fn test(&self, table: &OpenTable, rows: &mut PartRows<'_>, later: &[usize]) -> Result<()> {
        let before = rows.selection.count();
        let (early, late) = self.conditions.split_at(self.early_conditions);
        test_conditions(early, rows).await?;
        table.count_skipped(Layer::Prewhere, before - rows.selection.count());
        if !late.is_empty() {
            rows.load(&Vec::from_iter(self.columns().chain(later.iter().copied()).collect::<BTreeSet<_>>())).await?;
        }
        test_conditions(late, rows).await
    }
}

async fn test_conditions(conditions: &[Expression], rows: &mut PartRows<'_>) -> Result<()> {
    // The rows that passed the conditions so far, while `rows` has not been narrowed to them.
    let mut pending: Option<BooleanBuffer> = None;
    for (position, condition) in conditions.iter().enumerate() {
        if rows.selection.is_empty() {
            break;
        }
        let mut passed = true_rows(&condition.evaluate_encoded(rows).await?)?;
        if let Some(earlier) = pending.take() {
            passed = &passed & &earlier;
        }
        // Testing a cheap condition on all rows is faster than picking out many scattered ones first.
        let is_scattered = || passed.set_slices().nth(passed.len() / MAX_ROWS_PER_RANGE).is_some();
        match conditions.get(position + 1).is_some_and(|next| next.is_cheap) && is_scattered() {
            true => pending = Some(passed),
            false => rows.retain(&passed.into()),
        }
    }
    Ok(())
}
