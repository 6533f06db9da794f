//! A canary: new settings that only a share of the queries get, and the figures by which they are judged.
//!
//! The queries that get them are the *canary* arm, and the rest are the *stable* arm. Queries have the same *shape* if
//! they differ only in constants. All figures are sums, so those of several nodes add up.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a node's queries have fared since it loaded a config file with a canary.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct CanaryReply {
    /// The revision of that file.
    pub revision: String,
    pub total: Arms,
    /// By a hash of the query without its constants. Only the first 1,000 shapes are listed.
    pub shapes: BTreeMap<String, Arms>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Arms {
    pub stable: Sample,
    pub canary: Sample,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub queries: u64,
    pub errors: u64,
    /// Over the queries that did not fail: the sum of the natural logarithms of their durations in milliseconds, each
    /// plus one.
    pub log_sum: f64,
    /// The sum of the squares of those logarithms.
    pub log_square_sum: f64,
}

impl Sample {
    pub const FAILURE: Self = Self { queries: 1, errors: 1, log_sum: 0.0, log_square_sum: 0.0 };

    /// Logarithms keep one outlier from deciding a mean. The added millisecond keeps a difference that nobody would
    /// notice from making a large ratio.
    pub fn of(elapsed: Duration) -> Self {
        let log = (elapsed.as_secs_f64() * 1_000.0).ln_1p();
        Self { queries: 1, errors: 0, log_sum: log, log_square_sum: log * log }
    }
}

impl AddAssign for Sample {
    fn add_assign(&mut self, other: Self) {
        self.queries += other.queries;
        self.errors += other.errors;
        self.log_sum += other.log_sum;
        self.log_square_sum += other.log_square_sum;
    }
}

impl AddAssign for Arms {
    fn add_assign(&mut self, other: Self) {
        self.stable += other.stable;
        self.canary += other.canary;
    }
}
