//! The bound on memory for rows that are not acknowledged yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eddyline_api::{Error, ErrorCode, Result};

use crate::metrics::METRICS;

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
}

/// One request's share, given back when it is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Never waits: a request that holds memory while it waits for more could block all others.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        let Budget { limit, used } = &*self.budget;
        if bytes > *limit {
            return Err(Error::too_large("the memory for this append", *limit, "send fewer rows at a time"));
        }
        let resized = |used: u64| Some(used - self.bytes + bytes).filter(|used| used <= limit);
        used.fetch_update(Relaxed, Relaxed, resized)
            .map_err(|_| Error::new(ErrorCode::Overloaded, "the server holds too many unacknowledged rows; retry"))?;
        METRICS.reserved_bytes.add(bytes.cast_signed() - self.bytes.cast_signed());
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
        METRICS.reserved_bytes.sub(self.bytes.cast_signed());
    }
}
