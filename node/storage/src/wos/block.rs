//! Reads log blocks. A block is up to about 2 MiB of an entry's rows as Arrow IPC, compressed and then, if the table has
//! a key, encrypted.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::StreamletId;

use super::entry::BlockInfo;
use super::{Entry, Log};
use crate::encryption::cipher::Cipher;
use crate::schema::layout::{OFFSET_ID, STREAM_ID, from_ipc};
use crate::{Column, Layout, Meter};

pub(super) const BLOCK_BYTES: u64 = 2 << 20;

/// A reference to a range of rows in one stored block.
#[derive(Debug, Clone)]
pub struct BlockRef {
    entry: Arc<Entry>,
    index: usize,
    /// The position of the block's first row within the entry.
    first_row: u64,
    /// The block's byte offset within the object.
    offset: u64,
    /// The referenced rows, counted from the start of the block.
    rows: Range<usize>,
    /// The block's stored bytes, if they were read together with the entry's header.
    stored: Option<Bytes>,
}

/// Decoded rows, in the columns that the table had when they were written.
#[derive(Debug, Clone)]
pub struct Block {
    batch: RecordBatch,
    origin: BlockRef,
}

impl Block {
    /// Takes the rows that `origin` refers to out of `whole`, which holds all the rows of the stored block.
    fn new(whole: &RecordBatch, origin: &BlockRef) -> Self {
        Self { batch: whole.slice(origin.rows.start, origin.rows()), origin: origin.clone() }
    }

    /// The values of `column`, which may be any of the layout's `file_columns`, in the column's current type.
    pub fn column(&self, column: &Column) -> Result<ArrayRef> {
        if let Some(hint) = &column.hint {
            return column.extract(&self.column(&hint.source)?);
        }
        match (self.batch.column_by_name(&column.id.to_string()), column.id) {
            (Some(stored), _) => column.widen(stored),
            (None, STREAM_ID | OFFSET_ID) => Ok(self.origin.identity()[usize::from(column.id == OFFSET_ID)].clone()),
            (None, _) => column.fill(self.batch.num_rows()),
        }
    }

    /// The rows as batches with the layout's `file_columns`. A column that was added after the block was written has
    /// its default value repeated in every row. A large default would make a single batch huge, so the rows may be
    /// split into several batches.
    pub fn file_rows(self, layout: &Layout) -> impl Iterator<Item = Result<RecordBatch>> {
        let row_bytes: u64 = layout.columns.iter().map(Column::fill_bytes).sum();
        let (rows, step) = (self.batch.num_rows(), (2 * BLOCK_BYTES).div_ceil(row_bytes.max(1)) as usize);
        (0..rows).step_by(step).map(move |start| {
            let (first, length) = (self.origin.rows.start + start, step.min(rows - start));
            let origin = BlockRef { rows: first..first + length, ..self.origin.clone() };
            let part = Self { batch: self.batch.slice(start, length), origin };
            let columns = layout.file_columns.iter().map(|column| part.column(column)).collect::<Result<_>>()?;
            RecordBatch::try_new(layout.file_schema.clone(), columns).map_err(Error::internal)
        })
    }
}

impl BlockRef {
    /// Lists the blocks of `entries`. If `offsets` is given, the entries must belong to one stream, and the blocks are
    /// trimmed to the rows at those offsets.
    pub fn within(entries: &[Arc<Entry>], offsets: Option<Range<u64>>) -> Vec<Self> {
        let mut blocks = Vec::new();
        for entry in entries {
            let base = entry.header.runs.first().map_or(0, |run| run.first_offset);
            let (mut first_row, mut offset) = (0, entry.body_offset);
            for (index, block) in entry.header.blocks.iter().enumerate() {
                let row_at = |offset: u64| offset.saturating_sub(base + first_row).min(block.rows) as usize;
                let rows =
                    offsets.as_ref().map_or(0..block.rows as usize, |wanted| row_at(wanted.start)..row_at(wanted.end));
                if !rows.is_empty() {
                    blocks.push(Self { entry: entry.clone(), index, first_row, offset, rows, stored: None });
                }
                first_row += block.rows;
                offset += block.stored_bytes;
            }
        }
        blocks
    }

    /// Attaches the block's bytes from `object`, which holds its entry, so that reading it needs no request.
    pub(super) fn prefetched(self, object: &Bytes) -> Self {
        let Range { start, end } = self.range();
        let stored = (end <= object.len() as u64).then(|| object.slice(start as usize..end as usize));
        Self { stored, ..self }
    }

    fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.entry.header.blocks[self.index].stored_bytes
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.entry.header.blocks[self.index].stored_bytes
    }

    /// The block's log, and the position in it of the first referenced row, as `(entry, row in the entry)`.
    pub(super) fn position(&self) -> (StreamletId, (u64, u64)) {
        (self.entry.header.streamlet, (self.entry.header.number, self.first_row + self.rows.start as u64))
    }

    /// Whether `next` belongs to the same fragment, and no row was trimmed away between this block and `next`.
    pub(super) fn is_followed_by(&self, next: &Self) -> bool {
        let fragment = |block: &Self| (block.entry.header.streamlet, block.entry.header.fragment);
        let reaches_end = self.rows.end as u64 == self.entry.header.blocks[self.index].rows;
        fragment(self) == fragment(next) && reaches_end && next.rows.start == 0
    }

    pub fn decoded_bytes(&self) -> u64 {
        self.entry.header.blocks[self.index].decoded_bytes
    }

    /// The rows in order, as ranges of offsets, each with the id of its stream.
    pub fn offsets(&self) -> impl Iterator<Item = (u64, Range<u64>)> {
        let wanted = self.first_row + self.rows.start as u64..self.first_row + self.rows.end as u64;
        let mut run_end = 0;
        self.entry.header.runs.iter().filter_map(move |run| {
            let run_start = run_end;
            run_end += run.rows;
            let rows = wanted.start.max(run_start)..wanted.end.min(run_end);
            let offset = |row: u64| run.first_offset + row - run_start;
            (!rows.is_empty()).then(|| (run.stream.0, offset(rows.start)..offset(rows.end)))
        })
    }

    /// Builds the two columns that identify each row: its stream id and its offset.
    fn identity(&self) -> [ArrayRef; 2] {
        let (mut streams, mut offsets) = (Vec::new(), Vec::new());
        for (stream, range) in self.offsets() {
            offsets.extend(range);
            streams.resize(offsets.len(), stream);
        }
        [Arc::new(UInt64Array::from(streams)), Arc::new(UInt64Array::from(offsets))]
    }
}

impl Log {
    /// Reads a block through the cache.
    pub(super) async fn block(&self, layout: &Layout, block: &BlockRef, meter: &Meter) -> Result<Block> {
        let header = &block.entry.header;
        let key = (header.streamlet, header.number, block.index);
        let load = async {
            self.expect_readers(header.streamlet);
            let batch = self.load(layout, block, meter).await?;
            Result::<_>::Ok((block.decoded_bytes() + 256 * batch.num_columns() as u64, batch))
        };
        Ok(Block::new(&self.blocks.get_or_insert_async(&key, load).await?.1, block))
    }

    /// Reads a block without using the cache, for callers that will not read it again.
    pub async fn block_once(&self, layout: &Layout, block: &BlockRef) -> Result<Block> {
        Ok(Block::new(&self.load(layout, block, &Meter::default()).await?, block))
    }

    async fn load(&self, layout: &Layout, block: &BlockRef, meter: &Meter) -> Result<RecordBatch> {
        let (entry, index, number) = (&block.entry, block.index, block.entry.header.number);
        let recent = || block.clone().prefetched(&self.objects.get(&(entry.header.streamlet, number))?).stored;
        let stored = match block.stored.clone().or_else(recent) {
            Some(stored) => stored,
            None => self.store.read(&entry.path, &[block.range()], meter).await?.remove(0),
        };
        // Decode here, not on a blocking thread. The allocator returns a freed block to the thread that allocated it,
        // and a pool of seldom used threads would each sit on dozens of them.
        tokio::task::consume_budget().await;
        decode(&stored, &entry.header.blocks[index], cipher(layout, entry.header.streamlet), context(number, index))
            .map_err(|fault| {
                Error::damaged(self.store.name(&entry.path), format!("block {index} of entry {number} {fault}"))
            })
    }
}

pub(super) fn cipher(layout: &Layout, streamlet: StreamletId) -> Option<Cipher> {
    layout.key.as_ref().map(|key| key.derive("log", streamlet.0).cipher())
}

/// The associated data for encryption, which binds a block to its position in the log.
pub(super) fn context(entry: u64, block: usize) -> Vec<u8> {
    [entry.to_le_bytes(), (block as u64).to_le_bytes()].concat()
}

pub(crate) fn is_intact(stored: &[u8], info: &BlockInfo) -> bool {
    crc32fast::hash(stored).to_le_bytes() == info.checksum
}

fn decode(
    stored: &[u8],
    info: &BlockInfo,
    cipher: Option<Cipher>,
    context: Vec<u8>,
) -> Result<RecordBatch, &'static str> {
    if !is_intact(stored, info) {
        return Err("fails its checksum");
    }
    let decrypted = cipher.map(|cipher| cipher.decrypt(&context, stored).ok_or("cannot be decrypted")).transpose()?;
    let ipc = zstd::bulk::decompress(decrypted.as_deref().unwrap_or(stored), info.decoded_bytes as usize);
    let batch = ipc.ok().and_then(|ipc| from_ipc(ipc).ok()).filter(|batch| batch.num_rows() as u64 == info.rows);
    batch.ok_or("cannot be decoded")
}
