//! Files, and the masks that hide some of their rows.

use std::sync::Arc;

use eddyline_api::{Error, Result};
use roaring::RoaringBitmap;

use crate::database::{Row, unreadable};
use crate::{FileId, record};

/// A Parquet file.
#[derive(Debug, Clone, PartialEq)]
pub struct File {
    pub id: FileId,
    /// Masked ones too.
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    /// The file's statistics and root checksums, encoded by the storage crate.
    pub summary: Arc<[u8]>,
    pub mask: Arc<Mask>,
    /// Changes with the mask and with `settled`.
    pub revision: u64,
    /// The files of a run, taken by `run_position`, ascend by `sorted_by`.
    pub run: FileId,
    pub run_position: u64,
    /// Column ids, joined by commas.
    pub sorted_by: String,
    /// How often its most travelled row was written to a file.
    pub writes: u64,
    /// When its newest row first reached a file.
    pub converted_at: u64,
    /// Among a table's settled files, a primary key has at most one row that is not removed.
    pub settled: bool,
}

/// The positions of a file's rows that no query returns. No row is in both sets.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Mask {
    /// Deleted, expired or replaced. A merge leaves these out.
    pub removed: RoaringBitmap,
    /// Versions that say that their key is deleted. A merge keeps these.
    pub tombstones: RoaringBitmap,
}

impl File {
    /// A settled file that is a run by itself.
    pub fn new(id: FileId, rows: u64, summary: Vec<u8>) -> Self {
        Self {
            id,
            rows,
            stored_bytes: 0,
            decoded_bytes: 0,
            summary: summary.into(),
            mask: Arc::default(),
            revision: 0,
            run: id,
            run_position: 0,
            sorted_by: String::new(),
            writes: 1,
            converted_at: 0,
            settled: true,
        }
    }

    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        let id = row.get("id")?;
        Ok(Self {
            stored_bytes: row.get("stored_bytes")?,
            decoded_bytes: row.get("decoded_bytes")?,
            mask: Mask::decode(id, row.optional("mask")?)?,
            revision: row.get("revision")?,
            run: row.get("run_id")?,
            run_position: row.get("run_position")?,
            sorted_by: row.get("sorted_by")?,
            writes: row.get("writes")?,
            converted_at: row.get("converted_at")?,
            settled: row.get("settled")?,
            ..Self::new(id, row.get("row_count")?, row.get("summary")?)
        })
    }

    /// The rows that are not removed, tombstones included.
    pub fn live_rows(&self) -> u64 {
        self.rows - self.mask.removed.len()
    }

    /// The live rows that are not tombstones.
    pub fn visible_rows(&self) -> u64 {
        self.live_rows() - self.mask.tombstones.len()
    }

    /// The file with these rows removed as well.
    #[must_use]
    pub fn without(&self, rows: &RoaringBitmap) -> Self {
        let mask = Mask { removed: &self.mask.removed | rows, tombstones: &self.mask.tombstones - rows };
        Self { mask: Arc::new(mask), ..self.clone() }
    }
}

impl Mask {
    pub(crate) fn encode(&self) -> Result<Option<Vec<u8>>> {
        let bytes = |rows: &RoaringBitmap| {
            let (mut rows, mut bytes) = (rows.clone(), Vec::new());
            rows.optimize();
            rows.serialize_into(&mut bytes).map(|()| bytes).map_err(Error::internal)
        };
        (*self != Self::default())
            .then(|| record::encode(&(bytes(&self.removed)?, bytes(&self.tombstones)?)))
            .transpose()
    }

    pub(crate) fn decode(file: FileId, bytes: Option<Vec<u8>>) -> Result<Arc<Self>> {
        let Some(bytes) = bytes else { return Ok(Arc::default()) };
        let name = format!("the mask of file {file}");
        let (removed, tombstones) = record::decode(&bytes, &name)?;
        let rows = |bytes: Vec<u8>| RoaringBitmap::deserialize_from(&*bytes).map_err(|error| unreadable(&name, error));
        Ok(Arc::new(Self { removed: rows(removed)?, tombstones: rows(tombstones)? }))
    }
}
