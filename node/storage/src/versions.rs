//! Primary key deduplication: finds the rows that a newer version of their key has replaced.
//!
//! A *version* is one row of a key, and a *tombstone* is a version that deletes the key. The *settled* files together
//! hold each key at most once. Rows in logs and in newly converted files are *unsettled*.
//!
//! Only the unsettled keys are held in memory. [`Versions`] compares them with each other, and then with the granules
//! of the settled files that may contain them. A query hides the replaced rows (merge on read). The compactor writes
//! them to the files' masks, which settles the files.
//!
//! A [`patch`] is a version that sets only some columns. A [`Composition`] makes one row of it and the key's other
//! versions, and that row replaces them all.

mod compose;
mod keys;
pub mod patch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{Array, ArrayRef, BooleanArray, TimestampMicrosecondArray};
use arrow::compute::nullif;
use arrow::row::{RowConverter, Rows};
pub use compose::{Composition, Source};
use eddyline_api::{Error, Result};
use eddyline_catalog::File;
pub use keys::KeySet;
use roaring::RoaringBitmap;

use crate::ros::{FileReader, Selection, mask_of};
use crate::{Layout, PrimaryKey};

/// The memory overhead of one key in [`Versions`], in addition to the bytes of the key and of its order columns.
pub const KEY_OVERHEAD_BYTES: usize = 112;

/// Row positions, by source. A *source* is the caller's number for a file or for a list of log blocks.
pub type RowsBySource = HashMap<usize, RoaringBitmap>;

/// Turns the rows where `deletes` is true into tombstones, by setting all but the key and version columns to NULL.
/// `values` are the table's columns. Returns the updated columns and the `deleted_at` column.
pub fn with_tombstones(
    layout: &Layout,
    key: &PrimaryKey,
    values: &[ArrayRef],
    deletes: &BooleanArray,
) -> Result<(Vec<ArrayRef>, ArrayRef)> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
    let deleted_at: TimestampMicrosecondArray = deletes.values().iter().map(|deletes| deletes.then_some(now)).collect();
    let deleted_at = deleted_at.with_data_type(layout.file_schema.field(key.deleted_at).data_type().clone());
    let cleared =
        |(column, values): (usize, &ArrayRef)| match key.columns.contains(&column) || key.order.contains(&column) {
            false if deletes.has_true() => nullif(values, deletes).map_err(Error::internal),
            _ => Ok(values.clone()),
        };
    Ok((values.iter().enumerate().map(cleared).collect::<Result<_>>()?, Arc::new(deleted_at)))
}

struct Version {
    order: Box<[u8]>,
    source: usize,
    row: u32,
}

/// Finds replaced versions. First pass all unsettled rows to `add_log_rows` and `add_unsettled`, then each settled file
/// to `check_settled`, and then call `finish`.
pub struct Versions<'a> {
    layout: &'a Layout,
    key: &'a PrimaryKey,
    keys: RowConverter,
    orders: RowConverter,
    /// If set, only these keys are compared.
    only: Option<&'a KeySet>,
    /// `(pass, passes)`: only the keys with `hash % passes == pass` are compared.
    pass: (u32, u32),
    /// The newest unsettled version of each key.
    newest: HashMap<Arc<[u8]>, Version>,
    /// The keys of `newest`, sorted. Built by the first call of `check_settled`.
    unsettled: Option<KeySet>,
    replaced: RowsBySource,
    memory_bytes: usize,
}

impl<'a> Versions<'a> {
    pub fn new(layout: &'a Layout, key: &'a PrimaryKey, only: Option<&'a KeySet>) -> Result<Self> {
        let (keys, orders) = (layout.ascending(&key.columns)?, layout.ascending(&key.order)?);
        Ok(Self {
            layout,
            key,
            keys,
            orders,
            only,
            pass: (0, 1),
            newest: HashMap::new(),
            unsettled: None,
            replaced: HashMap::new(),
            memory_bytes: 0,
        })
    }

    /// Handles only the keys with `hash % passes == pass`, which takes about `1 / passes` of the memory.
    #[must_use]
    pub fn in_pass(self, pass: u32, passes: u32) -> Self {
        Self { pass: (pass, passes), ..self }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Returns the rows to hide: the replaced versions, plus the tombstones in log blocks. The tombstones in files need
    /// not be added, because each file's mask already lists them.
    pub fn finish(self) -> RowsBySource {
        self.replaced
    }

    /// The columns that [`Self::add_log_rows`] needs, as positions in the layout's `file_columns`.
    pub fn log_columns(&self) -> Vec<usize> {
        [&[self.key.deleted_at], &self.key.columns[..], &self.key.order[..]].concat()
    }

    /// Adds all the rows of a span of log blocks. `columns` has their values for [`Self::log_columns`].
    pub fn add_log_rows(&mut self, source: usize, columns: &[ArrayRef]) -> Result<()> {
        let (deleted_at, (keys, orders)) = (&columns[0], columns[1..].split_at(self.key.columns.len()));
        let tombstones = (0..deleted_at.len()).filter(|row| deleted_at.is_valid(*row));
        self.replaced.entry(source).or_default().extend(tombstones.map(|row| row as u32));
        self.add(source, 0.., keys, orders)
    }

    pub async fn add_unsettled(&mut self, source: usize, file: &File, reader: &FileReader) -> Result<()> {
        for (row_group, rows) in candidates(self.only, file, reader).await? {
            let keys = reader.read_all(&self.key.columns, row_group, &rows);
            let (keys, orders) = futures::try_join!(keys, reader.read_all(&self.key.order, row_group, &rows))?;
            let first_row = reader.first_row(row_group);
            self.add(source, rows.rows().map(|row| first_row + row), &keys, &orders)?;
        }
        Ok(())
    }

    /// Compares a settled file with the unsettled rows. For each key that both have, records the older version as
    /// replaced.
    pub async fn check_settled(&mut self, source: usize, file: &File, reader: &FileReader) -> Result<()> {
        if self.unsettled.is_none() {
            self.unsettled = Some(KeySet::new(self.layout, self.key, self.newest.keys().cloned().collect())?);
        }
        for (row_group, rows) in candidates(self.unsettled.as_ref(), file, reader).await? {
            let keys = convert(&self.keys, &reader.read_all(&self.key.columns, row_group, &rows).await?)?;
            let unsettled_versions =
                keys.iter().enumerate().filter_map(|(position, key)| Some((position, self.newest.get(key.data())?)));
            let (positions, unsettled_versions): (Vec<_>, Vec<_>) = unsettled_versions.unzip();
            let rows = rows.filtered(&mask_of(positions.into_iter(), rows.count()));
            let orders = convert(&self.orders, &reader.read_all(&self.key.order, row_group, &rows).await?)?;
            let first_row = reader.first_row(row_group);
            for ((row, order), rival) in rows.rows().zip(&orders).zip(unsettled_versions) {
                let (source, row) = match order.data() > &*rival.order {
                    true => (rival.source, rival.row),
                    false => (source, (first_row + row) as u32),
                };
                self.replaced.entry(source).or_default().insert(row);
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        source: usize,
        rows: impl Iterator<Item = usize>,
        keys: &[ArrayRef],
        orders: &[ArrayRef],
    ) -> Result<()> {
        let (keys, orders) = (convert(&self.keys, keys)?, convert(&self.orders, orders)?);
        for ((key, order), row) in keys.iter().map(|key| key.data()).zip(&orders).zip(rows) {
            let (pass, passes) = self.pass;
            if (passes > 1 && crc32fast::hash(key) % passes != pass)
                || self.only.is_some_and(|only| !only.contains(key))
            {
                continue;
            }
            let mut version = Version { order: order.data().into(), source, row: row as u32 };
            let Some(newest) = self.newest.get_mut(key) else {
                self.memory_bytes += KEY_OVERHEAD_BYTES + key.len() + version.order.len();
                self.newest.insert(key.into(), version);
                continue;
            };
            if version.order > newest.order {
                std::mem::swap(newest, &mut version);
            }
            self.replaced.entry(version.source).or_default().insert(version.row);
        }
        Ok(())
    }
}

fn convert(converter: &RowConverter, columns: &[ArrayRef]) -> Result<Rows> {
    converter.convert_columns(columns).map_err(Error::internal)
}

/// For each row group, the rows that are not removed and may have one of `keys`. If `keys` is `None`, all rows that are
/// not removed.
async fn candidates(keys: Option<&KeySet>, file: &File, reader: &FileReader) -> Result<Vec<(usize, Selection)>> {
    let row_groups = match keys {
        Some(keys) => keys.rows_in(reader).await?,
        None => reader.row_groups().iter().map(|rows| Selection::of_range(0..*rows)).enumerate().collect(),
    };
    let live = |(row_group, rows): (usize, Selection)| {
        (row_group, rows.without(&file.mask.removed, reader.first_row(row_group)))
    };
    Ok(row_groups.into_iter().map(live).filter(|(_, rows)| !rows.is_empty()).collect())
}
