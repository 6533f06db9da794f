//! Running backups: what one has to copy, and the pin that keeps those objects from being collected meanwhile.

use std::ops::Range;

use eddyline_api::{Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::database::{first_row, values};
use crate::{Catalog, FileId, Image, StreamletId, TableId};

/// A backup that copies nothing for this long loses its pin.
const TERM_MILLIS: u64 = 600_000;
const MAX_BACKUPS: u64 = 100;

/// The whole catalog at one moment, and the stored objects that it refers to. Changing its fields, or those of
/// [`Stored`], changes the format of backups.
#[derive(Debug, Serialize, Deserialize)]
pub struct Contents {
    pub catalog_id: String,
    pub taken_at: u64,
    pub last_id: u64,
    pub image: Image,
    /// Each with a tag, which tells it from an object that a copy of the catalog gave the same ids.
    pub objects: Vec<(Stored, u64)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stored {
    Parquet(TableId, FileId),
    Index(TableId, FileId),
    /// A fragment, or as much of an open log's tail as its writer has reported.
    Entries(TableId, StreamletId, Range<u64>),
}

impl Catalog {
    /// Pins every object that is in use now or later, and returns the pin's id.
    pub async fn begin_backup(&self) -> Result<String> {
        let mut transaction = self.database.write().await?;
        let (id, now) = (Uuid::new_v4().simple().to_string(), transaction.now().await?);
        transaction.execute("DELETE FROM backups WHERE expires_at <= $1", values![now]).await?;
        let running = first_row(transaction.rows("SELECT COUNT(*) AS count FROM backups", values![]).await?)?;
        if running.get::<u64>("count")? >= MAX_BACKUPS {
            return Err(Error::new(ErrorCode::Overloaded, format!("{MAX_BACKUPS} backups are running; retry")));
        }
        let values = values![id.as_str(), now, now + TERM_MILLIS];
        transaction.execute("INSERT INTO backups VALUES ($1, $2, $3)", values).await?;
        transaction.commit().await.map(|()| id)
    }

    pub async fn renew_backup(&self, id: &str) -> Result<()> {
        let mut transaction = self.database.write().await?;
        let (now, sql) =
            (transaction.now().await?, "UPDATE backups SET expires_at = $1 WHERE id = $2 AND expires_at > $3");
        match transaction.execute(sql, values![now + TERM_MILLIS, id, now]).await? {
            0 => Err(Error::new(ErrorCode::ReadExpired, "the backup has expired or has ended; start another")),
            _ => transaction.commit().await,
        }
    }

    /// Idempotent.
    pub async fn end_backup(&self, id: &str) -> Result<()> {
        let mut transaction = self.database.write().await?;
        transaction.execute("DELETE FROM backups WHERE id = $1", values![id]).await?;
        transaction.commit().await
    }

    pub async fn contents(&self) -> Result<Contents> {
        let mut transaction = self.database.read().await?;
        let identity = first_row(transaction.rows("SELECT * FROM identity", values![]).await?)?;
        let (taken_at, mut objects) = (transaction.now().await?, Vec::new());
        for row in transaction.rows("SELECT id, table_id, summary FROM files ORDER BY id", values![]).await? {
            let (table, file, summary) = (row.get("table_id")?, row.get("id")?, row.get::<Vec<u8>>("summary")?);
            // A summary ends with its own checksum.
            let tag = summary.last_chunk().map_or(0, |checksum| u32::from_le_bytes(*checksum).into());
            objects.extend([(Stored::Parquet(table, file), tag), (Stored::Index(table, file), tag)]);
        }
        let sql = "SELECT table_id, streamlet_id, first_entry, end_entry, closed_at FROM fragments UNION ALL \
                   SELECT table_id, id, closed_entries, entries, $1 FROM streamlets WHERE entries > closed_entries";
        for row in transaction.rows(sql, values![taken_at]).await? {
            let entries = row.get("first_entry")?..row.get("end_entry")?;
            let entries = Stored::Entries(row.get("table_id")?, row.get("streamlet_id")?, entries);
            objects.push((entries, row.get("closed_at")?));
        }
        let image = Image::of_all(&mut transaction).await?.without_work();
        transaction.commit().await?;
        let (catalog_id, last_id) = (identity.get("catalog_id")?, identity.get("last_id")?);
        Ok(Contents { catalog_id, taken_at, last_id, image, objects })
    }
}
