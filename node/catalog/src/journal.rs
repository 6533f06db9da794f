//! The catalog's side of the journal: which rows have changed since the last entry.
//!
//! Triggers note each changed row in `changes`, under a random token. An entry holds those rows as one snapshot has
//! them, with the tokens. Once it is in the store, it is *confirmed*: its tokens are deleted, and it becomes the *head*.
//! Only an entry that was made from this catalog finds all its tokens.

use eddyline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::database::{first_row, values};
use crate::{Catalog, CatalogIdentity, Image};

const TOKENS_PER_DELETE: usize = 5_000;

/// Changing its fields changes the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    pub catalog_id: String,
    pub number: u64,
    pub generation: u64,
    pub last_id: u64,
    pub kind: EntryKind,
    pub tokens: Vec<u64>,
    pub image: Image,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    /// The rows that changed since the entry before.
    Changes,
    /// All rows.
    Complete,
    /// No rows. It begins a generation, in this incarnation of the database, and keeps all earlier ones from adding to
    /// the journal.
    Fence(String),
}

#[derive(Clone)]
pub struct JournalState {
    pub head: u64,
    pub checkpointed: u64,
    pub generation: u64,
    pub identity: CatalogIdentity,
    pub incarnation: String,
    /// Whether this incarnation was compared with the journal. If not, the catalog refuses every request.
    pub is_trusted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Confirmation {
    Confirmed,
    /// The catalog's head is at that entry or beyond it already.
    Passed,
    /// The entry has changes that this catalog lacks.
    Foreign,
}

impl Catalog {
    /// Works on a catalog that is not trusted, too.
    pub async fn journal_state(&self) -> Result<JournalState> {
        let sql = format!("SELECT *, {} AS incarnation FROM journal, identity", self.database.incarnation());
        let row = first_row(self.database.without_gate().rows(&sql, values![]).await?)?;
        let incarnation = row.get("incarnation")?;
        let is_trusted = row.get::<String>("trusted")? == incarnation;
        Ok(JournalState {
            head: row.get("head")?,
            checkpointed: row.get("checkpointed")?,
            generation: row.get("generation")?,
            identity: CatalogIdentity::from_row(&row)?,
            incarnation,
            is_trusted,
        })
    }

    /// The latest generation that this node has seen.
    pub fn generation(&self) -> u64 {
        self.database.gate.as_ref().map_or(0, |gate| gate.generation())
    }

    /// Returns once a request has been refused because the catalog is not trusted.
    pub async fn refused(&self) {
        if let Some(gate) = &self.database.gate {
            gate.closed.notified().await;
        }
    }

    pub async fn unjournaled_changes(&self) -> Result<u64> {
        first_row(self.database.rows("SELECT COUNT(*) AS count FROM changes", values![]).await?)?.get("count")
    }

    /// The entry that follows the head, or `None` if the journal is up to date. Fails if the catalog is no longer in
    /// `generation`, since changes that were made in it may then be lost.
    pub async fn next_entry(&self, generation: u64) -> Result<Option<JournalEntry>> {
        let mut transaction = self.database.read().await?;
        if transaction.generation != generation {
            return Err(Error::unavailable("the catalog was mended during the request; retry"));
        }
        let state = first_row(transaction.rows("SELECT * FROM journal, identity", values![]).await?)?;
        let (mut tokens, mut changed) = (Vec::new(), Vec::new());
        for row in transaction.rows("SELECT * FROM changes", values![]).await? {
            tokens.push(row.get("token")?);
            changed.push((row.get("relation")?, row.get("row_key")?));
        }
        let (kind, image) = match state.get("needs_all")? {
            true => (EntryKind::Complete, Image::of_all(&mut transaction).await?),
            false if tokens.is_empty() => return transaction.commit().await.map(|()| None),
            false => (EntryKind::Changes, Image::of_changes(&mut transaction, changed).await?),
        };
        transaction.commit().await?;
        let (catalog_id, last_id) = (state.get("catalog_id")?, state.get("last_id")?);
        let number = state.get::<u64>("head")? + 1;
        Ok(Some(JournalEntry { catalog_id, number, generation, last_id, kind, tokens, image }))
    }

    /// Makes `entry`, which is in the store, the head.
    pub async fn confirm(&self, entry: &JournalEntry) -> Result<Confirmation> {
        let mut transaction = self.database.write().await?;
        let sql = "UPDATE journal SET head = $1, needs_all = needs_all * $2 WHERE head = $1 - 1";
        if transaction.execute(sql, values![entry.number, entry.kind != EntryKind::Complete]).await? == 0 {
            return Ok(Confirmation::Passed);
        }
        let mut found = 0;
        for tokens in entry.tokens.chunks(TOKENS_PER_DELETE) {
            let list = Vec::from_iter(tokens.iter().map(u64::to_string)).join(", ");
            found += transaction.execute(&format!("DELETE FROM changes WHERE token IN ({list})"), values![]).await?;
        }
        if entry.generation != transaction.generation || found != entry.tokens.len() as u64 {
            return Ok(Confirmation::Foreign);
        }
        transaction.commit().await.map(|()| Confirmation::Confirmed)
    }

    /// Makes the catalog refuse every request until it is mended, unless its head has moved on from `head`.
    pub async fn distrust(&self, head: u64) -> Result<()> {
        self.update_journal("trusted = '' WHERE head = $1", head).await
    }

    /// Makes the next entry a complete one, because some before it are lost or damaged.
    pub async fn restart_journal(&self) -> Result<()> {
        self.update_journal("needs_all = $1", 1).await
    }

    pub async fn set_checkpointed(&self, number: u64) -> Result<()> {
        self.update_journal("checkpointed = $1 WHERE checkpointed < $1 AND $1 <= head", number).await
    }

    async fn update_journal(&self, assignment: &str, value: u64) -> Result<()> {
        let mut transaction = self.database.without_gate().write().await?;
        transaction.execute(&format!("UPDATE journal SET {assignment}"), values![value]).await?;
        transaction.commit().await
    }
}
