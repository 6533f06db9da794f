//! The ordinary scan: reads the parts (row groups, then groups of log blocks) in order, and returns the matching rows.

use std::future::ready;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::concat;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::Encoded;
use eddyline_storage::versions::RowsBySource;
use futures::stream::{BoxStream, Fuse};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Scan;
use super::per_group::GroupHeaps;
use crate::exec::table::part::{OpenFile, Part, ScanPartition};
use crate::exec::table::rows::PartRows;
use crate::exec::tasks::in_parallel;
use crate::failure::external;

/// How many row groups or groups of log blocks one partition reads at once, to overlap store latency with decoding.
const READ_AHEAD: usize = 3;
/// With less free memory than this for each partition, a scan does not read ahead.
const READ_AHEAD_BYTES: u64 = 256 << 20;

pub type Parts = BoxStream<'static, Result<Part>>;

/// What the reader of a scan needs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wanted {
    Rows,
    /// Only each column's least and greatest value. Any rows that have those will do.
    Extremes,
}

/// The matching rows of one part, in the scan's output columns.
pub struct Matches {
    pub columns: Vec<Encoded>,
    pub rows: usize,
}

impl Matches {
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let columns = self.columns.iter().map(|column| column.slice(rows.start, rows.len())).collect();
        Self { columns, rows: rows.len() }
    }

    pub fn into_batch(self, schema: SchemaRef) -> Result<RecordBatch> {
        let arrays = self.columns.iter().map(Encoded::detached).collect::<Result<_, _>>()?;
        Ok(RecordBatch::try_new_with_options(
            schema,
            arrays,
            &RecordBatchOptions::new().with_row_count(Some(self.rows)),
        )?)
    }
}

/// Polls `work` once, and moves it to its own task if it is not ready.
///
/// This is for reading ahead. While the scan's consumer is busy, nothing polls the read-ahead futures, so they would
/// stall. A stalled read can block other readers, which may be waiting for the cache entry that it is loading, or for
/// its slot among the store's concurrent requests. In its own task, the read always finishes.
async fn spawn_if_pending<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let mut work = Box::pin(work);
    match futures::future::poll_immediate(&mut work).await {
        Some(outcome) => outcome,
        None => in_parallel(work).await,
    }
}

/// Returns the row groups and groups of log blocks that may hold a matching row, in storage order. If `counts` is true,
/// the rows that were ruled out are added to the table's count of skipped rows.
pub async fn parts(scan: Arc<Scan>, counts: bool) -> Result<Parts> {
    let share = scan.table.share.clone().unwrap_or(0..u64::MAX);
    let is_shared = move |first: u64, rows: usize| first < share.end && share.start < first + rows as u64;
    let (may_match, in_logs) =
        (scan.filter.pruning.files(&scan.table, counts)?, scan.table.log_parts().await?.to_vec());
    let (stored, seen) = (&scan.table.snapshot.state.files, scan.table.seen.as_ref());
    let sources = (0..stored.len()).filter(|file| {
        may_match.as_ref().is_none_or(|it| it[*file]) && seen.is_none_or(|it| !it.files.contains(&stored[*file].id))
    });
    let mut files = sources.map(|source| scan.table.file(source)).collect::<Result<Vec<_>>>()?;
    files.retain(|file| is_shared(file.rows_before, file.rows()));
    let row_groups = stream::iter(files).map(move |file| {
        let scan = scan.clone();
        spawn_if_pending(async move {
            let may_match = scan.filter.pruning.row_groups(&scan.table, &file, counts).await?.into_iter().enumerate();
            let parts = may_match
                .filter(|(_, may_match)| *may_match)
                .map(move |(index, _)| Ok(Part::RowGroup(file.clone(), index)));
            Ok(stream::iter(parts))
        })
    });
    let parts = row_groups.buffered(READ_AHEAD).try_flatten().chain(stream::iter(in_logs).map(Ok));
    Ok(parts.try_filter(move |part| ready(is_shared(part.rows_before(), part.rows()))).boxed())
}

/// The parts that `task` owns. If `counts` is false, no rows are counted as skipped.
pub fn parts_of(scan: Arc<Scan>, task: ScanPartition, counts: bool) -> Parts {
    let parts = stream::once(parts(scan, counts && task.index == 0)).try_flatten();
    parts.try_filter(move |part| ready(task.owns(part))).boxed()
}

/// Deals `parts` round-robin to all `partitions`, and returns the share of `partition`.
pub fn dealt(parts: Parts, partition: usize, partitions: usize) -> Parts {
    let own = parts.enumerate().filter(move |(index, part)| ready(part.is_err() || index % partitions == partition));
    own.map(|(_, part)| part).boxed()
}

/// Takes parts from `queue`, which other partitions share. A partition that runs faster takes more of them.
pub fn taken(queue: Arc<tokio::sync::Mutex<Fuse<Parts>>>) -> Parts {
    let next = move |()| {
        let queue = queue.clone();
        spawn_if_pending(async move { Ok(queue.lock().await.try_next().await?.map(|part| (part, ()))) })
    };
    stream::try_unfold((), next).boxed()
}

/// Streams the matching rows of `parts`, for one of the scan's `partitions`.
pub async fn read(
    scan: Arc<Scan>,
    parts: Parts,
    partitions: usize,
    memory: MemoryReservation,
    wanted: Wanted,
) -> Result<impl Stream<Item = Result<Matches>>> {
    let replaced = scan.replaced(&memory).await?;
    let has_room = eddyline_memory::available() / partitions as u64 > READ_AHEAD_BYTES;
    let read_ahead = if scan.limit.is_none() && has_room { READ_AHEAD } else { 1 };
    let heaps = Arc::new(Mutex::new(GroupHeaps::new(memory.new_empty())));
    let read = move |part| read_part(scan.clone(), replaced.clone(), heaps.clone(), part, wanted);
    let batches = parts.map(read).map(spawn_if_pending).buffered(read_ahead);
    Ok(batches.try_filter(|matches| ready(matches.rows > 0)))
}

async fn read_part(
    scan: Arc<Scan>,
    replaced: Arc<RowsBySource>,
    heaps: Arc<Mutex<GroupHeaps>>,
    part: Result<Part>,
    wanted: Wanted,
) -> Result<Matches> {
    let (table, part) = (&scan.table, part?);
    let mut candidates = scan.filter.candidates(table, &part).await?;
    if let Some(threshold) = scan.threshold.get() {
        candidates = threshold.prune(table, &part, candidates).await?;
    }
    let mut rows = PartRows::new(table, &part, candidates);
    scan.filter.apply(table, &mut rows, &replaced, &scan.columns).await?;
    if let Some(threshold) = scan.threshold.get() {
        threshold.narrow(&mut rows).await?;
    }
    if let Some(per_group) = &scan.per_group {
        per_group.narrow(table, &mut rows, &heaps).await?;
    }
    if let Some(limit) = scan.limit {
        rows.keep(0..limit.min(rows.selection.count()));
    }
    // Yield now and then, so that the query can be cancelled even if every part is ruled out without any I/O.
    tokio::task::consume_budget().await;
    if let (Wanted::Extremes, Part::RowGroup(file, row_group)) = (wanted, &part)
        && rows.selection.count() == part.rows()
        && let Some(extremes) = extremes(&scan, file, *row_group).await?
    {
        return Ok(extremes);
    }
    Ok(Matches { columns: rows.encoded(&scan.columns).await?, rows: rows.selection.count() })
}

/// Two rows with each column's least and greatest value in a row group, taken from its zones. `None` if the zones do
/// not tell. The bounds of a text, for one, may be truncated.
async fn extremes(scan: &Scan, file: &OpenFile, row_group: usize) -> Result<Option<Matches>> {
    let mut columns = Vec::new();
    for (column, field) in scan.columns.iter().zip(scan.schema.fields()) {
        if *column == scan.table.row_id_column() || !field.data_type().is_primitive() || field.data_type().is_floating()
        {
            return Ok(None);
        }
        let zones = file.reader.row_group_zones(scan.table.column(*column)).await.map_err(external)?;
        let values = concat(&[&zones.min.slice(row_group, 1), &zones.max.slice(row_group, 1)])?;
        if values.null_count() > 0 {
            return Ok(None);
        }
        columns.push(values.into());
    }
    Ok(Some(Matches { columns, rows: 2 }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_read_that_nobody_polls_lets_go_of_what_it_holds() {
        let shared = Arc::new(tokio::sync::Mutex::new(()));
        let held = shared.clone().lock_owned().await;
        let mut parked = Box::pin(spawn_if_pending(async move {
            tokio::task::yield_now().await;
            drop(held);
            Ok(7)
        }));
        assert!((&mut parked).now_or_never().is_none());

        assert!(tokio::time::timeout(Duration::from_secs(60), shared.lock()).await.is_ok());
        assert_eq!(parked.await.unwrap(), 7);
    }
}
