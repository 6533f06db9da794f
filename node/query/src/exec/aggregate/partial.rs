//! Runs one partition of a [`ScanAggregateExec`](super::ScanAggregateExec).

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use eddyline_storage::Encoded;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::Aggregation;
use super::call::{Call, evaluate};
use super::grouping::Groups;
use crate::exec::memory::QueryMemory;
use crate::exec::scan::expression::Expression;
use crate::exec::scan::plain::Matches;
use crate::expr::size::{bytes, widest_row};
use crate::failure::external;

/// The groups are returned and forgotten once there are this many, so that their hash table stays in the CPU's cache.
const MAX_GROUPS: usize = 400_000;
/// Grouping is judged after this many rows, and again at `TRIAL_GROUPS` groups. If it has merged few rows, the next
/// `BYPASS_FACTOR` times as many rows are passed on ungrouped.
const SAMPLE_ROWS: usize = 2_048;
const TRIAL_GROUPS: usize = 100_000;
const BYPASS_FACTOR: usize = 32;
/// How long a partition may work before it yields, to let other queries run and its own be cancelled.
const TIME_SLICE: Duration = Duration::from_millis(5);

pub struct PartialAggregate {
    aggregation: Arc<Aggregation>,
    /// `None` once the scan has ended.
    input: Option<BoxStream<'static, Result<Matches>>>,
    /// The rows of the scan's latest part that have not been aggregated yet, in slices that each fit in memory.
    slices: VecDeque<Matches>,
    state: State,
    output: VecDeque<RecordBatch>,
    memory: Arc<QueryMemory>,
    reservation: MemoryReservation,
    batch_rows: usize,
    has_sampled: bool,
}

enum State {
    /// There is no GROUP BY.
    Single(Vec<Box<dyn Accumulator>>),
    Grouped(Grouped),
}

struct Grouped {
    groups: Groups,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    /// The rows that `groups` stands for.
    rows: usize,
    /// How many further rows are each returned as a group of their own.
    rows_to_bypass: usize,
    /// Scratch space for the group of each row.
    numbers: Vec<usize>,
}

impl PartialAggregate {
    pub fn new(
        aggregation: Arc<Aggregation>,
        input: BoxStream<'static, Result<Matches>>,
        memory: Arc<QueryMemory>,
        reservation: MemoryReservation,
        batch_rows: usize,
    ) -> Result<Self> {
        let (keys, calls) = (Vec::from_iter(0..aggregation.keys.len()), aggregation.calls.iter());
        let state = match keys.is_empty() {
            true => State::Single(calls.map(|call| call.function.create_accumulator()).collect::<Result<_>>()?),
            false => State::Grouped(Grouped {
                groups: Groups::new(aggregation.schema.project(&keys)?.into())?,
                accumulators: calls.map(Call::groups_accumulator).collect::<Result<_>>()?,
                rows: 0,
                rows_to_bypass: 0,
                numbers: Vec::new(),
            }),
        };
        let (slices, output) = (VecDeque::new(), VecDeque::new());
        Ok(Self {
            aggregation,
            input: Some(input),
            slices,
            state,
            output,
            memory,
            reservation,
            batch_rows,
            has_sampled: false,
        })
    }

    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let mut since = Instant::now();
        loop {
            if let Some(batch) = self.output.pop_front() {
                return Ok(Some(batch));
            }
            let Some(input) = &mut self.input else { return Ok(None) };
            let columns = if let Some(slice) = self.slices.pop_front() {
                if since.elapsed() > TIME_SLICE {
                    tokio::task::yield_now().await;
                    since = Instant::now();
                }
                self.memory.tracker.check().map_err(external)?;
                self.add(slice)?
            } else if let Some(matches) = input.try_next().await? {
                self.slices = self.aggregation.slices(matches, self.memory.step_bytes());
                if !std::mem::replace(&mut self.has_sampled, true) && !self.aggregation.keys.is_empty() {
                    self.split_off_sample();
                }
                None
            } else {
                self.input = None;
                self.finish()?
            };
            if let Some(columns) = columns {
                let batch = RecordBatch::try_new(self.aggregation.schema.clone(), columns)?;
                let (rows, step) = (batch.num_rows(), self.batch_rows);
                self.output.extend((0..rows).step_by(step).map(|start| batch.slice(start, step.min(rows - start))));
            }
        }
    }

    fn split_off_sample(&mut self) {
        if let Some(first) = self.slices.pop_front_if(|first| first.rows > SAMPLE_ROWS) {
            self.slices.push_front(first.slice(SAMPLE_ROWS..first.rows));
            self.slices.push_front(first.slice(0..SAMPLE_ROWS));
        }
    }

    /// Aggregates some rows. Returns the output columns of any groups that must be passed on now.
    fn add(&mut self, mut input: Matches) -> Result<Option<Vec<ArrayRef>>> {
        let (Aggregation { projections, keys, calls, .. }, step_bytes) = (&*self.aggregation, self.memory.step_bytes());
        // A slice costs more than `step_bytes` only if it is a single, very wide row.
        let cost = self.aggregation.row_cost(&input) * input.rows as u64;
        let _claim = self.memory.tracker.claim(if cost > step_bytes { cost } else { 0 }).map_err(external)?;
        for projection in projections {
            input.columns = evaluate(projection, &input)?;
        }
        match &mut self.state {
            State::Single(accumulators) => {
                for (call, accumulator) in calls.iter().zip(&mut *accumulators) {
                    accumulator.update_batch(&call.filtered_arguments(&input)?)?;
                }
                self.reservation.try_resize(accumulators.iter().map(|accumulator| accumulator.size()).sum())?;
                Ok(None)
            }
            State::Grouped(grouped) if grouped.rows_to_bypass > 0 => {
                grouped.rows_to_bypass = grouped.rows_to_bypass.saturating_sub(input.rows);
                grouped.bypass(&evaluate(keys, &input)?, calls, &input).map(Some)
            }
            State::Grouped(grouped) => {
                grouped.add(&evaluate(keys, &input)?, calls, &input)?;
                let bytes = grouped.memory_bytes();
                let has_room = bytes as u64 <= step_bytes && self.reservation.try_resize(bytes).is_ok();
                let (groups, rows) = (grouped.groups.count(), grouped.rows);
                let is_futile = match rows {
                    SAMPLE_ROWS => 100 * groups > 98 * rows,
                    _ => (groups >= TRIAL_GROUPS || !has_room) && 2 * groups > rows,
                };
                if has_room && groups < MAX_GROUPS && !is_futile {
                    return Ok(None);
                }
                self.reservation.free();
                grouped.rows_to_bypass = if is_futile { BYPASS_FACTOR * rows } else { 0 };
                grouped.take(calls).map(Some)
            }
        }
    }

    fn finish(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        self.reservation.free();
        match &mut self.state {
            State::Single(accumulators) => {
                let states = accumulators.drain(..).map(|mut accumulator| accumulator.state());
                let states = states.collect::<Result<Vec<_>>>()?;
                states.iter().flatten().map(|state| state.to_array()).collect::<Result<_>>().map(Some)
            }
            State::Grouped(grouped) => (grouped.rows > 0).then(|| grouped.take(&self.aggregation.calls)).transpose(),
        }
    }
}

impl Grouped {
    fn add(&mut self, keys: &[Encoded], calls: &[Call], input: &Matches) -> Result<()> {
        self.groups.find(keys, &mut self.numbers)?;
        self.rows += input.rows;
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators) {
            let (arguments, kept) = call.evaluate(input)?;
            accumulator.update_batch(&arguments, &self.numbers, kept.as_ref(), self.groups.count())?;
        }
        Ok(())
    }

    fn bypass(&self, keys: &[Encoded], calls: &[Call], input: &Matches) -> Result<Vec<ArrayRef>> {
        let mut columns = keys.iter().map(Encoded::detached).collect::<Result<Vec<_>, _>>()?;
        for (call, accumulator) in calls.iter().zip(&self.accumulators) {
            let (arguments, kept) = call.evaluate(input)?;
            columns.extend(accumulator.convert_to_state(&arguments, kept.as_ref())?);
        }
        Ok(columns)
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.accumulators.iter().map(|accumulator| accumulator.size()).sum::<usize>()
    }

    /// Returns the output columns of all groups, and starts over with none.
    fn take(&mut self, calls: &[Call]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.groups.take()?;
        for (call, accumulator) in calls.iter().zip(&mut self.accumulators) {
            columns.extend(std::mem::replace(accumulator, call.groups_accumulator()?).state(EmitTo::All)?);
        }
        self.rows = 0;
        Ok(columns)
    }
}

impl Aggregation {
    /// An estimate of the most memory that one of the `input` rows needs at a time while it is aggregated.
    fn row_cost(&self, input: &Matches) -> u64 {
        let column_bytes = |column: &Encoded| match column.keys {
            Some(_) => widest_row([&column.values]),
            None => bytes([&column.values]) / input.rows as u64,
        };
        let width: u64 = input.columns.iter().map(column_bytes).sum();
        let cost = |expressions: &[Expression]| -> u64 {
            expressions.iter().map(|it| it.growth.per_row + it.growth.copies * width.min(it.width_bound())).sum()
        };
        // The calls run one after another, and each frees its arguments before the next one starts.
        let calls = self.calls.iter().map(|call| cost(&call.arguments) + cost(call.filter.as_slice()));
        self.projections.iter().map(|it| cost(it)).sum::<u64>() + cost(&self.keys) + calls.max().unwrap_or(0)
    }

    /// Cuts `input` into slices that each need about `step_bytes` of memory at most.
    fn slices(&self, input: Matches, step_bytes: u64) -> VecDeque<Matches> {
        let step = (step_bytes / self.row_cost(&input).max(1)).max(1) as usize;
        (0..input.rows).step_by(step).map(|start| input.slice(start..input.rows.min(start + step))).collect()
    }
}
