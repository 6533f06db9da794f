//! `retention` and `tombstoneRetention`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use eddyline_api::{ColumnType, Error, Period, Result};
use eddyline_catalog::{File, Inputs, Snapshot, Table};
use eddyline_storage::ros::{Granules, Zones};
use eddyline_storage::{Column, Layout};
use roaring::RoaringBitmap;

use crate::{Change, Lane, Optimizer};

const DAY_MILLIS: i64 = 86_400_000;
/// A tombstone stays this much longer while a log is open, for the versions that came in time but are still there.
const OPEN_LOG_MILLIS: u64 = 600_000;

/// Rows expire if their value in the column is below the cutoff.
struct Rule<'a> {
    column: &'a Column,
    cutoff: i64,
    is_for_tombstones: bool,
}

impl<'a> Rule<'a> {
    fn new(column: &'a Column, now: u64, period: Period, is_for_tombstones: bool) -> Self {
        let millis = now.cast_signed() - period.millis().cast_signed();
        // A date has expired once all of its day has.
        let cutoff =
            if column.column_type == ColumnType::Date { millis.div_euclid(DAY_MILLIS) } else { millis * 1_000 };
        Self { column, cutoff, is_for_tombstones }
    }

    fn all(snapshot: &Snapshot, layout: &'a Layout, now: u64) -> Vec<Self> {
        let spec = &snapshot.table.definition.spec;
        let rows = spec.retention.as_ref().and_then(|retention| {
            Some(Self::new(&layout.columns[spec.position(&retention.column)?], now, retention.period, false))
        });
        // A version that has arrived must meet the tombstone before that goes.
        let is_settled = snapshot.files.iter().all(|file| file.settled)
            && snapshot.fragments.iter().all(|fragment| fragment.held_by.is_some());
        let now = if snapshot.streamlets.is_empty() { now } else { now - OPEN_LOG_MILLIS };
        let tombstones = spec.tombstone_retention.zip(layout.primary_key.as_ref()).filter(|_| is_settled);
        let tombstones =
            tombstones.map(|(period, key)| Self::new(&layout.file_columns[key.deleted_at], now, period, true));
        rows.into_iter().chain(tombstones).collect()
    }

    /// For each zone, whether some of its rows may have expired, and whether all have.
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

pub fn has_retention(snapshot: &Snapshot) -> bool {
    let spec = &snapshot.table.definition.spec;
    spec.retention.is_some() || spec.tombstone_retention.is_some()
}

fn integers(times: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(times, &DataType::Int64).map_err(Error::internal)?.as_primitive::<Int64Type>().clone())
}

impl Optimizer {
    /// A settled file with rows that have expired. Looking takes no lease, so that an idle table causes no writes.
    pub(crate) async fn first_expired(&self, snapshot: &Snapshot) -> Result<Option<File>> {
        if !has_retention(snapshot) {
            return Ok(None);
        }
        let (_pin, snapshot) = (self.membership.pin(), self.snapshot_of(&snapshot.table).await?);
        Ok(self.expired(&snapshot, &self.storage.layout(&snapshot.table).await?, 1).await?.pop().map(|(file, ..)| file))
    }

    /// Removes the expired rows of settled files. Returns false if it did not get the turn.
    pub(crate) async fn expire(&self, table: &Table) -> Result<bool> {
        let work = |job| async move {
            let mut change = Change::new(job);
            let job = change.job();
            for (file, rows, are_tombstones) in job.optimizer.expired(&job.snapshot, &job.layout, usize::MAX).await? {
                if are_tombstones { change.drop_rows(&file, rows) } else { change.delete(&file, rows) }
            }
            change.publish().await
        };
        self.run(Lane::Expire, table, Inputs::Turn, work).await
    }

    /// Up to `limit` files with their expired rows, and whether those are tombstones.
    async fn expired(
        &self,
        snapshot: &Snapshot,
        layout: &Arc<Layout>,
        limit: usize,
    ) -> Result<Vec<(File, RoaringBitmap, bool)>> {
        let mut expired = Vec::new();
        for rule in Rule::all(snapshot, layout, self.catalog.now().await?) {
            for file in snapshot.files.iter().filter(|file| file.settled) {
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

    /// Reads only the granules that the cutoff passes through.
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
