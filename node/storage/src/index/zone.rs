//! Zones: the minimum, maximum and NULL count of a column over a range of rows.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Float64Array, PrimitiveArray, StringArray, UInt64Array,
    downcast_integer, new_null_array,
};
use arrow::compute::{cast, max, max_binary, max_boolean, min, min_binary, min_boolean};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, TimestampMicrosecondType,
};
use eddyline_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Column, first_bytes};

const MAX_BOUND_BYTES: usize = 48;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Bound {
    /// An integer, a bool, a date, a time, a timestamp or an unscaled decimal.
    Integer(i128),
    Float(f64),
    Bytes(Vec<u8>),
}

/// A column's bounds and NULL count over some rows; `None` means unknown. Every non-NULL value is within `min..=max`,
/// with NaN as the greatest float. A bound need not be a value that occurs, since long strings are truncated.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    min: Option<Bound>,
    max: Option<Bound>,
    nulls: Option<u64>,
}

/// Many zones of one column, as arrays. A null stands for "unknown".
#[derive(Debug, Clone)]
pub struct Zones {
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub nulls: UInt64Array,
}

/// A `match` on `$data_type` that handles every type stored as integers: the integer types, dates, times, timestamps and
/// decimals. For those, it calls `$with!(T)`, where `T` is the Arrow type. The caller gives the arms for other types.
macro_rules! with_integer_type {
    ($data_type:expr, $with:ident, $($other:pat => $otherwise:expr),+ $(,)?) => {
        downcast_integer! {
            $data_type => ($with),
            DataType::Date32 => $with!(Date32Type),
            DataType::Time64(_) => $with!(arrow::datatypes::Time64MicrosecondType),
            DataType::Timestamp(..) => $with!(TimestampMicrosecondType),
            DataType::Decimal128(..) => $with!(Decimal128Type),
            $($other => $otherwise),+
        }
    };
}

pub(crate) use with_integer_type;

impl Zone {
    pub(crate) const UNKNOWN: Self = Self { min: None, max: None, nulls: None };

    pub(crate) fn of(array: &dyn Array) -> Self {
        macro_rules! integers {
            ($type:ty) => {
                extremes::<$type>(array, |value| Bound::Integer(value.into()))
            };
        }
        let (min, max) = with_integer_type! {
            array.data_type(), integers,
            DataType::Float32 => extremes::<Float32Type>(array, |value| Bound::Float(value.into())),
            DataType::Float64 => extremes::<Float64Type>(array, Bound::Float),
            DataType::Boolean => {
                let bound = |flag: bool| Bound::Integer(flag.into());
                (min_boolean(array.as_boolean()).map(bound), max_boolean(array.as_boolean()).map(bound))
            },
            DataType::Utf8 => {
                let text = array.as_string::<i32>();
                let floor = |text: &str| Bound::Bytes(text[..text.floor_char_boundary(MAX_BOUND_BYTES)].into());
                let (min, max) = text_extremes(text.iter().flatten()).unzip();
                (min.map(floor), max.and_then(text_ceiling))
            },
            DataType::Binary => {
                let bytes = array.as_binary::<i32>();
                let floor = |bytes: &[u8]| Bound::Bytes(bytes[..bytes.len().min(MAX_BOUND_BYTES)].into());
                (min_binary(bytes).map(floor), max_binary(bytes).and_then(bytes_ceiling))
            },
            _ => (None, None),
        };
        Self { min, max, nulls: Some(array.null_count() as u64) }
    }

    pub(crate) fn is_all_null(&self, rows: usize) -> bool {
        self.nulls == Some(rows as u64)
    }

    /// Merges zones into one that covers them all. Each zone comes with its number of rows.
    pub(crate) fn union<'a>(parts: impl Iterator<Item = (&'a Self, usize)> + Clone) -> Self {
        let with_values = parts.clone().filter(|(zone, rows)| !zone.is_all_null(*rows));
        let all = |bound: fn(&Self) -> Option<&Bound>| -> Vec<&Bound> {
            with_values.clone().map(|(zone, _)| bound(zone)).collect::<Option<_>>().unwrap_or_default()
        };
        Self {
            min: all(|zone| zone.min.as_ref()).into_iter().min_by(|left, right| left.order(right)).cloned(),
            max: all(|zone| zone.max.as_ref()).into_iter().max_by(|left, right| left.order(right)).cloned(),
            nulls: parts.map(|(zone, _)| zone.nulls).sum(),
        }
    }
}

/// The least and the greatest text. Most comparisons are decided by the first bytes, with no call to `memcmp`.
fn text_extremes<'a>(texts: impl Iterator<Item = &'a str>) -> Option<(&'a str, &'a str)> {
    let mut keys = texts.map(|text| (first_bytes(text.as_bytes()), text));
    let first = keys.next()?;
    let (min, max) = keys.fold((first, first), |(min, max), key| (min.min(key), max.max(key)));
    Some((min.1, max.1))
}

impl Bound {
    fn order(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left.cmp(right),
            (Self::Float(left), Self::Float(right)) => left.total_cmp(right),
            _ => self.bytes().cmp(&other.bytes()),
        }
    }

    fn integer(&self) -> Option<i128> {
        if let Self::Integer(integer) = self { Some(*integer) } else { None }
    }

    fn float(&self) -> Option<f64> {
        if let Self::Float(float) = self { Some(*float) } else { None }
    }

    fn bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }
}

fn extremes<T: ArrowPrimitiveType>(array: &dyn Array, bound: fn(T::Native) -> Bound) -> (Option<Bound>, Option<Bound>) {
    (min(array.as_primitive::<T>()).map(bound), max(array.as_primitive::<T>()).map(bound))
}

/// An upper bound for `text`, truncated to about `MAX_BOUND_BYTES` and rounded up. `None` if there is no such bound.
fn text_ceiling(text: &str) -> Option<Bound> {
    if text.len() <= MAX_BOUND_BYTES {
        return Some(Bound::Bytes(text.into()));
    }
    let mut prefix = text[..text.floor_char_boundary(MAX_BOUND_BYTES)].to_owned();
    let next = std::iter::from_fn(|| prefix.pop()).find_map(|last| (last..=char::MAX).nth(1))?;
    prefix.push(next);
    Some(Bound::Bytes(prefix.into()))
}

fn bytes_ceiling(bytes: &[u8]) -> Option<Bound> {
    if bytes.len() <= MAX_BOUND_BYTES {
        return Some(Bound::Bytes(bytes.into()));
    }
    let last = bytes[..MAX_BOUND_BYTES].iter().rposition(|byte| *byte < u8::MAX)?;
    Some(Bound::Bytes([&bytes[..last], &[bytes[last] + 1]].concat()))
}

impl Zones {
    pub fn new<'a>(column: &Column, zones: impl Iterator<Item = &'a Zone> + Clone) -> Result<Self> {
        let data_type = column.field.data_type();
        Ok(Self {
            min: to_array(data_type, zones.clone().map(|zone| zone.min.as_ref()))?,
            max: to_array(data_type, zones.clone().map(|zone| zone.max.as_ref()))?,
            nulls: zones.map(|zone| zone.nulls).collect(),
        })
    }
}

fn to_array<'a>(data_type: &DataType, bounds: impl Iterator<Item = Option<&'a Bound>>) -> Result<ArrayRef> {
    macro_rules! integers {
        ($type:ty) => {
            integer_array::<$type>(data_type, bounds)
        };
    }
    Ok(with_integer_type! {
        data_type, integers,
        DataType::Float32 | DataType::Float64 => {
            cast(&bounds.map(|bound| bound?.float()).collect::<Float64Array>(), data_type).map_err(Error::internal)?
        },
        DataType::Boolean => Arc::new(bounds.map(|bound| Some(bound?.integer()? != 0)).collect::<BooleanArray>()),
        DataType::Utf8 => Arc::new(bounds.map(|bound| str::from_utf8(bound?.bytes()?).ok()).collect::<StringArray>()),
        DataType::Binary => Arc::new(bounds.map(|bound| bound?.bytes()).collect::<BinaryArray>()),
        _ => new_null_array(data_type, bounds.count()),
    })
}

fn integer_array<'a, T>(data_type: &DataType, bounds: impl Iterator<Item = Option<&'a Bound>>) -> ArrayRef
where
    T: ArrowPrimitiveType<Native: TryFrom<i128>>,
{
    let array: PrimitiveArray<T> = bounds.map(|bound| T::Native::try_from(bound?.integer()?).ok()).collect();
    Arc::new(array.with_data_type(data_type.clone()))
}
