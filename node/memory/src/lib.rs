//! One memory budget for a node's appends, queries, jobs and caches.
//!
//! Queries and jobs are measured, not estimated. Each has a [`Tracker`], and the [`Allocator`] charges every allocation
//! to the tracker whose work the thread is running. An append knows its size, and takes a [`Reservation`] for it. The
//! caches have a fixed share.
//!
//! The [`Budget`] gives queries an *allowance* out of the memory that appends, jobs and caches leave. The allocator
//! cannot refuse an allocation, so three other mechanisms keep queries within the allowance:
//!
//! 1. Code that is about to allocate much makes a [`claim`], which fails if the query has no room for it.
//! 2. A query calls [`check`] between batches. If the queries are over their allowance, the largest is cancelled.
//! 3. The [`watchdog`] compares the process's resident memory with the limit, and cancels the largest query too.

mod allocator;
mod budget;
mod metrics;
mod reservation;
mod tracker;
pub mod watchdog;

pub use allocator::{Allocator, for_cache, release_free_memory};
pub use budget::{Budget, Limits, out_of_memory};
pub use reservation::Reservation;
pub use tracker::{Claim, Tracker, available, carry, carry_blocking, check, claim};

#[cfg(test)]
mod tests;
