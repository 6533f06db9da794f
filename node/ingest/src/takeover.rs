//! Sealing streamlets, through their writer or by takeover, and the periodic sweep for abandoned ones.

use eddyline_api::{ErrorCode, Result};
use eddyline_catalog::{ClosedFragment, Progress, Streamlet, StreamletId, TableId, Verdict};
use futures::{StreamExt, stream};

use crate::StreamServer;
use crate::ledger::Ledger;
use crate::metrics::METRICS;

const CONCURRENT_SEALS: usize = 8;

impl StreamServer {
    /// Seals the streamlet if this server writes it. Peers request this before they resort to a takeover.
    pub async fn seal_own(&self, id: StreamletId) {
        self.writers.seal_all(|streamlet| streamlet.id == id).await;
    }

    /// Seals every streamlet in the cluster that satisfies `matches`. If one fails, the others are still sealed.
    pub async fn seal_where(&self, matches: impl Fn(&Streamlet) -> bool) -> Result<()> {
        let streamlets: Vec<_> = self.catalog.streamlets().await?.into_iter().filter(matches).collect();
        let outcomes =
            stream::iter(streamlets).map(|streamlet| self.seal(streamlet)).buffer_unordered(CONCURRENT_SEALS);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Asks the streamlet's writer to seal it, and then takes the streamlet over if it is still unsealed. The writer is
    /// asked first because a takeover has two costs: appends in flight can fail, and the object that fences the log
    /// stays in the bucket.
    async fn seal(&self, streamlet: Streamlet) -> Result<()> {
        if streamlet.server == self.membership.id {
            self.seal_own(streamlet.id).await;
        } else if let Some(owner) = self.membership.find(streamlet.server).await {
            self.peers.ask_to_seal(&owner, streamlet.id).await;
        }
        self.take_over(streamlet.id).await
    }

    /// Fences the log and seals its streamlet. Safe even if the writer is alive, and on several servers at once.
    pub(crate) async fn take_over(&self, id: StreamletId) -> Result<()> {
        let Some(streamlet) = self.catalog.streamlet(id).await? else { return Ok(()) };
        let Some(frozen) = self.catalog.begin_takeover(&streamlet).await? else { return Ok(()) };
        let entries = match self.storage.log.fence(&frozen).await {
            // A concurrent takeover finished first, and the entries may already be garbage-collected.
            Err(_) if self.catalog.streamlet(id).await?.is_none() => return Ok(()),
            // A damaged log must not prevent its table from being dropped.
            Err(error)
                if error.code == ErrorCode::DataDamaged
                    && self.catalog.dropping_tables().await?.contains(&frozen.table) =>
            {
                let entries = frozen.closed_entries..frozen.entries;
                let discarded = ClosedFragment { entries, rows: 0, stored_bytes: 0, decoded_bytes: 0, first_offset: 0 };
                let fragments = Vec::from_iter((!discarded.entries.is_empty()).then_some(discarded));
                let progress = Progress { entries: frozen.entries, fragments, ..Progress::default() };
                return self.catalog.seal(&frozen, &progress).await.map(drop);
            }
            outcome => outcome?,
        };
        let mut ledger = Ledger::starting_at(frozen.closed_entries);
        entries.iter().for_each(|entry| ledger.record(entry));
        ledger.close_fragment();
        let progress = ledger.progress();
        if self.catalog.seal(&frozen, &progress).await? == Verdict::Applied {
            METRICS.takeovers.inc();
            tracing::info!(streamlet = id.0, server = frozen.server.0, entries = progress.entries, "took a log over");
        }
        Ok(())
    }

    /// Removes a table whose drop has begun. Safe to repeat.
    pub async fn finish_drop(&self, table: TableId) -> Result<()> {
        self.seal_where(|streamlet| streamlet.table == table).await?;
        self.catalog.finish_drop(table).await
    }

    /// Periodic cleanup: takes over streamlets that have lost their writer, finishes interrupted takeovers and drops,
    /// and expires streams past their `ttl`. If another server has just joined and this one has more than its share of
    /// streams, also releases some of them.
    pub async fn sweep(&self) -> Result<()> {
        self.writers.forget_stopped();
        if self.membership.should_shed_streams() {
            self.writers.seal_all(|streamlet| streamlet.stream.is_none() || fastrand::bool()).await;
        }
        let mut first_error = Ok(());
        for streamlet in self.catalog.streamlets().await? {
            let is_orphan = match streamlet.server == self.membership.id {
                true => !self.storage.log.is_written_here(streamlet.id),
                false => self.membership.is_gone(streamlet.server).await,
            };
            if is_orphan || streamlet.sealing {
                first_error = first_error.and(self.take_over(streamlet.id).await);
            }
        }
        for table in self.catalog.dropping_tables().await? {
            first_error = first_error.and(self.finish_drop(table).await);
        }
        for stream in self.catalog.overdue_streams().await? {
            first_error = first_error.and(self.sealing_first(|| self.catalog.expire_stream(&stream)).await);
        }
        first_error
    }
}
