//! The memory of appends that are not acknowledged yet.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use eddyline_api::{Error, ErrorCode, Result};

use crate::Budget;
use crate::metrics::METRICS;

/// A fixed charge per request, so that the budget also bounds the number of requests.
const REQUEST_BYTES: u64 = 4 << 10;

/// One append's share of the budget, released on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    /// A reservation for an append whose rows have not arrived yet.
    pub fn admit_append(self: &Arc<Self>) -> Result<Reservation> {
        let mut reservation = Reservation { budget: self.clone(), bytes: 0 };
        reservation.cover_body(0).map(|()| reservation)
    }

    /// The memory that all appends may hold together now: the shared memory, minus what jobs hold, minus the
    /// `least_allowance` of queries. Queries may hold more than that at present, but they give way as appends grow.
    ///
    /// While the process is close to its memory limit, appends get only a quarter as much.
    fn room_for_appends(&self) -> u64 {
        let limits = &self.limits;
        let room = limits.shared().saturating_sub(self.usage().jobs + limits.least_allowance());
        (if self.is_strained.load(Relaxed) { room / 4 } else { room }).min(limits.appends)
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Resizes the reservation for a body of `bytes`. Call this as the body arrives, with its size so far.
    pub fn cover_body(&mut self, bytes: u64) -> Result<()> {
        self.resize(REQUEST_BYTES + bytes)
    }

    /// Sets the reservation to `bytes`. If there is no room to grow, this fails instead of waiting, because appends
    /// that each hold memory and wait for more could deadlock. If no other append holds memory, any size up to
    /// `Limits::appends` is granted.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        let budget = &self.budget;
        if bytes > budget.limits.appends {
            return Err(Error::too_large(
                "the memory for this append",
                budget.limits.appends,
                "send fewer rows at a time",
            ));
        }
        let resized = |used: u64| {
            let others = used - self.bytes;
            (bytes <= self.bytes || others == 0 || others + bytes <= budget.room_for_appends())
                .then_some(others + bytes)
        };
        (budget.appends.fetch_update(Relaxed, Relaxed, resized))
            .map_err(|_| Error::new(ErrorCode::Overloaded, "the server holds too many unacknowledged rows; retry"))?;
        METRICS.append_bytes.add(bytes.cast_signed() - self.bytes.cast_signed());
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.appends.fetch_sub(self.bytes, Relaxed);
        METRICS.append_bytes.sub(self.bytes.cast_signed());
    }
}
