//! Doing all of a table's work now, beside whatever the background does.

use std::collections::HashMap;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{File, Fragment, Snapshot, Table};

use crate::Optimizer;
use crate::plan::{self, Effort};

const WAIT_FOR_OTHERS: Duration = Duration::from_millis(20);

impl Optimizer {
    /// Returns once the rows that are in closed fragments now are in settled, merged files, without those that are
    /// removed or have expired. Rows that come later are left to the background, so this ends while they keep coming.
    pub async fn optimize(&self, table: &Table) -> Result<()> {
        self.convert_all(table).await?;
        let horizon = self.catalog.now().await?;
        let is_unsettled = |file: &File| !file.settled && file.converted_at <= horizon;
        while self.snapshot_of(table).await?.files.iter().any(is_unsettled) {
            self.settle(table).await?;
        }
        while self.first_expired(&*self.snapshot_of(table).await?).await?.is_some() && !self.expire(table).await? {}
        let effort = Effort::Full { horizon, last_id: self.catalog.identity().await?.last_id };
        loop {
            let snapshot = self.snapshot_of(table).await?;
            match plan::merge(&self.survey(&snapshot, effort).await?, effort) {
                Some(files) => self.merge(table, files).await?,
                None if self.is_at_rest(&snapshot, horizon).await? => return self.check_readable(&snapshot).await,
                None => {}
            }
        }
    }

    /// Plans go round a file whose summary cannot be read, so its removed rows may still be stored.
    async fn check_readable(&self, snapshot: &Snapshot) -> Result<()> {
        let layout = self.storage.layout(&snapshot.table).await?;
        snapshot.files.iter().try_for_each(|file| self.storage.files.open_once(&layout, file).map(drop))
    }

    /// Returns once the visible rows that are in closed fragments now are in files.
    pub(crate) async fn convert_all(&self, table: &Table) -> Result<()> {
        let (first, key) =
            (self.snapshot_of(table).await?, |fragment: &Fragment| (fragment.streamlet, fragment.entries.start));
        let flushed_rows = |stream| first.holders.get(&stream).map_or(0, |stream| stream.position.flushed_rows);
        let visible_rows = |fragment: &Fragment| {
            let visible = fragment.visible_part(fragment.held_by.map_or(0, flushed_rows));
            visible.map_or(0..0, |visible| visible.offsets.unwrap_or(0..visible.rows))
        };
        // Rows that are closed or shown later are not waited for, or this would not end while they keep coming.
        let due: HashMap<_, _> =
            first.fragments.iter().map(|fragment| (key(fragment), visible_rows(fragment).end)).collect();
        let is_due = |fragment: &Fragment| {
            due.get(&key(fragment))
                .is_some_and(|end| fragment.offsets.as_ref().map_or(0, |offsets| offsets.start) < *end)
        };
        loop {
            let has_visible = self.snapshot_of(table).await?.fragments.iter().any(is_due);
            let mut free = self.catalog.backlog(table.id, true).await?.fragments;
            free.retain(|fragment| due.contains_key(&key(fragment)));
            match plan::convert(&free) {
                Some(fragments) => self.convert(table, fragments).await?,
                None if has_visible => self.wait_for_others().await?,
                None => return Ok(()),
            }
        }
    }

    pub(crate) async fn snapshot_of(&self, table: &Table) -> Result<std::sync::Arc<Snapshot>> {
        let snapshot = self.snapshot(&table.name).await?;
        if snapshot.table.id == table.id { Ok(snapshot) } else { Err(Error::table_not_found(&table.name)) }
    }

    /// Whether the old files are as `planned` has them, and no other job works on one. If not, waits a moment.
    async fn is_at_rest(&self, planned: &Snapshot, horizon: u64) -> Result<bool> {
        let old = |snapshot: &Snapshot| {
            Vec::from_iter(snapshot.files.iter().filter(|file| file.converted_at <= horizon).map(|file| file.id))
        };
        let busy = self.catalog.backlog(planned.table.id, true).await?.busy_files;
        let files = old(&*self.snapshot_of(&planned.table).await?);
        if files == old(planned) && files.iter().all(|file| !busy.contains(file)) {
            return Ok(true);
        }
        self.wait_for_others().await.map(|()| false)
    }

    async fn wait_for_others(&self) -> Result<()> {
        tokio::time::sleep(WAIT_FOR_OTHERS).await;
        self.revoke_stale_leases().await
    }
}
