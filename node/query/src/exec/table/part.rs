//! Defines parts, and reads their columns. A part is the unit of reading: one row group of a file, or a few log blocks.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array, UInt64Array};
use arrow::compute::{cast, concat, filter, take};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use eddyline_catalog::{FileId, Mask};
use eddyline_storage::ros::{FileReader, Selection, Text, mask_of};
use eddyline_storage::wos::{Block, BlockRef};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{OpenTable, Readers};
use crate::failure::external;

/// Consecutive log blocks are grouped into one part until it has `PART_BYTES` decoded bytes or `PART_BLOCKS` blocks.
const PART_BYTES: u64 = 2 << 20;
const PART_BLOCKS: usize = 256;

/// The name of the column that holds each row's `RowId`.
pub const ROW_ID: &str = "_eddyline_row";

/// A row's location, valid within one query. The top 8 bits are the UNION ALL branch. The next 24 are the *source*: the
/// number of a file, or of a group of log blocks. The low 32 are the row's position in that source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId(pub u64);

impl RowId {
    pub const BRANCHES: usize = 1 << 8;

    /// The number to add to a row id to tag it with `branch`.
    pub fn of_branch(branch: usize) -> u64 {
        (branch as u64) << 56
    }

    pub fn branch(self) -> usize {
        (self.0 >> 56) as usize
    }

    pub fn source(self) -> usize {
        (self.0 >> 32) as usize & 0xFF_FFFF
    }

    pub fn row(self) -> usize {
        self.0 as u32 as usize
    }
}

/// One of the `count` partitions among which a scan's row groups and log blocks are divided. Partitions may be read on
/// different servers.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ScanPartition {
    pub index: usize,
    pub count: usize,
}

impl ScanPartition {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Whether `part` belongs to this partition. This depends only on the snapshot, so all servers agree regardless of
    /// what each has pruned or cached.
    pub fn owns(self, part: &Part) -> bool {
        let row_group = if let Part::RowGroup(_, row_group) = part { *row_group } else { 0 };
        (part.start().source() + row_group) % self.count == self.index
    }

    /// Divides this partition into `count` smaller partitions, and returns the one at `index`.
    pub fn split(self, index: usize, count: usize) -> Self {
        Self { index: self.index + index * self.count, count: self.count * count }
    }
}

pub struct OpenFile {
    pub reader: FileReader,
    pub id: FileId,
    pub revision: u64,
    pub mask: Arc<Mask>,
    pub source: usize,
    /// The number of stored rows in the snapshot's earlier files.
    pub rows_before: u64,
}

impl OpenFile {
    pub fn rows(&self) -> usize {
        self.reader.row_groups().iter().sum()
    }
}

#[derive(Clone)]
pub enum Part {
    RowGroup(Arc<OpenFile>, usize),
    Blocks { blocks: Arc<[BlockRef]>, source: usize, rows_before: u64 },
}

impl Part {
    /// Groups consecutive log blocks into parts. Each part gets its own [`RowId::source`], counting up from
    /// `first_source`. `rows_before` is the number of the table's stored rows that precede the first block.
    pub fn of_blocks(blocks: &[BlockRef], first_source: usize, mut rows_before: u64) -> Vec<Self> {
        let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
        for (end, block) in (1..).zip(blocks) {
            bytes += block.decoded_bytes();
            if bytes >= PART_BYTES || end - start == PART_BLOCKS || end == blocks.len() {
                let part =
                    Self::Blocks { blocks: blocks[start..end].into(), source: first_source + parts.len(), rows_before };
                (start, bytes, rows_before) = (end, 0, rows_before + part.rows() as u64);
                parts.push(part);
            }
        }
        parts
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::RowGroup(file, row_group) => file.reader.row_groups()[*row_group],
            Self::Blocks { blocks, .. } => blocks.iter().map(BlockRef::rows).sum(),
        }
    }

    pub fn all_rows(&self) -> Selection {
        Selection::of_range(0..self.rows())
    }

    /// The id of the first row.
    pub fn start(&self) -> RowId {
        let (source, row) = match self {
            Self::RowGroup(file, row_group) => (file.source, file.reader.first_row(*row_group)),
            Self::Blocks { source, .. } => (*source, 0),
        };
        RowId((source as u64) << 32 | row as u64)
    }

    /// The number of the table's stored rows that precede this part.
    pub fn rows_before(&self) -> u64 {
        match self {
            Self::RowGroup(file, _) => file.rows_before + self.start().row() as u64,
            Self::Blocks { rows_before, .. } => *rows_before,
        }
    }

    /// Reads the part's log blocks. Empty for a row group.
    pub async fn blocks(&self, table: &OpenTable) -> Result<Vec<Block>> {
        let Self::Blocks { blocks, .. } = self else { return Ok(Vec::new()) };
        let Readers { storage, meter, .. } = &table.readers;
        try_join_all(blocks.iter().map(|block| storage.log.block(&table.layout, block, meter))).await.map_err(external)
    }
}

/// Casts `array` to `data_type`, decoding it if it is dictionary-encoded.
fn materialized(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(match array.as_any_dictionary_opt() {
        Some(dictionary) => take(&cast(dictionary.values(), data_type)?, dictionary.keys(), None)?,
        None if array.data_type() == data_type => array.clone(),
        None => cast(array, data_type)?,
    })
}

/// Some rows of one row group or group of log blocks, with the columns read for them so far. Filters narrow the rows.
pub struct PartRows<'a> {
    table: &'a OpenTable,
    pub part: &'a Part,
    pub selection: Selection,
    blocks: Vec<Block>,
    /// Maps each loaded column to `(values, number of filters applied to them)`. The remaining `filters` are applied
    /// only when the column is next accessed. That saves work, because most columns are never needed again once a
    /// condition has tested them.
    columns: HashMap<usize, (ArrayRef, usize)>,
    /// The boolean arrays by which `retain` has narrowed the selection, in order.
    filters: Vec<BooleanArray>,
}

impl<'a> PartRows<'a> {
    pub fn new(table: &'a OpenTable, part: &'a Part, selection: Selection) -> Self {
        Self { table, part, selection, blocks: Vec::new(), columns: HashMap::new(), filters: Vec::new() }
    }

    /// Reads any of `columns` that are not loaded yet, in one call to the reader.
    pub async fn load(&mut self, columns: &[usize]) -> Result<()> {
        self.load_as(columns, Text::Plain).await
    }

    /// Like `load`, but `text` can ask for text columns to stay dictionary-encoded. A later call to `arrays` then
    /// decodes only the rows that are still selected.
    pub async fn load_as(&mut self, columns: &[usize], text: Text) -> Result<()> {
        let (ids, missing): (Vec<_>, Vec<_>) = (columns.iter().copied())
            .filter(|column| !self.columns.contains_key(column))
            .partition(|column| *column == self.table.row_id_column());
        if let Some(column) = ids.first() {
            self.columns.insert(*column, (self.ids(), self.filters.len()));
        }
        if missing.is_empty() {
            return Ok(());
        }
        eddyline_memory::check().map_err(external)?;
        let arrays = match self.part {
            Part::RowGroup(file, row_group) => {
                file.reader.read_all_as(&missing, *row_group, &self.selection, text).await.map_err(external)?
            }
            Part::Blocks { .. } => {
                if self.blocks.is_empty() && !self.selection.is_empty() {
                    self.blocks = self.part.blocks(self.table).await?;
                }
                missing.iter().map(|column| self.read_from_blocks(*column)).collect::<Result<_>>()?
            }
        };
        self.columns.extend(missing.into_iter().zip(arrays.into_iter().map(|array| (array, self.filters.len()))));
        Ok(())
    }

    fn read_from_blocks(&self, column: usize) -> Result<ArrayRef> {
        let column = self.table.column(column);
        if self.selection.is_empty() {
            return Ok(arrow::array::new_empty_array(column.field.data_type()));
        }
        let arrays =
            self.blocks.iter().map(|block| block.column(column)).collect::<Result<Vec<_>, _>>().map_err(external)?;
        let whole = concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        if self.selection.count() == whole.len() {
            return Ok(whole);
        }
        Ok(take(&whole, &UInt32Array::from_iter_values(self.selection.rows().map(|row| row as u32)), None)?)
    }

    pub fn ids(&self) -> ArrayRef {
        let RowId(start) = self.part.start();
        Arc::new(UInt64Array::from_iter_values(self.selection.rows().map(|row| start + row as u64)))
    }

    pub async fn arrays(&mut self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        self.load(columns).await?;
        let plain = |column: &usize| {
            let array = self.filtered(*column)?;
            if array.as_any_dictionary_opt().is_some() {
                *array = materialized(array, &DataType::Utf8)?;
            }
            Ok(array.clone())
        };
        columns.iter().map(plain).collect()
    }

    /// Reads `column`. The result is a dictionary array if the column is stored as one and has not been decoded yet.
    pub async fn dictionary_encoded(&mut self, column: usize) -> Result<ArrayRef> {
        self.load_as(&[column], Text::DictionaryEncoded).await?;
        self.filtered(column).cloned()
    }

    /// Returns a loaded column, after filtering out the rows that were dropped since it was last accessed.
    fn filtered(&mut self, column: usize) -> Result<&mut ArrayRef> {
        let (array, applied) =
            self.columns.get_mut(&column).ok_or_else(|| internal_datafusion_err!("a column is not loaded"))?;
        for kept in &self.filters[std::mem::replace(applied, self.filters.len())..] {
            *array = filter(array, kept)?;
        }
        Ok(array)
    }

    /// Reads `columns` into a batch with `schema`, in which text columns may be `Utf8View`.
    pub async fn batch(&mut self, columns: &[usize], schema: &SchemaRef) -> Result<RecordBatch> {
        let is_view = |field: &FieldRef| *field.data_type() == DataType::Utf8View;
        let arrays = if schema.fields().iter().any(is_view) {
            self.load_as(columns, Text::DictionaryEncoded).await?;
            let fields = columns.iter().zip(schema.fields());
            fields
                .map(|(column, field)| materialized(self.filtered(*column)?, field.data_type()))
                .collect::<Result<_>>()?
        } else {
            self.arrays(columns).await?
        };
        let options = RecordBatchOptions::new().with_row_count(Some(self.selection.count()));
        Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
    }

    /// Keeps only the rows at `positions`, which index the current selection.
    pub fn keep(&mut self, positions: impl Iterator<Item = usize>) {
        self.retain(&mask_of(positions, self.selection.count()).into());
    }

    /// Keeps the rows for which `mask` is true.
    pub fn retain(&mut self, mask: &BooleanArray) {
        let kept = mask.nulls().map_or_else(|| mask.values().clone(), |nulls| nulls.inner() & mask.values());
        if kept.count_set_bits() < kept.len() {
            self.selection = self.selection.filtered(&kept);
            self.filters.push(kept.into());
        }
    }
}
