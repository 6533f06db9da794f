//! Noticing that a load would double rows of an earlier one, as that of a file which has grown would.
//!
//! A load leaves a *trace* of each file in its stream's checkpoint: a digest of the file's path, and one of its first
//! rows. Rows are compared and not bytes, because compression and footers change when a file grows.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use arrow::array::{Array, RecordBatch};
use eddyline_api::TableSpec;
use eddyline_api::wire::StreamInfo;
use eddyline_ingest::JsonEncoder;

use super::load_input::{Input, digest};
use super::printable;

const COMPARED_ROWS: usize = 10;
const DIGEST_DIGITS: usize = 14;
/// As many as fit in a checkpoint.
const MAX_TRACES: usize = 32;
/// Stands for the path of a pipe.
const NO_PATH: &str = "-";

/// How one file of a load begins.
pub struct Beginning {
    name: PathBuf,
    path_digest: String,
    /// Of the first row, of the first two, and so on.
    row_digests: Vec<String>,
}

impl Beginning {
    /// The last row is left out, since a file that is still being written may end inside it.
    fn rows_digest(&self) -> &str {
        &self.row_digests[self.row_digests.len().saturating_sub(2)]
    }
}

/// Leaves out the files that have no rows.
pub fn beginnings(input: &Input, spec: &TableSpec) -> Result<Vec<Beginning>> {
    let mut beginnings = Vec::new();
    for (name, batches) in input.first_rows(spec, COMPARED_ROWS + 1) {
        let row_digests = row_digests(&batches)?;
        if !row_digests.is_empty() {
            beginnings.push(Beginning { name: name.to_owned(), path_digest: path_digest(name), row_digests });
        }
    }
    Ok(beginnings)
}

/// The load's fingerprint, and then the traces of its first files.
pub fn checkpoint(fingerprint: &str, files: &[Beginning]) -> String {
    let mut words = vec![fingerprint.to_owned()];
    for file in files.iter().take(MAX_TRACES) {
        words.push(format!("{}:{}", file.path_digest, file.rows_digest()));
    }
    words.join(" ")
}

/// The fingerprint of the load that wrote to `stream`, if it wrote anything.
pub fn fingerprint_of(stream: &StreamInfo) -> Option<&str> {
    stream.checkpoint.as_deref()?.split(' ').next()
}

/// Refuses a file that begins as another of `files` does, or as one of an `earlier` load did. A known path with another
/// beginning gets only a warning, since a program may write each new batch to the same file.
pub fn check<'a>(files: &[Beginning], earlier: impl Iterator<Item = &'a StreamInfo>) -> Result<()> {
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

/// NULLs are left out, so that a column added to the table since does not change a digest.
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
