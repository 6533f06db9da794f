//! One table as one query sees it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use eddyline_api::Settings;
use eddyline_ingest::View;
use eddyline_storage::ros::FileReader;
use eddyline_storage::wos::BlockRef;
use eddyline_storage::{Column, Layout, Meter, Storage};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::failure::external;
use crate::metrics::METRICS;

/// A way of leaving rows unread.
#[derive(Debug, Clone, Copy)]
pub enum Layer {
    FileZones,
    RowGroupZones,
    GranuleZones,
    /// The filter's columns were read, and the others were not.
    Prewhere,
    TopN,
}

impl Layer {
    pub const ALL: [Self; 5] = [Self::FileZones, Self::RowGroupZones, Self::GranuleZones, Self::Prewhere, Self::TopN];

    pub fn name(self) -> &'static str {
        ["file_zones", "row_group_zones", "granule_zones", "prewhere", "top_n"][self as usize]
    }
}

pub struct OpenTable {
    pub layout: Arc<Layout>,
    /// The layout's columns, as the query spells them.
    pub schema: SchemaRef,
    pub settings: Settings,
    pub(super) storage: Storage,
    pub(super) meter: Arc<Meter>,
    view: View,
    blocks: OnceCell<Vec<BlockRef>>,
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
        schema: SchemaRef,
        settings: Settings,
        storage: Storage,
        meter: Arc<Meter>,
    ) -> Self {
        let (blocks, rows_read, skipped_rows) = Default::default();
        Self { layout, schema, settings, storage, meter, view, blocks, rows_read, skipped_rows }
    }

    pub fn name(&self) -> &str {
        &self.view.snapshot.table.name
    }

    pub fn rows(&self) -> u64 {
        self.view.rows()
    }

    pub fn rows_read(&self) -> u64 {
        self.rows_read.load(Relaxed)
    }

    pub fn skipped_rows(&self, layer: Layer) -> u64 {
        self.skipped_rows[layer as usize].load(Relaxed)
    }

    pub(super) fn count_read(&self, rows: usize) {
        self.rows_read.fetch_add(rows as u64, Relaxed);
    }

    pub(super) fn count_skipped(&self, layer: Layer, rows: usize) {
        self.skipped_rows[layer as usize].fetch_add(rows as u64, Relaxed);
    }

    pub(super) fn column(&self, position: usize) -> &Column {
        &self.layout.columns[position]
    }

    pub(super) fn files(&self) -> Result<Vec<Arc<FileReader>>> {
        let open = |file| self.storage.files.open(&self.layout, file, &self.meter).map(Arc::new).map_err(external);
        self.view.snapshot.files.iter().map(open).collect()
    }

    /// The visible rows that are still in logs.
    pub(super) async fn blocks(&self) -> Result<&[BlockRef]> {
        let list = || async {
            let fragments = self.view.fragments.iter();
            let reads: Vec<_> = fragments
                .map(|fragment| self.storage.log.fragment_blocks(self.layout.table, fragment, &self.meter))
                .collect();
            let mut blocks: Vec<_> = stream::iter(reads).buffered(4).try_concat().await.map_err(external)?;
            blocks.extend_from_slice(&self.view.tail);
            Result::<_>::Ok(blocks)
        };
        Ok(self.blocks.get_or_try_init(list).await?)
    }
}

impl Drop for OpenTable {
    fn drop(&mut self) {
        for layer in Layer::ALL {
            METRICS.skipped_rows.with_label_values(&[layer.name()]).inc_by(self.skipped_rows(layer));
        }
    }
}
