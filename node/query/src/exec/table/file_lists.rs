//! Remembers across queries what was computed from all of a table's files, so that a query that reads a few files does
//! not have to open the others.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::internal_err;
use datafusion::error::Result;
use eddyline_catalog::TableId;
use eddyline_storage::index::Zones;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use super::OpenTable;
use crate::exec::scan::threshold::SortKey;
use crate::failure::external;

/// The memory of one entry, apart from its values.
const ENTRY_BYTES: usize = 160;

/// What an entry tells about the files. A column is given by its position in the table's layout.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Topic {
    RowsBefore,
    StoredBytes,
    Zones(usize),
    Order(usize, SortOptions),
}

#[derive(Clone)]
enum Entry {
    Numbers(Arc<[u64]>),
    Zones(Zones),
    Order(Arc<[(SortKey, usize)]>),
}

/// `(table, schema version, revision of its files, topic)`.
type Key = (TableId, eddyline_storage::SchemaKey, u64, Topic);

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Entry> for BySize {
    fn weight(&self, _: &Key, entry: &Entry) -> u64 {
        let bytes = match entry {
            Entry::Numbers(numbers) => size_of_val(&**numbers),
            Entry::Zones(Zones { min, max, nulls }) => {
                min.get_array_memory_size() + max.get_array_memory_size() + 9 * nulls.len()
            }
            Entry::Order(files) => files.iter().map(|file| size_of_val(file) + file.0.len()).sum(),
        };
        (ENTRY_BYTES + bytes) as u64
    }
}

pub struct FileLists(Cache<Key, Entry, BySize>);

impl FileLists {
    pub fn new(bytes: u64) -> Self {
        // One shard, so that an entry for a table of very many files fits.
        let options = OptionsBuilder::new().shards(1).estimated_items_capacity(1_000).weight_capacity(bytes).build();
        Self(Cache::with_options(
            options.expect("the options are complete"),
            BySize,
            Default::default(),
            Default::default(),
        ))
    }
}

impl OpenTable {
    /// Computes an entry at most once for this query, and not at all if an earlier query saw the same files.
    fn remembered(&self, topic: Topic, compute: impl FnOnce() -> Result<Entry>) -> Result<Entry> {
        if let Some(entry) = self.file_lists.0.lock().get(&topic) {
            return Ok(entry.clone());
        }
        let key = |revision| (self.layout.table, self.layout.schema_key(), revision, topic);
        let entry = match self.snapshot.state.files_revision() {
            Some(revision) => self.readers.caches.file_lists.0.get_or_insert_with(&key(revision), compute)?,
            None => compute()?,
        };
        self.file_lists.0.lock().insert(topic, entry.clone());
        Ok(entry)
    }

    fn numbers(&self, topic: Topic, compute: impl FnOnce() -> Result<Arc<[u64]>>) -> Result<Arc<[u64]>> {
        match self.remembered(topic, || compute().map(Entry::Numbers))? {
            Entry::Numbers(numbers) => Ok(numbers),
            _ => internal_err!("a file list has the wrong type"),
        }
    }

    /// For each file, the number of stored rows in the files before it.
    pub(super) fn rows_before(&self) -> Result<Arc<[u64]>> {
        let sizes = self.snapshot.state.files.iter().map(|file| file.rows);
        self.numbers(Topic::RowsBefore, || {
            Ok(sizes.scan(0, |sum, rows| Some(std::mem::replace(sum, *sum + rows))).collect())
        })
    }

    /// The stored size of `columns` in all files together. The row id has no size.
    pub fn stored_bytes(&self, columns: impl IntoIterator<Item = usize>) -> Result<u64> {
        let by_column = self.numbers(Topic::StoredBytes, || {
            let (files, columns) = (self.files()?, self.layout.file_columns.iter());
            Ok(columns.map(|column| files.iter().map(|file| file.reader.stored_bytes(column)).sum()).collect())
        })?;
        Ok(columns.into_iter().filter_map(|column| by_column.get(column)).sum())
    }

    /// The zone of `column` in each file.
    pub fn file_zones(&self, column: usize) -> Result<Zones> {
        let compute = || {
            let (files, column) = (self.files()?, self.column(column));
            Zones::new(column, files.iter().map(|file| file.reader.zone(column))).map(Entry::Zones).map_err(external)
        };
        match self.remembered(Topic::Zones(column), compute)? {
            Entry::Zones(zones) => Ok(zones),
            _ => internal_err!("a file list has the wrong type"),
        }
    }

    /// The files, sorted by the best value of `column` that each may hold, as `(bound, source)`. `bounds` turns the
    /// files' zones into those bounds, and must depend on nothing but `column` and `options`.
    pub fn files_in_order(
        &self,
        column: usize,
        options: SortOptions,
        bounds: impl FnOnce(&Zones) -> Result<Vec<SortKey>>,
    ) -> Result<Arc<[(SortKey, usize)]>> {
        let compute = || {
            let mut files = Vec::from_iter(bounds(&self.file_zones(column)?)?.into_iter().zip(0..));
            files.sort_unstable();
            Ok(Entry::Order(files.into()))
        };
        match self.remembered(Topic::Order(column, options), compute)? {
            Entry::Order(files) => Ok(files),
            _ => internal_err!("a file list has the wrong type"),
        }
    }
}

/// The entries that one query has used so far.
#[derive(Default)]
pub struct UsedLists(parking_lot::Mutex<datafusion::common::HashMap<Topic, Entry>>);
