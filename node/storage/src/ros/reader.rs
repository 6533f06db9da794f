//! Reading zones and rows from one file.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, new_empty_array};
use arrow::compute::filter;
use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::{File, FileId};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;

use super::index::{Chunk, Codec, ColumnSummary, Extent, PageList, SUMMARY_OFFSET, Summary};
use super::pages::{self, LeafPages};
use super::{Cached, Files, GRANULE_ROWS, Zone, Zones};
use crate::layout::schema_of;
use crate::{Column, Layout, Meter, arrow_field, arrow_type, paths};

static UNKNOWN: Zone = Zone::UNKNOWN;

/// Rows of a row group, as ascending ranges.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selection(Vec<Range<usize>>);

impl Selection {
    /// Adds rows that lie after all the present ones.
    pub fn push(&mut self, rows: Range<usize>) {
        match self.0.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if last.end == rows.start => last.end = rows.end,
            _ => self.0.push(rows),
        }
    }

    /// The rows at these ascending positions among the selected ones.
    pub fn at(&self, positions: impl Iterator<Item = usize>) -> Self {
        let (mut range, mut passed) = (0, 0);
        let row = |position: usize| {
            while position - passed >= self.0[range].len() {
                (range, passed) = (range + 1, passed + self.0[range].len());
            }
            self.0[range].start + position - passed
        };
        positions.map(row).map(|row| row..row + 1).collect()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }

    pub fn rows(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().cloned().flatten()
    }
}

impl FromIterator<Range<usize>> for Selection {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut selection = Self::default();
        ranges.into_iter().for_each(|rows| selection.push(rows));
        selection
    }
}

/// One file, read as the table's present columns.
pub struct FileReader {
    files: Arc<Files>,
    layout: Arc<Layout>,
    meter: Arc<Meter>,
    id: FileId,
    summary: Arc<Summary>,
}

fn cached<T: Send + Sync + 'static>(value: T, stored_bytes: usize) -> Cached {
    // Records take up to this much more room in memory than encoded.
    Cached { value: Arc::new(value), memory_bytes: 128 + 6 * stored_bytes as u64 }
}

fn unpack<T: Send + Sync + 'static>(cached: Cached) -> Result<Arc<T>> {
    cached.value.downcast().map_err(|_| Error::internal("two index sections share an offset"))
}

impl Files {
    /// Makes no request to the store.
    pub fn open(self: &Arc<Self>, layout: &Arc<Layout>, file: &File, meter: &Arc<Meter>) -> Result<FileReader> {
        let summary = self.sections.get_or_insert_with(&(file.id, SUMMARY_OFFSET), || {
            let name = format!("the catalog's summary of {}", self.store.name(&paths::parquet(layout.table, file.id)));
            let summary = Codec::new(layout, file.id).decode_summary(&file.summary, &name);
            summary.map(|summary| cached(summary, file.summary.len()))
        })?;
        let (files, layout, meter) = (self.clone(), layout.clone(), meter.clone());
        Ok(FileReader { files, layout, meter, id: file.id, summary: unpack(summary)? })
    }
}

impl FileReader {
    /// The number of rows in each row group.
    pub fn row_groups(&self) -> &[usize] {
        &self.summary.row_group_rows
    }

    pub fn stored_bytes(&self, column: &Column) -> u64 {
        self.stored(column).map_or(0, |stored| stored.stored_bytes)
    }

    pub fn zone(&self, column: &Column) -> &Zone {
        self.with_zones(column).map_or(&UNKNOWN, |stored| &stored.zone)
    }

    pub async fn row_group_zones(&self, column: &Column) -> Result<Zones> {
        match self.with_zones(column) {
            Some(stored) => Zones::new(column, self.chunks(stored).await?.iter().map(|chunk| &chunk.zone)),
            None => Zones::new(column, self.row_groups().iter().map(|_| &UNKNOWN)),
        }
    }

    pub async fn granule_zones(&self, column: &Column, row_group: usize) -> Result<Zones> {
        let Some(stored) = self.with_zones(column) else {
            return Zones::new(column, (0..self.row_groups()[row_group].div_ceil(GRANULE_ROWS)).map(|_| &UNKNOWN));
        };
        let granules = self.chunks(stored).await?[row_group].granules;
        Zones::new(column, self.section::<Vec<Zone>>(granules).await?.iter())
    }

    /// The column's values in the selected rows. Only the pages that hold them are read.
    pub async fn read(&self, column: &Column, row_group: usize, selection: &Selection) -> Result<ArrayRef> {
        let Some(stored) = self.stored(column) else { return column.fill(selection.count()) };
        if selection.0.is_empty() {
            return Ok(new_empty_array(column.field.data_type()));
        }
        let chunks = self.chunks(stored).await?;
        let leaves = chunks[row_group].leaves.iter().enumerate();
        let leaves = leaves.map(|(leaf, pages)| self.read_leaf(stored, row_group, leaf, *pages, selection));
        let array = pages::zip(&arrow_type(&stored.column_type), &mut try_join_all(leaves).await?.into_iter());
        column.widen(&array.map_err(|error| self.damage(error))?)
    }

    /// A whole row group in the layout's `file_columns`.
    pub async fn file_rows(&self, row_group: usize) -> Result<RecordBatch> {
        let columns = self.layout.file_columns();
        let selection = std::iter::once(0..self.row_groups()[row_group]).collect();
        let arrays = try_join_all(columns.iter().map(|column| self.read(column, row_group, &selection))).await?;
        RecordBatch::try_new(schema_of(&columns), arrays).map_err(Error::internal)
    }

    /// Checks what `file_rows` does not read: the Parquet footer, and the zones in the index.
    pub async fn verify_metadata(&self) -> Result<()> {
        let footer = self.summary.footer;
        if !footer.matches(&self.files.store.read(&self.path(), &[footer.range()], &self.meter).await?[0]) {
            return Err(self.damage("the footer fails its checksum"));
        }
        for stored in &self.summary.columns {
            for chunk in self.chunks(stored).await?.iter() {
                self.section::<Vec<Zone>>(chunk.granules).await?;
            }
        }
        Ok(())
    }

    fn stored(&self, column: &Column) -> Option<&ColumnSummary> {
        let columns = &self.summary.columns;
        columns.binary_search_by_key(&column.id, |stored| stored.id).ok().map(|position| &columns[position])
    }

    /// The stored column, if its bounds mean the same in the present type.
    fn with_zones(&self, column: &Column) -> Option<&ColumnSummary> {
        self.stored(column).filter(|stored| match (&stored.column_type, &column.column_type) {
            (ColumnType::Float32, ColumnType::Float64) => true,
            (ColumnType::Decimal { scale: old, .. }, ColumnType::Decimal { scale: new, .. }) => old == new,
            (old, new) => old == new || old.integer_range().and(new.integer_range()).is_some(),
        })
    }

    async fn chunks(&self, stored: &ColumnSummary) -> Result<Arc<Vec<Chunk>>> {
        self.section(stored.chunks).await
    }

    async fn section<T: DeserializeOwned + Send + Sync + 'static>(&self, extent: Extent) -> Result<Arc<T>> {
        self.meter.add_section(self.id, extent.offset, extent.length);
        let load = async {
            let path = paths::index(self.layout.table, self.id);
            let bytes = self.files.store.read(&path, &[extent.range()], &self.meter).await?.remove(0);
            let codec = Codec::new(&self.layout, self.id);
            let section = extent.matches(&bytes).then(|| codec.decode::<T>(extent.offset, &bytes)).flatten();
            section.map(|section| cached(section, bytes.len())).ok_or_else(|| {
                Error::damaged(
                    self.files.store.name(&path),
                    format!("the section at byte {} fails its checksum", extent.offset),
                )
            })
        };
        unpack(self.files.sections.get_or_insert_async(&(self.id, extent.offset), load).await?)
    }

    async fn read_leaf(
        &self,
        stored: &ColumnSummary,
        row_group: usize,
        leaf: usize,
        page_list: Extent,
        selection: &Selection,
    ) -> Result<ArrayRef> {
        let list = self.section::<PageList>(page_list).await?;
        let (numbers, wanted) = pages_for(&list, selection);
        let dictionary = list.dictionary.iter().map(|extent| (None, *extent));
        let extents: Vec<_> =
            dictionary.chain(numbers.into_iter().map(|page| (Some(page), list.pages[page].extent))).collect();
        let ranges: Vec<_> = extents.iter().map(|(_, extent)| extent.range()).collect();
        self.meter.add_bytes(extents.iter().map(|(_, extent)| extent.length).sum());
        let mut pages = self.files.store.read(&self.path(), &ranges, &self.meter).await?;

        let cipher = self.layout.key.as_ref().map(|key| key.derive("parquet", self.id.0).cipher());
        for (bytes, (page, extent)) in pages.iter_mut().zip(extents) {
            let fault = |fault: &str| self.damage(format!("the page at byte {} {fault}", extent.offset));
            if !extent.matches(bytes) {
                return Err(fault("fails its checksum"));
            }
            if let Some(cipher) = &cipher {
                let plain =
                    pages::decrypt(cipher, &self.summary.file_aad, (row_group, stored.first_leaf + leaf), page, bytes);
                *bytes = plain.ok_or_else(|| fault("cannot be decrypted"))?;
            }
        }
        let pages = LeafPages { has_dictionary: list.dictionary.is_some(), pages, rows: wanted.len() };
        let array = pages::decode(arrow_field("column", &stored.column_type, stored.nullable), leaf, pages);
        filter(&array.map_err(|error| self.damage(error))?, &wanted).map_err(Error::internal)
    }

    fn path(&self) -> String {
        paths::parquet(self.layout.table, self.id)
    }

    fn damage(&self, fault: impl std::fmt::Display) -> Error {
        Error::damaged(self.files.store.name(&self.path()), fault)
    }
}

/// The pages that hold the selected rows, and which of those pages' rows are selected.
fn pages_for(list: &PageList, selection: &Selection) -> (Vec<usize>, BooleanArray) {
    let (mut numbers, mut wanted) = (Vec::new(), BooleanBufferBuilder::new(0));
    // `wanted` covers the rows before `row`, and the last page taken ends at `page_end`.
    let (mut row, mut page_end) = (0, 0);
    for range in &selection.0 {
        let mut start = range.start;
        while start < range.end {
            if start >= page_end {
                wanted.append_n(page_end - row, false);
                let page = list.pages.partition_point(|page| page.end_row <= start);
                row = page.checked_sub(1).map_or(0, |previous| list.pages[previous].end_row);
                page_end = list.pages[page].end_row;
                numbers.push(page);
            }
            let end = range.end.min(page_end);
            wanted.append_n(start - row, false);
            wanted.append_n(end - start, true);
            (row, start) = (end, end);
        }
    }
    wanted.append_n(page_end - row, false);
    (numbers, BooleanArray::new(wanted.finish(), None))
}
