//! Tracks when this node's running readers began, so that garbage collection keeps the objects they may read.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone)]
pub struct Pins(Arc<Mutex<State>>);

struct State {
    /// The time that new pins get: the catalog's clock as of the latest heartbeat. This value can lag behind that
    /// clock, for example if the node was paused, but is never ahead of it. Lagging is safe, because a pin with an
    /// earlier time only protects more objects.
    now: u64,
    /// The number of live pins, by the time at which they were taken.
    counts: BTreeMap<u64, usize>,
}

/// While a pin lives, garbage collection keeps every object that was retired after the pin was taken.
pub struct Pin {
    pins: Pins,
    since: u64,
}

impl Pins {
    pub fn new(now: u64) -> Self {
        Self(Arc::new(Mutex::new(State { now, counts: BTreeMap::new() })))
    }

    pub fn set_time(&self, now: u64) {
        self.0.lock().now = now;
    }

    pub fn pin(&self) -> Pin {
        let mut state = self.0.lock();
        let since = state.now;
        *state.counts.entry(since).or_default() += 1;
        Pin { pins: self.clone(), since }
    }

    /// Returns the time of the oldest live pin, or the time that a new pin would get, whichever is earlier.
    pub fn oldest(&self) -> u64 {
        let state = self.0.lock();
        state.counts.keys().next().map_or(state.now, |oldest| state.now.min(*oldest))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let counts = &mut self.pins.0.lock().counts;
        if let Some(count @ 2..) = counts.remove(&self.since) {
            counts.insert(self.since, count - 1);
        }
    }
}
