//! Loads a table's files, fragments and streamlets in one consistent read.

use std::collections::HashMap;
use std::sync::Arc;

use eddyline_api::{Error, Result, fold_case};

use crate::Fragment;
use crate::database::select;
use crate::database::{Transaction, values};
use crate::{Catalog, File, FileId, Mutation, Stream, StreamId, Streamlet, Table, TableId};

/// Where a table's rows are stored. Each visible row is in exactly one of `files`, `fragments` and the tails of
/// `streamlets`. Fragments and tails may also hold rows that are not visible yet.
#[derive(Debug)]
pub struct TableState {
    pub table: Table,
    /// The visible files, sorted by id.
    pub files: Arc<[File]>,
    pub totals: FileTotals,
    pub fragments: Vec<Fragment>,
    pub streamlets: Vec<Streamlet>,
    /// The buffered and pending streams that a fragment's `held_by` or a streamlet's `stream` refers to.
    pub holders: HashMap<StreamId, Stream>,
    /// The changes of spec that can be undone, oldest first.
    pub spec_changes: Vec<Mutation>,
    generation: u64,
    /// Increases with every change to the table or to anything in it.
    revision: u64,
    /// Increases with every change to the visible files.
    files_revision: u64,
}

/// Sums over a table's visible files, kept so that a query need not visit each file.
#[derive(Debug, Clone, Copy)]
pub struct FileTotals {
    /// The stored rows, including masked ones.
    pub rows: u64,
    pub visible_rows: u64,
    /// The rows of unsettled files that are not removed.
    pub unsettled_rows: u64,
}

impl FileTotals {
    fn of(files: &[File]) -> Self {
        Self {
            rows: files.iter().map(|file| file.rows).sum(),
            visible_rows: files.iter().map(File::visible_rows).sum(),
            unsettled_rows: files.iter().filter(|file| !file.settled).map(File::live_rows).sum(),
        }
    }
}

impl TableState {
    /// Identifies the table's set of files and their masks. `None` for the fixed state of a bulk read.
    pub fn files_revision(&self) -> Option<u64> {
        (self.files_revision > 0).then_some(self.files_revision)
    }

    /// `fragment` trimmed to the rows that this state shows as flushed or committed. `None` if there are none.
    pub fn visible_part(&self, fragment: &Fragment) -> Option<Fragment> {
        let holder = fragment.held_by.and_then(|stream| self.holders.get(&stream));
        fragment.visible_part(holder.map_or(0, |stream| stream.position.flushed_rows))
    }

    /// A fixed state with only the files that `is_kept`, and no logs.
    #[must_use]
    pub fn only_files(&self, is_kept: impl Fn(&File) -> bool) -> Self {
        let files = self.files.iter().filter(|file| is_kept(file)).cloned().collect();
        Self { spec_changes: self.spec_changes.clone(), ..Self::frozen(self.table.clone(), files, Vec::new()) }
    }

    /// A fixed state for a bulk read. It has no streamlets, and `revision` and `files_revision` are 0.
    pub(crate) fn frozen(table: Table, files: Arc<[File]>, fragments: Vec<Fragment>) -> Self {
        Self {
            table,
            totals: FileTotals::of(&files),
            files,
            fragments,
            streamlets: Vec::new(),
            holders: HashMap::new(),
            spec_changes: Vec::new(),
            generation: 0,
            revision: 0,
            files_revision: 0,
        }
    }
}

impl Catalog {
    /// Loads the table's current state; `None` if there is no such table. Files that have not changed since `previous`
    /// are reused, and if nothing has changed, the call costs one small query.
    pub async fn table_state(&self, name: &str, previous: Option<Arc<TableState>>) -> Result<Option<Arc<TableState>>> {
        if let Some(previous) = &previous {
            let sql = "SELECT id FROM tables WHERE id = $1 AND revision = $2";
            if !self.database.rows(sql, values![previous.table.id, previous.revision]).await?.is_empty() {
                return Ok(Some(previous.clone()));
            }
        }
        let mut transaction = self.database.read().await?;
        let sql = "SELECT * FROM tables WHERE folded_name = $1 AND dropping = 0";
        let Some(row) = transaction.row(sql, values![fold_case(name)]).await? else { return Ok(None) };
        let (table, files_revision) = (Table::from_row(&row)?, row.get("files_revision")?);
        let generation = transaction.generation;
        let previous = previous.filter(|old| {
            (old.table.id, old.generation) == (table.id, generation) && old.files_revision <= files_revision
        });
        let files = match &previous {
            Some(previous) if previous.files_revision == files_revision => previous.files.clone(),
            Some(previous) => files_since(&mut transaction, previous).await?,
            None => {
                let sql = "SELECT * FROM files WHERE table_id = $1 AND held_by IS NULL ORDER BY id";
                select(&mut transaction, sql, table.id, File::from_row).await?.into()
            }
        };
        let sql = "SELECT * FROM fragments WHERE table_id = $1 ORDER BY streamlet_id, first_entry";
        let fragments = select(&mut transaction, sql, table.id, Fragment::from_row).await?;
        let sql = "SELECT * FROM streamlets WHERE table_id = $1 ORDER BY id";
        let streamlets = select(&mut transaction, sql, table.id, Streamlet::from_row).await?;
        let holders = holders(&mut transaction, table.id).await?;
        let sql = "SELECT * FROM mutations WHERE table_id = $1 AND kind IN ('columns', 'retention') ORDER BY id";
        let spec_changes = select(&mut transaction, sql, table.id, Mutation::from_row).await?;
        transaction.commit().await?;
        let revision = row.get("revision")?;
        let unchanged = previous.filter(|previous| previous.files_revision == files_revision);
        let totals = unchanged.map_or_else(|| FileTotals::of(&files), |previous| previous.totals);
        Ok(Some(Arc::new(TableState {
            table,
            files,
            totals,
            fragments,
            streamlets,
            holders,
            spec_changes,
            generation,
            revision,
            files_revision,
        })))
    }
}

/// The table's visible files. Loads only those that changed since `previous`, and reuses the rest.
async fn files_since(transaction: &mut Transaction, previous: &TableState) -> Result<Arc<[File]>> {
    let sql = "SELECT * FROM files WHERE table_id = $1 AND held_by IS NULL AND revision > $2";
    let changed = transaction.rows(sql, values![previous.table.id, previous.files_revision]).await?;
    let mut known: HashMap<_, _> = previous.files.iter().map(|file| (file.id, file.clone())).collect();
    for row in &changed {
        known.insert(row.get("id")?, File::from_row(row)?);
    }
    let sql = "SELECT id FROM files WHERE table_id = $1 AND held_by IS NULL ORDER BY id";
    let ids = select(transaction, sql, previous.table.id, |row| row.get::<FileId>("id")).await?;
    let file = |id: &FileId| known.remove(id).ok_or_else(|| Error::internal(format!("the file {id} has no revision")));
    ids.iter().map(file).collect()
}

pub(crate) async fn holders(transaction: &mut Transaction, table: TableId) -> Result<HashMap<StreamId, Stream>> {
    let sql = "SELECT * FROM streams WHERE id IN (SELECT held_by FROM fragments WHERE table_id = $1 \
               UNION SELECT stream_id FROM streamlets WHERE table_id = $1)";
    let streams = select(transaction, sql, table, Stream::from_row).await?;
    Ok(streams.into_iter().map(|stream| (stream.id, stream)).collect())
}
