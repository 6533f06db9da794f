//! A hook between a node and the database, through which simulation tests inject faults and control the clock.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;

use eddyline_api::Result;

use crate::Catalog;

/// A guard that is held while the database works on a request.
pub type InFlight = Box<dyn Any + Send + Sync>;
pub type LinkFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A simulated connection: it can delay or fail requests, and it replaces the database's clock.
pub trait Link: Send + Sync {
    /// Called before each transaction or standalone statement. If this fails, the request does not run.
    fn send(&self) -> LinkFuture<'_, InFlight>;

    /// Called after a request has succeeded. If this fails, the caller gets the error, as if the reply were lost.
    fn receive(&self) -> LinkFuture<'_, ()>;

    /// Milliseconds since 1970.
    fn now(&self) -> u64;

    /// Changes whenever the database is replaced.
    fn incarnation(&self) -> u64;
}

impl Catalog {
    /// The handle of a new node, whose requests go through `link`.
    #[must_use]
    pub fn through(&self, link: Arc<dyn Link>) -> Self {
        let mut catalog = self.clone();
        (catalog.database.link, catalog.database.gate) = (Some(link), Some(Arc::default()));
        catalog
    }
}
