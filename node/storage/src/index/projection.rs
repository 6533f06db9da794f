//! Projections: a copy of some of a file's columns, sorted by those columns, with each row's position in the file. A
//! projection is stored in the index, in blocks that a reader can skip by their zones.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};
use eddyline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use super::records::{Extent, IndexWriter, SecondaryIndex};
use super::{Zone, Zones};
use crate::ros::FileReader;
use crate::schema::layout::{from_ipc, to_ipc};
use crate::{Column, Layout, Projection};

const BLOCK_ROWS: usize = 1_024;

#[derive(Serialize, Deserialize)]
pub(crate) struct ProjectionBlock {
    rows: usize,
    /// One zone for each of the projection's columns.
    zones: Vec<Zone>,
    /// Where the block's rows are in the index object. That section is a serialized `Vec<u8>` of zstd-compressed Arrow
    /// IPC: the projection's columns, then each row's position in the file.
    content: Extent,
}

/// Sorts and writes a projection, and returns the extent of its block list. `keys` holds the projection's columns, with
/// the rows in file order.
pub(crate) fn write(
    layout: &Layout,
    projection: &Projection,
    keys: Vec<RecordBatch>,
    index: &mut IndexWriter,
) -> Result<Extent> {
    let schema = layout.file_schema.project(&projection.columns).map_err(Error::internal)?;
    let keys = concat_batches(&Arc::new(schema), &keys).map_err(Error::internal)?;
    let sortable = layout.ascending(&projection.columns)?.convert_columns(keys.columns()).map_err(Error::internal)?;
    let (mut order, mut blocks) = (Vec::from_iter(0..keys.num_rows() as u32), Vec::new());
    order.sort_by_key(|row| sortable.row(*row as usize));
    for positions in order.chunks(BLOCK_ROWS).map(|rows| UInt32Array::from(rows.to_vec())) {
        let (rows, mut columns) =
            (positions.len(), take_arrays(keys.columns(), &positions, None).map_err(Error::internal)?);
        let zones = columns.iter().map(|values| Zone::of(values)).collect();
        columns.push(Arc::new(positions));
        let batch = RecordBatch::try_from_iter((0..).map(|number: usize| number.to_string()).zip(columns));
        let content = zstd::bulk::compress(&batch.and_then(|batch| to_ipc(&batch)).map_err(Error::internal)?, 1);
        blocks.push(ProjectionBlock { rows, zones, content: index.add(&content.map_err(Error::internal)?)? });
    }
    index.add(&blocks)
}

/// One projection of one file.
pub struct ProjectionReader<'a> {
    file: &'a FileReader,
    columns: Vec<&'a Column>,
    blocks: Arc<Vec<ProjectionBlock>>,
}

pub struct ProjectedRows {
    /// The projection's columns.
    pub keys: Vec<ArrayRef>,
    /// Each row's position in the file.
    pub positions: UInt32Array,
}

impl FileReader {
    pub(crate) fn projection_blocks(&self, projection: &Projection) -> Option<Extent> {
        let stored = projection.columns.iter().map(|column| Some(self.with_zones(&self.layout.columns[*column])?.id));
        let ids: Vec<_> = stored.collect::<Option<_>>()?;
        self.secondary_indexes().iter().find_map(|secondary_index| match secondary_index {
            SecondaryIndex::Projection { columns, blocks } if *columns == ids => Some(*blocks),
            _ => None,
        })
    }

    /// Opens a projection. `None` if the file lacks it, or if a change of column type has made it unusable.
    pub async fn projection(&self, projection: &Projection) -> Result<Option<ProjectionReader<'_>>> {
        let Some(blocks) = self.projection_blocks(projection) else { return Ok(None) };
        let columns = projection.columns.iter().map(|column| &self.layout.columns[*column]).collect();
        Ok(Some(ProjectionReader { file: self, columns, blocks: self.section(blocks).await? }))
    }

    pub(crate) async fn verify_projection(&self, blocks: Extent) -> Result<()> {
        for block in self.section::<Vec<ProjectionBlock>>(blocks).await?.iter() {
            self.section::<Vec<u8>>(block.content).await?;
        }
        Ok(())
    }
}

impl ProjectionReader<'_> {
    /// The number of rows in each block.
    pub fn blocks(&self) -> Vec<usize> {
        self.blocks.iter().map(|block| block.rows).collect()
    }

    /// Each block's zone for one column, given by its `position` among the projection's columns.
    pub fn zones(&self, position: usize) -> Result<Zones> {
        Zones::new(self.columns[position], self.blocks.iter().map(|block| &block.zones[position]))
    }

    pub async fn read(&self, block: usize) -> Result<ProjectedRows> {
        let content = self.file.section::<Vec<u8>>(self.blocks[block].content).await?;
        let batch = zstd::decode_all(&content[..]).ok().and_then(|ipc| from_ipc(ipc).ok());
        let batch = batch.filter(|batch| batch.num_columns() == self.columns.len() + 1);
        let batch = batch.ok_or_else(|| self.file.damage("a block of a projection cannot be decoded"))?;
        let keys = self.columns.iter().zip(batch.columns()).map(|(column, stored)| column.widen(stored));
        Ok(ProjectedRows {
            keys: keys.collect::<Result<_>>()?,
            positions: batch.column(self.columns.len()).as_primitive().clone(),
        })
    }
}
