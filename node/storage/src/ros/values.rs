//! Reads column values from a file. Only the pages that hold selected rows are fetched, for all columns together.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, RecordBatch, new_empty_array};
use arrow::buffer::BooleanBuffer;
use bytes::Bytes;
use eddyline_api::{ColumnType, Error, Result};

use super::pages::{self, LeafDecoder, LeafPages, Text};
use super::{FileReader, Selection};
use crate::index::records::{Chunk, ColumnSummary, Extent, PageList};
use crate::{Column, arrow_field, arrow_type};

/// The pages of one Parquet column that hold selected rows, and which of their rows are selected.
struct Needs {
    /// Each page's number within the column chunk (`None` for the dictionary page), and its extent.
    pages: Vec<(Option<usize>, Extent)>,
    /// The first row of each data page. Here and in `wanted`, rows are counted from 0 across `pages`, ignoring the
    /// pages that are not needed.
    first_rows: Vec<usize>,
    wanted: BooleanBuffer,
}

impl Needs {
    fn new(list: &PageList, selection: &Selection) -> Self {
        let mut pages = Vec::from_iter(list.dictionary.map(|extent| (None, extent)));
        let (mut first_rows, mut wanted, mut end) = (Vec::new(), BooleanBufferBuilder::new(0), 0);
        while let Some(row) = selection.first_from(end) {
            let page = list.pages.partition_point(|page| page.end_row <= row);
            let start = page.checked_sub(1).map_or(0, |previous| list.pages[previous].end_row);
            end = list.pages[page].end_row;
            pages.push((Some(page), list.pages[page].extent));
            first_rows.push(wanted.len());
            selection.append_bits(start..end, &mut wanted);
        }
        Self { pages, first_rows, wanted: wanted.finish() }
    }
}

impl FileReader {
    /// The column's values in the selected rows.
    pub async fn read(&self, column: &Column, row_group: usize, selection: &Selection) -> Result<ArrayRef> {
        Ok(self.read_columns(&[column], row_group, selection, Text::Plain).await?.remove(0))
    }

    /// Like `read`, for several columns, given by their positions in the layout's `file_columns`.
    pub async fn read_all(&self, columns: &[usize], row_group: usize, selection: &Selection) -> Result<Vec<ArrayRef>> {
        self.read_all_as(columns, row_group, selection, Text::Plain).await
    }

    /// Like `read_all`, with a choice of how string columns are returned.
    pub async fn read_all_as(
        &self,
        columns: &[usize],
        row_group: usize,
        selection: &Selection,
        text: Text,
    ) -> Result<Vec<ArrayRef>> {
        let columns: Vec<_> = columns.iter().map(|column| &self.layout.file_columns[*column]).collect();
        self.read_columns(&columns, row_group, selection, text).await
    }

    /// The selected rows as a batch with all of the layout's `file_columns`.
    pub async fn file_rows(&self, row_group: usize, selection: &Selection) -> Result<RecordBatch> {
        let arrays =
            self.read_columns(&Vec::from_iter(&self.layout.file_columns), row_group, selection, Text::Plain).await?;
        RecordBatch::try_new(self.layout.file_schema.clone(), arrays).map_err(Error::internal)
    }

    async fn read_columns(
        &self,
        columns: &[&Column],
        row_group: usize,
        selection: &Selection,
        text: Text,
    ) -> Result<Vec<ArrayRef>> {
        if selection.is_empty() {
            return Ok(columns.iter().map(|column| new_empty_array(column.field.data_type())).collect());
        }
        let stored: Vec<_> = columns.iter().filter_map(|column| self.stored(self.source(column))).collect();
        let mut leaves = self.read_leaves(&stored, row_group, selection, text).await?.into_iter();
        let assemble = |column: &&Column| {
            let source = self.source(column);
            let values = match self.stored(source) {
                Some(stored) => {
                    let array = pages::zip(&arrow_type(&stored.column_type), &mut leaves);
                    let array = array.map_err(|error| self.damage(error))?;
                    if array.as_any_dictionary_opt().is_some() { array } else { source.widen(&array)? }
                }
                None => source.fill(selection.count())?,
            };
            if std::ptr::eq(source, *column) { Ok(values) } else { column.extract(&values) }
        };
        columns.iter().map(assemble).collect()
    }

    /// The column to read in order to get `column`'s values. This is normally `column` itself. For a hint that the file
    /// does not store, it is the JSON column from which the hint's values are extracted.
    fn source<'a>(&self, column: &'a Column) -> &'a Column {
        column.hint.as_ref().filter(|_| !self.has(column)).map_or(column, |hint| &hint.source)
    }

    /// Reads the selected rows as one array per leaf (Parquet column). A nested column has several leaves.
    async fn read_leaves(
        &self,
        columns: &[&ColumnSummary],
        row_group: usize,
        selection: &Selection,
        text: Text,
    ) -> Result<Vec<ArrayRef>> {
        let chunks = self.sections::<Vec<Chunk>>(&Vec::from_iter(columns.iter().map(|column| column.chunks))).await?;
        let (mut leaves, mut lists) = (Vec::new(), Vec::new());
        for (column, chunks) in columns.iter().zip(&chunks) {
            leaves.extend((0..chunks[row_group].leaves.len()).map(|leaf| (*column, leaf)));
            lists.extend(&chunks[row_group].leaves);
        }
        let needs = Vec::from_iter(self.sections(&lists).await?.iter().map(|list| Needs::new(list, selection)));
        let extents: Vec<_> = needs.iter().flat_map(|needs| &needs.pages).map(|(_, extent)| *extent).collect();
        let mut stored = self.read_pages(&extents).await?.into_iter();

        let cipher = self.layout.key.as_ref().map(|key| key.derive("parquet", self.id.0).cipher());
        let decode = |((column, leaf), needs): ((&ColumnSummary, usize), Needs)| {
            let chunk = (row_group, column.first_leaf + leaf);
            let decrypt = |((page, extent), bytes): (&(_, Extent), Bytes)| match &cipher {
                Some(cipher) => pages::decrypt(cipher, &self.summary.file_aad, chunk, *page, &bytes)
                    .ok_or_else(|| self.damage(format!("the page at byte {} cannot be decrypted", extent.offset))),
                None => Ok(bytes),
            };
            let pages = needs.pages.iter().zip(&mut stored).map(decrypt).collect::<Result<_>>()?;
            let pages = LeafPages { pages, first_rows: needs.first_rows, rows: needs.wanted.len() };
            let text = if column.column_type == ColumnType::String { text } else { Text::Plain };
            self.decoder(column, leaf)?.decode(pages, needs.wanted, text).map_err(|error| self.damage(error))
        };
        leaves.into_iter().zip(needs).map(decode).collect()
    }

    fn decoder(&self, column: &ColumnSummary, leaf: usize) -> Result<Arc<LeafDecoder>> {
        let make = || LeafDecoder::new(arrow_field("column", &column.column_type, column.nullable), leaf).map(Arc::new);
        let key = (column.column_type.clone(), column.nullable, leaf);
        self.files.decoders.get_or_insert_with(&key, make).map_err(Error::internal)
    }

    /// Fetches pages and verifies their checksums. Does not decrypt or decompress them.
    async fn read_pages(&self, extents: &[Extent]) -> Result<Vec<Bytes>> {
        self.meter.add_bytes(extents.iter().map(|extent| extent.length).sum());
        let cache = self.files.pages.as_ref().filter(|_| self.caches_pages);
        let mut pages: Vec<_> = extents.iter().map(|extent| cache?.get(&(self.id, extent.offset))).collect();
        let mut missing: Vec<_> = (0..pages.len()).filter(|page| pages[*page].is_none()).collect();
        missing.sort_by_key(|page| extents[*page].offset);
        let ranges: Vec<_> = missing.iter().map(|page| extents[*page].range()).collect();
        for (page, bytes) in missing.into_iter().zip(self.files.store.read(&self.path(), &ranges, &self.meter).await?) {
            let extent = extents[page];
            if !extent.matches(&bytes) {
                return Err(self.damage(format!("the page at byte {} fails its checksum", extent.offset)));
            }
            if let Some(cache) = cache {
                // Cache a copy. `bytes` may be a slice of a read that covered many pages, and would keep that whole
                // buffer alive.
                cache.insert((self.id, extent.offset), Bytes::copy_from_slice(&bytes));
            }
            pages[page] = Some(bytes);
        }
        Ok(pages.into_iter().flatten().collect())
    }
}
