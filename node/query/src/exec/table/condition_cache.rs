//! Remembers the granules in which a filter matched no row, so that later queries can skip them. An entry never goes
//! stale: files are immutable, and the entry's key changes whenever the file's mask of removed rows changes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::logical_expr::Expr;
use eddyline_catalog::{FileId, TableId};
use eddyline_storage::ros::Granules;
use eddyline_storage::{Layout, SchemaKey};
use quick_cache::sync::Cache;

use super::part::OpenFile;

const CONDITIONS: usize = 1_000;
/// A condition whose text is longer than this is not cached.
const MAX_CONDITION_BYTES: usize = 4 << 10;
/// The most row groups to remember. Each entry takes about 64 bytes.
const ROW_GROUPS: usize = 200_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConditionId(u64);

pub struct ConditionCache {
    /// Keyed by `(table, schema version, conditions)`. The schema version fixes what the column names mean.
    ids: Cache<(TableId, SchemaKey, Vec<Expr>), ConditionId>,
    last_id: AtomicU64,
    /// The granules without a match, keyed by `(condition, file, file revision, row group)`. Masked rows are never
    /// tested, so a result is valid only for the mask that the file had then. The revision identifies that mask.
    empty: Cache<(ConditionId, FileId, u64, usize), Granules>,
}

impl Default for ConditionCache {
    fn default() -> Self {
        Self { ids: Cache::new(CONDITIONS), last_id: AtomicU64::new(0), empty: Cache::new(ROW_GROUPS) }
    }
}

impl ConditionCache {
    /// The cache's id for `conditions`, or `None` if they are too long to cache. The caller must not pass a volatile
    /// condition, such as one that calls `random()`.
    pub fn id(&self, layout: &Layout, conditions: &[Expr]) -> Option<ConditionId> {
        if conditions.iter().map(|condition| condition.to_string().len()).sum::<usize>() > MAX_CONDITION_BYTES {
            return None;
        }
        let new_id = || Result::<_, ()>::Ok(ConditionId(self.last_id.fetch_add(1, Relaxed)));
        self.ids.get_or_insert_with(&(layout.table, layout.schema_key(), conditions.to_vec()), new_id).ok()
    }

    pub fn may_match(&self, condition: ConditionId, file: &OpenFile, row_group: usize) -> Granules {
        Granules(!self.empty.get(&(condition, file.id, file.revision, row_group)).unwrap_or_default().0)
    }

    /// Records that `condition` matches no row in the granules that are in `tested` but not in `matched`. Each unmasked
    /// row in `tested` must have been either tested or ruled out by an index.
    pub fn record(
        &self,
        condition: ConditionId,
        file: &OpenFile,
        row_group: usize,
        tested: Granules,
        matched: Granules,
    ) {
        let (known, found) = (!self.may_match(condition, file, row_group).0, tested.0 & !matched.0);
        if found & !known != 0 {
            self.empty.insert((condition, file.id, file.revision, row_group), Granules(known | found));
        }
    }
}
