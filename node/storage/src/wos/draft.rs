//! An entry that is being put together, and its encoding for the log.

use arrow::array::RecordBatch;
use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::{Position, StreamId, StreamletId};

use super::block::{cipher, context};
use super::compress::{self, Compressed, Piece};
use super::entry::{BlockInfo, Header, StreamRows};
use crate::Layout;

/// The content of an entry that is yet to be written.
#[derive(Default)]
pub struct Draft {
    /// The new position of each stream that the entry changes. The checkpoints are plain text here; `encode` encrypts
    /// them if the table is encrypted.
    pub positions: Vec<(StreamId, Position)>,
    pub runs: Vec<StreamRows>,
    /// The rows that `runs` describes, in the table's columns. A table with a primary key has one more column at the
    /// end, which is NULL, `delete`, or `patch` followed by a JSON array of the columns that the row sets.
    pub pieces: Vec<Piece>,
}

impl Draft {
    /// Returns the entry's bytes, and each block's rows for the cache.
    pub(crate) fn encode(
        mut self,
        layout: &Layout,
        streamlet: StreamletId,
        number: u64,
        fragment: u64,
    ) -> Result<(Bytes, Vec<RecordBatch>)> {
        let (cipher, mut infos, mut blocks, mut cached) = (cipher(layout, streamlet), vec![], vec![], vec![]);
        for Compressed { rows, bytes, decoded_bytes } in compress::finish(layout, self.pieces)? {
            let stored: Bytes = match &cipher {
                Some(cipher) => cipher.encrypt(&context(number, blocks.len()), &bytes)?.into(),
                None => bytes,
            };
            let (stored_bytes, checksum) = (stored.len() as u64, crc32fast::hash(&stored).to_le_bytes());
            infos.push(BlockInfo { rows: rows.num_rows() as u64, stored_bytes, decoded_bytes, checksum });
            blocks.push(stored);
            cached.push(rows);
        }
        if infos.iter().map(|block| block.rows).sum::<u64>() != self.runs.iter().map(|run| run.rows).sum::<u64>() {
            return Err(Error::internal("an entry's runs and blocks disagree"));
        }
        if let Some(key) = layout.text_key() {
            self.positions.iter_mut().try_for_each(|(stream, position)| key.encrypt_checkpoint(*stream, position))?;
        }
        let header = Header {
            schema_version: layout.schema_version,
            positions: self.positions,
            runs: self.runs,
            blocks: infos,
            ..Header::new(streamlet, number, fragment)
        };
        Ok((header.encode(&blocks)?, cached))
    }
}
