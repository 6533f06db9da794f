//! One file, and what its index says.

use std::sync::Arc;

use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::{File, FileId};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;

use super::bloom::{Probes, Shard};
use super::index::{Addition, Chunk, Codec, ColumnSummary, Extent, INDEX_HEADER, SUMMARY_OFFSET, Summary};
use super::{Cached, Files, GRANULE_ROWS, Granules, Zone, Zones};
use crate::{Column, Layout, Meter, paths};

static UNKNOWN: Zone = Zone::UNKNOWN;

/// One file, read as the table's present columns.
pub struct FileReader {
    pub(super) files: Arc<Files>,
    pub(super) layout: Arc<Layout>,
    pub(super) meter: Arc<Meter>,
    pub(super) id: FileId,
    pub(super) summary: Arc<Summary>,
    pub(super) caches_pages: bool,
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

    /// Checks what `file_rows` does not read: the Parquet header and footer, and the rest of the index.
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

    pub(super) fn stored(&self, column: &Column) -> Option<&ColumnSummary> {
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
        self.meter.add_sections(self.id, std::iter::once(extent.range()));
        match self.files.sections.get(&(self.id, extent.offset)) {
            Some(cached) => unpack(cached),
            None => Box::pin(self.load_section(extent)).await,
        }
    }

    /// Those that are not cached are loaded all at once.
    pub(super) async fn sections<T>(&self, extents: &[Extent]) -> Result<Vec<Arc<T>>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        self.meter.add_sections(self.id, extents.iter().map(Extent::range));
        let cached = extents.iter().map(|extent| self.files.sections.get(&(self.id, extent.offset)).map(unpack));
        match cached.collect() {
            Some(sections) => sections,
            None => try_join_all(extents.iter().map(|extent| self.load_section(*extent))).await,
        }
    }

    async fn load_section<T: DeserializeOwned + Send + Sync + 'static>(&self, extent: Extent) -> Result<Arc<T>> {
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

    pub(super) fn path(&self) -> String {
        paths::parquet(self.layout.table, self.id)
    }

    pub(super) fn damage(&self, fault: impl std::fmt::Display) -> Error {
        Error::damaged(self.files.store.name(&self.path()), fault)
    }
}
