//! A column as it is stored.

use serde::{Deserialize, Serialize};

/// What storage needs to know about a column beyond its spec.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredColumn {
    /// Logs and files refer to the column by this id.
    pub id: u32,
    /// The value for rows written before the column was added, encoded by the storage crate. `None` means NULL.
    pub fill: Option<String>,
}
