//! The journal's objects: entries, and the checkpoints that replace them.

use std::time::Duration;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{EntryKind, JournalEntry, record};
use futures::{StreamExt, TryStreamExt, stream};

use crate::Store;
use crate::store::Created;
use crate::store::paths::JOURNAL;

const ENTRY: &str = "change";
const CHECKPOINT: &str = "checkpoint";
const CONCURRENT_READS: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Entries(pub Store);

pub struct Listing {
    /// The number of the last entry, and of the last checkpoint; 0 if there is none.
    pub head: u64,
    checkpoint: u64,
    objects: Vec<(u64, String)>,
}

fn path(number: u64, kind: &str) -> String {
    format!("{JOURNAL}/{number:020}.{kind}")
}

impl Entries {
    pub async fn list(&self) -> Result<Listing> {
        let number = |path: &str| path.rsplit_once('/')?.1.split_once('.')?.0.parse().ok();
        let objects = self.0.list(JOURNAL).await?.into_iter();
        let objects = Vec::from_iter(objects.filter_map(|(path, _)| Some((number(&path)?, path))));
        let last = |kind| objects.iter().filter(|(_, path)| path.ends_with(kind)).map(|(number, _)| *number).max();
        let checkpoint = last(CHECKPOINT).unwrap_or(0);
        Ok(Listing { head: last(ENTRY).unwrap_or(0).max(checkpoint), checkpoint, objects })
    }

    pub async fn read(&self, number: u64) -> Result<Option<JournalEntry>> {
        self.read_object(number, ENTRY).await
    }

    async fn read_object(&self, number: u64, kind: &str) -> Result<Option<JournalEntry>> {
        let (path, name) = (path(number, kind), self.0.name(&path(number, kind)));
        let Some(bytes) = self.0.get(&path).await? else { return Ok(None) };
        match record::decode_object::<JournalEntry>(&bytes, &name)? {
            entry if entry.number == number => Ok(Some(entry)),
            _ => Err(Error::damaged(name, "it holds another entry's content")),
        }
    }

    /// Stores `entry` unless its number is taken, and returns the entry that has the number. `None` if that cannot be
    /// told yet.
    pub async fn create(&self, entry: &JournalEntry) -> Result<Option<JournalEntry>> {
        if self.0.create(&path(entry.number, ENTRY), record::encode(entry)?.into()).await? == Created::Stored {
            return Ok(Some(entry.clone()));
        }
        let stored = self.read(entry.number).await?;
        if stored.is_none() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Ok(stored)
    }

    /// The whole catalog as of entry `number`. `None` if a later checkpoint has replaced a part of it.
    pub async fn load(&self, number: u64) -> Result<Option<JournalEntry>> {
        let checkpoint = self.list().await?.checkpoint;
        let kind = |number| if number == checkpoint { CHECKPOINT } else { ENTRY };
        let read = |number| async move { Result::<_>::Ok((number, self.read_object(number, kind(number)).await?)) };
        let mut backwards = stream::iter((checkpoint.max(1)..=number).rev()).map(read).buffered(CONCURRENT_READS);
        let (mut later, mut missing) = (Vec::<JournalEntry>::new(), 1);
        while let Some((number, entry)) = backwards.try_next().await? {
            match entry {
                Some(mut all) if all.kind == EntryKind::Complete => {
                    for JournalEntry { number, generation, last_id, image, .. } in later.into_iter().rev() {
                        all.image.apply(image)?;
                        (all.number, all.generation, all.last_id) = (number, generation, last_id);
                    }
                    return Ok(Some(JournalEntry { tokens: Vec::new(), ..all }));
                }
                Some(entry) => later.push(entry),
                None => {
                    missing = number;
                    break;
                }
            }
        }
        if checkpoint > number || self.list().await?.checkpoint > checkpoint {
            return Ok(None);
        }
        Err(Error::damaged(self.0.name(&path(missing, kind(missing))), "it is missing"))
    }

    /// Stores what `load` returned, and deletes all that it replaces. Returns its size.
    pub async fn checkpoint(&self, all: &JournalEntry) -> Result<u64> {
        let bytes = Bytes::from(record::encode(all)?);
        self.0.put(&path(all.number, CHECKPOINT), bytes.clone()).await?;
        let replaced = self.list().await?.objects.into_iter().filter(|(number, _)| *number < all.number);
        self.0.delete(replaced.map(|(_, path)| path).collect()).await?;
        Ok(bytes.len() as u64)
    }
}
