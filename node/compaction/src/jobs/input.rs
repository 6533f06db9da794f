//! Reads a job's input files in small batches.

use std::collections::VecDeque;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use eddyline_api::Result;
use eddyline_catalog::File;
use eddyline_storage::ros::{FileReader, Selection};
use roaring::RoaringBitmap;

use super::Job;

/// A file of `Compactor::file_bytes` decoded bytes is read in about this many batches.
const BATCHES_PER_FILE: u64 = 32;

/// A row's stream and offset.
pub type RowIdentity = (u64, u64);

/// The stream and offset of each row. `columns` must be those two columns, in the order of `Layout::identity`.
pub fn identities(columns: &[ArrayRef]) -> impl Iterator<Item = RowIdentity> {
    let [streams, offsets] = [0, 1].map(|column| columns[column].as_primitive::<UInt64Type>().values().iter().copied());
    streams.zip(offsets)
}

/// For each row group, the rows that the file's mask does not remove.
pub fn live_rows(file: &File, reader: &FileReader) -> Vec<(usize, Selection)> {
    let live = |(row_group, rows): (usize, &usize)| {
        (row_group, Selection::of_range(0..*rows).without(&file.mask.removed, reader.first_row(row_group)))
    };
    reader.row_groups().iter().enumerate().map(live).collect()
}

/// Splits `positions`, which count from the start of the file, into one selection per row group. Leaves out the row
/// groups in which no row is selected.
pub fn rows_at(positions: &RoaringBitmap, reader: &FileReader) -> Vec<(usize, Selection)> {
    let within = |(row_group, rows): (usize, &usize)| {
        let first = reader.first_row(row_group);
        let positions = positions.range(first as u32..(first + rows) as u32);
        (row_group, Selection::of_rows(positions.map(|position| position as usize - first)))
    };
    reader.row_groups().iter().enumerate().map(within).filter(|(_, rows)| !rows.is_empty()).collect()
}

/// Reads the live rows of a sequence of files, in order.
pub struct RunReader {
    files: VecDeque<File>,
    batches_per_file: u64,
    /// The current file, and its unread batches as `(row group, rows)`.
    reading: Option<(FileReader, VecDeque<(usize, Selection)>)>,
}

impl RunReader {
    /// `readers` is how many readers the job uses at once. The more there are, the smaller each one's batches.
    pub fn new(files: impl IntoIterator<Item = File>, readers: usize) -> Self {
        let batches_per_file = BATCHES_PER_FILE.max(readers as u64 / 2);
        Self { files: files.into_iter().collect(), batches_per_file, reading: None }
    }

    /// The next batch, which is never empty. `None` after the last file.
    pub async fn next(&mut self, job: &Job) -> Result<Option<RecordBatch>> {
        loop {
            if let Some((reader, slices)) = &mut self.reading
                && let Some((row_group, rows)) = slices.pop_front()
            {
                return reader.file_rows(row_group, &rows).await.map(Some);
            }
            let Some(file) = self.files.pop_front() else { return Ok(None) };
            let reader = job.open(&file)?;
            let added = job.layout.columns.iter().filter(|column| !reader.has(column));
            let row_bytes =
                file.decoded_bytes / file.rows.max(1) + added.map(|column| column.fill_bytes()).sum::<u64>();
            let batch_bytes = job.compactor.file_bytes / self.batches_per_file;
            let (step, mut slices) = (batch_bytes.div_ceil(row_bytes.max(1)) as usize, VecDeque::new());
            for (row_group, rows) in live_rows(&file, &reader) {
                let starts = (0..reader.row_groups()[row_group]).step_by(step);
                slices.extend(
                    starts
                        .map(|start| (row_group, rows.within(&(start..start + step))))
                        .filter(|(_, rows)| !rows.is_empty()),
                );
            }
            self.reading = Some((reader, slices));
        }
    }
}
