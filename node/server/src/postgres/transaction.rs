//! A session's variables, and its transaction block.
//!
//! Drivers open a block by themselves, so blocks are accepted. But each statement commits alone. A block therefore
//! survives an error, and rolling back a write fails, saying that the write stays.

use std::sync::Arc;

use eddyline_api::{Error, Result, sqlstate};
use eddyline_service::Session;

pub const NOT_ROLLED_BACK: &str = "nothing was rolled back";
const MAX_SAVEPOINTS: usize = 100;
const READ_ONLY: &str = "transaction_read_only";

#[derive(Clone)]
struct Variables {
    current: Arc<Session>,
    /// Without those of `SET LOCAL`.
    lasting: Arc<Session>,
}

/// The start of the block, or a savepoint in it.
struct Mark {
    name: Option<String>,
    variables: Variables,
    writes: u64,
}

pub struct State {
    /// As the client connected, which is what `RESET` returns to.
    initial: Arc<Session>,
    variables: Variables,
    /// Empty outside a block.
    marks: Vec<Mark>,
    /// How many statements have changed something.
    pub writes: u64,
}

impl State {
    pub fn new(session: Session) -> Self {
        let initial = Arc::new(session);
        let variables = Variables { current: initial.clone(), lasting: initial.clone() };
        Self { initial, variables, marks: Vec::new(), writes: 0 }
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.variables.current
    }

    pub fn is_in_block(&self) -> bool {
        !self.marks.is_empty()
    }

    pub fn check_may_write(&self) -> Result<()> {
        match self.session().variable(if self.is_in_block() { READ_ONLY } else { "default_transaction_read_only" }) {
            "on" => Err(Error::sql(sqlstate::READ_ONLY_TRANSACTION, "the transaction is read-only")),
            _ => Ok(()),
        }
    }

    /// A `value` of `None` is the one that the session began with.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let changed = |session: &Session| {
            let mut session = session.clone();
            if let Some(value) = value { session.set(name, value) } else { session.reset(name, &self.initial) }?;
            Result::<_>::Ok(Arc::new(session))
        };
        let Variables { current, lasting } = &self.variables;
        let (current, lasting) = (changed(current)?, if is_local { lasting.clone() } else { changed(lasting)? });
        if self.is_in_block() || !is_local {
            self.variables = Variables { current, lasting };
        }
        Ok(())
    }

    pub fn reset_all(&mut self) {
        self.variables = Variables { current: self.initial.clone(), lasting: self.initial.clone() };
    }

    pub fn begin(&mut self, read_only: Option<bool>) -> Result<()> {
        if self.is_in_block() {
            return Ok(());
        }
        self.mark(None);
        let read_only = read_only.unwrap_or(self.session().variable("default_transaction_read_only") == "on");
        self.set(READ_ONLY, Some(&read_only.to_string()), true)
    }

    pub fn commit(&mut self) {
        self.marks.clear();
        self.variables.current = self.variables.lasting.clone();
    }

    /// Ends the block even if it fails.
    pub fn roll_back(&mut self) -> Result<()> {
        let outcome = if self.is_in_block() { self.return_to(0) } else { Ok(()) };
        self.marks.clear();
        outcome
    }

    pub fn savepoint(&mut self, name: &str) -> Result<()> {
        match self.marks.len() {
            0 => return Err(Error::sql(sqlstate::INVALID_TRANSACTION_STATE, "a savepoint needs BEGIN first")),
            1..=MAX_SAVEPOINTS => self.mark(Some(name.to_owned())),
            _ => return Err(Error::too_large("the number of savepoints", MAX_SAVEPOINTS as u64, "release some")),
        }
        Ok(())
    }

    pub fn release(&mut self, name: &str) -> Result<()> {
        self.position(name).map(|position| self.marks.truncate(position))
    }

    pub fn roll_back_to(&mut self, name: &str) -> Result<()> {
        self.return_to(self.position(name)?)
    }

    fn mark(&mut self, name: Option<String>) {
        self.marks.push(Mark { name, variables: self.variables.clone(), writes: self.writes });
    }

    fn position(&self, name: &str) -> Result<usize> {
        let position = self.marks.iter().rposition(|mark| mark.name.as_deref() == Some(name));
        position.ok_or_else(|| Error::sql(sqlstate::UNDEFINED_SAVEPOINT, format!("there is no savepoint {name:?}")))
    }

    fn return_to(&mut self, position: usize) -> Result<()> {
        self.marks.truncate(position + 1);
        self.variables = self.marks[position].variables.clone();
        match self.writes - self.marks[position].writes {
            0 => Ok(()),
            writes => Err(Error::sql(sqlstate::NOT_SUPPORTED, format!("{NOT_ROLLED_BACK}: {}", stays(writes)))),
        }
    }
}

/// Says that this many writes stay.
pub fn stays(writes: u64) -> String {
    let earlier =
        if writes == 1 { "1 earlier write stays".to_owned() } else { format!("{writes} earlier writes stay") };
    format!("each statement commits alone in Eddyline, so {earlier}")
}
