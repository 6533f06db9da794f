//! Builds a file's secondary indexes while the file is written, one row group at a time.

use arrow::array::RecordBatch;
use eddyline_api::{Error, Result};

use super::bloom::Shard;
use super::records::{Extent, IndexWriter, SecondaryIndex};
use super::{projection, text};
use crate::Layout;
use crate::index::tokens::UNICODE_VERSION;

pub struct SecondaryIndexWriter<'a> {
    layout: &'a Layout,
    /// The shards written so far, as `[indexed column][row group][shard]`. `texts` has the same shape.
    blooms: Vec<Vec<Vec<Extent>>>,
    texts: Vec<Vec<Vec<Extent>>>,
    /// Each projection's columns, as `[projection][row group]`. They are buffered until `finish` sorts them.
    keys: Vec<Vec<RecordBatch>>,
}

impl<'a> SecondaryIndexWriter<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        let (blooms, texts) = (vec![Vec::new(); layout.blooms.len()], vec![Vec::new(); layout.texts.len()]);
        Self { layout, blooms, texts, keys: vec![Vec::new(); layout.projections.len()] }
    }

    pub fn add(&mut self, row_group: &RecordBatch, index: &mut IndexWriter) -> Result<()> {
        for (shards, column) in self.blooms.iter_mut().zip(&self.layout.blooms) {
            shards.push(
                Shard::all_of(row_group.column(*column)).iter().map(|shard| index.add(shard)).collect::<Result<_>>()?,
            );
        }
        for (shards, column) in self.texts.iter_mut().zip(&self.layout.texts) {
            shards.push(text::write(row_group.column(*column), index)?);
        }
        for (keys, projection) in self.keys.iter_mut().zip(&self.layout.projections) {
            keys.push(row_group.project(&projection.columns).map_err(Error::internal)?);
        }
        Ok(())
    }

    pub fn finish(self, index: &mut IndexWriter) -> Result<Vec<SecondaryIndex>> {
        let (layout, mut secondary_indexes) = (self.layout, Vec::new());
        let id = |column: &usize| layout.file_columns[*column].id;
        for (shards, column) in self.blooms.iter().zip(&layout.blooms) {
            secondary_indexes.push(SecondaryIndex::Bloom { column: id(column), shards: index.add(shards)? });
        }
        for (shards, column) in self.texts.iter().zip(&layout.texts) {
            secondary_indexes.push(SecondaryIndex::Text {
                column: id(column),
                unicode_version: UNICODE_VERSION,
                shards: index.add(shards)?,
            });
        }
        for (keys, projection) in self.keys.into_iter().zip(&layout.projections) {
            let blocks = projection::write(layout, projection, keys, index)?;
            secondary_indexes
                .push(SecondaryIndex::Projection { columns: projection.columns.iter().map(id).collect(), blocks });
        }
        let hints = layout.hints().map(|(column, source, hint)| SecondaryIndex::Hint {
            column: id(&column),
            source: id(&source),
            path: hint.path.clone(),
        });
        secondary_indexes.extend(hints);
        Ok(secondary_indexes)
    }
}
