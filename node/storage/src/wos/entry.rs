//! The format of a log entry: a fixed-size prefix, a header, then the blocks. Prefix and header together are the
//! *head*.

use std::fmt;
use std::time::SystemTime;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Position, StreamId, StreamletId};
use serde::{Deserialize, Serialize};

use super::LogId;

pub const MAGIC: &[u8; 4] = b"EDWL";
const VERSION: u32 = 1;
/// The prefix has four 4-byte fields: magic, version, header length, and a checksum of those three and the header.
pub const PREFIX_BYTES: usize = 16;

/// Consecutive rows of one stream. Rows of the default stream use the streamlet's id as their `stream`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct StreamRows {
    pub stream: StreamId,
    pub first_offset: u64,
    pub rows: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockInfo {
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    pub checksum: [u8; 4],
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub streamlet: StreamletId,
    pub number: u64,
    /// The number of the first entry in this entry's fragment. It lets a takeover rebuild the writer's fragments.
    pub fragment: u64,
    pub committed_at_micros: u64,
    pub schema_version: u64,
    /// True for the empty entry with which a takeover ends a log. It takes the entry number that the writer would use
    /// next.
    pub seal: bool,
    /// The new position of each stream that this entry changes.
    pub positions: Vec<(StreamId, Position)>,
    /// Which stream each of the entry's rows belongs to. The first element describes the first `runs[0].rows` rows, the
    /// second element the rows after those, and so on.
    pub runs: Vec<StreamRows>,
    pub(crate) blocks: Vec<BlockInfo>,
}

/// A stored entry's header and location. Its blocks are read separately.
#[derive(Debug)]
pub struct Entry {
    pub header: Header,
    pub(crate) path: String,
    pub(crate) offset: u64,
    /// The byte offset of the first block in the object at `path`. The entry itself starts at `offset`.
    pub(crate) body_offset: u64,
}

/// Why stored bytes could not be read as the expected entry.
#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    CutShort,
    Checksum,
    Misplaced,
    LaterVersion(u32),
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CutShort => formatter.write_str("is missing or cut short"),
            Self::Checksum => formatter.write_str("fails its checksum"),
            Self::Misplaced => formatter.write_str("holds another entry's content"),
            Self::LaterVersion(version) => write!(formatter, "has format version {version}; run a newer Eddyline"),
        }
    }
}

impl Fault {
    pub fn error(&self, object: impl fmt::Display, number: u64) -> Error {
        match self {
            Self::LaterVersion(_) => Error::unavailable(format!("entry {number} in {object} {self}")),
            _ => Error::damaged(object, format!("entry {number} {self}")),
        }
    }
}

impl Entry {
    pub fn rows(&self) -> u64 {
        self.header.blocks.iter().map(|block| block.rows).sum()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.end() - self.offset
    }

    /// The memory needed to convert the entry's rows to Parquet.
    pub fn decoded_bytes(&self) -> u64 {
        self.header.blocks.iter().map(|block| block.decoded_bytes + block.rows * crate::ROW_OVERHEAD_BYTES).sum()
    }

    pub(crate) fn end(&self) -> u64 {
        self.body_offset + self.header.blocks.iter().map(|block| block.stored_bytes).sum::<u64>()
    }

    /// Parses an entry from its first bytes, `head`, and checks that it is entry `number` of `log`. `path` and `offset`
    /// say where it is stored.
    pub(crate) fn parse(head: &[u8], log: LogId, number: u64, path: String, offset: u64) -> Result<Self, Fault> {
        let header = Header::decode(head)?;
        if (header.streamlet, header.number) != (log.streamlet, number) {
            return Err(Fault::Misplaced);
        }
        Ok(Self { header, path, offset, body_offset: offset + head_bytes(head) as u64 })
    }
}

fn word(head: &[u8], index: usize) -> Option<u32> {
    head.get(index * 4..)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// The combined length of the prefix and the header, according to the prefix.
pub(crate) fn head_bytes(head: &[u8]) -> usize {
    PREFIX_BYTES + word(head, 2).unwrap_or(0) as usize
}

fn checksum(head: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&head[..12]);
    hasher.update(&head[PREFIX_BYTES..]);
    hasher.finalize()
}

impl Header {
    pub(super) fn new(streamlet: StreamletId, number: u64, fragment: u64) -> Self {
        let committed_at_micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Self {
            streamlet,
            number,
            fragment,
            committed_at_micros,
            schema_version: 0,
            seal: false,
            positions: Default::default(),
            runs: Default::default(),
            blocks: Default::default(),
        }
    }

    pub(crate) fn decode(head: &[u8]) -> Result<Self, Fault> {
        let head = head.get(..head_bytes(head)).ok_or(Fault::CutShort)?;
        if !head.starts_with(MAGIC) || word(head, 3) != Some(checksum(head)) {
            return Err(Fault::Checksum);
        }
        match word(head, 1) {
            Some(VERSION) => postcard::from_bytes(&head[PREFIX_BYTES..]).map_err(|_| Fault::Checksum),
            version => Err(Fault::LaterVersion(version.unwrap_or_default())),
        }
    }

    pub(super) fn encode(&self, blocks: &[Bytes]) -> Result<Bytes> {
        let header = postcard::to_stdvec(self).map_err(Error::internal)?;
        let length = u32::try_from(header.len()).map_err(Error::internal)?;
        let mut bytes = [MAGIC, &VERSION.to_le_bytes(), &length.to_le_bytes(), &[0; 4], header.as_slice()].concat();
        let checksum = checksum(&bytes);
        bytes[12..PREFIX_BYTES].copy_from_slice(&checksum.to_le_bytes());
        bytes.reserve_exact(blocks.iter().map(Bytes::len).sum());
        blocks.iter().for_each(|block| bytes.extend_from_slice(block));
        Ok(bytes.into())
    }
}

pub(crate) fn encode_seal(streamlet: StreamletId, number: u64) -> Result<Bytes> {
    Header { seal: true, ..Header::new(streamlet, number, number) }.encode(&[])
}
