//! Finding the winners of a Top-N. Files, row groups and granules wait in one queue, ordered by the best key that
//! each may hold. The search ends when the best of them cannot beat the last winner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::ros::{Granules, Selection, Zones};
use eddyline_storage::versions::RowsBySource;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use roaring::RoaringBitmap;

use super::finders::first_rows;
use super::part::{OpenFile, Part, RowId, Rows, Slot};
use super::winners::{Bar, Found, Key, Keys, Winners};
use super::{Layer, Scan};
use crate::failure::external;

/// A round visits this many of the best candidates at once. Rounds start narrow, to read little when a few pages
/// settle the answer, and widen, to make few trips when not.
const FIRST_WIDTH: usize = 4;
const GROWTH: usize = 2;
const MAX_WIDTH: usize = 1_024;
const CONCURRENT_PARTS: usize = 16;

enum Candidate {
    File(Arc<OpenFile>),
    /// A row group, with the rows of its file that can win, if a projection has told.
    RowGroup(Arc<OpenFile>, usize, Option<Arc<RoaringBitmap>>),
    Rows(Part, Selection),
}

pub struct Search {
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    /// The result's columns that the keys or the filter read anyway.
    pub early: Arc<[usize]>,
    replaced: Arc<RowsBySource>,
    slot: Slot,
    pub files: Vec<Arc<OpenFile>>,
    candidates: Vec<Candidate>,
    queue: BinaryHeap<Reverse<(Key, usize)>>,
    winners: Winners,
}

/// Runs `work` on whichever thread is free, and stops it when the query is dropped.
pub async fn in_parallel<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    SpawnedTask::spawn(work).join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

impl Search {
    pub fn new(scan: Arc<Scan>, keys: Arc<Keys>, replaced: Arc<RowsBySource>, slot: Slot) -> Result<Self> {
        let needed: Vec<_> = keys.columns().chain(scan.filter.columns()).chain([scan.table.row_id_column()]).collect();
        let early = scan.columns.iter().copied().filter(|column| !keys.is_lazy || needed.contains(column)).collect();
        let files = scan.filter.pruning.files(&scan.table, slot.index == 0)?;
        let (candidates, queue, winners) = Default::default();
        Ok(Self { scan, keys, early, replaced, slot, files, candidates, queue, winners })
    }

    /// The winners in order; `None` if no row matches.
    pub async fn run(&mut self, memory: &MemoryReservation) -> Result<Option<Found>> {
        self.begin().await?;
        let mut width = FIRST_WIDTH.min(self.keys.wanted);
        loop {
            let round: Vec<_> = std::iter::from_fn(|| self.pop_promising()).take(width).collect();
            let (rows, containers): (Vec<_>, Vec<_>) =
                round.into_iter().partition(|(_, id)| matches!(self.candidates[*id], Candidate::Rows(..)));
            if !containers.is_empty() {
                // What they hold may be better than these rows.
                self.queue.extend(rows.into_iter().map(Reverse));
                self.open(containers.into_iter().map(|(_, id)| id).collect()).await?;
            } else if !rows.is_empty() {
                self.visit(rows.into_iter().map(|(_, id)| id), memory).await?;
                width = MAX_WIDTH.min(width * GROWTH);
            } else {
                break;
            }
        }
        let unvisited = self.queue.iter().map(|Reverse((_, id))| match &self.candidates[*id] {
            Candidate::File(file) => file.rows(),
            Candidate::RowGroup(file, row_group, _) => file.reader.row_groups()[*row_group],
            Candidate::Rows(_, rows) => rows.count(),
        });
        self.scan.table.count_skipped(Layer::TopN, unvisited.sum());
        Ok(std::mem::take(&mut self.winners).finish())
    }

    async fn begin(&mut self) -> Result<()> {
        let table = self.scan.table.clone();
        // Logs have no zones, so they are always visited.
        for part in table.log_parts().await? {
            if self.slot.owns(part) {
                self.push(Key::new(), Candidate::Rows(part.clone(), part.all_rows()));
            }
        }
        let bounds = match &self.keys.leading {
            Some(leading) => {
                let column = table.column(leading.column);
                let zones =
                    Zones::new(column, self.files.iter().map(|file| file.reader.zone(column))).map_err(external)?;
                leading.bounds(&zones, self.files.iter().map(|file| file.rows()))?
            }
            None => vec![Key::new(); self.files.len()],
        };
        for (bound, file) in bounds.into_iter().zip(self.files.clone()) {
            self.push(bound, Candidate::File(file));
        }
        Ok(())
    }

    fn push(&mut self, bound: Key, candidate: Candidate) {
        self.queue.push(Reverse((bound, self.candidates.len())));
        self.candidates.push(candidate);
    }

    /// A bound that only ties with the last winner's first key is a prefix of that key, and so sorts before it.
    fn pop_promising(&mut self) -> Option<(Key, usize)> {
        let Reverse((bound, _)) = self.queue.peek()?;
        let is_promising = self.winners.bar.as_ref().is_none_or(|bar| *bound < bar.key);
        is_promising.then(|| self.queue.pop()).flatten().map(|Reverse(best)| best)
    }

    /// Replaces files by their row groups, and row groups by their granules.
    async fn open(&mut self, containers: Vec<usize>) -> Result<()> {
        let contents = try_join_all(containers.iter().map(|id| self.contents(*id))).await?;
        contents.into_iter().flatten().for_each(|(bound, candidate)| self.push(bound, candidate));
        Ok(())
    }

    /// What the filter does not rule out in a container, with the bounds.
    async fn contents(&self, id: usize) -> Result<Vec<(Key, Candidate)>> {
        match &self.candidates[id] {
            Candidate::File(file) => self.row_groups(file).await,
            Candidate::RowGroup(file, row_group, winners) => self.granules(file, *row_group, winners.as_deref()).await,
            Candidate::Rows(..) => Ok(Vec::new()),
        }
    }

    async fn row_groups(&self, file: &Arc<OpenFile>) -> Result<Vec<(Key, Candidate)>> {
        let (Scan { table, filter, .. }, sizes) = (&*self.scan, file.reader.row_groups());
        let may_match = filter.pruning.row_groups(table, file, self.slot.index == 0).await?;
        let (mut bounds, mut winners) = (vec![Key::new(); sizes.len()], None);
        if let Some(leading) = &self.keys.leading {
            let zones = file.reader.row_group_zones(table.column(leading.column)).await.map_err(external)?;
            bounds = leading.bounds(&zones, sizes.iter().copied())?;
            if let Some(projection) = self.keys.projection {
                // The projection holds the hidden rows too, and they may all come first.
                let hidden = file.mask.removed.len()
                    + file.mask.tombstones.len()
                    + self.replaced.get(&file.source).map_or(0, RoaringBitmap::len);
                winners = first_rows(
                    file,
                    &table.layout.projections[projection],
                    leading,
                    self.keys.wanted + hidden as usize,
                )
                .await?
                .map(Arc::new);
            }
        }
        let is_wanted = |(_, row_group): &(Key, usize)| {
            may_match[*row_group] && self.slot.owns(&Part::RowGroup(file.clone(), *row_group))
        };
        let wanted = bounds.into_iter().zip(0..).filter(is_wanted);
        Ok(wanted
            .map(|(bound, row_group)| (bound, Candidate::RowGroup(file.clone(), row_group, winners.clone())))
            .collect())
    }

    async fn granules(
        &self,
        file: &Arc<OpenFile>,
        row_group: usize,
        winners: Option<&RoaringBitmap>,
    ) -> Result<Vec<(Key, Candidate)>> {
        let (Scan { table, filter, .. }, part) = (&*self.scan, Part::RowGroup(file.clone(), row_group));
        let (mut rows, granules) = (filter.candidates(table, &part).await?, Granules::ranges(part.rows()));
        if let Some(winners) = winners {
            rows = rows.only(winners, part.start().row());
            table.count_skipped(Layer::Projection, part.rows() - rows.count());
        }
        let bounds = match self.keys.leading.as_ref().filter(|_| !rows.is_empty()) {
            Some(leading) => {
                let zones =
                    file.reader.granule_zones(table.column(leading.column), row_group).await.map_err(external)?;
                leading.bounds(&zones, granules.clone().map(|granule| granule.len()))?
            }
            None => Vec::new(),
        };
        let bounded =
            bounds.into_iter().chain(std::iter::repeat(Key::new())).zip(granules.map(|granule| rows.within(&granule)));
        Ok(bounded
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(bound, rows)| (bound, Candidate::Rows(part.clone(), rows)))
            .collect())
    }

    async fn visit(&mut self, candidates: impl Iterator<Item = usize>, memory: &MemoryReservation) -> Result<()> {
        let mut by_part: BTreeMap<RowId, (&Part, Vec<Range<usize>>)> = BTreeMap::new();
        for id in candidates {
            if let Candidate::Rows(part, rows) = &self.candidates[id] {
                by_part.entry(part.start()).or_insert((part, Vec::new())).1.extend(rows.ranges());
            }
        }
        let visits: Vec<_> = (by_part.into_values())
            .map(|(part, mut rows)| {
                rows.sort_by_key(|rows| rows.start);
                let (scan, keys, early, replaced) =
                    (self.scan.clone(), self.keys.clone(), self.early.clone(), self.replaced.clone());
                let visit = Visit { scan, keys, early, replaced, bar: self.winners.bar.clone() };
                in_parallel(visit.run(part.clone(), rows.into_iter().collect()))
            })
            .collect();
        let mut visits = stream::iter(visits).buffered(CONCURRENT_PARTS);
        while let Some(found) = visits.next().await {
            found?.into_iter().try_for_each(|found| self.winners.add(found, &self.keys))?;
            memory.try_resize(self.winners.memory_bytes())?;
        }
        self.winners.settle(&self.keys)
    }
}

/// What a visit to one part needs of the search.
struct Visit {
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    early: Arc<[usize]>,
    replaced: Arc<RowsBySource>,
    bar: Option<Arc<Bar>>,
}

impl Visit {
    async fn run(self, part: Part, selection: Selection) -> Result<Option<Found>> {
        let (table, key_columns) = (&self.scan.table, Vec::from_iter(self.keys.columns()));
        let mut rows = Rows::new(table, &part, selection);
        self.scan.filter.apply(table, &mut rows, &self.replaced, &key_columns).await?;
        if rows.selection.is_empty() {
            return Ok(None);
        }
        let best = self.keys.narrow(&mut rows, self.bar.as_deref()).await?;
        let values = rows.arrays(&self.early).await?;
        Ok((!rows.selection.is_empty()).then(|| Found::new(best, rows.ids(), &values)))
    }
}
