//! Merge on read for a top-K scan of a table with a primary key.
//!
//! Comparing the versions of all unsettled keys can read most of the table's key column. So the scan first searches for
//! somewhat more than K rows as if none were replaced, and then compares the versions of those rows' keys only. If at
//! least K of them are current, those are the answer.

use std::sync::Arc;

use arrow::array::BooleanArray;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;

use super::heap::Candidates;
use super::region::Goal;
use crate::exec::fetch::{Fetcher, Origin};
use crate::exec::scan::merge_on_read::Strategy;
use crate::exec::table::part::RowId;

const SETTING: &str = "query_plan_optimize_lazy_top_k_final";
/// The search looks for `2 * K + SPARE_ROWS` rows.
const SPARE_ROWS: usize = 4;

pub enum Attempt {
    /// The top rows in order, or `None` if no row matches.
    Found(Option<Candidates>),
    /// The caller must compare all unsettled keys, and then search.
    GaveUp,
}

pub async fn search_then_compare(goal: &Goal, memory: &MemoryReservation) -> Result<Attempt> {
    let (scan, table) = (&goal.scan, &goal.scan.table);
    let Some(key) = table.layout.primary_key.as_ref().filter(|_| scan.strategy == Strategy::AllKeys) else {
        return Ok(Attempt::GaveUp);
    };
    let give_up = |reason| {
        table.annotations.add_once(SETTING, reason, String::new());
        Ok(Attempt::GaveUp)
    };
    let wanted = goal.wanted.saturating_mul(2).saturating_add(SPARE_ROWS);
    if !table.settings.query_plan_optimize_lazy_top_k_final {
        return give_up("disabled");
    }
    if goal.keys.with_ties || wanted as u64 > table.snapshot.unsettled_rows() {
        return give_up("not_applicable");
    }
    let candidates = match (Goal { wanted, ..goal.clone() }).search(Arc::default(), memory).await {
        Ok(Some(candidates)) => candidates,
        Ok(None) => return Ok(Attempt::Found(None)),
        Err(error @ DataFusionError::External(_)) => return Err(error),
        // An expression may have failed on a replaced version, which must not fail the query.
        Err(_) => return give_up("filter_failed"),
    };
    let origin = Origin { table: table.clone(), columns: key.columns[..].into() };
    let keys = Fetcher::new(vec![origin], memory).fetch(candidates.ids(), false).await?;
    let keys = (0..key.columns.len()).map(|column| keys.column(column, 0..candidates.len()));
    let replaced = scan.replaced_among(key, &keys.collect::<Result<Vec<_>>>()?, memory).await?;
    let is_current = |id: RowId| !replaced.get(&id.source()).is_some_and(|rows| rows.contains(id.row() as u32));
    let current = BooleanArray::from_unary(candidates.ids(), |id| is_current(RowId(id)));
    // If the search found fewer rows than it looked for, there are no others.
    if current.true_count() < goal.wanted && candidates.len() == wanted {
        return give_up("too_many_replaced");
    }
    table.annotations.add_once(SETTING, "used", String::new());
    candidates.first_of(&current, goal.wanted).map(|top_rows| Attempt::Found(Some(top_rows)))
}
