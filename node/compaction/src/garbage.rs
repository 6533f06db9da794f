//! Garbage collection: deletes the objects that the catalog has retired.

use std::time::Duration;

use eddyline_api::Result;
use eddyline_catalog::Retired;
use futures::{StreamExt, stream};

use crate::metrics::METRICS;
use crate::{Compactor, Pending};

const CONCURRENT_DELETES: usize = 8;

impl Compactor {
    /// Deletes one batch of objects that were retired at least `grace` ago and that no reader can still need. An
    /// object that cannot be deleted is tried again later, and does not hold up the others.
    pub async fn collect_garbage(&self, grace: Duration) -> Result<Pending> {
        self.revoke_stale_leases().await?;
        self.catalog.close_expired_reads().await?;
        self.catalog.end_overdue_mutations().await?;
        let (generation, garbage) = (self.catalog.generation(), self.catalog.collectable(grace).await?);
        if garbage.is_empty() {
            return Ok(Pending::Nothing);
        }
        // Until the journal has retired these objects too, a rebuilt catalog would need them.
        self.journal.sync(generation).await?;
        let pending = if garbage.len() == Retired::BATCH { Pending::More } else { Pending::Nothing };
        let delete = |retired: Retired| async move { (self.storage.delete(&retired.object).await, retired) };
        let outcomes: Vec<_> = stream::iter(garbage).map(delete).buffer_unordered(CONCURRENT_DELETES).collect().await;
        let (mut deleted, mut failed, mut failure) = (Vec::new(), Vec::new(), Ok(()));
        for (outcome, retired) in outcomes {
            if outcome.is_ok() { &mut deleted } else { &mut failed }.push(retired);
            failure = failure.and(outcome);
        }
        METRICS.collection_failures.inc_by(failed.len() as u64);
        if !failed.is_empty() {
            self.catalog.postpone(&failed).await?;
        }
        // SQLite's write-ahead log may still hold a deleted file's zones, which contain column values. `scrub` empties
        // that log. It runs before `collected`, so that the file stays listed as garbage until those values are erased
        // too.
        self.catalog.scrub().await?;
        self.catalog.collected(&deleted).await?;
        METRICS.collected.inc_by(deleted.len() as u64);
        failure.map(|()| pending)
    }

    pub(crate) async fn revoke_stale_leases(&self) -> Result<()> {
        if self.membership.is_steady() {
            self.catalog.revoke_stale_leases(self.membership.timeout).await
        } else {
            Ok(())
        }
    }
}
