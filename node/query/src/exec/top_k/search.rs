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
use eddyline_storage::ros::{GRANULE_ROWS, Granules, Selection};
use eddyline_storage::versions::RowsBySource;
use futures::future::{Either, try_join_all};
use futures::{StreamExt, stream};
use roaring::RoaringBitmap;

use super::heap::{Candidates, HeapThreshold, TopKHeap};
use super::keys::{SortKeys, first_rows};
use crate::exec::in_parallel;
use crate::exec::scan::Scan;
use crate::exec::scan::filter::Filter;
use crate::exec::scan::threshold::SortKey;
use crate::exec::table::Layer;
use crate::exec::table::part::{OpenFile, Part, RowId, ScanPartition};
use crate::exec::table::rows::PartRows;
use crate::failure::external;

/// How many regions (files, row groups or granules) the search takes from its queue in the first round. After each
/// round that reads rows, the number is multiplied by `GROWTH`, up to `MAX_WIDTH`. Starting small keeps a short search
/// from reading too much, and growing keeps a long search from making many round trips.
const FIRST_WIDTH: usize = 4;
const GROWTH: usize = 2;
const MAX_WIDTH: usize = 1_024;
const CONCURRENT_PARTS: usize = 16;
/// Reading this few rows of a part takes less time than handing the work to another thread.
const INLINE_ROWS: usize = GRANULE_ROWS;

enum Region {
    File(Arc<OpenFile>),
    /// A row group. The bitmap is present if a projection was used, and lists the file's rows that can be in the top K.
    RowGroup(Arc<OpenFile>, usize, Option<Arc<RoaringBitmap>>),
    /// Rows that are ready to read. They are either the rows of one granule that no index has ruled out, or a whole
    /// group of log blocks.
    Rows(Part, Selection),
}

/// What a search looks for.
#[derive(Clone)]
pub struct Goal {
    pub scan: Arc<Scan>,
    pub keys: Arc<SortKeys>,
    /// K: the number of rows to find.
    pub wanted: usize,
    /// The output columns that are read during the search: those that the keys or the filter need, or all of them if
    /// the scan is not lazy.
    pub early: Arc<[usize]>,
    pub partition: ScanPartition,
}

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
        TopKSearch { goal: self, replaced, files, regions, queue, heap }.run(memory).await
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
    goal: Goal,
    replaced: Arc<RowsBySource>,
    files: FileQueue,
    regions: Vec<Region>,
    /// The regions still to visit, best first, as `(best sort key that its zones allow, index into regions)`.
    queue: BinaryHeap<Reverse<(SortKey, usize)>>,
    heap: TopKHeap,
}

impl TopKSearch {
    async fn run(mut self, memory: &MemoryReservation) -> Result<Option<Candidates>> {
        self.queue_logs().await?;
        let mut width = FIRST_WIDTH.min(self.goal.wanted);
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
        self.goal.scan.table.count_skipped(Layer::TopN, self.unvisited_rows()?);
        Ok(self.heap.finish())
    }

    /// Logs have no zones, so they must always be read. They are queued under the empty key, which sorts first.
    async fn queue_logs(&mut self) -> Result<()> {
        let table = self.goal.scan.table.clone();
        let mut parts = Vec::from_iter(table.log_parts().await?.iter().filter(|part| self.goal.partition.owns(part)));
        // A descending key is often the time. The newest rows then give the best threshold, so read them first.
        if self.goal.keys.leading.as_ref().is_some_and(|leading| leading.options.descending) {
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
        let (bound, file) = (bound.clone(), self.goal.scan.table.file(*source)?);
        self.files.next = position + 1;
        self.files.queued_rows += file.rows() as u64;
        self.push(bound, Region::File(file));
        Ok(())
    }

    /// The number of this partition's rows that the search never had to read.
    fn unvisited_rows(&self) -> Result<usize> {
        let Goal { scan, partition, .. } = &self.goal;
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
    /// `bound` encodes only the first sort key, while `threshold.key` encodes all of them. A region that ties on the
    /// first key may still win on a later key, so it must be popped. The byte comparison ensures this: `bound` is then
    /// a prefix of `threshold.key`, and so is less.
    fn pop_promising(&mut self) -> Option<(SortKey, usize)> {
        let Reverse((bound, _)) = self.queue.peek()?;
        let is_promising = self.heap.threshold.as_ref().is_none_or(|threshold| *bound < threshold.key);
        is_promising.then(|| self.queue.pop()).flatten().map(|Reverse(best)| best)
    }

    /// Queues the row groups of each file in `containers`, and the granules of each row group.
    async fn open(&mut self, containers: Vec<usize>) -> Result<()> {
        let contents = try_join_all(containers.iter().map(|id| self.contents(*id))).await?;
        contents.into_iter().flatten().for_each(|(bound, region)| self.push(bound, region));
        Ok(())
    }

    /// The row groups of a file, or the granules of a row group, that the filter does not rule out. Each comes with the
    /// best sort key that its zones allow.
    async fn contents(&self, id: usize) -> Result<Vec<(SortKey, Region)>> {
        match &self.regions[id] {
            Region::File(file) => self.row_groups(file).await,
            Region::RowGroup(file, row_group, projection_rows) => {
                self.granules(file, *row_group, projection_rows.as_deref()).await
            }
            Region::Rows(..) => Ok(Vec::new()),
        }
    }

    async fn row_groups(&self, file: &Arc<OpenFile>) -> Result<Vec<(SortKey, Region)>> {
        let (Scan { table, filter, .. }, sizes) = (&*self.goal.scan, file.reader.row_groups());
        let may_match = filter.pruning.row_groups(table, file, self.goal.partition.index == 0).await?;
        let (mut bounds, mut projection_rows) = (vec![SortKey::new(); sizes.len()], None);
        if let Some(leading) = &self.goal.keys.leading {
            let zones = file.reader.row_group_zones(table.column(leading.column)).await.map_err(external)?;
            bounds = leading.bounds(&zones, sizes.iter().copied())?;
            // Skip the projection if the file may have expired rows. The search must know how many of the projection's
            // rows the scan will hide, and nothing counts the expired ones.
            if let Some(projection) = self.goal.keys.projection
                && table.expiry_in_file(file)?.is_none()
            {
                // The projection's first rows may all be masked or replaced. So ask for one extra row for each masked
                // or replaced row in the file.
                let hidden = file.mask.removed.len()
                    + file.mask.tombstones.len()
                    + self.replaced.get(&file.source).map_or(0, RoaringBitmap::len);
                projection_rows = first_rows(
                    file,
                    &table.layout.projections[projection],
                    leading,
                    self.goal.wanted + hidden as usize,
                )
                .await?
                .map(Arc::new);
            }
        }
        let is_wanted = |(_, row_group): &(SortKey, usize)| {
            may_match[*row_group] && self.goal.partition.owns(&Part::RowGroup(file.clone(), *row_group))
        };
        let wanted = bounds.into_iter().zip(0..).filter(is_wanted);
        Ok(wanted
            .map(|(bound, row_group)| (bound, Region::RowGroup(file.clone(), row_group, projection_rows.clone())))
            .collect())
    }

    async fn granules(
        &self,
        file: &Arc<OpenFile>,
        row_group: usize,
        projection_rows: Option<&RoaringBitmap>,
    ) -> Result<Vec<(SortKey, Region)>> {
        let (Scan { table, filter, .. }, part) = (&*self.goal.scan, Part::RowGroup(file.clone(), row_group));
        let (mut rows, granules) = (filter.candidates(table, &part).await?, Granules::ranges(part.rows()));
        if let Some(projection_rows) = projection_rows {
            rows = rows.only(projection_rows, part.start().row());
            table.count_skipped(Layer::Projection, part.rows() - rows.count());
        }
        let bounds = match self.goal.keys.leading.as_ref().filter(|_| !rows.is_empty()) {
            Some(leading) => {
                let zones =
                    file.reader.granule_zones(table.column(leading.column), row_group).await.map_err(external)?;
                leading.bounds(&zones, granules.clone().map(|granule| granule.len()))?
            }
            None => Vec::new(),
        };
        let bounded = bounds
            .into_iter()
            .chain(std::iter::repeat(SortKey::new()))
            .zip(granules.map(|granule| rows.within(&granule)));
        Ok(bounded
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(bound, rows)| (bound, Region::Rows(part.clone(), rows)))
            .collect())
    }

    /// Reads these `Region::Rows`, and offers their best matching rows to the heap.
    async fn visit(&mut self, regions: impl Iterator<Item = usize>, memory: &MemoryReservation) -> Result<()> {
        let mut by_part: BTreeMap<RowId, (&Part, Vec<&Selection>)> = BTreeMap::new();
        for id in regions {
            if let Region::Rows(part, rows) = &self.regions[id] {
                by_part.entry(part.start()).or_insert((part, Vec::new())).1.push(rows);
            }
        }
        let visit = |(part, mut rows): (&Part, Vec<&Selection>)| {
            rows.sort_by_key(|rows| rows.start());
            let (goal, replaced, threshold) = (self.goal.clone(), self.replaced.clone(), self.heap.threshold.clone());
            let rows = Selection::concat(&rows);
            let is_small = rows.count() <= INLINE_ROWS;
            let visit = Visit { goal, replaced, threshold }.run(part.clone(), rows);
            if is_small { Either::Left(visit) } else { Either::Right(in_parallel(visit)) }
        };
        let mut visits = stream::iter(Vec::from_iter(by_part.into_values().map(visit))).buffered(CONCURRENT_PARTS);
        while let Some(candidates) = visits.next().await {
            candidates?.into_iter().try_for_each(|candidates| self.heap.add(candidates))?;
            memory.try_resize(self.heap.memory_bytes())?;
        }
        self.heap.trim()
    }
}

/// The search state that a task needs to read one part.
struct Visit {
    goal: Goal,
    replaced: Arc<RowsBySource>,
    threshold: Option<Arc<HeapThreshold>>,
}

impl Visit {
    async fn run(self, part: Part, selection: Selection) -> Result<Option<Candidates>> {
        let Goal { scan, keys, wanted, early, .. } = &self.goal;
        let (table, mut rows) = (&scan.table, PartRows::new(&scan.table, &part, selection));
        let unmasked = Filter::hide(table, &mut rows, &self.replaced).await?;
        // The threshold usually drops far more rows than the filter, so test it first. That is safe only if the first
        // key is a plain column, since an expression might fail on a row that the filter rejects.
        let mut threshold = self.threshold.as_ref().map(|threshold| &threshold.first);
        if let Some(first) = threshold.take_if(|_| keys.leading.is_some() && table.settings.optimize_move_to_prewhere) {
            keys.drop_losers(&mut rows, first).await?;
        }
        scan.filter.test_visible(table, &mut rows, unmasked, &Vec::from_iter(keys.columns())).await?;
        if let Some(first) = threshold {
            keys.drop_losers(&mut rows, first).await?;
        }
        if rows.selection.is_empty() {
            return Ok(None);
        }
        let best = keys.narrow(&mut rows, *wanted, self.threshold.as_deref()).await?;
        let values = rows.arrays(early).await?;
        Ok((!rows.selection.is_empty()).then(|| Candidates::new(best, rows.ids(), &values)))
    }
}
