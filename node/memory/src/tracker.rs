//! Measures and limits the memory of one query or job.
//!
//! While a thread runs a query or a job, the [`Tracker`] of that query or job is the thread's *current* tracker.
//! Functions such as [`check`] and [`claim`] use the current tracker, so that it need not be passed to code deep inside
//! a query. On a thread without a current tracker, those functions limit nothing.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use eddyline_api::{Error, ErrorCode, Result};
use tokio_util::sync::CancellationToken;

use crate::allocator::Counter;
use crate::budget::{Account, Budget, Work, out_of_memory};

/// An amount of memory that is too small to be worth checking. [`Tracker::claim`] grants a smaller request without
/// looking for free room. [`Tracker::check`] enforces the node's limit only after the query's memory has changed by
/// this much.
const SMALL_BYTES: u64 = 1 << 20;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Tracker>>> = const { RefCell::new(None) };
}

#[derive(Debug)]
pub struct Tracker {
    budget: Arc<Budget>,
    account: Arc<Account>,
    /// The limit for this query alone, in bytes. The node's limit for all queries applies as well.
    limit: AtomicU64,
    /// The bytes that the query held when [`Tracker::check`] last enforced the node's limit.
    enforced_at: AtomicU64,
}

impl Budget {
    pub fn track_query(self: &Arc<Self>) -> Result<Arc<Tracker>> {
        self.track(Work::Query)
    }

    /// Starts measuring a job, which is never refused memory or cancelled. The memory that it holds is taken from what
    /// queries and appends may use.
    pub fn track_job(self: &Arc<Self>) -> Result<Arc<Tracker>> {
        self.track(Work::Job)
    }

    fn track(self: &Arc<Self>, work: Work) -> Result<Arc<Tracker>> {
        let overloaded = || Error::new(ErrorCode::Overloaded, "the node has too many queries waiting; retry");
        let counter = Counter::new().ok_or_else(overloaded)?;
        let account =
            Arc::new(Account { work, counter, failure: OnceLock::new(), cancelled: CancellationToken::new() });
        self.accounts.lock().push(account.clone());
        Ok(Arc::new(Tracker { budget: self.clone(), account, limit: u64::MAX.into(), enforced_at: 0.into() }))
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.budget.accounts.lock().retain(|account| !Arc::ptr_eq(account, &self.account));
    }
}

impl Tracker {
    /// Runs `work` with this as the current tracker.
    pub fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Tracker>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        if CURRENT.with_borrow(|current| current.as_ref().is_some_and(|current| Arc::ptr_eq(current, self))) {
            return work();
        }
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        self.account.counter.charge(work)
    }

    /// Polls `work` with this as the current tracker. A task that `work` spawns is tracked only if it is wrapped in
    /// [`carry`].
    pub fn run<T>(self: Arc<Self>, work: impl Future<Output = T>) -> impl Future<Output = T> {
        // Box the future, since a job's future is large, and each future that wraps it would copy it on the stack.
        let mut work = Box::pin(work);
        poll_fn(move |context| self.enter(|| work.as_mut().poll(context)))
    }

    pub fn bytes(&self) -> u64 {
        self.account.counter.bytes()
    }

    pub fn peak(&self) -> u64 {
        self.account.counter.peak()
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    /// The most that the query could hold on an otherwise idle node.
    pub fn ceiling(&self) -> u64 {
        self.budget.limits.allowance(0).min(self.limit.load(Relaxed))
    }

    /// The bytes that this query gets if the memory for queries is split evenly among all running queries.
    pub fn equal_share(&self) -> u64 {
        let usage = self.budget.usage();
        (usage.allowance / usage.queries.max(1)).min(self.limit.load(Relaxed))
    }

    /// The bytes that this query gets if the memory for queries is split evenly among the large queries only. A query
    /// is large if it holds more than 1/64 of the memory for queries.
    pub fn fair_share(&self) -> u64 {
        let usage = self.budget.usage();
        (usage.allowance / usage.large_queries.max(1)).min(self.limit.load(Relaxed))
    }

    /// How many more bytes the query may allocate now. A job has no limit.
    ///
    /// Within its own limit, the query gets the greater of:
    ///
    /// - The free part of the memory for queries.
    /// - What it needs to reach its share of that memory, even if a larger query must be cancelled to make room. With
    ///   `n` large queries, counting this one, the share is `1 / max(n, 2)`.
    pub fn available(&self) -> u64 {
        if self.account.work == Work::Job {
            return u64::MAX;
        }
        let (usage, own) = (self.budget.usage(), self.bytes());
        let free = usage.allowance.saturating_sub(usage.running + usage.leaving + self.budget.claimed.load(Relaxed));
        let is_large = own > usage.allowance / 64;
        let share = usage.allowance / (usage.large_queries + u64::from(!is_large)).max(2);
        free.max(share.saturating_sub(own)).min(self.limit.load(Relaxed).saturating_sub(own))
    }

    /// Cancels the query, so that every later [`Self::check`] fails with `reason`. If the query is already cancelled,
    /// the earlier reason is kept.
    pub fn cancel(&self, reason: Error) {
        self.account.cancel(reason);
    }

    /// Waits until the query is cancelled, and returns the reason.
    pub async fn cancelled(&self) -> Error {
        self.account.cancelled.cancelled().await;
        self.account.failure.wait().clone()
    }

    /// Enforces the memory limits, and then fails if this query is cancelled. A query over its own limit is cancelled.
    /// If all queries together are over the node's limit, the largest one is cancelled.
    pub fn check(&self) -> Result<()> {
        let bytes = self.bytes();
        if bytes > self.limit.load(Relaxed) {
            self.cancel(out_of_memory(&format!("it holds {} MiB, which is over its limit", bytes >> 20)));
        } else if bytes.abs_diff(self.enforced_at.load(Relaxed)) >= SMALL_BYTES {
            self.enforced_at.store(bytes, Relaxed);
            self.budget.enforce();
        }
        self.account.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Reserves room for the query to allocate `bytes` more, or fails if there is too little. Other queries cannot
    /// claim that room until the [`Claim`] is dropped. For a job, or if `bytes` is below `SMALL_BYTES`, no room is
    /// required or reserved.
    pub fn claim(&self, bytes: u64) -> Result<Claim> {
        self.check()?;
        if bytes < SMALL_BYTES || self.account.work == Work::Job {
            return Ok(Claim(None));
        }
        let available = self.available();
        if bytes > available {
            return Err(out_of_memory(&format!(
                "a step needs {} MiB, and {} MiB are left",
                bytes >> 20,
                available >> 20
            )));
        }
        self.budget.claimed.fetch_add(bytes, Relaxed);
        Ok(Claim(Some((self.budget.clone(), bytes))))
    }
}

/// Reserves room for an allocation that is about to be made. Drop the claim once the memory is allocated, or those
/// bytes count twice.
pub struct Claim(Option<(Arc<Budget>, u64)>);

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((budget, bytes)) = &self.0 {
            budget.claimed.fetch_sub(*bytes, Relaxed);
        }
    }
}

fn current() -> Option<Arc<Tracker>> {
    CURRENT.with_borrow(Clone::clone)
}

/// [`Tracker::check`] on the current tracker.
pub fn check() -> Result<()> {
    current().map_or(Ok(()), |tracker| tracker.check())
}

/// [`Tracker::claim`] on the current tracker.
pub fn claim(bytes: u64) -> Result<Claim> {
    current().map_or(Ok(Claim(None)), |tracker| tracker.claim(bytes))
}

/// [`Tracker::available`] on the current tracker.
pub fn available() -> u64 {
    current().map_or(u64::MAX, |tracker| tracker.available())
}

/// Makes `work` run under the tracker that is current now, on whichever thread polls it.
pub fn carry<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let tracker = current();
    async move {
        match tracker {
            Some(tracker) => tracker.run(work).await,
            None => work.await,
        }
    }
}

/// Like [`carry`], for a closure.
pub fn carry_blocking<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let tracker = current();
    move || match tracker {
        Some(tracker) => tracker.enter(work),
        None => work(),
    }
}
