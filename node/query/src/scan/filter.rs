//! From a part to its matching rows: what indexes and masks leave is tested one condition after another.

use std::collections::BTreeSet;
use std::fmt;

use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::catalog::Session;
use datafusion::common::cast::as_boolean_array;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use eddyline_storage::ros::{Granules, Selection};
use eddyline_storage::versions::RowsBySource;

use super::condition_cache::ConditionId;
use super::conditions::{self, Formula};
use super::finders::Finders;
use super::part::{OpenFile, Part, Rows};
use super::prune::{Pruning, narrow};
use super::{Layer, OpenTable};

#[derive(Debug, Default)]
pub struct Filter {
    /// Each is tested on the rows that passed those before it.
    pub steps: Vec<Formula>,
    /// How many of the steps are taken before the other columns are read.
    early_steps: usize,
    pub pruning: Pruning,
    finders: Finders,
    cached_as: Option<ConditionId>,
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| write!(formatter, ", filter={}", step.expr))
    }
}

impl Filter {
    pub fn new(table: &OpenTable, session: &dyn Session, filters: &[Expr]) -> Result<Self> {
        if filters.is_empty() {
            return Ok(Self::default());
        }
        let ((explicit, others), settings) = (conditions::split(filters), &table.settings);
        let mut steps = conditions::by_cost(table, session, &explicit)?;
        steps.extend(conditions::by_cost(table, session, &others)?);
        let early_steps = if settings.optimize_move_to_prewhere { steps.len() } else { explicit.len() };
        let names = |steps: &[Formula]| {
            Vec::from_iter(steps.iter().map(|step| table.column_names(step.columns.clone()).join(" and ")))
        };
        let (written, moved) = steps.split_at(explicit.len());
        if !written.is_empty() {
            table.notes.add("optimize_move_to_prewhere", "explicit", names(written).join(", "));
        }
        table.notes.add_switch("optimize_move_to_prewhere", settings.optimize_move_to_prewhere, &names(moved));

        let all = [explicit, others].concat();
        let cached_as =
            settings.use_query_condition_cache.then(|| table.readers.conditions.id(&table.layout, &all)).flatten();
        table.notes.add_switch(
            "use_query_condition_cache",
            settings.use_query_condition_cache,
            cached_as.map(|_| "").as_slice(),
        );
        Ok(Self {
            steps,
            early_steps,
            finders: Finders::new(table, session, &all)?,
            pruning: Pruning::new(table, session, all)?,
            cached_as,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether it uses a bloom index, a text index or a projection.
    pub fn uses_an_index(&self) -> bool {
        self.pruning.has_probes() || !self.finders.is_empty()
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().flat_map(|step| step.columns.iter().copied())
    }

    /// The granules that may hold a matching row.
    async fn granules(&self, table: &OpenTable, file: &OpenFile, row_group: usize) -> Result<Granules> {
        let granules = self.pruning.granules(table, file, row_group).await?;
        let Some(condition) = self.cached_as else { return Ok(granules) };
        let allowed = table.readers.conditions.may_match(condition, file, row_group);
        Ok(narrow(table, Layer::ConditionCache, file.reader.row_groups()[row_group], granules, allowed))
    }

    /// The part's rows that no index rules out.
    pub async fn candidates(&self, table: &OpenTable, part: &Part) -> Result<Selection> {
        let Part::RowGroup(file, row_group) = part else { return Ok(part.all_rows()) };
        let rows = self.granules(table, file, *row_group).await?.selection(part.rows());
        self.finders.narrow(table, file, *row_group, rows).await
    }

    /// Narrows `rows`, which are all the candidates of some granules, to those that match and are neither masked nor
    /// `replaced`. `later` holds the columns that will be read for them.
    pub async fn apply(
        &self,
        table: &OpenTable,
        rows: &mut Rows<'_>,
        replaced: &RowsBySource,
        later: &[usize],
    ) -> Result<()> {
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
        // What only this query leaves untested may match in another.
        let is_all_tested = rows.selection.count() == unmasked;
        self.test(table, rows, later).await?;
        if let (Some(condition), Part::RowGroup(file, row_group), true) = (self.cached_as, part, is_all_tested) {
            table.readers.conditions.record(condition, file, *row_group, granules, rows.selection.granules());
        }
        Ok(())
    }

    async fn test(&self, table: &OpenTable, rows: &mut Rows<'_>, later: &[usize]) -> Result<()> {
        let before = rows.selection.count();
        table.count_read(before);
        let (early, late) = self.steps.split_at(self.early_steps);
        take_steps(early, rows).await?;
        table.count_skipped(Layer::Prewhere, before - rows.selection.count());
        if !late.is_empty() {
            rows.load(&Vec::from_iter(self.columns().chain(later.iter().copied()).collect::<BTreeSet<_>>())).await?;
        }
        take_steps(late, rows).await
    }
}

async fn take_steps(steps: &[Formula], rows: &mut Rows<'_>) -> Result<()> {
    for step in steps {
        if !rows.selection.is_empty() {
            let mask = cast(&step.evaluate(rows).await?, &DataType::Boolean)?;
            rows.retain(as_boolean_array(&mask)?);
        }
    }
    Ok(())
}
