//! The records of a file's index, and their bytes.

use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::FileId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Zone;
use crate::Layout;
use crate::cipher::Cipher;

const VERSION: u8 = 1;
pub const INDEX_HEADER: [u8; 5] = [b'E', b'D', b'I', b'X', VERSION];
/// A summary of version 2 is one of version 1 followed by its additions.
const SUMMARY_VERSION: u8 = 2;
/// The summary's place, as far as caches and encryption are concerned. No section lies there.
pub const SUMMARY_OFFSET: u64 = u64::MAX;

/// Some bytes of an object, and their checksum.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
    checksum: [u8; 4],
}

/// The root, kept in the catalog.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub row_group_rows: Vec<usize>,
    /// All that follows the last page in the Parquet file.
    pub footer: Extent,
    /// What Parquet's modular encryption mixes into each page of this file; empty if it is not encrypted.
    pub file_aad: Vec<u8>,
    /// By ascending id.
    pub columns: Vec<ColumnSummary>,
    #[serde(skip)]
    pub additions: Vec<Addition>,
}

/// Something that the table's spec asks for.
#[derive(Serialize, Deserialize)]
pub enum Addition {
    /// `shards` is a `Vec<Vec<Extent>>`: for each row group, its `Shard`s.
    Bloom { column: u32, shards: Extent },
    /// Likewise, with shards of a dictionary.
    Text { column: u32, unicode_version: (u8, u8, u8), shards: Extent },
    /// `blocks` is a `Vec<ProjectionBlock>`.
    Projection { columns: Vec<u32>, blocks: Extent },
    /// The file's `column` holds the values at `path` of `source`.
    Hint { column: u32, source: u32, path: String },
}

#[derive(Serialize, Deserialize)]
pub struct ColumnSummary {
    pub id: u32,
    pub column_type: ColumnType,
    pub nullable: bool,
    /// The position of its first leaf among the file's Parquet columns.
    pub first_leaf: usize,
    /// The size of all its pages.
    pub stored_bytes: u64,
    pub zone: Zone,
    /// A `Vec<Chunk>`, one for each row group.
    pub chunks: Extent,
}

/// One column in one row group.
#[derive(Serialize, Deserialize)]
pub struct Chunk {
    pub zone: Zone,
    /// A `Vec<Zone>`, one for each granule.
    pub granules: Extent,
    /// A `PageList` for each leaf.
    pub leaves: Vec<Extent>,
}

#[derive(Serialize, Deserialize)]
pub struct PageList {
    pub dictionary: Option<Extent>,
    pub pages: Vec<Page>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    /// One more than its last row, within the row group.
    pub end_row: usize,
    /// In the Parquet file, header included.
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

/// Turns records into bytes and back, encrypted if the table is.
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

    /// `name` is what errors call the summary.
    pub fn decode_summary(&self, bytes: &[u8], name: &str) -> Result<Summary> {
        let checked = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
        let summary = match checked.and_then(|(body, _)| body.split_first()) {
            Some((&VERSION, body)) => self.decode(SUMMARY_OFFSET, body),
            Some((&SUMMARY_VERSION, body)) => {
                self.decode(SUMMARY_OFFSET, body).map(|(summary, additions)| Summary { additions, ..summary })
            }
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
        // Without additions, a node of the earlier release can read the file during a rolling upgrade.
        let (version, body) = match summary.additions.is_empty() {
            true => (VERSION, self.codec.encode(SUMMARY_OFFSET, summary)?),
            false => (SUMMARY_VERSION, self.codec.encode(SUMMARY_OFFSET, &(summary, &summary.additions))?),
        };
        let mut encoded = [vec![version], body].concat();
        encoded.extend(crc32fast::hash(&encoded).to_le_bytes());
        Ok((self.bytes, encoded))
    }
}
