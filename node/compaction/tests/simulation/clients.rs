//! Writers on each type of stream, an editor and a reader. They run until the storm is over.

use std::ops::Range;
use std::sync::Arc;

use eddyline_api::wire::{Format, StreamSpec, StreamType};
use eddyline_api::{ErrorCode, Result};
use eddyline_ingest::input::ReadOptions;
use eddyline_ingest::{AppendOptions, Body, Budget, Routed};
use tokio::task::JoinHandle;

use crate::checker::Fate;
use crate::cluster::{Cluster, TABLE};
use crate::node::{Edit, Node};

pub fn start(cluster: &Arc<Cluster>) -> Vec<JoinHandle<()>> {
    let mut kinds = vec![Kind::Default, Kind::Default, Kind::Committed, Kind::Buffered, Kind::Pending, Kind::Reader];
    // Edits seal every log, so only without them do logs grow old.
    kinds.extend((cluster.weather.pick(0..2) == 0).then_some(Kind::Editor));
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

/// A stream, and where it ends as far as its writer knows.
struct Stream {
    name: Arc<str>,
    end: u64,
}

pub fn body(batch: u64, numbers: Range<u64>, last_line: &str) -> Body {
    let lines: String = numbers.map(|number| format!("{{\"batch\": {batch}, \"number\": {number}}}\n")).collect();
    let options = ReadOptions::of_format(Some(Format::Ndjson));
    Body::new((lines + last_line).into(), options, Budget::new(1 << 20).reservation())
}

/// A node that was paused may find that what it was reading has been collected, which looks like damage.
fn is_passing(code: ErrorCode) -> bool {
    matches!(code, ErrorCode::Unavailable | ErrorCode::DataDamaged)
}

impl Client {
    async fn run(self, kind: Kind) {
        while self.0.weather.is_stormy() {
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
        self.0.weather.pick(range)
    }

    async fn think(&self) {
        self.0.weather.sleep_millis(1..800).await;
    }

    /// Repeats the request until it has a clear answer.
    async fn insist<T, F>(&self, request: impl Fn(Arc<Node>) -> F + Clone + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<Routed<T>>> + Send,
    {
        loop {
            match self.0.call(request.clone()).await {
                Err(error) if is_passing(error.code) => self.think().await,
                answer => return answer,
            }
        }
    }

    async fn read(&self) -> Result<()> {
        let due = self.0.checker.due();
        match self.0.call(|node| async move { node.read().await.map(Routed::Done) }).await {
            Err(error) if is_passing(error.code) => Ok(()),
            rows => rows.map(|rows| self.0.checker.check_read(&due, rows)),
        }
    }

    /// Deletes or updates a batch, or optimizes the table.
    async fn edit(&self) -> Result<()> {
        let (checker, live) = (&self.0.checker, self.0.checker.live_batches());
        // A recent one, which is most likely still in a log.
        let Some(&batch) = live.iter().rev().nth(self.pick(0..8) as usize) else { return Ok(()) };
        let answer = match self.pick(0..5) {
            0 => self.0.call(|node| async move { node.optimize().await.map(Routed::Done) }).await,
            1 | 2 => self.change(batch, Edit::Update).await,
            _ => {
                checker.begin_delete(batch);
                self.change(batch, Edit::Delete).await.map(|()| checker.acknowledge_delete(batch))
            }
        };
        match answer {
            Err(error) if is_passing(error.code) => Ok(()),
            answer => answer.map(|()| checker.count("edits")),
        }
    }

    async fn change(&self, batch: u64, edit: Edit) -> Result<()> {
        self.0.call(move |node| async move { node.change(batch, edit).await.map(Routed::Done) }).await
    }

    /// Without an offset, a second try could double the rows.
    async fn append_once(&self) -> Result<()> {
        let (rows, is_bad) = (self.pick(1..6), self.pick(0..10) == 0);
        let batch = self.0.checker.new_batch(rows, if is_bad { Fate::Refused } else { Fate::Unknown });
        let last_line = if is_bad { r#"{"batch": "bad"}"# } else { "" };
        let append =
            move |node: Arc<Node>| async move { node.streams.append(TABLE, &body(batch, 0..rows, last_line)).await };
        match self.0.call(append).await {
            Err(error) if is_passing(error.code) || (is_bad && error.code == ErrorCode::InvalidRows) => Ok(()),
            answer if is_bad => {
                answer.map(|_| self.0.checker.fail(format!("batch {batch} was taken with its bad row")))
            }
            answer => answer.map(|_| self.0.checker.set_fate(batch, Fate::Acknowledged)),
        }
    }

    async fn create(&self, stream_type: StreamType) -> Result<Stream> {
        let (name, spec) =
            (Arc::<str>::from(format!("s{}", self.pick(0..u64::MAX))), StreamSpec { stream_type, ttl: None });
        let own = name.clone();
        let create = move |node: Arc<Node>| {
            let name = own.clone();
            async move { node.streams.put_stream(TABLE, &name, spec).await.map(Routed::Done) }
        };
        self.insist(create).await.map(|_| Stream { name, end: 0 })
    }

    /// Repeats a request about the stream until it has a clear answer.
    async fn ask<T, F>(
        &self,
        stream: &Stream,
        request: impl Fn(Arc<Node>, Arc<str>) -> F + Copy + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<Routed<T>>> + Send,
    {
        let name = stream.name.clone();
        self.insist(move |node| request(node, name.clone())).await
    }

    async fn append_at(&self, stream: &Stream, offset: u64, batch: u64, numbers: Range<u64>) -> Result<()> {
        let (first, end) = (numbers.start, numbers.end);
        let append = move |node: Arc<Node>, name: Arc<str>| async move {
            let options = AppendOptions { offset: Some(offset), ..AppendOptions::default() };
            node.streams.append_to(TABLE, &name, body(batch, first..end, ""), options).await
        };
        self.ask(stream, append).await.map(drop)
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
        // Far beyond, since a repeat may be on its way for long.
        let (batch, offset) = (self.0.checker.new_batch(1, Fate::Refused), stream.end + 1_000);
        match self.append_at(stream, offset, batch, 0..1).await {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange && error.expected_offset == Some(stream.end) => {
                Ok(())
            }
            answer => answer.map(|()| self.0.checker.fail(format!("batch {batch} was taken beyond the end"))),
        }
    }

    async fn finalize(&self, stream: &Stream) -> Result<()> {
        let rows = self.ask(stream, |node, name| async move { node.streams.finalize(TABLE, &name).await }).await?.rows;
        if rows != stream.end {
            self.0.checker.fail(format!("a stream of {} rows was finalized at {rows}", stream.end));
        }
        Ok(())
    }

    async fn delete(&self, stream: &Stream) -> Result<()> {
        let delete = |node: Arc<Node>, name: Arc<str>| async move {
            node.streams.delete_stream(TABLE, &name).await.map(Routed::Done)
        };
        self.ask(stream, delete)
            .await
            .or_else(|error| if error.code == ErrorCode::StreamNotFound { Ok(()) } else { Err(error) })
    }

    async fn write_committed(&self) -> Result<()> {
        let mut stream = self.create(StreamType::Committed).await?;
        while self.0.weather.is_stormy() {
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

    /// Flushes always stay one batch behind, so the last batch is discarded.
    async fn write_buffered(&self) -> Result<()> {
        let (mut stream, mut unflushed) = (self.create(StreamType::Buffered).await?, None);
        while self.0.weather.is_stormy() && self.pick(0..8) > 0 {
            let rows = self.pick(1..6);
            let batch = self.0.checker.new_batch(rows, Fate::Hidden);
            self.append(&mut stream, batch, 0..rows).await?;
            if let Some((earlier, last_row)) = unflushed.replace((batch, stream.end - 1)) {
                self.0.checker.set_fate(earlier, Fate::Unknown);
                self.ask(&stream, move |node, name| async move { node.streams.flush(TABLE, &name, last_row).await })
                    .await?;
                self.0.checker.set_fate(earlier, Fate::Acknowledged);
            }
        }
        if self.pick(0..2) == 0 { self.finalize(&stream).await } else { self.delete(&stream).await }
    }

    /// One batch, spread over the streams of one commit.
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
        self.0.checker.set_fate(batch, Fate::Unknown);
        let names = Vec::from_iter(streams.iter().map(|stream| stream.name.to_string()));
        let commit = move |node: Arc<Node>| {
            let names = names.clone();
            async move { node.streams.commit(TABLE, names).await.map(Routed::Done) }
        };
        self.insist(commit).await.map(|_| self.0.checker.set_fate(batch, Fate::Acknowledged))
    }
}
