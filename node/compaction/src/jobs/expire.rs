//! The expire job: enforces a table's `retention` and `tombstoneRetention` by masking rows.

use std::sync::Arc;

use eddyline_api::Result;
use eddyline_catalog::{File, Inputs, Table, TableState};
use eddyline_storage::ros::Granules;
use eddyline_storage::{Expiry, Layout};
use roaring::RoaringBitmap;

use super::Start;
use super::mutation::Mutation;
use crate::{Compactor, JobKind};

/// Tombstones are kept this much longer while the table has an open log. That log may hold older versions of a deleted
/// key, which the tombstone must still hide.
const OPEN_LOG_MILLIS: u64 = 600_000;

/// The table's expiry rules, as `(rule, is_for_tombstones)`. The flag is false for the rule that `retention` sets, and
/// true for the rule that `tombstoneRetention` sets.
/// Rows expire as of `rows_at`, if it is given.
fn rules(
    state: &TableState,
    layout: &Layout,
    now: u64,
    rows_at: Option<u64>,
) -> impl Iterator<Item = (Expiry, bool)> + use<> {
    // A tombstone must hide older versions of its key until they are settled. So no tombstone expires while the table
    // has an unsettled file or a closed fragment with visible rows.
    let is_settled = state.files.iter().all(|file| file.settled)
        && state.fragments.iter().all(|fragment| state.visible_part(fragment).is_none());
    let earlier = if state.streamlets.is_empty() { now } else { now - OPEN_LOG_MILLIS };
    let tombstones = state.table.definition.spec.tombstone_retention.zip(layout.primary_key.as_ref());
    let tombstones = tombstones.filter(|_| is_settled);
    let tombstones = tombstones.map(|(period, key)| (Expiry::new(layout, key.deleted_at, period, earlier), true));
    rows_at.and_then(|time| Expiry::of_rows(layout, time)).map(|rows| (rows, false)).into_iter().chain(tombstones)
}

pub fn has_retention(state: &TableState) -> bool {
    let spec = &state.table.definition.spec;
    spec.retention.is_some() || spec.tombstone_retention.is_some()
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
                if are_tombstones { mutation.drop_rows(&file, rows) } else { mutation.expire(&file, rows) }
            }
            mutation.publish(None).await
        };
        self.run(JobKind::Expire, table, Inputs::MutationLock, work).await
    }

    /// The time as of which expired rows may be removed. A patch that came before its row expired needs that row's
    /// values, so with a primary key this is before anything unsettled was appended. `None` if that is unknown.
    async fn removal_time(&self, state: &TableState, layout: &Arc<Layout>, now: u64) -> Result<Option<u64>> {
        if layout.primary_key.is_none() {
            return Ok(Some(now));
        }
        for file in state.files.iter().filter(|file| !file.settled) {
            if self.storage.files.open_once(layout, file)?.has_patches() {
                return Ok(None);
            }
        }
        if state.streamlets.is_empty() && state.fragments.iter().all(|it| state.visible_part(it).is_none()) {
            return Ok(Some(now));
        }
        Ok(Some(self.catalog.oldest_fragment(layout.table).await?.unwrap_or(now).min(now) - OPEN_LOG_MILLIS))
    }

    /// Up to `limit` entries of `(file, its expired rows, whether those rows are tombstones)`.
    async fn expired(
        &self,
        state: &TableState,
        layout: &Arc<Layout>,
        limit: usize,
    ) -> Result<Vec<(File, RoaringBitmap, bool)>> {
        let mut expired = Vec::new();
        let now = self.catalog.now().await?;
        for (rule, is_for_tombstones) in rules(state, layout, now, self.removal_time(state, layout, now).await?) {
            for file in state.files.iter().filter(|file| file.settled) {
                if expired.len() == limit {
                    break;
                }
                let rows = self.rows_below_cutoff(&rule, layout, file).await? - &file.mask.removed;
                let rows = if is_for_tombstones { rows } else { rows - &file.mask.tombstones };
                expired.extend((!rows.is_empty()).then(|| (file.clone(), rows, is_for_tombstones)));
            }
        }
        Ok(expired)
    }

    /// The positions of the file's rows that have expired under `rule`. A granule is read only if its zone cannot tell
    /// which of its rows have expired.
    pub(super) async fn rows_below_cutoff(
        &self,
        rule: &Expiry,
        layout: &Arc<Layout>,
        file: &File,
    ) -> Result<RoaringBitmap> {
        let (reader, mut below) = (self.storage.files.open_once(layout, file)?, RoaringBitmap::new());
        let (column, (some, all)) = (&layout.file_columns[rule.column], reader.has_expired(rule)?);
        if all {
            below.insert_range(0..file.rows as u32);
        }
        if all || !some {
            return Ok(below);
        }
        for (row_group, rows) in reader.row_groups().iter().copied().enumerate() {
            let (zones, first) = (reader.granule_zones(column, row_group).await?, reader.first_row(row_group));
            let verdicts = rule.judge(&zones, Granules::ranges(rows).map(|granule| granule.len()))?;
            let whole = Granules::from_iter(verdicts.iter().map(|(_, all)| *all)).selection(rows);
            let mixed = Granules::from_iter(verdicts.iter().map(|(some, all)| *some && !all)).selection(rows);
            let mixed = mixed.without(&file.mask.removed, first);
            let live = rule.live(&reader.read(column, row_group, &mixed).await?)?;
            let late = mixed.rows().enumerate().filter(|(position, _)| !live.value(*position));
            below.extend(whole.rows().chain(late.map(|(_, row)| row)).map(|row| (first + row) as u32));
        }
        Ok(below)
    }
}
