//! Opens and reads the regions of a top-K search: files, row groups and granules.

use std::sync::Arc;

use datafusion::error::Result;
use eddyline_storage::ros::{Granules, Selection};
use eddyline_storage::versions::RowsBySource;
use roaring::RoaringBitmap;

use super::heap::{Candidates, HeapThreshold};
use super::keys::{SortKeys, first_rows};
use crate::exec::scan::Scan;
use crate::exec::scan::filter::Filter;
use crate::exec::scan::threshold::SortKey;
use crate::exec::table::Layer;
use crate::exec::table::part::{OpenFile, Part, ScanPartition};
use crate::exec::table::rows::PartRows;
use crate::failure::external;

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

#[derive(Clone)]
pub enum Region {
    File(Arc<OpenFile>),
    /// A row group. The bitmap is present if a projection was used, and lists the file's rows that can be in the top K.
    RowGroup(Arc<OpenFile>, usize, Option<Arc<RoaringBitmap>>),
    /// Rows that are ready to read. They are either the rows of one granule that no index has ruled out, or a whole
    /// group of log blocks.
    Rows(Part, Selection),
}

pub struct RegionReader {
    pub goal: Goal,
    /// The rows to skip.
    pub replaced: Arc<RowsBySource>,
}

impl RegionReader {
    /// The row groups of a file, or the granules of a row group, that the filter does not rule out. Each comes with the
    /// best sort key that its zones allow.
    pub async fn contents(self: Arc<Self>, region: Region) -> Result<Vec<(SortKey, Region)>> {
        match &region {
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
        let (bounds, mut projection_rows) = (self.bounds(file, None, sizes).await?, None);
        // Skip the projection if the file may have expired rows. The search must know how many of the projection's
        // rows the scan will hide, and nothing counts the expired ones.
        if let Some((leading, projection)) = self.goal.keys.leading.as_ref().zip(self.goal.keys.projection)
            && table.expiry_in_file(file)?.is_none()
        {
            // The projection's first rows may all be masked or replaced. So ask for one extra row for each masked
            // or replaced row in the file.
            let hidden = file.mask.removed.len()
                + file.mask.tombstones.len()
                + self.replaced.get(&file.source).map_or(0, RoaringBitmap::len);
            let (projection, count) = (&table.layout.projections[projection], self.goal.wanted + hidden as usize);
            projection_rows = Box::pin(first_rows(file, projection, leading, count)).await?.map(Arc::new);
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
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let sizes = Vec::from_iter(granules.clone().map(|granule| granule.len()));
        let bounds = self.bounds(file, Some(row_group), &sizes).await?;
        let bounded = bounds.into_iter().zip(granules.map(|granule| rows.within(&granule)));
        Ok(bounded
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(bound, rows)| (bound, Region::Rows(part.clone(), rows)))
            .collect())
    }

    /// The best sort key that zones allow for each granule of `row_group`, or else for each row group of the file.
    /// `sizes` has their row counts.
    async fn bounds(&self, file: &OpenFile, row_group: Option<usize>, sizes: &[usize]) -> Result<Vec<SortKey>> {
        let Goal { scan, keys, .. } = &self.goal;
        let (mut bounds, mut are_known) = (vec![SortKey::new(); sizes.len()], vec![true; sizes.len()]);
        for key in keys.leading.iter().chain(&keys.following) {
            let zones = match row_group {
                Some(row_group) => file.reader.granule_zones(scan.table.column(key.column), row_group).await,
                None => file.reader.row_group_zones(scan.table.column(key.column)).await,
            };
            let of_key = key.bounds(&zones.map_err(external)?, sizes.iter().copied())?;
            for ((bound, is_known), mut of_key) in bounds.iter_mut().zip(&mut are_known).zip(of_key) {
                *is_known &= !of_key.is_empty();
                match *is_known {
                    true if bound.is_empty() => *bound = of_key,
                    true => bound.append(&mut of_key),
                    false => {}
                }
            }
            // The next key's zones are worth reading only to break ties.
            if !bounds.windows(2).any(|pair| pair[0] == pair[1]) {
                break;
            }
        }
        Ok(bounds)
    }

    /// Reads the selected rows of `part`, and returns the best of those that match and beat `threshold`.
    pub async fn best_rows(
        self: Arc<Self>,
        part: Part,
        selection: Selection,
        threshold: Option<Arc<HeapThreshold>>,
    ) -> Result<Option<Candidates>> {
        let Goal { scan, keys, wanted, early, .. } = &self.goal;
        let (table, mut rows) = (&scan.table, PartRows::new(&scan.table, &part, selection));
        let unmasked = Filter::hide(table, &mut rows, &self.replaced).await?;
        // The threshold usually drops far more rows than the filter, so test it first. That is safe only if the first
        // key is a plain column, since an expression might fail on a row that the filter rejects.
        let mut untested = threshold.as_ref().map(|threshold| &threshold.first);
        if let Some(first) = untested.take_if(|_| keys.leading.is_some() && table.settings.optimize_move_to_prewhere) {
            keys.drop_losers(&mut rows, first).await?;
        }
        scan.filter.test_visible(table, &mut rows, unmasked, &Vec::from_iter(keys.columns())).await?;
        if let Some(first) = untested {
            keys.drop_losers(&mut rows, first).await?;
        }
        if rows.selection.is_empty() {
            return Ok(None);
        }
        let best = keys.narrow(&mut rows, *wanted, threshold.as_deref()).await?;
        let values = rows.arrays(early).await?;
        Ok((!rows.selection.is_empty()).then(|| Candidates::new(best, rows.ids(), &values)))
    }
}
