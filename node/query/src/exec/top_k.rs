//! The scan for `ORDER BY … LIMIT k`, with lazy materialization.
//!
//! A *region* is a file, a row group, a granule or a few log blocks. Its *bound* is the best [sort key](keys) that its
//! zones allow. Logs have no zones, so they are always visited.
//!
//! [`search`] visits [regions](region) best bound first. It reads only the *early* columns, those of the filter and the
//! sort keys, and offers the matching rows to a [`heap`] as *candidates*.
//!
//! Once the heap holds k rows, the worst of their keys is the *threshold*. Regions whose bound cannot beat the
//! threshold are never read. Finally, the remaining columns are fetched for the k rows.

mod heap;
pub mod keys;
mod region;
mod search;
mod versions;

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};

use super::fetch::{Fetcher, Origin, batch_rows};
use super::scan::Scan;
use super::table::part::ScanPartition;
use crate::metrics::METRICS;
use keys::SortKeys;
use region::Goal;
use versions::Attempt;

/// Returns this partition's top rows, in order.
pub async fn scan(
    scan: Arc<Scan>,
    keys: Arc<SortKeys>,
    partition: ScanPartition,
    memory: MemoryReservation,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let (table, bytes_before) = (&scan.table, scan.table.readers.meter.bytes());
    let needed: Vec<_> = keys.columns().chain(scan.filter.columns()).chain([table.row_id_column()]).collect();
    let early = scan.columns.iter().copied().filter(|column| !keys.is_lazy || needed.contains(column)).collect();
    let goal = Goal { scan: scan.clone(), wanted: keys.wanted, keys: keys.clone(), early, partition };
    let top_rows = match versions::search_then_compare(&goal, &memory).await? {
        Attempt::Found(top_rows) => top_rows,
        Attempt::GaveUp => goal.clone().search(scan.replaced(&memory).await?, &memory).await?,
    };
    let top_rows = top_rows.filter(|top_rows| top_rows.len() > keys.dropped);
    let Some(top_rows) = top_rows else { return Ok(stream::empty().boxed()) };
    let lazy: Arc<[usize]> = scan.columns.iter().copied().filter(|column| !goal.early.contains(column)).collect();
    let rows = top_rows.len() - keys.dropped;
    let mut fetcher = Fetcher::new(vec![Origin { table: table.clone(), columns: lazy.clone() }], &memory);
    let bytes_before_fetch = table.readers.meter.bytes();
    let fetched =
        fetcher.fetch(&top_rows.ids().slice(keys.dropped, if lazy.is_empty() { 0 } else { rows }), false).await?;
    let deferred = table.stored_bytes(lazy.iter().copied())?;
    table.count_lazy_fetch(table.readers.meter.bytes() - bytes_before_fetch, deferred);
    METRICS.lazy_saved_bytes.inc_by(deferred.saturating_sub(table.readers.meter.bytes() - bytes_before));

    let (early, step) = (goal.early, batch_rows(fetched.widest_row()));
    let batches = (0..rows).step_by(step).map(move |start| {
        let (_held, length) = (&memory, step.min(rows - start));
        let values = |column: &usize| match lazy.iter().position(|lazy| lazy == column) {
            Some(lazy) => fetched.column(lazy, start..start + length),
            None => Ok(top_rows
                .early(early.iter().take_while(|early| *early != column).count())
                .slice(keys.dropped + start, length)),
        };
        let columns = scan.columns.iter().map(values).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(length));
        Ok(RecordBatch::try_new_with_options(scan.schema.clone(), columns, &options)?)
    });
    Ok(stream::iter(batches).boxed())
}
