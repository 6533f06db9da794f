//! The metadata of Parquet files, and the masks that hide their removed rows and tombstones.

use std::sync::Arc;

use eddyline_api::{Error, Result};
use roaring::RoaringBitmap;

use crate::TableId;
use crate::database::{Row, unreadable};
use crate::database::{Transaction, first_row, values};
use crate::{FileId, record};

/// A Parquet file.
#[derive(Debug, Clone, PartialEq)]
pub struct File {
    pub id: FileId,
    /// The number of stored rows, including masked ones.
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    /// The file's statistics and root checksums, encoded by the storage crate.
    pub summary: Arc<[u8]>,
    pub mask: Arc<Mask>,
    /// When a row of the file was first removed, on the catalog's clock. Meaningless while `mask.removed` is empty.
    pub removed_at: u64,
    /// The table's `files_revision` when the file was added or last changed. It increases whenever `mask` or `settled`
    /// changes.
    pub revision: u64,
    /// The id of the file's sorted run: a set of files whose rows ascend by `sorted_by` when the files are read in
    /// `run_position` order.
    pub run: FileId,
    pub run_position: u64,
    /// The ids of the sort columns, joined by commas.
    pub sorted_by: String,
    /// How many times the rows have been written to Parquet: 1 after conversion. A rewrite, such as a merge, adds 1 to
    /// the highest count among its inputs.
    pub writes: u64,
    /// When the file's rows were converted from the log, on the catalog's clock. A merged file has the latest time
    /// among its inputs.
    pub converted_at: u64,
    /// Whether the file's primary keys have been deduplicated. Across all of a table's settled files, each key has at
    /// most one row that is not removed.
    pub settled: bool,
}

/// The positions of a file's rows that no query returns. No row is in both sets.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Mask {
    /// Rows that were deleted, expired or replaced by a newer version. A merge drops them.
    pub removed: RoaringBitmap,
    /// Rows that mark their primary key as deleted. A merge keeps them.
    pub tombstones: RoaringBitmap,
}

impl File {
    /// A settled file that forms a sorted run by itself.
    pub fn new(id: FileId, rows: u64, summary: Vec<u8>) -> Self {
        Self {
            id,
            rows,
            stored_bytes: 0,
            decoded_bytes: 0,
            summary: summary.into(),
            mask: Arc::default(),
            removed_at: 0,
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
            removed_at: row.get("removed_at")?,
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

    /// The number of rows that are not removed, tombstones included.
    pub fn live_rows(&self) -> u64 {
        self.rows - self.mask.removed.len()
    }

    /// The number of rows that are neither removed nor tombstones.
    pub fn visible_rows(&self) -> u64 {
        self.live_rows() - self.mask.tombstones.len()
    }

    /// A copy of the file whose mask also removes `rows`.
    #[must_use]
    pub fn without(&self, rows: &RoaringBitmap) -> Self {
        let mask = Mask { removed: &self.mask.removed | rows, tombstones: &self.mask.tombstones - rows };
        Self { mask: Arc::new(mask), ..self.clone() }
    }
}

impl Mask {
    /// Returns `None` for an empty mask, which is stored as NULL.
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

/// Increments the table's `files_revision` and returns it. Every file that the transaction adds or changes must get
/// that revision.
pub(crate) async fn bump_files_revision(transaction: &mut Transaction, table: TableId) -> Result<u64> {
    let sql = "UPDATE tables SET files_revision = files_revision + 1 WHERE id = $1 RETURNING files_revision";
    first_row(transaction.rows(sql, values![table]).await?)?.get("files_revision")
}
