//! Settling new files of a table with a primary key: masking the versions that they replace, or that replace them.

use eddyline_api::Result;
use eddyline_catalog::{File, Inputs, Outcome, Table};
use eddyline_storage::versions::Versions;

use crate::job::Job;
use crate::{Lane, Optimizer};

/// A job takes no more files once their keys need this much memory.
const KEY_BYTES: usize = 128 << 20;

impl Optimizer {
    pub(crate) async fn settle(&self, table: &Table) -> Result<()> {
        self.run(Lane::Settle, table, Inputs::Turn, |job| async move {
            let outcome = settle(&job).await;
            job.finish(outcome).await
        })
        .await
        .map(drop)
    }
}

async fn settle(job: &Job) -> Result<Outcome> {
    let (files, mut outcome) = (&job.snapshot.files, Outcome::default());
    let Some(key) = &job.layout.primary_key else { return Ok(outcome) };
    let (mut versions, mut new) = (Versions::new(&job.layout, key, None)?, Vec::new());
    for (source, file) in files.iter().enumerate().filter(|(_, file)| !file.settled) {
        if versions.memory_bytes() < KEY_BYTES {
            versions.add_unsettled(source, file, &job.open(file)?).await?;
            new.push(source);
        }
    }
    for (source, file) in files.iter().enumerate().filter(|(_, file)| file.settled) {
        versions.check_settled(source, file, &job.open(file)?).await?;
    }
    let mut replaced = versions.finish();
    // A new file is settled also if it loses no row.
    for source in new {
        replaced.entry(source).or_default();
    }
    for (source, rows) in replaced {
        outcome.removed_rows += rows.len();
        outcome.changed.push((files[source].clone(), File { settled: true, ..files[source].without(&rows) }));
    }
    Ok(outcome)
}
