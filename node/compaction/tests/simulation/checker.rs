//! Judges what reads return by what writers were told. It knows nothing of how rows are stored.

use std::collections::BTreeMap;

use parking_lot::Mutex;

pub const LOST: &str = "is lost";
pub const DOUBLED: &str = "is doubled";

/// A batch's number, and a row's number within it.
pub type Row = (u64, u64);

/// What the writer of a batch knows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    /// No flush or commit has been asked for it.
    Hidden,
    /// The request that makes it visible has been sent, and has had no clear answer.
    Unknown,
    Acknowledged,
    Refused,
}

/// How far the DELETE of a batch has come.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Removal {
    NotAsked,
    Asked,
    /// It was acknowledged, or a read has shown it.
    Done,
}

/// Rows that become visible together. A stream's next batch leaves `Hidden` only once this one is acknowledged, so a
/// read that passes holds a prefix of each stream.
struct Batch {
    rows: u64,
    fate: Fate,
    was_read: bool,
    removal: Removal,
}

#[derive(Default)]
pub struct Checker(Mutex<State>);

#[derive(Default)]
struct State {
    batches: Vec<Batch>,
    events: BTreeMap<&'static str, u64>,
    first_finding: Option<String>,
}

/// What a read owes to those that ended before it began.
pub struct Due {
    /// It must hold these batches, unless their DELETE has been asked for by its end.
    stored: Vec<u64>,
    deleted: Vec<u64>,
}

impl Checker {
    pub fn new_batch(&self, rows: u64, fate: Fate) -> u64 {
        let batches = &mut self.0.lock().batches;
        batches.push(Batch { rows, fate, was_read: false, removal: Removal::NotAsked });
        batches.len() as u64 - 1
    }

    pub fn set_fate(&self, batch: u64, fate: Fate) {
        self.0.lock().batches[batch as usize].fate = fate;
    }

    /// The batches that are acknowledged, and that nobody has tried to delete.
    pub fn live_batches(&self) -> Vec<u64> {
        self.0.lock().numbers(|batch| batch.fate == Fate::Acknowledged && batch.removal == Removal::NotAsked)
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

    /// Call this before the read begins.
    pub fn due(&self) -> Due {
        let state = self.0.lock();
        Due {
            stored: state.numbers(|batch| batch.fate == Fate::Acknowledged || batch.was_read),
            deleted: state.numbers(|batch| batch.removal == Removal::Done),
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
        if let Some(pair) = rows.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("batch {} {DOUBLED}", pair[0].0));
        }
        for rows in rows.chunk_by(|row, next| row.0 == next.0) {
            let (number, batch) = (rows[0].0, &mut self.batches[rows[0].0 as usize]);
            if matches!(batch.fate, Fate::Hidden | Fate::Refused) {
                return Err(format!("batch {number} is visible, though it is {:?}", batch.fate));
            }
            if !rows.iter().map(|row| row.1).eq(0..batch.rows) {
                return Err(format!("batch {number} has {} of its {} rows", rows.len(), batch.rows));
            }
            batch.was_read = true;
        }
        let is_held = |number: u64| rows.binary_search(&(number, 0)).is_ok();
        for number in due.stored.iter().filter(|number| !is_held(**number)) {
            let batch = &mut self.batches[*number as usize];
            if batch.removal == Removal::NotAsked {
                return Err(format!("batch {number} {LOST}"));
            }
            batch.removal = Removal::Done;
        }
        let revived = due.deleted.iter().find(|number| is_held(**number));
        revived.map_or(Ok(()), |number| Err(format!("batch {number} is visible after its DELETE")))
    }
}
