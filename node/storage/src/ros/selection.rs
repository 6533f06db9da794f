//! Subsets of a row group's rows.

use std::ops::{BitAnd, Range};

use roaring::RoaringBitmap;

use super::GRANULE_ROWS;

/// Granules of a row group, which has at most 32: bit `n` stands for granule `n`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Granules(pub u32);

impl Granules {
    pub const ALL: Self = Self(u32::MAX);

    /// The rows of every granule in a row group of `rows` rows.
    pub fn ranges(rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..rows).step_by(GRANULE_ROWS).map(move |start| start..rows.min(start + GRANULE_ROWS))
    }

    pub fn contains(self, granule: usize) -> bool {
        self.0 >> granule & 1 == 1
    }

    /// These granules of a row group of `rows` rows.
    pub fn selection(self, rows: usize) -> Selection {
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

/// Rows of a row group, as ascending ranges.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selection(pub(super) Vec<Range<usize>>);

impl Selection {
    pub fn of_range(rows: Range<usize>) -> Self {
        std::iter::once(rows).collect()
    }

    /// The rows must ascend.
    pub fn of_rows(rows: impl Iterator<Item = usize>) -> Self {
        rows.map(|row| row..row + 1).collect()
    }

    /// Leaves out `hidden`, which counts a row group's first row as `first_row`.
    #[must_use]
    pub fn without(&self, hidden: &RoaringBitmap, first_row: usize) -> Self {
        let mut left = Self::default();
        for range in &self.0 {
            let mut start = range.start;
            for row in hidden.range((first_row + range.start) as u32..(first_row + range.end) as u32) {
                left.push(start..row as usize - first_row);
                start = row as usize - first_row + 1;
            }
            left.push(start..range.end);
        }
        left
    }

    #[must_use]
    pub fn within(&self, rows: &Range<usize>) -> Self {
        self.0.iter().map(|range| range.start.max(rows.start)..range.end.min(rows.end)).collect()
    }

    /// Keeps only `wanted`, which counts a row group's first row as `first_row`.
    #[must_use]
    pub fn only(&self, wanted: &RoaringBitmap, first_row: usize) -> Self {
        let rows = self
            .0
            .iter()
            .flat_map(|range| wanted.range((first_row + range.start) as u32..(first_row + range.end) as u32));
        Self::of_rows(rows.map(|row| row as usize - first_row))
    }

    pub(super) fn to_bitmap(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        self.0.iter().for_each(|range| _ = rows.insert_range(range.start as u32..range.end as u32));
        rows
    }

    /// The granules that hold a selected row.
    pub fn granules(&self) -> Granules {
        let granules = self.0.iter().flat_map(|range| range.start / GRANULE_ROWS..range.end.div_ceil(GRANULE_ROWS));
        Granules(granules.fold(0, |bits, granule| bits | 1_u32.unbounded_shl(granule as u32)))
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.0.iter().cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds rows that lie after all the present ones.
    pub fn push(&mut self, rows: Range<usize>) {
        match self.0.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if last.end == rows.start => last.end = rows.end,
            _ => self.0.push(rows),
        }
    }

    /// The rows at these ascending positions among the selected ones.
    pub fn at(&self, positions: impl Iterator<Item = usize>) -> Self {
        let (mut range, mut passed) = (0, 0);
        let row = |position: usize| {
            while position - passed >= self.0[range].len() {
                (range, passed) = (range + 1, passed + self.0[range].len());
            }
            self.0[range].start + position - passed
        };
        Self::of_rows(positions.map(row))
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }

    pub fn rows(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().cloned().flatten()
    }
}

impl FromIterator<Range<usize>> for Selection {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut selection = Self::default();
        ranges.into_iter().for_each(|rows| selection.push(rows));
        selection
    }
}
