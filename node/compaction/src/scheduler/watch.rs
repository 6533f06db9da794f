//! Tracks which tables are due for a poll, and caches their states.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Catalog, TableState, TableVersion, TablesDigest};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::JobKind;

/// Every table is listed and polled at least this often, in case `Catalog::tables_digest` misses a change.
pub const MAX_BACKOFF: Duration = Duration::from_secs(600);

/// Something that polls tables. Each poller keeps its own [`Backoff`] for each table, which says when to poll it next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Poller {
    Job(JobKind),
    /// The poll that `Compactor::report_due_work` makes for autoscaling.
    Report,
}

#[derive(Default)]
pub struct Watch {
    /// The result of `Catalog::tables_digest` when the tables were last listed, and the time of that listing. Locked
    /// during a listing, so that concurrent pollers do not repeat it.
    listed: tokio::sync::Mutex<Option<(TablesDigest, Instant)>>,
    tables: Mutex<BTreeMap<String, Watched>>,
    /// Each table's last known state, so that a poll loads only what has changed.
    states: Mutex<HashMap<String, Arc<TableState>>>,
}

struct Watched {
    version: TableVersion,
    backoffs: Vec<(Poller, Backoff)>,
}

struct Backoff {
    until: Instant,
    /// If set, the back-off ends as soon as the table's version differs from this one.
    version: Option<TableVersion>,
}

impl Watch {
    /// The tables that `poller` should poll now.
    pub async fn due(&self, catalog: &Catalog, poller: Poller) -> Result<Vec<(String, TableVersion)>> {
        self.refresh(catalog).await?;
        let (now, tables) = (Instant::now(), self.tables.lock());
        let is_backing_off = |table: &Watched| {
            let backoff = table.backoffs.iter().find(|(whose, _)| *whose == poller);
            backoff.is_some_and(|(_, backoff)| {
                now < backoff.until && backoff.version.is_none_or(|known| known == table.version)
            })
        };
        let due = tables.iter().filter(|(_, table)| !is_backing_off(table));
        Ok(due.map(|(name, table)| (name.clone(), table.version)).collect())
    }

    /// Makes [`Self::due`] leave the table out for the length of `pause`. If `version` is given, the pause ends early
    /// once the table has another version.
    pub fn back_off(&self, poller: Poller, name: &str, pause: Duration, version: Option<TableVersion>) {
        if let Some(table) = self.tables.lock().get_mut(name) {
            table.backoffs.retain(|(whose, _)| *whose != poller);
            table.backoffs.push((poller, Backoff { until: Instant::now() + pause, version }));
        }
    }

    /// Lists the tables again if `Catalog::tables_digest` shows that a table was created, changed or dropped, or if the
    /// last listing is `MAX_BACKOFF` old.
    pub async fn refresh(&self, catalog: &Catalog) -> Result<()> {
        let digest = catalog.tables_digest().await?;
        let mut listed = self.listed.lock().await;
        if listed.is_some_and(|(known, at)| known == digest && at.elapsed() < MAX_BACKOFF) {
            return Ok(());
        }
        let (present, mut tables) = (catalog.table_versions().await?, self.tables.lock());
        let mut known = std::mem::take(&mut *tables);
        for (name, version) in present {
            let backoffs = known.remove(&name).map(|table| table.backoffs).unwrap_or_default();
            tables.insert(name, Watched { version, backoffs });
        }
        self.states.lock().retain(|name, _| tables.contains_key(name));
        *listed = Some((digest, Instant::now()));
        Ok(())
    }

    /// The table's current state. Loads only what has changed since the cached state.
    pub async fn table_state(&self, catalog: &Catalog, name: &str) -> Result<Arc<TableState>> {
        let previous = self.states.lock().get(name).cloned();
        let state = catalog.table_state(name, previous).await?.ok_or_else(|| Error::table_not_found(name))?;
        self.states.lock().insert(state.table.name.clone(), state.clone());
        Ok(state)
    }
}
