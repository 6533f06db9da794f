//! Answers the messages of one session, one after another. [`portal`] runs the statements.

mod portal;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use eddyline_api::{Error, Result, sqlstate};
use eddyline_service::{Control, split};
use pgwire::messages::PgWireFrontendMessage as Message;
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, ParseComplete, TARGET_TYPE_BYTE_STATEMENT};
use pgwire::messages::response::{EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use portal::Portal;
use tokio::sync::OwnedSemaphorePermit;

use super::Front;
use super::allowance::Allowance;
use super::startup::Started;
use super::statement::Statement;
use super::transaction::{NOT_ROLLED_BACK, State, stays};
use super::wire::{Received, Wire, violation, without_nul};

/// A portal that has begun to run holds one of the node's permits for queries.
const MAX_PORTALS: usize = 8;
/// The variables whose values clients are told, at the start and whenever they change.
const REPORTED: [&str; 12] = [
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "application_name",
    "client_encoding",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "is_superuser",
    "server_encoding",
    "server_version",
    "standard_conforming_strings",
];

enum Fault {
    /// The client gets this error, and the session goes on.
    Statement(Error),
    Connection(io::Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Statement(error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Connection(error)
    }
}

pub struct Connection {
    front: Arc<Front>,
    wire: Wire,
    allowance: Allowance,
    /// Checked for each statement, so that revoking it takes effect.
    token: Option<String>,
    id: u64,
    state: State,
    /// By name. The unnamed statement and portal have the empty one.
    statements: HashMap<String, Arc<Statement>>,
    portals: HashMap<String, Portal>,
    reported: HashMap<&'static str, String>,
    /// `State::writes` when the client was last told that the session is ready.
    writes_when_ready: u64,
    /// After an error in the extended protocol, all is skipped up to the next `Sync`.
    is_skipping: bool,
    _permit: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(front: Arc<Front>, Started { wire, allowance, token, session, id, permit }: Started) -> Self {
        Self {
            front,
            wire,
            allowance,
            token,
            id,
            state: State::new(session),
            statements: HashMap::new(),
            portals: HashMap::new(),
            reported: HashMap::new(),
            writes_when_ready: 0,
            is_skipping: false,
            _permit: permit,
        }
    }

    pub async fn run(mut self) -> io::Result<()> {
        let Some(last_words) = self.serve().await.or_else(|error| match error.kind() {
            io::ErrorKind::InvalidData => Ok(Some(violation(error))),
            _ => Err(error),
        })?
        else {
            return Ok(());
        };
        self.wire.send_error("FATAL", &last_words)?;
        self.wire.flush().await
    }

    /// Returns why the server ends the session, or `None` if the client does.
    async fn serve(&mut self) -> io::Result<Option<Error>> {
        self.ready().await?;
        loop {
            let idle_limit = self.state.session().time_limit("idle_in_transaction_session_timeout");
            let idle_limit = idle_limit.filter(|_| self.state.is_in_block());
            let received = tokio::select! {
                biased;
                received = self.wire.receive() => received?,
                () = self.front.closing.cancelled() => {
                    return Ok(Some(Error::sql(sqlstate::SHUTDOWN, "the node is shutting down; connect again")));
                }
                () = tokio::time::sleep(idle_limit.unwrap_or_default()), if idle_limit.is_some() => {
                    let fault = "the session was idle for over idle_in_transaction_session_timeout";
                    return Ok(Some(Error::sql(sqlstate::INVALID_TRANSACTION_STATE, fault)));
                }
            };
            let is_simple = matches!(received, Received::Message(Message::Query(_)) | Received::Refused(b'Q', _));
            let outcome = match received {
                Received::Message(Message::Terminate(_)) => return Ok(None),
                Received::Message(Message::Sync(_)) => {
                    self.ready().await?;
                    continue;
                }
                // The client may still be sending the data of a COPY that has failed.
                Received::CopyData(_) | Received::Message(Message::CopyDone(_) | Message::CopyFail(_)) => continue,
                _ if self.is_skipping => continue,
                Received::Refused(_, error) => Err(error.into()),
                Received::Message(message) => self.answer(message).await,
            };
            match outcome {
                Ok(()) => self.wire.send_encoded(&[]).await?,
                Err(Fault::Connection(error)) => return Err(error),
                Err(Fault::Statement(error)) => self.fail(error).await?,
            }
            if is_simple {
                self.ready().await?;
            }
        }
    }

    async fn fail(&mut self, mut error: Error) -> io::Result<()> {
        // PostgreSQL would undo the statements that were sent together with this one.
        if let writes @ 1.. = self.state.writes - self.writes_when_ready
            && !error.message.starts_with(NOT_ROLLED_BACK)
        {
            error.message = format!("{} ({})", error.message, stays(writes));
        }
        self.is_skipping = true;
        self.wire.send_error("ERROR", &error)?;
        self.wire.flush().await
    }

    async fn ready(&mut self) -> io::Result<()> {
        for name in REPORTED {
            let value = self.state.session().variable(name);
            if self.reported.get(name).is_none_or(|known| known != value) {
                self.wire.send(ParameterStatus::new(name.to_owned(), without_nul(value)))?;
                self.reported.insert(name, value.to_owned());
            }
        }
        (self.is_skipping, self.writes_when_ready) = (false, self.state.writes);
        let status = if self.state.is_in_block() { TransactionStatus::Transaction } else { TransactionStatus::Idle };
        self.portals.retain(|_, _| status == TransactionStatus::Transaction);
        self.wire.send(ReadyForQuery::new(status))?;
        self.wire.flush().await
    }

    async fn answer(&mut self, message: Message) -> Result<(), Fault> {
        match message {
            Message::Query(query) => self.simple_query(&query.query).await?,
            Message::Parse(parse) => {
                let name = parse.name.unwrap_or_default();
                if !name.is_empty() && self.statements.contains_key(&name) {
                    let fault = format!("there is already a prepared statement {name:?}");
                    return Err(Error::sql(sqlstate::DUPLICATE_STATEMENT, fault).into());
                }
                self.statements.remove(&name);
                let statement = Statement::prepare(&name, &parse.query, &parse.type_oids, &self.allowance)?;
                self.statements.insert(name, statement.into());
                self.wire.send(ParseComplete::new())?;
            }
            Message::Bind(bind) => {
                self.bind(bind).map_err(Fault::from).and_then(|()| Ok(self.wire.send(BindComplete::new())?))?
            }
            Message::Describe(describe) if describe.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                self.describe_statement(self.statement(describe.name)?).await?;
            }
            Message::Describe(describe) => {
                let (name, mut portal) = self.take_portal(describe.name)?;
                self.describe_portal(&mut portal).await?;
                self.portals.insert(name, portal);
            }
            Message::Execute(execute) => {
                let (name, mut portal) = self.take_portal(execute.name)?;
                self.execute(&mut portal, usize::try_from(execute.max_rows).ok().filter(|rows| *rows > 0)).await?;
                self.portals.insert(name, portal);
            }
            Message::Close(close) => {
                let name = close.name.unwrap_or_default();
                match close.target_type {
                    TARGET_TYPE_BYTE_STATEMENT => drop(self.statements.remove(&name)),
                    _ => drop(self.portals.remove(&name)),
                }
                self.wire.send(CloseComplete::new())?;
            }
            Message::Flush(_) => self.wire.flush().await?,
            _ => return Err(violation("a session does not take this message").into()),
        }
        Ok(())
    }

    async fn simple_query(&mut self, text: &str) -> Result<(), Fault> {
        self.portals.remove("");
        let _held = self.allowance.hold(text.len())?;
        let pieces = split(text)?;
        if pieces.is_empty() {
            self.wire.send(EmptyQueryResponse::new())?;
        }
        for piece in pieces {
            let mut portal = Portal::new(Statement::simple(piece).into(), Vec::new(), Vec::new(), Vec::new());
            if portal.returns_rows() {
                self.describe_portal(&mut portal).await?;
            }
            self.execute(&mut portal, None).await?;
        }
        Ok(())
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let (name, statement) = (bind.portal_name.unwrap_or_default(), self.statement(bind.statement_name)?);
        self.portals.remove(&name);
        if self.portals.len() >= MAX_PORTALS {
            self.portals.retain(|_, portal| !portal.has_ended());
        }
        if self.portals.len() >= MAX_PORTALS {
            return Err(Error::too_large("the number of open results", MAX_PORTALS as u64, "read or close some first"));
        }
        let (parameters, mut held) = statement.bind(&bind.parameters, &bind.parameter_format_codes, &self.allowance)?;
        held.push(self.allowance.hold(name.len() + size_of_val(&bind.result_column_format_codes[..]))?);
        self.portals.insert(name, Portal::new(statement, parameters, bind.result_column_format_codes, held));
        Ok(())
    }

    fn statement(&self, name: Option<String>) -> Result<Arc<Statement>> {
        let name = name.unwrap_or_default();
        let missing = || Error::sql(sqlstate::UNDEFINED_STATEMENT, format!("there is no prepared statement {name:?}"));
        self.statements.get(&name).cloned().ok_or_else(missing)
    }

    /// A portal that fails is not put back.
    fn take_portal(&mut self, name: Option<String>) -> Result<(String, Portal)> {
        let name = name.unwrap_or_default();
        let missing = || Error::sql(sqlstate::UNDEFINED_PORTAL, format!("there is no portal {name:?}"));
        self.portals.remove_entry(&name).ok_or_else(missing)
    }

    /// Returns the statement's tag.
    fn control(&mut self, control: &Control) -> Result<&'static str> {
        if matches!(control, Control::Commit | Control::Rollback | Control::DiscardAll) {
            self.portals.clear();
        }
        let state = &mut self.state;
        match control {
            Control::Begin { read_only } => state.begin(*read_only).map(|()| "BEGIN"),
            Control::Commit => {
                state.commit();
                Ok("COMMIT")
            }
            Control::Rollback => state.roll_back().map(|()| "ROLLBACK"),
            Control::Savepoint(name) => state.savepoint(name).map(|()| "SAVEPOINT"),
            Control::Release(name) => state.release(name).map(|()| "RELEASE"),
            Control::RollbackTo(name) => state.roll_back_to(name).map(|()| "ROLLBACK"),
            Control::Set { name, value, is_local } => state.set(name, value.as_deref(), *is_local).map(|()| "SET"),
            Control::Reset(name) => state.set(name, None, false).map(|()| "RESET"),
            Control::ResetAll => {
                state.reset_all();
                Ok("RESET")
            }
            Control::Deallocate(Some(name)) => {
                self.statement(Some(name.clone()))?;
                self.statements.remove(name);
                Ok("DEALLOCATE")
            }
            Control::Deallocate(None) => {
                self.statements.retain(|name, _| name.is_empty());
                Ok("DEALLOCATE ALL")
            }
            Control::DiscardAll => {
                state.reset_all();
                self.statements.clear();
                Ok("DISCARD ALL")
            }
            Control::Nothing { tag } => Ok(tag),
        }
    }
}
