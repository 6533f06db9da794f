//! The single writer of a streamlet. Each entry is a group commit of the operations queued during the previous write.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, Position, Stream, StreamId, Streamlet, Verdict};
use eddyline_cluster::Membership;
use eddyline_storage::Layout;
use eddyline_storage::usage::Usage;
use eddyline_storage::wos::{Appended, Draft, LogWriter};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::ledger::Ledger;
use crate::metrics::METRICS;
use crate::operation::{Applied, Operation, Prepared};

const MAX_QUEUED_OPERATIONS: usize = 4_096;
const MAX_ENTRY_BYTES: u64 = 16 << 20;
/// Bounds the number of store requests needed to read or delete one fragment.
const MAX_FRAGMENT_ENTRIES: u64 = 1_000;
/// The least that a new log waits for its first write, which needs an entry in the journal first.
const FIRST_WRITE_WAIT: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

struct Command {
    /// The stream as `Catalog::attach` returned it, but with its checkpoint decrypted. `None` for the default stream.
    stream: Option<Arc<Stream>>,
    prepared: Prepared,
    reply: oneshot::Sender<Reply>,
}

enum Reply {
    /// The group commit wrote an entry, which proves that this writer has not been fenced.
    Written(Result<Applied>),
    /// The group commit had nothing to write, for example because all its operations were refused.
    NothingWritten(Result<Applied>),
    /// The entry may or may not be stored.
    Uncertain(Error),
}

pub enum Submitted {
    Applied(Applied),
    /// Nothing was stored. Route the write again.
    WriterStopped,
}

/// The state of the log after a group commit.
#[derive(Clone, Copy, PartialEq)]
enum LogState {
    /// The ledger has recorded every entry of the log.
    Known,
    /// A takeover has fenced the log, or a write has an unknown outcome. The writer no longer knows where the log ends,
    /// so only a takeover can seal it.
    Lost,
}

pub struct Writer {
    pub streamlet: Streamlet,
    /// The minimum time between the starts of two log writes. An entry that is full is written without waiting.
    pub commit_delay: Duration,
    pub layout: Arc<Layout>,
    catalog: Catalog,
    commands: mpsc::Sender<Command>,
    ledger: Mutex<Ledger>,
    fragment_closed: Notify,
    /// Signalled after each entry, and when the writer stops.
    written: watch::Sender<()>,
    stopping: CancellationToken,
    stopped: CancellationToken,
}

impl Writer {
    pub fn start(
        catalog: Catalog,
        membership: Arc<Membership>,
        streamlet: Streamlet,
        log: LogWriter,
        options: Options,
        commit_delay: Duration,
    ) -> Arc<Self> {
        let (commands, queue) = mpsc::channel(MAX_QUEUED_OPERATIONS);
        let writer = Arc::new(Self {
            streamlet,
            commit_delay,
            layout: log.layout().clone(),
            catalog,
            commands,
            ledger: Mutex::new(Ledger::starting_at(0)),
            fragment_closed: Notify::new(),
            written: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        let task =
            Task { writer: writer.clone(), membership, log, options, positions: HashMap::new(), fragment_due: None };
        tokio::spawn(task.run(queue));
        writer
    }

    pub fn is_open(&self) -> bool {
        !self.stopping.is_cancelled()
    }

    /// Stops the writer, and waits until it has stopped. The writer seals its streamlet in the catalog as it stops. If
    /// that fails, a later takeover seals the streamlet.
    pub async fn seal(&self) {
        self.stopping.cancel();
        self.stopped.cancelled().await;
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    pub fn entries_written(&self) -> watch::Receiver<()> {
        self.written.subscribe()
    }

    /// Queues the operation for the next group commit, and returns once its outcome is durable.
    pub async fn submit(&self, stream: Option<Arc<Stream>>, prepared: Prepared) -> Result<Submitted> {
        let is_finalize = matches!(prepared.operation, Operation::Finalize);
        let (reply, replied) = oneshot::channel();
        // If the writer has stopped, the send fails and drops `reply`, which the `Err` arm below handles.
        drop(self.commands.send(Command { stream, prepared, reply }).await);
        let outcome = match replied.await {
            Ok(Reply::Uncertain(error)) => return Err(error),
            // Report a finalize to the catalog before replying. The client may commit right away, and a commit reads
            // only the catalog.
            Ok(Reply::Written(outcome) | Reply::NothingWritten(outcome)) if is_finalize => {
                (self.report().await? == Verdict::Applied).then_some(outcome)
            }
            Ok(Reply::Written(outcome)) => Some(outcome),
            // This group commit wrote no entry, so it could not notice that a takeover has fenced the log. After a
            // takeover, another writer may have advanced the stream, which would make `outcome` wrong. So ask the
            // catalog whether this streamlet was taken over.
            Ok(Reply::NothingWritten(outcome)) => {
                self.catalog.streamlet(self.streamlet.id).await?.filter(|known| !known.sealing).map(|_| outcome)
            }
            Err(_) => None,
        };
        let Some(outcome) = outcome else {
            self.seal().await;
            return Ok(Submitted::WriterStopped);
        };
        // A streamlet dedicated to one stream gets no more rows once that stream is finalized.
        if is_finalize && outcome.is_ok() && self.streamlet.stream.is_some() {
            self.seal().await;
        }
        outcome.map(Submitted::Applied)
    }

    /// Reports the ledger's progress to the catalog. Returns `Outdated` if the streamlet has been taken over.
    async fn report(&self) -> Result<Verdict> {
        let progress = self.ledger.lock().progress();
        let verdict = self.catalog.report(&self.streamlet, &progress).await?;
        if verdict == Verdict::Applied {
            self.ledger.lock().reported(&progress);
        }
        Ok(verdict)
    }

    /// Reports progress to the catalog until the writer stops. Runs concurrently with the write loop, so that a slow or
    /// unreachable catalog delays no append.
    async fn keep_reporting(&self) {
        while self.is_open() {
            tokio::select! {
                () = self.stopping.cancelled() => return,
                () = self.fragment_closed.notified() => {}
                () = tokio::time::sleep(REPORT_INTERVAL) => {}
            }
            if !self.ledger.lock().has_unreported() {
                continue;
            }
            match self.report().await {
                Ok(Verdict::Applied) => {}
                Ok(Verdict::Outdated) => self.stopping.cancel(),
                Err(error) => tracing::warn!(streamlet = self.streamlet.id.0, %error, "cannot report to the catalog"),
            }
        }
    }
}

struct Task {
    writer: Arc<Writer>,
    membership: Arc<Membership>,
    log: LogWriter,
    options: Options,
    positions: HashMap<StreamId, Position>,
    fragment_due: Option<Instant>,
}

impl Task {
    async fn run(mut self, queue: mpsc::Receiver<Command>) {
        let writer = self.writer.clone();
        let _stopped = writer.stopped.clone().drop_guard();
        METRICS.open_streamlets.inc();
        let (log, ()) = tokio::join!(self.keep_writing(queue), writer.keep_reporting());
        if log == LogState::Known {
            self.close_fragment();
            let progress = writer.ledger.lock().progress();
            if let Err(error) = writer.catalog.seal(&writer.streamlet, &progress).await {
                tracing::warn!(streamlet = writer.streamlet.id.0, %error, "cannot seal; a takeover will");
            }
        }
        METRICS.open_streamlets.dec();
        writer.written.send_replace(());
        drop(self);
    }

    async fn keep_writing(&mut self, mut queue: mpsc::Receiver<Command>) -> LogState {
        let stopping = self.writer.stopping.clone();
        let _stopping = stopping.clone().drop_guard();
        let (mut idle_at, mut commit_at) =
            (Instant::now() + self.options.idle_after.max(FIRST_WRITE_WAIT), Instant::now());
        loop {
            let first = tokio::select! {
                biased;
                () = stopping.cancelled() => return LogState::Known,
                () = sleep_until(self.fragment_due.unwrap_or(idle_at)), if self.fragment_due.is_some() => {
                    self.close_fragment();
                    continue;
                }
                Some(command) = queue.recv() => command,
                () = sleep_until(idle_at) => return LogState::Known,
            };
            let mut bytes = first.prepared.operation.bytes();
            let mut rows = first.prepared.operation.rows();
            let mut group = vec![first];
            while bytes + rows * eddyline_storage::ROW_OVERHEAD_BYTES < MAX_ENTRY_BYTES
                && group.len() < MAX_QUEUED_OPERATIONS
                && let Some(command) = next_before(commit_at, &mut queue, &stopping).await
            {
                (bytes, rows) = (bytes + command.prepared.operation.bytes(), rows + command.prepared.operation.rows());
                group.push(command);
            }
            commit_at = Instant::now() + self.writer.commit_delay;
            if self.commit(group, bytes).await == LogState::Lost {
                return LogState::Lost;
            }
            idle_at = Instant::now() + self.options.idle_after;
        }
    }

    /// Applies the commands in `group`, and writes their combined effect as at most one entry. If the log turns out to
    /// be fenced, each command's `reply` channel is dropped unanswered, which tells [`Writer::submit`] that nothing was
    /// stored.
    async fn commit(&mut self, group: Vec<Command>, bytes: u64) -> LogState {
        let default_stream = StreamId(self.writer.streamlet.id.0);
        let (mut draft, mut moved, mut replies) = (Draft::default(), HashMap::new(), Vec::new());
        for Command { stream, prepared, reply } in group {
            let (id, start) =
                stream.as_ref().map_or((default_stream, None), |stream| (stream.id, Some(&stream.position)));
            let position = self.positions.entry(id).or_insert_with(|| start.cloned().unwrap_or_default());
            let before = position.clone();
            let outcome = prepared.apply(id, stream.as_deref(), position, &mut draft);
            if *position != before && stream.is_some() {
                moved.insert(id, position.clone());
            }
            replies.push((reply, outcome));
        }
        draft.positions = moved.into_iter().collect();
        let is_written = !(draft.positions.is_empty() && draft.runs.is_empty());
        match if is_written { self.write(draft, bytes).await } else { Ok(LogState::Known) } {
            Ok(LogState::Known) => {
                for (reply, outcome) in replies {
                    _ = reply.send(if is_written { Reply::Written(outcome) } else { Reply::NothingWritten(outcome) });
                }
                LogState::Known
            }
            Ok(LogState::Lost) => LogState::Lost,
            Err(error) => {
                tracing::warn!(streamlet = default_stream.0, %error, "a log write has an unknown outcome");
                for (reply, _) in replies {
                    _ = reply.send(Reply::Uncertain(error.clone()));
                }
                LogState::Lost
            }
        }
    }

    async fn write(&mut self, draft: Draft, bytes: u64) -> Result<LogState> {
        let timer = METRICS.log_write_seconds.start_timer();
        let Appended::Durable(entry) = self.log.append(draft, self.fragment_due.is_none()).await? else {
            tracing::info!(streamlet = self.writer.streamlet.id.0, "the log was taken over");
            return Ok(LogState::Lost);
        };
        timer.observe_duration();
        METRICS.rows.inc_by(entry.rows());
        METRICS.bytes.inc_by(bytes);
        Usage::AppendedRows.add(self.writer.streamlet.table, entry.rows());
        Usage::AppendedBytes.add(self.writer.streamlet.table, bytes);
        self.membership.record_load(bytes);
        self.fragment_due.get_or_insert(Instant::now() + self.options.fragment_age);
        let is_full = {
            let mut ledger = self.writer.ledger.lock();
            ledger.record(&entry);
            ledger.open_fragment().is_some_and(|open| {
                open.decoded_bytes >= self.options.fragment_bytes
                    || open.entries.end - open.entries.start >= MAX_FRAGMENT_ENTRIES
            })
        };
        if is_full {
            self.close_fragment();
        }
        self.writer.written.send_replace(());
        Ok(LogState::Known)
    }

    fn close_fragment(&mut self) {
        self.fragment_due = None;
        self.writer.ledger.lock().close_fragment();
        self.writer.fragment_closed.notify_one();
    }
}

/// Returns the next command, waiting for one until `deadline` or until the writer is stopped. After `deadline`, returns
/// only a command that is already queued.
async fn next_before(
    deadline: Instant,
    queue: &mut mpsc::Receiver<Command>,
    stopping: &CancellationToken,
) -> Option<Command> {
    if Instant::now() >= deadline {
        return queue.try_recv().ok();
    }
    stopping.run_until_cancelled(tokio::time::timeout_at(deadline, queue.recv())).await?.ok()?
}
