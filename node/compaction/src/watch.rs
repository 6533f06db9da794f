//! Which tables need a look. One that has not changed costs nothing until its rest is over.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, Snapshot, TableVersion, TablesDigest};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Lane;

/// Nothing should depend on this: every table is listed and looked at this often, whatever the catalog seems to say.
pub const LONGEST_REST: Duration = Duration::from_secs(600);

/// Who looks at the tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Watcher {
    Lane(Lane),
    /// The report of due work.
    Report,
}

#[derive(Default)]
pub struct Watch {
    /// What the catalog's digest was before the last listing, and when. Held meanwhile, so that lanes share a listing.
    listed: tokio::sync::Mutex<Option<(TablesDigest, Instant)>>,
    tables: Mutex<BTreeMap<String, Watched>>,
    /// So that a look loads only what has changed.
    snapshots: Mutex<HashMap<String, Arc<Snapshot>>>,
}

struct Watched {
    version: TableVersion,
    rests: Vec<(Watcher, Rest)>,
}

struct Rest {
    until: Instant,
    /// If given, the rest also ends once the table is not this one any more.
    version: Option<TableVersion>,
}

impl Watch {
    /// The tables at which `watcher` should look now.
    pub async fn due(&self, catalog: &Catalog, watcher: Watcher) -> Result<Vec<(String, TableVersion)>> {
        self.refresh(catalog).await?;
        let (now, tables) = (Instant::now(), self.tables.lock());
        let is_resting = |table: &Watched| {
            let rest = table.rests.iter().find(|(whose, _)| *whose == watcher);
            rest.is_some_and(|(_, rest)| now < rest.until && rest.version.is_none_or(|known| known == table.version))
        };
        let due = tables.iter().filter(|(_, table)| !is_resting(table));
        Ok(due.map(|(name, table)| (name.clone(), table.version)).collect())
    }

    /// Spares the table the watcher's looks for `pause` or, if a `version` is given, until it differs from that.
    pub fn rest(&self, watcher: Watcher, name: &str, pause: Duration, version: Option<TableVersion>) {
        if let Some(table) = self.tables.lock().get_mut(name) {
            table.rests.retain(|(whose, _)| *whose != watcher);
            table.rests.push((watcher, Rest { until: Instant::now() + pause, version }));
        }
    }

    /// Catches up with the tables that were made, changed and dropped.
    pub async fn refresh(&self, catalog: &Catalog) -> Result<()> {
        let digest = catalog.tables_digest().await?;
        let mut listed = self.listed.lock().await;
        if listed.is_some_and(|(known, at)| known == digest && at.elapsed() < LONGEST_REST) {
            return Ok(());
        }
        let (present, mut tables) = (catalog.table_versions().await?, self.tables.lock());
        let mut known = std::mem::take(&mut *tables);
        for (name, version) in present {
            let rests = known.remove(&name).map(|table| table.rests).unwrap_or_default();
            tables.insert(name, Watched { version, rests });
        }
        self.snapshots.lock().retain(|name, _| tables.contains_key(name));
        *listed = Some((digest, Instant::now()));
        Ok(())
    }

    /// The table as it is now.
    pub async fn snapshot(&self, catalog: &Catalog, name: &str) -> Result<Arc<Snapshot>> {
        let previous = self.snapshots.lock().get(name).cloned();
        let snapshot = catalog.snapshot(name, previous).await?.ok_or_else(|| Error::table_not_found(name))?;
        self.snapshots.lock().insert(snapshot.table.name.clone(), snapshot.clone());
        Ok(snapshot)
    }
}
