//! `optimize`: runs all of a table's outstanding compaction now.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Fragment, Table, TableId, TableState};
use parking_lot::Mutex;

use crate::Compactor;
use crate::jobs::Start;
use crate::policy::{self, Effort};

const WAIT_FOR_OTHERS: Duration = Duration::from_millis(20);

/// The tables that this node is optimizing. Their background merges give way, since `optimize` would wait for each, and
/// then rewrite its rows again.
#[derive(Default)]
pub struct Optimizing(Mutex<Vec<Weak<TableId>>>);

impl Optimizing {
    /// The table counts until the result is dropped.
    fn add(&self, table: TableId) -> Arc<TableId> {
        let (claim, mut claims) = (Arc::new(table), self.0.lock());
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    pub fn has(&self, table: TableId) -> bool {
        self.0.lock().iter().filter_map(Weak::upgrade).any(|claimed| *claimed == table)
    }
}

impl Compactor {
    /// Compacts the rows that are in files or closed fragments now: converts, settles, expires and fully merges them.
    /// Also rewrites each file that holds removed rows or dropped columns, and ends the undo of earlier changes. Rows that arrive later are left to background jobs, so this
    /// returns even while appends continue.
    pub async fn optimize(&self, table: &Table) -> Result<()> {
        let _claim = self.optimizing.add(table.id);
        self.catalog.give_up_undo(table.id).await?;
        self.convert_all(table).await?;
        let horizon = self.catalog.now().await?;
        self.settle_all(table).await?;
        while self.first_expired(&*self.state_of(table).await?).await?.is_some()
            && self.expire(table).await? == Start::Contended
        {}
        let effort = Effort::Full { horizon, last_id: self.catalog.identity().await?.last_id };
        loop {
            let state = self.state_of(table).await?;
            match policy::merge(&self.survey(&state, effort).await?, effort) {
                Some(files) => self.merge_now(table, files).await?,
                None if self.is_quiet(&state, horizon).await? => return self.check_readable(&state).await,
                None => {}
            }
        }
    }

    /// Fails if a file cannot be opened. Merges silently skip such a file, so without this check `optimize` would
    /// report success while the file's removed rows are still stored.
    async fn check_readable(&self, state: &TableState) -> Result<()> {
        let layout = self.storage.layout(&state.table).await?;
        state.files.iter().try_for_each(|file| self.storage.files.open_once(&layout, file).map(drop))
    }

    /// Returns once every visible row that is now in a closed fragment has been converted.
    pub(crate) async fn convert_all(&self, table: &Table) -> Result<()> {
        let (first, key) =
            (self.state_of(table).await?, |fragment: &Fragment| (fragment.streamlet, fragment.entries.start));
        let visible_rows = |fragment: &Fragment| {
            first.visible_part(fragment).map_or(0..0, |visible| visible.offsets.unwrap_or(0..visible.rows))
        };
        // Decide now which rows to wait for. If rows that arrive or become visible later counted too, the wait might
        // never end.
        let due: HashMap<_, _> =
            first.fragments.iter().map(|fragment| (key(fragment), visible_rows(fragment).end)).collect();
        let is_due = |fragment: &Fragment| {
            due.get(&key(fragment))
                .is_some_and(|end| fragment.offsets.as_ref().map_or(0, |offsets| offsets.start) < *end)
        };
        loop {
            let has_visible = self.state_of(table).await?.fragments.iter().any(is_due);
            let mut free = self.catalog.backlog(table.id, true).await?.fragments;
            free.retain(|fragment| due.contains_key(&key(fragment)));
            match policy::convert(&free, self.file_bytes) {
                Some(fragments) => self.convert(table, fragments).await?,
                None if has_visible => self.wait_for_others().await?,
                None => return Ok(()),
            }
        }
    }

    /// Returns once every file that is unsettled now has been settled.
    pub(crate) async fn settle_all(&self, table: &Table) -> Result<()> {
        let unsettled = async || {
            let state = self.state_of(table).await?;
            Result::<_>::Ok(HashSet::<_>::from_iter(state.files.iter().filter(|it| !it.settled).map(|it| it.id)))
        };
        let due = unsettled().await?;
        while !due.is_empty() && !due.is_disjoint(&unsettled().await?) {
            self.settle(table).await?;
        }
        Ok(())
    }

    pub(crate) async fn state_of(&self, table: &Table) -> Result<Arc<TableState>> {
        let state = self.table_state(&table.name).await?;
        if state.table.id == table.id { Ok(state) } else { Err(Error::table_not_found(&table.name)) }
    }

    /// Whether other jobs have left the old files alone. A file is old if `converted_at <= horizon`. Returns true if
    /// the table has the same old files as in the earlier state `planned`, and none of them is leased. Otherwise sleeps
    /// briefly and returns false.
    async fn is_quiet(&self, planned: &TableState, horizon: u64) -> Result<bool> {
        let old = |state: &TableState| {
            Vec::from_iter(state.files.iter().filter(|file| file.converted_at <= horizon).map(|file| file.id))
        };
        let busy = self.catalog.backlog(planned.table.id, true).await?.busy_files;
        let files = old(&*self.state_of(&planned.table).await?);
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
