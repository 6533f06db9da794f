//! Reads columns from a [`Span`] of log blocks, through the column cache.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use eddyline_api::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};

use super::{BlockRef, Log};
use crate::columns::Encoded;
use crate::columns::cache::{ChunkId, Cost};
use crate::ros::{Caching, Selection};
use crate::{Column, Layout, Meter};

/// A span ends once it has this many decoded bytes, rows or blocks.
const SPAN_BYTES: u64 = 16 << 20;
const SPAN_ROWS: usize = 1 << 16;
const SPAN_BLOCKS: usize = 256;
/// The most decoded bytes of blocks that one read fetches at once.
const CONCURRENT_BYTES: u64 = 4 << 20;

/// Consecutive blocks of one fragment. A query reads a span as it reads a row group of a file.
#[derive(Clone)]
pub struct Span {
    blocks: Arc<[BlockRef]>,
    rows: usize,
}

impl Span {
    /// Groups `blocks` into spans. No span crosses into another fragment, so converting one fragment leaves the spans
    /// of the others unchanged, and their cached columns usable.
    pub fn group(blocks: &[BlockRef]) -> Vec<Self> {
        let (mut spans, mut start, mut bytes, mut rows) = (Vec::new(), 0, 0, 0);
        for (end, block) in (1..).zip(blocks) {
            bytes += block.decoded_bytes();
            rows += block.rows();
            let is_full = bytes >= SPAN_BYTES || rows >= SPAN_ROWS || end - start == SPAN_BLOCKS;
            if is_full || !blocks.get(end).is_some_and(|next| block.is_followed_by(next)) {
                spans.push(Self { blocks: blocks[start..end].into(), rows });
                (start, bytes, rows) = (end, 0, 0);
            }
        }
        spans
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The stored size of the blocks that hold selected rows.
    pub fn stored_bytes(&self, selection: &Selection) -> u64 {
        self.selected(selection).map(|(block, ..)| block.stored_bytes()).sum()
    }

    /// Each block that holds selected rows, with the position of its first row in the span, and those rows.
    fn selected(&self, selection: &Selection) -> impl Iterator<Item = (&BlockRef, usize, Selection)> {
        let with_rows = self.blocks.iter().scan(0, |end, block| {
            let start = std::mem::replace(end, *end + block.rows());
            Some((block, start, selection.within(&(start..*end))))
        });
        with_rows.filter(|(.., rows)| !rows.is_empty())
    }
}

enum Lookup {
    Hit(Encoded),
    /// Read only the wanted rows.
    Miss,
    /// Read the whole chunk, and cache it.
    Admit,
}

impl Log {
    /// The values of `columns` in the selected rows of `span`. Counts requests in `meter`, but no bytes: a block is
    /// stored whole, so its bytes should count once however many of its columns are read.
    pub async fn read(
        &self,
        layout: &Layout,
        (span, selection): (&Span, &Selection),
        columns: &[&Column],
        meter: &Meter,
        caching: Caching,
    ) -> Result<Vec<Encoded>> {
        if selection.is_empty() {
            return Ok(columns.iter().map(|column| new_empty_array(column.field.data_type()).into()).collect());
        }
        let sources =
            Vec::from_iter(columns.iter().map(|column| column.hint.as_ref().map_or(*column, |it| &it.source)));
        let (whole, (streamlet, first)) = (Selection::of_range(0..span.rows), span.blocks[0].position());
        let cost = Cost { needed: span.stored_bytes(selection), whole: span.stored_bytes(&whole) };
        let id_of = |column: &Column| ChunkId::OfLog {
            streamlet,
            first,
            rows: span.rows,
            schema: layout.schema_key(),
            column: column.id,
        };
        let look_up = |column: &&Column| match caching == Caching::Columns && !column.column_type.is_nested() {
            true => match self.columns.get(id_of(column)) {
                Some(chunk) => Lookup::Hit(chunk.values.clone()),
                None if self.columns.admits(id_of(column), cost) => Lookup::Admit,
                None => Lookup::Miss,
            },
            false => Lookup::Miss,
        };
        let lookups = Vec::from_iter(sources.iter().map(look_up));
        let reads = sources.iter().zip(&lookups).filter_map(|(column, lookup)| match lookup {
            Lookup::Hit(_) => None,
            Lookup::Miss => Some((*column, selection)),
            Lookup::Admit => Some((*column, &whole)),
        });
        let needed = if lookups.iter().any(|lookup| matches!(lookup, Lookup::Admit)) { &whole } else { selection };
        let mut arrays = self.decode(layout, (span, needed), &Vec::from_iter(reads), meter).await?.into_iter();

        let mut decoded = || arrays.next().map(Encoded::from).ok_or_else(|| Error::internal("a column was not read"));
        let finish = |((column, source), lookup): ((&&Column, &Column), Lookup)| {
            let select = |chunk: Encoded| chunk.select(selection).map_err(Error::internal);
            let mut values = match lookup {
                Lookup::Hit(chunk) => select(chunk)?,
                Lookup::Miss => decoded()?,
                Lookup::Admit => select(self.columns.insert(id_of(source), &decoded()?, None)?)?,
            };
            if column.hint.is_some() {
                values.values = column.extract(&values.values)?;
            }
            Ok(values)
        };
        columns.iter().zip(sources).zip(lookups).map(finish).collect()
    }

    /// Decodes the blocks that hold the `needed` rows. Returns one array for each of `reads`, which names a column and
    /// some of the needed rows.
    async fn decode(
        &self,
        layout: &Layout,
        (span, needed): (&Span, &Selection),
        reads: &[(&Column, &Selection)],
        meter: &Meter,
    ) -> Result<Vec<ArrayRef>> {
        if reads.is_empty() {
            return Ok(Vec::new());
        }
        let largest = span.blocks.iter().map(BlockRef::decoded_bytes).max().unwrap_or(0);
        let blocks = Vec::from_iter(span.selected(needed).map(|(block, start, _)| async move {
            Result::<_>::Ok((self.block(layout, block, meter).await?, start..start + block.rows()))
        }));
        let mut blocks = stream::iter(blocks).buffered(CONCURRENT_BYTES.div_ceil(largest.max(1)) as usize);
        let mut pieces = vec![Vec::new(); reads.len()];
        while let Some((block, rows)) = blocks.try_next().await? {
            for (pieces, (column, selection)) in pieces.iter_mut().zip(reads) {
                // Copy the values out, so that the block can be freed before the next one is decoded.
                let own = selection.within(&rows).shifted_down(rows.start);
                let values = Encoded::shared(block.column(column)?).select(&own).and_then(|values| values.detached());
                pieces.push(values.map_err(Error::internal)?);
            }
        }
        let join = |pieces: Vec<ArrayRef>| concat(&Vec::from_iter(pieces.iter().map(AsRef::as_ref)));
        pieces.into_iter().map(|pieces| join(pieces).map_err(Error::internal)).collect()
    }
}
