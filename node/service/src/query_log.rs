//! The query log: this node's running and recent queries, for `system.queries`.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use chrono::{DateTime, Utc};
use eddyline_api::{Error, ErrorCode};
use eddyline_memory::Tracker;
use eddyline_query::Attempt;
use eddyline_storage::Meter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::access::Caller;

const RECENT_QUERIES: usize = 1_000;
const MAX_TEXT_BYTES: usize = 4 << 10;

/// Identifies a query in the whole cluster. The id is made before the query runs, so that the client can be told it at
/// once.
#[derive(Debug, Clone, Copy)]
pub struct QueryId(Uuid);

impl QueryId {
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    /// A new id that starts with `session`, by which [`Service::cancel`](crate::Service::cancel) finds the query.
    pub fn in_session(session: u64) -> Self {
        Self(Uuid::from_u64_pair(session, Uuid::new_v4().as_u64_pair().1))
    }

    pub(crate) fn is_of_session(id: &str, session: u64) -> bool {
        Uuid::try_parse(id).is_ok_and(|id| id.as_u64_pair().0 == session)
    }
}

impl fmt::Display for QueryId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A row of `system.queries`. Nodes of different releases send these records to each other, so the serialized format
/// must stay compatible.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueryRecord {
    pub id: Option<String>,
    pub node: String,
    pub caller: Option<String>,
    /// The tables that the caller's token was limited to. This field decides who may see the row, and is not a column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller_tables: Option<Vec<String>>,
    pub sql: Option<String>,
    pub state: String,
    pub started_at: Option<DateTime<Utc>>,
    pub elapsed_ms: f64,
    pub rows_read: u64,
    pub bytes_read: u64,
    pub store_requests: u64,
    pub peak_memory_bytes: Option<u64>,
    pub error: Option<String>,
}

#[derive(Default)]
pub struct QueryLog(Mutex<State>);

#[derive(Default)]
struct State {
    last_id: u64,
    running: BTreeMap<u64, Running>,
    recent: VecDeque<QueryRecord>,
}

struct Running {
    record: QueryRecord,
    started: Instant,
    meter: Arc<Meter>,
    tracker: Arc<Tracker>,
}

impl Running {
    fn so_far(&self) -> QueryRecord {
        QueryRecord {
            elapsed_ms: self.started.elapsed().as_micros() as f64 / 1_000.0,
            rows_read: self.meter.rows(),
            bytes_read: self.meter.bytes(),
            store_requests: self.meter.requests(),
            peak_memory_bytes: Some(self.tracker.peak()),
            ..self.record.clone()
        }
    }
}

/// A handle on a running query's log record. Dropping it without calling `end` records the query as cancelled.
pub struct QueryLogEntry {
    log: Arc<QueryLog>,
    id: u64,
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

impl QueryLog {
    pub fn begin(self: &Arc<Self>, caller: &Caller, id: QueryId, sql: &str, attempt: &Attempt) -> QueryLogEntry {
        let (meter, tracker) = (attempt.meter.clone(), attempt.tracker.clone());
        let record = QueryRecord {
            id: Some(id.to_string()),
            caller: caller.name().map(str::to_owned),
            caller_tables: caller.tables().map(<[_]>::to_vec),
            sql: Some(shortened(sql)),
            started_at: Some(Utc::now()),
            state: "running".into(),
            ..QueryRecord::default()
        };
        let mut state = self.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.running.insert(id, Running { record, started: Instant::now(), meter, tracker });
        QueryLogEntry { log: self.clone(), id }
    }

    /// Cancels the query with this id, and returns whether it was running.
    pub fn kill(&self, id: &str) -> bool {
        let state = self.0.lock();
        let found = state.running.values().find(|running| running.record.id.as_deref() == Some(id));
        found
            .inspect(|running| running.tracker.cancel(Error::new(ErrorCode::QueryKilled, "the query was killed")))
            .is_some()
    }

    /// The ids of the queries that are running.
    pub fn running(&self) -> Vec<String> {
        self.0.lock().running.values().filter_map(|running| running.record.id.clone()).collect()
    }

    /// The recent and running queries. Their `node` field is left empty.
    pub fn records(&self) -> Vec<QueryRecord> {
        let state = self.0.lock();
        state.recent.iter().cloned().chain(state.running.values().map(Running::so_far)).collect()
    }
}

impl QueryLogEntry {
    pub fn end(self, error: Option<&Error>) {
        let outcome = match error {
            Some(error) if error.code == ErrorCode::QueryKilled => "cancelled",
            Some(_) => "failed",
            None => "finished",
        };
        self.record(outcome, error.map(|error| shortened(&error.message)));
    }

    fn record(&self, outcome: &str, error: Option<String>) {
        let mut state = self.log.0.lock();
        let Some(running) = state.running.remove(&self.id) else { return };
        if state.recent.len() == RECENT_QUERIES {
            state.recent.pop_front();
        }
        state.recent.push_back(QueryRecord { state: outcome.into(), error, ..running.so_far() });
    }
}

impl Drop for QueryLogEntry {
    fn drop(&mut self) {
        self.record("cancelled", None);
    }
}
