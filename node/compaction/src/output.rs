//! Collecting a job's rows into files of a bounded size.

use arrow::array::RecordBatch;
use eddyline_api::Result;
use eddyline_catalog::File;
use eddyline_storage::batch_bytes;

use crate::job::Job;
use crate::metrics::METRICS;

/// A file is closed once it has this much decoded data. It is sorted and encoded in memory.
pub const FILE_BYTES: u64 = 64 << 20;
/// What a batch takes in memory beside its values, for each column.
const ARRAY_BYTES: u64 = 256;

#[derive(Default)]
pub struct Output {
    batches: Vec<RecordBatch>,
    bytes: u64,
    overhead_bytes: u64,
    files: Vec<File>,
}

impl Output {
    /// The batches, in the layout's `file_columns`, all go into one file.
    pub async fn add(&mut self, job: &mut Job, batches: impl IntoIterator<Item = RecordBatch>) -> Result<()> {
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            self.bytes += batch_bytes(&batch);
            self.overhead_bytes += ARRAY_BYTES * batch.num_columns() as u64;
            self.batches.push(batch);
        }
        if self.bytes >= FILE_BYTES {
            return self.flush(job).await;
        }
        if self.overhead_bytes >= FILE_BYTES / 4 {
            let joined = arrow::compute::concat_batches(&job.layout.file_schema, &self.batches);
            (self.batches, self.overhead_bytes) = (vec![joined.map_err(eddyline_api::Error::internal)?], 0);
        }
        Ok(())
    }

    /// The files in the order of their rows, each a run by itself.
    pub async fn finish(mut self, job: &mut Job) -> Result<Vec<File>> {
        self.flush(job).await.map(|()| self.files)
    }

    async fn flush(&mut self, job: &mut Job) -> Result<()> {
        if self.batches.is_empty() {
            return Ok(());
        }
        let (id, batches) = (job.add_output().await?, std::mem::take(&mut self.batches));
        let file = job.optimizer.storage.files.write(job.layout.clone(), id, batches).await?;
        METRICS.written_bytes.inc_by(file.stored_bytes);
        METRICS.written_rows.inc_by(file.rows);
        self.files.push(file);
        (self.bytes, self.overhead_bytes) = (0, 0);
        Ok(())
    }
}
