//! The simulated clients: writers for each stream type, a reader, and an *editor* that changes existing rows. They run
//! for as long as faults are injected.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::AsArray;
use eddyline_api::wire::{StreamSpec, StreamType};
use eddyline_api::{ErrorCode, Result};
use tokio::task::JoinHandle;

use crate::checker::Fate;
use crate::cluster::Cluster;
use crate::node::{Node, TABLE, lines};

/// A JSON member that makes a row older than the table's retention period. Rows without it have no timestamp, and never
/// expire.
const EXPIRED: &str = r#", "at": "2001-01-01""#;

pub fn start(cluster: &Arc<Cluster>) -> Vec<JoinHandle<()>> {
    let mut kinds = vec![Kind::Default, Kind::Default, Kind::Committed, Kind::Buffered, Kind::Pending, Kind::Reader];
    // Half the seeds run without `Kind::Editor`, so that logs get to stay open for long. An editor's DELETE, UPDATE and
    // optimize requests each seal every log.
    kinds.extend((cluster.injector.pick(0..2) == 0).then_some(Kind::Editor));
    kinds.into_iter().map(|kind| tokio::spawn(Client(cluster.clone()).run(kind))).collect()
}

#[derive(Clone, Copy)]
enum Kind {
    Default,
    Committed,
    Buffered,
    Pending,
    Editor,
    Reader,
}

struct Client(Arc<Cluster>);

/// A stream, and its length as far as its writer knows.
struct Stream {
    name: Arc<str>,
    end: u64,
}

fn is_transient(code: ErrorCode) -> bool {
    code == ErrorCode::Unavailable
}

impl Client {
    async fn run(self, kind: Kind) {
        // Few edits get through a storm, so some are also made in its wake.
        let mut late_turns = 0..if matches!(kind, Kind::Editor) { 3 } else { 0 };
        while self.0.injector.is_stormy() || late_turns.next().is_some() {
            let outcome = match kind {
                Kind::Default => self.append_once().await,
                Kind::Committed => self.write_committed().await,
                Kind::Buffered => self.write_buffered().await,
                Kind::Pending => self.write_pending().await,
                Kind::Editor => self.edit().await,
                Kind::Reader => self.read().await,
            };
            if let Err(error) = outcome {
                return self.0.checker.fail(format!("a client got a wrong answer: {error}"));
            }
            self.think().await;
        }
    }

    fn pick(&self, range: Range<u64>) -> u64 {
        self.0.injector.pick(range)
    }

    async fn think(&self) {
        self.0.injector.sleep_millis(1..800).await;
    }

    /// Retries the request until the reply is not `unavailable`.
    async fn retry<T, F>(&self, request: impl Fn(Arc<Node>) -> F + Clone + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        loop {
            match self.0.call(request.clone()).await {
                Err(error) if is_transient(error.code) => self.think().await,
                answer => return answer,
            }
        }
    }

    async fn read(&self) -> Result<()> {
        let due = self.0.checker.due();
        match self.0.call(|node| async move { node.read("true").await }).await {
            Err(error) if is_transient(error.code) => Ok(()),
            rows => rows.map(|rows| self.0.checker.check_read(&due, rows)),
        }
    }

    /// Deletes, updates or upserts a batch, or optimizes the table.
    async fn edit(&self) -> Result<()> {
        let (checker, live) = (&self.0.checker, self.0.checker.live_batches());
        // Pick a recent batch, which is probably still in a log.
        let Some(&batch) = live.iter().rev().nth(self.pick(0..8) as usize) else { return Ok(()) };
        let answer = match self.pick(0..if self.0.features.has_primary_key { 10 } else { 5 }) {
            0 => self
                .0
                .call(|node| async move { node.service.optimize(&node.caller, TABLE).await })
                .await
                .map(|_| "optimized"),
            1 | 2 => {
                checker.begin_delete(batch);
                let statement = format!("DELETE FROM {TABLE} WHERE batch = {batch}");
                match self.sql(statement.clone()).await.map(|()| checker.acknowledge_delete(batch)) {
                    Ok(()) if self.pick(0..2) == 0 => self.undo(batch, statement).await,
                    deleted => deleted.map(|()| "deleted"),
                }
            }
            3 | 4 => {
                let (_, value) = checker.begin_update(batch);
                let updated = self.sql(format!("UPDATE {TABLE} SET value = {value} WHERE batch = {batch}")).await;
                updated.map(|()| checker.acknowledge_update(batch)).map(|()| "updated")
            }
            _ => {
                let (rows, value) = checker.begin_update(batch);
                let upserted =
                    self.0.call(move |node| async move { node.append(TABLE, lines(batch, 0..rows, value, "")).await });
                upserted.await.map(|()| checker.acknowledge_update(batch)).map(|()| "upserted")
            }
        };
        match answer {
            Err(error) if is_transient(error.code) => Ok(()),
            answer => answer.map(|event| checker.count(event)),
        }
    }

    /// Undoes the batch's DELETE, unless its window ends first.
    async fn undo(&self, batch: u64, statement: String) -> Result<&'static str> {
        self.think().await;
        let find = format!("SELECT id FROM system.mutations WHERE sql = '{statement}'");
        let found = self.0.call(move |node| async move { node.sql(&find).await }).await?;
        let Some(id) = found.iter().find_map(|ids| ids.column(0).as_string::<i32>().iter().next()?) else {
            return Ok("too late to undo");
        };
        self.0.checker.begin_undo(batch);
        match self.sql(format!("UNDO MUTATION '{id}'")).await {
            Err(error) if error.message.contains("there is no mutation") => Ok("too late to undo"),
            undone => undone.map(|()| self.0.checker.acknowledge_undo(batch)).map(|()| "undone"),
        }
    }

    async fn sql(&self, statement: String) -> Result<()> {
        self.0.call(move |node| async move { node.sql(&statement).await.map(drop) }).await
    }

    /// Appends to the default stream. Never retries: without an offset, a retry could duplicate the rows.
    async fn append_once(&self) -> Result<()> {
        let (rows, is_bad) = (self.pick(1..6), self.pick(0..10) == 0);
        let batch = self.0.checker.new_batch(rows, if is_bad { Fate::Refused } else { Fate::Unknown });
        let expires = self.0.features.has_retention && self.pick(0..4) == 0;
        if expires {
            self.0.checker.begin_delete(batch);
            self.0.checker.count("expiring");
        }
        let body = lines(batch, 0..rows, 0, if expires { EXPIRED } else { "" })
            + if is_bad { r#"{"batch": "bad"}"# } else { "" };
        let append = move |node: Arc<Node>| async move { node.append(TABLE, body).await };
        match self.0.call(append).await {
            Err(error) if is_transient(error.code) || (is_bad && error.code == ErrorCode::InvalidRows) => Ok(()),
            answer if is_bad => {
                answer.map(|()| self.0.checker.fail(format!("batch {batch} was taken with its bad row")))
            }
            answer => answer.map(|()| self.0.checker.set_fate(batch, Fate::Acknowledged)),
        }
    }

    async fn create(&self, stream_type: StreamType) -> Result<Stream> {
        let (name, spec) =
            (Arc::<str>::from(format!("s{}", self.pick(0..u64::MAX))), StreamSpec { stream_type, ttl: None });
        let own = name.clone();
        let create = move |node: Arc<Node>| {
            let name = own.clone();
            async move { node.service.put_stream(&node.caller, TABLE, &name, spec).await }
        };
        self.retry(create).await.map(|_| Stream { name, end: 0 })
    }

    /// Like `retry`, for a request that takes the stream's name.
    async fn ask<T, F>(
        &self,
        stream: &Stream,
        request: impl Fn(Arc<Node>, Arc<str>) -> F + Copy + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let name = stream.name.clone();
        self.retry(move |node| request(node, name.clone())).await
    }

    async fn append_at(&self, stream: &Stream, offset: u64, batch: u64, numbers: Range<u64>) -> Result<()> {
        let (first, end) = (numbers.start, numbers.end);
        let append = move |node: Arc<Node>, name: Arc<str>| async move {
            node.append_at(&name, offset, lines(batch, first..end, 0, "")).await
        };
        self.ask(stream, append).await
    }

    async fn append(&self, stream: &mut Stream, batch: u64, numbers: Range<u64>) -> Result<()> {
        let end = stream.end + (numbers.end - numbers.start);
        match self.append_at(stream, stream.end, batch, numbers).await {
            Err(error) if error.code == ErrorCode::OffsetAlreadyExists && error.expected_offset == Some(end) => {}
            answer => answer?,
        }
        stream.end = end;
        self.think().await;
        Ok(())
    }

    async fn append_beyond_the_end(&self, stream: &Stream) -> Result<()> {
        // The offset lies far past the stream's end. The stream keeps growing, and a delayed copy of this request must
        // still be refused when it arrives.
        let (batch, offset) = (self.0.checker.new_batch(1, Fate::Refused), stream.end + 1_000);
        match self.append_at(stream, offset, batch, 0..1).await {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange && error.expected_offset == Some(stream.end) => {
                Ok(())
            }
            answer => answer.map(|()| self.0.checker.fail(format!("batch {batch} was taken beyond the end"))),
        }
    }

    async fn finalize(&self, stream: &Stream) -> Result<()> {
        let rows = self
            .ask(stream, |node, name| async move { node.service.finalize(&node.caller, TABLE, &name).await })
            .await?
            .reply
            .rows;
        if rows != stream.end {
            self.0.checker.fail(format!("a stream of {} rows was finalized at {rows}", stream.end));
        }
        Ok(())
    }

    async fn delete(&self, stream: &Stream) -> Result<()> {
        let delete = |node: Arc<Node>, name: Arc<str>| async move {
            node.service.delete_stream(&node.caller, TABLE, &name).await.map(drop)
        };
        self.ask(stream, delete)
            .await
            .or_else(|error| if error.code == ErrorCode::StreamNotFound { Ok(()) } else { Err(error) })
    }

    async fn write_committed(&self) -> Result<()> {
        let mut stream = self.create(StreamType::Committed).await?;
        while self.0.injector.is_stormy() {
            let rows = self.pick(1..6);
            let batch = self.0.checker.new_batch(rows, Fate::Unknown);
            self.append(&mut stream, batch, 0..rows).await?;
            self.0.checker.set_fate(batch, Fate::Acknowledged);
            if self.pick(0..10) == 0 {
                self.append_beyond_the_end(&stream).await?;
            }
        }
        self.finalize(&stream).await
    }

    /// Writes a buffered stream. Flushes lag one batch behind, so the last batch is always discarded.
    async fn write_buffered(&self) -> Result<()> {
        let (mut stream, mut unflushed) = (self.create(StreamType::Buffered).await?, None);
        while self.0.injector.is_stormy() && self.pick(0..8) > 0 {
            let rows = self.pick(1..6);
            let batch = self.0.checker.new_batch(rows, Fate::Hidden);
            self.append(&mut stream, batch, 0..rows).await?;
            if let Some((earlier, last_row)) = unflushed.replace((batch, stream.end - 1)) {
                self.0.checker.set_fate(earlier, Fate::Unknown);
                self.ask(&stream, move |node, name| async move {
                    node.service.flush(&node.caller, TABLE, &name, last_row).await
                })
                .await?;
                self.0.checker.set_fate(earlier, Fate::Acknowledged);
            }
        }
        if self.pick(0..2) == 0 { self.finalize(&stream).await } else { self.delete(&stream).await }
    }

    /// Writes one batch across several pending streams, then commits them together or abandons them.
    async fn write_pending(&self) -> Result<()> {
        let (mut streams, appends) = (Vec::new(), self.pick(1..5));
        for _ in 0..self.pick(1..3) {
            streams.push(self.create(StreamType::Pending).await?);
        }
        let batch = self.0.checker.new_batch(3 * appends, Fate::Hidden);
        for append in 0..appends {
            let stream = self.pick(0..streams.len() as u64) as usize;
            self.append(&mut streams[stream], batch, 3 * append..3 * append + 3).await?;
        }
        let is_abandoned = self.pick(0..4) == 0;
        for stream in &streams {
            if is_abandoned { self.delete(stream).await? } else { self.finalize(stream).await? }
        }
        if is_abandoned {
            return Ok(());
        }
        self.think().await;
        self.0.checker.begin_commit(batch);
        let names = Vec::from_iter(streams.iter().map(|stream| stream.name.to_string()));
        let commit = move |node: Arc<Node>| {
            let names = names.clone();
            async move { node.service.commit(&node.caller, TABLE, names).await }
        };
        self.retry(commit).await.map(|_| self.0.checker.set_fate(batch, Fate::Acknowledged))
    }
}
