//! The lazy half of a Top-N: the winners' other columns, fetched in one parallel pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::interleave;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};

use super::Scan;
use super::part::Rows;
use super::search::{Search, in_parallel};
use super::winners::Keys;
use crate::metrics::METRICS;

const CONCURRENT_PARTS: usize = 32;
const BATCH_ROWS: usize = 2_048;

pub async fn top_n(
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    memory: MemoryReservation,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let bytes_before = scan.table.meter.bytes();
    let mut search = Search::new(scan.clone(), keys.clone())?;
    let Some(winners) = search.run(&memory).await? else { return Ok(stream::empty().boxed()) };
    let lazy: Arc<[usize]> = scan.columns.iter().copied().filter(|column| !search.early.contains(column)).collect();
    let lazy_schema = Arc::new(scan.table.schema.project(&lazy)?);

    // Each part is read once, for all its winners in their stored order.
    let mut by_part: BTreeMap<usize, Vec<(usize, usize)>> = BTreeMap::new();
    for (rank, (part, row)) in winners.places().skip(keys.dropped).enumerate() {
        by_part.entry(part).or_default().push((row, rank));
    }
    let mut places = vec![(0, 0); winners.len().saturating_sub(keys.dropped)];
    let mut reads = Vec::new();
    for (batch, (part, mut rows)) in by_part.into_iter().enumerate() {
        rows.sort_unstable();
        rows.iter().enumerate().for_each(|(position, (_, rank))| places[*rank] = (batch, position));
        let selection = rows.iter().map(|(row, _)| *row..row + 1).collect();
        let (table, part, lazy, schema) =
            (scan.table.clone(), search.parts[part].clone(), lazy.clone(), lazy_schema.clone());
        reads.push(in_parallel(async move { Rows::new(&table, &part, selection).batch(&lazy, &schema).await }));
    }
    let (mut reads, mut fetched) = (stream::iter(reads).buffered(CONCURRENT_PARTS), Vec::new());
    while let Some(batch) = reads.next().await.transpose()? {
        memory.try_grow(eddyline_storage::batch_bytes(&batch) as usize)?;
        fetched.push(batch);
    }
    let deferred =
        search.files.iter().flat_map(|file| lazy.iter().map(|column| file.stored_bytes(scan.table.column(*column))));
    METRICS.lazy_saved_bytes.inc_by(deferred.sum::<u64>().saturating_sub(scan.table.meter.bytes() - bytes_before));

    let early = search.early;
    let batches = (0..places.len()).step_by(BATCH_ROWS).map(move |start| {
        let (_held, places) = (&memory, &places[start..places.len().min(start + BATCH_ROWS)]);
        let values = |column: &usize| match lazy.iter().position(|lazy| lazy == column) {
            Some(lazy) => interleave(&fetched.iter().map(|batch| &**batch.column(lazy)).collect::<Vec<_>>(), places),
            None => {
                let position = early.iter().take_while(|early| *early != column).count();
                Ok(winners.early(position).slice(keys.dropped + start, places.len()))
            }
        };
        let columns = scan.columns.iter().map(values).collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(places.len()));
        Ok(RecordBatch::try_new_with_options(scan.schema.clone(), columns, &options)?)
    });
    Ok(stream::iter(batches).boxed())
}
