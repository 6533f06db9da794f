//! The paths of all objects in the store. Paths contain only ids, so no user input ever reaches one.

use eddyline_catalog::{FileId, Object, Streamlet, StreamletId, TableId};

pub const MARKER: &str = "eddyline.json";
pub const PROBE: &str = "eddyline.probe";
pub const WOS: &str = "wos";
pub const ROS: &str = "ros";
pub const JOURNAL: &str = "journal";
/// The folders that hold data.
pub const FOLDERS: [&str; 3] = [WOS, ROS, JOURNAL];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogId {
    pub table: TableId,
    pub streamlet: StreamletId,
}

impl From<&Streamlet> for LogId {
    fn from(streamlet: &Streamlet) -> Self {
        Self { table: streamlet.table, streamlet: streamlet.id }
    }
}

/// The Parquet file or log entry that the object at `path` belongs to. `None` for other objects, such as the marker or
/// a fragment's file in a directory store.
pub fn object(path: &str) -> Option<Object> {
    let (stem, _) = path.split_once('.')?;
    match stem.split('/').collect::<Vec<_>>()[..] {
        [ROS, _, file] => Some(Object::File(FileId(file.parse().ok()?))),
        [WOS, _, streamlet, number] => Some(Object::Entry(StreamletId(streamlet.parse().ok()?), number.parse().ok()?)),
        _ => None,
    }
}

/// The table that the object at `path` belongs to.
pub fn table(path: &str) -> Option<TableId> {
    let mut parts = path.split(['/', '-']);
    parts.next().filter(|folder| [WOS, ROS].contains(folder))?;
    parts.next()?.parse().ok().map(TableId)
}

pub fn parquet(table: TableId, file: FileId) -> String {
    format!("{ROS}/{table}/{file}.parquet")
}

pub fn index(table: TableId, file: FileId) -> String {
    format!("{ROS}/{table}/{file}.index")
}

/// The object that holds one log entry in a bucket.
pub fn entry(log: LogId, number: u64) -> String {
    format!("{WOS}/{}/{}/{number:020}.entry", log.table, log.streamlet)
}

/// The file that holds one fragment's entries in a directory.
pub fn fragment(log: LogId, first_entry: u64) -> String {
    format!("{WOS}/{}{first_entry}.log", fragment_prefix(log))
}

pub fn fragment_prefix(log: LogId) -> String {
    format!("{}-{}-", log.table, log.streamlet)
}
