//! The record types of a file's index, and their encoding. Fields are stored by position, so changing them changes the
//! format.

use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::FileId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Zone;
use crate::Layout;
use crate::encryption::cipher::Cipher;

const VERSION: u8 = 1;
pub const INDEX_HEADER: [u8; 5] = [b'E', b'D', b'I', b'X', VERSION];
/// The format version of the summaries that are written now. A version 2 summary is a version 1 summary followed by the
/// list of secondary indexes. Both versions can be read.
const SUMMARY_VERSION: u8 = 2;
/// A made-up byte offset for the summary. The cache and the encryption identify each part of an index by its offset in
/// the index object. The summary has no real offset, because it is stored in the catalog, so it uses a value that no
/// other part can have.
pub const SUMMARY_OFFSET: u64 = u64::MAX;

/// A byte range in an object, with the checksum of those bytes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
    checksum: [u8; 4],
}

/// The root of a file's index, stored in the catalog.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub row_group_rows: Vec<usize>,
    /// The extent of everything after the last page in the Parquet file.
    pub footer: Extent,
    /// Parquet's `aad_file_unique`, which is needed to decrypt a page. Empty if the file is not encrypted.
    pub file_aad: Vec<u8>,
    /// Sorted by column id.
    pub columns: Vec<ColumnSummary>,
    #[serde(skip)]
    pub secondary_indexes: Vec<SecondaryIndex>,
}

/// A secondary index that the file has, or a column that stores a hint's values. Columns are given by id.
#[derive(Serialize, Deserialize)]
pub enum SecondaryIndex {
    /// `shards` points to a `Vec<Vec<Extent>>`: for each row group, the extents of its bloom shards.
    Bloom { column: u32, shards: Extent },
    /// `shards` points to a `Vec<Vec<Extent>>`: for each row group, the extents of its token dictionary's shards.
    Text { column: u32, unicode_version: (u8, u8, u8), shards: Extent },
    /// `blocks` points to a `Vec<ProjectionBlock>`.
    Projection { columns: Vec<u32>, blocks: Extent },
    /// The file's `column` holds the values at `path` in the JSON column `source`.
    Hint { column: u32, source: u32, path: String },
}

#[derive(Serialize, Deserialize)]
pub struct ColumnSummary {
    pub id: u32,
    pub column_type: ColumnType,
    pub nullable: bool,
    /// The position of this column's first Parquet column in the file. A nested column has several Parquet columns.
    pub first_leaf: usize,
    /// The total size of the column's pages.
    pub stored_bytes: u64,
    pub zone: Zone,
    /// Points to a `Vec<Chunk>`, with one chunk per row group.
    pub chunks: Extent,
}

/// One column in one row group.
#[derive(Serialize, Deserialize)]
pub struct Chunk {
    pub zone: Zone,
    /// Points to a `Vec<Zone>`, with one zone per granule.
    pub granules: Extent,
    /// For each leaf (Parquet column) of the column, the extent of its `PageList`.
    pub leaves: Vec<Extent>,
}

#[derive(Serialize, Deserialize)]
pub struct PageList {
    pub dictionary: Option<Extent>,
    pub pages: Vec<Page>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    /// The exclusive end of the page's rows, counted within the row group.
    pub end_row: usize,
    /// The page's bytes in the Parquet file, including its header.
    pub extent: Extent,
}

impl Extent {
    pub fn of(object: &[u8], offset: usize, length: usize) -> Self {
        let checksum = crc32fast::hash(&object[offset..offset + length]).to_le_bytes();
        Self { offset: offset as u64, length: length as u64, checksum }
    }

    pub fn range(&self) -> std::ops::Range<u64> {
        self.offset..self.offset + self.length
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        crc32fast::hash(bytes).to_le_bytes() == self.checksum
    }
}

/// Encodes and decodes index records, and encrypts them if the table is encrypted.
pub struct Codec(Option<Cipher>);

impl Codec {
    pub fn new(layout: &Layout, file: FileId) -> Self {
        Self(layout.key.as_ref().map(|key| key.derive("index", file.0).cipher()))
    }

    fn encode(&self, offset: u64, record: &impl Serialize) -> Result<Vec<u8>> {
        let plain = postcard::to_stdvec(record).map_err(Error::internal)?;
        match &self.0 {
            Some(cipher) => cipher.encrypt(&offset.to_le_bytes(), &plain),
            None => Ok(plain),
        }
    }

    pub fn decode<T: DeserializeOwned>(&self, offset: u64, bytes: &[u8]) -> Option<T> {
        match &self.0 {
            Some(cipher) => postcard::from_bytes(&cipher.decrypt(&offset.to_le_bytes(), bytes)?).ok(),
            None => postcard::from_bytes(bytes).ok(),
        }
    }

    /// `name` describes the summary in error messages.
    pub fn decode_summary(&self, bytes: &[u8], name: &str) -> Result<Summary> {
        let checked = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
        let summary = match checked.and_then(|(body, _)| body.split_first()) {
            Some((&VERSION, body)) => self.decode(SUMMARY_OFFSET, body),
            Some((&SUMMARY_VERSION, body)) => self
                .decode(SUMMARY_OFFSET, body)
                .map(|(summary, secondary_indexes)| Summary { secondary_indexes, ..summary }),
            Some((version, _)) => {
                return Err(Error::unavailable(format!("{name} has format version {version}; run a newer Eddyline")));
            }
            None => return Err(Error::damaged(name, "it fails its checksum")),
        };
        summary.ok_or_else(|| Error::damaged(name, "it cannot be decoded"))
    }
}

pub struct IndexWriter {
    codec: Codec,
    bytes: Vec<u8>,
}

impl IndexWriter {
    pub fn new(codec: Codec) -> Self {
        Self { codec, bytes: INDEX_HEADER.into() }
    }

    pub fn add(&mut self, section: &impl Serialize) -> Result<Extent> {
        let offset = self.bytes.len();
        self.bytes.extend(self.codec.encode(offset as u64, section)?);
        Ok(Extent::of(&self.bytes, offset, self.bytes.len() - offset))
    }

    /// Returns the index object and the encoded summary.
    pub fn finish(self, summary: &Summary) -> Result<(Vec<u8>, Vec<u8>)> {
        let body = self.codec.encode(SUMMARY_OFFSET, &(summary, &summary.secondary_indexes))?;
        let mut encoded = [vec![SUMMARY_VERSION], body].concat();
        encoded.extend(crc32fast::hash(&encoded).to_le_bytes());
        Ok((self.bytes, encoded))
    }
}
