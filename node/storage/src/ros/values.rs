//! Reads column values from a file. A cached chunk needs no request. Of the other chunks, only the pages that hold
//! selected rows are fetched, for all columns together.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch, new_empty_array};
use arrow::buffer::BooleanBuffer;
use bytes::Bytes;
use eddyline_api::{Error, Result};

use super::disk_cache::Object;
use super::pages::{self, LeafDecoder, LeafPages};
use super::{Caching, FileReader, Selection};
use crate::columns::Encoded;
use crate::columns::cache::{CachedChunk, ChunkId, ChunkIndex, Cost};
use crate::index::records::{Chunk, ColumnSummary, Extent, PageList};
use crate::{Column, arrow_field, arrow_type};

/// The pages of one leaf (Parquet column) that hold selected rows, and which of their rows are selected.
struct Needs<'a> {
    column: &'a ColumnSummary,
    /// The leaf's position among those of `column`.
    leaf: usize,
    /// Each page's number within the column chunk (`None` for the dictionary page), and its extent.
    pages: Vec<(Option<usize>, Extent)>,
    /// The first row of each data page. Here and in `wanted`, rows are counted from 0 across `pages`, ignoring the
    /// pages that are not needed.
    first_rows: Vec<usize>,
    wanted: BooleanBuffer,
}

impl<'a> Needs<'a> {
    fn new(column: &'a ColumnSummary, leaf: usize, list: &PageList, selection: &Selection) -> Self {
        let mut pages = Vec::from_iter(list.dictionary.map(|extent| (None, extent)));
        let (mut first_rows, mut wanted) = (Vec::new(), BooleanBufferBuilder::new(0));
        for (page, rows) in selected_pages(list, selection) {
            pages.push((Some(page), list.pages[page].extent));
            first_rows.push(wanted.len());
            selection.append_bits(rows, &mut wanted);
        }
        Self { column, leaf, pages, first_rows, wanted: wanted.finish() }
    }
}

/// The number and the rows of each data page that holds a selected row.
fn selected_pages(list: &PageList, selection: &Selection) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (pages, mut next) = (&list.pages, 0);
    let start_of = |page: usize| page.checked_sub(1).map_or(0, |previous| pages[previous].end_row);
    std::iter::from_fn(move || {
        let row = selection.first_from(start_of(next))?;
        if pages[next].end_row <= row {
            next += pages[next..].partition_point(|page| page.end_row <= row);
        }
        next += 1;
        Some((next - 1, start_of(next - 1)..start_of(next)))
    })
}

/// The stored size of the pages that hold selected rows.
fn needed_bytes(list: &PageList, selection: &Selection) -> u64 {
    let pages: u64 = match selection.as_range() {
        Some(rows) => {
            let page_of = |row: usize| list.pages.partition_point(|page| page.end_row <= row);
            list.pages[page_of(rows.end - 1)].extent.range().end - list.pages[page_of(rows.start)].extent.offset
        }
        None => selected_pages(list, selection).map(|(page, _)| list.pages[page].extent.length).sum(),
    };
    pages + list.dictionary.map_or(0, |extent| extent.length)
}

impl FileReader {
    /// The column's values in the selected rows.
    pub async fn read(&self, column: &Column, row_group: usize, selection: &Selection) -> Result<ArrayRef> {
        self.read_encoded(&[column], row_group, selection).await?[0].detached().map_err(Error::internal)
    }

    /// Like `read`, for several columns, given by their positions in the layout's `file_columns`.
    pub async fn read_all(&self, columns: &[usize], row_group: usize, selection: &Selection) -> Result<Vec<ArrayRef>> {
        let columns: Vec<_> = columns.iter().map(|column| &self.layout.file_columns[*column]).collect();
        let encoded = self.read_encoded(&columns, row_group, selection).await?;
        encoded.into_iter().map(|column| column.detached().map_err(Error::internal)).collect()
    }

    /// The selected rows as a batch with all of the layout's `file_columns`.
    pub async fn file_rows(&self, row_group: usize, selection: &Selection) -> Result<RecordBatch> {
        let arrays = self.read_all(&Vec::from_iter(0..self.layout.file_columns.len()), row_group, selection).await?;
        RecordBatch::try_new(self.layout.file_schema.clone(), arrays).map_err(Error::internal)
    }

    /// Like `read_all`, but leaves a column dictionary-encoded if it is stored or cached that way.
    pub async fn read_encoded(
        &self,
        columns: &[&Column],
        row_group: usize,
        selection: &Selection,
    ) -> Result<Vec<Encoded>> {
        if selection.is_empty() {
            return Ok(columns.iter().map(|column| new_empty_array(column.field.data_type()).into()).collect());
        }
        let sources: Vec<_> = columns.iter().map(|column| self.source(column)).collect();
        let stored = sources.iter().filter_map(|(_, stored)| *stored);
        let cached = self.read_cached(stored.clone(), row_group, selection)?;
        let missing = stored.zip(&cached).filter(|(_, cached)| cached.is_none()).map(|(stored, _)| stored);
        let mut read = match &Vec::from_iter(missing)[..] {
            [] => Vec::new(),
            // Boxed, since this future is large, and would be copied around even when it does not run.
            missing => Box::pin(self.read_chunks(missing, row_group, selection)).await?,
        }
        .into_iter();
        let mut chunks = cached.into_iter().map(|cached| cached.or_else(|| read.next()));
        let assemble = |(column, (source, stored)): (&&Column, (&Column, Option<_>))| {
            let mut values = match stored.and_then(|_| chunks.next()?) {
                Some(values) => values,
                None => source.fill(selection.count())?.into(),
            };
            if values.values.data_type() != source.field.data_type() {
                values.values = source.widen(&values.values)?;
            }
            if !std::ptr::eq(source, *column) {
                values.values = column.extract(&values.values)?;
            }
            Ok(values)
        };
        columns.iter().zip(sources).map(assemble).collect()
    }

    /// The column to read in order to get `column`'s values, with its summary if the file stores it. This is normally
    /// `column` itself. For a hint that the file does not store, it is the JSON column from which the hint's values are
    /// extracted.
    fn source<'a>(&'a self, column: &'a Column) -> (&'a Column, Option<&'a ColumnSummary>) {
        match (self.stored(column), &column.hint) {
            (None, Some(hint)) => (&hint.source, self.stored(&hint.source)),
            (stored, _) => (column, stored),
        }
    }

    /// The column's key in the column cache. `None` if this reader does not cache the column.
    fn chunk_id(&self, column: &ColumnSummary, row_group: usize) -> Option<ChunkId> {
        let is_cached = self.caching == Caching::Columns && !column.column_type.is_nested();
        is_cached.then_some(ChunkId::OfFile { file: self.id, row_group, column: column.id })
    }

    /// Like [`Self::read_chunks`], but gives `None` for each column that is not cached.
    fn read_cached<'a>(
        &self,
        columns: impl Iterator<Item = &'a ColumnSummary>,
        row_group: usize,
        selection: &Selection,
    ) -> Result<Vec<Option<Encoded>>> {
        let chunks = Vec::from_iter(columns.map(|column| self.files.columns.get(self.chunk_id(column, row_group)?)));
        let indexes = || chunks.iter().flatten().filter_map(|chunk| chunk.index.as_ref());
        self.meter.add_sections(self.id, indexes().flat_map(|index| index.sections.clone()));
        self.meter.add_bytes(indexes().map(|index| needed_bytes(&index.pages, selection)).sum());
        let select =
            |chunk: &Option<Arc<CachedChunk>>| chunk.as_ref().map(|it| it.values.select(selection)).transpose();
        chunks.iter().map(select).collect::<Result<_, _>>().map_err(Error::internal)
    }

    /// Reads the selected rows of each column from its pages, in the type that the file stores it in.
    async fn read_chunks(
        &self,
        columns: &[&ColumnSummary],
        row_group: usize,
        selection: &Selection,
    ) -> Result<Vec<Encoded>> {
        let chunks = self.sections::<Vec<Chunk>>(&Vec::from_iter(columns.iter().map(|column| column.chunks))).await?;
        let extents = Vec::from_iter(chunks.iter().flat_map(|chunks| chunks[row_group].leaves.iter().copied()));
        let lists = self.sections::<PageList>(&extents).await?;
        let (mut lists, whole) = (lists.iter(), Selection::of_range(0..self.row_groups()[row_group]));

        let (mut admissions, mut needs) = (Vec::new(), Vec::new());
        for (column, chunks) in columns.iter().zip(&chunks) {
            let leaves = Vec::from_iter(lists.by_ref().take(chunks[row_group].leaves.len()));
            let bytes = |selection| leaves.iter().map(|list| needed_bytes(list, selection)).sum();
            let cost = Cost { needed: bytes(selection), whole: bytes(&whole) };
            self.meter.add_bytes(cost.needed);
            let admitted = self.chunk_id(column, row_group).filter(|id| self.files.columns.admits(*id, cost));
            let rows = if admitted.is_some() { &whole } else { selection };
            needs.extend(leaves.iter().enumerate().map(|(leaf, list)| Needs::new(column, leaf, list, rows)));
            let sections = || [column.chunks.range(), chunks[row_group].leaves[0].range()];
            admissions.push(admitted.map(|id| (id, ChunkIndex { pages: leaves[0].clone(), sections: sections() })));
        }

        let mut leaves = self.read_leaves(needs, row_group).await?.into_iter();
        let finish = |(column, admission): (&&ColumnSummary, Option<_>)| {
            let array =
                pages::zip(&arrow_type(&column.column_type), &mut leaves).map_err(|error| self.damage(error))?;
            let values = Encoded::of_decoded(array).map_err(Error::internal)?;
            let Some((id, index)) = admission else { return Ok(values) };
            self.files.columns.insert(id, &values, Some(index))?.select(selection).map_err(Error::internal)
        };
        columns.iter().zip(admissions).map(finish).collect()
    }

    /// Fetches and decodes pages, and returns one array for each of `needs`.
    async fn read_leaves(&self, needs: Vec<Needs<'_>>, row_group: usize) -> Result<Vec<ArrayRef>> {
        let extents: Vec<_> = needs.iter().flat_map(|needs| &needs.pages).map(|(_, extent)| *extent).collect();
        let mut stored = self.read_pages(&extents).await?.into_iter();
        let cipher = self.layout.key.as_ref().map(|key| key.derive("parquet", self.id.0).cipher());
        let decode = |Needs { column, leaf, pages, first_rows, wanted }| {
            let chunk = (row_group, column.first_leaf + leaf);
            let decrypt = |((page, extent), bytes): (&(_, Extent), Bytes)| match &cipher {
                Some(cipher) => pages::decrypt(cipher, &self.summary.file_aad, chunk, *page, &bytes)
                    .ok_or_else(|| self.damage(format!("the page at byte {} cannot be decrypted", extent.offset))),
                None => Ok(bytes),
            };
            let pages = pages.iter().zip(&mut stored).map(decrypt).collect::<Result<_>>()?;
            let pages = LeafPages { pages, first_rows, rows: wanted.len() };
            self.decoder(column, leaf)?.decode(pages, wanted).map_err(|error| self.damage(error))
        };
        needs.into_iter().map(decode).collect()
    }

    fn decoder(&self, column: &ColumnSummary, leaf: usize) -> Result<Arc<LeafDecoder>> {
        let make = || LeafDecoder::new(arrow_field("column", &column.column_type, column.nullable), leaf).map(Arc::new);
        let key = (column.column_type.clone(), column.nullable, leaf);
        self.files.decoders.get_or_insert_with(&key, make).map_err(Error::internal)
    }

    /// Fetches pages and verifies their checksums. Does not decrypt or decompress them.
    async fn read_pages(&self, extents: &[Extent]) -> Result<Vec<Bytes>> {
        let mut order = Vec::from_iter(0..extents.len());
        order.sort_by_key(|page| extents[*page].offset);
        let ranges = Vec::from_iter(order.iter().map(|page| extents[*page].range()));
        let verified = |stored: Vec<Bytes>| {
            let mut pages = vec![Bytes::new(); extents.len()];
            for (page, bytes) in order.iter().zip(stored) {
                if !extents[*page].matches(&bytes) {
                    return Err(self.damage(format!("the page at byte {} fails its checksum", extents[*page].offset)));
                }
                pages[*page] = bytes;
            }
            Ok(pages)
        };
        let length = self.summary.footer.range().end;
        self.fetch(&Object { file: self.id, is_index: false, path: self.path(), length }, &ranges, verified).await
    }
}
