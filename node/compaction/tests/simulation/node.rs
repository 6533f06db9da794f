//! A stream server or a worker: the real parts, without HTTP and SQL.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::UInt64Type;
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{Catalog, File, Table};
use eddyline_compaction::{Lane, Optimizer};
use eddyline_ingest::{Membership, Options, Peers, StreamServer};
use eddyline_storage::ros::{FileReader, Selection};
use eddyline_storage::{Keyring, Meter, Storage, Store};

use crate::bucket::Client;
use crate::checker::{Checker, Row};
use crate::cluster::{Cluster, TABLE};
use crate::faults::Line;

const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const GRACE: Duration = Duration::from_secs(1);
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
const UPKEEP_PAUSE: Duration = Duration::from_secs(1);
/// No request can be made to this, so a log's owner is always silent, and the others must go to the store.
const NO_URL: &str = "nowhere";

static HTTP: LazyLock<reqwest::Client> =
    LazyLock::new(|| reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap());

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Worker,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Edit {
    Delete,
    /// Writes the same values anew, so reads must not notice.
    Update,
}

#[derive(Clone, Copy)]
enum Chore {
    Beat,
    Sweep,
    Collect,
    Compact(Lane),
}

pub struct Node {
    pub role: Role,
    pub line: Arc<Line>,
    pub catalog: Catalog,
    pub storage: Storage,
    pub membership: Arc<Membership>,
    pub streams: StreamServer,
    pub optimizer: Optimizer,
}

impl Node {
    pub async fn join(cluster: &Cluster, role: Role, line: Arc<Line>) -> Result<Arc<Self>> {
        let catalog = cluster.records.catalog.through(line.clone());
        let client = Client { bucket: cluster.bucket.clone(), line: line.clone() };
        let storage = Storage::new(Store::of_objects(Arc::new(client), "bucket"), Keyring::new(None), 1 << 20);
        let membership = Membership::join(catalog.clone(), NO_URL.into(), role == Role::Server, SERVER_TIMEOUT).await?;
        let fragment_age = Duration::from_millis(cluster.weather.pick(500..4_000));
        let options =
            Options { fragment_bytes: 8 << 10, fragment_age, idle_after: IDLE_AFTER, max_body_bytes: 1 << 20 };
        let peers = Peers::new(HTTP.clone(), String::new());
        let streams = StreamServer::new(catalog.clone(), storage.clone(), membership.clone(), peers, options);
        let optimizer = Optimizer::new(catalog.clone(), storage.clone(), membership.clone(), 1, IDLE_AFTER);
        Ok(Arc::new(Self { role, line, catalog, storage, membership, streams, optimizer }))
    }

    pub fn start_upkeep(self: &Arc<Self>, checker: &Arc<Checker>) {
        let lanes = [Lane::Convert, Lane::Merge].into_iter().filter(|_| self.role == Role::Worker);
        for chore in [Chore::Beat, Chore::Sweep, Chore::Collect].into_iter().chain(lanes.map(Chore::Compact)) {
            let (repeating, checker) = (tokio::spawn(self.clone().repeat(chore)), checker.clone());
            tokio::spawn(async move { checker.fail(repeating.await.unwrap_or_else(Into::into).message) });
        }
    }

    /// Ends only with a fault of the node's own.
    async fn repeat(self: Arc<Self>, chore: Chore) -> Error {
        loop {
            self.line.running().await;
            let has_more = match chore {
                Chore::Beat => self.membership.beat().await.map(|()| false),
                Chore::Sweep => self.streams.sweep().await.map(|()| false),
                Chore::Collect if self.membership.is_senior() => self.optimizer.collect_garbage(GRACE).await,
                Chore::Collect => Ok(false),
                Chore::Compact(lane) => self.optimizer.step(lane).await,
            };
            match has_more {
                Ok(true) => {}
                Err(error) if error.code == ErrorCode::Internal => return error,
                _ => tokio::time::sleep(UPKEEP_PAUSE).await,
            }
        }
    }

    pub async fn leave(self: Arc<Self>) {
        if self.streams.hand_over().await.is_ok() {
            self.catalog.remove_server(self.membership.id).await.ok();
        }
        self.line.cut();
    }

    async fn sealed_table(&self) -> Result<Arc<Table>> {
        self.streams.seal_where(|_| true).await?;
        self.streams.table(TABLE).await
    }

    pub async fn optimize(&self) -> Result<()> {
        self.optimizer.optimize(&*self.sealed_table().await?).await
    }

    /// What SQL does for `WHERE batch = ...`.
    pub async fn change(&self, batch: u64, edit: Edit) -> Result<()> {
        let mut change = self.optimizer.begin_change(&*self.sealed_table().await?).await?;
        let view = self.streams.view(TABLE, &Meter::default()).await?;
        let layout = self.storage.layout(&view.snapshot.table).await?;
        for file in view.snapshot.files.iter() {
            let reader = self.storage.files.open(&layout, file, &Arc::default())?;
            let mut found = live_rows(file, &reader).await?;
            found.retain(|(position, row)| row.0 == batch && change.covers(file, *position));
            let positions = found.iter().map(|(position, _)| *position);
            match edit {
                _ if found.is_empty() => {}
                Edit::Delete => change.delete(file, positions),
                Edit::Update => {
                    change.replace(file, positions.clone())?;
                    let rows = reader.file_rows(0, &Selection::of_rows(positions.map(|row| row as usize))).await?;
                    change.insert(&layout, rows).await?;
                }
            }
        }
        change.commit().await
    }

    /// Every visible row, from where a query would take it.
    pub async fn read(&self) -> Result<Vec<Row>> {
        let (Storage { log, files, .. }, meter) = (&self.storage, Meter::default());
        let view = self.streams.view(TABLE, &meter).await?;
        let (layout, mut rows) = (self.storage.layout(&view.snapshot.table).await?, Vec::new());
        for file in view.snapshot.files.iter() {
            let reader = files.open(&layout, file, &Arc::default())?;
            rows.extend(live_rows(file, &reader).await?.into_iter().map(|(_, row)| row));
        }
        let mut blocks = view.tail.clone();
        for fragment in &view.fragments {
            blocks.extend(log.fragment_blocks(layout.table, fragment, &meter).await?);
        }
        for block in &blocks {
            let block = log.block(&layout, block, &meter).await?;
            rows.extend(rows_of(&[block.column(&layout.columns[0])?, block.column(&layout.columns[1])?]));
        }
        Ok(rows)
    }
}

fn rows_of(columns: &[ArrayRef]) -> Vec<Row> {
    let [batches, numbers] = [0, 1].map(|column| columns[column].as_primitive::<UInt64Type>().values());
    batches.iter().copied().zip(numbers.iter().copied()).collect()
}

/// Each with its position in the file.
async fn live_rows(file: &File, reader: &FileReader) -> Result<Vec<(u32, Row)>> {
    let &[length] = reader.row_groups() else { panic!("so few rows make one row group") };
    let rows = rows_of(&reader.read_all(&[0, 1], 0, &Selection::of_range(0..length)).await?);
    Ok((0..).zip(rows).filter(|(position, _)| !file.mask.removed.contains(*position)).collect())
}
