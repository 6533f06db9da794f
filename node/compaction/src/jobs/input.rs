//! Reads a job's input files in small batches.

use std::collections::{HashMap, VecDeque};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use eddyline_api::Result;
use eddyline_catalog::File;
use eddyline_storage::ros::{FileReader, Selection};
use roaring::{RoaringBitmap, RoaringTreemap};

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

/// The positions of the rows that the file's mask does not remove.
pub fn live_positions(file: &File) -> RoaringBitmap {
    let mut rows = RoaringBitmap::new();
    rows.insert_range(0..file.rows as u32);
    rows - &file.mask.removed
}

/// The position and the identity of each of the file's rows at `positions`.
pub async fn identities_at(job: &Job, file: &File, positions: &RoaringBitmap) -> Result<Vec<(u32, RowIdentity)>> {
    let (reader, mut found) = (job.open(file)?, Vec::new());
    for (row_group, rows) in reader.rows_at(positions) {
        found.extend(identities(&reader.read_all(&job.layout.identity(), row_group, &rows).await?));
    }
    Ok(positions.iter().zip(found).collect())
}

#[derive(Default)]
pub struct IdentitySet(HashMap<u64, RoaringTreemap>);

impl IdentitySet {
    pub fn extend(&mut self, rows: impl Iterator<Item = RowIdentity>) {
        rows.for_each(|(stream, offset)| _ = self.0.entry(stream).or_default().insert(offset));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, (stream, offset): RowIdentity) -> bool {
        self.0.get(&stream).is_some_and(|offsets| offsets.contains(offset))
    }

    /// The positions of the file's live rows that are in the set.
    pub async fn find_in(&self, job: &Job, file: &File) -> Result<RoaringBitmap> {
        let rows = identities_at(job, file, &live_positions(file)).await?.into_iter();
        Ok(rows.filter(|(_, identity)| self.contains(*identity)).map(|(position, _)| position).collect())
    }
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
