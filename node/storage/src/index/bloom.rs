//! Bloom indexes: one Bloom filter per granule.
//!
//! The filters of a row group's 32 granules are bit-sliced: bit `g` of every 32-bit word belongs to granule `g`, so one
//! lookup tests them all. The words are split into *shards*, and looking up a value reads only one shard.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, downcast_integer};
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, TimestampMicrosecondType};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::zone::with_integer_type;
use crate::ros::{GRANULE_ROWS, Granules};

/// Each granule's Bloom filter gets at least this many bits per distinct value, which gives about 1 false positive in
/// 1,000. The name says words because each bit of a filter is in its own 32-bit word, shared with the other granules.
const WORDS_PER_VALUE: usize = 15;
const HASH_FUNCTIONS: u64 = 8;
const MAX_SHARD_WORDS: usize = 1_024;

/// One piece of a row group's Bloom filters, as little-endian 32-bit words. Looking up a value reads only one shard.
#[derive(Serialize, Deserialize)]
pub struct Shard(Vec<[u8; 4]>);

/// The hashes of the values to look up.
#[derive(Debug)]
pub struct Probes(Vec<u64>);

/// The distinct hashes of the non-NULL values. An integer has the same hash in every integer type, so the index stays
/// valid when a column is widened.
fn hashes(values: &dyn Array) -> Vec<u64> {
    let hash = |bytes: &[u8]| XxHash64::oneshot(0, bytes);
    let integer = |value: i128| hash(&value.to_le_bytes());
    macro_rules! integers {
        ($type:ty) => {
            values.as_primitive::<$type>().iter().flatten().map(|value| integer(value.into())).collect()
        };
    }
    let mut hashes: Vec<u64> = with_integer_type! {
        values.data_type(), integers,
        DataType::Boolean => values.as_boolean().iter().flatten().map(|flag| integer(flag.into())).collect(),
        DataType::Utf8 => values.as_string::<i32>().iter().flatten().map(|text| hash(text.as_bytes())).collect(),
        DataType::Binary => values.as_binary::<i32>().iter().flatten().map(hash).collect(),
        _ => Vec::new(),
    };
    hashes.sort_unstable();
    hashes.dedup();
    hashes
}

fn shard_of(hash: u64, shards: usize) -> usize {
    (hash % shards as u64) as usize
}

fn words_of(hash: u64, words: usize) -> impl Iterator<Item = usize> {
    (1..=HASH_FUNCTIONS).map(move |seed| (XxHash64::oneshot(seed, &hash.to_le_bytes()) % words as u64) as usize)
}

impl Probes {
    /// `values` must have the type of the column.
    pub fn new(values: &dyn Array) -> Self {
        Self(hashes(values))
    }

    pub(crate) fn by_shard(&self, shards: usize) -> BTreeMap<usize, Vec<u64>> {
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        self.0.iter().for_each(|hash| by_shard.entry(shard_of(*hash, shards)).or_default().push(*hash));
        by_shard
    }
}

impl Shard {
    /// Builds the shards for one column of a row group.
    pub fn all_of(values: &dyn Array) -> Vec<Self> {
        let granules: Vec<_> =
            Granules::ranges(values.len()).map(|rows| hashes(&values.slice(rows.start, rows.len()))).collect();
        let all_words = WORDS_PER_VALUE * granules.iter().map(Vec::len).max().unwrap_or(GRANULE_ROWS).max(1);
        let count = all_words.div_ceil(MAX_SHARD_WORDS);
        let mut shards = vec![vec![0_u32; all_words.div_ceil(count)]; count];
        for (granule, hashes) in granules.into_iter().enumerate() {
            for hash in hashes {
                let words = &mut shards[shard_of(hash, count)];
                words_of(hash, words.len()).for_each(|word| words[word] |= 1 << granule);
            }
        }
        shards.into_iter().map(|words| Self(words.into_iter().map(u32::to_le_bytes).collect())).collect()
    }

    pub fn granules_with(&self, hashes: &[u64]) -> Granules {
        let with = |hash: &u64| {
            words_of(*hash, self.0.len()).fold(u32::MAX, |all, word| all & u32::from_le_bytes(self.0[word]))
        };
        Granules(hashes.iter().map(with).fold(0, |any, granules| any | granules))
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int32Array, Int64Array};

    use super::*;

    #[test]
    fn a_value_is_found_in_its_granule_and_seldom_elsewhere_even_when_widened() {
        let shards = Shard::all_of(&Int32Array::from_iter_values(0..32 * GRANULE_ROWS as i32));
        let mut false_granules = 0;
        for value in (0..32 * GRANULE_ROWS).step_by(61) {
            let (shard, hashes) =
                Probes::new(&Int64Array::from(vec![value as i64])).by_shard(shards.len()).pop_first().unwrap();
            let found = shards[shard].granules_with(&hashes);
            assert!(found.contains(value / GRANULE_ROWS));
            false_granules += found.0.count_ones() - 1;
        }
        assert!(false_granules < 100, "{false_granules} of about 33,000");
    }
}
