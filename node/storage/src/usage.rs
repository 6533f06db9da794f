//! Counts what this process does for each table. Most of its parts know a table only by id, so the counts wait here
//! until the service takes them and gives them names.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eddyline_catalog::TableId;
use parking_lot::RwLock;

const MAX_TABLES: usize = 10_000;
/// No table has this id. It gets the counts of those beyond `MAX_TABLES`.
const OTHER: TableId = TableId(0);

static PENDING: LazyLock<RwLock<HashMap<TableId, [AtomicU64; Usage::ALL.len()]>>> = LazyLock::new(RwLock::default);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Usage {
    AppendedRows,
    AppendedBytes,
    RejectedRows,
    Queries,
    QueryMicros,
    StoreRequests,
}

impl Usage {
    pub const ALL: [Self; 6] = [
        Self::AppendedRows,
        Self::AppendedBytes,
        Self::RejectedRows,
        Self::Queries,
        Self::QueryMicros,
        Self::StoreRequests,
    ];

    pub fn add(self, table: TableId, amount: u64) {
        if let Some(counts) = PENDING.read().get(&table) {
            counts[self as usize].fetch_add(amount, Relaxed);
            return;
        }
        let mut pending = PENDING.write();
        let table = if pending.len() < MAX_TABLES { table } else { OTHER };
        pending.entry(table).or_default()[self as usize].fetch_add(amount, Relaxed);
    }
}

/// The counts since the last call, each table's in the order of [`Usage::ALL`].
pub fn take() -> HashMap<TableId, [u64; Usage::ALL.len()]> {
    let pending = std::mem::take(&mut *PENDING.write());
    pending.into_iter().map(|(table, counts)| (table, counts.map(AtomicU64::into_inner))).collect()
}
