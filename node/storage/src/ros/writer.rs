//! Writes rows as a sorted Parquet file and its index.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave_record_batch;
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, FileId, Mask, TableId};
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use roaring::RoaringBitmap;
use tokio::task::JoinHandle;

use super::encoding::{SAMPLE_ROWS, properties};
use super::{Files, GRANULE_ROWS, Granules, field_ids};
use crate::index::Zone;
use crate::index::records::{Chunk, Codec, ColumnSummary, Extent, IndexWriter, Page, PageList, Summary};
use crate::index::secondary::SecondaryIndexWriter;
use crate::store::paths;
use crate::{Column, Layout, batch_bytes, first_bytes};

const ROW_GROUP_ROWS: usize = 32 * GRANULE_ROWS;
const ROW_GROUP_BYTES: u64 = 16 << 20;

/// A row's position: `(batch index, row index)`.
type RowRef = (usize, usize);

/// A file that is being encoded on another thread. Nothing is stored unless this is passed to [`Files::store`].
pub struct Encoding {
    table: TableId,
    task: JoinHandle<Result<EncodedFile>>,
}

struct EncodedFile {
    file: File,
    parquet: Vec<u8>,
    index: Vec<u8>,
}

impl Encoding {
    /// Starts encoding `batches`, which must have the layout's `file_columns`, as one file sorted by `clusterBy`.
    pub fn start(layout: Arc<Layout>, id: FileId, batches: Vec<RecordBatch>) -> Self {
        let (table, decoded_bytes) = (layout.table, batches.iter().map(batch_bytes).sum());
        let task = tokio::task::spawn_blocking(eddyline_memory::carry_blocking(move || {
            let order = sorted_rows(&layout, &batches)?;
            let (mut index, mut secondary_indexes) =
                (IndexWriter::new(Codec::new(&layout, id)), SecondaryIndexWriter::new(&layout));
            let add = |row_group: &RecordBatch| secondary_indexes.add(row_group, &mut index);
            let written = write_parquet(&layout, id, batches, &order, decoded_bytes, add).map_err(Error::internal)?;
            let (index, summary) = write_index(&layout, &written, index, secondary_indexes)?;
            let file = File {
                stored_bytes: (written.bytes.len() + index.len()) as u64,
                decoded_bytes,
                sorted_by: layout.sorted_by(),
                mask: Arc::new(Mask { tombstones: written.tombstones, ..Mask::default() }),
                ..File::new(id, written.metadata.file_metadata().num_rows() as u64, summary)
            };
            // This thread may now idle for long, and no other can use the memory that it has freed.
            eddyline_memory::release_free_memory();
            Ok(EncodedFile { file, parquet: written.bytes, index })
        }));
        Self { table, task }
    }
}

impl Files {
    /// Waits for the encoding to end, and stores the file and its index. They are durable on return, but not yet in the
    /// catalog.
    pub async fn store(&self, Encoding { table, task }: Encoding) -> Result<File> {
        let EncodedFile { file, parquet, index } = task.await??;
        self.store.put(&paths::parquet(table, file.id), parquet.into()).await?;
        self.store.put(&paths::index(table, file.id), index.into()).await?;
        Ok(file)
    }
}

struct Written {
    bytes: Vec<u8>,
    metadata: ParquetMetaData,
    /// Indexed as `zones[column][row_group][granule]`.
    zones: Vec<Vec<Vec<Zone>>>,
    tombstones: RoaringBitmap,
}

fn write_parquet(
    layout: &Layout,
    file: FileId,
    batches: Vec<RecordBatch>,
    order: &[RowRef],
    bytes: u64,
    mut visit: impl FnMut(&RecordBatch) -> Result<()>,
) -> Result<Written, ParquetError> {
    let batches: Vec<_> = batches.iter().collect();
    let rows_that_fit = (order.len() as u64 * ROW_GROUP_BYTES / bytes.max(1)) as usize;
    let row_group_rows = match rows_that_fit.clamp(1, ROW_GROUP_ROWS) {
        rows if rows > GRANULE_ROWS => rows - rows % GRANULE_ROWS,
        rows => rows,
    };
    let sample = interleave_record_batch(&batches, &order[..order.len().min(row_group_rows).min(SAMPLE_ROWS)])?;
    // Reserve generously: untouched capacity takes no physical memory, whereas a buffer that grows by doubling leaves
    // its old allocations behind.
    let buffer = Vec::with_capacity((bytes + bytes / 8) as usize);
    let mut writer = ArrowWriter::try_new(buffer, field_ids::schema(layout), Some(properties(layout, file, &sample)?))?;
    let mut zones = vec![Vec::new(); layout.file_columns.len()];
    let mut tombstones = RoaringBitmap::new();
    for (rows, first_row) in order.chunks(row_group_rows).zip((0..).step_by(row_group_rows)) {
        let row_group = interleave_record_batch(&batches, rows)?;
        for (zones, array) in zones.iter_mut().zip(row_group.columns()) {
            zones.push(
                Granules::ranges(array.len()).map(|rows| Zone::of(&array.slice(rows.start, rows.len()))).collect(),
            );
        }
        visit(&row_group).map_err(|error| ParquetError::External(error.into()))?;
        if let Some(deleted_at) = layout.primary_key.as_ref().map(|key| row_group.column(key.deleted_at)) {
            tombstones
                .extend((0..rows.len()).filter(|row| deleted_at.is_valid(*row)).map(|row| first_row + row as u32));
        }
        writer.write(&row_group)?;
        writer.flush()?;
    }
    let metadata = writer.finish()?;
    Ok(Written { bytes: std::mem::take(writer.inner_mut()), metadata, zones, tombstones })
}

fn sorted_rows(layout: &Layout, batches: &[RecordBatch]) -> Result<Vec<RowRef>> {
    let rows_of = |(index, batch): (usize, &RecordBatch)| (0..batch.num_rows()).map(move |row| (index, row));
    let rows = batches.iter().enumerate().flat_map(rows_of);
    if layout.cluster_by.is_empty() {
        return Ok(rows.collect());
    }
    let converter = layout.ascending(&layout.cluster_by)?;
    let keys_of = |batch: &RecordBatch| converter.convert_columns(batch.project(&layout.cluster_by)?.columns());
    let keys = batches.iter().map(keys_of).collect::<Result<Vec<_>, _>>().map_err(Error::internal)?;
    let key = |(batch, row): (u32, u32)| keys[batch as usize].row(row as usize);
    // The first bytes of the keys decide most comparisons, so they are sorted along with the positions.
    let positions = rows.map(|(batch, row)| (batch as u32, row as u32));
    let mut order: Vec<_> = positions.map(|position| (first_bytes(key(position).as_ref()), position)).collect();
    order.sort_by(|left, right| left.0.cmp(&right.0).then_with(|| key(left.1).cmp(&key(right.1))));
    Ok(order.into_iter().map(|(_, (batch, row))| (batch as usize, row as usize)).collect())
}

/// Returns the bytes of the index object, and the encoded summary.
fn write_index(
    layout: &Layout,
    written: &Written,
    mut index: IndexWriter,
    secondary_indexes: SecondaryIndexWriter<'_>,
) -> Result<(Vec<u8>, Vec<u8>)> {
    let row_group_rows: Vec<_> = written.metadata.row_groups().iter().map(|group| group.num_rows() as usize).collect();
    let (mut columns, mut first_leaf) = (Vec::new(), 0);
    for (Column { id, column_type, field, .. }, zones) in layout.file_columns.iter().cloned().zip(&written.zones) {
        let leaves = first_leaf..first_leaf + column_type.leaves().len();
        let mut chunks = Vec::new();
        for (row_group, (granules, rows)) in zones.iter().zip(&row_group_rows).enumerate() {
            let granule_rows = Granules::ranges(*rows).map(|rows| rows.len());
            let pages = leaves.clone().map(|leaf| index.add(&page_list(written, row_group, leaf)?));
            let leaves = pages.collect::<Result<_>>()?;
            let zone = Zone::union(granules.iter().zip(granule_rows));
            chunks.push(Chunk { zone, granules: index.add(granules)?, leaves });
        }
        let zone = Zone::union(chunks.iter().map(|chunk| &chunk.zone).zip(row_group_rows.iter().copied()));
        let (nullable, chunks) = (field.is_nullable(), index.add(&chunks)?);
        let stored = written.metadata.row_groups().iter().flat_map(|group| &group.columns()[leaves.clone()]);
        let stored_bytes = stored.map(|chunk| chunk.byte_range().1).sum();
        columns.push(ColumnSummary { id, column_type, nullable, first_leaf, stored_bytes, zone, chunks });
        first_leaf = leaves.end;
    }
    columns.sort_by_key(|column| column.id);
    let chunks = written.metadata.row_groups().iter().flat_map(|group| group.columns());
    let pages_end = chunks.map(|chunk| chunk.byte_range()).map(|(start, length)| (start + length) as usize).max();
    let pages_end = pages_end.unwrap_or_default();
    let footer = Extent::of(&written.bytes, pages_end, written.bytes.len() - pages_end);
    let file_aad = if layout.is_encrypted() { file_aad(&written.bytes)? } else { Vec::new() };
    let secondary_indexes = secondary_indexes.finish(&mut index)?;
    index.finish(&Summary { row_group_rows, footer, file_aad, columns, secondary_indexes })
}

fn page_list(written: &Written, row_group: usize, leaf: usize) -> Result<PageList> {
    let group = written.metadata.row_group(row_group);
    let offsets = written.metadata.offset_index().ok_or_else(|| Error::internal("a file has no offset index"))?;
    let locations = offsets[row_group][leaf].page_locations();
    let ends = locations.iter().skip(1).map(|next| next.first_row_index).chain([group.num_rows()]);
    let pages = locations.iter().zip(ends).map(|(page, end_row)| Page {
        end_row: end_row as usize,
        extent: Extent::of(&written.bytes, page.offset as usize, page.compressed_page_size as usize),
    });
    let dictionary = group.column(leaf).dictionary_page_offset().zip(locations.first());
    let dictionary =
        dictionary.map(|(start, first)| Extent::of(&written.bytes, start as usize, (first.offset - start) as usize));
    Ok(PageList { dictionary, pages: pages.collect() })
}

/// Returns an encrypted file's `aad_file_unique`, the 8-byte id that is needed to decrypt its pages. The parquet crate
/// does not expose the id, so it is parsed from the footer, where it follows four fixed bytes of Thrift. The first
/// three are the field headers of `FileCryptoMetaData`'s algorithm, of `AES_GCM_V1` and of `aad_file_unique`. The
/// fourth is the id's length.
fn file_aad(parquet: &[u8]) -> Result<Vec<u8>> {
    let find = || {
        let (rest, length) = parquet.strip_suffix(b"PARE")?.split_last_chunk()?;
        let footer = rest.get(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?..)?;
        footer.strip_prefix(&[0x1C, 0x1C, 0x28, 0x08])?.get(..8)
    };
    find().map(<[u8]>::to_vec).ok_or_else(|| Error::internal("an encrypted file has an unexpected footer"))
}
