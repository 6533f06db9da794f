//! Merge on read (ClickHouse's FINAL): finds the rows that a newer version of their primary key has replaced.
//!
//! A background job *settles* new rows: it masks the older versions that they replace. Until then, no mask hides those
//! older versions. So a query must compare the keys in logs and unsettled files with each other, and with the keys in
//! settled files.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::PrimaryKey;
use eddyline_storage::versions::{self, KeySet, RowsBySource, Versions};
use futures::TryStreamExt;

use super::filter::Filter;
use super::{Scan, plain};
use crate::exec::table::OpenTable;
use crate::exec::table::part::Part;
use crate::exec::table::rows::PartRows;
use crate::failure::external;

const SETTING: &str = "query_plan_optimize_lazy_final";
/// The memory overhead of one key in a hash set, on top of the key's bytes.
const KEY_OVERHEAD_BYTES: usize = 64;
const MAX_PASSES: u32 = 256;

/// A scan finds replaced rows by comparing the versions of primary keys. This says which keys it compares.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Strategy {
    /// Compare no keys. All rows are settled, so the masks already hide every replaced row.
    Masks,
    /// Compare every key that occurs in a log or in an unsettled file.
    AllKeys,
    /// Compare a key only if one of its versions matches the filter.
    MatchingKeys,
}

impl Strategy {
    pub fn choose(table: &OpenTable, filter: &Filter) -> Self {
        let Some(key) = &table.layout.primary_key else { return Self::Masks };
        let is_on_key = |condition: &super::expression::Expression| {
            condition.columns.contains(&key.columns[0])
                && condition.columns.iter().all(|column| key.columns.contains(column))
        };
        let (strategy, reason) = match () {
            () if table.snapshot.unsettled_rows() == 0 => (Self::Masks, "settled"),
            () if filter.is_empty() => (Self::AllKeys, "no_filter"),
            () if table.settings.query_plan_optimize_lazy_final => (Self::MatchingKeys, "planned"),
            // Even with `query_plan_optimize_lazy_final` off, a lookup by primary key compares only the matching keys,
            // since comparing all of them would cost far more than the lookup.
            () if table.settings.use_primary_key && filter.conditions.iter().any(is_on_key) => {
                (Self::MatchingKeys, "key_condition")
            }
            () => (Self::AllKeys, "disabled"),
        };
        table.annotations.add(SETTING, reason, "");
        strategy
    }
}

impl Scan {
    /// The rows to hide because a newer version replaced them. Computed once, and shared by all partitions.
    pub async fn replaced(self: &Arc<Self>, memory: &MemoryReservation) -> Result<Arc<RowsBySource>> {
        let find = || async {
            let (table, memory) = (&*self.table, memory.new_empty());
            let Some(key) = table.layout.primary_key.as_ref().filter(|_| self.strategy != Strategy::Masks) else {
                return Ok(Arc::default());
            };
            if self.strategy == Strategy::MatchingKeys {
                let keys = matching_keys(self, key, &memory).await?;
                table.annotations.add(SETTING, keys.as_ref().map_or_else(|fallback| *fallback, |_| "used"), "");
                if let Ok(keys) = keys {
                    return compare(table, key, Some(&keys), memory.new_empty()).await;
                }
                memory.free();
            }
            table.replaced.get_or_try_init(|| compare(table, key, None, memory)).await.cloned()
        };
        self.replaced.get_or_try_init(find).await.cloned()
    }

    /// Like [`Self::replaced`], but compares only the versions of `keys`, which has one array for each column of the
    /// primary key. The result also lists all tombstones in the logs.
    pub async fn replaced_among(
        &self,
        key: &PrimaryKey,
        keys: &[ArrayRef],
        memory: &MemoryReservation,
    ) -> Result<Arc<RowsBySource>> {
        let layout = &self.table.layout;
        let keys = layout.ascending(&key.columns).map_err(external)?.convert_columns(keys)?;
        let keys = KeySet::new(layout, key, keys.iter().map(|key| key.data().into()).collect()).map_err(external)?;
        compare(&self.table, key, Some(&keys), memory.new_empty()).await
    }
}

/// Compares the versions of all unsettled keys, or of the keys in `only`, and returns the rows to hide. If the keys do
/// not fit in the query's memory, splits them over up to `MAX_PASSES` passes.
async fn compare(
    table: &OpenTable,
    key: &PrimaryKey,
    only: Option<&KeySet>,
    memory: MemoryReservation,
) -> Result<Arc<RowsBySource>> {
    let keys = only.map_or(table.snapshot.unsettled_rows() as usize, KeySet::count);
    let (bytes, mut passes, mut replaced) =
        (keys * 2 * versions::KEY_OVERHEAD_BYTES, 1, table.composed_versions().await?);
    while passes < MAX_PASSES && memory.try_resize(bytes / passes as usize).is_err() {
        passes *= 2;
    }
    for pass in 0..passes {
        let versions = Versions::new(&table.layout, key, only).map_err(external)?.in_pass(pass, passes);
        for (source, rows) in compare_once(table, versions, &memory).await? {
            *replaced.entry(source).or_default() |= rows;
        }
    }
    Ok(Arc::new(replaced))
}

async fn compare_once(
    table: &OpenTable,
    mut versions: Versions<'_>,
    memory: &MemoryReservation,
) -> Result<RowsBySource> {
    for part in table.log_parts().await? {
        let Part::Blocks { .. } = part else { continue };
        let columns = PartRows::new(table, part, part.all_rows()).arrays(&versions.log_columns()).await?;
        versions.add_log_rows(part.start().source(), &columns).map_err(external)?;
        memory.try_resize(versions.memory_bytes())?;
        tokio::task::consume_budget().await;
    }
    let (settled, unsettled): (Vec<_>, Vec<_>) =
        table.snapshot.state.files.iter().zip(table.files()?).partition(|(file, _)| file.settled);
    for (file, open) in unsettled {
        versions.add_unsettled(open.source, file, &open.reader).await.map_err(external)?;
        memory.try_resize(versions.memory_bytes())?;
        tokio::task::consume_budget().await;
    }
    for (file, open) in settled {
        versions.check_settled(open.source, file, &open.reader).await.map_err(external)?;
        tokio::task::consume_budget().await;
    }
    Ok(versions.finish())
}

/// Collects the primary key of each row that matches the filter, even if that row has been replaced. An inner `Err`
/// tells the caller to compare all unsettled keys instead, and holds the reason for EXPLAIN.
async fn matching_keys(
    scan: &Arc<Scan>,
    key: &PrimaryKey,
    memory: &MemoryReservation,
) -> Result<Result<KeySet, &'static str>> {
    let (table, settings) = (&*scan.table, &scan.table.settings);
    let (converter, mut parts) =
        (table.layout.ascending(&key.columns).map_err(external)?, pin!(plain::parts(scan.clone(), false).await?));
    let (mut keys, mut bytes) = (HashSet::<Arc<[u8]>>::new(), 0);
    while let Some(part) = parts.try_next().await? {
        let mut rows = PartRows::new(table, &part, scan.filter.candidates(table, &part).await?);
        match scan.filter.apply(table, &mut rows, &RowsBySource::new(), &key.columns).await {
            Ok(()) => {}
            Err(error @ DataFusionError::External(_)) => return Err(error),
            // The row that caused the error may be a replaced version, which must not fail the query. So fall back to
            // comparing all keys, which hides replaced rows before the filter sees them.
            Err(_) => return Ok(Err("filter_failed")),
        }
        for found in &converter.convert_columns(&rows.arrays(&key.columns).await?)? {
            bytes += if keys.insert(found.data().into()) { found.data().len() } else { 0 };
        }
        if keys.len() as u64 > settings.max_rows_for_lazy_final {
            return Ok(Err("max_rows"));
        }
        if bytes as u64 > settings.max_bytes_for_lazy_final
            || memory.try_resize(bytes + keys.len() * KEY_OVERHEAD_BYTES).is_err()
        {
            return Ok(Err("max_bytes"));
        }
        tokio::task::consume_budget().await;
    }
    let keys = KeySet::new(&table.layout, key, keys.into_iter().collect()).map_err(external)?;
    let (mut stored, mut left) = (0, 0);
    for file in table.files()? {
        stored += file.rows();
        left += keys.rows_in(&file.reader).await.map_err(external)?.iter().map(|(_, rows)| rows.count()).sum::<usize>();
    }
    let prunes_enough = (stored - left) as f64 >= settings.min_filtered_ratio_for_lazy_final * stored as f64;
    Ok(if prunes_enough { Ok(keys) } else { Err("min_filtered_ratio") })
}
