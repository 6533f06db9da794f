//! Fragments: the closed parts of logs.

use std::ops::Range;

use eddyline_api::Result;

use crate::database::Row;
use crate::{StreamId, StreamletId};

/// A closed range of log entries with rows that are not yet converted to Parquet.
#[derive(Debug, Clone, PartialEq)]
pub struct Fragment {
    pub streamlet: StreamletId,
    pub entries: Range<u64>,
    /// The number of rows in `entries`, including any that are already converted or discarded. [`Self::live_rows`]
    /// leaves those out.
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
    /// The stream offsets of the fragment's remaining rows: those not yet converted or discarded. This is `Some` only
    /// if the log belongs to a buffered or pending stream.
    pub offsets: Option<Range<u64>>,
    /// The buffered or pending stream whose flushes or commit decide which of the fragment's rows are visible. The
    /// field stays set even when all those rows are flushed. It is `None` if visibility does not depend on a stream,
    /// for example after a pending stream's commit.
    pub held_by: Option<StreamId>,
}

impl Fragment {
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            streamlet: row.get("streamlet_id")?,
            entries: row.get("first_entry")?..row.get("end_entry")?,
            rows: row.get("row_count")?,
            stored_bytes: row.get("stored_bytes")?,
            decoded_bytes: row.get("decoded_bytes")?,
            offsets: row.optional("from_offset")?.zip(row.optional("to_offset")?).map(|(from, to)| from..to),
            held_by: row.optional("held_by")?,
        })
    }

    /// The fragment trimmed to its visible rows, given the `flushed_rows` of the stream in `held_by`. `None` if no row
    /// is visible.
    pub fn visible_part(&self, flushed_rows: u64) -> Option<Self> {
        let (Some(_), Some(offsets)) = (self.held_by, &self.offsets) else { return Some(self.clone()) };
        let visible = offsets.start..offsets.end.min(flushed_rows);
        (!visible.is_empty()).then(|| Self { offsets: Some(visible), held_by: None, ..self.clone() })
    }

    /// The number of rows within `offsets`, or all rows if `offsets` is `None`.
    pub fn live_rows(&self) -> u64 {
        self.offsets.as_ref().map_or(self.rows, |offsets| offsets.end - offsets.start)
    }
}
