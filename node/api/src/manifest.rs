//! The specs of the Table and Stream resources, which the operator and `eddyline apply` both read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::wire::{StreamSpec, StreamType};
use crate::{Period, Result, Size, TableSpec, check_stream_name, check_table_name};

pub const GROUP: &str = "eddyline.dev";
pub const VERSION: &str = "v1alpha1";

/// A table of an EddylineCluster. If the table exists already, it is adopted and changed to match this spec.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct TableResourceSpec {
    /// The name of the EddylineCluster that holds the table. It must be in the same namespace.
    #[serde(default = "default_cluster")]
    pub cluster: String,
    /// The table's name in SQL. By default, the resource's name with `_` for each `-` and `.`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[A-Za-z_][A-Za-z0-9_]*$"), length(max = 200))]
    pub name: Option<String>,
    /// What deleting this resource does to the table.
    #[serde(default)]
    pub deletion_policy: TableDeletionPolicy,
    #[serde(flatten)]
    pub table: TableSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TableDeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// A named stream of a Table.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct StreamResourceSpec {
    /// The name of the Table resource that the stream writes to. It must be in the same namespace.
    pub table: String,
    /// The stream's name. By default, the name of this resource.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[A-Za-z0-9_-][A-Za-z0-9_.-]*$"), length(max = 200))]
    pub name: Option<String>,
    /// When rows become visible: once acknowledged, once flushed, or once the finalized stream is committed.
    #[serde(rename = "type", default)]
    pub stream_type: StreamType,
    /// How long the stream may go without a write before it expires. By default, it never expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Period>,
    /// How many bytes a second the stream is expected to write. The stream servers are scaled to take that much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub throughput: Option<Size>,
    /// Ends the stream for good: it takes no more rows.
    #[serde(default)]
    pub finalized: bool,
    /// What deleting this resource does to the stream.
    #[serde(default)]
    pub deletion_policy: StreamDeletionPolicy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StreamDeletionPolicy {
    #[default]
    Retain,
    Finalize,
}

fn default_cluster() -> String {
    "main".into()
}

/// The SQL name of a Table resource that does not set `spec.name`.
pub fn default_table_name(resource: &str) -> String {
    resource.replace(['-', '.'], "_")
}

impl TableResourceSpec {
    pub fn table_name(&self, resource: &str) -> Result<String> {
        let name = self.name.clone().unwrap_or_else(|| default_table_name(resource));
        check_table_name(&name).map(|()| name).map_err(|error| error.within("set spec.name"))
    }
}

impl StreamResourceSpec {
    pub fn stream_name(&self, resource: &str) -> Result<String> {
        let name = self.name.as_deref().unwrap_or(resource);
        check_stream_name(name).map(|()| name.to_owned()).map_err(|error| error.within("set spec.name"))
    }

    pub fn stream_spec(&self) -> StreamSpec {
        StreamSpec { stream_type: self.stream_type, ttl: self.ttl }
    }
}
