//! Query settings. Each is declared once here, and its SQL name, config key and JSON schema are generated from that.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, ErrorCode, Result};

trait SettingValue: Sized {
    const EXPECTED: &str;
    fn from_value(value: &Value) -> Option<Self>;
}

impl SettingValue for bool {
    const EXPECTED: &str = "true, false, 1 or 0";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_bool().or(value.as_u64().filter(|number| *number <= 1).map(|number| number == 1))
    }
}

impl SettingValue for u64 {
    const EXPECTED: &str = "a whole number, 0 or more";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_u64()
    }
}

/// Accepts only 0 to 1, because every `f64` setting is a ratio.
impl SettingValue for f64 {
    const EXPECTED: &str = "a number from 0 to 1";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_f64().filter(|share| (0.0..=1.0).contains(share))
    }
}

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $name:ident: $kind:ty = $default:expr;)+) => {
        /// The value of every setting.
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $doc])+ pub $name: $kind,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        impl Settings {
            pub const NAMES: &[&str] = &[$(stringify!($name)),+];

            /// A copy of these settings, in which each value that `overrides` sets replaces the present one.
            #[must_use]
            pub fn with(&self, overrides: &SettingOverrides) -> Self {
                Self { $($name: overrides.$name.unwrap_or(self.$name),)+ }
            }
        }

        /// The settings that a cluster, a table or a query changes.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "serde_json::Map<String, Value>")]
        #[schemars(!try_from, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct SettingOverrides {
            $($(#[doc = $doc])+ #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$kind>,)+
        }

        impl SettingOverrides {
            /// Sets one setting by its name.
            pub fn set(&mut self, name: &str, value: &Value) -> Result<()> {
                match name {
                    $(stringify!($name) => self.$name = Some(parse(name, value)?),)+
                    _ => return Err(unknown(name)),
                }
                Ok(())
            }

            /// Whether the setting called `name` has a value here.
            pub fn contains(&self, name: &str) -> bool {
                $((name == stringify!($name) && self.$name.is_some()))||+
            }
        }
    };
}

settings! {
    /// Top-N queries read the sort columns first, and the other columns for the winning rows only.
    query_plan_optimize_lazy_materialization: bool = true;
    /// The largest LIMIT that is served lazily; 0 means any.
    query_plan_max_limit_for_lazy_materialization: u64 = 10_000;
    /// A filter on a table with a primary key collects the matching keys, and only their versions are compared.
    /// A condition on the key alone does so anyway, under `use_primary_key`.
    query_plan_optimize_lazy_final: bool = false;
    /// With more matching keys than this, all versions are compared.
    max_rows_for_lazy_final: u64 = 10_000_000;
    /// With more bytes of matching keys than this, all versions are compared.
    max_bytes_for_lazy_final: u64 = 256_000_000;
    /// If the matching keys rule out less than this share of the table, all versions are compared.
    min_filtered_ratio_for_lazy_final: f64 = 0.5;
    /// The fewest columns of a table that are worth reading after a join; 0 turns that off.
    query_plan_min_columns_for_join_lazy_indexing: u64 = 3;
    /// The largest LIMIT for which columns are read after a join; 0 means any.
    query_plan_max_limit_for_join_lazy_indexing: u64 = 1_000;
    /// Filters skip files, row groups and pages by the statistics of the `clusterBy` columns.
    use_primary_key: bool = true;
    /// Filters skip files, row groups and pages by the statistics of the other columns, and by `indexes`.
    use_skip_indexes: bool = true;
    /// Filters and Top-N queries find their rows through `projections`.
    optimize_use_projections: bool = true;
    /// A hinted path is read from its own column, in the files that have one.
    allow_experimental_json_lazy_type_hints: bool = true;
    /// A search for several words decodes a common word's rows only where the rarer words occur.
    allow_experimental_text_index_lazy_apply: bool = true;
    /// A scan reads a filter's columns first, and the other columns for the matching rows only.
    optimize_move_to_prewhere: bool = true;
    /// A node remembers the pages in which a filter matched nothing, and skips them the next time.
    use_query_condition_cache: bool = true;
    /// A Top-N scan visits the most promising pages first, and stops when none can beat the Nth row.
    use_top_k_dynamic_filtering: bool = true;
    /// Large scans, and the joins and aggregates above them, are distributed over the stream servers.
    use_distributed_queries: bool = true;
    /// A scan is large if this many rows are left after skipping what zones and indexes rule out.
    min_rows_for_distributed_query: u64 = 500_000;
    /// The most bytes of memory for one query, or for each task of a distributed one; 0 means the node's query memory.
    max_memory_usage: u64 = 0;
    /// The most seconds for one query; 0 means no limit.
    max_execution_time: u64 = 300;
}

impl SettingOverrides {
    /// Checks that a query's overrides (`self`) do not raise or remove a limit on `max_memory_usage` or
    /// `max_execution_time`. The limit is the value in `table`, or else the value in `cluster`. If neither has a value,
    /// the query may choose any.
    pub fn check_within(&self, cluster: &Self, table: &Self) -> Result<()> {
        let check = |name: &str, limit: fn(&Self) -> Option<u64>| match (limit(self), limit(table).or(limit(cluster))) {
            // 0 means no limit.
            (Some(wanted), Some(ceiling @ 1..)) if !(1..=ceiling).contains(&wanted) => {
                let owner = if limit(table).is_some() { "table" } else { "cluster" };
                let message =
                    format!("the {owner} limits {name} to {ceiling}, and only an admin's query may lift that");
                Err(Error::new(ErrorCode::Forbidden, message))
            }
            _ => Ok(()),
        };
        check("max_memory_usage", |settings| settings.max_memory_usage)?;
        check("max_execution_time", |settings| settings.max_execution_time)
    }
}

fn parse<T: SettingValue>(name: &str, value: &Value) -> Result<T> {
    T::from_value(value).ok_or_else(|| Error::invalid_request(format!("{name} takes {}, not {value}", T::EXPECTED)))
}

fn unknown(name: &str) -> Error {
    Error::invalid_request(format!("there is no setting {name:?}; the settings are {}", Settings::NAMES.join(", ")))
}

impl TryFrom<serde_json::Map<String, Value>> for SettingOverrides {
    type Error = Error;

    fn try_from(values: serde_json::Map<String, Value>) -> Result<Self> {
        let mut overrides = Self::default();
        values.iter().try_for_each(|(name, value)| overrides.set(name, value))?;
        Ok(overrides)
    }
}

/// The revision of a config file, as nodes report it: the first 12 hex digits of the SHA-256 of its text.
pub fn config_revision(text: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text);
    digest.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
