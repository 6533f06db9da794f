//! Subsets of a row group: [`Granules`] selects whole granules, and [`Selection`] single rows.

use std::ops::{BitAnd, Range};

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use arrow::util::bit_iterator::BitIndexIterator;
use roaring::RoaringBitmap;

use super::GRANULE_ROWS;

/// A set of granules in a row group, which has at most 32. Bit `n` stands for granule `n`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Granules(pub u32);

impl Granules {
    pub const ALL: Self = Self(u32::MAX);

    /// The row range of each granule in a row group of `rows` rows.
    pub fn ranges(rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..rows).step_by(GRANULE_ROWS).map(move |start| start..rows.min(start + GRANULE_ROWS))
    }

    pub fn contains(self, granule: usize) -> bool {
        self.0 >> granule & 1 == 1
    }

    /// Selects all rows of these granules, in a row group of `rows` rows.
    pub fn selection(self, rows: usize) -> Selection {
        if self.0.trailing_ones() as usize * GRANULE_ROWS >= rows {
            return Selection::of_range(0..rows);
        }
        Self::ranges(rows).filter(|granule| self.contains(granule.start / GRANULE_ROWS)).collect()
    }
}

impl BitAnd for Granules {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl FromIterator<bool> for Granules {
    fn from_iter<I: IntoIterator<Item = bool>>(flags: I) -> Self {
        Self(flags.into_iter().zip(0..u32::BITS).map(|(flag, granule)| u32::from(flag) << granule).sum())
    }
}

/// A set of rows in a row group. It is a bitmap rather than a list of ranges, since a filter may keep every other row.
#[derive(Debug, Clone)]
pub struct Selection {
    /// The row that the first bit of `bits` stands for.
    start: usize,
    bits: BooleanBuffer,
    count: usize,
}

impl Selection {
    fn new(start: usize, bits: BooleanBuffer) -> Self {
        Self { start, count: bits.count_set_bits(), bits }
    }

    pub fn of_range(rows: Range<usize>) -> Self {
        Self { start: rows.start, bits: BooleanBuffer::new_set(rows.len()), count: rows.len() }
    }

    /// The rows must ascend.
    pub fn of_rows(rows: impl Iterator<Item = usize>) -> Self {
        rows.map(|row| row..row + 1).collect()
    }

    /// Removes the rows in `hidden`, which counts rows from the start of the file. `first_row` is the position in the
    /// file of this row group's first row.
    #[must_use]
    pub fn without(&self, hidden: &RoaringBitmap, first_row: usize) -> Self {
        self.marked(hidden, first_row)
            .map_or_else(|| self.clone(), |hidden| Self::new(self.start, &self.bits & &!&hidden))
    }

    /// Keeps only the rows in `wanted`, which counts rows from the start of the file. `first_row` is the position in
    /// the file of this row group's first row.
    #[must_use]
    pub fn only(&self, wanted: &RoaringBitmap, first_row: usize) -> Self {
        self.marked(wanted, first_row)
            .map_or(Self::of_range(0..0), |wanted| Self::new(self.start, &self.bits & &wanted))
    }

    /// Converts `rows`, which are positions in the file, to a bitmap that lines up with `self.bits`. `None` if no bit
    /// would be set.
    fn marked(&self, rows: &RoaringBitmap, first_row: usize) -> Option<BooleanBuffer> {
        let first = first_row + self.start;
        let mut rows = rows.range(first as u32..(first + self.bits.len()) as u32).peekable();
        rows.peek()?;
        Some(mask_of(rows.map(|row| row as usize - first), self.bits.len()))
    }

    #[must_use]
    pub fn within(&self, rows: &Range<usize>) -> Self {
        let bits = self.bits_of(rows);
        Self::new(self.start + bits.start, self.bits.slice(bits.start, bits.len()))
    }

    /// The range of `self.bits` that covers `rows`, clamped to its length.
    fn bits_of(&self, rows: &Range<usize>) -> Range<usize> {
        let position = |row: usize| row.saturating_sub(self.start).min(self.bits.len());
        position(rows.start)..position(rows.end)
    }

    /// Applies a filter's result. `kept` has one bit for each selected row, and the rows whose bit is set remain.
    #[must_use]
    pub fn filtered(&self, kept: &BooleanBuffer) -> Self {
        if self.count == self.bits.len() {
            return Self::new(self.start, kept.clone());
        }
        let (kept, mut used) = (Vec::from_iter(kept.bit_chunks().iter_padded().chain([0])), 0);
        let filter = |word: u64| {
            let next = (u128::from(kept[used / 64 + 1]) << 64 | u128::from(kept[used / 64])) >> (used % 64);
            used += word.count_ones() as usize;
            deposit(next as u64, word).to_le()
        };
        let words = Vec::from_iter(self.bits.bit_chunks().iter_padded().map(filter));
        Self::new(self.start, BooleanBuffer::new(words.into(), 0, self.bits.len()))
    }

    /// The first selected row at or after `row`.
    pub(crate) fn first_from(&self, row: usize) -> Option<usize> {
        let bits = self.bits_of(&(row..usize::MAX));
        let mut set = BitIndexIterator::new(self.bits.values(), self.bits.offset() + bits.start, bits.len());
        Some(self.start + bits.start + set.next()?)
    }

    /// Appends one bit to `mask` for each row in `rows`, set if the row is selected.
    pub(crate) fn append_bits(&self, rows: Range<usize>, mask: &mut BooleanBufferBuilder) {
        let (bits, offset, end) = (self.bits_of(&rows), self.bits.offset(), mask.len() + rows.len());
        mask.append_n(self.start.saturating_sub(rows.start).min(rows.len()), false);
        mask.append_packed_range(offset + bits.start..offset + bits.end, self.bits.values());
        mask.append_n(end - mask.len(), false);
    }

    pub(crate) fn to_bitmap(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        for range in self.ranges() {
            rows.insert_range(range.start as u32..range.end as u32);
        }
        rows
    }

    /// The granules that hold a selected row.
    pub fn granules(&self) -> Granules {
        let next = |row: &usize| self.first_from((row + 1).next_multiple_of(GRANULE_ROWS));
        let firsts = std::iter::successors(self.first_from(0), next);
        Granules(firsts.fold(0, |bits, row| bits | 1_u32.unbounded_shl((row / GRANULE_ROWS) as u32)))
    }

    /// The selected rows as one range, if they are consecutive.
    pub(crate) fn as_range(&self) -> Option<Range<usize>> {
        if self.count == self.bits.len() {
            return Some(self.start..self.start + self.count);
        }
        self.ranges().next().filter(|first| first.len() == self.count)
    }

    /// Returns `(start, bits)`, where bit `n` tells whether row `start + n` is selected.
    pub(crate) fn bits(&self) -> (usize, &BooleanBuffer) {
        (self.start, &self.bits)
    }

    /// Joins selections that do not overlap and are in ascending order.
    pub fn concat(parts: &[&Self]) -> Self {
        let (start, mut bits) = (parts.first().map_or(0, |first| first.start), BooleanBufferBuilder::new(0));
        for part in parts {
            bits.append_n(part.start - start - bits.len(), false);
            bits.append_buffer(&part.bits);
        }
        Self { start, bits: bits.finish(), count: parts.iter().map(|part| part.count).sum() }
    }

    /// Renumbers the rows, so that `first` becomes row 0. No selected row may be below `first`.
    #[must_use]
    pub(crate) fn shifted_down(self, first: usize) -> Self {
        if self.is_empty() { Self::of_range(0..0) } else { Self { start: self.start - first, ..self } }
    }

    /// The lowest row that the selection could hold. No selected row is below it.
    pub fn start(&self) -> usize {
        self.start
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.bits.set_slices().map(|(start, end)| self.start + start..self.start + end)
    }

    pub fn rows(&self) -> impl Iterator<Item = usize> + '_ {
        self.bits.set_indices().map(|bit| self.start + bit)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

/// A bitmap of `length` bits, with the bits at `positions` set.
pub fn mask_of(positions: impl Iterator<Item = usize>, length: usize) -> BooleanBuffer {
    let mut mask = BooleanBufferBuilder::new(length);
    mask.append_n(length, false);
    positions.for_each(|position| mask.set_bit(position, true));
    mask.finish()
}

/// Moves the low bits of `bits`, in order, to the positions of the set bits in `places`, like x86's `PDEP`.
fn deposit(mut bits: u64, mut places: u64) -> u64 {
    if places == u64::MAX {
        return bits;
    }
    let mut spread = 0;
    while places != 0 && bits != 0 {
        let lowest = places & places.wrapping_neg();
        spread |= lowest * (bits & 1);
        (bits, places) = (bits >> 1, places ^ lowest);
    }
    spread
}

/// The ranges must ascend.
impl FromIterator<Range<usize>> for Selection {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let (mut start, mut bits, mut count) = (None, BooleanBufferBuilder::new(0), 0);
        for rows in ranges.into_iter().filter(|rows| !rows.is_empty()) {
            bits.append_n(rows.start - *start.get_or_insert(rows.start) - bits.len(), false);
            bits.append_n(rows.len(), true);
            count += rows.len();
        }
        Self { start: start.unwrap_or(0), bits: bits.finish(), count }
    }
}

#[cfg(test)]
mod tests;
