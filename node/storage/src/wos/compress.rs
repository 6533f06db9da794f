//! Cuts rows into log blocks, and compresses them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use bytes::Bytes;
use eddyline_api::{Error, Result};

use super::block::BLOCK_BYTES;
use crate::schema::layout::to_ipc;
use crate::{Layout, batch_bytes};

/// Smaller appends share a block with their neighbours in the entry, which compresses better and reads faster.
const OWN_BLOCK_BYTES: u64 = 64 << 10;
/// A negative level skips entropy coding. Logs live for seconds, so speed matters more than their size.
const ZSTD_LEVEL: i32 = -1;
/// The level for a block that would shrink by less than a third, as prose does. It is about three times as fast.
const HURRIED_ZSTD_LEVEL: i32 = -20;
const SAMPLE_BYTES: usize = 16 << 10;

/// A block that is not yet encrypted, and so may go to any place in any log of its layout.
#[derive(Clone)]
pub struct Compressed {
    pub(super) rows: RecordBatch,
    pub(super) bytes: Bytes,
    pub(super) decoded_bytes: u64,
}

/// Some of the rows of an entry.
#[derive(Clone)]
pub enum Piece {
    Loose(RecordBatch),
    Compressed(Compressed),
}

/// Compresses a large append on its way to the writer. Appends are then compressed side by side, and while the entry
/// before them is being synced. Rows with a primary key stay loose, because the writer adds their order of arrival.
pub async fn prepare(layout: &Arc<Layout>, batches: &[RecordBatch]) -> Result<Vec<Piece>> {
    if layout.primary_key.is_some() || batches.iter().map(batch_bytes).sum::<u64>() < OWN_BLOCK_BYTES {
        return Ok(batches.iter().cloned().map(Piece::Loose).collect());
    }
    let (layout, batches) = (layout.clone(), batches.to_vec());
    let blocks = tokio::task::spawn_blocking(move || blocks_of(&layout, &batches)).await??;
    Ok(blocks.into_iter().map(Piece::Compressed).collect())
}

/// The blocks of an entry, in order. Neighbouring loose pieces share blocks.
pub(super) fn finish(layout: &Layout, pieces: Vec<Piece>) -> Result<Vec<Compressed>> {
    let (mut blocks, mut loose) = (Vec::new(), Vec::new());
    for piece in pieces {
        match piece {
            Piece::Loose(batch) => loose.push(batch),
            Piece::Compressed(block) => {
                blocks.extend(blocks_of(layout, &std::mem::take(&mut loose))?);
                blocks.push(block);
            }
        }
    }
    blocks.extend(blocks_of(layout, &loose)?);
    Ok(blocks)
}

fn blocks_of(layout: &Layout, batches: &[RecordBatch]) -> Result<Vec<Compressed>> {
    let block = |parts: Vec<RecordBatch>| {
        let rows = concat_batches(&layout.block_schema(), &parts).map_err(Error::internal)?;
        let ipc = to_ipc(&rows).map_err(Error::internal)?;
        let bytes = compress(&ipc).map_err(Error::internal)?.into_boxed_slice().into();
        Ok(Compressed { rows, bytes, decoded_bytes: ipc.len() as u64 })
    };
    split(batches).into_iter().map(block).collect()
}

fn compress(ipc: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
    if ipc.len() >= 16 * SAMPLE_BYTES {
        let sample = &ipc[ipc.len() / 2..][..SAMPLE_BYTES];
        if compressor.compress(sample)?.len() > SAMPLE_BYTES / 3 * 2 {
            compressor.set_compression_level(HURRIED_ZSTD_LEVEL)?;
        }
    }
    compressor.compress(ipc)
}

/// Regroups the rows into blocks of about `BLOCK_BYTES`, each given as a list of batch slices.
fn split(batches: &[RecordBatch]) -> Vec<Vec<RecordBatch>> {
    let (mut blocks, mut room) = (Vec::<Vec<RecordBatch>>::new(), 0);
    for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
        let row_bytes = batch_bytes(batch).div_ceil(batch.num_rows() as u64).max(1);
        let mut start = 0;
        while start < batch.num_rows() {
            if room < row_bytes {
                blocks.push(Vec::new());
                room = BLOCK_BYTES.max(row_bytes);
            }
            let rows = (batch.num_rows() - start).min((room / row_bytes) as usize);
            if let Some(parts) = blocks.last_mut() {
                parts.push(batch.slice(start, rows));
            }
            room -= rows as u64 * row_bytes;
            start += rows;
        }
    }
    blocks
}
