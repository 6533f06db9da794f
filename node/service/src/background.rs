//! A node's periodic tasks: heartbeats, takeovers, compaction, garbage collection and config reloads.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_compaction::{JobKind, Pending};
use tokio::task::JoinSet;

use crate::metrics::METRICS;
use crate::{Role, Service};

const SECOND: Duration = Duration::from_secs(1);

/// The running tasks. Dropping this stops them.
pub struct Background {
    /// A task ends only on a fatal error, which it returns.
    tasks: JoinSet<anyhow::Error>,
}

#[derive(Clone, Copy)]
enum Task {
    Heartbeat,
    Sweep,
    ReloadFiles,
    MeasureBacklog,
    CollectGarbage,
    TidyJournal,
    ReportDueWork,
    ReportTables,
    InspectDisk,
    EraseDiskCache,
    EncryptClearValues,
    Compact(JobKind),
}

type OnFailure = Arc<dyn Fn(&Error) + Send + Sync>;

impl Background {
    /// Starts the tasks. A failed task or compaction job is logged, passed to `on_failure`, and retried.
    pub fn start(service: &Arc<Service>, on_failure: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        let beat = service.membership.beat_interval();
        let mut schedule = vec![
            (Task::Heartbeat, beat),
            (Task::Sweep, beat / 2),
            (Task::ReloadFiles, SECOND),
            (Task::MeasureBacklog, SECOND),
            (Task::ReportTables, 5 * SECOND),
            (Task::InspectDisk, 2 * SECOND),
            (Task::EraseDiskCache, Duration::from_hours(24)),
            (Task::EncryptClearValues, 30 * SECOND),
            // The next three tasks run on stream servers too, because the cluster may have no compaction worker running.
            (Task::CollectGarbage, SECOND),
            (Task::TidyJournal, SECOND),
            (Task::ReportDueWork, 10 * SECOND),
        ];
        for kind in
            JobKind::ALL.into_iter().filter(|_| matches!(service.config.role, Role::All | Role::CompactionWorker))
        {
            let task = (Task::Compact(kind), service.config.compaction_poll);
            schedule.extend(std::iter::repeat_n(task, service.compactor.concurrency(kind)));
        }
        let on_failure: OnFailure = Arc::new(on_failure);
        let mut tasks = JoinSet::new();
        for (task, pause) in schedule {
            tasks.spawn(task.repeat(service.clone(), pause, on_failure.clone()));
        }
        tasks.spawn(watch_catalog(service.clone()));
        Self { tasks }
    }

    /// Waits for a fatal error, after which the node must stop.
    pub async fn fault(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(ended) => ended.unwrap_or_else(Into::into),
            None => anyhow::anyhow!("the node's background tasks have stopped"),
        }
    }

    pub async fn stop(&mut self) {
        self.tasks.shutdown().await;
    }
}

impl Task {
    /// Runs the task forever, sleeping for `pause` after each round that leaves no work. Logs a failure only if its
    /// error code differs from the previous round's.
    async fn repeat(self, service: Arc<Service>, pause: Duration, on_failure: OnFailure) -> anyhow::Error {
        let mut last_failure = None;
        loop {
            let outcome = self.run_once(&service, &on_failure).await;
            if let Err(error) = &outcome {
                on_failure(error);
                if last_failure != Some(error.code) {
                    tracing::warn!(%error, "cannot {}", self.description());
                }
            }
            if outcome != Ok(Pending::More) {
                tokio::time::sleep(pause).await;
            }
            last_failure = outcome.err().map(|error| error.code);
        }
    }

    async fn run_once(self, service: &Service, on_failure: &OnFailure) -> Result<Pending> {
        match self {
            Self::Heartbeat => {
                let outcome = service.membership.beat().await;
                METRICS.catalog_available.set(outcome.is_ok().into());
                outcome?;
            }
            Self::ReportTables => service.report_tables().await?,
            Self::Sweep => service.streams.sweep().await?,
            Self::ReloadFiles => reload_files(service).await?,
            Self::MeasureBacklog => measure_backlog(service).await?,
            Self::ReportDueWork => service.compactor.report_due_work().await?,
            Self::InspectDisk => inspect_disk(service).await?,
            Self::EraseDiskCache => service.storage.files.clone().erase_unused_copies().await?,
            Self::EncryptClearValues => service.encrypt_clear_values().await?,
            Self::CollectGarbage if service.membership.is_leader() => {
                return service.compactor.collect_garbage(service.config.garbage_grace).await;
            }
            Self::TidyJournal if service.membership.is_leader() => {
                service.journal.tidy(service.config.garbage_grace).await?;
            }
            Self::Compact(kind) if !service.is_stopping() => {
                let round = service.compactor.run_round(kind).await?;
                round.failures.iter().for_each(&**on_failure);
                return Ok(round.pending);
            }
            Self::CollectGarbage | Self::TidyJournal | Self::Compact(_) => {}
        }
        Ok(Pending::Nothing)
    }

    fn description(self) -> &'static str {
        match self {
            Self::Heartbeat => "send a heartbeat",
            Self::Sweep => "sweep",
            Self::ReloadFiles => "reload files",
            Self::MeasureBacklog => "measure the backlog",
            Self::CollectGarbage => "collect garbage",
            Self::TidyJournal => "write a checkpoint of the journal",
            Self::ReportDueWork => "look for due work",
            Self::ReportTables => "update the metrics of the tables",
            Self::InspectDisk => "inspect the disk",
            Self::EraseDiskCache => "erase unused files from the disk cache",
            Self::EncryptClearValues => "encrypt the values that an earlier release stored in clear",
            Self::Compact(_) => "compact",
        }
    }
}

async fn reload_files(service: &Service) -> Result<()> {
    let files = service.reloaded.lock().clone();
    for file in &files {
        let file = file.clone();
        tokio::task::spawn_blocking(move || file.reload()).await?;
    }
    METRICS.invalid_files.set(files.iter().filter_map(|file| file.error()).count() as i64);
    Ok(())
}

async fn measure_backlog(service: &Service) -> Result<()> {
    let (bytes, age) = service.catalog.total_backlog().await?;
    METRICS.backlog_bytes.set(bytes.cast_signed());
    METRICS.backlog_age_seconds.set(age.as_secs_f64());
    service.measure_pressure().await
}

async fn inspect_disk(service: &Service) -> Result<()> {
    service.engine.fit_spill_to_disk()?;
    METRICS.torn_entries.set(service.storage.store.torn_entries().await?.len() as i64);
    Ok(())
}

/// Mends the catalog whenever it is in doubt or has gone back in time. Returns a fatal error if it is replaced by
/// another, since the nodes' secret then differs.
async fn watch_catalog(service: Arc<Service>) -> anyhow::Error {
    let (catalog, mut last_id, mut head) = (&service.catalog, 0, 0);
    loop {
        let generation = catalog.generation();
        match catalog.journal_state().await {
            Ok(state) if state.identity.node_secret != service.secret => {
                return anyhow::anyhow!("the catalog was replaced or rebuilt while this node ran; start it again");
            }
            Ok(state)
                if !state.is_trusted
                    || state.identity.last_id < last_id
                    || state.head < head
                    || state.generation < generation =>
            {
                let mend = async {
                    if state.is_trusted {
                        catalog.distrust(state.head).await?;
                    }
                    service.journal.reconcile().await
                };
                if let Err(error) = mend.await {
                    tracing::warn!(%error, "cannot mend the catalog");
                }
            }
            Ok(state) => (last_id, head) = (state.identity.last_id, state.head),
            Err(_) => {}
        }
        tokio::time::sleep(SECOND / 10).await;
        _ = tokio::time::timeout(SECOND - SECOND / 10, catalog.refused()).await;
    }
}
