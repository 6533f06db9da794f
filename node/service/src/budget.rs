//! The memory budget for appends that are not acknowledged yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eddyline_api::{Error, ErrorCode, Result};

use crate::metrics::METRICS;

/// A fixed charge per request, so that the budget also bounds the number of requests.
const REQUEST_BYTES: u64 = 4 << 10;

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
}

/// One request's share of the budget, released on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }

    /// A reservation for a request whose rows have not arrived yet.
    pub fn admit(self: &Arc<Self>) -> Result<Reservation> {
        let mut reservation = Reservation { budget: self.clone(), bytes: 0 };
        reservation.cover_body(0).map(|()| reservation)
    }
}

impl Reservation {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Resizes the reservation for a body of `bytes`. Call this as the body arrives, with its size so far.
    pub fn cover_body(&mut self, bytes: u64) -> Result<()> {
        self.resize(REQUEST_BYTES + bytes)
    }

    /// Sets the reservation to `bytes`. Fails at once if the budget is exhausted: waiting could deadlock, because each
    /// waiter already holds memory.
    pub(crate) fn resize(&mut self, bytes: u64) -> Result<()> {
        let Budget { limit, used } = &*self.budget;
        if bytes > *limit {
            return Err(Error::too_large("the memory for this append", *limit, "send fewer rows at a time"));
        }
        let resized = |used: u64| Some(used - self.bytes + bytes).filter(|used| used <= limit);
        used.fetch_update(Relaxed, Relaxed, resized)
            .map_err(|_| Error::new(ErrorCode::Overloaded, "the server holds too many unacknowledged rows; retry"))?;
        METRICS.append_memory_bytes.add(bytes.cast_signed() - self.bytes.cast_signed());
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
        METRICS.append_memory_bytes.sub(self.bytes.cast_signed());
    }
}
