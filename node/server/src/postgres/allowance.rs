//! Bounds what sessions hold between statements: large messages, prepared statements and the values of portals.

use std::sync::Arc;

use eddyline_api::{Error, ErrorCode, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// All sessions together may hold this part of the node's memory, and one session half of that.
const SHARE_OF_MEMORY: u64 = 32;
const MAX_SHARED_BYTES: u64 = 256 << 20;
/// What a session may hold even while others hold all that is shared.
const OWN_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Allowance {
    own: Arc<Semaphore>,
    /// What the session may still take of `shared`.
    borrowable: Arc<Semaphore>,
    shared: Arc<Semaphore>,
    most: usize,
}

/// Gives its bytes back when it is dropped.
#[derive(Default)]
pub struct Held(#[expect(dead_code, reason = "only dropping them matters")] Vec<OwnedSemaphorePermit>);

fn shared_bytes(memory: u64) -> usize {
    (memory / SHARE_OF_MEMORY).min(MAX_SHARED_BYTES) as usize
}

impl Allowance {
    pub fn shared(memory: u64) -> Arc<Semaphore> {
        Arc::new(Semaphore::new(shared_bytes(memory)))
    }

    pub fn new(shared: Arc<Semaphore>, memory: u64) -> Self {
        let most = shared_bytes(memory) / 2;
        Self { own: Arc::new(Semaphore::new(OWN_BYTES)), borrowable: Arc::new(Semaphore::new(most)), shared, most }
    }

    pub fn hold(&self, bytes: usize) -> Result<Held> {
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok();
        if let Some(own) = take(&self.own) {
            return Ok(Held(vec![own]));
        }
        let borrowed = take(&self.borrowable).ok_or_else(|| {
            let what = "what a session holds of messages, prepared statements and parameters";
            Error::too_large(what, self.most as u64, "send less at a time, or deallocate statements")
        })?;
        let busy = || Error::new(ErrorCode::Overloaded, "the node's sessions hold all the memory that they may; retry");
        Ok(Held(vec![borrowed, take(&self.shared).ok_or_else(busy)?]))
    }
}
