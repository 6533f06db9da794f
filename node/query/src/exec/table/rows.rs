//! Reads the columns of some rows of a part, while filters narrow those rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array};
use datafusion::common::HashMap;
use datafusion::error::Result;
use eddyline_storage::Encoded;
use eddyline_storage::ros::{Selection, mask_of};
use futures::future::try_join_all;

use super::part::{Part, RowId};
use super::{OpenTable, Readers};
use crate::failure::external;

/// Some rows of one row group or group of log blocks, with the columns read for them so far. Filters narrow the rows.
pub struct PartRows<'a> {
    table: &'a OpenTable,
    pub part: &'a Part,
    pub selection: Selection,
    /// Maps each loaded column to `(values, number of filters applied to them)`. The remaining `filters` are applied
    /// only when the column is next accessed. That saves work, because most columns are never needed again once a
    /// condition has tested them.
    columns: HashMap<usize, (Encoded, usize)>,
    /// The boolean arrays by which `retain` has narrowed the selection, in order.
    filters: Vec<BooleanArray>,
    /// Whether the meter has counted the bytes of the part's log blocks.
    are_blocks_counted: bool,
}

impl<'a> PartRows<'a> {
    pub fn new(table: &'a OpenTable, part: &'a Part, selection: Selection) -> Self {
        Self { table, part, selection, columns: HashMap::default(), filters: Vec::new(), are_blocks_counted: false }
    }

    /// Reads any of `columns` that are not loaded yet, in one call to the reader.
    pub async fn load(&mut self, columns: &[usize]) -> Result<()> {
        let table = self.table;
        let (ids, missing): (Vec<_>, Vec<_>) = (columns.iter().copied())
            .filter(|column| !self.columns.contains_key(column))
            .partition(|column| *column == table.row_id_column());
        if let Some(column) = ids.first() {
            self.columns.insert(*column, (self.ids().into(), self.filters.len()));
        }
        if missing.is_empty() {
            return Ok(());
        }
        eddyline_memory::check().map_err(external)?;
        let wanted = Vec::from_iter(missing.iter().map(|column| table.column(*column)));
        let values = match self.part {
            Part::RowGroup(file, row_group) => file.reader.read_encoded(&wanted, *row_group, &self.selection).await,
            Part::Blocks { span, .. } => {
                let Readers { storage, meter, .. } = &table.readers;
                if !std::mem::replace(&mut self.are_blocks_counted, true) {
                    meter.add_bytes(span.stored_bytes(&self.selection));
                }
                // Boxed, since this future is large, and would be copied around even when it does not run.
                Box::pin(storage.log.read(&table.layout, (span, &self.selection), &wanted, meter, table.caching()))
                    .await
            }
            Part::Composed { composition, rows, .. } => {
                let rows = Vec::from_iter(self.selection.rows().map(|row| rows.start + row));
                let reads = Vec::from_iter(missing.iter().map(|column| composition.read(*column, &rows)));
                Box::pin(try_join_all(reads)).await.map(|arrays| arrays.into_iter().map(Encoded::from).collect())
            }
        };
        let applied = self.filters.len();
        self.columns.extend(missing.into_iter().zip(values.map_err(external)?.into_iter().map(|it| (it, applied))));
        Ok(())
    }

    pub fn ids(&self) -> ArrayRef {
        let RowId(start) = self.part.start();
        Arc::new(UInt64Array::from_iter_values(Vec::from_iter(self.selection.rows().map(|row| start + row as u64))))
    }

    /// The values of `columns` in the rows that are still selected. They may point into the column cache.
    pub async fn encoded(&mut self, columns: &[usize]) -> Result<Vec<Encoded>> {
        self.load(columns).await?;
        let mut encoded = Vec::with_capacity(columns.len());
        for column in columns {
            if let Some((values, applied)) = self.columns.get_mut(column) {
                for kept in &self.filters[std::mem::replace(applied, self.filters.len())..] {
                    *values = values.filter(kept)?;
                }
                encoded.push(values.clone());
            }
        }
        Ok(encoded)
    }

    /// Like [`Self::encoded`], as plain arrays that the caller may keep.
    pub async fn arrays(&mut self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        Ok(self.encoded(columns).await?.iter().map(Encoded::detached).collect::<Result<_, _>>()?)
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
