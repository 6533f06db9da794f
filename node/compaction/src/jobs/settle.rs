//! The settle job: compares the primary keys of unsettled files with each other and with those of the settled files,
//! and masks the superseded versions.

use eddyline_api::Result;
use eddyline_catalog::{File, Inputs, JobOutput, Table};
use eddyline_storage::versions::Versions;

use super::Job;
use crate::{Compactor, JobKind};

impl Compactor {
    pub(crate) async fn settle(&self, table: &Table) -> Result<()> {
        self.run(JobKind::Settle, table, Inputs::MutationLock, |job| async move {
            let outcome = settle(&job).await;
            job.finish(outcome).await
        })
        .await
        .map(drop)
    }
}

async fn settle(job: &Job) -> Result<JobOutput> {
    let (files, mut outcome) = (&job.state.files, JobOutput::default());
    let Some(key) = &job.layout.primary_key else { return Ok(outcome) };
    let (mut versions, mut new) = (Versions::new(&job.layout, key, None)?, Vec::new());
    for (source, file) in files.iter().enumerate().filter(|(_, file)| !file.settled) {
        // Once `versions` reaches this memory limit, the remaining unsettled files wait for the next job.
        if (versions.memory_bytes() as u64) < 2 * job.compactor.file_bytes {
            versions.add_unsettled(source, file, &job.open(file)?).await?;
            new.push(source);
        }
    }
    for (source, file) in files.iter().enumerate().filter(|(_, file)| file.settled) {
        versions.check_settled(source, file, &job.open(file)?).await?;
    }
    let mut replaced = versions.finish();
    // Every unsettled file that this job took becomes settled, even if none of its rows is superseded.
    for source in new {
        replaced.entry(source).or_default();
    }
    for (source, rows) in replaced {
        outcome.removed_rows += rows.len();
        outcome.changed.push((files[source].clone(), File { settled: true, ..files[source].without(&rows) }));
    }
    Ok(outcome)
}
