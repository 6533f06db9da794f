//! Brings the catalog in line with the journal: when a node starts, after a failover, and when the catalog is lost.
//!
//! Mending first adds a *fence* to the journal. No change from before it can be acknowledged after it, so the entries
//! up to the fence are all that the catalog must have. Any number of nodes may mend at once.

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, EntryKind, JournalEntry, JournalState, Verdict};

use super::{Journal, MAX_ROUNDS};
use crate::Store;
use crate::store::marker;

impl Journal {
    /// Makes a store and its catalog ready for use: claims a new store, mends the catalog if it is behind, and starts
    /// the journal if there is none. Fails if the two do not belong together.
    pub async fn open(store: Store, catalog: Catalog) -> Result<Self> {
        let (marker, has_data) = (marker::claim(&store, &catalog).await?, store.has_data().await?);
        let journal = Self::new(store.clone(), catalog.clone());
        let is_lost = marker.has_journal() && has_data && journal.entries.list().await?.head == 0;
        if is_lost && catalog.journal_state().await?.head == 0 {
            let fault = "has lost its journal, and the catalog is from before that; restore the folder journal";
            return Err(marker::refusal(&store, fault));
        }
        journal.reconcile().await?;
        journal.sync(catalog.generation()).await?;
        if !marker.has_journal() {
            marker::write(&store, &marker.catalog).await?;
        }
        Ok(journal)
    }

    /// Rebuilds the store's lost catalog in `catalog`, which must be empty.
    pub async fn recover(store: Store, catalog: &Catalog) -> Result<()> {
        marker::adopt(&store, catalog).await?;
        Self::open(store, catalog.clone()).await.map(drop)
    }

    /// Returns once the catalog is trusted and has all that the journal has.
    pub async fn reconcile(&self) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            // In this order, a catalog that is still in doubt was not mended before the listing either.
            let (head, state) = (self.entries.list().await?.head, self.catalog.journal_state().await?);
            if head < state.head && self.entries.list().await?.head < state.head {
                tracing::warn!("the store is older than its catalog; writing the journal anew");
                self.catalog.restart_journal().await?;
            }
            match state.is_trusted {
                // Any request that passes the gate tells this node the catalog's generation.
                true if head <= state.head => return self.catalog.unjournaled_changes().await.map(drop),
                true => match self.entries.read(state.head + 1).await? {
                    Some(next) => drop(self.confirm(&next).await?),
                    None => self.catalog.distrust(state.head).await?,
                },
                false if head == 0 && state.head == 0 => self.catalog.trust(&state).await?,
                false => self.mend(head, &state).await?,
            }
        }
        Err(Error::unavailable("the catalog keeps changing while it is compared with the store"))
    }

    /// Makes one attempt, which comes to nothing if another node is quicker. `head` is the journal's.
    async fn mend(&self, head: u64, state: &JournalState) -> Result<()> {
        let Some(fence) = self.fence(head, state).await? else { return Ok(()) };
        let lost_entries = fence.number - 1 - state.head;
        let all = if lost_entries > 0 { self.entries.load(fence.number).await? } else { None };
        if lost_entries > 0 && all.is_none() {
            return Ok(());
        }
        if self.catalog.mend(state, &fence, all.as_ref().map(|all| &all.image)).await? == Verdict::Applied {
            match lost_entries {
                0 => tracing::info!("the catalog was restarted or moved, and lacks nothing that was acknowledged"),
                _ => tracing::warn!(lost_entries, "the catalog was rolled back or lost, and is rebuilt from the store"),
            }
        }
        Ok(())
    }

    /// The journal's last entry, once that is a fence for this incarnation of the database.
    async fn fence(&self, head: u64, state: &JournalState) -> Result<Option<JournalEntry>> {
        let is_fence = |entry: &JournalEntry| entry.kind == EntryKind::Fence(state.incarnation.clone());
        let last = if head > state.head { self.entries.read(head).await? } else { None };
        if last.as_ref().is_some_and(is_fence) {
            return Ok(last);
        }
        if head > state.head && last.is_none() {
            let name = format!("the journal in {}", self.entries.0);
            let is_replaced = self.entries.list().await?.head > head;
            return if is_replaced { Ok(None) } else { Err(Error::damaged(name, "its last entry is missing")) };
        }
        let stored = self.entries.create(&self.catalog.new_fence(state, last.as_ref()).await?).await?;
        let head = self.entries.list().await?.head;
        Ok(stored.filter(|stored| is_fence(stored) && stored.number == head))
    }
}
