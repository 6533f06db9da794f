//! Detects a load that would duplicate rows of an earlier load. For example, a file was loaded, has grown since, and is
//! now loaded again in full.
//!
//! A load stores a *trace* of each file in its stream's checkpoint: a digest of the file's path, and a digest of its
//! first rows. The second digest is taken of decoded rows rather than of the file's bytes, because compressed data and
//! footers change when a file grows.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use arrow::array::{Array, RecordBatch};
use eddyline_api::TableSpec;
use eddyline_api::wire::StreamInfo;
use eddyline_formats::encode::JsonEncoder;

use super::input::{Files, digest};
use crate::cli::printable;

const COMPARED_ROWS: usize = 10;
const DIGEST_DIGITS: usize = 14;
/// The most files whose digests fit in a checkpoint.
const MAX_TRACES: usize = 32;
/// The `path_digest` of a pipe, which has no path.
const NO_PATH: &str = "-";

/// The digests of one file's path and first rows.
pub struct FilePrefix {
    name: PathBuf,
    path_digest: String,
    /// `row_digests[n]` is the digest of the file's rows `0..=n` together.
    row_digests: Vec<String>,
}

impl FilePrefix {
    /// The digest that represents the file's first rows in the checkpoint. It covers the sampled rows except the last,
    /// which may be incomplete if the file is still being written. If the file has only one row, it covers that row.
    fn rows_digest(&self) -> &str {
        &self.row_digests[self.row_digests.len().saturating_sub(2)]
    }
}

/// The `FilePrefix` of each file that has any rows.
pub fn beginnings(input: &Files, spec: &TableSpec) -> Result<Vec<FilePrefix>> {
    let mut beginnings = Vec::new();
    for (name, batches) in input.first_rows(spec, COMPARED_ROWS + 1) {
        let row_digests = row_digests(&batches)?;
        if !row_digests.is_empty() {
            beginnings.push(FilePrefix { name: name.to_owned(), path_digest: path_digest(name), row_digests });
        }
    }
    Ok(beginnings)
}

/// The checkpoint text: `fingerprint`, then `path_digest:rows_digest` for each of the first `MAX_TRACES` files,
/// separated by spaces.
pub fn checkpoint(fingerprint: &str, files: &[FilePrefix]) -> String {
    let mut words = vec![fingerprint.to_owned()];
    for file in files.iter().take(MAX_TRACES) {
        words.push(format!("{}:{}", file.path_digest, file.rows_digest()));
    }
    words.join(" ")
}

/// The first word of the stream's checkpoint: the digest of the files and read options of the load that wrote it.
/// `None` if the stream has no checkpoint.
pub fn fingerprint_of(stream: &StreamInfo) -> Option<&str> {
    stream.checkpoint.as_deref()?.split(' ').next()
}

/// Fails if two of `files` start with the same rows, or if one of them starts with the same rows as a file of an
/// `earlier` load.
///
/// A file whose path was loaded before, but whose first rows now differ, gets only a warning. It may well hold only new
/// rows, since some programs write each new batch to the same path.
pub fn check<'a>(files: &[FilePrefix], earlier: impl Iterator<Item = &'a StreamInfo>) -> Result<()> {
    let mut loads_by_path: HashMap<&str, &str> = HashMap::new();
    let mut loads_by_rows: HashMap<&str, &str> = HashMap::new();
    for stream in earlier.filter(|stream| stream.name.starts_with("load-") && stream.visible_rows > 0) {
        let words = stream.checkpoint.as_deref().unwrap_or_default().split(' ');
        for (path, rows) in words.filter_map(|word| word.split_once(':')) {
            loads_by_path.insert(path, stream.name.as_str());
            loads_by_rows.insert(rows, stream.name.as_str());
        }
    }
    let files_by_rows: HashMap<_, _> = files.iter().map(|file| (file.rows_digest(), file)).collect();
    for file in files {
        let mut alike = file.row_digests.iter().filter_map(|rows| files_by_rows.get(rows.as_str()));
        if let Some(other) = alike.find(|other| !std::ptr::eq(**other, file)) {
            bail!(
                "nothing was loaded: {} and {} begin with the same rows; leave one out, or give an --id to load both",
                other.name.display(),
                file.name.display()
            );
        }
        if let Some(load) = file.row_digests.iter().find_map(|rows| loads_by_rows.get(rows.as_str())) {
            bail!(
                "nothing was loaded: {} begins with the same rows as a file of the earlier {load}, and would double \
                 them; load only the new rows, or give a new --id to load it all",
                file.name.display()
            );
        }
    }
    for file in files.iter().filter(|file| file.path_digest != NO_PATH) {
        if loads_by_path.contains_key(file.path_digest.as_str()) {
            let name = printable(&file.name.display().to_string());
            eprintln!("warning: {name} was loaded before and has changed; rows that it had then will be doubled");
        }
    }
    Ok(())
}

fn short_digest(bytes: &[u8]) -> String {
    digest(bytes)[..DIGEST_DIGITS].to_owned()
}

fn path_digest(name: &Path) -> String {
    match name.canonicalize() {
        Ok(path) if path.is_file() && name.as_os_str() != "-" => short_digest(path.as_os_str().as_encoded_bytes()),
        _ => NO_PATH.to_owned(),
    }
}

/// Returns one digest per row, which covers that row and all rows before it. NULL values are not hashed, so the digests
/// stay the same if the table gains a column that is NULL in these rows.
fn row_digests(batches: &[RecordBatch]) -> Result<Vec<String>> {
    let mut digests: Vec<String> = Vec::new();
    for batch in batches {
        let mut rows = vec![Vec::<u8>::new(); batch.num_rows()];
        for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let mut encoder = JsonEncoder::new(field, values.as_ref())?;
            for (number, row) in rows.iter_mut().enumerate().filter(|(number, _)| values.is_valid(*number)) {
                row.extend_from_slice(field.name().as_bytes());
                row.push(b'=');
                encoder.write(number, row);
                row.push(b'\n');
            }
        }
        for mut row in rows {
            row.extend_from_slice(digests.last().map_or("", String::as_str).as_bytes());
            digests.push(short_digest(&row));
        }
    }
    Ok(digests)
}
