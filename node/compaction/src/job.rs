//! What every job does: lease, work, publish.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, File, FileId, Inputs, Lease, Outcome, Snapshot, Table};
use eddyline_ingest::Pin;
use eddyline_storage::Layout;
use eddyline_storage::ros::FileReader;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::metrics::METRICS;
use crate::{Lane, Optimizer};

const LEASE_TERM: Duration = Duration::from_secs(600);
/// A job gives up its place in the queue after this long, so that a slow DELETE does not hold up other tables.
const WAIT_FOR_TURN: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// A lease, with what work under it needs. Dropping it gives the lease up.
pub struct Job {
    pub optimizer: Optimizer,
    pub lease: Lease,
    /// Taken after the lease, so that it has every column that an input has.
    pub snapshot: Arc<Snapshot>,
    pub layout: Arc<Layout>,
    guard: Guard,
}

/// Abandons a lease that its owner did not end, as when the client of a DELETE hangs up.
struct Guard {
    optimizer: Optimizer,
    lease: Option<Lease>,
    renewing: JoinHandle<()>,
    _pin: Pin,
}

impl Guard {
    async fn abandon(&mut self, pause: Duration) {
        if let Some(lease) = self.lease.clone() {
            self.optimizer.catalog.clone().keep_abandoning(lease, pause).await;
        }
        self.lease = None;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.renewing.abort();
        if let Some(lease) = self.lease.take() {
            tokio::spawn(self.optimizer.catalog.clone().keep_abandoning(lease, Duration::ZERO));
        }
    }
}

/// Damage or a missing key takes a person to fix.
pub fn pause_after(error: &Error) -> Duration {
    Duration::from_secs(if error.is_retryable() { 1 } else { 30 })
}

pub fn revoked() -> Error {
    Error::unavailable("this node seemed to stall, so its work was given up and changed nothing; retry")
}

/// Runs `work` where it may keep a core busy without holding up the threads that answer requests.
pub async fn off_thread<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let runtime = Handle::current();
    if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
        // Its clock may be simulated, and would run on without waiting for another thread.
        return Ok(tokio::spawn(work).await?);
    }
    // Not on the blocking pool: the work waits for tasks there, which it could crowd out.
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("optimizer".into());
    thread.spawn(move || drop(sender.send(runtime.block_on(work)))).map_err(Error::internal)?;
    outcome.await.map_err(|_| Error::internal("a job panicked"))
}

impl Optimizer {
    /// Leases `inputs`, lets `work` use them on a thread of its own, and publishes what it made. Returns false,
    /// having done nothing, if another node has leased an input meanwhile or keeps the turn for long.
    pub(crate) async fn run<F>(
        &self,
        lane: Lane,
        table: &Table,
        inputs: Inputs,
        work: impl FnOnce(Job) -> F + Send + 'static,
    ) -> Result<bool>
    where
        F: Future<Output = Result<bool>> + Send,
    {
        let _place = self.lanes.place(lane).await?;
        let timer = METRICS.job_seconds.with_label_values(&[lane.name()]).start_timer();
        let patience = if inputs == Inputs::Turn { WAIT_FOR_TURN } else { Duration::MAX };
        let published = match self.begin(table, inputs, patience).await {
            Ok(Some(job)) => off_thread(async move { work(job).await }).await?,
            Ok(None) => {
                timer.stop_and_discard();
                return Ok(false);
            }
            Err(error) => Err(error),
        };
        let outcome = published.as_ref().map_or("failed", |published| if *published { "published" } else { "revoked" });
        METRICS.jobs.with_label_values(&[lane.name(), outcome]).inc();
        published.map(|_| true)
    }

    /// `None` if an input is gone or leased. For a turn, returns once it has come, or `None` after `patience`.
    async fn begin(&self, table: &Table, inputs: Inputs, patience: Duration) -> Result<Option<Job>> {
        let (optimizer, id, is_turn) = (self.clone(), table.id, inputs == Inputs::Turn);
        // On a task of its own, so that a caller that is cancelled cannot lose a lease.
        let leasing = tokio::spawn(async move {
            let _pin = optimizer.membership.pin();
            let lease = optimizer.catalog.lease(id, inputs, optimizer.membership.id, LEASE_TERM).await?;
            let renewing = tokio::spawn(keep_renewing(optimizer.catalog.clone(), lease.clone()));
            Result::<_>::Ok(Guard { optimizer, lease, renewing, _pin })
        });
        let mut guard = leasing.await??;
        let Some(lease) = guard.lease.clone() else { return Ok(None) };
        if is_turn && !self.wait_for_turn(&lease, patience).await? {
            guard.abandon(Duration::ZERO).await;
            return Ok(None);
        }
        let prepared = async {
            let snapshot = Some(self.snapshot(&table.name).await?).filter(|snapshot| snapshot.table.id == id);
            let snapshot = snapshot.ok_or_else(|| Error::table_not_found(&table.name))?;
            Ok((self.storage.layout(&snapshot.table).await?, snapshot))
        };
        match prepared.await {
            Ok((layout, snapshot)) => Ok(Some(Job { optimizer: self.clone(), lease, snapshot, layout, guard })),
            Err(error) => {
                guard.abandon(pause_after(&error)).await;
                Err(error)
            }
        }
    }

    pub(crate) async fn take_turn(&self, table: &Table) -> Result<Job> {
        self.begin(table, Inputs::Turn, Duration::MAX).await?.ok_or_else(|| Error::table_not_found(&table.name))
    }

    async fn wait_for_turn(&self, lease: &Lease, patience: Duration) -> Result<bool> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        while !self.catalog.has_turn(lease).await?.ok_or_else(revoked)? {
            if started.elapsed() > patience {
                return Ok(false);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(pause * 2);
        }
        Ok(true)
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
        self.optimizer.storage.files.open_once(&self.layout, file)
    }

    /// The name of one more file.
    pub async fn add_output(&mut self) -> Result<FileId> {
        let file = self.optimizer.catalog.add_output(&mut self.lease).await?.ok_or_else(revoked)?;
        self.guard.lease = Some(self.lease.clone());
        Ok(file)
    }

    /// Publishes the outcome, or gives the lease up. Returns whether it published.
    pub async fn finish(mut self, outcome: Result<Outcome>) -> Result<bool> {
        let published = match outcome {
            Ok(outcome) => self.optimizer.catalog.publish(&self.lease, &outcome).await,
            Err(error) if error == revoked() => Ok(false),
            Err(error) => Err(error),
        };
        match &published {
            Ok(true) => self.guard.lease = None,
            Ok(false) => self.guard.abandon(Duration::ZERO).await,
            Err(error) => self.guard.abandon(pause_after(error)).await,
        }
        published
    }

    /// Ends a lease that has nothing to publish.
    pub async fn release(mut self) {
        self.guard.abandon(Duration::ZERO).await;
    }
}
