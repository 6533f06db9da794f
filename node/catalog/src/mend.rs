//! Mending: makes a catalog usable again that may have lost transactions.
//!
//! What the journal has is put back. What it lacks was never acknowledged, but nodes may still act on it. So mending
//! also begins a new *generation*: it revokes every lease, marks every log for takeover, and moves all counters past any
//! value that a lost transaction can have used.

use eddyline_api::Result;

use crate::database::{Transaction, first_row, values};
use crate::leases::end_lease;
use crate::{Catalog, EntryKind, Image, JournalEntry, JournalState, Verdict};

/// Far more ids and revisions than can be used up between two entries of the journal.
const GAP: u64 = 100_000_000;
const HIGHEST_REVISION: &str = "SELECT CAST(COALESCE(MAX(revision), 0) AS BIGINT) AS highest FROM tables";

impl Catalog {
    /// The fence with which to mend the catalog that has `state`. `last` is the journal's last entry, if that is beyond
    /// the catalog's head.
    pub async fn new_fence(&self, state: &JournalState, last: Option<&JournalEntry>) -> Result<JournalEntry> {
        let identity = state.identity.clone();
        let number = last.map_or(state.head, |last| last.number) + 1;
        // The fence's `last_id` is also the least revision of the new generation.
        let revision =
            first_row(self.database.without_gate().rows(HIGHEST_REVISION, values![]).await?)?.get("highest")?;
        Ok(JournalEntry {
            catalog_id: identity.catalog_id,
            number,
            generation: number,
            last_id: last.map_or(0, |last| last.last_id).max(identity.last_id).max(revision) + GAP,
            kind: EntryKind::Fence(state.incarnation.clone()),
            tokens: Vec::new(),
            image: Image::default(),
        })
    }

    /// Mends the catalog, once `fence` is in the store. `journal` is all that the journal holds, and is needed unless
    /// the fence follows the head. `Outdated` if the catalog no longer has `state`.
    pub async fn mend(&self, state: &JournalState, fence: &JournalEntry, journal: Option<&Image>) -> Result<Verdict> {
        let Some(mut transaction) = self.lock_if_unchanged(state).await? else { return Ok(Verdict::Outdated) };
        if let Some(image) = journal {
            image.install(&mut transaction).await?;
        }
        begin_generation(&mut transaction, fence.last_id).await?;
        let sql = "UPDATE journal SET head = $1, generation = $1, trusted = $2";
        transaction.execute(sql, values![fence.number, state.incarnation.as_str()]).await?;
        transaction.commit().await.map(|()| Verdict::Applied)
    }

    /// Trusts a catalog that has no journal to be compared with yet.
    pub async fn trust(&self, state: &JournalState) -> Result<()> {
        let Some(mut transaction) = self.lock_if_unchanged(state).await? else { return Ok(()) };
        transaction.execute("UPDATE journal SET trusted = $1", values![state.incarnation.as_str()]).await?;
        transaction.commit().await
    }

    /// Replaces the content of a catalog that no node uses with that of a backup, and starts its journal anew.
    pub async fn restore(&self, image: &Image, last_id: u64) -> Result<()> {
        let mut transaction = self.database.without_gate().write().await?;
        image.install(&mut transaction).await?;
        begin_generation(&mut transaction, last_id + 1).await?;
        let trusted = self.database.incarnation();
        let sql = format!(
            "UPDATE journal SET head = 0, checkpointed = 0, generation = 0, needs_all = 1, trusted = {trusted}"
        );
        transaction.execute(&sql, values![]).await?;
        transaction.commit().await
    }

    async fn lock_if_unchanged(&self, state: &JournalState) -> Result<Option<Transaction>> {
        let mut transaction = self.database.without_gate().write().await?;
        transaction.execute(self.database.dialect.lock_journal, values![]).await?;
        let sql = format!("SELECT id FROM journal WHERE head = $1 AND {} = $2", self.database.incarnation());
        let found = transaction.row(&sql, values![state.head, state.incarnation.as_str()]).await?;
        Ok(found.map(|_| transaction))
    }
}

async fn begin_generation(transaction: &mut Transaction, last_id: u64) -> Result<()> {
    for lease in transaction.rows("SELECT id, table_id FROM leases", values![]).await? {
        end_lease(transaction, lease.get("table_id")?, lease.get("id")?, 0).await?;
    }
    // An image has the leases that its files and fragments were under when they last changed.
    for sql in [
        "UPDATE files SET lease_id = NULL WHERE lease_id IS NOT NULL",
        "UPDATE fragments SET lease_id = NULL WHERE lease_id IS NOT NULL",
        "UPDATE streamlets SET sealing = 1",
    ] {
        transaction.execute(sql, values![]).await?;
    }
    // Nodes cache by these counters.
    let highest: u64 = first_row(transaction.rows(HIGHEST_REVISION, values![]).await?)?.get("highest")?;
    let sql = "UPDATE tables SET revision = $1, files_revision = $1, spec_version = $1";
    transaction.execute(sql, values![last_id.max(highest + 1)]).await?;
    transaction.execute("UPDATE identity SET last_id = $1", values![last_id]).await.map(drop)
}
