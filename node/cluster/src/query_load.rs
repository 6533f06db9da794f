//! Measures the mean number of a node's running queries, by which query servers are scaled.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone)]
pub struct QueryLoad(Arc<Mutex<State>>);

struct State {
    running: u32,
    /// The time that all queries together had run at `counted_at`.
    total: Duration,
    counted_at: Instant,
}

/// Counts as one query until it is dropped.
pub struct RunningQuery(QueryLoad);

impl QueryLoad {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { running: 0, total: Duration::ZERO, counted_at: Instant::now() })))
    }

    pub fn begin(&self) -> RunningQuery {
        self.count(1);
        RunningQuery(self.clone())
    }

    /// The time that all queries together have run, including those that still do.
    pub fn total(&self) -> Duration {
        self.count(0)
    }

    fn count(&self, change: i32) -> Duration {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let total = state.total + (now - state.counted_at) * state.running;
        *state = State { running: state.running.saturating_add_signed(change), total, counted_at: now };
        total
    }
}

impl Drop for RunningQuery {
    fn drop(&mut self) {
        self.0.count(-1);
    }
}
