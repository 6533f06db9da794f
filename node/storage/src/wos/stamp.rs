//! What a table with a primary key records beside each row: whether it deletes, and when it arrived.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::is_not_null;
use eddyline_api::{Error, Result};

use super::Log;
use crate::Layout;
use crate::versions::with_tombstones;

/// Orders the rows of all this process's logs, and those of the servers that wrote a table before it.
#[derive(Default)]
pub struct Arrivals {
    tenure: AtomicU64,
    sequence: AtomicU64,
}

impl Log {
    /// `id` must be given out after every other server's streamlet of the table was sealed, and before this
    /// process writes to it.
    pub fn begin_tenure(&self, id: u64) {
        self.arrivals.tenure.fetch_max(id, SeqCst);
    }

    /// Turns a draft's batch into a block's.
    pub(super) fn stamp(&self, layout: &Layout, batch: RecordBatch) -> Result<RecordBatch> {
        let Some(key) = &layout.primary_key else { return Ok(batch) };
        let (deletes, values) =
            batch.columns().split_last().ok_or_else(|| Error::internal("a batch has no columns"))?;
        let (mut columns, deleted_at) =
            with_tombstones(layout, key, values, &is_not_null(deletes).map_err(Error::internal)?)?;
        columns.push(deleted_at);
        if key.order.iter().all(|column| *column > key.deleted_at) {
            let rows = batch.num_rows() as u64;
            let first = self.arrivals.sequence.fetch_add(rows, SeqCst);
            columns.push(Arc::new(UInt64Array::from_value(self.arrivals.tenure.load(SeqCst), rows as usize)));
            columns.push(Arc::new(UInt64Array::from_iter_values(first..first + rows)));
        }
        RecordBatch::try_new(layout.block_schema(), columns).map_err(Error::internal)
    }
}
