//! The one writer of a streamlet. Each entry is a group commit of what arrived during the previous write.

mod rules;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, Position, Stream, StreamId, Streamlet};
use eddyline_storage::wos::{Appended, Draft, LogWriter};
use parking_lot::Mutex;
pub use rules::{Change, Outcome, check_repeat, total_rows};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::ledger::Ledger;
use crate::metrics::METRICS;

const MAX_QUEUED_CHANGES: usize = 4_096;
const MAX_ENTRY_BYTES: u64 = 16 << 20;
/// Bounds the requests that reading or collecting one fragment takes.
const MAX_FRAGMENT_ENTRIES: u64 = 1_000;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

struct Command {
    /// As `attach` returned it; `None` for the default stream.
    stream: Option<Arc<Stream>>,
    change: Change,
    reply: oneshot::Sender<Reply>,
}

enum Reply {
    /// Whether the change is in the entry that was just written, and how it ended.
    Decided(bool, Result<Outcome>),
    Uncertain(Error),
}

pub struct Writer {
    pub streamlet: Streamlet,
    catalog: Catalog,
    commands: mpsc::Sender<Command>,
    ledger: Mutex<Ledger>,
    fragment_closed: Notify,
    /// Changes with each entry, and when the writer stops.
    written: watch::Sender<()>,
    stopping: CancellationToken,
    stopped: CancellationToken,
}

impl Writer {
    pub fn start(catalog: Catalog, streamlet: Streamlet, log: LogWriter, options: Options) -> Arc<Self> {
        let (commands, queue) = mpsc::channel(MAX_QUEUED_CHANGES);
        let (ledger, written) = (Mutex::new(Ledger::starting_at(0)), watch::Sender::new(()));
        let (fragment_closed, stopping, stopped) = Default::default();
        let writer =
            Arc::new(Self { streamlet, catalog, commands, ledger, fragment_closed, written, stopping, stopped });
        let task = Task { writer: writer.clone(), log, options, positions: HashMap::new(), fragment_due: None };
        tokio::spawn(task.run(queue));
        writer
    }

    pub fn is_open(&self) -> bool {
        !self.stopping.is_cancelled()
    }

    /// Returns once the writer has stopped. If its seal did not reach the catalog, a takeover finishes it.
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

    /// Returns once the outcome is durable. `None` if this writer has stopped and the change is to be made again
    /// elsewhere.
    pub async fn submit(&self, stream: Option<Arc<Stream>>, change: Change) -> Result<Option<Outcome>> {
        let is_finalize = matches!(change, Change::Finalize);
        let (reply, replied) = oneshot::channel();
        let sent = self.commands.send(Command { stream, change, reply }).await;
        let (is_written, outcome) = match if sent.is_ok() { replied.await.ok() } else { None } {
            Some(Reply::Decided(is_written, outcome)) => (is_written, outcome),
            Some(Reply::Uncertain(error)) => return Err(error),
            None => {
                self.seal().await;
                return Ok(None);
            }
        };
        let is_current = match (is_finalize, is_written) {
            // A commit goes by the catalog, and may follow at once.
            (true, _) => self.report().await?,
            (false, true) => true,
            // Only a write shows that nobody took the log over and moved the stream on.
            (false, false) => self.catalog.streamlet(self.streamlet.id).await?.is_some_and(|known| !known.sealing),
        };
        if !is_current {
            self.seal().await;
            return Ok(None);
        }
        // A streamlet that is one stream's own gets no more rows.
        if is_finalize && outcome.is_ok() && self.streamlet.stream.is_some() {
            self.seal().await;
        }
        outcome.map(Some)
    }

    /// Returns false if the streamlet is no longer this writer's.
    async fn report(&self) -> Result<bool> {
        let progress = self.ledger.lock().progress();
        let is_accepted = self.catalog.report(&self.streamlet, &progress).await?;
        if is_accepted {
            self.ledger.lock().reported(&progress);
        }
        Ok(is_accepted)
    }

    /// Runs beside the writes, so that a slow or absent catalog delays no append.
    async fn keep_reporting(&self) {
        while self.is_open() {
            tokio::select! {
                () = self.stopping.cancelled() => return,
                () = self.fragment_closed.notified() => {}
                () = tokio::time::sleep(REPORT_INTERVAL) => {}
            }
            if !self.ledger.lock().has_news() {
                continue;
            }
            match self.report().await {
                Ok(true) => {}
                Ok(false) => self.stopping.cancel(),
                Err(error) => tracing::warn!(streamlet = self.streamlet.id.0, %error, "cannot report to the catalog"),
            }
        }
    }
}

struct Task {
    writer: Arc<Writer>,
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
        let (knows_length, ()) = tokio::join!(self.keep_writing(queue), writer.keep_reporting());
        if knows_length {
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

    /// Returns whether the ledger holds every entry of the log.
    async fn keep_writing(&mut self, mut queue: mpsc::Receiver<Command>) -> bool {
        let stopping = self.writer.stopping.clone();
        let _stopping = stopping.clone().drop_guard();
        let mut idle_at = Instant::now() + self.options.idle_after;
        loop {
            let first = tokio::select! {
                biased;
                () = stopping.cancelled() => return true,
                () = sleep_until(self.fragment_due.unwrap_or(idle_at)), if self.fragment_due.is_some() => {
                    self.close_fragment();
                    continue;
                }
                Some(command) = queue.recv() => command,
                () = sleep_until(idle_at) => return true,
            };
            let mut bytes = first.change.bytes();
            let mut rows = first.change.rows();
            let mut group = vec![first];
            while bytes + rows * eddyline_storage::ROW_OVERHEAD_BYTES < MAX_ENTRY_BYTES
                && group.len() < MAX_QUEUED_CHANGES
                && let Ok(command) = queue.try_recv()
            {
                (bytes, rows) = (bytes + command.change.bytes(), rows + command.change.rows());
                group.push(command);
            }
            if !self.commit(group, bytes).await {
                return false;
            }
            idle_at = Instant::now() + self.options.idle_after;
        }
    }

    /// Returns false if the log cannot be written any more. A reply that is dropped means "not stored".
    async fn commit(&mut self, group: Vec<Command>, bytes: u64) -> bool {
        let default_stream = StreamId(self.writer.streamlet.id.0);
        let (mut draft, mut moved, mut replies) = (Draft::default(), HashMap::new(), Vec::new());
        for Command { stream, change, reply } in group {
            let (id, start) =
                stream.as_ref().map_or((default_stream, None), |stream| (stream.id, Some(&stream.position)));
            let position = self.positions.entry(id).or_insert_with(|| start.cloned().unwrap_or_default());
            let before = position.clone();
            let outcome = change.apply(id, stream.as_deref(), position, &mut draft);
            if *position != before && stream.is_some() {
                moved.insert(id, position.clone());
            }
            replies.push((reply, outcome));
        }
        draft.positions = moved.into_iter().collect();
        let is_written = !(draft.positions.is_empty() && draft.runs.is_empty());
        match if is_written { self.write(draft, bytes).await } else { Ok(true) } {
            Ok(true) => {
                for (reply, outcome) in replies {
                    _ = reply.send(Reply::Decided(is_written, outcome));
                }
                true
            }
            Ok(false) => false,
            Err(error) => {
                tracing::warn!(streamlet = default_stream.0, %error, "a log write has an unknown outcome");
                for (reply, _) in replies {
                    _ = reply.send(Reply::Uncertain(error.clone()));
                }
                false
            }
        }
    }

    /// Returns false if the log is fenced.
    async fn write(&mut self, draft: Draft, bytes: u64) -> Result<bool> {
        let timer = METRICS.log_write_seconds.start_timer();
        let Appended::Durable(entry) = self.log.append(draft, self.fragment_due.is_none()).await? else {
            tracing::info!(streamlet = self.writer.streamlet.id.0, "the log was taken over");
            return Ok(false);
        };
        timer.observe_duration();
        METRICS.rows.inc_by(entry.rows());
        METRICS.bytes.inc_by(bytes);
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
        Ok(true)
    }

    fn close_fragment(&mut self) {
        self.fragment_due = None;
        self.writer.ledger.lock().close_fragment();
        self.writer.fragment_closed.notify_one();
    }
}
