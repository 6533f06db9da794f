//! Best-first search for the top K rows.
//!
//! Files, row groups and granules are *regions*. They wait in one priority queue, ordered by *bound*: the best sort key
//! that a region's zones allow. A popped file or row group is replaced by its contents, and a popped granule is read.
//! The search ends when no bound can beat the *threshold*, the Kth best key found so far.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use eddyline_storage::index::Zones;
use eddyline_storage::ros::{Granules, Selection};
use eddyline_storage::versions::RowsBySource;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use roaring::RoaringBitmap;

use super::heap::{Candidates, HeapThreshold, TopKHeap};
use super::keys::{SortKeys, first_rows};
use crate::exec::in_parallel;
use crate::exec::scan::Scan;
use crate::exec::scan::threshold::SortKey;
use crate::exec::table::Layer;
use crate::exec::table::part::{OpenFile, Part, PartRows, RowId, ScanPartition};
use crate::failure::external;

/// How many regions (files, row groups or granules) the search takes from its queue in the first round. After each
/// round that reads rows, the number is multiplied by `GROWTH`, up to `MAX_WIDTH`. Starting small keeps a short search
/// from reading too much, and growing keeps a long search from making many round trips.
const FIRST_WIDTH: usize = 4;
const GROWTH: usize = 2;
const MAX_WIDTH: usize = 1_024;
const CONCURRENT_PARTS: usize = 16;

enum Region {
    File(Arc<OpenFile>),
    /// A row group. The bitmap is present if a projection was used, and lists the file's rows that can be in the top K.
    RowGroup(Arc<OpenFile>, usize, Option<Arc<RoaringBitmap>>),
    /// Rows that are ready to read. They are either the rows of one granule that no index has ruled out, or a whole
    /// group of log blocks.
    Rows(Part, Selection),
}

pub struct TopKSearch {
    scan: Arc<Scan>,
    keys: Arc<SortKeys>,
    /// The output columns that are read during the search: those that the keys or the filter need, or all of them if
    /// the scan is not lazy.
    pub early: Arc<[usize]>,
    replaced: Arc<RowsBySource>,
    partition: ScanPartition,
    pub files: Vec<Arc<OpenFile>>,
    regions: Vec<Region>,
    /// The regions still to visit, best first, as `(best sort key that its zones allow, index into regions)`.
    queue: BinaryHeap<Reverse<(SortKey, usize)>>,
    heap: TopKHeap,
}

impl TopKSearch {
    pub fn new(
        scan: Arc<Scan>,
        keys: Arc<SortKeys>,
        replaced: Arc<RowsBySource>,
        partition: ScanPartition,
    ) -> Result<Self> {
        let needed: Vec<_> = keys.columns().chain(scan.filter.columns()).chain([scan.table.row_id_column()]).collect();
        let early = scan.columns.iter().copied().filter(|column| !keys.is_lazy || needed.contains(column)).collect();
        let files = scan.filter.pruning.files(&scan.table, partition.index == 0)?;
        let heap = TopKHeap::new(keys.wanted, keys.with_ties);
        Ok(Self { scan, keys, early, replaced, partition, files, regions: Vec::new(), queue: BinaryHeap::new(), heap })
    }

    /// Returns the top rows in order, or `None` if no row matches.
    pub async fn run(&mut self, memory: &MemoryReservation) -> Result<Option<Candidates>> {
        self.begin().await?;
        let mut width = FIRST_WIDTH.min(self.keys.wanted);
        loop {
            let round: Vec<_> = std::iter::from_fn(|| self.pop_promising()).take(width).collect();
            let (rows, containers): (Vec<_>, Vec<_>) =
                round.into_iter().partition(|(_, id)| matches!(self.regions[*id], Region::Rows(..)));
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
        let unvisited = self.queue.iter().map(|Reverse((_, id))| match &self.regions[*id] {
            Region::File(file) => {
                let row_groups = file.reader.row_groups().iter().enumerate();
                let own =
                    row_groups.filter(|(row_group, _)| self.partition.owns(&Part::RowGroup(file.clone(), *row_group)));
                own.map(|(_, rows)| rows).sum()
            }
            Region::RowGroup(file, row_group, _) => file.reader.row_groups()[*row_group],
            Region::Rows(_, rows) => rows.count(),
        });
        self.scan.table.count_skipped(Layer::TopN, unvisited.sum());
        Ok(self.heap.finish())
    }

    async fn begin(&mut self) -> Result<()> {
        let table = self.scan.table.clone();
        // Logs have no zones, so they must always be read. Queue them under the empty key, which sorts first.
        for part in table.log_parts().await? {
            if self.partition.owns(part) {
                self.push(SortKey::new(), Region::Rows(part.clone(), part.all_rows()));
            }
        }
        let bounds = match &self.keys.leading {
            Some(leading) => {
                let column = table.column(leading.column);
                let zones =
                    Zones::new(column, self.files.iter().map(|file| file.reader.zone(column))).map_err(external)?;
                leading.bounds(&zones, self.files.iter().map(|file| file.rows()))?
            }
            None => vec![SortKey::new(); self.files.len()],
        };
        for (bound, file) in bounds.into_iter().zip(self.files.clone()) {
            self.push(bound, Region::File(file));
        }
        Ok(())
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
        let (Scan { table, filter, .. }, sizes) = (&*self.scan, file.reader.row_groups());
        let may_match = filter.pruning.row_groups(table, file, self.partition.index == 0).await?;
        let (mut bounds, mut projection_rows) = (vec![SortKey::new(); sizes.len()], None);
        if let Some(leading) = &self.keys.leading {
            let zones = file.reader.row_group_zones(table.column(leading.column)).await.map_err(external)?;
            bounds = leading.bounds(&zones, sizes.iter().copied())?;
            // Skip the projection if the file may have expired rows. The search must know how many of the projection's
            // rows the scan will hide, and nothing counts the expired ones.
            if let Some(projection) = self.keys.projection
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
                    self.keys.wanted + hidden as usize,
                )
                .await?
                .map(Arc::new);
            }
        }
        let is_wanted = |(_, row_group): &(SortKey, usize)| {
            may_match[*row_group] && self.partition.owns(&Part::RowGroup(file.clone(), *row_group))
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
        let (Scan { table, filter, .. }, part) = (&*self.scan, Part::RowGroup(file.clone(), row_group));
        let (mut rows, granules) = (filter.candidates(table, &part).await?, Granules::ranges(part.rows()));
        if let Some(projection_rows) = projection_rows {
            rows = rows.only(projection_rows, part.start().row());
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
        let bounded = bounds
            .into_iter()
            .chain(std::iter::repeat(SortKey::new()))
            .zip(granules.map(|granule| rows.within(&granule)));
        Ok(bounded
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(bound, rows)| (bound, Region::Rows(part.clone(), rows)))
            .collect())
    }

    /// Reads these `Region::Rows`, in one task per [`Part`], and offers their best matching rows to the heap.
    async fn visit(&mut self, regions: impl Iterator<Item = usize>, memory: &MemoryReservation) -> Result<()> {
        let mut by_part: BTreeMap<RowId, (&Part, Vec<Range<usize>>)> = BTreeMap::new();
        for id in regions {
            if let Region::Rows(part, rows) = &self.regions[id] {
                by_part.entry(part.start()).or_insert((part, Vec::new())).1.extend(rows.ranges());
            }
        }
        let visits: Vec<_> = (by_part.into_values())
            .map(|(part, mut rows)| {
                rows.sort_by_key(|rows| rows.start);
                let (scan, keys, early, replaced) =
                    (self.scan.clone(), self.keys.clone(), self.early.clone(), self.replaced.clone());
                let visit = Visit { scan, keys, early, replaced, threshold: self.heap.threshold.clone() };
                in_parallel(visit.run(part.clone(), rows.into_iter().collect()))
            })
            .collect();
        let mut visits = stream::iter(visits).buffered(CONCURRENT_PARTS);
        while let Some(candidates) = visits.next().await {
            candidates?.into_iter().try_for_each(|candidates| self.heap.add(candidates))?;
            memory.try_resize(self.heap.memory_bytes())?;
        }
        self.heap.trim()
    }
}

/// The search state that a task needs to read one part.
struct Visit {
    scan: Arc<Scan>,
    keys: Arc<SortKeys>,
    early: Arc<[usize]>,
    replaced: Arc<RowsBySource>,
    threshold: Option<Arc<HeapThreshold>>,
}

impl Visit {
    async fn run(self, part: Part, selection: Selection) -> Result<Option<Candidates>> {
        let (table, key_columns) = (&self.scan.table, Vec::from_iter(self.keys.columns()));
        let mut rows = PartRows::new(table, &part, selection);
        self.scan.filter.apply(table, &mut rows, &self.replaced, &key_columns).await?;
        if rows.selection.is_empty() {
            return Ok(None);
        }
        let best = self.keys.narrow(&mut rows, self.threshold.as_deref()).await?;
        let values = rows.arrays(&self.early).await?;
        Ok((!rows.selection.is_empty()).then(|| Candidates::new(best, rows.ids(), &values)))
    }
}
