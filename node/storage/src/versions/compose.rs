//! Composes each patched key's versions into one row.
//!
//! Planning reads only keys and hidden columns, and notes which version each value comes from. The values are read
//! when they are asked for, so a query pays only for its own columns.

mod fold;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, new_empty_array, new_null_array};
use arrow::compute::{concat, interleave};
use eddyline_api::{ColumnSpec, Error, Result};
use eddyline_catalog::File;
use fold::{ComposedRow, Place, Version, fold};
use futures::future::try_join_all;
use roaring::RoaringBitmap;

use super::patch::{Patch, order_of, version_scale};
use super::{KeySet, RowsBySource, candidates, convert, with_tombstones};
use crate::ros::{FileReader, Selection, mask_of};
use crate::schema::expiry::integers;
use crate::wos::{Log, Span};
use crate::{Layout, Meter, PrimaryKey};

/// Rows in which a key may have versions.
pub enum Source {
    File(File, FileReader),
    Log(Span, Arc<Log>, Arc<Meter>, crate::ros::Caching),
}

impl Source {
    fn is_settled(&self) -> bool {
        matches!(self, Self::File(file, _) if file.settled)
    }

    fn may_have_patches(&self) -> bool {
        !matches!(self, Self::File(_, reader) if !reader.has_patches())
    }

    /// The live rows that may have one of `keys`, in parts. A part is a row group and a selection in it.
    async fn parts(&self, keys: Option<&KeySet>) -> Result<Vec<(usize, Selection)>> {
        match self {
            Self::File(file, reader) => candidates(keys, file, reader).await,
            Self::Log(span, ..) => Ok(vec![(0, Selection::of_range(0..span.rows()))]),
        }
    }

    fn first_row(&self, part: usize) -> usize {
        if let Self::File(_, reader) = self { reader.first_row(part) } else { 0 }
    }

    async fn read(&self, layout: &Layout, columns: &[usize], part: usize, rows: &Selection) -> Result<Vec<ArrayRef>> {
        match self {
            Self::File(_, reader) => reader.read_all(columns, part, rows).await,
            Self::Log(span, log, meter, caching) => {
                let columns = Vec::from_iter(columns.iter().map(|column| &layout.file_columns[*column]));
                let encoded = log.read(layout, (span, rows), &columns, meter, *caching).await?;
                encoded.iter().map(|values| values.detached().map_err(Error::internal)).collect()
            }
        }
    }

    async fn read_at(&self, layout: &Layout, column: usize, positions: &RoaringBitmap) -> Result<ArrayRef> {
        let parts = match self {
            Self::File(_, reader) => reader.rows_at(positions),
            Self::Log(..) => vec![(0, Selection::of_rows(positions.iter().map(|row| row as usize)))],
        };
        let mut arrays = Vec::new();
        for (part, rows) in parts {
            arrays.extend(self.read(layout, &[column], part, &rows).await?);
        }
        concat(&Vec::from_iter(arrays.iter().map(AsRef::as_ref))).map_err(Error::internal)
    }
}

pub struct Composition {
    layout: Arc<Layout>,
    sources: BTreeMap<usize, Source>,
    /// For each of the table's columns, its default as one value.
    defaults: Vec<Option<ArrayRef>>,
    /// Ascending by key, so that every server numbers them alike.
    rows: Vec<ComposedRow>,
    /// The versions that the composed rows replace.
    pub inputs: RowsBySource,
}

impl Composition {
    /// `sources` are all settled files, and any logs and unsettled files, by the caller's numbers for them. `None` if
    /// there is nothing to compose.
    pub async fn plan(
        layout: &Arc<Layout>,
        sources: BTreeMap<usize, Source>,
        default_value: fn(&ColumnSpec) -> Result<Option<ArrayRef>>,
    ) -> Result<Option<Self>> {
        let Some(key) = &layout.primary_key else { return Ok(None) };
        let keys = patched_keys(layout, key, &sources).await?;
        if keys.count() == 0 {
            return Ok(None);
        }
        let defaults = layout.spec.columns.iter().map(default_value).collect::<Result<Vec<_>>>()?;
        let (mut rows, mut inputs) = (Vec::new(), RowsBySource::new());
        for versions in versions_of(layout, key, &sources, &keys).await?.into_values() {
            if let Some(row) = fold(layout, key, &versions)? {
                rows.push(row);
                versions.iter().for_each(|it| _ = inputs.entry(it.place.source).or_default().insert(it.place.row));
            }
        }
        Ok((!rows.is_empty()).then(|| Self { layout: layout.clone(), sources, defaults, rows, inputs }))
    }

    /// Leaves out the rows that still lack a value which the table requires.
    #[must_use]
    pub fn only_visible(mut self) -> Self {
        self.rows.retain(|row| row.is_visible);
        self
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The values of one of the layout's `file_columns` in the composed `rows`. A row that is not visible yet is marked
    /// as a tombstone, but keeps its values.
    pub async fn read(&self, position: usize, rows: &[usize]) -> Result<ArrayRef> {
        let (layout, column) = (&*self.layout, &self.layout.file_columns[position]);
        let key = layout.primary_key.as_ref().ok_or_else(|| Error::internal("a patch has no key"))?;
        let composed = || rows.iter().map(|row| &self.rows[*row]);
        let source = layout.hints().find_map(|(hint, source, _)| (hint == position).then_some(source));
        if let Some(source) = source {
            return column.extract(&Box::pin(self.read(source, rows)).await?);
        } else if position == key.patch {
            return Ok(Arc::new(BinaryArray::from_iter_values(composed().map(|row| &row.patch))));
        } else if position == key.deleted_at {
            let is_hidden = BooleanArray::from_iter(composed().map(|row| !row.is_visible));
            return Ok(with_tombstones(layout, key, &[], &is_hidden)?.1);
        } else if rows.is_empty() {
            return Ok(new_empty_array(column.field.data_type()));
        }
        let is_of_newest = [&key.columns[..], &key.order, &layout.identity()].concat().contains(&position);
        let places =
            Vec::from_iter(composed().map(|row| if is_of_newest { Some(row.newest) } else { row.place_of(column.id) }));
        let mut wanted = BTreeMap::<usize, RoaringBitmap>::new();
        places.iter().flatten().for_each(|place| _ = wanted.entry(place.source).or_default().insert(place.row));
        let reads =
            Vec::from_iter(wanted.iter().map(|(source, rows)| self.sources[source].read_at(layout, position, rows)));
        let mut arrays = try_join_all(reads).await?;
        let default = self.defaults.get(position).cloned().flatten();
        arrays.push(default.unwrap_or_else(|| new_null_array(column.field.data_type(), 1)));
        let numbers = HashMap::<_, _>::from_iter(wanted.keys().copied().zip(0..));
        let index = |place: &Option<Place>| match place {
            Some(Place { source, row }) => (numbers[source], wanted[source].rank(*row) as usize - 1),
            None => (wanted.len(), 0),
        };
        let arrays = Vec::from_iter(arrays.iter().map(AsRef::as_ref));
        interleave(&arrays, &Vec::from_iter(places.iter().map(index))).map_err(Error::internal)
    }
}

/// The keys that have an unsettled patch, or any unsettled version and a settled row that was composed.
async fn patched_keys(layout: &Layout, key: &PrimaryKey, sources: &BTreeMap<usize, Source>) -> Result<KeySet> {
    let (settled, mut unsettled): (Vec<_>, Vec<_>) = sources.values().partition(|source| source.is_settled());
    let composed = Vec::from_iter(settled.into_iter().filter(|source| source.may_have_patches()));
    let (converter, mut patched, mut whole) = (layout.ascending(&key.columns)?, HashSet::new(), HashSet::new());
    unsettled.retain(|source| source.may_have_patches() || !composed.is_empty());
    for source in unsettled {
        for (part, rows) in source.parts(None).await? {
            let patches = source.read(layout, &[key.patch], part, &rows).await?.remove(0);
            if patches.null_count() == patches.len() && composed.is_empty() {
                continue;
            }
            for (row, found) in
                convert(&converter, &source.read(layout, &key.columns, part, &rows).await?)?.iter().enumerate()
            {
                match patches.is_valid(row) {
                    true => _ = patched.insert(Arc::from(found.data())),
                    false if composed.is_empty() => {}
                    false => _ = whole.insert(Arc::from(found.data())),
                }
            }
            eddyline_memory::check()?;
        }
    }
    let whole = KeySet::new(layout, key, whole.into_iter().collect())?;
    for source in if whole.count() > 0 { composed } else { Vec::new() } {
        for (part, rows) in source.parts(Some(&whole)).await? {
            let patches = source.read(layout, &[key.patch], part, &rows).await?.remove(0);
            let rows = rows.filtered(&mask_of((0..patches.len()).filter(|row| patches.is_valid(*row)), rows.count()));
            let keys = convert(&converter, &source.read(layout, &key.columns, part, &rows).await?)?;
            patched.extend(keys.iter().map(|key| key.data()).filter(|key| whole.contains(key)).map(Arc::from));
        }
    }
    KeySet::new(layout, key, patched.into_iter().collect())
}

async fn versions_of(
    layout: &Layout,
    key: &PrimaryKey,
    sources: &BTreeMap<usize, Source>,
    wanted: &KeySet,
) -> Result<BTreeMap<Box<[u8]>, Vec<Version>>> {
    let (converter, scale) = (layout.ascending(&key.columns)?, version_scale(layout, key));
    let time = layout.retention.map_or(key.deleted_at, |(column, _)| column);
    let columns = [&[key.patch, key.deleted_at, time], &key.order[..]].concat();
    let mut versions = BTreeMap::<_, Vec<_>>::new();
    for (number, source) in sources {
        for (part, rows) in source.parts(Some(wanted)).await? {
            let keys = convert(&converter, &source.read(layout, &key.columns, part, &rows).await?)?;
            let found = Vec::from_iter((0..keys.num_rows()).filter(|row| wanted.contains(keys.row(*row).data())));
            let rows = rows.filtered(&mask_of(found.iter().copied(), rows.count()));
            let values = source.read(layout, &columns, part, &rows).await?;
            let (patches, times, first) = (values[0].as_binary::<i32>(), integers(&values[2])?, source.first_row(part));
            for (at, (found, row)) in found.into_iter().zip(rows.rows()).enumerate() {
                versions.entry(keys.row(found).data().into()).or_default().push(Version {
                    place: Place { source: *number, row: (first + row) as u32 },
                    order: order_of(&values[3..], at),
                    patch: patches.is_valid(at).then(|| Patch::decode(patches.value(at), scale)).transpose()?,
                    is_tombstone: values[1].is_valid(at),
                    time: times.is_valid(at).then(|| times.value(at)),
                });
            }
            eddyline_memory::check()?;
            tokio::task::consume_budget().await;
        }
    }
    Ok(versions)
}
