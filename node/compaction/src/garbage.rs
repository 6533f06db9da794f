//! Garbage collection: deletes the objects that the catalog has retired.

use std::time::Duration;

use eddyline_api::Result;
use eddyline_catalog::Retired;
use eddyline_storage::marker;

use crate::metrics::METRICS;
use crate::{Compactor, Pending};

impl Compactor {
    /// Deletes one batch of objects that were retired at least `grace` ago and that no reader can still need.
    pub async fn collect_garbage(&self, grace: Duration) -> Result<Pending> {
        self.revoke_stale_leases().await?;
        self.catalog.close_expired_reads().await?;
        let garbage = self.catalog.collectable(grace).await?;
        if garbage.is_empty() {
            return Ok(Pending::Nothing);
        }
        // Advance the store's marker before deleting. A catalog that is restored from an older backup may still list
        // these objects, and the newer marker makes nodes refuse that catalog.
        self.catalog.new_id().await?;
        marker::advance(&self.storage.store, &self.catalog).await?;
        for retired in &garbage {
            self.storage.delete(&retired.object).await?;
        }
        self.catalog.collected(&garbage).await?;
        METRICS.collected.inc_by(garbage.len() as u64);
        Ok(if garbage.len() == Retired::BATCH { Pending::More } else { Pending::Nothing })
    }

    pub(crate) async fn revoke_stale_leases(&self) -> Result<()> {
        if self.membership.is_steady() {
            self.catalog.revoke_stale_leases(self.membership.timeout).await
        } else {
            Ok(())
        }
    }
}
