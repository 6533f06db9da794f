//! A scan of all matching rows.

use std::future::ready;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::versions::RowsBySource;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::leaders::Leaders;
use super::part::{Part, Rows};
use super::search::in_parallel;
use super::{Scan, Slot};

/// Parts that one partition reads at a time, to overlap the store's latency with decoding.
const READ_AHEAD: usize = 3;

/// Leaves `work` to a task of its own once it has to wait. Nobody polls what is read ahead while the consumer is slow,
/// and other readers may be waiting for what it has begun to load into a cache, or for its turn at the store.
async fn unattended<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let mut work = Box::pin(work);
    match futures::future::poll_immediate(&mut work).await {
        Some(outcome) => outcome,
        None => in_parallel(work).await,
    }
}

/// The parts that may hold a matching row, in their stored order. `counts` says whether the others count as skipped.
pub async fn parts(scan: Arc<Scan>, counts: bool) -> Result<BoxStream<'static, Result<Part>>> {
    let share = scan.table.share.clone().unwrap_or(0..u64::MAX);
    let is_shared = move |first: u64, rows: usize| first < share.end && share.start < first + rows as u64;
    let (mut files, in_logs) =
        (scan.filter.pruning.files(&scan.table, counts)?, scan.table.log_parts().await?.to_vec());
    files.retain(|file| is_shared(file.rows_before, file.rows()));
    let row_groups = stream::iter(files).map(move |file| {
        let scan = scan.clone();
        unattended(async move {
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

/// The batches of one partition. Partitions take turns at the slot's parts. `schema` is the scan's, but may ask for
/// text as views.
pub async fn read(
    scan: Arc<Scan>,
    schema: SchemaRef,
    slot: Slot,
    partition: usize,
    partitions: usize,
    memory: MemoryReservation,
) -> Result<impl Stream<Item = Result<RecordBatch>>> {
    let replaced = scan.replaced(&memory).await?;
    // Every partition prunes the same files and row groups, so only one counts them.
    let parts = parts(scan.clone(), partition == 0).await?.try_filter(move |part| ready(slot.owns(part))).enumerate();
    let own = parts.filter(move |(turn, part)| ready(part.is_err() || turn % partitions == partition));
    let read_ahead = if scan.limit.is_some() { 1 } else { READ_AHEAD };
    let leaders = Arc::new(Mutex::new(Leaders::new(memory.new_empty())));
    let read = move |(_, part)| read_part(scan.clone(), schema.clone(), replaced.clone(), leaders.clone(), part);
    let batches = own.map(read).map(unattended).buffered(read_ahead);
    Ok(batches.try_filter(|batch| ready(batch.num_rows() > 0)))
}

async fn read_part(
    scan: Arc<Scan>,
    schema: SchemaRef,
    replaced: Arc<RowsBySource>,
    leaders: Arc<Mutex<Leaders>>,
    part: Result<Part>,
) -> Result<RecordBatch> {
    let (table, part) = (&scan.table, part?);
    let mut candidates = scan.filter.candidates(table, &part).await?;
    if let Some(threshold) = scan.threshold.get() {
        candidates = threshold.prune(table, &part, candidates).await?;
    }
    let mut rows = Rows::new(table, &part, candidates);
    scan.filter.apply(table, &mut rows, &replaced, &scan.columns).await?;
    if let Some(threshold) = scan.threshold.get() {
        threshold.narrow(&mut rows).await?;
    }
    if let Some(ranking) = &scan.ranking {
        ranking.narrow(table, &mut rows, &leaders).await?;
    }
    if let Some(limit) = scan.limit {
        rows.keep(0..limit.min(rows.selection.count()));
    }
    // A part that matches nothing may take no wait at all, and a query must stay open to cancellation.
    tokio::task::consume_budget().await;
    rows.batch(&scan.columns, &schema).await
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
        let mut parked = Box::pin(unattended(async move {
            tokio::task::yield_now().await;
            drop(held);
            Ok(7)
        }));
        assert!((&mut parked).now_or_never().is_none());

        assert!(tokio::time::timeout(Duration::from_secs(60), shared.lock()).await.is_ok());
        assert_eq!(parked.await.unwrap(), 7);
    }
}
