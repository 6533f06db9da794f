//! The expire job: enforces a table's `retention` and `tombstoneRetention` by masking rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use eddyline_api::{ColumnType, Error, Period, Result};
use eddyline_catalog::{File, Inputs, Table, TableState};
use eddyline_storage::index::Zones;
use eddyline_storage::ros::Granules;
use eddyline_storage::{Column, Layout};
use roaring::RoaringBitmap;

use super::Start;
use super::mutation::Mutation;
use crate::{Compactor, JobKind};

const DAY_MILLIS: i64 = 86_400_000;
/// Tombstones are kept this much longer while the table has an open log. That log may hold older versions of a deleted
/// key, which the tombstone must still hide.
const OPEN_LOG_MILLIS: u64 = 600_000;

/// A row has expired if its value in `column` is below `cutoff`.
struct Rule<'a> {
    column: &'a Column,
    cutoff: i64,
    is_for_tombstones: bool,
}

impl<'a> Rule<'a> {
    fn new(column: &'a Column, now: u64, period: Period, is_for_tombstones: bool) -> Self {
        let millis = now.cast_signed() - period.millis().cast_signed();
        // A date expires only once its whole day is past the cutoff.
        let cutoff =
            if column.column_type == ColumnType::Date { millis.div_euclid(DAY_MILLIS) } else { millis * 1_000 };
        Self { column, cutoff, is_for_tombstones }
    }

    fn all(state: &TableState, layout: &'a Layout, now: u64) -> Vec<Self> {
        let spec = &state.table.definition.spec;
        let rows = spec.retention.as_ref().and_then(|retention| {
            Some(Self::new(&layout.columns[spec.position(&retention.column)?], now, retention.period, false))
        });
        // Tombstones expire only while all rows are settled. Otherwise an unsettled older version of a deleted key
        // could resurface.
        let is_settled = state.files.iter().all(|file| file.settled)
            && state.fragments.iter().all(|fragment| fragment.held_by.is_some());
        let now = if state.streamlets.is_empty() { now } else { now - OPEN_LOG_MILLIS };
        let tombstones = spec.tombstone_retention.zip(layout.primary_key.as_ref()).filter(|_| is_settled);
        let tombstones =
            tombstones.map(|(period, key)| Self::new(&layout.file_columns[key.deleted_at], now, period, true));
        rows.into_iter().chain(tombstones).collect()
    }

    /// Returns `(some, all)` for each zone: whether some of its rows may have expired, and whether all of them have.
    fn judge(&self, zones: &Zones, rows: impl Iterator<Item = usize>) -> Result<Vec<(bool, bool)>> {
        let (min, max) = (integers(&zones.min)?, integers(&zones.max)?);
        let is_below = |bounds: &Int64Array, zone| bounds.is_valid(zone).then(|| bounds.value(zone) < self.cutoff);
        let judge = |(zone, (nulls, rows)): (usize, (Option<u64>, usize))| {
            let some = nulls != Some(rows as u64) && is_below(&min, zone) != Some(false);
            (some, nulls == Some(0) && is_below(&max, zone) == Some(true))
        };
        Ok(zones.nulls.iter().zip(rows).enumerate().map(judge).collect())
    }
}

pub fn has_retention(state: &TableState) -> bool {
    let spec = &state.table.definition.spec;
    spec.retention.is_some() || spec.tombstone_retention.is_some()
}

fn integers(times: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(times, &DataType::Int64).map_err(Error::internal)?.as_primitive::<Int64Type>().clone())
}

impl Compactor {
    /// The first settled file that has expired rows. Takes no lease, so that polling an idle table writes nothing.
    pub(crate) async fn first_expired(&self, state: &TableState) -> Result<Option<File>> {
        if !has_retention(state) {
            return Ok(None);
        }
        let (_pin, state) = (self.membership.pin(), self.state_of(&state.table).await?);
        Ok(self.expired(&state, &self.storage.layout(&state.table).await?, 1).await?.pop().map(|(file, ..)| file))
    }

    /// Masks the expired rows of settled files.
    pub(crate) async fn expire(&self, table: &Table) -> Result<Start> {
        let work = |job| async move {
            let mut mutation = Mutation::new(job);
            let job = mutation.job();
            for (file, rows, are_tombstones) in job.compactor.expired(&job.state, &job.layout, usize::MAX).await? {
                if are_tombstones { mutation.drop_rows(&file, rows) } else { mutation.delete(&file, rows) }
            }
            mutation.publish().await
        };
        self.run(JobKind::Expire, table, Inputs::MutationLock, work).await
    }

    /// Up to `limit` entries of `(file, its expired rows, whether those rows are tombstones)`.
    async fn expired(
        &self,
        state: &TableState,
        layout: &Arc<Layout>,
        limit: usize,
    ) -> Result<Vec<(File, RoaringBitmap, bool)>> {
        let mut expired = Vec::new();
        for rule in Rule::all(state, layout, self.catalog.now().await?) {
            for file in state.files.iter().filter(|file| file.settled) {
                if expired.len() == limit {
                    break;
                }
                let rows = self.rows_below_cutoff(&rule, layout, file).await? - &file.mask.removed;
                let rows = if rule.is_for_tombstones { rows } else { rows - &file.mask.tombstones };
                expired.extend((!rows.is_empty()).then(|| (file.clone(), rows, rule.is_for_tombstones)));
            }
        }
        Ok(expired)
    }

    /// The file's rows below the cutoff. Zones decide where they can; only granules that straddle the cutoff are read.
    async fn rows_below_cutoff(&self, rule: &Rule<'_>, layout: &Arc<Layout>, file: &File) -> Result<RoaringBitmap> {
        let (reader, mut below) = (self.storage.files.open_once(layout, file)?, RoaringBitmap::new());
        let zone = Zones::new(rule.column, [reader.zone(rule.column)].into_iter())?;
        let (some, all) = rule.judge(&zone, [file.rows as usize].into_iter())?[0];
        if all {
            below.insert_range(0..file.rows as u32);
        }
        if all || !some {
            return Ok(below);
        }
        for (row_group, rows) in reader.row_groups().iter().copied().enumerate() {
            let (zones, first) = (reader.granule_zones(rule.column, row_group).await?, reader.first_row(row_group));
            let verdicts = rule.judge(&zones, Granules::ranges(rows).map(|granule| granule.len()))?;
            let whole = Granules::from_iter(verdicts.iter().map(|(_, all)| *all)).selection(rows);
            let mixed = Granules::from_iter(verdicts.iter().map(|(some, all)| *some && !all)).selection(rows);
            let mixed = mixed.without(&file.mask.removed, first);
            let times = integers(&reader.read(rule.column, row_group, &mixed).await?)?;
            let late = mixed
                .rows()
                .enumerate()
                .filter(|(position, _)| times.is_valid(*position) && times.value(*position) < rule.cutoff);
            below.extend(whole.rows().chain(late.map(|(_, row)| row)).map(|row| (first + row) as u32));
        }
        Ok(below)
    }
}
