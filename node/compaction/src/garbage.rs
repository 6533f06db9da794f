//! Deleting what the catalog has retired.

use std::time::Duration;

use eddyline_api::Result;
use eddyline_catalog::Retired;
use eddyline_storage::marker;

use crate::Optimizer;
use crate::metrics::METRICS;

impl Optimizer {
    /// Deletes some objects that were retired at least `grace` ago. Returns whether more may be waiting.
    pub async fn collect_garbage(&self, grace: Duration) -> Result<bool> {
        self.revoke_stale_leases().await?;
        self.catalog.close_expired_reads().await?;
        let garbage = self.catalog.collectable(grace).await?;
        if garbage.is_empty() {
            return Ok(false);
        }
        // From here on, a backup of the catalog that still needs these objects is refused as rolled back.
        self.catalog.new_id().await?;
        marker::advance(&self.storage.store, &self.catalog).await?;
        for retired in &garbage {
            self.storage.delete(&retired.object).await?;
        }
        self.catalog.collected(&garbage).await?;
        METRICS.collected.inc_by(garbage.len() as u64);
        Ok(garbage.len() == Retired::BATCH)
    }

    pub(crate) async fn revoke_stale_leases(&self) -> Result<()> {
        if self.membership.is_steady() {
            self.catalog.revoke_stale_leases(self.membership.timeout).await
        } else {
            Ok(())
        }
    }
}
