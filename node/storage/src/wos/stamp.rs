//! Adds the hidden columns of a table with a primary key to new rows: a tombstone's `deleted_at`, the arrival
//! order, and which values a patch sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use arrow::array::{AsArray, BooleanArray, RecordBatch, UInt64Array};
use eddyline_api::{Error, Result};

use super::Log;
use crate::Layout;
use crate::versions::{patch, with_tombstones};

/// The counters that order rows by arrival, as `(writer_epoch, sequence)`. The epoch puts this process's rows after
/// those of the table's earlier writers. The sequence orders the rows across all of this process's logs.
#[derive(Default)]
pub struct Arrivals {
    writer_epoch: AtomicU64,
    sequence: AtomicU64,
}

impl Log {
    /// Raises the writer epoch to `id`. Each new row stores the epoch, which orders it after the rows of earlier
    /// writers.
    ///
    /// Call this before writing to a table that has one writer at a time. Allocate `id` from the catalog only after the
    /// earlier writers' streamlets are sealed, so that it is above all their epochs.
    pub fn begin_writer_epoch(&self, id: u64) {
        self.arrivals.writer_epoch.fetch_max(id, SeqCst);
    }

    /// Adds the hidden columns to a draft's batch: turns deletes into tombstones and, if there is no version column,
    /// adds the arrival order. Without a primary key, returns the batch unchanged.
    pub(super) fn stamp(&self, layout: &Layout, batch: RecordBatch) -> Result<RecordBatch> {
        let Some(key) = &layout.primary_key else { return Ok(batch) };
        let (changes, values) =
            batch.columns().split_last().ok_or_else(|| Error::internal("a batch has no columns"))?;
        let changes = changes.as_string::<i32>();
        let deletes = BooleanArray::from_iter(changes.iter().map(|change| change == Some("delete")));
        let (mut columns, deleted_at) = with_tombstones(layout, key, values, &deletes)?;
        columns.push(deleted_at);
        if key.order.iter().all(|column| *column > key.deleted_at) {
            let rows = batch.num_rows() as u64;
            let first = self.arrivals.sequence.fetch_add(rows, SeqCst);
            columns.push(Arc::new(UInt64Array::from_value(self.arrivals.writer_epoch.load(SeqCst), rows as usize)));
            columns.push(Arc::new(UInt64Array::from_iter_values(first..first + rows)));
        }
        columns.push(patch::of_changes(layout, changes)?);
        RecordBatch::try_new(layout.block_schema(), columns).map_err(Error::internal)
    }
}
