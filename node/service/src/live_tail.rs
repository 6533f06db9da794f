//! Live tails: the rows of a table that become visible from now on.
//!
//! A tail polls the table's snapshot like any reader, so appends know nothing of it, and it can lag without a gap.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::wire::ReadRequest;
use eddyline_api::{Error, ErrorCode, Result, Rights};
use eddyline_query::{Attempt, Engine, Prepared, Session};
use eddyline_table::{Follower, Seen, Snapshot};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::Service;
use crate::access::Caller;
use crate::queries::ResultSink;
use crate::table_access::CallersTables;

pub(crate) const MAX_TAILS: usize = 32;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a tail waits out a passing fault.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct LiveTail {
    service: Arc<Service>,
    caller: Caller,
    table: String,
    request: ReadRequest,
    follower: Follower,
    _permit: OwnedSemaphorePermit,
}

impl Service {
    /// Starts a tail, which has the matching rows that become visible after this returns.
    pub async fn open_tail(self: &Arc<Self>, caller: &Caller, table: &str, filter: Option<String>) -> Result<LiveTail> {
        caller.check(Rights::Read, Some(table))?;
        let _permit = self.tail_permits.clone().try_acquire_owned().map_err(|_| {
            Error::new(ErrorCode::Overloaded, format!("the node serves {MAX_TAILS} tails already; retry"))
        })?;
        let (follower, snapshot, seen) = self.tables.follow(table).await?;
        let (service, caller, table) = (self.clone(), caller.clone(), table.to_owned());
        let request = ReadRequest { filter, ..ReadRequest::default() };
        let (attempt, tail) =
            (self.first_attempt(&caller)?, LiveTail { service, caller, table, request, follower, _permit });
        // Plan now, so that a wrong filter fails before the first row comes.
        let checked = attempt.tracker.clone().run(async move {
            tail.prepare(snapshot, seen, &attempt).await?;
            Ok(tail)
        });
        self.on_query_threads(checked).await
    }
}

impl LiveTail {
    /// Writes one result to `sink` each time that there are new rows. Returns only with an error, such as that the
    /// caller's token was revoked or that the node stops.
    pub async fn run(mut self, mut sink: impl ResultSink) -> Result<()> {
        let service = self.service.clone();
        let running = async move {
            loop {
                let (snapshot, seen) = self.wait_for_rows().await?;
                let (attempt, session) = (self.service.first_attempt(&self.caller)?, Session::default());
                let tables = CallersTables::new(&self.service, &self.caller, &session, "");
                let preparing = self.prepare(snapshot, seen, &attempt);
                attempt.tracker.clone().run(self.service.run(preparing, &tables, &attempt.tracker, &mut sink)).await?;
            }
        };
        service.on_query_threads(running).await
    }

    async fn wait_for_rows(&mut self) -> Result<(Snapshot, Arc<Seen>)> {
        let mut last_answer = Instant::now();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if self.service.is_stopping() {
                return Err(Error::unavailable("the node is shutting down; open the tail again"));
            }
            self.caller = self.service.authenticate_again(&self.caller)?;
            self.caller.check(Rights::Read, Some(&self.table))?;
            match self.service.tables.advance(&mut self.follower).await {
                Ok(Some(news)) => return Ok(news),
                Ok(None) => last_answer = Instant::now(),
                Err(error) if error.is_retryable() && last_answer.elapsed() < PATIENCE => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn prepare(&self, snapshot: Snapshot, seen: Arc<Seen>, attempt: &Attempt) -> Result<Prepared> {
        let read =
            Engine::define_read(&self.request, &snapshot, chrono::Utc::now().timestamp_millis().cast_unsigned())?;
        self.service.engine.prepare_new_rows(&read, snapshot, seen, attempt).await
    }
}
