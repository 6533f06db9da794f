//! Reads columns by row id: the second half of lazy materialization.
//!
//! A [`Fetcher`] groups the ids by part (a row group, or a few log blocks). It reads each part once per call, and many
//! parts concurrently. If a part is needed again and again, the fetcher caches the columns for all of that part's rows.
//!
//! A top-K scan calls a fetcher directly. [`lookup`] is the operator that calls one higher in a plan, such as above a
//! join or a window.

pub mod lookup;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt64Array, new_null_array};
use arrow::compute::interleave;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::ros::Selection;
use futures::StreamExt;

use super::table::OpenTable;
use super::table::part::{Part, RowId};
use super::table::rows::PartRows;
use super::tasks::in_batches;
use crate::expr::size::widest_row;

/// Fetched rows are passed on in batches of up to this many rows and bytes.
const BATCH_ROWS: u64 = 2_048;
const BATCH_BYTES: u64 = 32 << 20;
const CONCURRENT_TASKS: usize = 32;
/// Once this many fetches have needed the same [`Part`], the fetcher reads the columns for all the part's rows and
/// caches them. That is cheaper than further small reads.
const FETCHES_BEFORE_KEEPING: usize = 3;
/// Roughly how many rows of a wide column fit in a page. Used to estimate whether a fetch touches every page.
const ROWS_PER_PAGE: usize = 32;
/// The most [`Part`]s that one fetch may read in full in order to cache them. The limit is low because a part's memory
/// is reserved only after the part has been read.
const MAX_WHOLE_READS: usize = 4;
const MAX_KEPT_BYTES: usize = 256 << 20;

/// The table and columns to fetch from. A UNION ALL has one origin per branch, all with the same column types.
#[derive(Debug, Clone)]
pub struct Origin {
    pub table: Arc<OpenTable>,
    pub columns: Arc<[usize]>,
}

pub struct Fetcher {
    /// Indexed by [`RowId::branch`].
    origins: Vec<Origin>,
    /// How many fetches have read from each [`Part`], keyed by the id of its first row.
    fetches: HashMap<u64, usize>,
    /// The cache: the columns of each [`Part`] that was read in full, keyed by the id of its first row.
    kept: HashMap<u64, Vec<ArrayRef>>,
    kept_memory: MemoryReservation,
    may_keep: bool,
}

/// The result of one fetch.
pub struct Fetched {
    /// The fetched columns. Each [`Part`] that was read gives one *piece*, which has an array for each column. Piece 0
    /// is special: it holds a single row of NULLs, which is the result for a NULL id.
    pieces: Vec<Vec<ArrayRef>>,
    /// Where each requested id's row is, as `(index into pieces, row within that piece)`.
    locations: Vec<(usize, usize)>,
    _memory: MemoryReservation,
}

impl Fetched {
    /// A bound on the size of one fetched row.
    pub fn widest_row(&self) -> u64 {
        self.pieces.iter().map(widest_row).max().unwrap_or(0)
    }

    /// Returns the values of `column` for some of the fetched rows. `ids` is a range of positions in the array of ids
    /// that was passed to [`Fetcher::fetch`].
    pub fn column(&self, column: usize, ids: Range<usize>) -> Result<ArrayRef> {
        Ok(interleave(&self.pieces.iter().map(|piece| &*piece[column]).collect::<Vec<_>>(), &self.locations[ids])?)
    }
}

impl Fetcher {
    pub fn new(origins: Vec<Origin>, memory: &MemoryReservation) -> Self {
        Self { origins, fetches: HashMap::new(), kept: HashMap::new(), kept_memory: memory.new_empty(), may_keep: true }
    }

    /// Reads the columns for `ids`. Ids may repeat, and a NULL id gives NULLs. `more_follow` means that more calls are
    /// expected, which makes caching worthwhile.
    pub async fn fetch(&mut self, ids: &UInt64Array, more_follow: bool) -> Result<Fetched> {
        let mut wanted: Vec<_> =
            ids.iter().enumerate().filter_map(|(position, id)| Some((RowId(id?), position))).collect();
        wanted.sort_unstable();
        let Origin { table, columns } = &self.origins[0];
        let mut pieces =
            vec![columns.iter().map(|column| new_null_array(table.schema.field(*column).data_type(), 1)).collect()];
        let (mut locations, mut reads, mut rest) = (vec![(0, 0); ids.len()], Vec::new(), &wanted[..]);
        let mut whole_reads = 0;
        while let Some((first, _)) = rest.first() {
            let origin = self.origins[first.branch()].clone();
            let part = part_of(&origin.table, *first).await?;
            let start = part.start().0 | RowId::of_branch(first.branch());
            let (own, later) = rest.split_at(rest.partition_point(|(id, _)| id.0 < start + part.rows() as u64));
            let fetches = self.fetches.entry(start).and_modify(|fetches| *fetches += 1).or_insert(1);
            let is_costly =
                *fetches >= FETCHES_BEFORE_KEEPING || (more_follow && own.len() * ROWS_PER_PAGE >= part.rows());
            let is_whole =
                self.kept.contains_key(&start) || (self.may_keep && is_costly && whole_reads < MAX_WHOLE_READS);
            whole_reads += usize::from(is_whole && !self.kept.contains_key(&start));
            let (piece, mut rows) = (pieces.len(), Vec::new());
            for same in own.chunk_by(|(id, _), (next, _)| id == next) {
                let row = (same[0].0.0 - start) as usize;
                for (_, position) in same {
                    locations[*position] = (piece, if is_whole { row } else { rows.len() });
                }
                rows.push(row);
            }
            pieces.push(self.kept.get(&start).cloned().unwrap_or_default());
            if !self.kept.contains_key(&start) {
                let selection = if is_whole { part.all_rows() } else { Selection::of_rows(rows.into_iter()) };
                let pages = selection.count() * origin.columns.len();
                reads.push((Read { origin, part, selection, piece, whole: is_whole.then_some(start) }, pages));
            }
            rest = later;
        }
        let (memory, mut reads) = (self.kept_memory.new_empty(), in_batches(reads, CONCURRENT_TASKS, Read::run));
        while let Some((piece, whole, mut arrays)) = reads.next().await.transpose()? {
            if let Some(start) = whole.filter(|start| !self.keep(*start, &arrays)) {
                arrays = shrink_piece(&arrays, piece, &mut locations)?;
                self.fetches.remove(&start);
            }
            if !whole.is_some_and(|start| self.kept.contains_key(&start)) {
                memory.try_grow(bytes_of(&arrays))?;
            }
            pieces[piece] = arrays;
        }
        Ok(Fetched { pieces, locations, _memory: memory })
    }

    /// Caches the columns of the [`Part`] whose first row id is `start`. If there is no room, returns false and caches
    /// nothing from then on.
    fn keep(&mut self, start: u64, arrays: &[ArrayRef]) -> bool {
        let bytes = bytes_of(arrays);
        // The cache is optional, so leave memory for other operators: grow it only if three times its new size is free.
        self.may_keep &= self.kept_memory.size() + bytes <= MAX_KEPT_BYTES
            && self.kept_memory.new_empty().try_grow(3 * (self.kept_memory.size() + bytes)).is_ok()
            && self.kept_memory.try_grow(bytes).is_ok();
        if self.may_keep {
            self.kept.insert(start, arrays.to_vec());
        }
        self.may_keep
    }
}

/// The read of one part, for one fetch.
struct Read {
    origin: Origin,
    part: Part,
    selection: Selection,
    /// The position of the result in [`Fetched::pieces`].
    piece: usize,
    /// If the part is read in full, the id of its first row.
    whole: Option<u64>,
}

impl Read {
    async fn run(self) -> Result<(usize, Option<u64>, Vec<ArrayRef>)> {
        let mut rows = PartRows::new(&self.origin.table, &self.part, self.selection);
        Ok((self.piece, self.whole, rows.arrays(&self.origin.columns).await?))
    }
}

/// How many rows of `width` bytes each to put in one batch.
pub fn batch_rows(width: u64) -> usize {
    (BATCH_BYTES.min(eddyline_memory::available() / 8) / width.max(1)).clamp(1, BATCH_ROWS) as usize
}

fn bytes_of(arrays: &[ArrayRef]) -> usize {
    arrays.iter().map(|array| array.to_data().get_slice_memory_size().unwrap_or_default()).sum()
}

/// Shrinks `arrays`, the columns of a part that was read in full, to the rows that were requested. Those rows are given
/// by the entries `(piece, row)` of `locations`. Updates each such entry to the row's new position.
fn shrink_piece(arrays: &[ArrayRef], piece: usize, locations: &mut [(usize, usize)]) -> Result<Vec<ArrayRef>> {
    let own = locations.iter_mut().filter(|(own, _)| *own == piece).enumerate();
    let rows = UInt64Array::from_iter_values(own.map(|(position, (_, row))| std::mem::replace(row, position) as u64));
    Ok(arrow::compute::take_arrays(arrays, &rows, None)?)
}

async fn part_of(table: &OpenTable, id: RowId) -> Result<Part> {
    if let Some(position) = id.source().checked_sub(table.snapshot.state.files.len()) {
        return Ok(table.log_parts().await?[position].clone());
    }
    let file = table.file(id.source())?;
    let row_group =
        (1..file.reader.row_groups().len()).take_while(|next| file.reader.first_row(*next) <= id.row()).count();
    Ok(Part::RowGroup(file, row_group))
}
