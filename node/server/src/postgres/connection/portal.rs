//! Describes and executes portals. One that returns rows can be executed bit by bit.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, ErrorCode, Result, sqlstate};
use eddyline_formats::postgres::{CopyFormat, Layout, PgType, Scalar};
use eddyline_service::{Action, Parameter, Piece, QueryId, Request};
use pgwire::messages::PgWireFrontendMessage as Message;
use pgwire::messages::copy::{CopyData, CopyDone, CopyInResponse, CopyOutResponse};
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};
use tokio::time::Instant;

use super::{Connection, Fault};
use crate::metrics::METRICS;
use crate::postgres::allowance::Held;
use crate::postgres::rows::{Chunk, Column, Encoding, description};
use crate::postgres::running::{Event, OPERATION, Running};
use crate::postgres::statement::Statement;
use crate::postgres::wire::{CHANGED_RESULT, Received, violation};

pub struct Portal {
    statement: Arc<Statement>,
    parameters: Vec<Parameter>,
    format_codes: Vec<i16>,
    progress: Progress,
    columns: Vec<Column>,
    _held: Vec<Held>,
}

enum Progress {
    Ready,
    Running(Box<Run>),
    Ended,
}

struct Run {
    running: Running,
    /// When `statement_timeout` ends the statement.
    deadline: Option<Instant>,
    has_timed_out: bool,
    chunk: Chunk,
    /// How many rows of `chunk` have been sent.
    sent: usize,
}

impl Portal {
    pub fn new(statement: Arc<Statement>, parameters: Vec<Parameter>, format_codes: Vec<i16>, held: Vec<Held>) -> Self {
        Self { statement, parameters, format_codes, progress: Progress::Ready, columns: Vec::new(), _held: held }
    }

    pub fn returns_rows(&self) -> bool {
        matches!(self.statement.piece, Some(Piece { action: Action::Query, .. }))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.progress, Progress::Ended)
    }
}

/// The fields of the message that begins a COPY, in either direction.
fn copy_formats(format: &CopyFormat, columns: usize) -> (i8, i16, Vec<i16>) {
    let is_binary = format.layout == Layout::Binary;
    (is_binary.into(), columns as i16, vec![is_binary.into(); columns])
}

impl Connection {
    fn start(
        &self,
        piece: &Piece,
        parameters: Vec<Parameter>,
        codes: &[i16],
        only_describes: bool,
    ) -> Result<Box<Run>> {
        let (service, session) = (self.front.service.clone(), self.state.session().clone());
        let caller = service.authenticate(self.token.as_deref());
        let caller =
            caller.map_err(|_| Error::new(ErrorCode::Unauthenticated, "the session's token has been revoked"))?;
        let encoding = match &piece.action {
            Action::Query => Some(Encoding::Rows(codes.to_vec())),
            Action::CopyOut(format) => Some(Encoding::Copy(format.clone())),
            _ => None,
        };
        let deadline = session.time_limit("statement_timeout").map(|limit| Instant::now() + limit);
        let query = QueryRequest { settings: session.settings.clone(), ..piece.text.as_str().into() };
        let request = Request { query, parameters, session, copy_input: None, only_describes };
        let (id, copies) = (QueryId::in_session(self.id), matches!(piece.action, Action::CopyIn));
        let running = Running::start(service, caller, id, request, encoding, copies);
        Ok(Run { running, deadline, has_timed_out: false, chunk: Chunk::default(), sent: 0 }.into())
    }

    /// Waits for the statement, and meanwhile watches the client and the clock.
    async fn next_event(&mut self, run: &mut Run) -> Result<Event, Fault> {
        let outcome = loop {
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(run.deadline.unwrap_or_else(Instant::now)), if run.deadline.is_some() => {
                    // The statement ends itself, so that a commit is not cut short. It may not have begun yet.
                    _ = self.front.service.cancel(self.id).await;
                    (run.deadline, run.has_timed_out) = (Some(Instant::now() + Duration::from_secs(1)), true);
                }
                outcome = run.running.next() => break outcome,
                error = self.wire.closed() => return Err(error.into()),
            }
        };
        let code = match &outcome {
            Ok(Event::Done(_)) => "ok",
            Ok(_) => return Ok(outcome?),
            Err(error) => error.code.name(),
        };
        METRICS.requests.with_label_values(&[OPERATION, code]).inc();
        outcome.map_err(|error| {
            if error.code.http_status() == 500 {
                tracing::error!(operation = OPERATION, %error, "a request failed");
            }
            let is_timeout = run.has_timed_out && error.code == ErrorCode::QueryKilled;
            if is_timeout {
                Error::sql(sqlstate::CANCELED, "the statement ran for over statement_timeout")
            } else {
                error
            }
            .into()
        })
    }

    /// Tells the types of the parameters and of the result, without running the statement.
    pub(super) async fn describe_statement(&mut self, statement: Arc<Statement>) -> Result<(), Fault> {
        let mut columns = None;
        if let Some(piece @ Piece { action: Action::Query | Action::Change { .. } | Action::DefineWithRows, .. }) =
            &statement.piece
        {
            let parameters = statement.types.iter().map(|ty| Parameter { ty: ty.clone(), value: None }).collect();
            let mut run = self.start(piece, parameters, &[], true)?;
            loop {
                match self.next_event(&mut run).await? {
                    Event::Columns(found) => columns = Some(found),
                    Event::Done(_) => break,
                    _ => {}
                }
            }
        }
        // A parameter that nothing gives a type takes text, and is then read like a literal.
        let oids = statement.types.iter().map(|ty| ty.get().copied().unwrap_or(Scalar::Text.into()).oid());
        self.wire.send(ParameterDescription::new(oids.collect()))?;
        _ = statement.described.set(columns.iter().flatten().map(|column| column.ty.oid()).collect());
        Ok(match columns {
            Some(columns) => self.wire.send(description(&columns)),
            None => self.wire.send(NoData::new()),
        }?)
    }

    /// A query is started for this, since clients go on to execute it.
    pub(super) async fn describe_portal(&mut self, portal: &mut Portal) -> Result<(), Fault> {
        if !portal.returns_rows() {
            return Ok(self.wire.send(NoData::new())?);
        }
        if let (Progress::Ready, Some(piece)) = (&portal.progress, &portal.statement.clone().piece) {
            portal.progress = Progress::Running(self.open(portal, piece).await?);
        }
        Ok(self.wire.send(description(&portal.columns))?)
    }

    /// Starts a statement that has a result, and waits for its columns.
    async fn open(&mut self, portal: &mut Portal, piece: &Piece) -> Result<Box<Run>, Fault> {
        let _timer = METRICS.request_seconds.with_label_values(&[OPERATION]).start_timer();
        let mut run = self.start(piece, std::mem::take(&mut portal.parameters), &portal.format_codes, false)?;
        let Event::Columns(columns) = self.next_event(&mut run).await? else {
            return Err(Error::internal("a result has no columns").into());
        };
        let oids = Vec::from_iter(columns.iter().map(|column| PgType::oid(column.ty)));
        if portal.returns_rows() && portal.statement.described.get().is_some_and(|described| *described != oids) {
            return Err(Error::sql(sqlstate::NOT_SUPPORTED, CHANGED_RESULT).into());
        }
        portal.columns = columns;
        Ok(run)
    }

    pub(super) async fn execute(&mut self, portal: &mut Portal, max_rows: Option<usize>) -> Result<(), Fault> {
        let statement = portal.statement.clone();
        let Some(piece) = &statement.piece else { return Ok(self.wire.send(EmptyQueryResponse::new())?) };
        let tag = match (&piece.action, std::mem::replace(&mut portal.progress, Progress::Ended)) {
            (Action::Query, Progress::Ended) => "SELECT 0".to_owned(),
            (_, Progress::Ended) => return Err(violation("the portal has already been executed").into()),
            (Action::Control(control), _) => self.control(control)?.to_owned(),
            (Action::Query, progress) => {
                let mut run =
                    if let Progress::Running(run) = progress { run } else { self.open(portal, piece).await? };
                let Some(rows) = self.send_rows(&mut run, max_rows.unwrap_or(usize::MAX)).await? else {
                    // The time until the client asks for more is not the statement's.
                    run.deadline = None;
                    portal.progress = Progress::Running(run);
                    return Ok(self.wire.send(PortalSuspended::new())?);
                };
                format!("SELECT {rows}")
            }
            (Action::CopyOut(format), _) => {
                let mut run = self.open(portal, piece).await?;
                format!("COPY {}", self.copy_out(&mut run, format, &portal.columns).await?)
            }
            (Action::CopyIn, _) => format!("COPY {}", self.write(portal, piece).await?),
            (Action::Change { tag }, _) => format!("{tag} {}", self.write(portal, piece).await?),
            (Action::DefineWithRows, _) => format!("SELECT {}", self.write(portal, piece).await?),
            (Action::Define { tag }, _) => self.write(portal, piece).await.map(|_| tag.clone())?,
        };
        Ok(self.wire.send(CommandComplete::new(tag))?)
    }

    /// Sends up to `max_rows`. Returns how many it sent if those were the last, and otherwise `None`.
    async fn send_rows(&mut self, run: &mut Run, max_rows: usize) -> Result<Option<usize>, Fault> {
        let mut rows = 0;
        while rows < max_rows {
            let Chunk { bytes, ends } = &run.chunk;
            let count = (ends.len() - run.sent).min(max_rows - rows);
            if count > 0 {
                let start = run.sent.checked_sub(1).map_or(0, |last| ends[last]);
                self.wire.send_encoded(&bytes[start..ends[run.sent + count - 1]]).await?;
                (run.sent, rows) = (run.sent + count, rows + count);
            } else if let Event::Rows(chunk) = self.next_event(run).await? {
                (run.chunk, run.sent) = (chunk, 0);
            } else {
                return Ok(Some(rows));
            }
        }
        Ok(None)
    }

    async fn copy_out(&mut self, run: &mut Run, format: &CopyFormat, columns: &[Column]) -> Result<usize, Fault> {
        let (overall, count, each) = copy_formats(format, columns.len());
        self.wire.send(CopyOutResponse::new(overall, count, each))?;
        let rows = self.send_rows(run, usize::MAX).await?.unwrap_or_default();
        let mut end = Vec::new();
        if rows == 0 {
            format.write_header(columns.iter().map(|column| column.name.as_str()), &mut end);
        }
        end.extend(format.trailer());
        if !end.is_empty() {
            self.wire.send(CopyData::new(end.into()))?;
        }
        self.wire.send(CopyDone::new())?;
        Ok(rows)
    }

    /// Runs a statement that changes something, and returns the number of its rows.
    async fn write(&mut self, portal: &mut Portal, piece: &Piece) -> Result<u64, Fault> {
        self.state.check_may_write()?;
        let _timer = METRICS.request_seconds.with_label_values(&[OPERATION]).start_timer();
        let mut run = self.start(piece, std::mem::take(&mut portal.parameters), &[], false)?;
        loop {
            match self.next_event(&mut run).await {
                Ok(Event::Done(rows)) => {
                    self.state.writes +=
                        u64::from(rows > 0 || matches!(piece.action, Action::Define { .. } | Action::DefineWithRows));
                    return Ok(rows);
                }
                Ok(Event::WantsData(format, columns)) => self.copy_in(&run, &format, columns).await?,
                Ok(_) => {}
                Err(Fault::Statement(error)) if error.code == ErrorCode::Unavailable => {
                    // It may have been stored, so a ROLLBACK must not claim to have undone it.
                    self.state.writes += u64::from(self.state.is_in_block());
                    return Err(error.into());
                }
                Err(fault) => return Err(fault),
            }
        }
    }

    /// Passes the client's data on, until that ends or the statement does.
    async fn copy_in(&mut self, run: &Run, format: &CopyFormat, columns: usize) -> Result<(), Fault> {
        let (overall, count, each) = copy_formats(format, columns);
        self.wire.send(CopyInResponse::new(overall, count, each))?;
        self.wire.flush().await?;
        loop {
            let received = tokio::select! {
                received = self.wire.receive() => received?,
                () = run.running.data.closed() => return Ok(()),
                () = tokio::time::sleep_until(run.deadline.unwrap_or_else(Instant::now)), if run.deadline.is_some() => {
                    return Ok(());
                }
            };
            let data = match received {
                Received::CopyData(data) => Ok(Some(data)),
                Received::Message(Message::Flush(_) | Message::Sync(_)) => continue,
                Received::Message(Message::CopyDone(_)) => Ok(None),
                Received::Message(Message::CopyFail(fail)) => {
                    Err(Error::sql(sqlstate::CANCELED, format!("the client gave up the COPY: {}", fail.message)))
                }
                _ => Err(violation("a COPY takes only its data until that ends")),
            };
            let is_last = !matches!(data, Ok(Some(_)));
            if run.running.data.send(data).await.is_err() || is_last {
                return Ok(());
            }
        }
    }
}
