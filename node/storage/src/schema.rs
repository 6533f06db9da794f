//! How a table's columns are stored.
//!
//! Each column has an id that never changes. A table's [`Layout`](layout::Layout) lists its current columns, plus the
//! hidden columns that logs and files add.
//!
//! Data written under an earlier spec is read through the current layout. A column that was added since then gets its
//! *fill* value: the default that it was added with, or else NULL. A column that was stored in a narrower type is
//! widened.
//!
//! A *hint* is a typed path into a JSON column. Files store the values at that path as a separate column.

pub mod expiry;
pub mod hints;
pub(crate) mod layout;
pub(crate) mod types;
