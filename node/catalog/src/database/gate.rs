//! Keeps nodes from using a database that may have lost committed transactions.
//!
//! A database has a new *incarnation* after a restart, a failover or a restore. Every request begins by reading the
//! incarnation, in the same round trip, and fails until some node has compared that incarnation with the store's
//! journal. So a catalog that was rolled back answers no query and takes no change.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use eddyline_api::Result;
use tokio::sync::Notify;

use super::pool::unavailable;
use super::value::Row;

#[derive(Default)]
pub struct Gate {
    /// The nodes' secret in the first catalog that this node used. A catalog that is made anew has another.
    secret: OnceLock<String>,
    /// The highest generation that this node has seen.
    generation: AtomicU64,
    /// Signalled when a request is refused.
    pub closed: Notify,
}

impl Gate {
    /// The statement whose row [`Self::admit`] takes. `incarnation` is an SQL expression.
    pub fn statement(incarnation: &str) -> String {
        format!("SELECT node_secret, generation, trusted, {incarnation} AS incarnation FROM journal, identity")
    }

    /// Returns the catalog's generation, or fails if the catalog must not be used.
    pub fn admit(&self, row: &Row) -> Result<u64> {
        let (generation, secret) = (row.get("generation")?, row.get::<String>("node_secret")?);
        let fault = if *self.secret.get_or_init(|| secret.clone()) != secret {
            "it was replaced by another"
        } else if row.get::<String>("trusted")? != row.get::<String>("incarnation")?
            || self.generation.fetch_max(generation, SeqCst) > generation
        {
            "it was restarted, restored or failed over, and is being compared with the store"
        } else {
            return Ok(generation);
        };
        self.closed.notify_one();
        Err(unavailable(fault))
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }
}
