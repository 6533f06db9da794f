//! Counts the rows that a mutation took from its table's queries.

use eddyline_api::{ErrorCode, Result};
use eddyline_catalog::{File, MutationKind};
use eddyline_storage::PrimaryKey;
use eddyline_storage::versions::{KEY_OVERHEAD_BYTES, RowsBySource, Versions};
use roaring::RoaringBitmap;

use crate::jobs::Job;
use crate::jobs::input::live_positions;

/// A DELETE or an UPDATE removes only rows that a query returned. A TRUNCATE also removes superseded versions.
pub async fn visible_rows(job: &Job, kind: MutationKind, removed: &[(&File, RoaringBitmap)]) -> Result<u64> {
    let files = Vec::from_iter(removed.iter().map(|(file, rows)| file.without(&(live_positions(file) - rows))));
    let superseded = match job.layout.primary_key.as_ref().filter(|_| kind == MutationKind::Truncate) {
        None => RowsBySource::new(),
        Some(key) => match superseded(job, key, &files).await {
            // TRUNCATE is a way to be rid of a damaged file, so it must not fail for one.
            Err(error) if error.code == ErrorCode::DataDamaged => RowsBySource::new(),
            outcome => outcome?,
        },
    };
    let visible = |(source, file): (usize, &File)| match superseded.get(&source) {
        Some(rows) => file.without(rows).visible_rows(),
        None => file.visible_rows(),
    };
    Ok(files.iter().enumerate().map(visible).sum())
}

/// Takes as many passes as keep the keys within the memory of a settle job.
async fn superseded(job: &Job, key: &PrimaryKey, files: &[File]) -> Result<RowsBySource> {
    let unsettled = files.iter().filter(|file| !file.settled);
    let bytes: u64 = unsettled.map(|file| file.decoded_bytes + file.live_rows() * KEY_OVERHEAD_BYTES as u64).sum();
    let (passes, mut found) = (bytes.div_ceil(2 * job.compactor.file_bytes) as u32, RowsBySource::new());
    for pass in 0..passes {
        let mut versions = Versions::new(&job.layout, key, None)?.in_pass(pass, passes);
        for (source, file) in files.iter().enumerate().filter(|(_, file)| !file.settled) {
            versions.add_unsettled(source, file, &job.open(file)?).await?;
        }
        for (source, file) in files.iter().enumerate().filter(|(_, file)| file.settled) {
            versions.check_settled(source, file, &job.open(file)?).await?;
        }
        versions.finish().into_iter().for_each(|(source, rows)| *found.entry(source).or_default() |= rows);
    }
    Ok(found)
}
