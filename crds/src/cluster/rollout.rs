//! How new settings reach a cluster's queries.

use eddyline_api::Period;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    Immediate,
    Canary,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SettingsRollout {
    /// With `Immediate`, all queries get new settings at once. With `Canary`, only a share of them does, until the
    /// operator has compared their errors and latency with the rest, and promoted the settings or rolled them back.
    pub strategy: Strategy,
    /// The least time for which a canary runs before it is promoted. It can be rolled back sooner.
    pub duration: Period,
    /// A canary is rolled back if its queries take more than this many times as long as like queries of the rest.
    #[schemars(range(min = 1))]
    pub max_slowdown: f64,
    /// The share of the queries, in percent, that get the new settings.
    #[schemars(range(min = 1, max = 50))]
    pub percent: u8,
    /// A canary is not promoted until this many of its queries could be compared with like queries of the rest.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub min_queries: u64,
}

impl Default for SettingsRollout {
    fn default() -> Self {
        Self {
            strategy: Strategy::Immediate,
            duration: Period::from_millis(300_000),
            max_slowdown: 1.5,
            percent: 20,
            min_queries: 30,
        }
    }
}
