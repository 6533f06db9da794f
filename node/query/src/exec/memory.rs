//! One query's memory, as DataFusion's operators see it.
//!
//! A query's [`Tracker`] measures and limits the memory that it really holds. Operators also *reserve* the memory that
//! they mean to keep. This pool grants or refuses those reservations, mainly so that a refusal makes an operator spill.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::resources_err;
use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use eddyline_memory::{Tracker, carry, carry_blocking};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;

/// What a query may hold beyond `max_memory_usage`, for the batches on their way between operators. One scan alone can
/// have several row groups in flight.
const IN_FLIGHT_BYTES: u64 = 64 << 20;
/// Limits the operators that can spill: together they may hold `Tracker::fair_share() / SPILL_DIVISOR` bytes. The rest
/// of the share stays free, because an operator needs extra memory to sort and copy its rows as it spills.
const SPILL_DIVISOR: u64 = 3;
/// The size up to which memory is treated as negligible. A request this small is not checked against the free memory.
/// An operator that holds this little is never made to spill, and does not reduce the other operators' shares.
const SMALL_BYTES: usize = 256 << 10;
/// The memory that a query should have for each partition that it runs in parallel.
const PARTITION_BYTES: u64 = 64 << 20;
const MAX_STEP_BYTES: u64 = 64 << 20;
const MAX_BUFFER_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub struct QueryMemory {
    pub tracker: Arc<Tracker>,
    /// The setting `max_memory_usage`, in bytes.
    limit: usize,
    /// The bytes that the query can expect to get, as estimated when it began.
    expected: u64,
    may_spill: bool,
    may_restart: AtomicBool,
    reserved: Mutex<Reserved>,
}

#[derive(Debug, Default)]
struct Reserved {
    /// The bytes reserved by each operator that can spill, keyed by its consumer id.
    spillable: HashMap<usize, usize>,
    fixed: usize,
}

impl QueryMemory {
    pub fn new(tracker: Arc<Tracker>, limit: Option<u64>, may_spill: bool) -> Self {
        let limit = limit.unwrap_or(u64::MAX);
        tracker.set_limit(limit.saturating_add(IN_FLIGHT_BYTES));
        Self {
            // Dividing the memory equally among all running queries is too pessimistic, since most of them are small
            // and end soon. So expect at least an eighth of what this query could hold on an idle node.
            expected: tracker.equal_share().max(tracker.ceiling() / 8),
            tracker,
            limit: usize::try_from(limit).unwrap_or(usize::MAX),
            may_spill,
            may_restart: false.into(),
            reserved: Mutex::default(),
        }
    }

    pub fn of(context: &TaskContext) -> Option<Arc<Self>> {
        (context.memory_pool().clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn may_spill(&self) -> bool {
        self.may_spill
    }

    /// How many partitions the query has memory for, which can be 0.
    pub fn partitions(&self) -> usize {
        (self.expected / PARTITION_BYTES) as usize
    }

    /// The most that an operator should allocate for one batch.
    pub fn step_bytes(&self) -> u64 {
        (self.expected / 16).clamp(1 << 20, MAX_STEP_BYTES)
    }

    /// The most that an operator should hold only to be faster, in all its partitions together.
    pub fn buffer_bytes(&self) -> usize {
        let usable = self.expected.min(self.tracker.fair_share()).min(self.limit as u64);
        (usable / 8).min(MAX_BUFFER_BYTES) as usize
    }

    /// Whether the query can still be run again from its start. It cannot once it has returned a batch.
    pub fn may_restart(&self) -> bool {
        self.may_restart.load(Relaxed)
    }

    pub fn set_may_restart(&self, may_restart: bool) {
        self.may_restart.store(may_restart, Relaxed);
    }

    fn can_spill(&self, reservation: &MemoryReservation) -> bool {
        self.may_spill && reservation.consumer().can_spill()
    }

    fn change(&self, reservation: &MemoryReservation, change: impl FnOnce(usize) -> usize) {
        let (mut reserved, id) = (self.reserved.lock(), reservation.consumer().id());
        if !self.can_spill(reservation) {
            reserved.fixed = change(reserved.fixed);
        } else if let bytes @ 1.. = change(reserved.spillable.remove(&id).unwrap_or(0)) {
            reserved.spillable.insert(id, bytes);
        }
    }

    /// The bytes that one operator may hold before it must spill.
    fn spill_share(&self) -> usize {
        let holders = self.reserved.lock().spillable.values().filter(|bytes| **bytes > SMALL_BYTES).count();
        ((self.tracker.fair_share() / SPILL_DIVISOR) as usize).min(self.limit) / holders.max(1)
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.reserved())
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.change(reservation, |held| held + bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.change(reservation, |held| held - bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let (held, fixed) = (reservation.size(), self.reserved.lock().fixed);
        if !self.can_spill(reservation) && fixed.saturating_add(bytes) > self.limit {
            return resources_err!("it holds {fixed} of {} bytes and asks for {bytes} more", self.limit);
        }
        // Refuse an operator that would exceed its share, so that it spills. Make an exception if it holds nothing: it
        // then has nothing to spill, and a refusal would only fail the query.
        if self.can_spill(reservation) && held > 0 && held + bytes > SMALL_BYTES && held + bytes > self.spill_share() {
            return resources_err!("an operator holds {held} bytes, which is its share, and asks for {bytes} more");
        }
        if bytes > SMALL_BYTES && bytes as u64 > self.tracker.available() {
            return resources_err!("it holds {} bytes, and has no room for {bytes} more", self.tracker.bytes());
        }
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        let reserved = self.reserved.lock();
        reserved.fixed + reserved.spillable.values().sum::<usize>()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit.min(self.tracker.ceiling() as usize))
    }
}

/// Makes the memory of each task that DataFusion spawns count toward the query that spawned it.
pub fn track_spawned_tasks() {
    type Output = Box<dyn Any + Send>;
    struct Carrier;
    impl JoinSetTracer for Carrier {
        fn trace_future(&self, work: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
            carry(work).boxed()
        }

        fn trace_block(&self, work: Box<dyn FnOnce() -> Output + Send>) -> Box<dyn FnOnce() -> Output + Send> {
            Box::new(carry_blocking(work))
        }
    }
    // This fails only if another engine in this process has already set the same tracer.
    _ = set_join_set_tracer(&Carrier);
}
