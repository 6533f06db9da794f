//! Runs the final phase of a large `GROUP BY` one hash bucket at a time.
//!
//! One hash table with millions of groups misses the CPU's cache on nearly every row. So the rows are first scattered
//! into buckets by the hash of their keys, and DataFusion's aggregate then runs once per bucket, with a small table.
//!
//! This holds all the input in memory. If that takes too much, the aggregate runs once over everything, and can spill.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::memory::QueryMemory;
use super::table::OpenTable;
use super::wrapped::{PlanNode, wrap};
use crate::expr::size::bytes;

const SETTING: &str = "group_by_two_level_threshold";
const BUCKET_BITS: u32 = 5;
/// Differs from the seeds of DataFusion's repartitioning and hash tables, whose hashes must stay evenly spread within a
/// bucket.
const SEED: u64 = 0x9E37_79B9_7F4A_7C15;

type Batches = BoxStream<'static, Result<RecordBatch>>;

pub struct TwoLevel {
    /// The input's first `keys` columns are the keys of the groups.
    keys: usize,
    /// A partition with fewer rows than this is not scattered.
    threshold: usize,
    /// The table whose annotations record what happened.
    table: Arc<OpenTable>,
    /// By partition, the rows that the aggregate gets in place of its input when it is next executed.
    substitutes: Mutex<HashMap<usize, SendableRecordBatchStream>>,
}

impl TwoLevel {
    pub fn new(keys: usize, threshold: usize, table: Arc<OpenTable>) -> Arc<Self> {
        Arc::new(Self { keys, threshold, table, substitutes: Mutex::default() })
    }

    /// Wraps the aggregate's input, so that the aggregate can be run on other rows.
    pub fn wrap_input(self: Arc<Self>, input: PlanNode) -> PlanNode {
        wrap(input, move |input, partition, context| {
            let substitute = self.substitutes.lock().remove(&partition);
            substitute.map_or_else(|| input.execute(partition, context), Ok)
        })
    }

    /// Wraps a final aggregate whose input has been through [`Self::wrap_input`].
    pub fn wrap_aggregate(self: Arc<Self>, aggregate: PlanNode) -> PlanNode {
        wrap(aggregate, move |aggregate, partition, context| {
            self.clone().execute(aggregate.clone(), partition, context)
        })
    }

    fn execute(
        self: Arc<Self>,
        aggregate: PlanNode,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let partitions = aggregate.output_partitioning().partition_count();
        let room = QueryMemory::of(&context).map_or(0, |memory| memory.buffer_bytes()) / partitions;
        let reservation = MemoryConsumer::new("TwoLevel").register(context.memory_pool());
        let input = aggregate.children()[0].execute(partition, context.clone())?;
        let (schema, input_schema, this) = (aggregate.schema(), input.schema(), self.clone());
        let runs = stream::once(self.split(input, room, reservation));
        let run = move |rows: Batches| {
            let rows = Box::pin(RecordBatchStreamAdapter::new(input_schema.clone(), rows));
            this.substitutes.lock().insert(partition, rows);
            std::future::ready(aggregate.execute(partition, context.clone()))
        };
        let runs = runs.map_ok(|runs| stream::iter(runs).map(Result::<_>::Ok)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, runs.and_then(run).try_flatten())))
    }

    /// Divides `input` into streams that share no key. Holds at most `room` bytes of it.
    async fn split(
        self: Arc<Self>,
        mut input: SendableRecordBatchStream,
        room: usize,
        reservation: MemoryReservation,
    ) -> Result<Vec<Batches>> {
        let (mut buckets, mut pending, mut pending_rows) = (Vec::<Vec<_>>::new(), Vec::new(), 0);
        while let Some(batch) = input.try_next().await? {
            let size = bytes(batch.columns()) as usize;
            pending_rows += batch.num_rows();
            pending.push(batch);
            if reservation.size() + size > room || reservation.try_grow(size).is_err() {
                self.table.annotations.add_once(SETTING, "too_large", String::new());
                let held = released_as_read(buckets.into_iter().flatten().chain(pending).collect(), reservation);
                return Ok(vec![held.chain(input).boxed()]);
            }
            if pending_rows >= self.threshold {
                self.scatter(&take(&mut pending), &mut buckets)?;
                pending_rows = 0;
            }
        }
        if buckets.is_empty() {
            return Ok(vec![released_as_read(pending, reservation)]);
        }
        self.scatter(&pending, &mut buckets)?;
        self.table.annotations.add_once(SETTING, "used", String::new());
        let stream_of = |bucket: Vec<RecordBatch>| {
            let size: u64 = bucket.iter().map(|batch| bytes(batch.columns())).sum();
            released_as_read(bucket, reservation.split(reservation.size().min(size as usize)))
        };
        Ok(buckets.into_iter().filter(|bucket| !bucket.is_empty()).map(stream_of).collect())
    }

    /// Copies each row to its bucket. The rows of a group keep their order.
    fn scatter(&self, batches: &[RecordBatch], buckets: &mut Vec<Vec<RecordBatch>>) -> Result<()> {
        buckets.resize(1 << BUCKET_BITS, Vec::new());
        let even_share = batches.iter().map(RecordBatch::num_rows).sum::<usize>() / buckets.len();
        let mut positions = Vec::from_iter(buckets.iter().map(|_| Vec::with_capacity(even_share + even_share / 8)));
        for (number, batch) in batches.iter().enumerate() {
            let mut hashes = vec![0; batch.num_rows()];
            create_hashes(&batch.columns()[..self.keys], &RandomState::with_seed(SEED), &mut hashes)?;
            for (row, hash) in hashes.into_iter().enumerate() {
                positions[(hash >> (u64::BITS - BUCKET_BITS)) as usize].push((number, row));
            }
        }
        let batches = Vec::from_iter(batches);
        for (bucket, positions) in buckets.iter_mut().zip(positions).filter(|(_, positions)| !positions.is_empty()) {
            bucket.push(interleave_record_batch(&batches, &positions)?);
        }
        Ok(())
    }
}

/// Streams `batches`, and gives each one's memory back to the pool as it goes.
fn released_as_read(batches: Vec<RecordBatch>, reservation: MemoryReservation) -> Batches {
    let release = move |batch: RecordBatch| {
        reservation.shrink(reservation.size().min(bytes(batch.columns()) as usize));
        Ok(batch)
    };
    stream::iter(batches).map(release).boxed()
}
