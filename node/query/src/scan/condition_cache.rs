//! The granules in which a condition has matched nothing. Files never change, so that stays true.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::logical_expr::Expr;
use eddyline_catalog::{FileId, TableId};
use eddyline_storage::Layout;
use eddyline_storage::ros::Granules;
use quick_cache::sync::Cache;

use super::part::OpenFile;

const CONDITIONS: usize = 1_000;
/// A longer condition is not remembered.
const MAX_CONDITION_BYTES: usize = 4 << 10;
/// Each takes about 64 bytes.
const ROW_GROUPS: usize = 200_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConditionId(u64);

pub struct ConditionCache {
    /// By the table and its schema version, which give the names their types.
    ids: Cache<(TableId, u64, Vec<Expr>), ConditionId>,
    last_id: AtomicU64,
    /// Masked rows are not tested, so the key has the file's revision.
    empty: Cache<(ConditionId, FileId, u64, usize), Granules>,
}

impl Default for ConditionCache {
    fn default() -> Self {
        Self { ids: Cache::new(CONDITIONS), last_id: AtomicU64::new(0), empty: Cache::new(ROW_GROUPS) }
    }
}

impl ConditionCache {
    /// The conditions must depend on nothing but the row.
    pub(super) fn id(&self, layout: &Layout, conditions: &[Expr]) -> Option<ConditionId> {
        if conditions.iter().map(|condition| condition.to_string().len()).sum::<usize>() > MAX_CONDITION_BYTES {
            return None;
        }
        let new_id = || Result::<_, ()>::Ok(ConditionId(self.last_id.fetch_add(1, Relaxed)));
        self.ids.get_or_insert_with(&(layout.table, layout.schema_version, conditions.to_vec()), new_id).ok()
    }

    pub(super) fn may_match(&self, condition: ConditionId, file: &OpenFile, row_group: usize) -> Granules {
        Granules(!self.empty.get(&(condition, file.id, file.revision, row_group)).unwrap_or_default().0)
    }

    /// Every unmasked row of the `tested` granules was tested, and the matches lie in `matched`.
    pub(super) fn record(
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
