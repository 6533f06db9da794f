//! Opens a file and reads its index: zones, bloom indexes and other sections. `values.rs` reads the column values.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::{File, FileId};
use futures::future::try_join_all;
use roaring::RoaringBitmap;
use serde::de::DeserializeOwned;

use super::disk_cache::{DiskCache, Object};
use super::{Cached, Caching, Files, GRANULE_ROWS, Granules, Selection};
use crate::index::bloom::{Probes, Shard};
use crate::index::records::{
    Chunk, Codec, ColumnSummary, Extent, INDEX_HEADER, SUMMARY_OFFSET, SecondaryIndex, Summary,
};
use crate::index::{Zone, Zones};
use crate::schema::layout::FIRST_HINT_ID;
use crate::store::paths;
use crate::{Column, Expiry, Layout, Meter};

static UNKNOWN: Zone = Zone::UNKNOWN;
const TAIL_BYTES: u64 = 512 << 10;
/// The offset under which an index's tail is cached. No section has this offset.
const TAIL_OFFSET: u64 = SUMMARY_OFFSET - 1;

/// Reads one file, and presents its rows in the table's current columns, even if it was written under an older spec.
pub struct FileReader {
    pub(crate) files: Arc<Files>,
    pub(crate) layout: Arc<Layout>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) id: FileId,
    pub(crate) summary: Arc<Summary>,
    pub(crate) caching: Caching,
}

fn cached<T: Send + Sync + 'static>(value: T, stored_bytes: usize) -> Cached {
    // An estimate: a decoded record takes up to six times its encoded size.
    Cached { value: Arc::new(value), memory_bytes: 128 + 6 * stored_bytes as u64 }
}

fn unpack<T: Send + Sync + 'static>(cached: Cached) -> Result<Arc<T>> {
    cached.value.downcast().map_err(|_| Error::internal("two index sections share an offset"))
}

impl Files {
    /// Opens a file without any request to the store, since the catalog holds the root of its index in `file.summary`.
    pub fn open(
        self: &Arc<Self>,
        layout: &Arc<Layout>,
        file: &File,
        meter: &Arc<Meter>,
        caching: Caching,
    ) -> Result<FileReader> {
        let summary = self.sections.get_or_insert_with(&(file.id, SUMMARY_OFFSET), || {
            let name = format!("the catalog's summary of {}", self.store.name(&paths::parquet(layout.table, file.id)));
            let summary = Codec::new(layout, file.id).decode_summary(&file.summary, &name);
            summary.map(|summary| cached(summary, file.summary.len()))
        })?;
        let (files, layout, meter) = (self.clone(), layout.clone(), meter.clone());
        Ok(FileReader { files, layout, meter, id: file.id, summary: unpack(summary)?, caching })
    }

    /// Opens a file for a job, which reads it once and has no meter.
    pub fn open_once(self: &Arc<Self>, layout: &Arc<Layout>, file: &File) -> Result<FileReader> {
        self.open(layout, file, &Arc::default(), Caching::None)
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

    /// Whether the file stores the column. False if the column or hint was added after the file was written.
    pub fn has(&self, column: &Column) -> bool {
        self.stored(column).is_some()
    }

    /// Whether the file has every index and projection that the table has now.
    pub fn has_indexes(&self) -> bool {
        let Layout { columns, blooms, texts, projections, .. } = &*self.layout;
        blooms.iter().all(|column| self.bloom(&columns[*column]).is_some())
            && texts.iter().all(|column| self.text_index(columns[*column].id).is_some())
            && projections.iter().all(|projection| self.projection_blocks(projection).is_some())
    }

    /// Whether the file stores a column for every hint that the table has now.
    pub fn has_hints(&self) -> bool {
        self.layout.hints().all(|(column, ..)| self.has(&self.layout.file_columns[column]))
    }

    /// Whether the file has a column that is dropped for good, and so is due to be erased.
    pub fn has_dropped_column(&self) -> bool {
        let is_known = |id| self.layout.file_columns.iter().any(|column| column.id == id);
        self.summary.columns.iter().any(|stored| stored.id < FIRST_HINT_ID && !is_known(stored.id))
    }

    /// Whether some row, removed or not, is a patch or was composed of patches.
    pub fn has_patches(&self) -> bool {
        let stored = self.layout.primary_key.as_ref().and_then(|key| self.stored(&self.layout.file_columns[key.patch]));
        stored.is_some_and(|stored| !stored.zone.is_all_null(self.row_groups().iter().sum()))
    }

    /// Splits `positions`, which count from the start of the file, into one selection per row group. Leaves out the row
    /// groups in which no row is selected.
    pub fn rows_at(&self, positions: &RoaringBitmap) -> Vec<(usize, Selection)> {
        let within = |(row_group, rows): (usize, &usize)| {
            let first = self.first_row(row_group);
            let positions = positions.range(first as u32..(first + rows) as u32);
            (row_group, Selection::of_rows(positions.map(|position| position as usize - first)))
        };
        self.row_groups().iter().enumerate().map(within).filter(|(_, rows)| !rows.is_empty()).collect()
    }

    /// The granules that may hold one of the values in `probes`, according to the column's bloom index. Without an
    /// index, all granules.
    pub async fn granules_with(&self, column: &Column, row_group: usize, probes: &Probes) -> Result<Granules> {
        let Some(bloom) = self.bloom(column) else { return Ok(Granules::ALL) };
        let shards = &self.section::<Vec<Vec<Extent>>>(bloom).await?[row_group];
        let look_up = |(shard, hashes): (usize, Vec<u64>)| async move {
            Result::<_>::Ok(self.section::<Shard>(shards[shard]).await?.granules_with(&hashes))
        };
        let found = try_join_all(probes.by_shard(shards.len()).into_iter().map(look_up)).await?;
        Ok(Granules(found.into_iter().fold(0, |all, granules| all | granules.0)))
    }

    /// The stored size of all the column's pages. If the file lacks a hint column, this is the size of the JSON column
    /// that has to be read instead.
    pub fn stored_bytes(&self, column: &Column) -> u64 {
        self.stored(column)
            .or_else(|| self.stored(&column.hint.as_ref()?.source))
            .map_or(0, |stored| stored.stored_bytes)
    }

    pub fn zone(&self, column: &Column) -> &Zone {
        self.with_zones(column).map_or(&UNKNOWN, |stored| &stored.zone)
    }

    /// Whether some of the file's rows may have expired, and whether all of them have, judging by its zone.
    pub fn has_expired(&self, expiry: &Expiry) -> Result<(bool, bool)> {
        let column = &self.layout.file_columns[expiry.column];
        let zone = Zones::new(column, [self.zone(column)].into_iter())?;
        Ok(expiry.judge(&zone, [self.row_groups().iter().sum()].into_iter())?[0])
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

    /// Checks the parts of the file that [`Self::file_rows`] never reads: the Parquet header and footer, the index's
    /// header, the granules' zones and the secondary indexes.
    pub async fn verify_metadata(&self) -> Result<()> {
        let magic: &[u8] = if self.layout.is_encrypted() { b"PARE" } else { b"PAR1" };
        for (path, header) in [(self.path(), magic), (paths::index(self.layout.table, self.id), &INDEX_HEADER)] {
            let range = 0..header.len() as u64;
            if self.files.store.read(&path, &[range], &self.meter).await?[0] != header {
                return Err(Error::damaged(self.files.store.name(&path), "its first bytes are wrong"));
            }
        }
        let footer = self.summary.footer;
        if !footer.matches(&self.files.store.read(&self.path(), &[footer.range()], &self.meter).await?[0]) {
            return Err(self.damage("the footer fails its checksum"));
        }
        for stored in &self.summary.columns {
            for chunk in self.chunks(stored).await?.iter() {
                self.section::<Vec<Zone>>(chunk.granules).await?;
            }
        }
        for secondary_index in self.secondary_indexes() {
            match secondary_index {
                SecondaryIndex::Bloom { shards, .. } => {
                    for shard in self.section::<Vec<Vec<Extent>>>(*shards).await?.iter().flatten() {
                        self.section::<Shard>(*shard).await?;
                    }
                }
                SecondaryIndex::Text { shards, .. } => self.verify_text_index(*shards).await?,
                SecondaryIndex::Projection { blocks, .. } => self.verify_projection(*blocks).await?,
                SecondaryIndex::Hint { .. } => {}
            }
        }
        Ok(())
    }

    pub(crate) fn secondary_indexes(&self) -> &[SecondaryIndex] {
        &self.summary.secondary_indexes
    }

    fn bloom(&self, column: &Column) -> Option<Extent> {
        let id = self.with_zones(column)?.id;
        self.secondary_indexes().iter().find_map(|secondary_index| match secondary_index {
            SecondaryIndex::Bloom { column, shards } if *column == id => Some(*shards),
            _ => None,
        })
    }

    /// The column's summary; `None` if the file does not store the column. A hint's column is looked up by its JSON
    /// column and JSON path, since its id varies between files.
    pub(crate) fn stored(&self, column: &Column) -> Option<&ColumnSummary> {
        let columns = &self.summary.columns;
        let by_id = |id| columns.binary_search_by_key(&id, |stored| stored.id).ok().map(|position| &columns[position]);
        let Some(hint) = &column.hint else { return by_id(column.id) };
        let stored = self.secondary_indexes().iter().find_map(|secondary_index| match secondary_index {
            SecondaryIndex::Hint { column, source, path } if *source == hint.source.id && *path == hint.path => {
                by_id(*column)
            }
            _ => None,
        });
        // Ignore a hint column that was stored when the hint had another type. The column has NULL wherever a JSON
        // value did not fit that old type, although the value may fit the hint's current type.
        stored.filter(|stored| stored.column_type == column.column_type)
    }

    /// Like `stored`, but `None` if the column's type has changed in a way that invalidates its zone bounds and bloom
    /// hashes.
    pub(crate) fn with_zones(&self, column: &Column) -> Option<&ColumnSummary> {
        self.stored(column).filter(|stored| match (&stored.column_type, &column.column_type) {
            (ColumnType::Float32, ColumnType::Float64) => true,
            (ColumnType::Decimal { scale: old, .. }, ColumnType::Decimal { scale: new, .. }) => old == new,
            (old, new) => old == new || old.integer_range().and(new.integer_range()).is_some(),
        })
    }

    async fn chunks(&self, stored: &ColumnSummary) -> Result<Arc<Vec<Chunk>>> {
        self.section(stored.chunks).await
    }

    pub(crate) async fn section<T: DeserializeOwned + Send + Sync + 'static>(&self, extent: Extent) -> Result<Arc<T>> {
        self.meter.add_sections(self.id, std::iter::once(extent.range()));
        match self.files.sections.get(&(self.id, extent.offset)) {
            Some(cached) => unpack(cached),
            None => Box::pin(self.load_section(extent)).await,
        }
    }

    /// Reads and decodes the parts of the file's index at `extents`. Those that are not cached are loaded concurrently.
    pub(crate) async fn sections<T>(&self, extents: &[Extent]) -> Result<Vec<Arc<T>>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        self.meter.add_sections(self.id, extents.iter().map(Extent::range));
        let cached = extents.iter().map(|extent| self.files.sections.get(&(self.id, extent.offset)).map(unpack));
        match cached.collect() {
            Some(sections) => sections,
            None => Box::pin(try_join_all(extents.iter().map(|extent| self.load_section(*extent)))).await,
        }
    }

    async fn load_section<T: DeserializeOwned + Send + Sync + 'static>(&self, extent: Extent) -> Result<Arc<T>> {
        let load = async {
            let (path, length) = (paths::index(self.layout.table, self.id), self.sections_end());
            let index = Object { file: self.id, is_index: true, path, length };
            let damage = || {
                let fault = format!("the section at byte {} fails its checksum", extent.offset);
                Error::damaged(self.files.store.name(&index.path), fault)
            };
            let verified = |mut stored: Vec<Bytes>| stored.pop().filter(|it| extent.matches(it)).ok_or_else(damage);
            let bytes = match self.in_tail(&index, extent).await? {
                Some(bytes) => bytes,
                None => self.fetch(&index, &[extent.range()], verified).await?,
            };
            let section = Codec::new(&self.layout, self.id).decode::<T>(extent.offset, &bytes);
            section.map(|section| cached(section, bytes.len())).ok_or_else(damage)
        };
        unpack(self.files.sections.get_or_insert_async(&(self.id, extent.offset), load).await?)
    }

    /// Where the index's last section ends. A section is written before the one that points to it, so the summary
    /// points to the last.
    fn sections_end(&self) -> u64 {
        let roots = self.secondary_indexes().iter().filter_map(|secondary_index| match secondary_index {
            SecondaryIndex::Bloom { shards, .. } | SecondaryIndex::Text { shards, .. } => Some(*shards),
            SecondaryIndex::Projection { blocks, .. } => Some(*blocks),
            SecondaryIndex::Hint { .. } => None,
        });
        let roots = roots.chain(self.summary.columns.iter().map(|column| column.chunks));
        roots.map(|root| root.range().end).max().unwrap_or(0)
    }

    /// Reads ascending `ranges` of `object`, through the disk cache if there is one, and passes them to `verified`.
    pub(super) async fn fetch<T>(
        &self,
        object: &Object,
        ranges: &[Range<u64>],
        verified: impl Fn(Vec<Bytes>) -> Result<T>,
    ) -> Result<T> {
        if let Some(disk) = self.disk() {
            if let Ok(value) = verified(disk.read(&self.files.store, object, ranges, &self.meter).await?) {
                return Ok(value);
            }
            // The damage may be in the local copy only.
            disk.forget(object, ranges);
        }
        verified(self.files.store.read(&object.path, ranges, &self.meter).await?)
    }

    fn disk(&self) -> Option<&DiskCache> {
        self.files.disk.as_ref().filter(|_| self.caching != Caching::None)
    }

    /// In a bucket, takes a section out of the index's *tail*: the last bytes of its zones and page lists. One request
    /// fetches the whole tail, which saves a round trip for each level of the index. Returns `None` if the section
    /// must be read by itself.
    async fn in_tail(&self, index: &Object, extent: Extent) -> Result<Option<Bytes>> {
        let end = self.summary.columns.iter().map(|column| column.chunks.range().end).max().unwrap_or(0);
        // A tail that is too large to stay cached would be fetched again for each section.
        let tail = end.saturating_sub(TAIL_BYTES.min(self.files.sections.shard_capacity() / 4))..end;
        if !self.files.store.is_remote() || !tail.contains(&extent.offset) {
            return Ok(None);
        }
        let load = async {
            let bytes = self.fetch(index, std::slice::from_ref(&tail), Ok).await?.remove(0);
            // A tail that is now on local disk would only crowd the decoded sections out of memory.
            let kept = if self.disk().is_some() { Vec::new() } else { bytes.to_vec() };
            Result::<_>::Ok(Cached { memory_bytes: 128 + kept.len() as u64, value: Arc::new(kept) })
        };
        let bytes = unpack::<Vec<u8>>(self.files.sections.get_or_insert_async(&(self.id, TAIL_OFFSET), load).await?)?;
        let section =
            bytes.get((extent.offset - tail.start) as usize..).and_then(|rest| rest.get(..extent.length as usize));
        Ok(section.filter(|section| extent.matches(section)).map(Bytes::copy_from_slice))
    }

    pub(crate) fn path(&self) -> String {
        paths::parquet(self.layout.table, self.id)
    }

    pub(crate) fn damage(&self, fault: impl std::fmt::Display) -> Error {
        Error::damaged(self.files.store.name(&self.path()), fault)
    }
}
