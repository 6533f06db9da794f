//! Creating, describing, committing and deleting streams.

use std::collections::{BTreeSet, HashMap};

use eddyline_api::wire::{RowCount, StreamInfo, StreamSpec, StreamState, StreamType};
use eddyline_api::{Error, ErrorCode, Result, check_stream_name};
use eddyline_catalog::{Attempt, Position, Stream, StreamId, Table};
use eddyline_storage::Meter;
use eddyline_table::{MAX_ATTEMPTS, Tail, keeps_changing};

use crate::StreamServer;

/// What [`StreamServer::streams`] does if the checkpoints are encrypted and this node lacks the table's key.
#[derive(Clone, Copy, PartialEq)]
pub enum WithoutKey {
    /// Return an error. Use this for a client that resumes from a checkpoint: if the checkpoint were omitted, the
    /// client would send all its data again from the start.
    Fail,
    OmitCheckpoints,
}

impl StreamServer {
    pub async fn put_stream(&self, table: &str, name: &str, spec: StreamSpec) -> Result<StreamInfo> {
        check_stream_name(name)?;
        let stored = self.tables.get(table).await?;
        self.journal.durably(self.catalog.put_stream(&stored, name, spec)).await?;
        self.stream(table, name).await
    }

    pub async fn stream(&self, table: &str, name: &str) -> Result<StreamInfo> {
        self.streams(table, Some(name), WithoutKey::Fail).await?.pop().ok_or_else(|| Stream::not_found(name))
    }

    /// Describes the table's streams, or `only` the named one.
    pub async fn streams(&self, table: &str, only: Option<&str>, without_key: WithoutKey) -> Result<Vec<StreamInfo>> {
        let stored = self.catalog.table(table).await?.filter(|table| !table.dropping);
        let (table, mut described) = (stored.ok_or_else(|| Error::table_not_found(table))?, Vec::new());
        for stream in self.current_streams(&table, only).await? {
            described.push(match self.with_clear_checkpoint(&table, stream.clone()).await {
                Err(error) if error.code == ErrorCode::KeyUnavailable && without_key == WithoutKey::OmitCheckpoints => {
                    StreamInfo { checkpoint: None, ..self.info(stream) }
                }
                stream => self.info(stream?),
            });
        }
        Ok(described)
    }

    pub async fn commit(&self, table: &str, names: Vec<String>) -> Result<RowCount> {
        let names: Vec<_> = BTreeSet::from_iter(names).into_iter().collect();
        if names.is_empty() {
            return Err(Error::invalid_request("streams must name at least one stream"));
        }
        let table = self.tables.get(table).await?;
        let commit = self.sealing_first(|| self.catalog.commit_streams(&table, &names));
        Ok(RowCount { rows: self.journal.durably(commit).await? })
    }

    pub async fn delete_stream(&self, table: &str, name: &str) -> Result<()> {
        let table = self.tables.get(table).await?;
        self.sealing_first(|| self.catalog.delete_stream(&table, name)).await
    }

    /// Runs a catalog change. If the catalog answers that some streamlets must be sealed first, seals them and retries.
    pub(crate) async fn sealing_first<T, F: Future<Output = Result<Attempt<T>>>>(
        &self,
        change: impl Fn() -> F,
    ) -> Result<T> {
        for _ in 0..MAX_ATTEMPTS {
            match change().await? {
                Attempt::Done(outcome) => return Ok(outcome),
                Attempt::SealFirst(ids) => self.seal_where(|streamlet| ids.contains(&streamlet.id)).await?,
            }
        }
        Err(keeps_changing())
    }

    /// The table's streams, or `only` the named one, with exact positions. The catalog's positions lag behind the open
    /// logs, so this also reads the tails of those logs.
    async fn current_streams(&self, table: &Table, only: Option<&str>) -> Result<Vec<Stream>> {
        let _pin = self.membership.pin();
        let read = || async {
            match only {
                Some(name) => Ok(self.catalog.stream(table.id, name).await?.into_iter().collect()),
                None => self.catalog.streams(table.id).await,
            }
        };
        let mut streams: Vec<Stream> = read().await?;
        let open: BTreeSet<_> = streams.iter().filter_map(|stream| stream.streamlet).collect();
        let mut logged: HashMap<StreamId, Position> = HashMap::new();
        for id in &open {
            // If the streamlet is gone, it has been sealed, and the catalog has its final positions.
            while let Some(streamlet) = self.catalog.streamlet(*id).await? {
                if let Tail::Entries(entries) = self.tables.tail(&streamlet, &Meter::default()).await? {
                    logged.extend(entries.iter().flat_map(|entry| entry.header.positions.clone()));
                    break;
                }
            }
        }
        if !open.is_empty() {
            streams = read().await?;
        }
        let order = |position: &Position| (position.next_offset, position.flushed_rows, position.finalized);
        for stream in &mut streams {
            if let Some(logged) = logged.remove(&stream.id).filter(|logged| order(logged) >= order(&stream.position)) {
                stream.position = logged;
            }
        }
        Ok(streams)
    }

    fn info(&self, stream: Stream) -> StreamInfo {
        let position = stream.position;
        let state =
            if stream.state == StreamState::Open && position.finalized { StreamState::Finalized } else { stream.state };
        let visible_rows = match (stream.stream_type, state) {
            (StreamType::Buffered, _) => position.flushed_rows,
            (StreamType::Committed, _) | (_, StreamState::Committed) => position.next_offset,
            (StreamType::Pending, _) => 0,
        };
        let server = stream.streamlet.and(stream.server).and_then(|id| self.membership.live(id));
        StreamInfo {
            name: stream.name,
            stream_type: stream.stream_type,
            state,
            next_offset: position.next_offset,
            checkpoint: position.checkpoint,
            server: server.map(|server| server.url),
            visible_rows,
            ttl: stream.ttl,
        }
    }
}
