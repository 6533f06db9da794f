//! A column's values, either plain or dictionary-encoded.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, StringArray, StringDictionaryBuilder, UInt16Array,
    downcast_integer, new_null_array,
};
use arrow::compute::{cast, concat, filter, max, min, take};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Int32Type, TimestampMicrosecondType, UInt16Type,
};
use arrow::error::ArrowError;

use crate::index::zone::with_integer_type;
use crate::ros::Selection;

type Result<T> = std::result::Result<T, ArrowError>;

/// The most values in a dictionary that [`Encoded::compact`] builds.
const MAX_DICTIONARY_VALUES: usize = 8_192;
/// Selected ranges are copied one by one if they average at least this many rows.
const MIN_COPIED_ROWS: usize = 256;

/// One column's values for some rows.
///
/// If there are `keys`, then `values` is a dictionary. A dictionary may repeat a value, and may hold values that no row
/// has. A NULL row's key points to a NULL value, so the keys themselves are never NULL.
#[derive(Debug, Clone)]
pub struct Encoded {
    pub values: ArrayRef,
    pub keys: Option<UInt16Array>,
    /// Whether plain `values` may point into a cache entry.
    is_shared: bool,
}

impl From<ArrayRef> for Encoded {
    fn from(values: ArrayRef) -> Self {
        Self { values, keys: None, is_shared: false }
    }
}

impl Encoded {
    pub fn dictionary(values: ArrayRef, keys: UInt16Array) -> Self {
        Self { values, keys: Some(keys), is_shared: false }
    }

    /// Plain values that point into a cache entry.
    pub fn shared(values: ArrayRef) -> Self {
        Self { values, keys: None, is_shared: true }
    }

    /// Takes an array from the Parquet decoder, which returns text either plain or as an Arrow dictionary array.
    pub(crate) fn of_decoded(array: ArrayRef) -> Result<Self> {
        let Some(dictionary) = array.as_dictionary_opt::<Int32Type>() else { return Ok(array.into()) };
        let Ok(null_key) = u16::try_from(dictionary.values().len()) else {
            return Ok(cast(&array, dictionary.values().data_type())?.into());
        };
        Self::with_nulls(dictionary.values().clone(), dictionary.keys().unary(|key| key as u16), null_key)
    }

    /// Replaces the NULLs among `keys` with `null_key`, the key of a NULL that is appended to `values`.
    fn with_nulls(values: ArrayRef, keys: UInt16Array, null_key: u16) -> Result<Self> {
        if keys.null_count() == 0 {
            return Ok(Self::dictionary(values, UInt16Array::new(keys.values().clone(), None)));
        }
        let values = concat(&[&values, &new_null_array(values.data_type(), 1)])?;
        Ok(Self::dictionary(values, UInt16Array::from_iter_values(keys.iter().map(|key| key.unwrap_or(null_key)))))
    }

    pub fn rows(&self) -> usize {
        self.keys.as_ref().map_or(self.values.len(), Array::len)
    }

    /// The array that has one element per row: the keys, or else the values. Equal elements imply equal values.
    pub fn by_row(&self) -> ArrayRef {
        self.keys.clone().map_or_else(|| self.values.clone(), |keys| Arc::new(keys))
    }

    /// Applies `change`, which selects or reorders rows, to [`Self::by_row`].
    pub fn map_rows(&self, change: impl FnOnce(&dyn Array) -> Result<ArrayRef>) -> Result<Self> {
        Ok(match &self.keys {
            Some(keys) => Self::dictionary(self.values.clone(), change(keys)?.as_primitive().clone()),
            None => Self { values: change(&self.values)?, ..self.clone() },
        })
    }

    pub fn slice(&self, offset: usize, length: usize) -> Self {
        match &self.keys {
            Some(keys) => Self::dictionary(self.values.clone(), keys.slice(offset, length)),
            None => Self { values: self.values.slice(offset, length), ..self.clone() },
        }
    }

    pub fn filter(&self, kept: &BooleanArray) -> Result<Self> {
        let filtered = self.map_rows(|rows| filter(rows, kept))?;
        // Arrow copies the rows, unless it keeps all of them.
        Ok(Self { is_shared: self.is_shared && filtered.rows() == self.rows(), ..filtered })
    }

    /// The selected rows of a whole chunk. Consecutive rows are not copied.
    pub(crate) fn select(&self, selection: &Selection) -> Result<Self> {
        if let Some(rows) = selection.as_range().or(selection.is_empty().then_some(0..0)) {
            return Ok(self.slice(rows.start, rows.len()));
        }
        // Arrow's filter copies row by row, which is slow for long ranges such as granules.
        let (start, bits) = selection.bits();
        if selection.ranges().nth(selection.count() / MIN_COPIED_ROWS).is_none() {
            let join = |rows: &dyn Array| {
                let slices = Vec::from_iter(selection.ranges().map(|range| rows.slice(range.start, range.len())));
                concat(&Vec::from_iter(slices.iter().map(AsRef::as_ref)))
            };
            return Ok(Self { is_shared: false, ..self.map_rows(join)? });
        }
        self.slice(start, bits.len()).filter(&bits.clone().into())
    }

    /// One value per row. The array may point into a cache entry, so do not hold it for long.
    pub fn decoded(&self) -> Result<ArrayRef> {
        self.keys.as_ref().map_or_else(|| Ok(self.values.clone()), |keys| take(&self.values, keys, None))
    }

    /// The values of the rows, in any order, and perhaps without some repeats. The array may point into a cache entry.
    pub fn used_values(&self) -> Result<ArrayRef> {
        let Some(keys) = &self.keys else { return Ok(self.values.clone()) };
        let mut is_used = vec![false; self.values.len()];
        keys.values().iter().for_each(|key| is_used[usize::from(*key)] = true);
        filter(&self.values, &is_used.into())
    }

    /// Like [`Self::decoded`], but never points into a cache entry. An operator that held such an array would keep the
    /// entry alive after its eviction, and no budget would count that memory.
    pub fn detached(&self) -> Result<ArrayRef> {
        if self.is_shared { copied(&self.values) } else { self.decoded() }
    }

    /// A copy for the cache. It is dictionary-encoded if the rows have few different values, and its buffers have no
    /// spare capacity.
    pub(super) fn compact(&self) -> Result<Self> {
        let encoded = match &self.keys {
            Some(keys) => Some(Self::dictionary(copied(&self.values)?, copied(keys)?.as_primitive().clone())),
            None => match self.values.as_string_opt::<i32>() {
                Some(texts) => text_dictionary(texts)?,
                None => Self::of_close_integers(&self.values)?,
            },
        };
        encoded.map_or_else(|| copied(&self.values).map(Self::shared), Ok)
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        (self.values.get_array_memory_size() + self.keys.as_ref().map_or(0, Array::get_array_memory_size)) as u64
    }

    /// Dictionary-encodes integers, dates, timestamps or decimals that lie close together. The dictionary lists every
    /// value from the least to the greatest, so no hashing is needed. `None` for other arrays.
    pub fn of_close_integers(array: &ArrayRef) -> Result<Option<Self>> {
        macro_rules! integers {
            ($type:ty) => {
                range_dictionary::<$type>(array.as_primitive())
            };
        }
        with_integer_type! { array.data_type(), integers, _ => Ok(None) }
    }
}

fn copied(array: &dyn Array) -> Result<ArrayRef> {
    // `concat` does not copy a single array.
    concat(&[array, &array.slice(0, 0)])
}

/// The size above which a dictionary for this many rows is not worth having.
fn most_values(rows: usize) -> usize {
    MAX_DICTIONARY_VALUES.min(rows / 2)
}

fn text_dictionary(texts: &StringArray) -> Result<Option<Encoded>> {
    let mut builder = StringDictionaryBuilder::<UInt16Type>::with_capacity(texts.len(), 0, 0);
    for text in texts {
        match text {
            Some(text) if usize::from(builder.append(text)?) >= most_values(texts.len()) => return Ok(None),
            Some(_) => {}
            None => builder.append_null(),
        }
    }
    let (keys, values) = builder.finish().into_parts();
    Encoded::with_nulls(copied(&values)?, keys, values.len() as u16).map(Some)
}

fn range_dictionary<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &PrimitiveArray<T>) -> Result<Option<Encoded>>
where
    i128: TryInto<T::Native>,
{
    let Some((least, greatest)) = min(array).zip(max(array)) else { return Ok(None) };
    let span = greatest.into().checked_sub(least.into()).filter(|span| *span < most_values(array.len()) as i128);
    let Some(span) = span else { return Ok(None) };
    let values = (0..=span).map_while(|key| (least.into() + key).try_into().ok());
    let values = PrimitiveArray::<T>::from_iter_values(Vec::from_iter(values));
    // The value under a NULL is arbitrary, so the subtraction may wrap.
    let keys = array.unary(|value| value.into().wrapping_sub(least.into()) as u16);
    Encoded::with_nulls(Arc::new(values.with_data_type(array.data_type().clone())), keys, span as u16 + 1).map(Some)
}

#[cfg(test)]
mod tests {
    use arrow::array::{Float64Array, Int8Array, Int64Array, UInt64Array};

    use super::*;

    fn repeated<T: Copy>(values: &[Option<T>]) -> Vec<Option<T>> {
        values.iter().copied().cycle().take(1_000).collect()
    }

    #[test]
    fn a_compact_chunk_gives_the_same_values_for_any_selection() {
        let arrays: [(ArrayRef, bool); 8] = [
            (Arc::new(Int8Array::from(repeated(&[Some(i8::MIN), None, Some(i8::MAX)]))), true),
            (Arc::new(Int64Array::from(repeated(&[Some(i64::MIN), Some(i64::MIN + 3)]))), true),
            (Arc::new(Int64Array::from(repeated(&[Some(i64::MIN), Some(i64::MAX)]))), false),
            (Arc::new(Int64Array::from(repeated(&[None]))), false),
            (Arc::new(UInt64Array::from(repeated(&[Some(u64::MAX), None, Some(u64::MAX - 9)]))), true),
            (Arc::new(Float64Array::from(repeated(&[Some(0.0), Some(-0.0), None]))), false),
            (Arc::new(StringArray::from(repeated(&[Some(""), None, Some("é")]))), true),
            (Arc::new(StringArray::from_iter_values((0..1_000).map(|row| row.to_string()))), false),
        ];
        for (array, is_dictionary) in arrays {
            let compact = Encoded::from(array.clone()).compact().unwrap();
            assert_eq!(compact.keys.is_some(), is_dictionary, "{array:?}");
            for selection in [Selection::of_range(0..1_000), Selection::of_range(7..9), Selection::of_rows(3..=4)]
                .into_iter()
                .chain([Selection::of_rows((5..1_000).step_by(7)), Selection::from_iter([1..400, 500..999])])
            {
                let positions = UInt64Array::from_iter_values(selection.rows().map(|row| row as u64));
                let selected = compact.select(&selection).unwrap().detached().unwrap();
                assert_eq!(&selected, &take(&array, &positions, None).unwrap());
            }
        }
    }

    #[test]
    fn a_detached_array_does_not_keep_its_chunk_alive() {
        let array: ArrayRef = Arc::new(Float64Array::from(vec![1.5; 1_000]));
        let rows = Encoded::from(array).compact().unwrap().select(&Selection::of_range(0..2)).unwrap();
        assert!(rows.decoded().unwrap().get_buffer_memory_size() >= 8_000);
        assert!(rows.detached().unwrap().get_buffer_memory_size() <= 64);
    }
}
