//! Defines parts and row ids. A part is the unit of reading: one row group of a file, or a few log blocks.

use std::ops::Range;
use std::sync::Arc;

use eddyline_catalog::{FileId, Mask};
use eddyline_storage::ros::{FileReader, Selection};
use eddyline_storage::versions::Composition;
use eddyline_storage::wos::{BlockRef, Span};
use serde::{Deserialize, Serialize};

/// The name of the column that holds each row's `RowId`.
pub const ROW_ID: &str = "_eddyline_row";
/// The most rows in one part of a composition.
const COMPOSED_ROWS: usize = 4_096;

/// A row's location, valid within one query. The top 8 bits are the UNION ALL branch. The next 24 are the *source*: the
/// number of a file, or of a group of log blocks. The low 32 are the row's position in that source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId(pub u64);

impl RowId {
    pub const BRANCHES: usize = 1 << 8;

    /// The number to add to a row id to tag it with `branch`.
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

/// One of the `count` partitions among which a scan's row groups and log blocks are divided. Partitions may be read on
/// different servers.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ScanPartition {
    pub index: usize,
    pub count: usize,
}

impl ScanPartition {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Whether `part` belongs to this partition. This depends only on the snapshot, so all servers agree regardless of
    /// what each has pruned or cached.
    pub fn owns(self, part: &Part) -> bool {
        let row_group = if let Part::RowGroup(_, row_group) = part { *row_group } else { 0 };
        (part.start().source() + row_group) % self.count == self.index
    }

    /// Divides this partition into `count` smaller partitions, and returns the one at `index`.
    pub fn split(self, index: usize, count: usize) -> Self {
        Self { index: self.index + index * self.count, count: self.count * count }
    }
}

pub struct OpenFile {
    pub reader: FileReader,
    pub id: FileId,
    pub revision: u64,
    pub mask: Arc<Mask>,
    pub source: usize,
    /// The number of stored rows in the snapshot's earlier files.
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
    Blocks {
        span: Span,
        source: usize,
        rows_before: u64,
    },
    /// A range of the rows that are composed of patches. They count as stored after all others.
    Composed {
        composition: Arc<Composition>,
        rows: Range<usize>,
        source: usize,
        rows_before: u64,
    },
}

impl Part {
    /// Groups consecutive log blocks into parts. Each part gets its own [`RowId::source`], counting up from
    /// `first_source`. `rows_before` is the number of the table's stored rows that precede the first block.
    pub fn of_blocks(blocks: &[BlockRef], first_source: usize, mut rows_before: u64) -> Vec<Self> {
        let part = |(span, source): (Span, usize)| {
            rows_before += span.rows() as u64;
            Self::Blocks { rows_before: rows_before - span.rows() as u64, span, source }
        };
        Span::group(blocks).into_iter().zip(first_source..).map(part).collect()
    }

    /// Like [`Self::of_blocks`], for the rows of a composition.
    pub fn of_composition(composition: &Arc<Composition>, first_source: usize, rows_before: u64) -> Vec<Self> {
        let part = |(first, source): (usize, usize)| {
            let rows = first..composition.rows().min(first + COMPOSED_ROWS);
            Self::Composed { composition: composition.clone(), rows, source, rows_before: rows_before + first as u64 }
        };
        (0..composition.rows()).step_by(COMPOSED_ROWS).zip(first_source..).map(part).collect()
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Composed { rows, .. } => rows.len(),
            Self::RowGroup(file, row_group) => file.reader.row_groups()[*row_group],
            Self::Blocks { span, .. } => span.rows(),
        }
    }

    pub fn all_rows(&self) -> Selection {
        Selection::of_range(0..self.rows())
    }

    /// The id of the first row.
    pub fn start(&self) -> RowId {
        let (source, row) = match self {
            Self::RowGroup(file, row_group) => (file.source, file.reader.first_row(*row_group)),
            Self::Blocks { source, .. } | Self::Composed { source, .. } => (*source, 0),
        };
        RowId((source as u64) << 32 | row as u64)
    }

    /// The number of the table's stored rows that precede this part.
    pub fn rows_before(&self) -> u64 {
        match self {
            Self::RowGroup(file, _) => file.rows_before + self.start().row() as u64,
            Self::Blocks { rows_before, .. } | Self::Composed { rows_before, .. } => *rows_before,
        }
    }
}
