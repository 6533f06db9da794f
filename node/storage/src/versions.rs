//! The versions of a primary key, and finding those that a newer one has replaced.
//!
//! Settled files hold each key at most once between them. So only the unsettled rows need to be in memory: they are
//! compared with each other, and then with the granules of the settled files that may hold their keys. A query hides
//! what it finds, and the storage optimizer writes it into masks, which settles the files.

mod keys;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{Array, ArrayRef, BooleanArray, TimestampMicrosecondArray};
use arrow::compute::nullif;
use arrow::row::{RowConverter, Rows};
use eddyline_api::{Error, Result};
use eddyline_catalog::File;
pub use keys::KeySet;
use roaring::RoaringBitmap;

use crate::ros::{FileReader, Selection, mask_of};
use crate::wos::Block;
use crate::{Layout, PrimaryKey};

/// What a key takes in memory beside its bytes and those of its version.
pub const ENTRY_BYTES: usize = 112;

/// By the number that the caller gave a file or some blocks, positions of their rows.
pub type RowsBySource = HashMap<usize, RoaringBitmap>;

/// Turns the rows for which `deletes` is true into tombstones, which keep nothing but key and version. `values` are
/// the table's columns. Returns them, and the `deleted_at` column.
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

/// Give it all the unsettled rows, and then the settled files.
pub struct Versions<'a> {
    layout: &'a Layout,
    key: &'a PrimaryKey,
    keys: RowConverter,
    orders: RowConverter,
    /// Other keys are ignored.
    only: Option<&'a KeySet>,
    /// So are those whose hash has another remainder than the first number when divided by the second.
    pass: (u32, u32),
    newest: HashMap<Arc<[u8]>, Version>,
    /// The keys of `newest`, once it has them all.
    unsettled: Option<KeySet>,
    replaced: RowsBySource,
    memory_bytes: usize,
}

impl<'a> Versions<'a> {
    pub fn new(layout: &'a Layout, key: &'a PrimaryKey, only: Option<&'a KeySet>) -> Result<Self> {
        let (keys, orders) = (layout.ascending(&key.columns)?, layout.ascending(&key.order)?);
        let (newest, unsettled, replaced, memory_bytes) = Default::default();
        Ok(Self { layout, key, keys, orders, only, pass: (0, 1), newest, unsettled, replaced, memory_bytes })
    }

    /// Looks only at one of `passes` shares of the keys, in as small a share of the memory.
    #[must_use]
    pub fn in_pass(self, pass: u32, passes: u32) -> Self {
        Self { pass: (pass, passes), ..self }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// The rows that are not their key's newest version, and the tombstones in blocks, which no mask lists.
    pub fn finish(self) -> RowsBySource {
        self.replaced
    }

    /// The blocks' rows are numbered through.
    pub fn add_blocks(&mut self, source: usize, blocks: &[Block]) -> Result<()> {
        let (layout, mut first_row) = (self.layout, 0);
        for block in blocks {
            let read = |columns: &[usize]| -> Result<Vec<_>> {
                columns.iter().map(|column| block.column(&layout.file_columns[*column])).collect()
            };
            let deleted_at = block.column(&layout.file_columns[self.key.deleted_at])?;
            let tombstones = (0..deleted_at.len()).filter(|row| deleted_at.is_valid(*row));
            self.replaced.entry(source).or_default().extend(tombstones.map(|row| (first_row + row) as u32));
            self.add(source, first_row.., &read(&self.key.columns)?, &read(&self.key.order)?)?;
            first_row += deleted_at.len();
        }
        Ok(())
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

    pub async fn check_settled(&mut self, source: usize, file: &File, reader: &FileReader) -> Result<()> {
        if self.unsettled.is_none() {
            self.unsettled = Some(KeySet::new(self.layout, self.key, self.newest.keys().cloned().collect())?);
        }
        for (row_group, rows) in candidates(self.unsettled.as_ref(), file, reader).await? {
            let keys = convert(&self.keys, &reader.read_all(&self.key.columns, row_group, &rows).await?)?;
            let rivals =
                keys.iter().enumerate().filter_map(|(position, key)| Some((position, self.newest.get(key.data())?)));
            let (positions, rivals): (Vec<_>, Vec<_>) = rivals.unzip();
            let rows = rows.filtered(&mask_of(positions.into_iter(), rows.count()));
            let orders = convert(&self.orders, &reader.read_all(&self.key.order, row_group, &rows).await?)?;
            let first_row = reader.first_row(row_group);
            for ((row, order), rival) in rows.rows().zip(&orders).zip(rivals) {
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
                self.memory_bytes += ENTRY_BYTES + key.len() + version.order.len();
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

/// By row group, the live rows that may have one of the keys.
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
