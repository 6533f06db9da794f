//! Best-first search for the top K rows.
//!
//! Files, row groups and granules are *regions*. They wait in one priority queue, ordered by *bound*: the best sort key
//! that a region's zones allow. A popped file or row group is replaced by its contents, and a popped granule is read.
//! The search ends when no bound can beat the *threshold*, the Kth best key found so far.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::ros::{GRANULE_ROWS, Selection};
use eddyline_storage::versions::RowsBySource;
use futures::TryStreamExt;

use super::heap::{Candidates, TopKHeap};
use super::region::{Goal, Region, RegionReader};
use crate::exec::scan::threshold::SortKey;
use crate::exec::table::Layer;
use crate::exec::table::part::{OpenFile, Part, RowId};
use crate::exec::tasks::in_batches;

/// How many regions (files, row groups or granules) the search takes from its queue in the first round. After each
/// round that reads rows, the number is multiplied by `GROWTH`, up to `MAX_WIDTH`. Starting small keeps a short search
/// from reading too much, and growing keeps a long search from making many round trips.
const FIRST_WIDTH: usize = 4;
const GROWTH: usize = 2;
const MAX_WIDTH: usize = 1_024;
const CONCURRENT_VISITS: usize = 16;

impl Goal {
    /// Returns the top rows in order, or `None` if no row matches. Skips the rows in `replaced`.
    pub async fn search(self, replaced: Arc<RowsBySource>, memory: &MemoryReservation) -> Result<Option<Candidates>> {
        let (table, heap) = (&self.scan.table, TopKHeap::new(self.wanted, self.keys.with_ties));
        let files = &table.snapshot.state.files;
        let order = match &self.keys.leading {
            Some(leading) => table.files_in_order(leading.column, leading.options, |zones| {
                leading.bounds(zones, files.iter().map(|file| file.rows as usize))
            })?,
            None => (0..files.len()).map(|source| (SortKey::new(), source)).collect(),
        };
        let may_match = self.scan.filter.pruning.files(table, self.partition.index == 0)?;
        let files = FileQueue { order, next: 0, may_match, queued_rows: 0 };
        let (regions, queue) = (Vec::new(), BinaryHeap::new());
        let reader = Arc::new(RegionReader { goal: self, replaced });
        TopKSearch { reader, files, regions, queue, heap }.run(memory).await
    }
}

/// The table's files, which enter the search's queue one at a time. A search that ends early never looks at the rest.
struct FileQueue {
    /// `(bound, source)` of every file, best first.
    order: Arc<[(SortKey, usize)]>,
    /// The position in `order` of the first file that has not been queued or passed over.
    next: usize,
    /// By source, whether the filter leaves the file. `None` means that it leaves all.
    may_match: Option<Vec<bool>>,
    queued_rows: u64,
}

impl FileQueue {
    /// The files that may match and have not been queued, each with its position in `order`.
    fn rest(&self) -> impl Iterator<Item = (usize, &(SortKey, usize))> {
        let may_match =
            |(_, (_, source)): &(usize, &(SortKey, usize))| self.may_match.as_ref().is_none_or(|it| it[*source]);
        self.order.iter().enumerate().skip(self.next).filter(may_match)
    }
}

struct TopKSearch {
    reader: Arc<RegionReader>,
    files: FileQueue,
    regions: Vec<Region>,
    /// The regions still to visit, best first, as `(best sort key that its zones allow, index into regions)`.
    queue: BinaryHeap<Reverse<(SortKey, usize)>>,
    heap: TopKHeap,
}

impl TopKSearch {
    async fn run(mut self, memory: &MemoryReservation) -> Result<Option<Candidates>> {
        self.queue_logs().await?;
        let mut width = FIRST_WIDTH.min(self.reader.goal.wanted);
        loop {
            let (rows, containers): (Vec<_>, Vec<_>) =
                self.next_round(width)?.into_iter().partition(|(_, id)| matches!(self.regions[*id], Region::Rows(..)));
            if !containers.is_empty() {
                // Open the files and row groups first, and put the `Region::Rows` back in the queue. Opening may reveal
                // granules with better bounds, which should be read sooner.
                self.queue.extend(rows.into_iter().map(Reverse));
                self.open(containers.into_iter().map(|(_, id)| id).collect()).await?;
            } else if !rows.is_empty() {
                self.visit(rows.into_iter().map(|(_, id)| id), memory).await?;
                width = MAX_WIDTH.min(width * GROWTH);
            } else {
                break;
            }
        }
        self.reader.goal.scan.table.count_skipped(Layer::TopN, self.unvisited_rows()?);
        Ok(self.heap.finish())
    }

    /// Logs have no zones, so they must always be read. They are queued under the empty key, which sorts first.
    async fn queue_logs(&mut self) -> Result<()> {
        let table = self.reader.goal.scan.table.clone();
        let mut parts =
            Vec::from_iter(table.log_parts().await?.iter().filter(|part| self.reader.goal.partition.owns(part)));
        // A descending key is often the time. The newest rows then give the best threshold, so read them first.
        if self.reader.goal.keys.leading.as_ref().is_some_and(|leading| leading.options.descending) {
            parts.reverse();
        }
        for part in parts {
            self.push(SortKey::new(), Region::Rows(part.clone(), part.all_rows()));
        }
        Ok(())
    }

    /// Takes up to `width` promising regions from the queue. A group of log blocks counts as many regions as it would
    /// have granules.
    fn next_round(&mut self, width: usize) -> Result<Vec<(SortKey, usize)>> {
        let (mut round, mut taken) = (Vec::new(), 0);
        while taken < width {
            self.queue_next_file()?;
            let Some((bound, id)) = self.pop_promising() else { break };
            taken +=
                if let Region::Rows(_, rows) = &self.regions[id] { rows.count().div_ceil(GRANULE_ROWS) } else { 1 };
            round.push((bound, id));
        }
        Ok(round)
    }

    /// Moves the best remaining file into the queue, unless the queue already holds a region that is at least as good.
    fn queue_next_file(&mut self) -> Result<()> {
        let Some((position, (bound, source))) = self.files.rest().next() else {
            self.files.next = self.files.order.len();
            return Ok(());
        };
        if self.queue.peek().is_some_and(|Reverse((best, _))| best <= bound) {
            self.files.next = position;
            return Ok(());
        }
        let (bound, file) = (bound.clone(), self.reader.goal.scan.table.file(*source)?);
        self.files.next = position + 1;
        self.files.queued_rows += file.rows() as u64;
        self.push(bound, Region::File(file));
        Ok(())
    }

    /// The number of this partition's rows that the search never had to read.
    fn unvisited_rows(&self) -> Result<usize> {
        let Goal { scan, partition, .. } = &self.reader.goal;
        let own_rows = |file: &Arc<OpenFile>| -> usize {
            let row_groups = file.reader.row_groups().iter().enumerate();
            let own = row_groups.filter(|(row_group, _)| partition.owns(&Part::RowGroup(file.clone(), *row_group)));
            own.map(|(_, rows)| rows).sum()
        };
        let queued = self.queue.iter().map(|Reverse((_, id))| match &self.regions[*id] {
            Region::File(file) => own_rows(file),
            Region::RowGroup(file, row_group, _) => file.reader.row_groups()[*row_group],
            Region::Rows(_, rows) => rows.count(),
        });
        let (state, rest) = (&scan.table.snapshot.state, self.files.rest().map(|(_, (_, source))| *source));
        let never_queued = match (partition.count, &self.files.may_match) {
            (1, None) => (state.totals.rows - self.files.queued_rows) as usize,
            (1, Some(_)) => rest.map(|source| state.files[source].rows as usize).sum(),
            _ => rest.map(|source| Ok(own_rows(&scan.table.file(source)?))).sum::<Result<_>>()?,
        };
        Ok(queued.sum::<usize>() + never_queued)
    }

    fn push(&mut self, bound: SortKey, region: Region) {
        self.queue.push(Reverse((bound, self.regions.len())));
        self.regions.push(region);
    }

    /// Pops the most promising file, row group or granule, if its zones allow a key that beats the Kth best so far.
    ///
    /// `bound` may encode only the first sort key, while `threshold.key` encodes all of them. A region that ties on the
    /// first key may still win on a later key, so it must be popped. The byte comparison ensures this: `bound` is then
    /// a prefix of `threshold.key`, and so is less.
    fn pop_promising(&mut self) -> Option<(SortKey, usize)> {
        let Reverse((bound, _)) = self.queue.peek()?;
        let is_promising = self.heap.threshold.as_ref().is_none_or(|threshold| *bound < threshold.key);
        is_promising.then(|| self.queue.pop()).flatten().map(|Reverse(best)| best)
    }

    /// Queues the row groups of each file in `containers`, and the granules of each row group.
    async fn open(&mut self, containers: Vec<usize>) -> Result<()> {
        let (containers, reader) = (containers.iter().map(|id| (self.regions[*id].clone(), 1)), self.reader.clone());
        let mut contents = in_batches(containers, MAX_WIDTH, move |region| reader.clone().contents(region));
        while let Some(regions) = contents.try_next().await? {
            regions.into_iter().for_each(|(bound, region)| self.push(bound, region));
        }
        Ok(())
    }

    /// Reads these `Region::Rows`, and offers their best matching rows to the heap.
    async fn visit(&mut self, regions: impl Iterator<Item = usize>, memory: &MemoryReservation) -> Result<()> {
        let mut by_part: BTreeMap<RowId, (&Part, Vec<&Selection>)> = BTreeMap::new();
        for id in regions {
            if let Region::Rows(part, rows) = &self.regions[id] {
                by_part.entry(part.start()).or_insert((part, Vec::new())).1.push(rows);
            }
        }
        let visits = by_part.into_values().map(|(part, mut rows)| {
            rows.sort_by_key(|rows| rows.start());
            let rows = Selection::concat(&rows);
            let granules = rows.count().div_ceil(GRANULE_ROWS);
            ((part.clone(), rows), granules)
        });
        let (reader, threshold) = (self.reader.clone(), self.heap.threshold.clone());
        let visit = move |(part, rows)| reader.clone().best_rows(part, rows, threshold.clone());
        let mut visits = in_batches(visits, CONCURRENT_VISITS, visit);
        while let Some(candidates) = visits.try_next().await? {
            if let Some(candidates) = candidates {
                self.heap.add(candidates)?;
                memory.try_resize(self.heap.memory_bytes())?;
            }
        }
        self.heap.trim()
    }
}
