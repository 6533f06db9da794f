//! The storage optimizer: it converts closed fragments to Parquet, merges small files, and collects garbage.
//!
//! Any number of nodes run it at once. A job leases its inputs in the catalog, writes one file, and swaps the two
//! in one transaction, so a node that dies or stalls loses nothing but its own work.

mod garbage;
mod job;
mod metrics;
mod plan;
mod verify;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, Table};
use eddyline_ingest::Membership;
use eddyline_storage::Storage;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A table that has not changed is looked at this often, for inputs whose pause after a failure is over.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
const WAIT_FOR_OTHERS: Duration = Duration::from_millis(20);

pub struct Optimizer {
    catalog: Catalog,
    storage: Storage,
    membership: Arc<Membership>,
    /// Each job holds its rows in memory, so this bounds the optimizer's memory.
    jobs: Semaphore,
    concurrent_jobs: usize,
    /// The tables that had no work, with their revision then.
    settled: Mutex<HashMap<String, (u64, Instant)>>,
}

impl Optimizer {
    pub fn new(catalog: Catalog, storage: Storage, membership: Arc<Membership>, concurrent_jobs: usize) -> Self {
        std::sync::LazyLock::force(&metrics::METRICS);
        Self {
            catalog,
            storage,
            membership,
            jobs: Semaphore::new(concurrent_jobs),
            concurrent_jobs,
            settled: Mutex::default(),
        }
    }

    pub fn concurrent_jobs(&self) -> usize {
        self.concurrent_jobs
    }

    /// Runs at most one job on each table, so that none starves the others. Returns whether there was work.
    pub async fn step(&self) -> Result<bool> {
        let (tables, mut had_work) = (self.catalog.table_revisions().await?, false);
        self.settled.lock().retain(|_, (_, since)| since.elapsed() < RECHECK_AFTER);
        for (name, revision) in tables {
            if self.settled.lock().get(&name).is_some_and(|(settled, _)| *settled == revision) {
                continue;
            }
            let Some(table) = self.catalog.table(&name).await? else { continue };
            match self.run_next_job(&table).await {
                Ok(true) => had_work = true,
                Ok(false) => drop(self.settled.lock().insert(name, (revision, Instant::now()))),
                Err(error) => tracing::error!(table = name, %error, "a compaction job failed"),
            }
        }
        Ok(had_work)
    }

    /// Returns once the rows that are in closed fragments now are in files, and small files are merged.
    pub async fn optimize(&self, table: &Table) -> Result<()> {
        // Streamlets and files that come later have higher ids, and are left to the background.
        let horizon = self.catalog.identity().await?.last_id;
        loop {
            let backlog = self.catalog.backlog(table.id, true).await?;
            let old: Vec<_> =
                backlog.fragments.into_iter().filter(|fragment| fragment.streamlet.0 <= horizon).collect();
            if let Some(inputs) = plan::convert(&old) {
                self.run(table, inputs).await?;
                continue;
            }
            self.wait_for_running_jobs(table).await?;
            if !self.has_fragments_before(table, horizon).await? {
                break;
            }
        }
        // Each merge leaves fewer files, so this ends even while new ones arrive.
        for _ in 0..self.catalog.backlog(table.id, true).await?.files.len() {
            let Some(inputs) = plan::merge(&self.catalog.backlog(table.id, true).await?.files, true) else { break };
            self.run(table, inputs).await?;
            self.wait_for_running_jobs(table).await?;
        }
        Ok(())
    }

    async fn has_fragments_before(&self, table: &Table, horizon: u64) -> Result<bool> {
        let snapshot =
            self.catalog.snapshot(&table.name, None).await?.ok_or_else(|| Error::table_not_found(&table.name))?;
        let flushed_rows = |stream| snapshot.holders.get(&stream).map_or(0, |stream| stream.position.flushed_rows);
        let mut old = snapshot.fragments.iter().filter(|fragment| fragment.streamlet.0 <= horizon);
        Ok(old.any(|fragment| fragment.visible_part(fragment.held_by.map_or(0, flushed_rows)).is_some()))
    }

    async fn wait_for_running_jobs(&self, table: &Table) -> Result<()> {
        let jobs = self.catalog.leases(table.id).await?;
        while self.catalog.leases(table.id).await?.iter().any(|job| jobs.contains(job)) {
            self.revoke_stale_leases().await?;
            tokio::time::sleep(WAIT_FOR_OTHERS).await;
        }
        Ok(())
    }

    /// Returns false if the table had no work.
    async fn run_next_job(&self, table: &Table) -> Result<bool> {
        let backlog = self.catalog.backlog(table.id, false).await?;
        match plan::convert(&backlog.fragments).or_else(|| plan::merge(&backlog.files, false)) {
            Some(inputs) => self.run(table, inputs).await.map(|()| true),
            None => Ok(false),
        }
    }
}
