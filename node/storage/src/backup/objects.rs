//! The objects of a backup: their names, and their way out of a store and into another.

use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{FileId, Stored, StreamletId, TableId};

use crate::Store;
use crate::store::paths::{self, LogId};

/// Well above the entries of any fragment.
const MAX_ENTRIES: u64 = 10_000;

pub fn name(object: &Stored) -> String {
    match object {
        Stored::Parquet(table, file) => format!("{table}-{file}.parquet"),
        Stored::Index(table, file) => format!("{table}-{file}.index"),
        Stored::Entries(table, streamlet, entries) => {
            format!("{table}-{streamlet}-{}-{}.log", entries.start, entries.end)
        }
    }
}

fn parse(name: &str) -> Option<Stored> {
    let (numbers, kind) = name.split_once('.')?;
    match (kind, &numbers.split('-').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?[..]) {
        ("parquet", &[table, file]) => Some(Stored::Parquet(TableId(table), FileId(file))),
        ("index", &[table, file]) => Some(Stored::Index(TableId(table), FileId(file))),
        ("log", &[table, streamlet, first, end]) if end.checked_sub(first)? <= MAX_ENTRIES => {
            Some(Stored::Entries(TableId(table), StreamletId(streamlet), first..end))
        }
        _ => None,
    }
}

impl Store {
    /// The bytes of an object as a backup keeps them, still encrypted if its table is.
    pub async fn export(&self, name: &str) -> Result<Bytes> {
        let object = parse(name).ok_or_else(|| Error::invalid_request(format!("{name:?} is no object of a backup")))?;
        let path = match object {
            Stored::Parquet(table, file) => paths::parquet(table, file),
            Stored::Index(table, file) => paths::index(table, file),
            Stored::Entries(table, streamlet, entries) => {
                return self.export_entries(LogId { table, streamlet }, entries).await;
            }
        };
        match self.get(&path).await? {
            Some(bytes) => Ok(bytes),
            None => Err(self.missing(&path, Error::damaged(self.name(&path), "it is missing")).await),
        }
    }

    pub(super) async fn import(&self, object: &Stored, bytes: Bytes) -> Result<()> {
        match object.clone() {
            Stored::Parquet(table, file) => self.put(&paths::parquet(table, file), bytes).await,
            Stored::Index(table, file) => self.put(&paths::index(table, file), bytes).await,
            Stored::Entries(table, streamlet, entries) => {
                self.import_entries(LogId { table, streamlet }, entries, bytes).await
            }
        }
    }
}
