//! The unit of reading: a row group of a file, or some blocks of a log.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{FilterBuilder, concat, take};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use eddyline_storage::ros::{FileReader, Selection};
use eddyline_storage::wos::{Block, BlockRef};
use futures::future::try_join_all;

use super::OpenTable;
use crate::failure::external;

/// Small blocks are read together, up to these bounds.
const PART_BYTES: u64 = 2 << 20;
const PART_BLOCKS: usize = 256;

#[derive(Clone)]
pub enum Part {
    RowGroup(Arc<FileReader>, usize),
    Blocks(Arc<[BlockRef]>),
}

impl Part {
    pub fn of_blocks(blocks: &[BlockRef]) -> Vec<Self> {
        let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
        for (end, block) in (1..).zip(blocks) {
            bytes += block.decoded_bytes();
            if bytes >= PART_BYTES || end - start == PART_BLOCKS || end == blocks.len() {
                parts.push(Self::Blocks(blocks[start..end].into()));
                (start, bytes) = (end, 0);
            }
        }
        parts
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::RowGroup(file, row_group) => file.row_groups()[*row_group],
            Self::Blocks(blocks) => blocks.iter().map(BlockRef::rows).sum(),
        }
    }

    pub fn all_rows(&self) -> Selection {
        std::iter::once(0..self.rows()).collect()
    }
}

/// Some rows of a part, with the columns that have been read for them so far.
pub struct Rows<'a> {
    table: &'a OpenTable,
    part: &'a Part,
    pub selection: Selection,
    blocks: Vec<Block>,
    columns: HashMap<usize, ArrayRef>,
}

impl<'a> Rows<'a> {
    pub fn new(table: &'a OpenTable, part: &'a Part, selection: Selection) -> Self {
        Self { table, part, selection, blocks: Vec::new(), columns: HashMap::new() }
    }

    /// Reads those of `columns` that are missing, all at once.
    pub async fn load(&mut self, columns: &[usize]) -> Result<()> {
        let missing: Vec<_> = columns.iter().copied().filter(|column| !self.columns.contains_key(column)).collect();
        if let Part::Blocks(blocks) = self.part
            && self.blocks.is_empty()
            && !missing.is_empty()
        {
            let OpenTable { storage, layout, meter, .. } = self.table;
            self.blocks = try_join_all(blocks.iter().map(|block| storage.log.block(layout, block, meter)))
                .await
                .map_err(external)?;
        }
        let arrays = try_join_all(missing.iter().map(|column| self.read(*column))).await?;
        self.columns.extend(missing.into_iter().zip(arrays));
        Ok(())
    }

    async fn read(&self, column: usize) -> Result<ArrayRef> {
        let column = self.table.column(column);
        if let Part::RowGroup(file, row_group) = self.part {
            return file.read(column, *row_group, &self.selection).await.map_err(external);
        }
        let arrays =
            self.blocks.iter().map(|block| block.column(column)).collect::<Result<Vec<_>, _>>().map_err(external)?;
        let whole = concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        if self.selection.count() == whole.len() {
            return Ok(whole);
        }
        Ok(take(&whole, &UInt32Array::from_iter_values(self.selection.rows().map(|row| row as u32)), None)?)
    }

    /// Reads `columns`, and returns them under `schema`.
    pub async fn batch(&mut self, columns: &[usize], schema: &SchemaRef) -> Result<RecordBatch> {
        self.load(columns).await?;
        let arrays = columns.iter().map(|column| self.columns[column].clone()).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(self.selection.count()));
        Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
    }

    /// Keeps the rows at these ascending positions among the selected ones.
    pub fn keep(&mut self, positions: &UInt32Array) -> Result<()> {
        self.selection = self.selection.at(positions.values().iter().map(|position| *position as usize));
        for array in self.columns.values_mut() {
            *array = take(array, positions, None)?;
        }
        Ok(())
    }

    /// Keeps the rows for which `mask` is true.
    pub fn retain(&mut self, mask: &BooleanArray) -> Result<()> {
        let filter = FilterBuilder::new(mask).optimize().build();
        if filter.count() == mask.len() {
            return Ok(());
        }
        let kept = mask.nulls().map_or_else(|| mask.values().clone(), |nulls| nulls.inner() & mask.values());
        self.selection = self.selection.at(kept.set_indices());
        for array in self.columns.values_mut() {
            *array = filter.filter(array)?;
        }
        Ok(())
    }
}
