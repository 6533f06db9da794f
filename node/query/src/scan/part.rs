//! The unit of reading: a row group of a file, or some blocks of a log.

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

/// Small blocks are read together, up to these bounds.
const PART_BYTES: u64 = 2 << 20;
const PART_BLOCKS: usize = 256;

/// The name of the column that holds each row's `RowId`.
pub const ROW_ID: &str = "_eddyline_row";

/// Where a row lies for the length of one query: 8 bits for the branch of a UNION ALL, 24 for the source, and 32 for
/// the row's position in that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId(pub u64);

impl RowId {
    pub const BRANCHES: usize = 1 << 8;

    /// What is added to the ids of a branch.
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

/// One of `count` readers that share a scan, on any number of servers.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Slot {
    pub index: usize,
    pub count: usize,
}

impl Slot {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Goes by the snapshot alone, so that all the readers agree whatever each has pruned or cached.
    pub fn owns(self, part: &Part) -> bool {
        let row_group = if let Part::RowGroup(_, row_group) = part { *row_group } else { 0 };
        (part.start().source() + row_group) % self.count == self.index
    }

    /// One of `count` shares of this one.
    pub fn share(self, index: usize, count: usize) -> Self {
        Self { index: self.index + index * self.count, count: self.count * count }
    }
}

pub struct OpenFile {
    pub reader: FileReader,
    pub id: FileId,
    pub revision: u64,
    pub mask: Arc<Mask>,
    pub source: usize,
    /// The stored rows of the sources before it.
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
    /// The arguments after `blocks` are those of the first part.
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

    /// The stored rows of the table that come before it.
    pub fn rows_before(&self) -> u64 {
        match self {
            Self::RowGroup(file, _) => file.rows_before + self.start().row() as u64,
            Self::Blocks { rows_before, .. } => *rows_before,
        }
    }

    /// None for a row group.
    pub async fn blocks(&self, table: &OpenTable) -> Result<Vec<Block>> {
        let Self::Blocks { blocks, .. } = self else { return Ok(Vec::new()) };
        let Readers { storage, meter, .. } = &table.readers;
        try_join_all(blocks.iter().map(|block| storage.log.block(&table.layout, block, meter))).await.map_err(external)
    }
}

fn spelled_out(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(match array.as_any_dictionary_opt() {
        Some(coded) => take(&cast(coded.values(), data_type)?, coded.keys(), None)?,
        None if array.data_type() == data_type => array.clone(),
        None => cast(array, data_type)?,
    })
}

/// Some rows of a part, with the columns that have been read for them so far.
pub struct Rows<'a> {
    table: &'a OpenTable,
    pub part: &'a Part,
    pub selection: Selection,
    blocks: Vec<Block>,
    /// Each with the number of `cuts` that it has had. Most of a filter's columns are never needed again.
    columns: HashMap<usize, (ArrayRef, usize)>,
    cuts: Vec<BooleanArray>,
}

impl<'a> Rows<'a> {
    pub fn new(table: &'a OpenTable, part: &'a Part, selection: Selection) -> Self {
        Self { table, part, selection, blocks: Vec::new(), columns: HashMap::new(), cuts: Vec::new() }
    }

    /// Reads those of `columns` that are missing, all at once.
    pub async fn load(&mut self, columns: &[usize]) -> Result<()> {
        self.load_as(columns, Text::Plain).await
    }

    /// Coded text is spelled out only for the rows that are left when `arrays` asks for it.
    pub async fn load_as(&mut self, columns: &[usize], text: Text) -> Result<()> {
        let (ids, missing): (Vec<_>, Vec<_>) = (columns.iter().copied())
            .filter(|column| !self.columns.contains_key(column))
            .partition(|column| *column == self.table.row_id_column());
        if let Some(column) = ids.first() {
            self.columns.insert(*column, (self.ids(), self.cuts.len()));
        }
        if missing.is_empty() {
            return Ok(());
        }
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
        self.columns.extend(missing.into_iter().zip(arrays.into_iter().map(|array| (array, self.cuts.len()))));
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
            let array = self.cut(*column)?;
            if array.as_any_dictionary_opt().is_some() {
                *array = spelled_out(array, &DataType::Utf8)?;
            }
            Ok(array.clone())
        };
        columns.iter().map(plain).collect()
    }

    /// The column as a dictionary array, if it is text that is stored as one and has not been spelled out.
    pub async fn coded(&mut self, column: usize) -> Result<ArrayRef> {
        self.load_as(&[column], Text::Coded).await?;
        self.cut(column).cloned()
    }

    /// A loaded column, without the rows that have been dropped since.
    fn cut(&mut self, column: usize) -> Result<&mut ArrayRef> {
        let (array, applied) =
            self.columns.get_mut(&column).ok_or_else(|| internal_datafusion_err!("a column is not loaded"))?;
        for cut in &self.cuts[std::mem::replace(applied, self.cuts.len())..] {
            *array = filter(array, cut)?;
        }
        Ok(array)
    }

    /// Reads `columns`, and returns them under `schema`, which may ask for text as views.
    pub async fn batch(&mut self, columns: &[usize], schema: &SchemaRef) -> Result<RecordBatch> {
        let is_view = |field: &FieldRef| *field.data_type() == DataType::Utf8View;
        let arrays = if schema.fields().iter().any(is_view) {
            self.load_as(columns, Text::Coded).await?;
            let fields = columns.iter().zip(schema.fields());
            fields.map(|(column, field)| spelled_out(self.cut(*column)?, field.data_type())).collect::<Result<_>>()?
        } else {
            self.arrays(columns).await?
        };
        let options = RecordBatchOptions::new().with_row_count(Some(self.selection.count()));
        Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
    }

    /// Keeps the rows at these positions among the selected ones.
    pub fn keep(&mut self, positions: impl Iterator<Item = usize>) {
        self.retain(&mask_of(positions, self.selection.count()).into());
    }

    /// Keeps the rows for which `mask` is true.
    pub fn retain(&mut self, mask: &BooleanArray) {
        let kept = mask.nulls().map_or_else(|| mask.values().clone(), |nulls| nulls.inner() & mask.values());
        if kept.count_set_bits() < kept.len() {
            self.selection = self.selection.filtered(&kept);
            self.cuts.push(kept.into());
        }
    }
}
