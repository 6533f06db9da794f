//! The index object that is stored beside each Parquet file.
//!
//! The index is a tree of *sections*, and a reader loads only the branches that it needs. The root, called the
//! *summary*, is stored in the catalog. A section points to its children by *extent*: offset, length and checksum.
//!
//! The tree has *zones* at three levels: file, row group and granule. A zone is a column's minimum, maximum and NULL
//! count over those rows. The tree also has the extent of every Parquet page.
//!
//! *Secondary indexes* are the ones that a table's spec asks for: bloom indexes, text indexes and projections. They are
//! built while the file is written, and the summary lists them.

pub(crate) mod bloom;
pub(crate) mod projection;
pub(crate) mod records;
pub(crate) mod secondary;
pub(crate) mod text;
pub mod tokens;
pub(crate) mod zone;

pub use bloom::Probes;
pub use projection::{ProjectedRows, ProjectionReader};
pub use text::Words;
pub use zone::{Zone, Zones};
