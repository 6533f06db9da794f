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
    ($($(#[$doc:meta])+ $name:ident: $kind:ty = $default:expr;)+) => {
        /// A complete set of query settings, in which every setting has a value.
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$doc])+ pub $name: $kind,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        impl Settings {
            pub const NAMES: &[&str] = &[$(stringify!($name)),+];

            /// Returns a copy of these settings with `overrides` applied.
            #[must_use]
            pub fn with(&self, overrides: &SettingOverrides) -> Self {
                Self { $($name: overrides.$name.unwrap_or(self.$name),)+ }
            }
        }

        /// The query settings that a cluster, a table or a query overrides. A setting that is left out is inherited: by
        /// a query from the table, by a table from the cluster, and by the cluster from the built-in defaults.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "serde_json::Map<String, Value>")]
        #[schemars(!try_from, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct SettingOverrides {
            $($(#[$doc])+ #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$kind>,)+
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
    /// Whether queries may read columns lazily. For example, an `ORDER BY ... LIMIT` query then reads the sort and
    /// filter columns first, and reads the other columns only for the rows that it returns.
    query_plan_optimize_lazy_materialization: bool = true;
    /// The largest `LIMIT` for which a query reads columns lazily, that is, only for the rows that the `LIMIT` keeps. 0
    /// means no maximum.
    query_plan_max_limit_for_lazy_materialization: u64 = 10_000;
    /// Whether to use "lazy FINAL" for any filter on a table with a primary key. A query on such a table compares the
    /// versions of each key to find the newest. With lazy FINAL, it first collects the keys that match the filter, and
    /// compares the versions of only those keys. Even if this is off, `use_primary_key` enables lazy FINAL for a
    /// condition that uses only key columns, including the first.
    query_plan_optimize_lazy_final: bool = false;
    /// The maximum number of matching primary keys that a query collects for lazy FINAL (see
    /// `query_plan_optimize_lazy_final`). If more keys match, the query compares the versions of all keys instead.
    max_rows_for_lazy_final: u64 = 10_000_000;
    /// The maximum size, in bytes, of the matching primary keys that a query collects for lazy FINAL (see
    /// `query_plan_optimize_lazy_final`). If the keys take more, the query compares the versions of all keys instead.
    max_bytes_for_lazy_final: u64 = 256_000_000;
    /// The minimum fraction of the rows in a table's files, from 0 to 1, that lazy FINAL must let a query skip (see
    /// `query_plan_optimize_lazy_final`). If it would skip less, the query compares the versions of all keys instead.
    #[schemars(range(min = 0, max = 1))]
    min_filtered_ratio_for_lazy_final: f64 = 0.5;
    /// The minimum number of columns for a lazy read after a join. Such a read fetches some of a table's columns only
    /// for the rows that remain after the join. If fewer columns could be postponed in this way, all are read before
    /// the join. 0 turns off lazy reads after joins.
    query_plan_min_columns_for_join_lazy_indexing: u64 = 3;
    /// The largest `LIMIT` for which a query with a join reads columns lazily, that is, only for the rows that remain
    /// after the join and the `LIMIT`. 0 means no maximum. `query_plan_max_limit_for_lazy_materialization` applies too.
    query_plan_max_limit_for_join_lazy_indexing: u64 = 1_000;
    /// Whether a query uses the minimum and maximum values of the `clusterBy` columns to skip data that cannot match
    /// its filter. Despite the name, these columns need not be the table's `primaryKey`.
    use_primary_key: bool = true;
    /// Whether a query uses skip indexes to avoid reading data that cannot match its filter. Skip indexes are the
    /// table's `indexes`, and the minimum and maximum values of the columns outside `clusterBy`.
    use_skip_indexes: bool = true;
    /// Whether a query may use the table's `projections` (additional sort orders) to find the rows for a filter or for
    /// `ORDER BY ... LIMIT`.
    optimize_use_projections: bool = true;
    /// Whether a JSON path that is listed in a column's `hints` is read from the separate column that files store for
    /// it. If this is off, or a file lacks that column, the value is parsed from the JSON. The result is the same.
    allow_experimental_json_lazy_type_hints: bool = true;
    /// Whether a text search for several required words uses the rarer words to narrow the search. It then decodes a
    /// common word's index entries only where the rarer words occur.
    allow_experimental_text_index_lazy_apply: bool = true;
    /// Whether a scan treats `WHERE` like `PREWHERE`: it reads the filter's columns first, and reads the other columns
    /// only for the rows that match.
    optimize_move_to_prewhere: bool = true;
    /// Whether a node remembers the ranges of rows in which a filter matched nothing, and skips them when a later query
    /// has the same filter.
    use_query_condition_cache: bool = true;
    /// Whether an `ORDER BY ... LIMIT n` query skips data that cannot be among its first n rows. The scan reads the
    /// most promising data first, and stops once nothing unread can sort before the nth row found so far.
    use_top_k_dynamic_filtering: bool = true;
    /// Whether a Top-N scan of a table with a primary key compares the versions of its best rows only, instead of
    /// those of all unsettled keys.
    query_plan_optimize_lazy_top_k_final: bool = true;
    /// Whether scans use the node's cache of decoded columns.
    use_column_cache: bool = true;
    /// Whether a scan evaluates an expression once per dictionary value instead of once per row, and searches the text
    /// of many rows at once for `LIKE`.
    optimize_scan_expressions: bool = true;
    /// Whether an aggregate directly above a scan groups rows by their dictionary keys, without decoding them.
    optimize_aggregation_in_scan: bool = true;
    /// The number of rows in one partition from which the final phase of a `GROUP BY` scatters them into buckets, and
    /// merges one bucket at a time. 0 means never.
    group_by_two_level_threshold: u64 = 100_000;
    /// Whether `count(DISTINCT …)` finds repeated integers with a bitmap where they lie close together, and repeated
    /// text by grouping on it.
    count_distinct_optimization: bool = true;
    /// Whether `sum` and `avg` of integers, and `percentile_cont`, use code that is specialized for their types.
    optimize_aggregate_kernels: bool = true;
    /// Whether a large query is split across the servers, which then share its scans, joins and aggregations.
    /// This must be on for every table in the query. `min_rows_for_distributed_query` defines what is large.
    use_distributed_queries: bool = true;
    /// The minimum number of rows that a scan must read to be split across the servers. The count is an
    /// estimate, and leaves out the rows that column statistics and indexes let the scan skip.
    min_rows_for_distributed_query: u64 = 500_000;
    /// The memory limit for one query, in bytes. In a distributed query, the limit applies to each task separately. 0
    /// lets a query use all the memory that the node has for queries.
    max_memory_usage: u64 = 0;
    /// The time limit for one query, in seconds, including the time to send the result. 0 means no limit.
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

/// The `--config` file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigFile {
    pub settings: Option<SettingOverrides>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Canary {
    /// The share of the queries, in percent, that get `settings` in place of the cluster's.
    pub percent: u8,
    pub settings: SettingOverrides,
}

/// The revision of a config file, as nodes report it: the first 12 hex digits of the SHA-256 of its text.
pub fn config_revision(text: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text);
    digest.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
