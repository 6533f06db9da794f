//! Meters the batches that pass from one operator to the next, so that no single step can exhaust the node's memory.
//!
//! DataFusion sizes its batches by rows. This module measures them in bytes, and slices a batch if its *consumer*, the
//! operator that reads it, would allocate too much for it. Some consumers, such as a sort, build full batches of their
//! own, so slicing does not help them. If their batches would be too large, the query restarts with a lower batch size.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{RecordBatchStream, SendableRecordBatchStream};
use eddyline_api::{Cause, Error, ErrorCode};
use eddyline_memory::Claim;
use futures::{Stream, StreamExt};

use super::memory::QueryMemory;
use crate::expr::size::{Growth, bytes, widest_row};
use crate::failure::external;

/// The most pairs of rows that a cross or nested-loop join may compare for one input batch. While such a join finds no
/// match, it can be cancelled only between batches, so each batch must be quick.
const MAX_PAIRS: u64 = 32 << 20;
/// A stream yields after running for this long without having to wait. That lets other queries run, and lets its own
/// query's deadline fire.
const TIME_SLICE: Duration = Duration::from_millis(20);

/// What an operator does with the rows of one input.
#[derive(Debug, Clone)]
pub enum Use {
    /// The operator processes each batch separately.
    Streams,
    /// The operator builds new batches of the session's batch size, and uses each input row at most once. An aggregate
    /// does this.
    Regroups,
    /// Like `Regroups`, but the operator needs more memory: while it merges its spill files, it holds several batches
    /// from each file.
    Sorts,
    /// May fill a batch of the session's batch size with copies of one row, as a hash join does.
    Repeats,
    /// Like `Repeats`, for the left input of a cross or nested-loop join. The counter adds up that input's rows, and is
    /// shared with `Pairs`.
    Loops(Arc<AtomicU64>),
    /// This is the right input of a cross or nested-loop join, which pairs each batch with every row of its left input.
    /// The counter holds the number of left rows.
    Pairs(Arc<AtomicU64>),
    /// Repeats a row once for each element of the lists in the columns at these positions.
    Unnests(Vec<usize>),
    /// The operator collects all its input, and then processes it in one step. A window over whole partitions does
    /// this.
    Collects,
}

pub struct Metered {
    input: SendableRecordBatchStream,
    consumer: Use,
    growth: Growth,
    memory: Arc<QueryMemory>,
    batch_rows: u64,
    /// The slices of the last input batch that are not passed on yet, each with the bytes that the consumer is expected
    /// to allocate for it.
    slices: std::vec::IntoIter<(RecordBatch, u64)>,
    seen_rows: u64,
    seen_bytes: u64,
    /// Memory that is set aside while the consumer works on the latest slice. It is claimed only if the consumer is
    /// expected to allocate more than [`QueryMemory::step_bytes`] for that slice.
    claim: Option<Claim>,
    /// When the stream's current stretch of work began. Returning `Pending` ends the stretch.
    busy_since: Option<Instant>,
}

impl Metered {
    /// `consumer` describes the operator that reads this stream, and `growth` is how much its expressions allocate.
    pub fn new(
        input: SendableRecordBatchStream,
        consumer: Use,
        growth: Growth,
        memory: Arc<QueryMemory>,
        batch_rows: usize,
    ) -> Self {
        let (slices, batch_rows) = (Vec::new().into_iter(), batch_rows as u64);
        Self {
            input,
            consumer,
            growth,
            memory,
            batch_rows,
            slices,
            seen_rows: 0,
            seen_bytes: 0,
            claim: None,
            busy_since: None,
        }
    }

    /// Checks that there is enough memory for the batches that the consumer builds itself from the rows of `batch`.
    /// Slicing `batch` would not make those any smaller. If a lower batch size would help, the error makes the query
    /// restart with smaller batches.
    fn admit(&mut self, batch: &RecordBatch) -> eddyline_api::Result<()> {
        let (Growth { per_row, copies }, step) = (self.growth, self.memory.step_bytes());
        if let Use::Loops(left_rows) = &self.consumer {
            left_rows.fetch_add(batch.num_rows() as u64, Relaxed);
        }
        if matches!(self.consumer, Use::Regroups | Use::Sorts | Use::Collects) {
            self.seen_rows += batch.num_rows() as u64;
            self.seen_bytes += bytes(batch.columns());
        }
        let (width, rows) = match &self.consumer {
            Use::Streams => return Ok(()),
            Use::Regroups | Use::Sorts if self.seen_bytes <= step => return Ok(()),
            Use::Regroups => return self.restart_if_over(step, self.seen_bytes / self.seen_rows.max(1)),
            Use::Sorts => return self.restart_if_over(step / 6, self.seen_bytes / self.seen_rows.max(1)),
            Use::Collects => (per_row + copies * self.seen_bytes / self.seen_rows.max(1), self.seen_rows),
            Use::Repeats | Use::Loops(_) | Use::Pairs(_) => {
                (per_row + copies * widest_row(batch.columns()), self.batch_rows)
            }
            Use::Unnests(lists) => {
                let others = batch.columns().iter().enumerate().filter(|(column, _)| !lists.contains(column));
                let longest = lists.iter().map(|column| longest_list(batch.column(*column))).max().unwrap_or(0);
                (widest_row(others.map(|(_, values)| values)), self.batch_rows.max(longest))
            }
        };
        if !matches!(self.consumer, Use::Collects) {
            self.restart_if_over(4 * step, width)?;
        }
        let needed = width.saturating_mul(rows);
        if needed > step { self.memory.tracker.claim(needed).map(drop) } else { Ok(()) }
    }

    /// Checks that a full batch, at `width` bytes per row, takes at most `tolerated` bytes. Otherwise fails with
    /// `Cause::WideRows`, which restarts the query with smaller batches. The check is skipped if the batch size is
    /// already 1, or if the query can no longer restart.
    fn restart_if_over(&self, tolerated: u64, width: u64) -> eddyline_api::Result<()> {
        if width.saturating_mul(self.batch_rows) <= tolerated || self.batch_rows == 1 || !self.memory.may_restart() {
            return Ok(());
        }
        let rows = (tolerated / 4 / width).max(1) as u32;
        let error = Error::new(ErrorCode::QueryLimitExceeded, format!("rows of {width} bytes need smaller batches"));
        Err(error.caused_by(Cause::WideRows(rows)))
    }

    fn slice(&self, batch: RecordBatch) -> Vec<(RecordBatch, u64)> {
        let (rows, step) = (batch.num_rows(), self.memory.step_bytes());
        let Use::Pairs(left_rows) = &self.consumer else { return self.growth.split(batch, step) };
        let most = (MAX_PAIRS / left_rows.load(Relaxed).max(1)).clamp(1, self.batch_rows) as usize;
        let slices = (0..rows).step_by(most).map(|start| batch.slice(start, most.min(rows - start)));
        slices.flat_map(|slice| self.growth.split(slice, step)).collect()
    }

    fn poll_slice(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        self.claim = None;
        if self.busy_since.get_or_insert_with(Instant::now).elapsed() > TIME_SLICE {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            self.memory.tracker.check().map_err(external)?;
            if let Some((slice, cost)) = self.slices.next() {
                if cost > self.memory.step_bytes() {
                    self.claim = Some(self.memory.tracker.claim(cost).map_err(external)?);
                }
                return Poll::Ready(Some(Ok(slice)));
            }
            let Some(batch) = ready!(self.input.poll_next_unpin(context)?) else { return Poll::Ready(None) };
            self.admit(&batch).map_err(external)?;
            self.slices = self.slice(batch).into_iter();
        }
    }
}

fn longest_list(lists: &ArrayRef) -> u64 {
    lists.as_list_opt::<i32>().and_then(|lists| lists.offsets().lengths().max()).unwrap_or(0) as u64
}

impl Stream for Metered {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // Make the query's memory tracker current. In a distributed query, the caller may not be running under it.
        let polled = self.memory.tracker.clone().enter(|| self.poll_slice(context));
        if polled.is_pending() {
            self.busy_since = None;
        }
        polled
    }
}

impl RecordBatchStream for Metered {
    fn schema(&self) -> SchemaRef {
        self.input.schema()
    }
}
