//! One table as one query sees it: a snapshot, the settings in force, and counts of the rows read and skipped.
//!
//! Rows are stored in numbered *sources*: first the snapshot's files, then groups of log blocks. A row id is a source
//! number and a position in that source. The unit of reading is a [`part`]: one row group of a file, or one group of
//! log blocks.
//!
//! [`annotations`] records for EXPLAIN how each setting affected the scans. [`condition_cache`] remembers across
//! queries where a filter matched nothing, and [`file_lists`] what was computed from all of a table's files.

pub mod annotations;
pub mod condition_cache;
mod file_lists;
pub mod part;
pub mod rows;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use eddyline_api::Settings;
use eddyline_formats::decode::default_value;
use eddyline_storage::ros::Caching;
use eddyline_storage::versions::{Composition, RowsBySource, Source};
use eddyline_storage::{Column, Expiry, Layout, Meter, Storage};
use eddyline_table::{Seen, Snapshot};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::failure::external;
use crate::metrics::METRICS;
use annotations::Annotations;
use condition_cache::ConditionCache;
use file_lists::{FileLists, UsedLists};
use part::{OpenFile, Part, ROW_ID};

/// A mechanism by which a scan skips rows. EXPLAIN ANALYZE and the metrics count skipped rows per layer.
#[derive(Debug, Clone, Copy)]
pub enum Layer {
    FileZones,
    RowGroupZones,
    GranuleZones,
    Bloom,
    TextIndex,
    Projection,
    ConditionCache,
    /// The rows are deleted or have expired, or a newer version has replaced them.
    Masks,
    /// The rows failed the filter, so only the filter's columns were read.
    Prewhere,
    TopN,
}

impl Layer {
    pub const ALL: [Self; 10] = [
        Self::FileZones,
        Self::RowGroupZones,
        Self::GranuleZones,
        Self::Bloom,
        Self::TextIndex,
        Self::Projection,
        Self::ConditionCache,
        Self::Masks,
        Self::Prewhere,
        Self::TopN,
    ];

    pub fn name(self) -> &'static str {
        [
            "file_zones",
            "row_group_zones",
            "granule_zones",
            "bloom",
            "text_index",
            "projection",
            "condition_cache",
            "masks",
            "prewhere",
            "top_n",
        ][self as usize]
    }
}

/// The storage, meter and caches that a query's scans read through.
pub struct Readers {
    pub storage: Storage,
    pub meter: Arc<Meter>,
    pub caches: Arc<Caches>,
}

/// What scans remember from one query to the next, apart from the storage's own caches.
pub struct Caches {
    pub conditions: ConditionCache,
    file_lists: FileLists,
}

impl Caches {
    pub fn new(bytes: u64) -> Self {
        Self { conditions: ConditionCache::default(), file_lists: FileLists::new(bytes) }
    }
}

/// Selects one part of a bulk read. The table's stored rows, taken in storage order (files by id, then logs), are cut
/// into `parts` equal ranges, and this selects range number `part`. Such a part is unrelated to the type [`Part`].
#[derive(Debug, Clone)]
pub struct Share {
    pub part: u64,
    pub parts: u64,
    /// For a live tail, the rows to leave out.
    pub seen: Option<Arc<Seen>>,
}

pub struct OpenTable {
    pub snapshot: Snapshot,
    pub layout: Arc<Layout>,
    /// The table's columns, as the query sees them.
    pub visible_schema: SchemaRef,
    /// Every column that a scan can return: those of `visible_schema`, then the hidden columns that only files store,
    /// then the row id.
    pub schema: SchemaRef,
    pub settings: Settings,
    pub annotations: Annotations,
    /// Whether scans of this table may be distributed: it is large enough, and the query allows it.
    pub is_large: bool,
    pub readers: Readers,
    /// For a part of a bulk read, the range of stored rows to scan. `None` means all rows.
    pub share: Option<Range<u64>>,
    pub seen: Option<Arc<Seen>>,
    /// When the query or the bulk read began, in milliseconds since 1970. Rows that had expired by then are hidden.
    pub now: u64,
    expiry: Option<Expiry>,
    /// The rows that newer versions of their primary key have replaced, found by comparing all unsettled keys. Computed
    /// at most once, and shared by the query's scans of this table.
    pub replaced: OnceCell<Arc<RowsBySource>>,
    rows: u64,
    files: OnceLock<Vec<Arc<OpenFile>>>,
    file_lists: UsedLists,
    log_parts: OnceCell<(Vec<Part>, Option<Arc<Composition>>)>,
    rows_read: AtomicU64,
    skipped_rows: [AtomicU64; Layer::ALL.len()],
    /// The bytes that Top-N scans fetched late, and the whole size of those columns.
    lazy_bytes: (AtomicU64, AtomicU64),
}

impl fmt::Debug for OpenTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl OpenTable {
    pub fn new(
        snapshot: Snapshot,
        layout: Arc<Layout>,
        visible_schema: SchemaRef,
        settings: Settings,
        readers: Readers,
        share: Option<Share>,
        now: u64,
    ) -> Self {
        let hidden = layout.file_schema.fields()[layout.columns.len()..].iter().cloned();
        let fields =
            visible_schema
                .fields()
                .iter()
                .cloned()
                .chain(hidden)
                .chain([Field::new(ROW_ID, DataType::UInt64, false).into()]);
        let seen = share.as_ref().and_then(|share| share.seen.clone());
        let share = share.map(|Share { part, parts, .. }| {
            let stored = snapshot.state.totals.rows + snapshot.log_rows();
            stored * part / parts..if part + 1 == parts { u64::MAX } else { stored * (part + 1) / parts }
        });
        let (schema, rows) = (Arc::new(Schema::new(fields.collect::<Vec<_>>())), snapshot.rows());
        Self {
            now,
            expiry: Expiry::of_rows(&layout, now),
            snapshot,
            layout,
            visible_schema,
            schema,
            settings,
            annotations: Annotations::default(),
            is_large: false,
            readers,
            share,
            seen,
            replaced: OnceCell::new(),
            rows,
            files: OnceLock::new(),
            file_lists: UsedLists::default(),
            log_parts: OnceCell::new(),
            rows_read: AtomicU64::new(0),
            skipped_rows: Default::default(),
            lazy_bytes: Default::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.snapshot.state.table.name
    }

    /// An upper bound on the number of visible rows. It is exact if `has_exact_rows`.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn has_exact_rows(&self) -> bool {
        let is_live = |file: &Arc<OpenFile>| matches!(self.expiry_in_file(file), Ok(None));
        let has_none_expired =
            || self.snapshot.log_rows() == 0 && self.files().is_ok_and(|files| files.iter().all(is_live));
        self.share.is_none() && self.snapshot.unsettled_rows() == 0 && (self.expiry.is_none() || has_none_expired())
    }

    /// The retention cutoff to test the rows of `part` against. `None` if the table has no retention, or `part` is in a
    /// file whose zone shows that no row has expired.
    pub fn expiry_in(&self, part: &Part) -> Result<Option<Expiry>> {
        if let Part::RowGroup(file, _) = part { self.expiry_in_file(file) } else { Ok(self.expiry) }
    }

    pub fn expiry_in_file(&self, file: &OpenFile) -> Result<Option<Expiry>> {
        let Some(expiry) = self.expiry else { return Ok(None) };
        let (may_have_expired, _) = file.reader.has_expired(&expiry).map_err(external)?;
        Ok(may_have_expired.then_some(expiry))
    }

    pub fn row_id_column(&self) -> usize {
        self.layout.file_columns.len()
    }

    /// The average number of bytes that `columns` take per row in the table's files. Returns `None` if the logs hold at
    /// least half of the table's rows.
    pub fn row_bytes(&self, columns: impl IntoIterator<Item = usize>) -> Option<f64> {
        let rows = self.snapshot.state.totals.rows;
        (rows > self.snapshot.log_rows()).then(|| Some(self.stored_bytes(columns).ok()? as f64 / rows as f64))?
    }

    pub fn rows_read(&self) -> u64 {
        self.rows_read.load(Relaxed)
    }

    pub fn skipped_rows(&self, layer: Layer) -> u64 {
        self.skipped_rows[layer as usize].load(Relaxed)
    }

    pub fn count_read(&self, rows: usize) {
        self.rows_read.fetch_add(rows as u64, Relaxed);
        self.readers.meter.add_rows(rows);
    }

    pub fn count_skipped(&self, layer: Layer, rows: usize) {
        self.skipped_rows[layer as usize].fetch_add(rows as u64, Relaxed);
    }

    /// Counts a late fetch of `read` bytes, from columns of `stored` bytes. The partitions of a scan each make one.
    pub fn count_lazy_fetch(&self, read: u64, stored: u64) {
        self.lazy_bytes.0.fetch_add(read, Relaxed);
        self.lazy_bytes.1.fetch_max(stored, Relaxed);
    }

    /// The bytes that were fetched late, and those of the same columns that were not.
    pub fn lazy_bytes(&self) -> (u64, u64) {
        let read = self.lazy_bytes.0.load(Relaxed);
        (read, self.lazy_bytes.1.load(Relaxed).saturating_sub(read))
    }

    pub fn column(&self, position: usize) -> &Column {
        &self.layout.file_columns[position]
    }

    pub fn column_names(&self, columns: impl IntoIterator<Item = usize>) -> Vec<&str> {
        columns.into_iter().map(|column| self.schema.field(column).name().as_str()).collect()
    }

    pub fn caching(&self) -> Caching {
        if self.settings.use_column_cache { Caching::Columns } else { Caching::Stored }
    }

    /// Opens the snapshot's file with this [`part::RowId::source`]. This makes no request to the store.
    pub fn file(&self, source: usize) -> Result<Arc<OpenFile>> {
        if let Some(files) = self.files.get() {
            return Ok(files[source].clone());
        }
        let (file, Readers { storage, meter, .. }) = (&self.snapshot.state.files[source], &self.readers);
        let reader = storage.files.open(&self.layout, file, meter, self.caching()).map_err(external)?;
        let (mask, rows_before) = (file.mask.clone(), self.rows_before()?[source]);
        Ok(Arc::new(OpenFile { reader, id: file.id, revision: file.revision, mask, source, rows_before }))
    }

    /// Opens all of the snapshot's files. A file's index here is its source.
    pub fn files(&self) -> Result<&[Arc<OpenFile>]> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = (0..self.snapshot.state.files.len()).map(|source| self.file(source)).collect::<Result<_>>()?;
        Ok(self.files.get_or_init(|| files))
    }

    /// The snapshot's rows that are still in logs, as groups of blocks, and then the rows composed of patches. Their
    /// source numbers follow those of the files.
    pub async fn log_parts(&self) -> Result<&[Part]> {
        Ok(&self.unstored().await?.0)
    }

    /// The versions that rows composed of patches replace.
    pub async fn composed_versions(&self) -> Result<RowsBySource> {
        Ok(self.unstored().await?.1.as_ref().map(|composition| composition.inputs.clone()).unwrap_or_default())
    }

    async fn compose(&self, spans: &[Part]) -> eddyline_api::Result<Option<Arc<Composition>>> {
        if self.snapshot.unsettled_rows() == 0 {
            return Ok(None);
        }
        let (Readers { storage, meter, .. }, mut sources) = (&self.readers, BTreeMap::new());
        for (number, file) in self.snapshot.state.files.iter().enumerate() {
            let reader = storage.files.open(&self.layout, file, meter, self.caching())?;
            sources.insert(number, Source::File(file.clone(), reader));
        }
        for part in spans {
            if let Part::Blocks { span, source, .. } = part {
                sources.insert(*source, Source::Log(span.clone(), storage.log.clone(), meter.clone(), self.caching()));
            }
        }
        let composition = Composition::plan(&self.layout, sources, default_value).await?;
        Ok(composition.map(|composition| Arc::new(composition.only_visible())))
    }

    async fn unstored(&self) -> Result<&(Vec<Part>, Option<Arc<Composition>>)> {
        let list = || async {
            let (Readers { storage, meter, .. }, fragments) = (&self.readers, self.snapshot.fragments.iter());
            let reads: Vec<_> =
                fragments.map(|fragment| storage.log.fragment_blocks(self.layout.table, fragment, meter)).collect();
            let mut blocks: Vec<_> = stream::iter(reads).buffered(4).try_concat().await.map_err(external)?;
            blocks.extend_from_slice(&self.snapshot.tail);
            let (files, rows) = (self.snapshot.state.files.len(), self.snapshot.state.totals.rows);
            let mut parts = Part::of_blocks(&blocks, files, rows);
            let composition = Box::pin(self.compose(&parts)).await.map_err(external)?;
            if let Some(composition) = &composition {
                parts.extend(Part::of_composition(composition, files + parts.len(), rows + self.snapshot.log_rows()));
            }
            Result::<_>::Ok((parts, composition))
        };
        self.log_parts.get_or_try_init(list).await
    }
}

impl Drop for OpenTable {
    fn drop(&mut self) {
        for layer in Layer::ALL {
            METRICS.skipped_rows.with_label_values(&[layer.name()]).inc_by(self.skipped_rows(layer));
        }
    }
}
