//! A running query: its result stream, deadline and statistics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use eddyline_api::wire::{QueryStats, SkippedRows};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_memory::Tracker;
use eddyline_storage::Meter;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::exec::memory::QueryMemory;
use crate::exec::table::{Layer, OpenTable};
use crate::expr::size::bytes;
use crate::failure::without_panic;
use crate::metrics::METRICS;

/// A running query. Dropping it cancels the query.
pub struct Execution {
    pub schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
    pub deadline: Deadline,
    meter: Arc<Meter>,
    pub(crate) memory: Arc<QueryMemory>,
    pub(crate) tables: Vec<Arc<OpenTable>>,
    /// Whether the plan was started. If so, dropping the execution counts the tables' annotations in the metrics. A
    /// plain EXPLAIN never starts its plan, and so is not counted.
    pub(crate) scans: bool,
}

impl Execution {
    /// Creates an execution with an empty result. The `with_*` methods set the real one.
    pub(crate) fn new(deadline: Deadline, meter: Arc<Meter>, memory: QueryMemory, tables: Vec<Arc<OpenTable>>) -> Self {
        let (schema, batches) = (Arc::new(Schema::empty()), stream::empty().boxed());
        Self { schema, batches, deadline, meter, memory: Arc::new(memory), tables, scans: false }
    }

    pub(crate) fn without_deadline(mut self) -> Self {
        (self.deadline.limit, self.deadline.tracker) = (None, None);
        self
    }

    pub(crate) fn with_stream(mut self, schema: SchemaRef, batches: BoxStream<'static, Result<RecordBatch>>) -> Self {
        (self.schema, self.batches) = (schema, batches);
        self
    }

    pub(crate) fn with_arrays<const N: usize>(self, columns: [(&str, ArrayRef); N]) -> Result<Self> {
        let batch = RecordBatch::try_from_iter(columns).map_err(Error::internal)?;
        Ok(self.with_stream(batch.schema(), stream::iter([Ok(batch)]).boxed()))
    }

    pub(crate) fn with_lines(self, column: &str, lines: Vec<String>) -> Result<Self> {
        self.with_arrays([(column, Arc::new(StringArray::from(lines)))])
    }

    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let Some(batch) = self.deadline.bound(without_panic(self.batches.try_next())).await?? else { return Ok(None) };
        self.memory.set_may_restart(false);
        // Encoding a batch for the client needs more memory than the batch itself. So for a huge batch, check that the
        // query has room for twice the batch's size.
        let size = bytes(batch.columns());
        if size > self.memory.step_bytes() {
            self.memory.tracker.claim(2 * size)?;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows())).with_match_field_names(false);
        RecordBatch::try_new_with_options(self.schema.clone(), batch.columns().to_vec(), &options)
            .map(Some)
            .map_err(Error::internal)
    }

    pub fn stats(&self) -> QueryStats {
        let sum = |figure: &dyn Fn(&OpenTable) -> u64| self.tables.iter().map(|table| figure(table)).sum();
        let skipped = |layer: Layer| sum(&|table| table.skipped_rows(layer));
        QueryStats {
            elapsed_ms: self.deadline.started.elapsed().as_micros() as f64 / 1_000.0,
            rows_read: self.meter.rows(),
            bytes_read: self.meter.bytes(),
            store_requests: self.meter.requests(),
            peak_memory_bytes: self.memory.tracker.peak(),
            skipped_rows: SkippedRows {
                file_zones: skipped(Layer::FileZones),
                row_group_zones: skipped(Layer::RowGroupZones),
                granule_zones: skipped(Layer::GranuleZones),
                bloom: skipped(Layer::Bloom),
                text_index: skipped(Layer::TextIndex),
                projection: skipped(Layer::Projection),
                condition_cache: skipped(Layer::ConditionCache),
                masks: skipped(Layer::Masks),
                prewhere: skipped(Layer::Prewhere),
                top_n: skipped(Layer::TopN),
            },
            lazy_bytes_read: sum(&|table| table.lazy_bytes().0),
            lazy_bytes_avoided: sum(&|table| table.lazy_bytes().1),
        }
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        METRICS.read_bytes.inc_by(self.meter.bytes());
        if self.scans {
            for table in &self.tables {
                table.annotations.count();
            }
        }
    }
}

/// Ends a query when it exceeds `max_execution_time`, or when it is cancelled through its tracker.
#[derive(Clone)]
pub struct Deadline {
    started: Instant,
    limit: Option<Duration>,
    tracker: Option<Arc<Tracker>>,
}

impl Deadline {
    /// If `seconds` is `None` or 0, there is no deadline.
    pub(crate) fn new(started: Instant, seconds: Option<u64>, tracker: &Arc<Tracker>) -> Self {
        Self {
            started,
            limit: seconds.filter(|seconds| *seconds > 0).map(Duration::from_secs),
            tracker: Some(tracker.clone()),
        }
    }

    /// Runs `work`, or drops it and fails once the deadline passes or the query is cancelled.
    pub async fn bound<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(tracker) = &self.tracker else { return self.in_time(work).await };
        tokio::select! {
            biased;
            reason = tracker.cancelled() => Err(reason),
            outcome = self.in_time(work) => outcome,
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(limit) = self.limit else { return Ok(work.await) };
        let outcome = match limit.checked_sub(self.started.elapsed()) {
            Some(left) => tokio::time::timeout(left, work).await.ok(),
            None => None,
        };
        outcome.ok_or_else(|| {
            let message =
                format!("the query ran for over {} s; raise max_execution_time or narrow it", limit.as_secs());
            Error::new(ErrorCode::QueryLimitExceeded, message)
        })
    }
}
