//! Slows appends to a table whose conversion or settling has fallen behind, and then refuses them.
//!
//! Every query must read the unconverted rows and compare the unsettled ones, so a limit on this backlog also limits
//! the cost of a query. A table's *pressure* is 0 when its backlog is at half of the limit, and 1 at the limit.

use std::collections::HashMap;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result, fold_case};
use parking_lot::Mutex;

use crate::Service;
use crate::metrics::METRICS;

/// The longest delay of an append, reached when the table's backlog is at its limit.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// The pressure of each table whose appends are slowed, by table name in lower case. Pressure rises from 0, when the
/// table's backlog is at half of its limit, to 1 at the limit.
#[derive(Default)]
pub struct BackPressure(Mutex<HashMap<String, f64>>);

impl BackPressure {
    fn of(&self, table: &str) -> f64 {
        let tables = self.0.lock();
        if tables.is_empty() { 0.0 } else { tables.get(&fold_case(table)).copied().unwrap_or(0.0) }
    }

    /// Fails if the table's backlog is at its limit.
    pub fn admit(&self, table: &str) -> Result<()> {
        if self.of(table) < 1.0 {
            return Ok(());
        }
        let message = format!("the table {table:?} has too many rows that wait to be converted or settled; retry");
        Err(Error::new(ErrorCode::Overloaded, message))
    }

    /// Delays an append by up to `MAX_DELAY`. The closer the table's backlog is to its limit, the longer the delay.
    pub async fn delay(&self, table: &str) {
        let pressure = self.of(table);
        if pressure > 0.0 {
            METRICS.slowed_appends.inc();
            tokio::time::sleep(MAX_DELAY.mul_f64(pressure.min(1.0))).await;
        }
    }
}

impl Service {
    /// Reads each table's backlog from the catalog, and updates `back_pressure` to match.
    pub(crate) async fn measure_pressure(&self) -> Result<()> {
        // The limit grows with the number of stream servers, because each one closes its own fragments, which then wait
        // to be converted.
        let limit = self.config.max_backlog * self.membership.stream_servers().len().max(1) as u64;
        let (grace, mut tables) = (self.config.backlog_grace, HashMap::new());
        for lag in self.catalog.lags_over(limit / 2).await?.into_iter().filter(|lag| lag.age >= grace) {
            let by_size = 2.0 * lag.bytes as f64 / limit as f64 - 1.0;
            // A backlog is ignored until it is `grace` old, and by then it may be far over the limit. Raise the
            // pressure gradually, over a further fifth of `grace`, so that appends slow down before they are refused.
            let by_age = 5.0 * (lag.age - grace).as_secs_f64() / grace.as_secs_f64();
            tables.insert(lag.table, if grace.is_zero() { by_size } else { by_size.min(by_age) });
        }
        *self.back_pressure.0.lock() = tables;
        Ok(())
    }
}
