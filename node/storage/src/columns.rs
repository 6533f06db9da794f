//! Decoded columns in memory, for both files and logs.
//!
//! A *chunk* is one column of one row group, or of a few consecutive log blocks. Reading some rows of a chunk gives an
//! [`Encoded`]: a plain array, or keys into a dictionary. The [`cache`] keeps the chunks that queries read often, in a
//! form that can be filtered and sliced without decompression.

pub(crate) mod cache;
mod encoded;

pub use encoded::Encoded;
