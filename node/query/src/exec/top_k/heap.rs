//! The top-K heap: the best rows found so far, and the threshold that a new row must beat.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::compute::{filter, interleave};
use datafusion::error::Result;

use crate::exec::scan::threshold::SortKey;

/// Rows that may be in the top K, stored as columns. Column 0 is the encoded sort key, column 1 is the plain value of
/// the first sort key, and column 2 is the row id. The rest are the output columns that the search has already read.
pub struct Candidates(pub Vec<ArrayRef>);

impl Candidates {
    pub fn new([keys, first]: [ArrayRef; 2], ids: ArrayRef, early: &[ArrayRef]) -> Self {
        Self([&[keys, first, ids], early].concat())
    }

    pub fn len(&self) -> usize {
        self.0[0].len()
    }

    fn key(&self, row: usize) -> &[u8] {
        self.0[0].as_binary::<i64>().value(row)
    }

    pub fn ids(&self) -> &UInt64Array {
        self.0[2].as_primitive()
    }

    /// The first `count` of the rows for which `kept` is true.
    pub fn first_of(&self, kept: &BooleanArray, count: usize) -> Result<Self> {
        let column = |column: &ArrayRef| Ok(filter(column, kept)?.slice(0, count.min(kept.true_count())));
        self.0.iter().map(column).collect::<Result<_>>().map(Self)
    }

    pub fn early(&self, position: usize) -> &ArrayRef {
        &self.0[3 + position]
    }
}

/// What a row must beat to enter a full heap.
pub struct HeapThreshold {
    /// A row qualifies only if its encoded key is strictly less than this.
    pub key: SortKey,
    /// The value of the first sort key in the heap's worst row. It is not encoded, so a whole column can be compared
    /// with it at once. It is NULL unless that key is a number, a time or text.
    pub first: ArrayRef,
}

/// Keeps the best `k` rows. It is not a binary heap: it buffers batches of candidates, and periodically sorts and
/// truncates them.
pub struct TopKHeap {
    k: usize,
    with_ties: bool,
    candidates: Vec<Candidates>,
    /// The number of rows in `candidates`, and their size.
    rows: usize,
    bytes: usize,
    pub threshold: Option<Arc<HeapThreshold>>,
}

impl TopKHeap {
    pub fn new(k: usize, with_ties: bool) -> Self {
        Self { k, with_ties, candidates: Vec::new(), rows: 0, bytes: 0, threshold: None }
    }

    pub fn add(&mut self, candidates: Candidates) -> Result<()> {
        self.push(candidates);
        // Amortize the sort: trim only once the buffer holds twice as many rows as it must keep.
        let kept = self.k.max(self.candidates[0].len());
        if self.rows / 2 >= kept { self.trim() } else { Ok(()) }
    }

    fn push(&mut self, candidates: Candidates) {
        self.rows += candidates.len();
        self.bytes += candidates.0.iter().map(|column| column.get_array_memory_size()).sum::<usize>();
        self.candidates.push(candidates);
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// Sorts the candidates, keeps the best `k` (and their ties, if `with_ties`), and updates the threshold.
    pub fn trim(&mut self) -> Result<()> {
        let Some(first) = self.candidates.first() else { return Ok(()) };
        let rows =
            self.candidates.iter().enumerate().flat_map(|(index, candidates)| {
                (0..candidates.len()).map(move |row| (candidates.key(row), index, row))
            });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|(key, ..)| *key);
        if let Some((last, index, row)) = rows.get(self.k - 1).copied() {
            rows.truncate(if self.with_ties { rows.partition_point(|(key, ..)| *key <= last) } else { self.k });
            // A new row must be strictly less than `key`. To admit ties, append a zero byte, which gives the smallest
            // key that is greater than `last`.
            let key = [last, if self.with_ties { &[0] } else { &[] }].concat();
            self.threshold = Some(Arc::new(HeapThreshold { key, first: self.candidates[index].0[1].slice(row, 1) }));
        }
        let rows: Vec<_> = rows.into_iter().map(|(_, index, row)| (index, row)).collect();
        let column = |column: usize| {
            interleave(&self.candidates.iter().map(|candidates| &*candidates.0[column]).collect::<Vec<_>>(), &rows)
        };
        let best = Candidates((0..first.0.len()).map(column).collect::<Result<_, _>>()?);
        (self.candidates, self.rows, self.bytes) = (Vec::new(), 0, 0);
        self.push(best);
        Ok(())
    }

    /// Takes the final rows, in order. Call `trim` first.
    pub fn finish(&mut self) -> Option<Candidates> {
        self.candidates.pop()
    }
}
