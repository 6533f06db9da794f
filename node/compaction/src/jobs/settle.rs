//! The settle job: compares the primary keys of unsettled files with each other and with those of the settled files,
//! and masks the superseded versions. The versions of a patched key give way to one row, in a new file.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use eddyline_api::{Error, Result};
use eddyline_catalog::{File, Inputs, JobOutput, Table};
use eddyline_formats::decode::default_value;
use eddyline_storage::versions::{Composition, Source, Versions};

use super::Job;
use super::output::FileWriter;
use crate::{Compactor, JobKind};

const MAX_COMPOSED_ROWS: u64 = 16_384;

impl Compactor {
    pub(crate) async fn settle(&self, table: &Table) -> Result<()> {
        self.run(JobKind::Settle, table, Inputs::MutationLock, |mut job| async move {
            let outcome = settle(&mut job).await;
            job.finish(outcome).await
        })
        .await
        .map(drop)
    }
}

async fn settle(job: &mut Job) -> Result<JobOutput> {
    let (state, layout, mut outcome) = (job.state.clone(), job.layout.clone(), JobOutput::default());
    let (files, Some(key)) = (&state.files, &layout.primary_key) else { return Ok(outcome) };
    let (mut versions, mut new, mut sources) = (Versions::new(&layout, key, None)?, Vec::new(), BTreeMap::new());
    for (source, file) in files.iter().enumerate().filter(|(_, file)| !file.settled) {
        // Once `versions` reaches this memory limit, the remaining unsettled files wait for the next job.
        if (versions.memory_bytes() as u64) < 2 * job.compactor.file_bytes {
            let reader = job.open(file)?;
            versions.add_unsettled(source, file, &reader).await?;
            sources.insert(source, Source::File(file.clone(), reader));
            new.push(source);
        }
    }
    for (source, file) in files.iter().enumerate().filter(|(_, file)| file.settled) {
        let reader = job.open(file)?;
        versions.check_settled(source, file, &reader).await?;
        sources.insert(source, Source::File(file.clone(), reader));
    }
    let mut replaced = versions.finish();
    if let Some(composition) = Composition::plan(&layout, sources, default_value).await? {
        outcome.written = write(job, &composition).await?;
        composition.inputs.into_iter().for_each(|(source, rows)| *replaced.entry(source).or_default() |= rows);
    }
    // Every unsettled file that this job took becomes settled, even if none of its rows is superseded.
    for source in new {
        replaced.entry(source).or_default();
    }
    for (source, rows) in replaced {
        outcome.removed_rows += rows.len();
        outcome.changed.push((files[source].clone(), File { settled: true, ..files[source].without(&rows) }));
    }
    outcome.removed_rows -= outcome.written.iter().map(|file| file.rows).sum::<u64>();
    Ok(outcome)
}

async fn write(job: &mut Job, composition: &Composition) -> Result<Vec<File>> {
    let inputs = Vec::from_iter(composition.inputs.keys().map(|source| job.state.files[*source].clone()));
    let row_bytes = inputs.iter().map(|file| file.decoded_bytes / file.rows.max(1)).max().unwrap_or(0);
    let step = (job.compactor.file_bytes / 8 / row_bytes.max(1)).clamp(1, MAX_COMPOSED_ROWS);
    let mut output = FileWriter::default();
    for rows in Vec::from_iter(0..composition.rows()).chunks(step as usize) {
        let mut columns = Vec::new();
        for column in 0..job.layout.file_columns.len() {
            columns.push(composition.read(column, rows).await?);
        }
        let batch = RecordBatch::try_new(job.layout.file_schema.clone(), columns).map_err(Error::internal)?;
        output.add(job, [batch]).await?;
    }
    let converted_at = inputs.iter().map(|file| file.converted_at).max().unwrap_or_default();
    Ok(output.finish(job).await?.into_iter().map(|file| File { converted_at, ..file }).collect())
}
