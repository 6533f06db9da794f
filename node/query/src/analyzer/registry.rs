//! The functions that SQL can call: ours, which `functions.txt` describes, and DataFusion's. Also our counterparts of
//! names from other databases, which `counterparts.txt` lists.

use std::collections::BTreeMap;

use datafusion::execution::SessionState;
use datafusion::logical_expr::Documentation;

use crate::functions::{self, Function, frame};

/// Each line has a name, a kind, a topic, an example and a description.
const OURS: &str = include_str!("registry/functions.txt");
/// Each line has names, and how to write the same here.
const COUNTERPARTS: &str = include_str!("registry/counterparts.txt");
const SEPARATOR: &str = " :: ";
/// DataFusion has them, but a call is refused.
const REFUSED: [&str; 2] = ["file_row_index", "input_file_name"];

#[derive(Default)]
pub struct Entry {
    pub name: String,
    /// `scalar`, `aggregate`, `window` or `table`.
    pub kind: &'static str,
    pub topic: &'static str,
    pub aliases: Vec<String>,
    pub example: Option<&'static str>,
    pub description: Option<&'static str>,
}

/// Sorted by name.
pub fn entries(session: &SessionState) -> Vec<Entry> {
    let mut entries = BTreeMap::new();
    let mut add = |name: &str, kind, aliases: &[String], documentation: Option<&Documentation>| {
        let topic = topic(name, kind, documentation);
        let entry = Entry { name: name.to_owned(), kind, topic, aliases: aliases.to_vec(), ..Entry::default() };
        entries.insert((name.to_owned(), kind), entry);
    };
    for it in session.scalar_functions().values().filter(|it| !it.inner().is::<Function>()) {
        add(it.name(), "scalar", it.aliases(), it.documentation());
    }
    for it in session.aggregate_functions().values().filter(|it| functions::aggregates().all(|own| own != **it)) {
        add(it.name(), "aggregate", it.aliases(), None);
    }
    for it in session.window_functions().values().filter(|it| **it != frame::function()) {
        add(it.name(), "window", it.aliases(), None);
    }
    entries.retain(|(name, _), _| !name.starts_with('_') && !REFUSED.contains(&name.as_str()));
    for line in OURS.lines() {
        let [names, kind, topic, example, description] = Vec::from_iter(line.split(SEPARATOR))[..] else { continue };
        let mut names = names.split(' ').map(str::to_owned);
        let name = names.next().unwrap_or_default();
        let entry = entries.entry((name.clone(), kind)).or_default();
        entry.aliases.extend(names);
        (entry.name, entry.kind, entry.topic) = (name, kind, topic);
        (entry.example, entry.description) = (Some(example), Some(description));
    }
    entries.into_values().collect()
}

fn topic(name: &str, kind: &str, documentation: Option<&Documentation>) -> &'static str {
    match (kind, documentation.and_then(|it| it.doc_section.label.split(' ').next())) {
        ("aggregate", _) => "Aggregates",
        ("window", _) => "Windows",
        _ if name.starts_with("json") => "JSON",
        (_, Some("Math")) => "Numbers",
        (_, Some("String" | "Binary" | "Regular" | "Hashing")) => "Text",
        (_, Some("Time")) => "Time",
        (_, Some("Array" | "Struct" | "Map")) => "Arrays and structs",
        _ => "Other",
    }
}

/// How to write what `name`, in lower case, means in ClickHouse, BigQuery or their like.
pub fn counterpart(name: &str) -> Option<&'static str> {
    let mut lines = COUNTERPARTS.lines().filter_map(|line| line.split_once(SEPARATOR));
    lines.find(|(names, _)| names.split(' ').any(|known| known.eq_ignore_ascii_case(name))).map(|(_, ours)| ours)
}

pub fn is_foreign(name: &str) -> bool {
    counterpart(name).is_some()
}
