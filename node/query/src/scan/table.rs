//! One table as one query sees it.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use eddyline_api::Settings;
use eddyline_ingest::View;
use eddyline_storage::versions::RowsBySource;
use eddyline_storage::{Column, Layout, Meter, Storage};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::ConditionCache;
use super::part::{OpenFile, Part, ROW_ID};
use crate::failure::external;
use crate::metrics::METRICS;
use crate::notes::Notes;

/// A way of leaving rows unread.
#[derive(Debug, Clone, Copy)]
pub enum Layer {
    FileZones,
    RowGroupZones,
    GranuleZones,
    Bloom,
    TextIndex,
    Projection,
    ConditionCache,
    /// The rows are deleted, or a newer version has replaced them.
    Masks,
    /// The filter's columns were read, and the others were not.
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

/// What all the scans of a query read through.
pub struct Readers {
    pub storage: Storage,
    pub meter: Arc<Meter>,
    pub conditions: Arc<ConditionCache>,
}

/// One of `parts` equal stretches of the stored rows: those of the files by id, then those of the logs.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    pub part: u64,
    pub parts: u64,
}

pub struct OpenTable {
    pub view: View,
    pub layout: Arc<Layout>,
    /// The table's columns, as the query spells them.
    pub visible_schema: SchemaRef,
    /// Those, then the rest of the layout's `file_columns`, then the row's id.
    pub schema: SchemaRef,
    pub settings: Settings,
    pub notes: Notes,
    /// Whether its scans may be spread over the servers.
    pub is_large: bool,
    pub readers: Readers,
    /// The stored rows that scans keep to, if not all.
    pub(super) share: Option<Range<u64>>,
    /// What comparing all unsettled versions hides.
    pub(super) replaced: OnceCell<Arc<RowsBySource>>,
    rows: u64,
    files: OnceLock<eddyline_api::Result<Vec<Arc<OpenFile>>>>,
    log_parts: OnceCell<Vec<Part>>,
    rows_read: AtomicU64,
    skipped_rows: [AtomicU64; Layer::ALL.len()],
}

impl fmt::Debug for OpenTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl OpenTable {
    pub fn new(
        view: View,
        layout: Arc<Layout>,
        visible_schema: SchemaRef,
        settings: Settings,
        readers: Readers,
        share: Option<Share>,
    ) -> Self {
        let hidden = layout.file_schema.fields()[layout.columns.len()..].iter().cloned();
        let fields =
            visible_schema
                .fields()
                .iter()
                .cloned()
                .chain(hidden)
                .chain([Field::new(ROW_ID, DataType::UInt64, false).into()]);
        let share = share.map(|Share { part, parts }| {
            let stored = rows_in_files(&view) + view.log_rows();
            stored * part / parts..stored * (part + 1) / parts
        });
        let (schema, rows) = (Arc::new(Schema::new(fields.collect::<Vec<_>>())), view.rows());
        let (notes, replaced, files, log_parts, rows_read, skipped_rows) = Default::default();
        Self {
            view,
            layout,
            visible_schema,
            schema,
            settings,
            notes,
            is_large: false,
            readers,
            share,
            replaced,
            rows,
            files,
            log_parts,
            rows_read,
            skipped_rows,
        }
    }

    pub fn name(&self) -> &str {
        &self.view.snapshot.table.name
    }

    /// At least as many as a scan without a filter returns.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub(super) fn has_exact_rows(&self) -> bool {
        self.share.is_none() && self.view.unsettled_rows() == 0
    }

    pub fn row_id_column(&self) -> usize {
        self.layout.file_columns.len()
    }

    /// What these columns take in the files, for each row there. `None` while the logs hold most rows.
    pub fn row_bytes(&self, columns: impl IntoIterator<Item = usize>) -> Option<f64> {
        let rows = rows_in_files(&self.view);
        (rows > self.view.log_rows())
            .then(|| Some(self.stored_bytes(self.files().ok()?, columns) as f64 / rows as f64))?
    }

    pub(super) fn stored_bytes(&self, files: &[Arc<OpenFile>], columns: impl IntoIterator<Item = usize>) -> u64 {
        let columns = columns.into_iter().filter_map(|column| self.layout.file_columns.get(column));
        columns.flat_map(|column| files.iter().map(|file| file.reader.stored_bytes(column))).sum()
    }

    pub fn rows_read(&self) -> u64 {
        self.rows_read.load(Relaxed)
    }

    pub fn skipped_rows(&self, layer: Layer) -> u64 {
        self.skipped_rows[layer as usize].load(Relaxed)
    }

    pub(super) fn count_read(&self, rows: usize) {
        self.rows_read.fetch_add(rows as u64, Relaxed);
        self.readers.meter.add_rows(rows);
    }

    pub(super) fn count_skipped(&self, layer: Layer, rows: usize) {
        self.skipped_rows[layer as usize].fetch_add(rows as u64, Relaxed);
    }

    pub(super) fn column(&self, position: usize) -> &Column {
        &self.layout.file_columns[position]
    }

    pub(super) fn column_names(&self, columns: impl IntoIterator<Item = usize>) -> Vec<&str> {
        columns.into_iter().map(|column| self.schema.field(column).name().as_str()).collect()
    }

    /// A file's position here is its number as a source of rows.
    pub(super) fn files(&self) -> Result<&[Arc<OpenFile>]> {
        let open_all = || {
            let (mut files, mut rows_before) = (Vec::new(), 0);
            for (source, file) in self.view.snapshot.files.iter().enumerate() {
                let reader = self.readers.storage.files.open(&self.layout, file, &self.readers.meter)?;
                let (id, revision, mask) = (file.id, file.revision, file.mask.clone());
                files.push(Arc::new(OpenFile { reader, id, revision, mask, source, rows_before }));
                rows_before += file.rows;
            }
            Ok(files)
        };
        self.files.get_or_init(open_all).as_deref().map_err(|error| external(error.clone()))
    }

    /// The visible rows that are still in logs. As sources, these parts are numbered on from the files.
    pub(super) async fn log_parts(&self) -> Result<&[Part]> {
        let list = || async {
            let (Readers { storage, meter, .. }, fragments) = (&self.readers, self.view.fragments.iter());
            let reads: Vec<_> =
                fragments.map(|fragment| storage.log.fragment_blocks(self.layout.table, fragment, meter)).collect();
            let mut blocks: Vec<_> = stream::iter(reads).buffered(4).try_concat().await.map_err(external)?;
            blocks.extend_from_slice(&self.view.tail);
            Result::<_>::Ok(Part::of_blocks(&blocks, self.view.snapshot.files.len(), rows_in_files(&self.view)))
        };
        Ok(self.log_parts.get_or_try_init(list).await?)
    }
}

fn rows_in_files(view: &View) -> u64 {
    view.snapshot.files.iter().map(|file| file.rows).sum()
}

impl Drop for OpenTable {
    fn drop(&mut self) {
        for layer in Layer::ALL {
            METRICS.skipped_rows.with_label_values(&[layer.name()]).inc_by(self.skipped_rows(layer));
        }
    }
}
