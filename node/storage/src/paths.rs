//! Every object's name. Names hold ids only, so nothing a user wrote reaches a path.

use eddyline_catalog::{FileId, TableId};

use crate::wos::LogId;

pub const MARKER: &str = "eddyline.json";
pub const PROBE: &str = "eddyline.probe";
pub const WOS: &str = "wos";
pub const ROS: &str = "ros";

pub fn parquet(table: TableId, file: FileId) -> String {
    format!("{ROS}/{table}/{file}.parquet")
}

pub fn index(table: TableId, file: FileId) -> String {
    format!("{ROS}/{table}/{file}.index")
}

/// One entry, in a bucket.
pub fn entry(log: LogId, number: u64) -> String {
    format!("{WOS}/{}/{}/{number:020}.entry", log.table, log.streamlet)
}

/// The entries of one fragment, in a directory.
pub fn fragment(log: LogId, first_entry: u64) -> String {
    format!("{WOS}/{}{first_entry}.log", fragment_prefix(log))
}

pub fn fragment_prefix(log: LogId) -> String {
    format!("{}-{}-", log.table, log.streamlet)
}
