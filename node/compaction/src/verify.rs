//! `verify`: reads a whole table to check that it is undamaged and that no row is duplicated or lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use eddyline_api::wire::VerifyReply;
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Catalog, File, Fragment, Table};
use eddyline_storage::ros::Selection;
use eddyline_storage::{Keyring, Layout, Meter, Storage, Store};
use roaring::RoaringTreemap;

use crate::jobs::input::{RowIdentity, identities};
use crate::jobs::on_dedicated_thread;
use crate::{Compactor, JobKind};

const MAX_PROBLEMS: usize = 100;
const CACHE_BYTES: u64 = 16 << 20;

impl Compactor {
    /// Checks every row in a closed fragment or a file, including rows that are not visible yet. Damage is listed in
    /// the reply's `problems`, not returned as an error.
    pub async fn verify(&self, table: &Table) -> Result<VerifyReply> {
        // Verification costs as much CPU as a merge and is no more urgent, so it takes a merge permit.
        let _permit = self.permits.permit(JobKind::Merge).await?;
        let _pin = self.membership.pin();
        let Storage { store, keys, .. } = self.storage.clone();
        let verifying = verify_table(self.catalog.clone(), store, keys, table.clone());
        on_dedicated_thread(self.memory.track_job()?.run(verifying)).await?
    }
}

/// [`Compactor::verify`], for a caller that keeps the table's objects from being collected.
pub async fn verify_table(catalog: Catalog, store: Store, keys: Keyring, table: Table) -> Result<VerifyReply> {
    let audit = catalog.audit(table.id).await?.ok_or_else(|| Error::table_not_found(&table.name))?;
    // Use fresh caches, so that every byte is read from the store.
    let storage = Storage::new(store, keys, CACHE_BYTES, None)?;
    let (layout, mut tally) = (storage.layout(&table).await?, Tally::default());
    for file in &audit.saved {
        let outcome = add_file(&storage, &layout, file, &mut Tally::default()).await;
        tally.note_damage(outcome)?;
    }
    for file in &audit.files {
        let outcome = add_file(&storage, &layout, file, &mut tally).await;
        tally.note_damage(outcome)?;
    }
    for fragment in &audit.fragments {
        let outcome = add_fragment(&storage, &layout, fragment, &mut tally).await;
        tally.note_damage(outcome)?;
    }
    let torn = storage.store.torn_entries().await?.into_iter().filter(|(table, _)| *table == layout.table);
    Ok(VerifyReply {
        torn_entries: torn.map(|(_, path)| path).collect(),
        files: audit.files.len() as u64,
        fragments: audit.fragments.len() as u64,
        rows_stored: tally.rows,
        rows_removed: audit.removed_rows,
        rows_acknowledged: audit.acknowledged_rows,
        problems: tally.problems(audit.acknowledged_rows, audit.removed_rows),
    })
}

async fn add_file(storage: &Storage, layout: &Arc<Layout>, file: &File, tally: &mut Tally) -> Result<()> {
    let reader = storage.files.open_once(layout, file)?;
    reader.verify_metadata().await?;
    for (row_group, rows) in reader.row_groups().iter().enumerate() {
        let batch = reader.file_rows(row_group, &Selection::of_range(0..*rows)).await?;
        let columns = layout.identity().map(|column| batch.column(column).clone());
        let numbered = identities(&columns).zip(reader.first_row(row_group) as u32..);
        tally.add(numbered.filter(|(_, row)| !file.mask.removed.contains(*row)).map(|(identity, _)| identity));
    }
    Ok(())
}

async fn add_fragment(storage: &Storage, layout: &Layout, fragment: &Fragment, tally: &mut Tally) -> Result<()> {
    for block in storage.log.fragment_blocks(layout.table, fragment, &Meter::default()).await? {
        let block = storage.log.block_once(layout, &block).await?;
        let [streams, offsets] = layout.identity().map(|column| block.column(&layout.file_columns[column]));
        tally.add(identities(&[streams?, offsets?]));
    }
    Ok(())
}

#[derive(Default)]
struct Tally {
    rows: u64,
    /// For each stream: the offsets seen, and the offsets seen more than once.
    streams: BTreeMap<u64, (RoaringTreemap, RoaringTreemap)>,
    damage: Vec<String>,
}

impl Tally {
    fn add(&mut self, rows: impl Iterator<Item = RowIdentity>) {
        for (stream, offset) in rows {
            let (met, doubled) = self.streams.entry(stream).or_default();
            if !met.insert(offset) {
                doubled.insert(offset);
            }
            self.rows += 1;
        }
    }

    fn note_damage(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.code == ErrorCode::DataDamaged => {
                self.damage.push(error.message);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn problems(self, acknowledged: u64, removed: u64) -> Vec<String> {
        let (stored, mut problems) = (self.rows, Vec::new());
        if stored + removed != acknowledged {
            problems
                .push(format!("{acknowledged} rows were acknowledged, but {stored} are stored and {removed} removed"));
        }
        problems.extend(self.damage);
        // Both lost rows and removed rows leave gaps in a stream's offsets. So rows were certainly lost only if more
        // offsets are missing than rows were removed.
        let gaps = |met: &RoaringTreemap| met.max().map_or(0, |last| last + 1 - met.len());
        let has_lost = self.streams.values().map(|(met, _)| gaps(met)).sum::<u64>() > removed;
        for (stream, (met, doubled)) in &self.streams {
            if let Some(first) = doubled.min() {
                problems.push(format!(
                    "stream {stream} has {} of its offsets twice, the first being {first}",
                    doubled.len()
                ));
            }
            if let Some((_, first)) = met.iter().zip(0..).find(|(offset, expected)| has_lost && offset != expected) {
                problems.push(format!("stream {stream} lacks {} of its offsets, the first being {first}", gaps(met)));
            }
        }
        problems.truncate(MAX_PROBLEMS);
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problems(rows: &[RowIdentity], acknowledged: u64, removed: u64) -> Vec<String> {
        let mut tally = Tally::default();
        tally.add(rows.iter().copied());
        tally.problems(acknowledged, removed)
    }

    #[test]
    fn doubled_and_missing_offsets_are_named() {
        let rows = [(1, 1), (2, 0), (1, 0), (1, 1), (1, 2), (2, 3), (3, 0)];
        let expected = [
            "stream 1 has 1 of its offsets twice, the first being 1",
            "stream 2 lacks 2 of its offsets, the first being 1",
        ];
        assert_eq!(problems(&rows, 7, 0), expected);
    }

    #[test]
    fn a_gap_is_no_problem_if_as_many_rows_were_removed() {
        assert!(problems(&[(1, 0), (1, 3)], 4, 2).is_empty());
        assert_eq!(problems(&[(1, 0), (1, 3)], 4, 1).len(), 2);
    }
}
