//! The oracle: checks each read against the replies that writers got. It knows nothing of how rows are stored. It
//! tracks *batches*: sets of rows that must become visible atomically.

use std::collections::BTreeMap;

use parking_lot::Mutex;

pub const LOST: &str = "is lost";
pub const DOUBLED: &str = "is doubled";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub batch: u64,
    /// The row's position in its batch.
    pub number: u64,
    /// How many times the batch has been updated.
    pub value: u64,
}

/// The state of a batch, as far as its writer knows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    /// No flush or commit has been requested for the batch.
    Hidden,
    /// The request that makes the batch visible has been sent, but has no definite reply.
    Unknown,
    Acknowledged,
    Refused,
}

/// The progress of a batch's DELETE or expiry.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Removal {
    NotAsked,
    Asked,
    /// The DELETE was acknowledged, or a read has shown the batch to be gone.
    Done,
    /// An UNDO of the DELETE has been sent, but has no definite reply.
    Undoing,
}

/// A set of rows that must become visible atomically. A writer makes each batch of a stream visible only after the
/// previous batch is acknowledged. So a read that passes the checks on every batch also has no gap in any stream.
struct Batch {
    rows: u64,
    fate: Fate,
    was_read: bool,
    needs_commit: bool,
    /// How many times an UNDO of its DELETE was sent.
    undos: u64,
    removal: Removal,
    /// The highest `Row::value` that an update has requested for this batch.
    asked_value: u64,
    /// The highest `Row::value` that is known to be stored for this batch.
    known_value: u64,
}

pub struct Checker(Mutex<State>);

#[derive(Default)]
struct State {
    batches: Vec<Batch>,
    events: BTreeMap<&'static str, u64>,
    first_finding: Option<String>,
    /// If the catalog can be lost, so can a commit, a DELETE or an UPDATE that was seen but never acknowledged.
    loses_catalog: bool,
}

/// What a read must reflect: the outcome of every operation that finished before the read began.
pub struct Due {
    /// The batches that the read must contain. A batch may still be missing if it can expire, or if its DELETE was
    /// requested before the read ended.
    stored: Vec<u64>,
    deleted: Vec<u64>,
    /// For each batch, the lowest value that the read may show.
    values: Vec<u64>,
    /// For each batch, its `undos`, less one that is still under way. Where that differs later, the read may have
    /// seen the batch before or after the UNDO.
    undos: Vec<u64>,
}

impl Checker {
    pub fn new(loses_catalog: bool) -> Self {
        Self(Mutex::new(State { loses_catalog, ..State::default() }))
    }

    /// Notes that a commit, and not a write to a log, is what makes the batch visible.
    pub fn begin_commit(&self, batch: u64) {
        let batch = &mut self.0.lock().batches[batch as usize];
        (batch.fate, batch.needs_commit) = (Fate::Unknown, true);
    }

    /// Call this before an UNDO of the batch's DELETE is sent.
    pub fn begin_undo(&self, batch: u64) {
        let batch = &mut self.0.lock().batches[batch as usize];
        (batch.removal, batch.undos) = (Removal::Undoing, batch.undos + 1);
    }

    pub fn acknowledge_undo(&self, batch: u64) {
        self.0.lock().batches[batch as usize].removal = Removal::NotAsked;
    }

    pub fn new_batch(&self, rows: u64, fate: Fate) -> u64 {
        let batches = &mut self.0.lock().batches;
        batches.push(Batch {
            rows,
            fate,
            was_read: false,
            needs_commit: false,
            undos: 0,
            removal: Removal::NotAsked,
            asked_value: 0,
            known_value: 0,
        });
        batches.len() as u64 - 1
    }

    pub fn set_fate(&self, batch: u64, fate: Fate) {
        self.0.lock().batches[batch as usize].fate = fate;
    }

    /// The acknowledged batches that are safe to edit. A batch is left out if its DELETE was requested, if it can
    /// expire, or if the outcome of its latest update is unknown.
    pub fn live_batches(&self) -> Vec<u64> {
        self.0.lock().numbers(|batch| {
            batch.fate == Fate::Acknowledged
                && batch.removal == Removal::NotAsked
                && batch.asked_value == batch.known_value
        })
    }

    /// Returns the batch's row count, and the new value for its rows.
    pub fn begin_update(&self, batch: u64) -> (u64, u64) {
        let batch = &mut self.0.lock().batches[batch as usize];
        batch.asked_value += 1;
        (batch.rows, batch.asked_value)
    }

    pub fn acknowledge_update(&self, batch: u64) {
        let batch = &mut self.0.lock().batches[batch as usize];
        batch.known_value = batch.asked_value;
    }

    pub fn begin_delete(&self, batch: u64) {
        self.0.lock().batches[batch as usize].removal = Removal::Asked;
    }

    pub fn acknowledge_delete(&self, batch: u64) {
        self.0.lock().batches[batch as usize].removal = Removal::Done;
    }

    pub fn count(&self, event: &'static str) {
        *self.0.lock().events.entry(event).or_default() += 1;
    }

    /// Captures what a read must reflect. Call this before the read begins.
    pub fn due(&self) -> Due {
        let state = self.0.lock();
        Due {
            stored: state.numbers(|batch| batch.fate == Fate::Acknowledged || batch.was_read),
            deleted: state.numbers(|batch| batch.removal == Removal::Done),
            values: state.batches.iter().map(|batch| batch.known_value).collect(),
            undos: state.batches.iter().map(|it| it.undos - u64::from(it.removal == Removal::Undoing)).collect(),
        }
    }

    pub fn check_read(&self, due: &Due, rows: Vec<Row>) {
        self.count("reads");
        let finding = self.0.lock().judge(due, rows);
        finding.unwrap_or_else(|finding| self.fail(finding));
    }

    pub fn fail(&self, finding: String) {
        self.0.lock().first_finding.get_or_insert(finding);
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.0.lock().first_finding.clone().map_or(Ok(()), Err)
    }

    pub fn events(&self) -> BTreeMap<&'static str, u64> {
        let state = self.0.lock();
        let mut events = state.events.clone();
        for batch in &state.batches {
            let event = match (batch.fate, batch.was_read) {
                (Fate::Hidden, _) => "discarded",
                (Fate::Unknown, true) => "unknown, stored",
                (Fate::Unknown, false) => "unknown, not stored",
                (Fate::Acknowledged, _) => "acknowledged",
                (Fate::Refused, _) => "refused",
            };
            *events.entry(event).or_default() += 1;
        }
        events
    }
}

impl State {
    fn numbers(&self, is_wanted: impl Fn(&Batch) -> bool) -> Vec<u64> {
        (0..).zip(&self.batches).filter(|(_, batch)| is_wanted(batch)).map(|(number, _)| number).collect()
    }

    fn judge(&mut self, due: &Due, mut rows: Vec<Row>) -> Result<(), String> {
        rows.sort_unstable();
        if let Some(pair) =
            rows.windows(2).find(|pair| (pair[0].batch, pair[0].number) == (pair[1].batch, pair[1].number))
        {
            return Err(format!("batch {} {DOUBLED}", pair[0].batch));
        }
        for rows in rows.chunk_by(|row, next| row.batch == next.batch) {
            let Row { batch: number, value, .. } = rows[0];
            let batch = &mut self.batches[number as usize];
            if matches!(batch.fate, Fate::Hidden | Fate::Refused) {
                return Err(format!("batch {number} is visible, though it is {:?}", batch.fate));
            }
            if !rows.iter().map(|row| row.number).eq(0..batch.rows) {
                return Err(format!("batch {number} has {} of its {} rows", rows.len(), batch.rows));
            }
            let allowed = due.values.get(number as usize).copied().unwrap_or(0)..=batch.asked_value;
            if !allowed.contains(&value) || rows.iter().any(|row| row.value != value) {
                return Err(format!("batch {number} should have one value in {allowed:?}, and has {rows:?}"));
            }
            if !self.loses_catalog {
                batch.known_value = batch.known_value.max(value);
            }
            batch.was_read |= !(self.loses_catalog && batch.needs_commit);
        }
        let is_held = |number: u64| rows.binary_search_by_key(&number, |row| row.batch).is_ok();
        for number in due.stored.iter().filter(|number| !is_held(**number)) {
            let batch = &mut self.batches[*number as usize];
            match batch.removal {
                _ if batch.undos != due.undos[*number as usize] => {}
                Removal::NotAsked => return Err(format!("batch {number} {LOST}")),
                _ if self.loses_catalog => {}
                _ => batch.removal = Removal::Done,
            }
        }
        let is_undone = |number: u64| self.batches[number as usize].undos != due.undos[number as usize];
        let revived = due.deleted.iter().find(|number| is_held(**number) && !is_undone(**number));
        revived.map_or(Ok(()), |number| Err(format!("batch {number} is visible after its DELETE")))
    }
}
