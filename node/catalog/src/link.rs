//! The way from one node to the database, which a simulation takes over.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;

use eddyline_api::Result;

use crate::Catalog;

/// Lives for as long as the database works on a request.
pub type InFlight = Box<dyn Any + Send + Sync>;
pub type Passage<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// Delays and fails requests, and stands in for the database's clock.
pub trait Link: Send + Sync {
    /// Before a transaction or a lone statement. After an error, it does not run.
    fn send(&self) -> Passage<'_, InFlight>;

    /// After one has succeeded. The caller gets an error from here in place of its result.
    fn receive(&self) -> Passage<'_, ()>;

    /// Milliseconds since 1970.
    fn now(&self) -> u64;
}

impl Catalog {
    /// A handle whose requests go through `link`.
    #[must_use]
    pub fn through(&self, link: Arc<dyn Link>) -> Self {
        let mut catalog = self.clone();
        catalog.database.link = Some(link);
        catalog
    }
}
