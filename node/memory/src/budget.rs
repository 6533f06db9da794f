//! Divides a node's memory, and decides which query to cancel when there is too little.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use eddyline_api::{Error, ErrorCode};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::allocator::Counter;
use crate::metrics::METRICS;

/// The memory that an idle node uses.
const IDLE_BYTES: u64 = 24 << 20;

/// A node's memory limits, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// All that the node may use, such as its container's limit.
    pub total: u64,
    /// `appends` limits the memory of all appends together, and `queries` limits the memory of all queries together.
    /// While the node is short of memory, it applies lower limits than these.
    pub appends: u64,
    pub queries: u64,
    /// Set aside for the caches.
    pub caches: u64,
}

impl Limits {
    /// The memory that appends, queries and jobs share. It excludes the caches, `IDLE_BYTES`, and 15% of `total` for
    /// stacks, connections and the free memory that the allocator keeps.
    pub(crate) fn shared(&self) -> u64 {
        (self.total / 100 * 85).saturating_sub(IDLE_BYTES + self.caches)
    }

    /// The memory that queries may always use together, however much appends and jobs hold.
    pub(crate) fn least_allowance(&self) -> u64 {
        (self.total / 8).min(self.queries)
    }

    /// The memory that all queries may use together while appends and jobs hold `others` bytes. It is half of
    /// `shared() - others`, but at least `least_allowance()` and at most `queries`. The other half is kept free because
    /// a query's memory can double between two checks, as when a hash table grows or batches are concatenated.
    pub(crate) fn allowance(&self, others: u64) -> u64 {
        (self.shared().saturating_sub(others) / 2).clamp(self.least_allowance(), self.queries)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Work {
    Query,
    Job,
}

/// What the budget knows of one query or job.
#[derive(Debug)]
pub(crate) struct Account {
    pub work: Work,
    pub counter: Counter,
    pub failure: std::sync::OnceLock<Error>,
    pub cancelled: CancellationToken,
}

impl Account {
    /// Cancels the work. If it is already cancelled, the earlier reason is kept.
    pub fn cancel(&self, reason: Error) {
        self.failure.get_or_init(|| reason);
        self.cancelled.cancel();
    }
}

/// The memory that queries and jobs hold at one moment, in bytes. `allowance` is the most that all queries may hold.
#[derive(Default)]
pub(crate) struct Usage {
    pub allowance: u64,
    pub jobs: u64,
    /// `running` is the bytes held by the queries that are not cancelled. `leaving` is the bytes that cancelled queries
    /// have yet to free.
    pub running: u64,
    pub leaving: u64,
    /// `queries` counts the running queries. `large_queries` counts those of them that hold more than `allowance / 64`.
    pub queries: u64,
    pub large_queries: u64,
}

#[derive(Debug)]
pub struct Budget {
    pub(crate) limits: Limits,
    pub(crate) accounts: Mutex<Vec<Arc<Account>>>,
    pub(crate) appends: AtomicU64,
    /// The sum of the live [`Claim`](crate::Claim)s.
    pub(crate) claimed: AtomicU64,
    /// Set while the watchdog finds the process close to its limit.
    pub(crate) is_strained: AtomicBool,
}

impl Budget {
    pub fn new(limits: Limits) -> Arc<Self> {
        LazyLock::force(&METRICS).limit_bytes.set(limits.total.cast_signed());
        Arc::new(Self {
            limits,
            accounts: Mutex::default(),
            appends: 0.into(),
            claimed: 0.into(),
            is_strained: false.into(),
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn usage(&self) -> Usage {
        let (accounts, mut usage) = (self.accounts.lock(), Usage::default());
        let of = |work| accounts.iter().filter(move |account| account.work == work);
        usage.jobs = of(Work::Job).map(|job| job.counter.bytes()).sum();
        usage.allowance = self.limits.allowance(usage.jobs + self.appends.load(Relaxed));
        for query in of(Work::Query) {
            let bytes = query.counter.bytes();
            if query.failure.get().is_some() {
                usage.leaving += bytes;
            } else {
                usage.running += bytes;
                usage.queries += 1;
                usage.large_queries += u64::from(bytes > usage.allowance / 64);
            }
        }
        usage
    }

    /// Cancels the largest query if the running queries together hold more than `Limits::allowance`.
    pub(crate) fn enforce(&self) -> Usage {
        let usage = self.usage();
        if usage.running > usage.allowance {
            let fault = format!("the node has {} MiB for all its queries now", usage.allowance >> 20);
            self.cancel_largest(usage.allowance, &fault);
        }
        usage
    }

    /// Cancels the largest running query, if all running queries together hold more than `tolerated` bytes. The sum is
    /// taken under the `accounts` lock, so that two threads that see the same excess cancel only one query.
    pub(crate) fn cancel_largest(&self, tolerated: u64, fault: &str) {
        let accounts = self.accounts.lock();
        let running = accounts.iter().filter(|account| account.work == Work::Query && account.failure.get().is_none());
        let running: Vec<_> = running.map(|query| (query.counter.bytes(), query)).collect();
        if running.iter().map(|(bytes, _)| bytes).sum::<u64>() > tolerated
            && let Some((bytes, largest)) = running.into_iter().max_by_key(|(bytes, _)| *bytes)
        {
            METRICS.cancelled_queries.inc();
            largest.cancel(out_of_memory(&format!("{fault}, and this one is the largest, with {} MiB", bytes >> 20)));
        }
    }
}

/// The error for a query that is refused memory. `fault` says which limit it met.
pub fn out_of_memory(fault: &str) -> Error {
    let advice = "narrow it, or raise max_memory_usage or the node's memory";
    Error::new(ErrorCode::QueryLimitExceeded, format!("the query needs too much memory: {fault}; {advice}"))
}
