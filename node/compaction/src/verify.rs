//! Reading all of a table, to show that it is intact and that no row is doubled or lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use eddyline_api::wire::VerifyReply;
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{File, Fragment, Table};
use eddyline_storage::{Layout, Meter, Storage};

use crate::Optimizer;

const MAX_PROBLEMS: usize = 100;
const CACHE_BYTES: u64 = 16 << 20;

/// A row's stream and offset.
type Identity = (u64, u64);

impl Optimizer {
    /// Covers every row in a closed fragment or a file, hidden ones too. Damage is a finding, not an error.
    pub async fn verify(&self, table: &Table) -> Result<VerifyReply> {
        let _pin = self.membership.pin();
        let audit = self.catalog.audit(table.id).await?.ok_or_else(|| Error::table_not_found(&table.name))?;
        // With caches of its own, so that it sees what the store holds now.
        let storage = Storage::new(self.storage.store.clone(), self.storage.keys.clone(), CACHE_BYTES);
        let layout = storage.layout(table).await?;
        let mut tally = Tally::default();
        for file in &audit.files {
            let (storage, layout, file) = (storage.clone(), layout.clone(), file.clone());
            tally.add(self.off_thread(async move { file_rows(&storage, &layout, &file).await }).await?)?;
        }
        for fragment in &audit.fragments {
            tally.add(fragment_rows(&storage, &layout, fragment).await)?;
        }
        let (stored, acknowledged, removed) = (tally.rows, audit.acknowledged_rows, audit.removed_rows);
        let mut problems = tally.finish();
        if stored + removed != acknowledged {
            problems.insert(
                0,
                format!("{acknowledged} rows were acknowledged, but {stored} are stored and {removed} removed"),
            );
        }
        problems.truncate(MAX_PROBLEMS);
        let (files, fragments) = (audit.files.len() as u64, audit.fragments.len() as u64);
        Ok(VerifyReply {
            files,
            fragments,
            rows_stored: stored,
            rows_removed: removed,
            rows_acknowledged: acknowledged,
            problems,
        })
    }

    /// Takes a job's turn, since it takes as much of a core.
    async fn off_thread<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let (_turn, runtime) = (self.jobs.acquire().await.map_err(Error::internal)?, tokio::runtime::Handle::current());
        Ok(tokio::task::spawn_blocking(move || runtime.block_on(work)).await?)
    }
}

async fn file_rows(storage: &Storage, layout: &Arc<Layout>, file: &File) -> Result<Vec<Identity>> {
    let (reader, mut rows) = (storage.files.open(layout, file, &Arc::default())?, Vec::new());
    reader.verify_metadata().await?;
    for row_group in 0..reader.row_groups().len() {
        add_identities(&reader.file_rows(row_group).await?, &mut rows);
    }
    Ok(rows)
}

async fn fragment_rows(storage: &Storage, layout: &Layout, fragment: &Fragment) -> Result<Vec<Identity>> {
    let mut rows = Vec::new();
    for block in storage.log.fragment_blocks(layout.table, fragment, &Meter::default()).await? {
        add_identities(&storage.log.file_rows(layout, &block).await?, &mut rows);
    }
    Ok(rows)
}

fn add_identities(batch: &RecordBatch, rows: &mut Vec<Identity>) {
    let [streams, offsets] =
        [2, 1].map(|from_end| batch.column(batch.num_columns() - from_end).as_primitive::<UInt64Type>());
    rows.extend(streams.values().iter().copied().zip(offsets.values().iter().copied()));
}

#[derive(Default)]
struct Tally {
    rows: u64,
    /// By stream, the first offset and the end of each run of rows.
    runs: BTreeMap<u64, Vec<(u64, u64)>>,
    problems: Vec<String>,
}

impl Tally {
    fn add(&mut self, rows: Result<Vec<Identity>>) -> Result<()> {
        let mut rows = match rows {
            Err(error) if error.code == ErrorCode::DataDamaged => {
                self.problems.push(error.message);
                return Ok(());
            }
            outcome => outcome?,
        };
        rows.sort_unstable();
        self.rows += rows.len() as u64;
        for run in rows.chunk_by(|row, next| *next == (row.0, row.1 + 1)) {
            let (stream, first) = run[0];
            self.runs.entry(stream).or_default().push((first, first + run.len() as u64));
        }
        Ok(())
    }

    /// Only a stream's end is ever discarded, so its stored offsets must run from 0 without a gap.
    fn finish(mut self) -> Vec<String> {
        for (stream, mut runs) in self.runs {
            runs.sort_unstable();
            let mut expected = 0;
            for (first, end) in runs {
                if first < expected {
                    self.problems
                        .push(format!("stream {stream} has offsets {first} to {} twice", end.min(expected) - 1));
                } else if first > expected {
                    self.problems.push(format!("stream {stream} lacks offsets {expected} to {}", first - 1));
                }
                expected = expected.max(end);
            }
        }
        self.problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubled_and_missing_offsets_are_named() {
        let mut tally = Tally::default();
        for rows in [vec![(1, 1), (2, 0), (1, 0)], vec![(1, 1), (1, 2), (2, 3)], vec![(3, 0)]] {
            tally.add(Ok(rows)).unwrap();
        }
        assert_eq!(tally.finish(), ["stream 1 has offsets 1 to 1 twice", "stream 2 lacks offsets 1 to 2"]);
    }
}
