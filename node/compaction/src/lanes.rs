//! Background work. Each kind has a lane of its own, so that a long merge never delays a conversion.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{ErrorCode, Result};
use eddyline_catalog::Snapshot;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::Optimizer;
use crate::plan::{self, Effort};

/// A table that has not changed is looked at this often: rows expire, and pauses after failures end.
const RECHECK_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    Convert,
    /// Settling primary keys.
    Settle,
    Expire,
    Merge,
}

impl Lane {
    pub const ALL: [Self; 4] = [Self::Convert, Self::Settle, Self::Expire, Self::Merge];

    pub(crate) fn name(self) -> &'static str {
        ["convert", "settle", "expire", "merge"][self as usize]
    }
}

pub struct Lanes {
    widths: [usize; Lane::ALL.len()],
    /// Each job's memory is bounded, so these bound the optimizer's.
    pub jobs: [Semaphore; Lane::ALL.len()],
    /// By table, why it needs no look.
    rests: Mutex<HashMap<(Lane, String), Rest>>,
    /// By table, so that a look loads only what has changed.
    snapshots: Mutex<HashMap<String, Arc<Snapshot>>>,
}

/// What a look at a table found.
enum Look {
    Worked,
    /// Nothing until the table changes, or this long has passed.
    Idle(Duration),
    /// Nothing for this long, whatever happens to the table.
    Paused(Duration),
}

struct Rest {
    until: Instant,
    revision: Option<u64>,
}

impl Lanes {
    pub fn new(conversions: usize) -> Self {
        let widths = [conversions, 1, 1, conversions.div_ceil(2)];
        Self { widths, jobs: widths.map(Semaphore::new), rests: Mutex::default(), snapshots: Mutex::default() }
    }
}

impl Optimizer {
    /// How many callers of `step` the lane keeps busy.
    pub fn width(&self, lane: Lane) -> usize {
        self.lanes.widths[lane as usize]
    }

    /// Runs at most one job on each table, so that none starves the others. Returns whether there was work.
    pub async fn step(&self, lane: Lane) -> Result<bool> {
        let (tables, mut had_work) = (self.catalog.table_revisions().await?, false);
        let revisions: HashMap<_, _> = tables.iter().cloned().collect();
        self.lanes.rests.lock().retain(|_, rest| Instant::now() < rest.until);
        self.lanes.snapshots.lock().retain(|name, _| revisions.contains_key(name));
        for (name, revision) in tables {
            let key = (lane, name);
            if self.lanes.rests.lock().get(&key).is_some_and(|rest| rest.revision.is_none_or(|known| known == revision))
            {
                continue;
            }
            let (pause, revision) = match self.look(lane, &key.1).await {
                Ok(Look::Worked) => {
                    had_work = true;
                    continue;
                }
                Ok(Look::Idle(pause)) => (pause, Some(revision)),
                Ok(Look::Paused(pause)) => (pause, None),
                Err(error) if error.code == ErrorCode::TableNotFound => continue,
                Err(error) => {
                    tracing::error!(table = key.1, kind = lane.name(), %error, "a compaction job failed");
                    // Leased inputs pause by themselves, and the table's other work goes on meanwhile.
                    let has_inputs = matches!(lane, Lane::Convert | Lane::Merge);
                    (crate::job::pause_after(&error), has_inputs.then_some(revision))
                }
            };
            self.lanes.rests.lock().insert(key, Rest { until: Instant::now() + pause, revision });
        }
        Ok(had_work)
    }

    /// Tells the catalog which tables have a merge or an expiry due, so that workers are started for those too.
    pub async fn report_due_work(&self) -> Result<()> {
        for (name, _) in self.catalog.table_revisions().await? {
            // A table that cannot be looked at has no work that a worker could do.
            let Ok(snapshot) = self.snapshot(&name).await else { continue };
            self.catalog.set_due_bytes(snapshot.table.id, self.due_bytes(&snapshot).await.unwrap_or(0)).await?;
        }
        Ok(())
    }

    async fn due_bytes(&self, snapshot: &Snapshot) -> Result<u64> {
        let (effort, _) = Effort::of(&snapshot.files, self.catalog.now().await?, self.idle_after);
        let mut due = self.plan_merge(snapshot, effort).await?.unwrap_or_default();
        due.extend(self.first_expired(snapshot).await?.map(|file| file.id));
        Ok(snapshot.files.iter().filter(|file| due.contains(&file.id)).map(|file| file.stored_bytes).sum())
    }

    /// The table as it is now.
    pub(crate) async fn snapshot(&self, name: &str) -> Result<Arc<Snapshot>> {
        let previous = self.lanes.snapshots.lock().get(name).cloned();
        let snapshot = self.catalog.snapshot(name, previous).await?;
        let snapshot = snapshot.ok_or_else(|| eddyline_api::Error::table_not_found(name))?;
        self.lanes.snapshots.lock().insert(snapshot.table.name.clone(), snapshot.clone());
        Ok(snapshot)
    }

    async fn look(&self, lane: Lane, name: &str) -> Result<Look> {
        let snapshot = self.snapshot(name).await?;
        let (table, mut recheck_after) = (&snapshot.table, RECHECK_AFTER);
        match lane {
            Lane::Convert if !snapshot.fragments.is_empty() => {
                if let Some(fragments) = plan::convert(&self.catalog.backlog(table.id, false).await?.fragments) {
                    return self.convert(table, fragments).await.map(|()| Look::Worked);
                }
            }
            Lane::Settle if snapshot.files.iter().any(|file| !file.settled) => {
                return self.settle(table).await.map(|()| Look::Worked);
            }
            Lane::Expire if self.first_expired(&snapshot).await?.is_some() => {
                // A little more has expired at every moment, and each time a mask is written anew.
                return Ok(if self.expire(table).await? { Look::Paused(RECHECK_AFTER) } else { Look::Worked });
            }
            Lane::Merge if !snapshot.files.is_empty() => {
                let (effort, until_idle) = Effort::of(&snapshot.files, self.catalog.now().await?, self.idle_after);
                if let Some(files) = self.plan_merge(&snapshot, effort).await? {
                    return self.merge(table, files).await.map(|()| Look::Worked);
                }
                recheck_after = recheck_after.min(until_idle.unwrap_or(RECHECK_AFTER));
            }
            _ => {}
        }
        Ok(Look::Idle(recheck_after))
    }
}
