//! Reading zones and rows from one file.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, new_empty_array};
use arrow::compute::filter;
use bytes::Bytes;
use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::{File, FileId};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;

use super::bloom::{Probes, Shard};
use super::index::{Addition, Chunk, Codec, ColumnSummary, Extent, PageList, SUMMARY_OFFSET, Summary};
use super::pages::{self, LeafPages};
use super::{Cached, Files, GRANULE_ROWS, Granules, Selection, Zone, Zones};
use crate::{Column, Layout, Meter, arrow_field, arrow_type, paths};

static UNKNOWN: Zone = Zone::UNKNOWN;

/// One file, read as the table's present columns.
pub struct FileReader {
    files: Arc<Files>,
    pub(super) layout: Arc<Layout>,
    meter: Arc<Meter>,
    id: FileId,
    summary: Arc<Summary>,
    caches_pages: bool,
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
        Ok(FileReader { files, layout, meter, id: file.id, summary: unpack(summary)?, caches_pages: true })
    }

    /// For reading through the file once, which should not push the pages of queries out of the cache.
    pub fn open_once(self: &Arc<Self>, layout: &Arc<Layout>, file: &File) -> Result<FileReader> {
        Ok(FileReader { caches_pages: false, ..self.open(layout, file, &Arc::default())? })
    }
}

impl FileReader {
    /// The number of rows in each row group.
    pub fn row_groups(&self) -> &[usize] {
        &self.summary.row_group_rows
    }

    /// The position in the file of the row group's first row.
    pub fn first_row(&self, row_group: usize) -> usize {
        self.row_groups()[..row_group].iter().sum()
    }

    /// Whether the table had the column when the file was written.
    pub fn has(&self, column: &Column) -> bool {
        self.stored(column).is_some()
    }

    /// Whether the file has every index and projection that the table has now.
    pub fn has_indexes(&self) -> bool {
        let Layout { columns, blooms, texts, projections, .. } = &*self.layout;
        blooms.iter().all(|column| self.bloom(&columns[*column]).is_some())
            && texts.iter().all(|column| self.text_index(&columns[*column]).is_some())
            && projections.iter().all(|projection| self.projection_blocks(projection).is_some())
    }

    /// The granules that may hold one of the probed values, going by the column's bloom index.
    pub async fn granules_with(&self, column: &Column, row_group: usize, probes: &Probes) -> Result<Granules> {
        let Some(bloom) = self.bloom(column) else { return Ok(Granules::ALL) };
        let shards = &self.section::<Vec<Vec<Extent>>>(bloom).await?[row_group];
        let look_up = |(shard, hashes): (usize, Vec<u64>)| async move {
            Result::<_>::Ok(self.section::<Shard>(shards[shard]).await?.granules_with(&hashes))
        };
        let found = try_join_all(probes.by_shard(shards.len()).into_iter().map(look_up)).await?;
        Ok(Granules(found.into_iter().fold(0, |all, granules| all | granules.0)))
    }

    pub fn stored_bytes(&self, column: &Column) -> u64 {
        self.stored(column)
            .or_else(|| self.stored(&column.hint.as_ref()?.source))
            .map_or(0, |stored| stored.stored_bytes)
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
        match &column.hint {
            Some(hint) if !self.has(column) => {
                column.extract(&self.read_stored(&hint.source, row_group, selection).await?)
            }
            _ => self.read_stored(column, row_group, selection).await,
        }
    }

    async fn read_stored(&self, column: &Column, row_group: usize, selection: &Selection) -> Result<ArrayRef> {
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

    /// Reads the columns at these positions in the layout, all at once.
    pub async fn read_all(&self, columns: &[usize], row_group: usize, selection: &Selection) -> Result<Vec<ArrayRef>> {
        try_join_all(columns.iter().map(|column| self.read(&self.layout.file_columns[*column], row_group, selection)))
            .await
    }

    /// The selected rows in the layout's `file_columns`.
    pub async fn file_rows(&self, row_group: usize, selection: &Selection) -> Result<RecordBatch> {
        let arrays = self.read_all(&Vec::from_iter(0..self.layout.file_columns.len()), row_group, selection).await?;
        RecordBatch::try_new(self.layout.file_schema.clone(), arrays).map_err(Error::internal)
    }

    /// Checks what `file_rows` does not read: the Parquet footer, and the rest of the index.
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
        for addition in self.additions() {
            match addition {
                Addition::Bloom { shards, .. } => {
                    for shard in self.section::<Vec<Vec<Extent>>>(*shards).await?.iter().flatten() {
                        self.section::<Shard>(*shard).await?;
                    }
                }
                Addition::Text { shards, .. } => self.verify_text_index(*shards).await?,
                Addition::Projection { blocks, .. } => self.verify_projection(*blocks).await?,
                Addition::Hint { .. } => {}
            }
        }
        Ok(())
    }

    pub(super) fn additions(&self) -> &[Addition] {
        &self.summary.additions
    }

    fn bloom(&self, column: &Column) -> Option<Extent> {
        let id = self.with_zones(column)?.id;
        self.additions().iter().find_map(|addition| match addition {
            Addition::Bloom { column, shards } if *column == id => Some(*shards),
            _ => None,
        })
    }

    fn stored(&self, column: &Column) -> Option<&ColumnSummary> {
        let columns = &self.summary.columns;
        let by_id = |id| columns.binary_search_by_key(&id, |stored| stored.id).ok().map(|position| &columns[position]);
        let Some(hint) = &column.hint else { return by_id(column.id) };
        let stored = self.additions().iter().find_map(|addition| match addition {
            Addition::Hint { column, source, path } if *source == hint.source.id && *path == hint.path => {
                by_id(*column)
            }
            _ => None,
        });
        // What did not fit an earlier type may fit this one.
        stored.filter(|stored| stored.column_type == column.column_type)
    }

    /// The stored column, if its bounds and hashes mean the same in the present type.
    pub(super) fn with_zones(&self, column: &Column) -> Option<&ColumnSummary> {
        self.stored(column).filter(|stored| match (&stored.column_type, &column.column_type) {
            (ColumnType::Float32, ColumnType::Float64) => true,
            (ColumnType::Decimal { scale: old, .. }, ColumnType::Decimal { scale: new, .. }) => old == new,
            (old, new) => old == new || old.integer_range().and(new.integer_range()).is_some(),
        })
    }

    async fn chunks(&self, stored: &ColumnSummary) -> Result<Arc<Vec<Chunk>>> {
        self.section(stored.chunks).await
    }

    pub(super) async fn section<T: DeserializeOwned + Send + Sync + 'static>(&self, extent: Extent) -> Result<Arc<T>> {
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
        let mut pages = self.read_pages(extents.iter().map(|(_, extent)| *extent).collect()).await?;

        if let Some(cipher) = self.layout.key.as_ref().map(|key| key.derive("parquet", self.id.0).cipher()) {
            for (bytes, (page, extent)) in pages.iter_mut().zip(extents) {
                let plain =
                    pages::decrypt(&cipher, &self.summary.file_aad, (row_group, stored.first_leaf + leaf), page, bytes);
                *bytes = plain
                    .ok_or_else(|| self.damage(format!("the page at byte {} cannot be decrypted", extent.offset)))?;
            }
        }
        let pages = LeafPages { has_dictionary: list.dictionary.is_some(), pages, rows: wanted.len() };
        let array = pages::decode(arrow_field("column", &stored.column_type, stored.nullable), leaf, pages);
        filter(&array.map_err(|error| self.damage(error))?, &wanted).map_err(Error::internal)
    }

    /// The pages as they are stored, checked.
    async fn read_pages(&self, extents: Vec<Extent>) -> Result<Vec<Bytes>> {
        self.meter.add_bytes(extents.iter().map(|extent| extent.length).sum());
        let cache = self.files.pages.as_ref().filter(|_| self.caches_pages);
        let mut pages: Vec<_> = extents.iter().map(|extent| cache?.get(&(self.id, extent.offset))).collect();
        let missing: Vec<_> = (0..pages.len()).filter(|page| pages[*page].is_none()).collect();
        let ranges: Vec<_> = missing.iter().map(|page| extents[*page].range()).collect();
        for (page, bytes) in missing.into_iter().zip(self.files.store.read(&self.path(), &ranges, &self.meter).await?) {
            let extent = extents[page];
            if !extent.matches(&bytes) {
                return Err(self.damage(format!("the page at byte {} fails its checksum", extent.offset)));
            }
            // A copy, since a slice would keep the whole of a joined range alive.
            cache.iter().for_each(|cache| cache.insert((self.id, extent.offset), Bytes::copy_from_slice(&bytes)));
            pages[page] = Some(bytes);
        }
        Ok(pages.into_iter().flatten().collect())
    }

    fn path(&self) -> String {
        paths::parquet(self.layout.table, self.id)
    }

    pub(super) fn damage(&self, fault: impl std::fmt::Display) -> Error {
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
