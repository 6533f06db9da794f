//! Slows appends to a table whose conversion or settling has fallen behind, and then refuses them.
//!
//! Every query reads or compares that backlog, so bounding it bounds the cost of a query too. A table's *pressure* is 0
//! at half of its limit, and 1 at the limit.

use std::collections::HashMap;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result, fold_case};
use parking_lot::Mutex;

use crate::Service;
use crate::metrics::METRICS;

/// The delay of an append at a pressure of 1.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// The tables that are under pressure, by their names in lower case.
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

    /// Waits in proportion to the table's pressure.
    pub async fn delay(&self, table: &str) {
        let pressure = self.of(table);
        if pressure > 0.0 {
            METRICS.slowed_appends.inc();
            tokio::time::sleep(MAX_DELAY.mul_f64(pressure.min(1.0))).await;
        }
    }
}

impl Service {
    /// Updates each table's pressure from the catalog.
    pub(crate) async fn measure_pressure(&self) -> Result<()> {
        // Each server has fragments of its own on their way to a worker.
        let limit = self.config.max_backlog * self.membership.stream_servers().len().max(1) as u64;
        let (grace, mut tables) = (self.config.backlog_grace, HashMap::new());
        for lag in self.catalog.lags_over(limit / 2).await?.into_iter().filter(|lag| lag.age >= grace) {
            let by_size = 2.0 * lag.bytes as f64 / limit as f64 - 1.0;
            // By the end of the grace, the backlog may be far over the limit. Let the pressure rise over a fifth of the
            // grace, so that appends slow down before they are refused.
            let by_age = 5.0 * (lag.age - grace).as_secs_f64() / grace.as_secs_f64();
            tables.insert(lag.table, if grace.is_zero() { by_size } else { by_size.min(by_age) });
        }
        *self.back_pressure.0.lock() = tables;
        Ok(())
    }
}
