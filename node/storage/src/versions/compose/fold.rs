//! Works out which of a key's versions gives each value of its row.
//!
//! The newest whole row or tombstone is the *base*. A column has the value of the newest patch after the base that sets
//! it. Failing that it has the base's value, or its default if the base is a tombstone or there is none.

use std::collections::HashSet;

use eddyline_api::Result;

use crate::versions::patch::{Base, Order, Patch, version_scale};
use crate::{Expiry, Layout, PrimaryKey};

#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub source: usize,
    pub row: u32,
}

pub struct Version {
    pub place: Place,
    pub order: Order,
    pub patch: Option<Patch>,
    pub is_tombstone: bool,
    /// Its value in the column of the table's retention.
    pub time: Option<i64>,
}

pub struct ComposedRow {
    pub newest: Place,
    /// The patches that count, each with the ids of the columns that it decides.
    patches: Vec<(Place, Vec<u32>)>,
    base: Option<Place>,
    /// The row's hidden column.
    pub patch: Vec<u8>,
    /// False while a column that is not nullable has no value.
    pub is_visible: bool,
}

impl ComposedRow {
    /// The version with the column's value. `None` stands for the default.
    pub fn place_of(&self, column: u32) -> Option<Place> {
        self.patches.iter().find(|(_, columns)| columns.contains(&column)).map(|(place, _)| *place).or(self.base)
    }
}

/// `None` if the newest version is the key's row as it stands.
pub fn fold(layout: &Layout, key: &PrimaryKey, versions: &[Version]) -> Result<Option<ComposedRow>> {
    let appended_at = |version: &Version| version.patch.as_ref()?.appended_at;
    // A row that had expired when the patch came counts as deleted, whether or not a job has removed it yet.
    let expiry = versions.iter().filter_map(appended_at).min().and_then(|time| Expiry::of_rows(layout, time));
    let (mut bases, mut patches) = (Vec::new(), Vec::new());
    for version @ Version { place, order, .. } in versions {
        let has_expired = expiry.zip(version.time).is_some_and(|(expiry, time)| expiry.has_passed(time));
        match &version.patch {
            _ if has_expired && appended_at(version).is_none() => {
                bases.push((Base { order: order.clone(), is_tombstone: true }, *place));
            }
            None => bases.push((Base { order: order.clone(), is_tombstone: version.is_tombstone }, *place)),
            Some(patch) => {
                bases.extend(patch.base.clone().map(|base| (base, *place)));
                patches.push((order, &patch.own, *place));
                patches.extend(patch.earlier.iter().map(|(order, columns)| (order, columns, *place)));
            }
        }
    }
    let base = bases.into_iter().max_by(|left, right| left.0.order.cmp(&right.0.order));
    patches.retain(|(order, ..)| base.as_ref().is_none_or(|(base, _)| **order > base.order));
    patches.sort_by(|left, right| right.0.cmp(left.0));
    let Some(&(_, _, newest)) = patches.first().filter(|_| versions.len() > 1 || appended_at(&versions[0]).is_some())
    else {
        return Ok(None);
    };
    let (mut set, mut deciding) = (HashSet::new(), Vec::new());
    for (order, columns, place) in patches {
        let columns = Vec::from_iter(columns.iter().copied().filter(|column| set.insert(*column)));
        deciding.extend((deciding.is_empty() || !columns.is_empty()).then_some((order, columns, place)));
    }
    let whole = base.as_ref().filter(|(base, _)| !base.is_tombstone).map(|(_, place)| *place);
    let mut columns = layout.spec.columns.iter().zip(&layout.columns);
    let is_visible = whole.is_some()
        || columns.all(|(spec, column)| spec.nullable || spec.default.is_some() || set.contains(&column.id));
    let patch = Patch {
        own: deciding[0].1.clone(),
        earlier: deciding[1..].iter().map(|(order, columns, _)| ((*order).clone(), columns.clone())).collect(),
        base: base.map(|(base, _)| base),
        scale: version_scale(layout, key),
        appended_at: None,
    };
    let patches = deciding.into_iter().map(|(_, columns, place)| (place, columns)).collect();
    Ok(Some(ComposedRow { newest, patches, base: whole, patch: patch.encode()?, is_visible }))
}
