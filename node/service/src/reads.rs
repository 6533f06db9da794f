//! Bulk reads. A *read* pins a snapshot of a table and splits it into *parts*. Any server can serve any part.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::wire::{ReadInfo, ReadRequest};
use eddyline_api::{Error, ErrorCode, Result, Rights};
use eddyline_catalog::{Purpose, TextCipher};
use eddyline_query::{Engine, Session};
use eddyline_storage::Meter;
use eddyline_table::Snapshot;

use crate::Service;
use crate::access::Caller;
use crate::queries::ResultSink;
use crate::query_log::QueryId;
use crate::table_access::CallersTables;

const LIFETIME: Duration = Duration::from_secs(6 * 3_600);

impl Service {
    pub async fn open_read(self: &Arc<Self>, caller: &Caller, table: &str, request: ReadRequest) -> Result<ReadInfo> {
        caller.check(Rights::Read, Some(table))?;
        // Protects the snapshot from garbage collection until the read is recorded in the catalog.
        let _pin = self.membership.pin();
        let opened_at = self.catalog.now().await?;
        let snapshot = self.tables.snapshot(table, &Meter::default()).await?;
        let (service, attempt) = (self.clone(), self.first_attempt(caller)?);
        // Plan part 0 now, so that an invalid request fails here instead of in every part.
        let checked = self.on_query_threads(attempt.tracker.clone().run(async move {
            let read = Engine::define_read(&request, &snapshot, opened_at)?;
            service.engine.prepare_part(&read, snapshot, 0, 0, &attempt).await?;
            Ok(read)
        }));
        let mut read = checked.await?;
        if let Some(key) = self.storage.keys.text_key(&read.state.table).await? {
            read = read.encrypted(&key)?;
        }
        let expires_at = opened_at + LIFETIME.as_millis() as u64;
        let id = self.catalog.open_read(&read, expires_at).await?;
        let expires_at = chrono::DateTime::from_timestamp_millis(expires_at.cast_signed()).unwrap_or_default();
        Ok(ReadInfo {
            id,
            parts: read.parts,
            expires_at: expires_at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true),
        })
    }

    /// Writes one part's rows to `sink`, skipping the first `offset` rows. A part's rows always come in the same order,
    /// so a client can resume an interrupted download.
    pub async fn read_part<S: ResultSink>(
        self: &Arc<Self>,
        caller: &Caller,
        query: QueryId,
        (table, id): (&str, &str),
        part: u64,
        offset: u64,
        mut sink: S,
    ) -> Result<S> {
        caller.check(Rights::Read, Some(table))?;
        let pin = self.membership.pin();
        let read = self.catalog.read(&*self.tables.get(table).await?, checked_id(id)?).await?;
        let mut read =
            read.ok_or_else(|| Error::new(ErrorCode::ReadExpired, "the read has expired or was closed; open another"))?;
        if let Some(key) = self.storage.keys.text_key(&read.state.table).await? {
            read.sql = key.decrypt(Purpose::Read, &read.sql)?;
        }
        let (service, attempt) = (self.clone(), self.first_attempt(caller)?);
        let logged =
            self.query_log.begin(caller, query, &format!("/* part {part} of a read */ {}", read.sql), &attempt);
        let caller = caller.clone();
        let running = attempt.tracker.clone().run(async move {
            let preparing = service.engine.prepare_part(&read, Snapshot::of_read(&read, pin), part, offset, &attempt);
            let session = Session::default();
            let tables = CallersTables::new(&service, &caller, &session, &read.sql);
            let outcome = service.run(preparing, &tables, &attempt.tracker, &mut sink).await;
            logged.end(outcome.as_ref().err());
            outcome.map(|()| sink)
        });
        self.on_query_threads(running).await
    }

    /// Closes the read, which unpins its snapshot. Safe to repeat.
    pub async fn close_read(&self, caller: &Caller, table: &str, id: &str) -> Result<()> {
        caller.check(Rights::Read, Some(table))?;
        self.catalog.close_read(self.tables.get(table).await?.id, checked_id(id)?).await
    }
}

fn checked_id(id: &str) -> Result<&str> {
    let is_valid = id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if is_valid { Ok(id) } else { Err(Error::invalid_request("that is not the id of a read")) }
}
