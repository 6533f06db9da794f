//! The scheduler: polls the tables, and runs the compaction jobs that are due.
//!
//! A *poll* checks one table for one kind of job, and a *round* polls every table that is due. A poll that finds no
//! work puts the table into *back-off* for that job kind. [`watch`] detects a change to any table with one catalog
//! query, and ends that table's back-off early, so an idle table is rarely polled.

pub mod watch;

use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{FileId, TableState};
use watch::{MAX_BACKOFF, Poller};

use crate::jobs::expire::has_retention;
use crate::jobs::{Start, pause_after};
use crate::policy::{self, Effort};
use crate::{Compactor, JobKind, Pending};

/// How often to poll a table that may need a job even though it has not changed. For example, its rows may expire, or
/// the pause after a failed job may end.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
const RECHECK_OPTIMIZE_AFTER: Duration = Duration::from_secs(1);

/// The outcome of polling each table that is due, once.
#[derive(Default)]
pub struct Round {
    pub pending: Pending,
    /// The errors of the jobs that failed. They are already logged, and the jobs will be retried.
    pub failures: Vec<Error>,
}

/// The outcome of polling one table.
enum Polled {
    Worked,
    /// Poll again when the table changes, or after this long.
    Idle(Duration),
    /// Poll again after this long, and no sooner.
    Paused(Duration),
}

impl Compactor {
    /// How many tasks should call [`Self::run_round`] for this kind of job.
    pub fn concurrency(&self, kind: JobKind) -> usize {
        self.permits.concurrency(kind)
    }

    /// Polls each table that is due, and runs at most one job per table, so that no table starves the others.
    pub async fn run_round(&self, kind: JobKind) -> Result<Round> {
        let mut round = Round::default();
        for (name, version) in self.watch.due(&self.catalog, Poller::Job(kind)).await? {
            let (pause, version) = match self.poll(kind, &name).await {
                Ok(Polled::Worked) => {
                    round.pending = Pending::More;
                    continue;
                }
                Ok(Polled::Idle(pause)) => (pause, Some(version)),
                Ok(Polled::Paused(pause)) => (pause, None),
                Err(error) if error.code == ErrorCode::TableNotFound => continue,
                Err(error) => {
                    tracing::error!(table = name, kind = kind.name(), %error, "a compaction job failed");
                    // After a failed convert or merge, the catalog withholds the job's inputs for a while. The table
                    // can therefore be polled as soon as it changes, without repeating the failed job.
                    let has_inputs = matches!(kind, JobKind::Convert | JobKind::Merge);
                    let pause = pause_after(&error);
                    round.failures.push(error);
                    (pause, has_inputs.then_some(version))
                }
            };
            self.watch.back_off(Poller::Job(kind), &name, pause, version);
        }
        Ok(round)
    }

    /// On the leader, records in the catalog how many bytes of each table are due for a merge or an expire job, so that
    /// autoscaling starts workers for those jobs too. Other nodes only evict dropped tables from their cache.
    pub async fn report_due_work(&self) -> Result<()> {
        let watch = &self.watch;
        if !self.membership.is_leader() {
            return watch.refresh(&self.catalog).await;
        }
        for (name, version) in watch.due(&self.catalog, Poller::Report).await? {
            // Skip an unreadable table: a worker could do nothing with it either.
            let Ok(state) = self.table_state(&name).await else { continue };
            let (bytes, pause) = self.due_bytes(&state).await.unwrap_or_default();
            self.catalog.set_due_bytes(state.table.id, bytes).await?;
            watch.back_off(Poller::Report, &name, pause, Some(version));
        }
        Ok(())
    }

    /// Returns `(bytes, pause)`. `bytes` is the stored size of the files that are due for a job: the next merge's
    /// inputs, and the first file with expired rows. `pause` is how long to wait before asking again, if the table does
    /// not change.
    async fn due_bytes(&self, state: &TableState) -> Result<(u64, Duration)> {
        let (mut due, pause) = self.due_merge(state).await?;
        due.extend(self.first_expired(state).await?.map(|file| file.id));
        let bytes = state.files.iter().filter(|file| due.contains(&file.id)).map(|file| file.stored_bytes).sum();
        Ok((bytes, if has_retention(state) { pause.min(RECHECK_AFTER) } else { pause }))
    }

    /// The files to merge now, possibly none, and how long to wait before asking again if the table does not change.
    async fn due_merge(&self, state: &TableState) -> Result<(Vec<FileId>, Duration)> {
        let (effort, until_idle) = Effort::of(&state.files, self.catalog.now().await?, self.idle_after);
        let survey = self.survey(state, effort).await?;
        let pause = if survey.has_busy_files() { RECHECK_AFTER } else { MAX_BACKOFF };
        let until_idle = until_idle.filter(|_| policy::merge(&survey, Effort::Idle).is_some());
        let pause = until_idle.map_or(pause, |until_idle| until_idle.min(RECHECK_AFTER));
        let pause = survey.until_erasure().map_or(pause, |until_erasure| until_erasure.min(pause));
        Ok((policy::merge(&survey, effort).unwrap_or_default(), pause))
    }

    async fn poll(&self, kind: JobKind, name: &str) -> Result<Polled> {
        let state = self.table_state(name).await?;
        let table = &state.table;
        match kind {
            JobKind::Convert if !state.fragments.is_empty() => {
                match policy::convert(&self.catalog.backlog(table.id, false).await?.fragments, self.file_bytes) {
                    Some(fragments) => self.convert(table, fragments).await.map(|()| Polled::Worked),
                    None => Ok(Polled::Idle(RECHECK_AFTER)),
                }
            }
            JobKind::Settle if state.files.iter().any(|file| !file.settled) => {
                self.settle(table).await.map(|()| Polled::Worked)
            }
            JobKind::Expire if self.first_expired(&state).await?.is_some() => {
                // Rows expire continuously. Without a pause after each job, masks would be rewritten nonstop.
                Ok(if self.expire(table).await? == Start::Ran { Polled::Paused(RECHECK_AFTER) } else { Polled::Worked })
            }
            JobKind::Expire if has_retention(&state) => Ok(Polled::Idle(RECHECK_AFTER)),
            JobKind::Merge if self.optimizing.has(table.id) => Ok(Polled::Paused(RECHECK_OPTIMIZE_AFTER)),
            JobKind::Merge if !state.files.is_empty() => match self.due_merge(&state).await? {
                (files, pause) if files.is_empty() => Ok(Polled::Idle(pause)),
                (files, _) => self.merge_in_background(table, files).await.map(|()| Polled::Worked),
            },
            _ => Ok(Polled::Idle(MAX_BACKOFF)),
        }
    }
}
