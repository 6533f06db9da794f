//! A node's periodic tasks: heartbeats, takeovers, compaction, garbage collection and config reloads.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_compaction::{JobKind, Pending};
use eddyline_storage::marker;
use tokio::task::JoinSet;

use crate::Service;
use crate::config::Role;
use crate::metrics::METRICS;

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
    ReportDueWork,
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
            (Task::InspectDisk, 2 * SECOND),
            (Task::EraseDiskCache, Duration::from_hours(24)),
            (Task::EncryptClearValues, 30 * SECOND),
            // The next two tasks run on stream servers too, because the cluster may have no compaction worker running.
            (Task::CollectGarbage, SECOND),
            (Task::ReportDueWork, 10 * SECOND),
        ];
        for kind in JobKind::ALL.into_iter().filter(|_| service.config.role != Role::StreamServer) {
            let task = (Task::Compact(kind), service.config.compaction_poll);
            schedule.extend(std::iter::repeat_n(task, service.compactor.concurrency(kind)));
        }
        let on_failure: OnFailure = Arc::new(on_failure);
        let mut tasks = JoinSet::new();
        for (task, pause) in schedule {
            tasks.spawn(task.repeat(service.clone(), pause, on_failure.clone()));
        }
        tasks.spawn(keep_marker(service.clone()));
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
            Self::Heartbeat => service.membership.beat().await?,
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
            Self::Compact(kind) if !service.is_stopping() => {
                let round = service.compactor.run_round(kind).await?;
                round.failures.iter().for_each(&**on_failure);
                return Ok(round.pending);
            }
            Self::CollectGarbage | Self::Compact(_) => {}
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
            Self::ReportDueWork => "look for due work",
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

/// Keeps the store's marker in step with the catalog. Returns a fatal error if the catalog is replaced or rolled back.
async fn keep_marker(service: Arc<Service>) -> anyhow::Error {
    let mut highest_id = 0;
    loop {
        if let Ok(identity) = service.catalog.identity().await {
            if identity.last_id < highest_id || identity.node_secret != service.secret {
                return anyhow::anyhow!("the catalog was rolled back or replaced while this node ran");
            }
            highest_id = identity.last_id;
            if identity.marked_id != identity.last_id && service.membership.is_leader() {
                match marker::advance(&service.storage.store, &service.catalog).await {
                    Err(refusal) if refusal.code == ErrorCode::InvalidRequest => return refusal.into(),
                    Err(error) => tracing::warn!(%error, "cannot update the store's marker"),
                    Ok(()) => {}
                }
            }
        }
        tokio::time::sleep(SECOND).await;
    }
}
