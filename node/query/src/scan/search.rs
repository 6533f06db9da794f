//! Finding the winners of a Top-N. Files, row groups and granules wait in one queue, ordered by the best key that
//! each may hold. The search ends when the best of them cannot beat the last winner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::ros::{FileReader, Selection, Zones};
use futures::future::try_join_all;
use futures::{StreamExt, stream};

use super::part::{Part, Rows};
use super::winners::{Found, Key, Keys, Winners};
use super::{Layer, Scan};
use crate::failure::external;

/// A round visits this many of the best candidates at once. Rounds start narrow, to read little when a few pages
/// settle the answer, and widen, to make few trips when not.
const FIRST_WIDTH: usize = 4;
const GROWTH: usize = 2;
const MAX_WIDTH: usize = 1_024;
const CONCURRENT_PARTS: usize = 16;

enum Candidate {
    File(Arc<FileReader>),
    /// A row group, by its number in `parts`.
    Part(usize),
    Rows(usize, Range<usize>),
}

pub struct Search {
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    /// The result's columns that the keys or the filter read anyway.
    pub early: Arc<[usize]>,
    pub parts: Vec<Part>,
    pub files: Vec<Arc<FileReader>>,
    candidates: Vec<Candidate>,
    queue: BinaryHeap<Reverse<(Key, usize)>>,
    winners: Winners,
}

/// Runs `work` on whichever thread is free, and stops it when the query is dropped.
pub async fn in_parallel<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    SpawnedTask::spawn(work).join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

impl Search {
    pub fn new(scan: Arc<Scan>, keys: Arc<Keys>) -> Result<Self> {
        let is_early = |column: &usize| keys.columns().chain(scan.filter.columns()).any(|early| early == *column);
        let early = scan.columns.iter().copied().filter(is_early).collect();
        let files = scan.filter.files(&scan.table, true)?;
        let (parts, candidates, queue, winners) = Default::default();
        Ok(Self { scan, keys, early, parts, files, candidates, queue, winners })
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
            Candidate::File(file) => file.row_groups().iter().sum(),
            Candidate::Part(part) => self.parts[*part].rows(),
            Candidate::Rows(_, rows) => rows.len(),
        });
        self.scan.table.count_skipped(Layer::TopN, unvisited.sum());
        Ok(std::mem::take(&mut self.winners).finish())
    }

    async fn begin(&mut self) -> Result<()> {
        let table = self.scan.table.clone();
        // Logs have no zones, so they are always visited.
        for part in Part::of_blocks(table.blocks().await?) {
            self.push(Key::new(), Candidate::Rows(self.parts.len(), 0..part.rows()));
            self.parts.push(part);
        }
        let bounds = match &self.keys.leading {
            Some(leading) => {
                let column = table.column(leading.column);
                let zones = Zones::new(column, self.files.iter().map(|file| file.zone(column))).map_err(external)?;
                leading.bounds(&zones, self.files.iter().map(|file| file.row_groups().iter().sum()))?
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
        let is_promising = self.winners.to_beat.as_ref().is_none_or(|to_beat| *bound < **to_beat);
        is_promising.then(|| self.queue.pop()).flatten().map(|Reverse(best)| best)
    }

    /// Replaces files by their row groups, and row groups by their granules.
    async fn open(&mut self, containers: Vec<usize>) -> Result<()> {
        let contents = try_join_all(containers.iter().map(|id| self.contents(*id))).await?;
        for (id, contents) in containers.into_iter().zip(contents) {
            for (bound, range) in contents {
                let candidate = match &self.candidates[id] {
                    Candidate::File(file) => {
                        self.parts.push(Part::RowGroup(file.clone(), range.start));
                        Candidate::Part(self.parts.len() - 1)
                    }
                    Candidate::Part(part) | Candidate::Rows(part, _) => Candidate::Rows(*part, range),
                };
                self.push(bound, candidate);
            }
        }
        Ok(())
    }

    /// The row groups or rows of a container that the filter does not rule out, with their bounds.
    async fn contents(&self, id: usize) -> Result<Vec<(Key, Range<usize>)>> {
        let (Scan { table, filter, .. }, leading) = (&*self.scan, self.keys.leading.as_ref());
        let (contents, bounds): (Vec<_>, _) = match &self.candidates[id] {
            Candidate::File(file) => {
                let may_match = filter.row_groups(table, file, true).await?;
                let bounds = match leading {
                    Some(leading) => {
                        let zones = file.row_group_zones(table.column(leading.column)).await.map_err(external)?;
                        leading.bounds(&zones, file.row_groups().iter().copied())?
                    }
                    None => Vec::new(),
                };
                ((0..).map(|index| index..index + 1).zip(may_match).collect(), bounds)
            }
            Candidate::Part(part) | Candidate::Rows(part, _) => {
                let Part::RowGroup(file, row_group) = &self.parts[*part] else { return Ok(Vec::new()) };
                let granules = filter.granules(table, file, *row_group).await?;
                let bounds = match leading {
                    Some(leading) => {
                        let zones =
                            file.granule_zones(table.column(leading.column), *row_group).await.map_err(external)?;
                        leading.bounds(&zones, granules.iter().map(|(rows, _)| rows.len()))?
                    }
                    None => Vec::new(),
                };
                (granules, bounds)
            }
        };
        let bounded = bounds.into_iter().chain(std::iter::repeat(Key::new())).zip(contents);
        Ok(bounded.filter_map(|(bound, (range, may_match))| may_match.then_some((bound, range))).collect())
    }

    async fn visit(&mut self, candidates: impl Iterator<Item = usize>, memory: &MemoryReservation) -> Result<()> {
        let mut by_part: BTreeMap<usize, Vec<Range<usize>>> = BTreeMap::new();
        for id in candidates {
            if let Candidate::Rows(part, rows) = &self.candidates[id] {
                by_part.entry(*part).or_default().push(rows.clone());
            }
        }
        let visits: Vec<_> = (by_part.into_iter())
            .map(|(number, mut rows)| {
                rows.sort_by_key(|rows| rows.start);
                let (scan, keys, early, to_beat) =
                    (self.scan.clone(), self.keys.clone(), self.early.clone(), self.winners.to_beat.clone());
                in_parallel(visit_part(
                    scan,
                    keys,
                    early,
                    (number, self.parts[number].clone()),
                    rows.into_iter().collect(),
                    to_beat,
                ))
            })
            .collect();
        let mut visits = stream::iter(visits).buffered(CONCURRENT_PARTS);
        while let Some(found) = visits.next().await {
            found?.into_iter().try_for_each(|found| self.winners.add(found, self.keys.wanted))?;
            memory.try_resize(self.winners.memory_bytes())?;
        }
        self.winners.settle(self.keys.wanted)
    }
}

async fn visit_part(
    scan: Arc<Scan>,
    keys: Arc<Keys>,
    early: Arc<[usize]>,
    (number, part): (usize, Part),
    selection: Selection,
    to_beat: Option<Arc<Key>>,
) -> Result<Option<Found>> {
    let mut rows = Rows::new(&scan.table, &part, selection);
    scan.filter.apply(&scan.table, &mut rows, &keys.columns().collect::<Vec<_>>()).await?;
    if rows.selection.count() == 0 {
        return Ok(None);
    }
    let best = keys.narrow(&mut rows, to_beat.as_deref()).await?;
    let values = rows.batch(&early, &Arc::new(scan.table.schema.project(&early)?)).await?;
    Ok((!best.is_empty()).then(|| Found::new(best, number as u32, &rows, values.columns())))
}
