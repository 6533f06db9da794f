//! What all compaction jobs share: a job takes a lease, works on its own thread, and publishes in one transaction.
//!
//! A *lease* reserves fragments or files in the catalog, or queues for the table's mutation lock. The job renews it
//! while it works. If the lease is revoked, the job cannot publish, and its outputs become garbage.
//!
//! [`convert`], [`settle`], [`expire`] and [`merge`] are the background jobs, and a [`mutation`] is the job behind a
//! DELETE or an UPDATE, which [`undo`] takes back. Jobs read files through [`input`] and write them through [`output`].

mod convert;
pub mod expire;
pub mod input;
mod merge;
pub mod mutation;
mod output;
mod settle;
mod undo;

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Cause, Error, Result};
use eddyline_catalog::{Catalog, File, FileId, Inputs, JobOutput, Lease, LockState, Table, TableState, Verdict};
use eddyline_cluster::Pin;
use eddyline_storage::ros::FileReader;
use eddyline_storage::{Layout, patiently};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::Instrument;

use crate::metrics::METRICS;
use crate::{Compactor, JobKind};

const LEASE_TERM: Duration = Duration::from_secs(600);
/// How long a settle or expire job waits for the mutation lock. It then gives up and frees its permit, so that a slow
/// DELETE on one table does not hold up the jobs of other tables.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// Whether a job obtained its lease and ran.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    Ran,
    /// An input was gone or already leased, or another job held the mutation lock for too long.
    Contended,
}

/// A running job: its lease, and the table state that it works on. Dropping the job abandons the lease.
pub struct Job {
    pub compactor: Compactor,
    pub lease: Lease,
    /// The table's state. It is read after the lease is granted, so its spec is at least as new as the job's inputs,
    /// and lists every column that they contain.
    pub state: Arc<TableState>,
    pub layout: Arc<Layout>,
    /// How many output files the job may hold in memory, the one whose rows it is reading included. Each keeps one core
    /// busy.
    pub files_at_once: usize,
    /// Whether the job gives up before its next output file once this node optimizes the table.
    pub gives_way: bool,
    guard: Guard,
}

/// Keeps a lease renewed. If the guard is dropped before the job has finished, as when the client of a DELETE
/// disconnects, it abandons the lease.
struct Guard {
    compactor: Compactor,
    lease: Option<Lease>,
    renewing: JoinHandle<()>,
    _pin: Pin,
}

impl Guard {
    async fn abandon(&mut self, pause: Duration) {
        if let Some(lease) = self.lease.clone() {
            abandon(self.compactor.clone(), lease, pause).await;
        }
        self.lease = None;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.renewing.abort();
        if let Some(lease) = self.lease.take() {
            tokio::spawn(abandon(self.compactor.clone(), lease, Duration::ZERO));
        }
    }
}

/// Abandons the lease, and has the journal record that in the background. Otherwise a rollback of the catalog could
/// forget an output that was written after the collector had passed it, which would then stay in the store.
async fn abandon(Compactor { catalog, journal, .. }: Compactor, lease: Lease, pause: Duration) {
    const ATTEMPTS: usize = 60;
    let mut generation = catalog.generation();
    catalog.clone().keep_abandoning(lease.clone(), pause).await;
    if lease.outputs.is_empty() {
        return;
    }
    tokio::spawn(async move {
        for _ in 0..ATTEMPTS {
            if journal.sync(generation).await.is_ok() {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            generation = catalog.generation();
            catalog.clone().keep_abandoning(lease.clone(), pause).await;
        }
    });
}

/// How long to wait before retrying a failed job. The pause is longer if a retry is unlikely to help, as when data is
/// damaged or an encryption key is missing.
pub fn pause_after(error: &Error) -> Duration {
    Duration::from_secs(if error.is_retryable() { 1 } else { 30 })
}

pub fn revoked() -> Error {
    Error::unavailable("this node seemed to stall, so its work was given up and changed nothing; retry")
        .caused_by(Cause::LeaseRevoked)
}

/// Runs CPU-heavy `work` on a dedicated thread, so that it cannot block the threads that serve requests.
pub async fn on_dedicated_thread<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let runtime = Handle::current();
    if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
        // Only tests use a single-threaded runtime. Run `work` on that runtime's own thread, because the simulation
        // tests pause Tokio's clock, and a paused clock jumps ahead without waiting for other threads.
        return Ok(tokio::spawn(work).await?);
    }
    // Start a new thread instead of using `spawn_blocking`. `work` itself waits for tasks on Tokio's blocking pool, so
    // it would deadlock if jobs occupied all of that pool's threads.
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("compactor".into());
    thread.spawn(move || drop(sender.send(runtime.block_on(work)))).map_err(Error::internal)?;
    outcome.await.map_err(|_| Error::internal("a job panicked"))
}

impl Compactor {
    /// The table's current state, from the catalog.
    pub(crate) async fn table_state(&self, name: &str) -> Result<Arc<TableState>> {
        self.watch.table_state(&self.catalog, name).await
    }

    /// Leases `inputs`, and runs `work` on a dedicated thread. `work` must end by calling [`Job::finish`].
    pub(crate) async fn run<F>(
        &self,
        kind: JobKind,
        table: &Table,
        inputs: Inputs,
        work: impl FnOnce(Job) -> F + Send + 'static,
    ) -> Result<Start>
    where
        F: Future<Output = Result<Verdict>> + Send,
    {
        let _permit = self.permits.permit(kind).await?;
        let span = tracing::error_span!("job", kind = kind.name(), table = table.name);
        let timer = METRICS.job_seconds.with_label_values(&[kind.name()]).start_timer();
        let patience = if inputs == Inputs::MutationLock { WAIT_FOR_LOCK } else { Duration::MAX };
        let verdict = match self.begin(table, inputs, patience).instrument(span.clone()).await {
            Ok(Some(job)) => {
                let working = self.memory.track_job()?.run(patiently(async move { work(job).await }));
                on_dedicated_thread(working.instrument(span.clone())).await?
            }
            Ok(None) => {
                timer.stop_and_discard();
                return Ok(Start::Contended);
            }
            Err(error) => Err(error),
        };
        let outcome = match verdict {
            Ok(Verdict::Applied) => "published",
            Ok(Verdict::Outdated) => "revoked",
            Err(_) => "failed",
        };
        tracing::debug!(parent: &span, outcome, "a job ended");
        METRICS.jobs.with_label_values(&[kind.name(), outcome]).inc();
        verdict.map(|_| Start::Ran)
    }

    /// Takes the lease. `None` if an input is gone or already leased, or if the mutation lock is not granted within
    /// `patience`.
    async fn begin(&self, table: &Table, inputs: Inputs, patience: Duration) -> Result<Option<Job>> {
        let (compactor, id, is_lock) = (self.clone(), table.id, inputs == Inputs::MutationLock);
        // Take the lease in a spawned task. Otherwise, if the caller were cancelled after the lease was granted but
        // before its `Guard` existed, nothing would abandon the lease.
        let leasing = tokio::spawn(async move {
            let _pin = compactor.membership.pin();
            let lease = compactor.catalog.lease(id, inputs, compactor.membership.id, LEASE_TERM).await?;
            let renewing = tokio::spawn(keep_renewing(compactor.catalog.clone(), lease.clone()));
            Result::<_>::Ok(Guard { compactor, lease, renewing, _pin })
        });
        let mut guard = leasing.await??;
        let Some(lease) = guard.lease.clone() else { return Ok(None) };
        if is_lock && self.wait_for_lock(&lease, patience).await? == LockState::Waiting {
            guard.abandon(Duration::ZERO).await;
            return Ok(None);
        }
        let prepared = async {
            let state = Some(self.table_state(&table.name).await?).filter(|state| state.table.id == id);
            let state = state.ok_or_else(|| Error::table_not_found(&table.name))?;
            Ok((self.storage.layout_for_writing(&state).await?, state))
        };
        match prepared.await {
            Ok((layout, state)) => {
                let compactor = self.clone();
                Ok(Some(Job { compactor, lease, state, layout, files_at_once: 1, gives_way: false, guard }))
            }
            Err(error) => {
                guard.abandon(pause_after(&error)).await;
                Err(error)
            }
        }
    }

    pub(crate) async fn lock_table(&self, table: &Table) -> Result<Job> {
        self.begin(table, Inputs::MutationLock, Duration::MAX).await?.ok_or_else(|| Error::table_not_found(&table.name))
    }

    /// Polls until the lease holds the mutation lock. Returns `Waiting` if that takes longer than `patience`.
    async fn wait_for_lock(&self, lease: &Lease, patience: Duration) -> Result<LockState> {
        let started = Instant::now();
        let mut pause = Duration::from_millis(2);
        loop {
            match self.catalog.lock_state(lease).await? {
                LockState::Revoked => return Err(revoked()),
                LockState::Waiting if started.elapsed() <= patience => tokio::time::sleep(pause).await,
                state => return Ok(state),
            }
            pause = LONGEST_POLL.min(pause * 2);
        }
    }
}

async fn keep_renewing(catalog: Catalog, lease: Option<Lease>) {
    while let Some(lease) = &lease {
        tokio::time::sleep(LEASE_TERM / 10).await;
        if let Err(error) = catalog.renew(lease).await {
            tracing::warn!(%error, "cannot renew a lease");
        }
    }
}

impl Job {
    pub fn open(&self, file: &File) -> Result<FileReader> {
        self.compactor.storage.files.open_once(&self.layout, file)
    }

    /// Registers a new output file in the catalog before it is written, so that it is garbage-collected if the job
    /// fails, or if the catalog is lost.
    pub async fn add_output(&mut self) -> Result<FileId> {
        if self.gives_way && self.compactor.optimizing.has(self.state.table.id) {
            return Err(revoked());
        }
        let Compactor { catalog, journal, .. } = &self.compactor;
        let file = journal.durably(catalog.add_output(&mut self.lease)).await?.ok_or_else(revoked)?;
        self.guard.lease = Some(self.lease.clone());
        Ok(file)
    }

    /// Publishes the output. If `output` is an error or publishing fails, abandons the lease.
    pub async fn finish(mut self, output: Result<JobOutput>) -> Result<Verdict> {
        let verdict = match output {
            Ok(output) => self.compactor.catalog.publish(&self.lease, &output).await,
            Err(error) if error.cause == Some(Cause::LeaseRevoked) => Ok(Verdict::Outdated),
            Err(error) => Err(error),
        };
        match &verdict {
            Ok(Verdict::Applied) => self.guard.lease = None,
            Ok(Verdict::Outdated) => self.guard.abandon(Duration::ZERO).await,
            Err(error) => self.guard.abandon(pause_after(error)).await,
        }
        verdict
    }

    /// Ends a lease that has nothing to publish.
    pub async fn release(mut self) {
        self.guard.abandon(Duration::ZERO).await;
    }
}
