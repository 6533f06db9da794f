//! The convert job: rewrites closed log fragments as Parquet files.

use eddyline_api::Result;
use eddyline_catalog::{File, Fragment, Inputs, JobOutput, Table};
use futures::{StreamExt, TryStreamExt, stream};

use super::Job;
use super::output::FileWriter;
use crate::{Compactor, JobKind};

const CONCURRENT_READS: usize = 4;

impl Compactor {
    pub(crate) async fn convert(&self, table: &Table, fragments: Vec<Fragment>) -> Result<()> {
        self.run(JobKind::Convert, table, Inputs::Fragments(fragments), |mut job| async move {
            let outcome = convert(&mut job).await;
            job.finish(outcome).await
        })
        .await
        .map(drop)
    }
}

async fn convert(job: &mut Job) -> Result<JobOutput> {
    let (log, layout, mut output) = (job.compactor.storage.log.clone(), job.layout.clone(), FileWriter::default());
    for fragment in job.lease.fragments.clone() {
        let (log, layout) = (&log, &layout);
        let blocks = log.prefetch_fragment(layout.table, &fragment).await?;
        let reads: Vec<_> =
            blocks.into_iter().map(|block| async move { log.block_once(layout, &block).await }).collect();
        let mut blocks = stream::iter(reads).buffered(CONCURRENT_READS);
        while let Some(block) = blocks.try_next().await? {
            for batch in block.file_rows(layout) {
                output.add(job, [batch?]).await?;
            }
        }
    }
    let (files, converted_at) = (output.finish(job).await?, job.compactor.catalog.now().await?);
    let written = files.into_iter().map(|file| File { converted_at, settled: layout.primary_key.is_none(), ..file });
    Ok(JobOutput { written: written.collect(), ..JobOutput::default() })
}
