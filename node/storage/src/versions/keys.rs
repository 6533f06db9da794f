//! A sorted set of primary keys, used to skip the granules that cannot contain any of them.

use std::sync::Arc;

use arrow::array::Array;
use arrow::row::RowConverter;
use eddyline_api::Result;
use futures::future::try_join_all;

use super::convert;
use crate::index::Zones;
use crate::ros::{FileReader, Granules, Selection};
use crate::{Column, Layout, PrimaryKey};

pub struct KeySet {
    /// The encoded keys, in ascending order. Each starts with the encoding of the key's first column, so it can be
    /// compared with that column's zone bounds.
    keys: Vec<Arc<[u8]>>,
    first_column: Column,
    converter: RowConverter,
}

impl KeySet {
    /// `keys` must be encoded by `layout.ascending(&key.columns)`.
    pub fn new(layout: &Layout, key: &PrimaryKey, mut keys: Vec<Arc<[u8]>>) -> Result<Self> {
        keys.sort_unstable();
        let (first_column, converter) = (layout.columns[key.columns[0]].clone(), layout.ascending(&key.columns[..1])?);
        Ok(Self { keys, first_column, converter })
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.keys.binary_search_by(|known| (**known).cmp(key)).is_ok()
    }

    /// The rows of each row group that may have one of the keys, judging by the zones of the first key column.
    pub async fn rows_in(&self, file: &FileReader) -> Result<Vec<(usize, Selection)>> {
        let column = &self.first_column;
        if self.may_lie_in(&Zones::new(column, [file.zone(column)].into_iter())?)? == [false] {
            return Ok(Vec::new());
        }
        let row_groups = self.may_lie_in(&file.row_group_zones(column).await?)?;
        let rows_in = |row_group: usize| async move {
            let granules = Granules::from_iter(self.may_lie_in(&file.granule_zones(column, row_group).await?)?);
            Ok((row_group, granules.selection(file.row_groups()[row_group])))
        };
        try_join_all((0..row_groups.len()).filter(|row_group| row_groups[*row_group]).map(rows_in)).await
    }

    /// For each zone, whether some key's first column lies within the zone's bounds.
    fn may_lie_in(&self, zones: &Zones) -> Result<Vec<bool>> {
        let [min, max] = [&zones.min, &zones.max].map(|bounds| convert(&self.converter, std::slice::from_ref(bounds)));
        let (min, max) = (min?, max?);
        let may_lie_in = |zone: usize| {
            let (min, max) = (min.row(zone).data(), max.row(zone).data());
            let first = if zones.min.is_null(zone) { 0 } else { self.keys.partition_point(|key| **key < *min) };
            self.keys.get(first).is_some_and(|key| zones.max.is_null(zone) || **key <= *max || key.starts_with(max))
        };
        Ok((0..zones.min.len()).map(may_lie_in).collect())
    }
}
