//! Memory accounting. Each reservation counts against both the query's limit and the node's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::resources_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};

/// Bytes in use, and their limit.
#[derive(Debug)]
pub struct Account {
    limit: usize,
    used: AtomicUsize,
}

impl Account {
    pub fn new(limit: u64) -> Self {
        Self { limit: usize::try_from(limit).unwrap_or(usize::MAX), used: AtomicUsize::new(0) }
    }

    fn take(&self, bytes: usize) -> bool {
        self.used
            .fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|used| *used <= self.limit))
            .is_ok()
    }
}

/// One query's memory pool.
#[derive(Debug)]
pub struct QueryMemory {
    node: Arc<Account>,
    own: Account,
    peak: AtomicUsize,
}

impl QueryMemory {
    pub fn new(node: Arc<Account>, limit: Option<u64>) -> Self {
        Self { own: Account::new(limit.unwrap_or(u64::MAX).min(node.limit as u64)), node, peak: AtomicUsize::new(0) }
    }

    pub fn limit(&self) -> usize {
        self.own.limit
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed) as u64
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of {} bytes", self.reserved(), self.own.limit)
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.node.used.fetch_add(bytes, Relaxed);
        self.peak.fetch_max(self.own.used.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.node.used.fetch_sub(bytes, Relaxed);
        self.own.used.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, _: &MemoryReservation, bytes: usize) -> Result<()> {
        if !self.own.take(bytes) {
            return resources_err!("it holds {self} and asks for {bytes} more");
        }
        if !self.node.take(bytes) {
            self.own.used.fetch_sub(bytes, Relaxed);
            return resources_err!("the node's queries together hold all their {} bytes", self.node.limit);
        }
        self.peak.fetch_max(self.reserved(), Relaxed);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.own.used.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.own.limit)
    }
}
