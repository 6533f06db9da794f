//! Text indexes: an inverted index for each row group. Its *dictionary* maps a token's hash to the token's *postings*,
//! the list of rows that contain the token. The dictionary is split into shards by hash, and long postings are split
//! into blocks, so that a search reads only the shards and blocks that it needs.

use arrow::array::{Array, AsArray};
use eddyline_api::Result;
use futures::future::{BoxFuture, try_join_all};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::records::{Extent, IndexWriter, SecondaryIndex};
use crate::Column;
use crate::index::tokens::{self, UNICODE_VERSION};
use crate::ros::{FileReader, Selection};

const SHARD_TOKENS: usize = 256;
const INLINE_ROWS: usize = 16;
const BLOCK_ROWS: usize = 512;

/// One shard of the dictionary: token hashes in ascending order, each with its postings.
type Shard = Vec<(u64, Postings)>;

#[derive(Clone, Serialize, Deserialize)]
enum Postings {
    Inline(Deltas),
    /// For each block, its last row and the extent of its `Deltas`.
    Blocks(Vec<(u32, Extent)>),
}

/// Ascending row numbers, delta-encoded. The first delta is from 0.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Deltas(Vec<u32>);

impl Deltas {
    fn of(rows: &[u32]) -> Self {
        Self(rows.iter().zip([0].iter().chain(rows)).map(|(row, before)| row - before).collect())
    }

    fn rows(&self) -> impl Iterator<Item = u32> {
        self.0.iter().scan(0, |row, delta| {
            *row += delta;
            Some(*row)
        })
    }
}

/// Writes the text index for one column of a row group, and returns the extents of its shards.
pub(crate) fn write(texts: &dyn Array, index: &mut IndexWriter) -> Result<Vec<Extent>> {
    // Each occurrence is packed as `hash << 24 | row`: a hash has 40 bits, which leaves 24 for the row.
    let mut occurrences = Vec::new();
    for (text, row) in texts.as_string::<i32>().iter().zip(0..) {
        tokens::for_each(text.unwrap_or_default(), |token| occurrences.push(tokens::hash(token) << 24 | row));
    }
    occurrences.sort_unstable();
    occurrences.dedup();
    let by_token = || occurrences.chunk_by(|left, right| left >> 24 == right >> 24);
    let count = by_token().count().div_ceil(SHARD_TOKENS).max(1);
    let (mut tokens, mut shards) = (by_token().peekable(), Vec::new());
    for number in 0..count {
        let mut shard = Shard::new();
        while let Some(token) = tokens.next_if(|token| shard_of(token[0] >> 24, count) == number) {
            let rows: Vec<_> = token.iter().map(|occurrence| *occurrence as u32 & 0xFF_FFFF).collect();
            let block = |rows: &[u32]| Ok((rows[rows.len() - 1], index.add(&Deltas::of(rows))?));
            let postings = match rows.len() <= INLINE_ROWS {
                true => Postings::Inline(Deltas::of(&rows)),
                false => Postings::Blocks(rows.chunks(BLOCK_ROWS).map(block).collect::<Result<_>>()?),
            };
            shard.push((token[0] >> 24, postings));
        }
        shards.push(index.add(&shard)?);
    }
    Ok(shards)
}

fn shard_of(hash: u64, shards: usize) -> usize {
    ((u128::from(hash) * shards as u128) >> 40) as usize
}

const CONCURRENT_LOOKUPS: usize = 3;

/// A condition on the tokens of a row's texts.
#[derive(Debug)]
pub enum Words {
    Token { column: u32, hash: u64 },
    All(Vec<Words>),
    Any(Vec<Words>),
}

impl Words {
    pub fn token(column: &Column, token: &str) -> Self {
        Self::Token { column: column.id, hash: tokens::hash(token) }
    }
}

/// [`Words`], looked up in one row group's dictionaries.
enum Found {
    Postings(Postings),
    /// With no parts, this stands for a column that the file has no index of.
    All(Vec<Found>),
    Any(Vec<Found>),
}

impl Found {
    /// A measure of how many rows it leaves.
    fn blocks(&self) -> usize {
        match self {
            Self::Postings(Postings::Inline(_)) => 0,
            Self::Postings(Postings::Blocks(blocks)) => blocks.len(),
            Self::All(parts) => parts.iter().map(Self::blocks).min().unwrap_or(usize::MAX),
            Self::Any(parts) => parts.iter().map(Self::blocks).fold(0, usize::saturating_add),
        }
    }
}

impl FileReader {
    pub(crate) fn text_index(&self, column: u32) -> Option<Extent> {
        self.secondary_indexes().iter().find_map(|secondary_index| match secondary_index {
            SecondaryIndex::Text { column: id, unicode_version: UNICODE_VERSION, shards } if *id == column => {
                Some(*shards)
            }
            _ => None,
        })
    }

    /// Narrows `rows` to those that may match `words`. The rarest tokens are applied first. If `lazily` is set, a block
    /// of a token's row list is decoded only if its range covers a row that is still a candidate.
    pub async fn rows_with_words(
        &self,
        row_group: usize,
        rows: Selection,
        words: &Words,
        lazily: bool,
    ) -> Result<Selection> {
        let left = self.narrow(&self.look_up(row_group, words).await?, rows.to_bitmap(), lazily).await?;
        Ok(Selection::of_rows(left.iter().map(|row| row as usize)))
    }

    fn look_up<'a>(&'a self, row_group: usize, words: &'a Words) -> BoxFuture<'a, Result<Found>> {
        let each = move |parts: &'a [Words]| try_join_all(parts.iter().map(move |part| self.look_up(row_group, part)));
        Box::pin(async move {
            let (column, hash) = match words {
                Words::Token { column, hash } => (*column, hash),
                Words::All(parts) => {
                    // After a rare word, testing its few rows costs less than looking further words up.
                    let mut found: Vec<Found> = Vec::new();
                    for some in parts.chunks(CONCURRENT_LOOKUPS) {
                        if found.iter().all(|found| found.blocks() > 0) {
                            found.extend(each(some).await?);
                        }
                    }
                    return Ok(Found::All(found));
                }
                Words::Any(parts) => return each(parts).await.map(Found::Any),
            };
            let Some(index) = self.text_index(column) else { return Ok(Found::All(Vec::new())) };
            let shards = &self.section::<Vec<Vec<Extent>>>(index).await?[row_group];
            let shard = self.section::<Shard>(shards[shard_of(*hash, shards.len())]).await?;
            let found = shard.binary_search_by_key(hash, |(hash, _)| *hash).map(|position| shard[position].1.clone());
            Ok(Found::Postings(found.unwrap_or(Postings::Inline(Deltas::default()))))
        })
    }

    fn narrow<'a>(
        &'a self,
        found: &'a Found,
        mut rows: RoaringBitmap,
        lazily: bool,
    ) -> BoxFuture<'a, Result<RoaringBitmap>> {
        Box::pin(async move {
            match found {
                Found::Postings(postings) => Ok(self.decode(postings, lazily.then_some(&rows)).await? & rows),
                Found::Any(parts) => {
                    let each = try_join_all(parts.iter().map(|part| self.narrow(part, rows.clone(), lazily))).await?;
                    Ok(each.into_iter().fold(RoaringBitmap::new(), |any, rows| any | rows))
                }
                Found::All(parts) => {
                    let mut parts = Vec::from_iter(parts);
                    parts.sort_by_cached_key(|part| part.blocks());
                    for part in parts {
                        rows = self.narrow(part, rows, lazily).await?;
                    }
                    Ok(rows)
                }
            }
        })
    }

    /// Decodes the list of rows that contain one token. If `wanted` is given, decodes only the blocks whose row range
    /// contains a wanted row.
    async fn decode(&self, postings: &Postings, wanted: Option<&RoaringBitmap>) -> Result<RoaringBitmap> {
        let blocks = match postings {
            Postings::Inline(rows) => return Ok(rows.rows().collect()),
            Postings::Blocks(blocks) => blocks,
        };
        let starts = std::iter::once(0).chain(blocks.iter().map(|(last, _)| last + 1));
        let needed = starts
            .zip(blocks)
            .filter(|(first, (last, _))| wanted.is_none_or(|wanted| wanted.range_cardinality(*first..=*last) > 0));
        let blocks = try_join_all(needed.map(|(_, (_, block))| self.section::<Deltas>(*block))).await?;
        Ok(blocks.iter().flat_map(|block| block.rows()).collect())
    }

    pub(crate) async fn verify_text_index(&self, index: Extent) -> Result<()> {
        for shard in self.section::<Vec<Vec<Extent>>>(index).await?.iter().flatten() {
            for (_, postings) in self.section::<Shard>(*shard).await?.iter() {
                self.decode(postings, None).await?;
            }
        }
        Ok(())
    }
}
