//! Converts between data formats and Arrow batches. Independent of any protocol, catalog or store.
//!
//! [`decode`] reads JSON, CSV, plain lines, Arrow and Parquet into the columns of a table's spec, and can infer a spec.
//! [`encode`] writes a query's result as JSON, CSV, Arrow or Parquet. Encoding a value and decoding it gives the same
//! value. [`postgres`] has the formats of PostgreSQL's protocol.

pub mod decode;
pub mod encode;
pub mod postgres;

pub use eddyline_storage::batch_bytes;
