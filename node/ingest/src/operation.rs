//! The effect of an append, a flush or a finalize on a stream's position.

use std::sync::Arc;

use arrow::array::RecordBatch;
use eddyline_api::wire::{StreamState, StreamType};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Position, Stream, StreamId};
use eddyline_storage::wos::{self, Draft, Piece, StreamRows};
use eddyline_storage::{Layout, batch_bytes};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub enum Operation {
    Append {
        batches: Vec<RecordBatch>,
        offset: Option<u64>,
        checkpoint: Option<String>,
    },
    /// Makes a buffered stream's rows visible up to and including this offset.
    Flush(u64),
    Finalize,
}

/// The result of an operation. `offset` is the stream's length before the operation, and `position` is the stream's
/// position after it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Applied {
    pub offset: u64,
    pub position: Position,
}

fn total_rows(batches: &[RecordBatch]) -> u64 {
    batches.iter().map(|batch| batch.num_rows() as u64).sum()
}

fn finalized(stream: Option<&Stream>, consequence: &str) -> Error {
    let name = stream.map_or("", |stream| &stream.name);
    Error::new(ErrorCode::StreamFinalized, format!("the stream {name:?} is finalized, so {consequence}"))
}

impl Operation {
    pub fn bytes(&self) -> u64 {
        if let Self::Append { batches, .. } = self { batches.iter().map(batch_bytes).sum() } else { 0 }
    }

    pub fn rows(&self) -> u64 {
        if let Self::Append { batches, .. } = self { total_rows(batches) } else { 0 }
    }

    /// Readies the operation for a log that has this layout.
    pub(crate) async fn prepare(self, layout: &Arc<Layout>) -> Result<Prepared> {
        let pieces = match &self {
            Self::Append { batches, .. } => wos::prepare(layout, batches).await?,
            Self::Flush(_) | Self::Finalize => Vec::new(),
        };
        Ok(Prepared { operation: self, pieces })
    }
}

/// An operation, with its rows as an entry takes them.
#[derive(Clone)]
pub struct Prepared {
    pub operation: Operation,
    pieces: Vec<Piece>,
}

impl Prepared {
    /// Advances `position` and adds any rows to `draft`. On error, changes neither.
    pub fn apply(
        self,
        id: StreamId,
        stream: Option<&Stream>,
        position: &mut Position,
        draft: &mut Draft,
    ) -> Result<Applied> {
        let end = position.next_offset;
        match self.operation {
            Operation::Append { .. } if position.finalized => {
                let mut error = finalized(stream, "it takes no more rows");
                (error.expected_offset, error.checkpoint) = (Some(end), position.checkpoint.clone());
                return Err(error);
            }
            Operation::Append { offset: Some(offset), .. } if offset != end => {
                return Err(Error::offset_conflict(offset, end, position.checkpoint.clone()));
            }
            Operation::Append { batches, checkpoint, .. } => {
                let rows = total_rows(&batches);
                match draft.runs.last_mut() {
                    Some(run) if run.stream == id => run.rows += rows,
                    _ => draft.runs.extend((rows > 0).then_some(StreamRows { stream: id, first_offset: end, rows })),
                }
                draft.pieces.extend(self.pieces);
                position.next_offset += rows;
                position.checkpoint = checkpoint.or(position.checkpoint.take());
            }
            Operation::Flush(offset) => match stream {
                Some(stream) if stream.stream_type != StreamType::Buffered => {
                    return Err(stream.wrong_state("only a buffered stream can be flushed"));
                }
                _ if offset < position.flushed_rows => {}
                _ if position.finalized => return Err(finalized(stream, "its unflushed rows stay hidden")),
                _ if offset >= end => {
                    let mut error = Error::offset_conflict(offset, end, position.checkpoint.clone());
                    error.message = format!("cannot flush up to offset {offset}: the stream has {end} rows");
                    return Err(error);
                }
                _ => position.flushed_rows = offset + 1,
            },
            Operation::Finalize => position.finalized = true,
        }
        Ok(Applied { offset: end, position: position.clone() })
    }
}

/// Answers an operation on a stream that is no longer open, and stores nothing. Only a repeat of an earlier flush or
/// finalize succeeds.
pub fn check_repeat(stream: &Stream, operation: Operation) -> Result<Applied> {
    if stream.state == StreamState::Expired {
        return Err(stream.wrong_state("delete it and create it again, or use another name"));
    }
    let prepared = Prepared { operation, pieces: Vec::new() };
    prepared.apply(stream.id, Some(stream), &mut stream.position.clone(), &mut Draft::default())
}
