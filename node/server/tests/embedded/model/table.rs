//! The model's table. It keeps every version of every key, and works a row out by applying them in order.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

/// Versions arrive out of order by up to this many rows.
const DISORDER: u64 = 200;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    ByArrival,
    ByVersion,
}

/// The values are `value` and `extra`. A patch has `None` for one that it leaves alone.
#[derive(Debug, Clone, Copy)]
enum Change {
    Upsert([Option<u64>; 2]),
    Patch([Option<Option<u64>>; 2]),
    Delete,
}

/// Each change with its `version`, by the order in which they apply.
type History = BTreeMap<u64, (u64, Change)>;

#[derive(Clone)]
pub struct Model {
    kind: Kind,
    /// Keyed by `(id, 0)` if the table has a primary key, and by `(id, version)` otherwise.
    keys: BTreeMap<(u64, u64), History>,
    appended: u64,
}

/// The version and the values of the row, unless it is deleted.
fn row_of(history: &History) -> Option<(u64, [Option<u64>; 2])> {
    history.values().fold(None, |row, (version, change)| match change {
        Change::Upsert(values) => Some((*version, *values)),
        Change::Patch(set) => Some((*version, [0, 1].map(|at| set[at].unwrap_or(row.and_then(|(_, old)| old[at]))))),
        Change::Delete => None,
    })
}

impl Model {
    pub fn new(kind: Kind) -> Self {
        Self { kind, keys: BTreeMap::new(), appended: 0 }
    }

    /// Records rows of every kind, and returns them as JSON. `extra` is the name of that column, unless it is dropped.
    pub fn new_rows(&mut self, random: &mut Rng, extra: Option<&str>) -> Value {
        let count = random.usize(1..30);
        let row = |_| {
            let values = [Some(random.u64(..100)), extra.map(|_| random.u64(..100))];
            let change = match if self.kind == Kind::Plain { 0 } else { random.u8(..10) } {
                0..=3 => Change::Upsert(values),
                4..=7 => Change::Patch(values.map(|value| random.bool().then(|| value.filter(|_| random.u8(..8) > 0)))),
                _ => Change::Delete,
            };
            self.add(random.u64(..60), random.u64(..DISORDER), change, extra)
        };
        (0..count).map(row).collect()
    }

    /// Like [`Self::new_rows`], but they are upserts that are newer than all rows so far.
    pub fn newest_whole_rows(&mut self, random: &mut Rng, extra: Option<&str>) -> Value {
        let row = |_| self.add(random.u64(..60), DISORDER, Change::Upsert([Some(random.u64(..100)), None]), extra);
        (0..10).map(row).collect()
    }

    fn add(&mut self, id: u64, lead: u64, change: Change, extra: Option<&str>) -> Value {
        self.appended += 1;
        let version = (self.appended + lead) * 100_000 + self.appended;
        let history = self.keys.entry((id, if self.kind == Kind::Plain { version } else { 0 })).or_default();
        history.insert(if self.kind == Kind::ByVersion { version } else { self.appended }, (version, change));
        let mut row = json!({"id": id, "version": version});
        let (word, set) = match change {
            Change::Upsert(values) => (None, values.map(Some)),
            Change::Patch(set) => (Some("patch"), set),
            Change::Delete => (Some("delete"), [None; 2]),
        };
        let values =
            [Some("value"), extra].into_iter().zip(set).filter_map(|(name, value)| Some((name?, json!(value?))));
        values.chain(word.map(|word| ("_change_type", json!(word)))).for_each(|(name, value)| row[name] = value);
        row
    }

    /// Passes the newest change and the `value` of each row with `value % modulus == 1` to `edit`, and counts them.
    fn change(&mut self, modulus: u64, edit: impl Fn(&mut Change, u64)) -> u64 {
        let edit = |history: &mut History| {
            let value = row_of(history)?.1[0].filter(|value| value % modulus == 1)?;
            edit(&mut history.last_entry()?.get_mut().1, value);
            Some(())
        };
        self.keys.values_mut().filter_map(edit).count() as u64
    }

    pub fn delete(&mut self, modulus: u64) -> u64 {
        self.change(modulus, |newest, _| *newest = Change::Delete)
    }

    pub fn update(&mut self, modulus: u64) -> u64 {
        self.change(modulus, |newest, value| match newest {
            Change::Upsert(values) => values[0] = Some(value + 3),
            Change::Patch(set) => set[0] = Some(Some(value + 3)),
            Change::Delete => unreachable!("a deleted row has no value"),
        })
    }

    pub fn truncate(&mut self) {
        self.keys.clear();
    }

    pub fn drop_extra(&mut self) {
        for (_, change) in self.keys.values_mut().flat_map(BTreeMap::values_mut) {
            match change {
                Change::Upsert(values) => values[1] = None,
                Change::Patch(set) => set[1] = None,
                Change::Delete => {}
            }
        }
    }

    /// The rows whose `value` is wanted, as `[id, version, value, extra]`.
    pub fn visible(&self, is_wanted: fn(Option<u64>) -> bool) -> Value {
        let rows = self.keys.iter().filter_map(|((id, _), history)| Some((id, row_of(history)?)));
        let rows = rows.filter(|(_, (_, [value, _]))| is_wanted(*value));
        rows.map(|(id, (version, [value, extra]))| json!([id, version, value, extra])).collect()
    }
}
