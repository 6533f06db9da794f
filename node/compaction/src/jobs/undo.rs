//! Undoes a mutation: shows its saved rows again, and removes the tombstones and updated rows that took their place.
//!
//! Those have the stream and the offset of the rows that they replaced, so they are found wherever merges have moved
//! them. With a primary key, the saved rows come back unsettled, so a version that was appended since still wins.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use arrow::array::AsArray;
use eddyline_api::{Error, Result, sqlstate};
use eddyline_catalog::{File, JobOutput, Mutation, MutationKind, Table, TableDefinition, Undone, Verdict};
use eddyline_storage::PrimaryKey;
use eddyline_storage::versions::patch::have_same_history;

use super::input::{IdentitySet, RowIdentity, identities, identities_at, live_positions, live_rows};
use super::{Job, on_dedicated_thread};
use crate::Compactor;

fn conflict(fault: String) -> Error {
    Error::sql(sqlstate::OBJECT_IN_USE, format!("it cannot be undone, because {fault}"))
}

impl Compactor {
    /// Undoes any mutation but a drop of the table, and returns the number of rows that come back. For a change of
    /// spec, `definition` is the one to go back to. `None` if the table or the mutation has changed meanwhile.
    pub async fn undo(
        &self,
        table: &Table,
        mutation: &Mutation,
        definition: Option<TableDefinition>,
    ) -> Result<Option<u64>> {
        if mutation.kind == MutationKind::Delete && !table.definition.spec.primary_key.is_empty() {
            // A version that lost to one of the tombstones must stay lost, whether or not a job has seen it yet.
            self.convert_and_settle(table).await?;
        }
        let (job, mutation) = (self.lock_table(table).await?, mutation.clone());
        let definition = definition.map(|definition| (table.clone(), definition));
        let undoing = async move {
            let saved = job.compactor.catalog.saved_files(mutation.id).await?;
            let mut output = replacements(&job, &mutation, &saved).await?;
            let (rows, is_settled) = (saved.iter().map(File::live_rows).sum(), job.layout.primary_key.is_none());
            output.undone = Some(Undone { mutation: mutation.id, rows, is_settled, definition });
            let verdict = job.finish(Ok(output)).await?;
            let shown = match mutation.kind.changes_spec() {
                true => saved.iter().map(File::visible_rows).sum(),
                false => mutation.rows,
            };
            Ok((verdict == Verdict::Applied).then_some(shown))
        };
        on_dedicated_thread(self.memory.track_job()?.run(undoing)).await?
    }

    /// Runs in a task of its own, so that a client that disconnects does not cancel a job halfway.
    async fn convert_and_settle(&self, table: &Table) -> Result<()> {
        let (compactor, table) = (self.clone(), table.clone());
        let settling = async move {
            compactor.convert_all(&table).await?;
            compactor.settle_all(&table).await
        };
        tokio::spawn(settling).await?
    }
}

/// Masks the rows that took the place of the `saved` ones. Fails if a later change has built on those.
async fn replacements(job: &Job, mutation: &Mutation, saved: &[File]) -> Result<JobOutput> {
    let (catalog, mut output) = (&job.compactor.catalog, JobOutput::default());
    let mut others = catalog.mutations(Some(mutation.table)).await?;
    // A shortened retention goes on removing rows after later mutations.
    others.retain(|other| other.id > mutation.id || (other.id < mutation.id && other.kind == MutationKind::Retention));
    let undo_first = |other: &Mutation, did: &str| conflict(format!("mutation {} {did}; undo that first", other.id));
    for other in others.iter().filter(|other| other.id > mutation.id) {
        match (mutation.kind, other.kind) {
            (_, MutationKind::Truncate) if !saved.is_empty() => return Err(undo_first(other, "truncated the table")),
            (MutationKind::Retention, MutationKind::Retention) => return Err(undo_first(other, "shortened it again")),
            _ => {}
        }
    }
    let key = job.layout.primary_key.as_ref().filter(|_| mutation.kind != MutationKind::Truncate);
    if saved.is_empty() || (key.is_none() && mutation.kind != MutationKind::Update) {
        return Ok(output);
    }
    let mut rows = IdentitySet::default();
    for file in saved {
        rows.extend(identities_at(job, file, &live_positions(file)).await?.into_iter().map(|(_, identity)| identity));
    }
    for other in others.iter().rev().filter(|_| mutation.kind != MutationKind::Retention) {
        for file in catalog.saved_files(other.id).await? {
            if !rows.find_in(job, &file).await?.is_empty() {
                return Err(undo_first(other, "changed or removed some of the same rows"));
            }
        }
    }
    if let Some(key) = key {
        check_no_later_patch(job, key, saved, &rows).await?;
    }
    for file in job.state.files.iter() {
        let found = rows.find_in(job, file).await?;
        output.removed_rows += found.len();
        output.changed.extend((!found.is_empty()).then(|| (file.clone(), file.without(&found))));
    }
    Ok(output)
}

/// A row that was composed from a tombstone or an updated row cannot be taken apart again.
async fn check_no_later_patch(job: &Job, key: &PrimaryKey, saved: &[File], rows: &IdentitySet) -> Result<()> {
    let mut patched = Vec::new();
    for file in job.state.files.iter() {
        patched.extend(job.open(file)?.has_patches().then_some(file));
    }
    let (hasher, mut keys, mut histories) = (RandomState::new(), HashSet::new(), HashMap::new());
    for file in saved.iter().filter(|_| !patched.is_empty()) {
        for (identity, hash, patch) in keyed_rows(job, key, file, &hasher).await? {
            keys.insert(hash);
            histories.extend(patch.map(|patch| (identity, patch)));
        }
    }
    for file in patched {
        for (identity, hash, patch) in keyed_rows(job, key, file, &hasher).await? {
            let Some(patch) = patch.filter(|_| keys.contains(&hash)) else { continue };
            let before = histories.get(&identity).filter(|_| rows.contains(identity));
            if !before.map_or(Ok(false), |before| have_same_history(&job.layout, key, before, &patch))? {
                return Err(conflict("some of its rows have been patched since".into()));
            }
        }
    }
    Ok(())
}

/// The identity, the hash of the key, and the patch column of each live row.
async fn keyed_rows(
    job: &Job,
    key: &PrimaryKey,
    file: &File,
    hasher: &RandomState,
) -> Result<Vec<(RowIdentity, u64, Option<Vec<u8>>)>> {
    let (reader, converter, mut found) = (job.open(file)?, job.layout.ascending(&key.columns)?, Vec::new());
    let columns = [&job.layout.identity()[..], &[key.patch], &key.columns].concat();
    for (row_group, rows) in live_rows(file, &reader) {
        let values = reader.read_all(&columns, row_group, &rows).await?;
        let keys = converter.convert_columns(&values[3..]).map_err(Error::internal)?;
        let rows = identities(&values).zip(&keys).zip(values[2].as_binary::<i32>());
        found
            .extend(rows.map(|((identity, key), patch)| (identity, hasher.hash_one(key.data()), patch.map(Vec::from))));
    }
    Ok(found)
}
