//! Buffers a job's output rows, and writes them as files of bounded size.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use eddyline_api::Result;
use eddyline_catalog::File;
use eddyline_storage::batch_bytes;
use eddyline_storage::ros::Encoding;

use super::Job;
use crate::metrics::METRICS;

/// The memory overhead of one column of one batch, on top of its values.
const ARRAY_BYTES: u64 = 256;

#[derive(Default)]
pub struct FileWriter {
    batches: Vec<RecordBatch>,
    bytes: u64,
    overhead_bytes: u64,
    /// The files that are being encoded, oldest first.
    encodings: VecDeque<Encoding>,
    files: Vec<File>,
}

impl FileWriter {
    /// Buffers batches that have the layout's `file_columns`. The batches of one call are never split across files.
    pub async fn add(&mut self, job: &mut Job, batches: impl IntoIterator<Item = RecordBatch>) -> Result<()> {
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            self.bytes += batch_bytes(&batch);
            self.overhead_bytes += ARRAY_BYTES * batch.num_columns() as u64;
            self.batches.push(batch);
        }
        if self.bytes >= job.compactor.file_bytes {
            self.flush(job).await?;
            return self.store_all_but(job.files_at_once - 1, job).await;
        }
        if self.overhead_bytes >= job.compactor.file_bytes / 4 {
            let joined = arrow::compute::concat_batches(&job.layout.file_schema, &self.batches);
            (self.batches, self.overhead_bytes) = (vec![joined.map_err(eddyline_api::Error::internal)?], 0);
        }
        Ok(())
    }

    /// Writes the remaining rows, and returns all files in the order written. Each file is its own run.
    pub async fn finish(mut self, job: &mut Job) -> Result<Vec<File>> {
        self.flush(job).await?;
        self.store_all_but(0, job).await.map(|()| self.files)
    }

    async fn flush(&mut self, job: &mut Job) -> Result<()> {
        if self.batches.is_empty() {
            return Ok(());
        }
        let (id, batches) = (job.add_output().await?, std::mem::take(&mut self.batches));
        self.encodings.push_back(Encoding::start(job.layout.clone(), id, batches));
        (self.bytes, self.overhead_bytes) = (0, 0);
        Ok(())
    }

    /// Stores the oldest files that are being encoded, until at most `left` remain.
    async fn store_all_but(&mut self, left: usize, job: &Job) -> Result<()> {
        for encoding in Vec::from_iter(self.encodings.drain(..self.encodings.len().saturating_sub(left))) {
            let file = job.compactor.storage.files.store(encoding).await?;
            METRICS.written_bytes.inc_by(file.stored_bytes);
            METRICS.written_rows.inc_by(file.rows);
            self.files.push(file);
        }
        Ok(())
    }
}
