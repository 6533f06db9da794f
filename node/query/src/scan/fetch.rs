//! The lazy half of a Top-N scan: the winners' other columns, fetched in one parallel pass.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};

use super::fetcher::{Fetcher, Origin};
use super::search::Search;
use super::winners::Keys;
use super::{Scan, Slot};
use crate::metrics::METRICS;

pub const BATCH_ROWS: usize = 2_048;

pub async fn top_n(
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    slot: Slot,
    memory: MemoryReservation,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let (table, bytes_before) = (&scan.table, scan.table.readers.meter.bytes());
    let mut search = Search::new(scan.clone(), keys.clone(), scan.replaced(&memory).await?, slot)?;
    let winners = search.run(&memory).await?.filter(|winners| winners.len() > keys.dropped);
    let Some(winners) = winners else { return Ok(stream::empty().boxed()) };
    let lazy: Arc<[usize]> = scan.columns.iter().copied().filter(|column| !search.early.contains(column)).collect();
    let rows = winners.len() - keys.dropped;
    let mut fetcher = Fetcher::new(vec![Origin { table: table.clone(), columns: lazy.clone() }], &memory);
    let fetched =
        fetcher.fetch(&winners.ids().slice(keys.dropped, if lazy.is_empty() { 0 } else { rows }), false).await?;
    let deferred = table.stored_bytes(&search.files, lazy.iter().copied());
    METRICS.lazy_saved_bytes.inc_by(deferred.saturating_sub(table.readers.meter.bytes() - bytes_before));

    let early = search.early;
    let batches = (0..rows).step_by(BATCH_ROWS).map(move |start| {
        let (_held, length) = (&memory, BATCH_ROWS.min(rows - start));
        let values = |column: &usize| match lazy.iter().position(|lazy| lazy == column) {
            Some(lazy) => fetched.column(lazy, start..start + length),
            None => Ok(winners
                .early(early.iter().take_while(|early| *early != column).count())
                .slice(keys.dropped + start, length)),
        };
        let columns = scan.columns.iter().map(values).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(length));
        Ok(RecordBatch::try_new_with_options(scan.schema.clone(), columns, &options)?)
    });
    Ok(stream::iter(batches).boxed())
}
