//! A scan of all matching rows.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use datafusion::error::Result;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::Scan;
use super::part::{Part, Rows};

/// Parts that one partition reads at a time, to overlap the store's latency with decoding.
const READ_AHEAD: usize = 3;

/// The batches of one partition. Partitions take turns at the table's parts.
pub async fn read(
    scan: Arc<Scan>,
    partition: usize,
    partitions: usize,
) -> Result<impl Stream<Item = Result<RecordBatch>>> {
    // Every partition prunes the same files and row groups, so only one counts them.
    let counts = partition == 0;
    let (files, blocks) = (scan.filter.files(&scan.table, counts)?, Part::of_blocks(scan.table.blocks().await?));
    let pruning = scan.clone();
    let row_groups = stream::iter(files).map(move |file| {
        let scan = pruning.clone();
        async move {
            let may_match = scan.filter.row_groups(&scan.table, &file, counts).await?.into_iter().enumerate();
            let parts = may_match
                .filter(|(_, may_match)| *may_match)
                .map(move |(index, _)| Ok(Part::RowGroup(file.clone(), index)));
            Result::<_>::Ok(stream::iter(parts))
        }
    });
    let parts = row_groups.buffered(READ_AHEAD).try_flatten().chain(stream::iter(blocks).map(Ok));
    let own = parts
        .enumerate()
        .filter(move |(turn, part)| std::future::ready(part.is_err() || turn % partitions == partition));
    let read_ahead = if scan.limit.is_some() { 1 } else { READ_AHEAD };
    let batches = own.map(move |(_, part)| read_part(scan.clone(), part)).buffered(read_ahead);
    Ok(batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0)))
}

async fn read_part(scan: Arc<Scan>, part: Result<Part>) -> Result<RecordBatch> {
    let (table, part) = (&scan.table, part?);
    let mut rows = Rows::new(table, &part, scan.filter.candidates(table, &part).await?);
    scan.filter.apply(table, &mut rows, &scan.columns).await?;
    if let Some(limit) = scan.limit {
        rows.retain(&BooleanArray::from_iter((0..rows.selection.count()).map(|row| row < limit)))?;
    }
    // A part that matches nothing may take no wait at all, and a query must stay open to cancellation.
    tokio::task::consume_budget().await;
    rows.batch(&scan.columns, &scan.schema).await
}
