//! What each setting made of a table's scans, for EXPLAIN and for the metrics.

use parking_lot::Mutex;

use crate::metrics::METRICS;

#[derive(Default)]
pub struct Notes(Mutex<Vec<Note>>);

struct Note {
    setting: &'static str,
    reason: &'static str,
    detail: String,
}

impl Notes {
    /// `reason` is a metric's label.
    pub fn add(&self, setting: &'static str, reason: &'static str, detail: impl ToString) {
        self.0.lock().push(Note { setting, reason, detail: detail.to_string() });
    }

    pub fn add_once(&self, setting: &'static str, reason: &'static str, detail: String) {
        if !self.0.lock().iter().any(|note| (note.setting, note.reason, &note.detail) == (setting, reason, &detail)) {
            self.add(setting, reason, detail);
        }
    }

    /// For a switch that is `used` on the things that `uses` names, if it is on and there are any.
    pub fn add_switch(&self, setting: &'static str, is_on: bool, uses: &[impl AsRef<str>]) {
        let reason = match (is_on, uses.is_empty()) {
            (false, _) => "disabled",
            (true, true) => "not_applicable",
            (true, false) => "used",
        };
        self.add(setting, reason, uses.iter().filter(|_| is_on).map(AsRef::as_ref).collect::<Vec<_>>().join(", "));
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Note { setting, reason, detail }: &Note| match detail.is_empty() {
            true => format!("{setting}: {reason}"),
            false => format!("{setting}: {reason} ({detail})"),
        };
        self.0.lock().iter().map(line).collect()
    }

    pub fn count(&self) {
        for note in self.0.lock().iter() {
            METRICS.scan_decisions.with_label_values(&[note.setting, note.reason]).inc();
        }
    }
}
