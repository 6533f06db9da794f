//! Records how each setting affected a table's scans, for EXPLAIN and the metrics.

use parking_lot::Mutex;

use crate::metrics::METRICS;

#[derive(Default)]
pub struct Annotations(Mutex<Vec<Annotation>>);

struct Annotation {
    setting: &'static str,
    reason: &'static str,
    detail: String,
}

impl Annotations {
    /// `reason` becomes a metric label, so it must come from a small fixed set. `detail` appears only in EXPLAIN.
    pub fn add(&self, setting: &'static str, reason: &'static str, detail: impl ToString) {
        self.0.lock().push(Annotation { setting, reason, detail: detail.to_string() });
    }

    pub fn add_once(&self, setting: &'static str, reason: &'static str, detail: String) {
        if !self
            .0
            .lock()
            .iter()
            .any(|annotation| (annotation.setting, annotation.reason, &annotation.detail) == (setting, reason, &detail))
        {
            self.add(setting, reason, detail);
        }
    }

    /// Records an on/off setting. The reason is `disabled` if it is off, `not_applicable` if `uses` is empty, and
    /// otherwise `used`, with `uses` as the detail.
    pub fn add_switch(&self, setting: &'static str, is_on: bool, uses: &[impl AsRef<str>]) {
        let reason = match (is_on, uses.is_empty()) {
            (false, _) => "disabled",
            (true, true) => "not_applicable",
            (true, false) => "used",
        };
        self.add(setting, reason, uses.iter().filter(|_| is_on).map(AsRef::as_ref).collect::<Vec<_>>().join(", "));
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Annotation { setting, reason, detail }: &Annotation| match detail.is_empty() {
            true => format!("{setting}: {reason}"),
            false => format!("{setting}: {reason} ({detail})"),
        };
        self.0.lock().iter().map(line).collect()
    }

    /// Adds the annotations to `eddyline_scan_decisions_total`.
    pub fn count(&self) {
        for annotation in self.0.lock().iter() {
            METRICS.scan_decisions.with_label_values(&[annotation.setting, annotation.reason]).inc();
        }
    }
}
