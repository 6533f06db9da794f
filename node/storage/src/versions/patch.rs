//! The hidden column of a row that is a patch, or was composed of patches: which version set each of its values.
//!
//! With that, a version that arrives late changes just the values that are older than it. So the versions of a key
//! give the same row in whatever order they are composed.

use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, StringArray, downcast_integer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, TimestampMicrosecondType};
use eddyline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::index::zone::with_integer_type;
use crate::{Layout, PrimaryKey};

/// A row's values in [`PrimaryKey::order`].
pub(super) type Order = Vec<OrderValue>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum OrderValue {
    Integer(i128),
    Bytes(Vec<u8>),
}

/// Changing its fields changes the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Patch {
    /// The ids of the columns whose values have the row's own version.
    pub own: Vec<u32>,
    /// Those whose values come from older patches.
    pub earlier: Vec<(Order, Vec<u32>)>,
    /// The newest whole row or tombstone of the key so far, which decides all other values.
    pub base: Option<Base>,
    /// The scale that the version column had when the orders were stored, if it is a decimal.
    pub scale: u8,
    /// In milliseconds since 1970. `None` in a composed row.
    pub appended_at: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Base {
    pub order: Order,
    pub is_tombstone: bool,
}

pub(super) fn version_scale(layout: &Layout, key: &PrimaryKey) -> u8 {
    match layout.file_schema.field(key.order[0]).data_type() {
        DataType::Decimal128(_, scale) => scale.unsigned_abs(),
        _ => 0,
    }
}

impl Patch {
    /// `scale` is the version column's now, which may have been widened.
    pub(super) fn decode(bytes: &[u8], scale: u8) -> Result<Self> {
        let mut patch: Self = postcard::from_bytes(bytes).map_err(|error| Error::damaged("a patch", error))?;
        let orders =
            patch.earlier.iter_mut().map(|(order, _)| order).chain(patch.base.as_mut().map(|it| &mut it.order));
        for order in orders {
            if let Some(OrderValue::Integer(version)) = order.first_mut() {
                *version *= 10_i128.pow(scale.saturating_sub(patch.scale).into());
            }
        }
        Ok(Self { scale, ..patch })
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(Error::internal)
    }
}

pub(super) fn order_of(columns: &[ArrayRef], row: usize) -> Order {
    fn integer<T: ArrowPrimitiveType<Native: Into<i128>>>(values: &dyn Array, row: usize) -> OrderValue {
        OrderValue::Integer(values.as_primitive::<T>().value(row).into())
    }
    let value = |values: &ArrayRef| {
        macro_rules! at_row {
            ($type:ty) => {
                integer::<$type>(values, row)
            };
        }
        with_integer_type! {
            values.data_type(), at_row,
            DataType::Boolean => OrderValue::Integer(values.as_boolean().value(row).into()),
            DataType::Utf8 => OrderValue::Bytes(values.as_string::<i32>().value(row).into()),
            _ => OrderValue::Bytes(values.as_binary::<i32>().value(row).into()),
        }
    };
    columns.iter().map(value).collect()
}

/// The hidden column for appended rows, from their `_change_type`.
pub(crate) fn of_changes(layout: &Layout, changes: &StringArray) -> Result<ArrayRef> {
    let appended_at = Some(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
    let (mut patches, mut last) = (BinaryBuilder::with_capacity(changes.len(), 0), ("", Vec::new()));
    for list in changes.iter().map(|change| change?.strip_prefix("patch")) {
        if let Some(list) = list.filter(|list| *list != last.0) {
            let names: Vec<String> = serde_json::from_str(list).map_err(Error::internal)?;
            let own = layout.spec.positions(&names).into_iter().map(|column| layout.columns[column].id).collect();
            last = (list, Patch { own, appended_at, ..Patch::default() }.encode()?);
        }
        patches.append_option(list.map(|_| &last.1));
    }
    Ok(Arc::new(patches.finish()))
}

/// The hidden column of rows in which an UPDATE has set `columns`. Those values then have the row's own version.
pub fn after_update(layout: &Layout, key: &PrimaryKey, patches: &ArrayRef, columns: &[usize]) -> Result<ArrayRef> {
    let updated = |bytes: &[u8]| {
        let mut patch = Patch::decode(bytes, version_scale(layout, key))?;
        patch.own.extend(columns.iter().map(|column| layout.columns[*column].id));
        patch.own.sort_unstable();
        patch.own.dedup();
        patch.encode()
    };
    let patches = patches.as_binary::<i32>().iter().map(|bytes| bytes.map(updated).transpose());
    Ok(Arc::new(patches.collect::<Result<BinaryArray>>()?))
}

/// Whether two values of the hidden column come from the same versions, apart from what an UPDATE has set.
pub fn have_same_history(layout: &Layout, key: &PrimaryKey, left: &[u8], right: &[u8]) -> Result<bool> {
    let history = |bytes| Patch::decode(bytes, version_scale(layout, key)).map(|patch| (patch.earlier, patch.base));
    Ok(history(left)? == history(right)?)
}
