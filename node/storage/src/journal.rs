//! The journal: a copy of the catalog in the store, from which a lost or rolled-back catalog is rebuilt.
//!
//! It is a sequence of numbered, create-only [`entries`]. Each holds the catalog rows that changed since the one before.
//! A change is acknowledged, and garbage is deleted, only once an entry holds it. Appends need no entry: the journal
//! names their log, and a takeover finds them there. A *checkpoint* sums up the entries so far, which are then deleted.
//!
//! A node that finds the catalog in doubt [mends](mending) it.

mod entries;
mod mending;

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Catalog, Confirmation, EntryKind, JournalEntry};
use entries::Entries;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::Store;

const MAX_ROUNDS: usize = 32;
const WAIT_FOR_TURN: Duration = Duration::from_secs(20);
/// With this many changes waiting, an entry is written although nobody waits for one.
const MAX_CHANGES: u64 = 10_000;
/// With this many entries since the last checkpoint, the next is written at once.
const MAX_ENTRIES: u64 = 500;
/// A large catalog gets fewer checkpoints, so that they come to no more than this.
const CHECKPOINT_BYTES_PER_SECOND: u64 = 256 << 10;

pub struct Journal {
    catalog: Catalog,
    entries: Entries,
    /// How many writes this node has begun.
    begun: AtomicU64,
    /// The count and the generation of the last write that succeeded. Locked during a write.
    written: Mutex<(u64, u64)>,
    /// When this node last wrote a checkpoint or started, and that checkpoint's size.
    checkpointed: Mutex<(Instant, u64)>,
}

impl Journal {
    pub fn new(store: Store, catalog: Catalog) -> Self {
        let checkpointed = (Instant::now(), 0).into();
        Self { catalog, entries: Entries(store), begun: 0.into(), written: Mutex::default(), checkpointed }
    }

    /// Runs `work`, and returns its outcome once the journal holds all that it changed or read in the catalog. That
    /// goes for a refusal too, since it may tell a client that an earlier attempt took effect.
    pub fn durably<T>(&self, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        // Boxed, or the future would hold `work` twice, and nested calls would overflow the stack.
        let work = Box::pin(work);
        async move {
            let generation = self.catalog.generation();
            let outcome = work.await;
            if !outcome.as_ref().is_err_and(Error::is_retryable) {
                Box::pin(self.sync(generation)).await?;
            }
            outcome
        }
    }

    /// Returns once the journal holds every change that was committed before the call. Fails if the catalog has left
    /// `generation`. Callers that wait together share one entry.
    pub async fn sync(&self, generation: u64) -> Result<()> {
        let begun = self.begun.load(SeqCst);
        let written = timeout(WAIT_FOR_TURN, self.written.lock()).await;
        let mut written = written.map_err(|_| Error::unavailable("the store does not take the journal's entries"))?;
        if written.0 <= begun || written.1 != generation {
            let count = self.begun.fetch_add(1, SeqCst) + 1;
            self.write(generation).await?;
            *written = (count, generation);
        }
        Ok(())
    }

    async fn write(&self, generation: u64) -> Result<()> {
        let mut due: Option<HashSet<u64>> = None;
        for _ in 0..MAX_ROUNDS {
            let Some(own) = self.catalog.next_entry(generation).await? else { return Ok(()) };
            let due = due.get_or_insert_with(|| own.tokens.iter().copied().collect());
            if own.kind == EntryKind::Changes && !own.tokens.iter().any(|token| due.contains(token)) {
                return Ok(());
            }
            // Another node may have taken the number, and died before it could confirm its entry.
            let Some(stored) = self.entries.create(&own).await? else { continue };
            if self.confirm(&stored).await? == Confirmation::Confirmed && stored == own {
                return Ok(());
            }
        }
        Err(Error::unavailable("other nodes keep writing to the journal; retry"))
    }

    /// Makes a stored entry the catalog's head. If the journal has changes that the catalog lacks, this leaves the
    /// catalog to be mended.
    async fn confirm(&self, entry: &JournalEntry) -> Result<Confirmation> {
        // That the number was free proves nothing by itself, since a checkpoint frees the numbers before it.
        let is_last = self.entries.list().await?.head == entry.number;
        let confirmation = match entry.kind {
            EntryKind::Changes | EntryKind::Complete if is_last => self.catalog.confirm(entry).await?,
            _ => Confirmation::Foreign,
        };
        if confirmation == Confirmation::Foreign {
            self.catalog.distrust(entry.number - 1).await?;
        }
        Ok(confirmation)
    }

    /// Keeps the journal short, and erases from it what the catalog no longer has. Writes a checkpoint at most every
    /// `pause`, unless there are many entries. Makes no request to the store if nothing has changed.
    pub async fn tidy(&self, pause: Duration) -> Result<()> {
        let mut checkpointed = self.checkpointed.lock().await;
        if self.catalog.unjournaled_changes().await? >= MAX_CHANGES {
            self.sync(self.catalog.generation()).await?;
        }
        let (state, (since, bytes)) = (self.catalog.journal_state().await?, *checkpointed);
        let is_due = since.elapsed() >= pause.max(Duration::from_secs(bytes / CHECKPOINT_BYTES_PER_SECOND));
        if state.head - state.checkpointed < if is_due { 1 } else { MAX_ENTRIES } {
            return Ok(());
        }
        match self.entries.load(state.head).await {
            Ok(Some(all)) => *checkpointed = (Instant::now(), self.entries.checkpoint(&all).await?),
            Ok(None) => return Ok(()),
            Err(error) if error.code == ErrorCode::DataDamaged => {
                tracing::error!(%error, "writing the journal anew");
                self.catalog.restart_journal().await?;
                return self.sync(self.catalog.generation()).await;
            }
            Err(error) => return Err(error),
        }
        self.catalog.set_checkpointed(state.head).await
    }
}

#[cfg(test)]
mod tests;
