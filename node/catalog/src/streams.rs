//! Named streams: their life cycle, and what each step does to the visibility of their rows.

use eddyline_api::wire::{StreamSpec, StreamState, StreamType};
use eddyline_api::{Error, ErrorCode, Period, Result};
use serde::{Deserialize, Serialize};

use crate::database::first_row;
use crate::database::{Row, Transaction, named, unreadable, values};
use crate::files::bump_files_revision;
use crate::garbage::{retire_files, retire_fragments};
use crate::tables::count_removed;
use crate::{Catalog, ServerId, StreamId, StreamletId, Table, TableId};

/// A stream's write position. Log entries store this struct, so changing its fields changes the log format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub next_offset: u64,
    /// For a buffered stream, how many rows are visible.
    pub flushed_rows: u64,
    pub finalized: bool,
    pub checkpoint: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Stream {
    pub id: StreamId,
    pub table: TableId,
    pub name: String,
    pub stream_type: StreamType,
    pub state: StreamState,
    pub ttl: Option<Period>,
    /// Exact if the stream has no streamlet. Otherwise it is the position that the writer last reported, and may lag.
    pub position: Position,
    pub server: Option<ServerId>,
    /// The streamlet that receives the stream's rows. The stream cannot move to another until this one is sealed.
    pub streamlet: Option<StreamletId>,
}

/// The outcome of an attempt to commit, delete or expire streams. These changes are refused while any of the streams is
/// still attached to a streamlet.
#[derive(Debug, PartialEq)]
pub enum Attempt<T> {
    Done(T),
    /// Nothing changed. Seal these streamlets and try again.
    SealFirst(Vec<StreamletId>),
}

impl Stream {
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        let state = named(row, "state", StreamState::ALL)?;
        let checkpoint = row.optional::<Vec<u8>>("last_checkpoint")?.map(String::from_utf8).transpose();
        let position = Position {
            next_offset: row.get("next_offset")?,
            flushed_rows: row.get("flushed_rows")?,
            finalized: state != StreamState::Open,
            checkpoint: checkpoint.map_err(|error| unreadable("last_checkpoint", error))?,
        };
        Ok(Self {
            id: row.get("id")?,
            table: row.get("table_id")?,
            name: row.get("name")?,
            stream_type: named(row, "stream_type", StreamType::ALL)?,
            state,
            ttl: row.optional("ttl_millis")?.map(Period::from_millis),
            position,
            server: row.optional("server_id")?,
            streamlet: row.optional("streamlet_id")?,
        })
    }

    pub fn not_found(name: &str) -> Error {
        Error::new(ErrorCode::StreamNotFound, format!("the table has no stream {name:?}; create it with PUT first"))
    }

    /// An `invalid_stream_state` error whose message gives the stream's type and state, then `rule`.
    pub fn wrong_state(&self, rule: &str) -> Error {
        let message = format!("the {} stream {:?} is {}; {rule}", self.stream_type, self.name, self.state);
        Error::new(ErrorCode::InvalidStreamState, message)
    }
}

const BY_NAME: &str = "SELECT * FROM streams WHERE table_id = $1 AND name = $2";
const CAN_EXPIRE: &str = "ttl_millis IS NOT NULL AND state IN ('open', 'finalized') AND active_at + ttl_millis <= $1";

impl Catalog {
    /// Creates the stream. If it exists with the same type, only updates its `ttl`.
    pub async fn put_stream(&self, table: &Table, name: &str, spec: StreamSpec) -> Result<()> {
        let mut transaction = self.write_existing_table(table).await?;
        let ttl = spec.ttl.map(Period::millis);
        match stream_by_name(&mut transaction, table.id, name).await? {
            Some(stream) if stream.stream_type != spec.stream_type => {
                return Err(stream.wrong_state("a stream's type never changes, so delete it or use another name"));
            }
            Some(stream) => {
                // A changed `ttl` counts from now. Otherwise the stream could expire at once, and lose its unflushed or
                // uncommitted rows.
                let sql = "UPDATE streams SET ttl_millis = $1, active_at = $2 WHERE id = $3 AND COALESCE(ttl_millis, -1) <> COALESCE($1, -1)";
                let now = transaction.now().await?;
                transaction.execute(sql, values![ttl, now, stream.id]).await?
            }
            None => {
                let (id, now) = (transaction.new_id().await?, transaction.now().await?);
                let sql = "INSERT INTO streams (id, table_id, name, stream_type, state, ttl_millis, active_at) \
                           VALUES ($1, $2, $3, $4, 'open', $5, $6)";
                transaction.execute(sql, values![id, table.id, name, spec.stream_type.to_string(), ttl, now]).await?
            }
        };
        transaction.commit().await
    }

    pub async fn stream(&self, table: TableId, name: &str) -> Result<Option<Stream>> {
        self.database.rows(BY_NAME, values![table, name]).await?.first().map(Stream::from_row).transpose()
    }

    pub async fn streams(&self, table: TableId) -> Result<Vec<Stream>> {
        let rows = self.database.rows("SELECT * FROM streams WHERE table_id = $1", values![table]).await?;
        let mut streams = rows.iter().map(Stream::from_row).collect::<Result<Vec<_>>>()?;
        streams.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(streams)
    }

    /// Atomically makes the rows of finalized pending streams visible, and returns the number of rows.
    pub async fn commit_streams(&self, table: &Table, names: &[String]) -> Result<Attempt<u64>> {
        let mut transaction = self.write_existing_table(table).await?;
        let mut streams = Vec::new();
        for name in names {
            let stream =
                stream_by_name(&mut transaction, table.id, name).await?.ok_or_else(|| Stream::not_found(name))?;
            let is_ready = matches!(stream.state, StreamState::Finalized | StreamState::Committed);
            if stream.stream_type != StreamType::Pending || !is_ready {
                return Err(stream.wrong_state("only finalized pending streams can be committed, so none was"));
            }
            streams.push(stream);
        }
        let unsealed: Vec<_> = streams.iter().filter_map(|stream| stream.streamlet).collect();
        if !unsealed.is_empty() {
            return Ok(Attempt::SealFirst(unsealed));
        }
        let revision = bump_files_revision(&mut transaction, table.id).await?;
        for stream in &streams {
            let sql = "UPDATE files SET held_by = NULL, revision = $1 WHERE table_id = $2 AND held_by = $3";
            transaction.execute(sql, values![revision, table.id, stream.id]).await?;
            for sql in [
                "UPDATE streams SET state = 'committed' WHERE table_id = $1 AND id = $2",
                "UPDATE fragments SET held_by = NULL WHERE table_id = $1 AND held_by = $2",
            ] {
                transaction.execute(sql, values![table.id, stream.id]).await?;
            }
        }
        transaction.commit().await?;
        Ok(Attempt::Done(streams.iter().map(|stream| stream.position.next_offset).sum()))
    }

    /// Deletes the stream, and discards those of its rows that are not yet visible.
    pub async fn delete_stream(&self, table: &Table, name: &str) -> Result<Attempt<()>> {
        let mut transaction = self.write_existing_table(table).await?;
        let stream = stream_by_name(&mut transaction, table.id, name).await?.ok_or_else(|| Stream::not_found(name))?;
        if let Some(streamlet) = stream.streamlet {
            return Ok(Attempt::SealFirst(vec![streamlet]));
        }
        discard_hidden_rows(&mut transaction, &stream).await?;
        transaction.execute("DELETE FROM streams WHERE id = $1", values![stream.id]).await?;
        transaction.commit().await.map(Attempt::Done)
    }

    /// Up to 100 streams whose `ttl` has run out.
    pub async fn overdue_streams(&self) -> Result<Vec<Stream>> {
        let sql = format!("SELECT * FROM streams WHERE {CAN_EXPIRE} LIMIT 100");
        self.database.rows(&sql, values![self.database.now().await?]).await?.iter().map(Stream::from_row).collect()
    }

    /// Expires the stream, and discards those of its rows that are not yet visible. Checks the `ttl` again first, and
    /// does nothing if the stream is no longer overdue.
    pub async fn expire_stream(&self, stream: &Stream) -> Result<Attempt<()>> {
        let Some(mut transaction) = self.database.write_table(stream.table).await? else {
            return Ok(Attempt::Done(()));
        };
        let (sql, now) = (format!("SELECT * FROM streams WHERE {CAN_EXPIRE} AND id = $2"), transaction.now().await?);
        let Some(row) = transaction.row(&sql, values![now, stream.id]).await? else { return Ok(Attempt::Done(())) };
        let stream = Stream::from_row(&row)?;
        if let Some(streamlet) = stream.streamlet {
            return Ok(Attempt::SealFirst(vec![streamlet]));
        }
        discard_hidden_rows(&mut transaction, &stream).await?;
        let sql = "UPDATE streams SET state = 'expired', server_id = NULL WHERE id = $1";
        transaction.execute(sql, values![stream.id]).await?;
        transaction.commit().await.map(Attempt::Done)
    }

    /// Like `write_table`, but a missing table is an error.
    pub(crate) async fn write_existing_table(&self, table: &Table) -> Result<Transaction> {
        self.database.write_table(table.id).await?.ok_or_else(|| Error::table_not_found(&table.name))
    }
}

async fn stream_by_name(transaction: &mut Transaction, table: TableId, name: &str) -> Result<Option<Stream>> {
    transaction.row(BY_NAME, values![table, name]).await?.as_ref().map(Stream::from_row).transpose()
}

pub(crate) async fn stream_by_id(transaction: &mut Transaction, id: StreamId) -> Result<Option<Stream>> {
    let row = transaction.row("SELECT * FROM streams WHERE id = $1", values![id]).await?;
    row.as_ref().map(Stream::from_row).transpose()
}

/// Discards the stream's unflushed or uncommitted rows, and keeps its visible ones. Call this when the stream will
/// never flush or commit again.
pub(crate) async fn discard_hidden_rows(transaction: &mut Transaction, stream: &Stream) -> Result<()> {
    let (visible, held) = (stream.position.flushed_rows, held_rows(transaction, stream.id).await?);
    let sql = "UPDATE fragments SET to_offset = $1 WHERE table_id = $2 AND held_by = $3 AND to_offset > $1";
    transaction.execute(sql, values![visible, stream.table, stream.id]).await?;
    retire_fragments(transaction, "held_by = $1 AND to_offset <= from_offset", stream.id.0).await?;
    retire_files(transaction, "held_by = $1", stream.id.0).await?;
    let removed = held - held_rows(transaction, stream.id).await?;
    count_removed(transaction, stream.table, removed).await?;
    let sql = "UPDATE fragments SET held_by = NULL WHERE table_id = $1 AND held_by = $2";
    transaction.execute(sql, values![stream.table, stream.id]).await.map(drop)
}

/// Counts the rows in the fragments and files whose `held_by` is `stream`.
pub(crate) async fn held_rows(transaction: &mut Transaction, stream: StreamId) -> Result<u64> {
    let sql = "SELECT CAST((SELECT COALESCE(SUM(to_offset - from_offset), 0) FROM fragments WHERE held_by = $1) \
               + (SELECT COALESCE(SUM(row_count), 0) FROM files WHERE held_by = $1) AS BIGINT) AS held";
    first_row(transaction.rows(sql, values![stream]).await?)?.get("held")
}
