//! Background work. Each kind has a lane of its own, so that a long merge never delays a conversion.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, ErrorCode, Result};
use eddyline_catalog::{FileId, Snapshot};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::Optimizer;
use crate::expire::has_retention;
use crate::plan::{self, Effort};
use crate::watch::{LONGEST_REST, Watch, Watcher};

/// A table whose work time alone can bring on is looked at this often: rows expire, and pauses after failures end.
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
    places: [Semaphore; Lane::ALL.len()],
    pub watch: Watch,
}

/// What a look at a table found.
enum Look {
    Worked,
    /// Nothing until the table changes, or this long has passed.
    Idle(Duration),
    /// Nothing for this long, whatever happens to the table.
    Paused(Duration),
}

impl Lanes {
    pub fn new(conversions: usize) -> Self {
        let widths = [conversions, 1, 1, conversions.div_ceil(2)];
        Self { widths, places: widths.map(Semaphore::new), watch: Watch::default() }
    }

    /// One conversion at a time falls behind a busy writer, so a second one may use the merge's place. A merge that
    /// asks for it gets it next.
    fn borrows(&self, lane: Lane) -> bool {
        lane == Lane::Convert && self.widths[lane as usize] == 1
    }

    /// Waits until a job of this lane may start.
    pub async fn place(&self, lane: Lane) -> Result<SemaphorePermit<'_>> {
        let place = tokio::select! {
            biased;
            own = self.places[lane as usize].acquire() => own,
            borrowed = self.places[Lane::Merge as usize].acquire(), if self.borrows(lane) => borrowed,
        };
        place.map_err(Error::internal)
    }
}

impl Optimizer {
    /// How many callers of `step` the lane keeps busy.
    pub fn width(&self, lane: Lane) -> usize {
        self.lanes.widths[lane as usize] + usize::from(self.lanes.borrows(lane))
    }

    /// Runs at most one job on each table, so that none starves the others. Returns whether there was work.
    pub async fn step(&self, lane: Lane) -> Result<bool> {
        let (watch, watcher, mut had_work) = (&self.lanes.watch, Watcher::Lane(lane), false);
        for (name, version) in watch.due(&self.catalog, watcher).await? {
            let (pause, version) = match self.look(lane, &name).await {
                Ok(Look::Worked) => {
                    had_work = true;
                    continue;
                }
                Ok(Look::Idle(pause)) => (pause, Some(version)),
                Ok(Look::Paused(pause)) => (pause, None),
                Err(error) if error.code == ErrorCode::TableNotFound => continue,
                Err(error) => {
                    tracing::error!(table = name, kind = lane.name(), %error, "a compaction job failed");
                    // Leased inputs pause by themselves, and the table's other work goes on meanwhile.
                    let has_inputs = matches!(lane, Lane::Convert | Lane::Merge);
                    (crate::job::pause_after(&error), has_inputs.then_some(version))
                }
            };
            watch.rest(watcher, &name, pause, version);
        }
        Ok(had_work)
    }

    /// The senior node tells the catalog which tables have a merge or an expiry due, so that workers are started for
    /// those too. The others only forget the tables that are gone.
    pub async fn report_due_work(&self) -> Result<()> {
        let watch = &self.lanes.watch;
        if !self.membership.is_senior() {
            return watch.refresh(&self.catalog).await;
        }
        for (name, version) in watch.due(&self.catalog, Watcher::Report).await? {
            // A table that cannot be looked at has no work that a worker could do.
            let Ok(snapshot) = self.snapshot(&name).await else { continue };
            let (bytes, pause) = self.due_bytes(&snapshot).await.unwrap_or_default();
            self.catalog.set_due_bytes(snapshot.table.id, bytes).await?;
            watch.rest(Watcher::Report, &name, pause, Some(version));
        }
        Ok(())
    }

    /// Also returns how long that holds if the table does not change.
    async fn due_bytes(&self, snapshot: &Snapshot) -> Result<(u64, Duration)> {
        let (mut due, pause) = self.due_merge(snapshot).await?;
        due.extend(self.first_expired(snapshot).await?.map(|file| file.id));
        let bytes = snapshot.files.iter().filter(|file| due.contains(&file.id)).map(|file| file.stored_bytes).sum();
        Ok((bytes, if has_retention(snapshot) { pause.min(RECHECK_AFTER) } else { pause }))
    }

    /// The files to merge now, which may be none, and how long that holds if the table does not change.
    async fn due_merge(&self, snapshot: &Snapshot) -> Result<(Vec<FileId>, Duration)> {
        let (effort, until_idle) = Effort::of(&snapshot.files, self.catalog.now().await?, self.idle_after);
        let survey = self.survey(snapshot, effort).await?;
        let pause = if survey.has_busy_files() { RECHECK_AFTER } else { LONGEST_REST };
        let until_idle = until_idle.filter(|_| plan::merge(&survey, Effort::Idle).is_some());
        let pause = until_idle.map_or(pause, |until_idle| until_idle.min(RECHECK_AFTER));
        Ok((plan::merge(&survey, effort).unwrap_or_default(), pause))
    }

    /// The table as it is now.
    pub(crate) async fn snapshot(&self, name: &str) -> Result<Arc<Snapshot>> {
        self.lanes.watch.snapshot(&self.catalog, name).await
    }

    async fn look(&self, lane: Lane, name: &str) -> Result<Look> {
        let snapshot = self.snapshot(name).await?;
        let table = &snapshot.table;
        match lane {
            Lane::Convert if !snapshot.fragments.is_empty() => {
                match plan::convert(&self.catalog.backlog(table.id, false).await?.fragments) {
                    Some(fragments) => self.convert(table, fragments).await.map(|()| Look::Worked),
                    None => Ok(Look::Idle(RECHECK_AFTER)),
                }
            }
            Lane::Settle if snapshot.files.iter().any(|file| !file.settled) => {
                self.settle(table).await.map(|()| Look::Worked)
            }
            Lane::Expire if self.first_expired(&snapshot).await?.is_some() => {
                // A little more has expired at every moment, and each time a mask is written anew.
                Ok(if self.expire(table).await? { Look::Paused(RECHECK_AFTER) } else { Look::Worked })
            }
            Lane::Expire if has_retention(&snapshot) => Ok(Look::Idle(RECHECK_AFTER)),
            Lane::Merge if !snapshot.files.is_empty() => match self.due_merge(&snapshot).await? {
                (files, pause) if files.is_empty() => Ok(Look::Idle(pause)),
                (files, _) => self.merge(table, files).await.map(|()| Look::Worked),
            },
            _ => Ok(Look::Idle(LONGEST_REST)),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn free_place(lanes: &Lanes, lane: Lane) -> Option<SemaphorePermit<'_>> {
        lanes.place(lane).now_or_never().map(Result::unwrap)
    }

    #[test]
    fn a_second_conversion_borrows_the_place_of_a_merge_until_one_asks_for_it() {
        let lanes = Lanes::new(1);
        let (_own, borrowed) = (free_place(&lanes, Lane::Convert).unwrap(), free_place(&lanes, Lane::Convert).unwrap());
        let mut merge = Box::pin(lanes.place(Lane::Merge));
        assert!((&mut merge).now_or_never().is_none());

        drop(borrowed);
        assert!(free_place(&lanes, Lane::Convert).is_none());
        assert!(merge.now_or_never().is_some());
    }

    #[test]
    fn a_wider_lane_of_conversions_borrows_nothing() {
        let lanes = Lanes::new(2);
        let places = [Lane::Convert, Lane::Convert, Lane::Convert, Lane::Merge].map(|lane| free_place(&lanes, lane));
        assert_eq!(places.map(|place| place.is_some()), [true, true, false, true]);
    }
}
