//! Streamlets: opening one, reporting its progress, and sealing it.

use std::collections::BTreeMap;
use std::ops::Range;

use eddyline_api::Result;
use eddyline_api::wire::StreamType;

use crate::database::{Row, Transaction, values};
use crate::garbage::retire_fragments;
use crate::streams::{discard_hidden_rows, stream_by_id};
use crate::{Catalog, Position, ServerId, Stream, StreamId, StreamletId, TableId, Verdict};

/// An unsealed log, which one server writes.
#[derive(Debug, Clone, PartialEq)]
pub struct Streamlet {
    pub id: StreamletId,
    pub table: TableId,
    pub server: ServerId,
    /// Set if the streamlet is dedicated to one buffered or pending stream.
    pub stream: Option<StreamId>,
    pub spec_version: u64,
    /// Whether a takeover has begun. If so, `report` refuses the writer's progress.
    pub sealing: bool,
    /// The number of log entries that the writer last reported to the catalog. The log may hold more.
    pub entries: u64,
    /// The entries below this number belong to closed fragments.
    pub closed_entries: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ClosedFragment {
    pub entries: Range<u64>,
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    /// The stream offset of the first row. Used only if the streamlet is dedicated to one buffered or pending stream.
    pub first_offset: u64,
}

/// A writer's report on the first `entries` entries of its log. Duplicate and late reports are harmless.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Progress {
    pub entries: u64,
    /// Closed fragments, in order. Must include all that the catalog does not know yet.
    pub fragments: Vec<ClosedFragment>,
    /// Stream positions. Must include every position that has changed since the last report that the catalog accepted.
    pub streams: BTreeMap<StreamId, Position>,
}

impl Streamlet {
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            table: row.get("table_id")?,
            server: row.get("server_id")?,
            stream: row.optional("stream_id")?,
            spec_version: row.get("spec_version")?,
            sealing: row.get("sealing")?,
            entries: row.get("entries")?,
            closed_entries: row.get("closed_entries")?,
        })
    }
}

const BY_ID: &str = "SELECT * FROM streamlets WHERE id = $1";

impl Catalog {
    /// Registers an empty streamlet. Returns `Outdated` if the table has a newer spec, or is dropped or being dropped.
    ///
    /// Set `alone` if only one server at a time may write the table. With `alone`, the call also returns `Outdated` if
    /// another server has a streamlet of the table.
    pub async fn open_streamlet(&self, streamlet: &Streamlet, alone: bool) -> Result<Verdict> {
        let Streamlet { id, table, server, stream, spec_version, .. } = *streamlet;
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(Verdict::Outdated) };
        let rivals = "SELECT id FROM streamlets WHERE table_id = $1 AND server_id <> $2 LIMIT 1";
        if alone && transaction.row(rivals, values![table, server]).await?.is_some() {
            return Ok(Verdict::Outdated);
        }
        let sql = "INSERT INTO streamlets (id, table_id, server_id, stream_id, spec_version) \
                   SELECT $1, id, $2, $3, spec_version FROM tables WHERE id = $4 AND spec_version = $5 AND dropping = 0";
        let verdict =
            Verdict::of_rows(transaction.execute(sql, values![id, server, stream, table, spec_version]).await?);
        transaction.commit().await.map(|()| verdict)
    }

    /// Makes `streamlet` the only log that receives the stream's rows, and returns the stream.
    ///
    /// The stream must be open, placed on the streamlet's server, and attached to no other streamlet. The streamlet
    /// must be neither sealed nor being taken over. Otherwise returns `None`.
    pub async fn attach(&self, stream: StreamId, streamlet: &Streamlet) -> Result<Option<Stream>> {
        let Some(mut transaction) = self.database.write_table(streamlet.table).await? else { return Ok(None) };
        let sql = "UPDATE streams SET streamlet_id = $1 WHERE id = $2 AND server_id = $3 AND state = 'open' \
                   AND COALESCE(streamlet_id, $1) = $1 \
                   AND EXISTS (SELECT 1 FROM streamlets WHERE id = $1 AND sealing = 0) RETURNING *";
        let row = transaction.row(sql, values![streamlet.id, stream, streamlet.server]).await?;
        transaction.commit().await?;
        row.as_ref().map(Stream::from_row).transpose()
    }

    /// `None` once the streamlet is sealed.
    pub async fn streamlet(&self, id: StreamletId) -> Result<Option<Streamlet>> {
        self.database.rows(BY_ID, values![id]).await?.first().map(Streamlet::from_row).transpose()
    }

    /// Every unsealed streamlet.
    pub async fn streamlets(&self) -> Result<Vec<Streamlet>> {
        let rows = self.database.rows("SELECT * FROM streamlets ORDER BY id", values![]).await?;
        rows.iter().map(Streamlet::from_row).collect()
    }

    /// Records the writer's progress. Returns `Outdated` if the streamlet is sealed or a takeover has begun.
    pub async fn report(&self, streamlet: &Streamlet, progress: &Progress) -> Result<Verdict> {
        let Some(transaction) = self.record(streamlet, progress).await? else { return Ok(Verdict::Outdated) };
        transaction.commit().await.map(|()| Verdict::Applied)
    }

    /// Marks the streamlet as `sealing`, so that the writer's reports are refused, and returns it. `None` if it is
    /// already sealed.
    pub async fn begin_takeover(&self, streamlet: &Streamlet) -> Result<Option<Streamlet>> {
        let Some(mut transaction) = self.database.write_table(streamlet.table).await? else { return Ok(None) };
        let sql = "UPDATE streamlets SET sealing = 1 WHERE id = $1 RETURNING *";
        let row = transaction.row(sql, values![streamlet.id]).await?;
        transaction.commit().await?;
        row.as_ref().map(Streamlet::from_row).transpose()
    }

    /// Records the streamlet's final progress and deletes it from the catalog. Its streams can then be placed on any
    /// server. `progress` must leave no entry outside a closed fragment.
    ///
    /// Returns `Outdated` if the streamlet is already sealed, or if a takeover began after `streamlet` was read.
    pub async fn seal(&self, streamlet: &Streamlet, progress: &Progress) -> Result<Verdict> {
        let Some(mut transaction) = self.record(streamlet, progress).await? else { return Ok(Verdict::Outdated) };
        let sql = "DELETE FROM streamlets WHERE id = $1 AND entries = closed_entries";
        if transaction.execute(sql, values![streamlet.id]).await? != 1 {
            return Err(eddyline_api::Error::internal(format!("streamlet {} has an open fragment", streamlet.id)));
        }
        let sql = "UPDATE streams SET streamlet_id = NULL, server_id = NULL WHERE streamlet_id = $1";
        transaction.execute(sql, values![streamlet.id]).await?;
        if let Some(id) = streamlet.stream
            && let Some(stream) = stream_by_id(&mut transaction, id).await?
            && stream.stream_type == StreamType::Buffered
            && stream.position.finalized
            && stream.streamlet.is_none()
        {
            discard_hidden_rows(&mut transaction, &stream).await?;
        }
        transaction.commit().await.map(|()| Verdict::Applied)
    }

    /// Applies `progress`, and returns the uncommitted transaction. `None` if the streamlet is sealed, or if a takeover
    /// began after `streamlet` was read.
    async fn record(&self, streamlet: &Streamlet, progress: &Progress) -> Result<Option<Transaction>> {
        let Some(mut transaction) = self.database.write_table(streamlet.table).await? else { return Ok(None) };
        let known =
            transaction.row(BY_ID, values![streamlet.id]).await?.as_ref().map(Streamlet::from_row).transpose()?;
        let Some(known) = known.filter(|known| known.sealing == streamlet.sealing) else { return Ok(None) };
        let mut closed_entries = known.closed_entries;
        for fragment in progress.fragments.iter().filter(|fragment| fragment.entries.start >= known.closed_entries) {
            insert_fragment(&mut transaction, &known, fragment).await?;
            closed_entries = fragment.entries.end;
        }
        if progress.entries > known.entries {
            update_streams(&mut transaction, known.id, progress).await?;
        }
        let sql = "UPDATE streamlets SET entries = $1, closed_entries = $2 WHERE id = $3";
        transaction.execute(sql, values![progress.entries.max(known.entries), closed_entries, known.id]).await?;
        Ok(Some(transaction))
    }
}

async fn insert_fragment(
    transaction: &mut Transaction,
    streamlet: &Streamlet,
    fragment: &ClosedFragment,
) -> Result<()> {
    let from_offset = streamlet.stream.map(|_| fragment.first_offset);
    let sql = "INSERT INTO fragments (streamlet_id, first_entry, end_entry, table_id, row_count, stored_bytes, \
               decoded_bytes, from_offset, to_offset, held_by, closed_at) \
               VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
    let values = values![
        streamlet.id,
        fragment.entries.start,
        fragment.entries.end,
        streamlet.table,
        fragment.rows,
        fragment.stored_bytes,
        fragment.decoded_bytes,
        from_offset,
        from_offset.map(|offset| offset + fragment.rows),
        streamlet.stream,
        transaction.now().await?,
    ];
    transaction.execute(sql, values).await?;
    let sql = "UPDATE tables SET acknowledged_rows = acknowledged_rows + $1 WHERE id = $2";
    transaction.execute(sql, values![fragment.rows, streamlet.table]).await?;
    if fragment.rows == 0 {
        retire_fragments(transaction, "streamlet_id = $1 AND row_count = 0", streamlet.id.0).await?;
    }
    Ok(())
}

async fn update_streams(transaction: &mut Transaction, streamlet: StreamletId, progress: &Progress) -> Result<()> {
    let now = transaction.now().await?;
    let sql = "UPDATE streams SET next_offset = $1, flushed_rows = $2, last_checkpoint = $3, state = $4, \
               active_at = $5 WHERE id = $6 AND streamlet_id = $7";
    for (stream, position) in &progress.streams {
        let checkpoint = position.checkpoint.clone().map(String::into_bytes);
        let state = if position.finalized { "finalized" } else { "open" };
        let values = values![position.next_offset, position.flushed_rows, checkpoint, state, now, *stream, streamlet];
        transaction.execute(sql, values).await?;
    }
    Ok(())
}
