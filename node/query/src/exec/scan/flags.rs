//! Turns the results of a condition, which may have been evaluated on a dictionary, into one bit per row.

use arrow::array::{Array, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::error::Result;
use eddyline_storage::Encoded;

/// The rows in which `results` is true.
pub fn true_rows(results: &Encoded) -> Result<BooleanBuffer> {
    let flags = cast(&results.values, &DataType::Boolean)?;
    let flags = flags.as_boolean();
    let flags = flags.nulls().map_or_else(|| flags.values().clone(), |nulls| nulls.inner() & flags.values());
    let Some(keys) = results.keys.as_ref().map(|keys| keys.values()) else { return Ok(flags) };
    // A comparison on a sorted dictionary, and `=` or `<>` on any, is true either for one range of keys, or for all
    // keys outside it. The compiler can test many keys against a range at once.
    let is_first_true = flags.iter().next() == Some(true);
    let differing = if is_first_true { !&flags } else { flags.clone() };
    let mut ranges = differing.set_slices();
    Ok(match (ranges.next(), ranges.next()) {
        (None, _) if is_first_true => BooleanBuffer::new_set(keys.len()),
        (None, _) => BooleanBuffer::new_unset(keys.len()),
        (Some((start, end)), None) => {
            let (start, length) = (start as u16, (end - start) as u16);
            packed(keys, |key| (key.wrapping_sub(start) < length) != is_first_true)
        }
        _ => {
            let flags = Vec::from_iter(&flags);
            packed(keys, |key| flags[usize::from(key)])
        }
    })
}

fn packed(keys: &[u16], test: impl Fn(u16) -> bool) -> BooleanBuffer {
    /// Multiplying by this moves the lowest bit of each of 8 bytes into the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut bytes = Vec::from_iter(keys.iter().map(|key| u8::from(test(*key))));
    bytes.resize(keys.len().next_multiple_of(8), 0);
    let bits = bytes.as_chunks().0.iter().map(|bytes| (u64::from_le_bytes(*bytes).wrapping_mul(GATHER) >> 56) as u8);
    BooleanBuffer::new(arrow::buffer::Buffer::from_vec(Vec::from_iter(bits)), 0, keys.len())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::BooleanArray;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_row_is_true_if_its_key_points_to_true(
            flags in prop::collection::vec(any::<Option<bool>>(), 1..6),
            keys in prop::collection::vec(any::<u16>(), 0..40),
        ) {
            let keys = Vec::from_iter(keys.iter().map(|key| key % flags.len() as u16));
            let expected = BooleanBuffer::from_iter(keys.iter().map(|key| flags[usize::from(*key)] == Some(true)));
            let results = Encoded::dictionary(Arc::new(BooleanArray::from(flags)), keys.into());
            prop_assert_eq!(true_rows(&results).unwrap(), expected);
        }
    }
}
