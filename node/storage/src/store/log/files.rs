//! A log in a directory: one append-only file per fragment.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use eddyline_catalog::TableId;
use parking_lot::Mutex;

use crate::store::paths::{self, LogId};
use crate::store::{Directory, count_requests, sync_parent};
use crate::wos::block;
use crate::wos::entry::{Entry, Fault, Header, MAGIC, PREFIX_BYTES, head_bytes};

const TORN: &str = "torn";

/// Keeps two recoveries of one log from both moving its partly written last entry to a `.torn` file. Recoveries are
/// rare, so one lock serves all logs.
static RECOVERY: Mutex<()> = Mutex::new(());

/// Writes an entry at `offset` in its fragment's file, and syncs it. Offset 0 creates the file.
pub async fn append(directory: &Directory, path: &str, offset: u64, bytes: Bytes) -> Result<()> {
    count_requests("put", path, 1);
    let write = move |path: &Path| {
        let file = File::options().write(true).create_new(offset == 0).open(path)?;
        file.write_all_at(&bytes, offset)?;
        file.sync_data()?;
        if offset == 0 { sync_parent(path) } else { Ok(()) }
    };
    directory.with(path, write).await
}

/// Reads the headers of the entries in `numbers`. `previous` is the entry just before them; if it is `None`, they must
/// start a fragment.
pub async fn read(
    directory: &Arc<Directory>,
    log: LogId,
    previous: Option<Arc<Entry>>,
    numbers: Range<u64>,
) -> Result<Vec<Entry>> {
    let mut cursor = Cursor::new(directory, log, numbers.start);
    if let Some(previous) = previous {
        (cursor.path, cursor.offset) = (previous.path.clone(), previous.end());
    }
    count_requests("get", &cursor.path, numbers.clone().count());
    tokio::task::spawn_blocking(move || numbers.map(|_| cursor.known_entry()).collect()).await?
}

/// Recovers a log after a crash. Reads the entries in `known`, which were reported to the catalog, and all later
/// entries, and makes them durable. If the last entry was only partly written, moves its bytes to a `.torn` file.
pub async fn recover(directory: &Arc<Directory>, log: LogId, known: Range<u64>) -> Result<Vec<Entry>> {
    let mut cursor = Cursor::new(directory, log, known.start);
    tokio::task::spawn_blocking(move || {
        let _lock = RECOVERY.lock();
        let mut entries = known.map(|_| cursor.known_entry()).collect::<Result<Vec<_>>>()?;
        while let Some(entry) = cursor.unreported_entry()? {
            entries.push(entry);
        }
        if let Some(last) = entries.last() {
            let path = cursor.directory.path(&last.path);
            let synced = File::open(&path).and_then(|file| file.sync_data()).and_then(|()| sync_parent(&path));
            synced.map_err(|error| Directory::failure(&path, error))?;
        }
        Ok(entries)
    })
    .await?
}

/// Lists the `.torn` files, each with its table.
pub async fn torn(directory: &Directory) -> Result<Vec<(TableId, String)>> {
    let list = |folder: &Path| {
        let mut files = fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
        files.retain(|path| path.extension().is_some_and(|extension| extension == TORN));
        files.sort();
        let table = |path: &Path| path.file_name()?.to_str()?.split_once('-')?.0.parse().ok().map(TableId);
        Ok(files.iter().filter_map(|path| Some((table(path)?, path.display().to_string()))).collect())
    };
    directory.with(paths::WOS, list).await
}

/// A read position in a log. The next entry is `number`, expected at `offset` in the file `path`.
struct Cursor {
    directory: Arc<Directory>,
    log: LogId,
    number: u64,
    path: String,
    offset: u64,
    /// The file at `path` and its length, once it is open.
    file: Option<(File, u64)>,
}

impl Cursor {
    fn new(directory: &Arc<Directory>, log: LogId, number: u64) -> Self {
        Self { directory: directory.clone(), log, number, path: paths::fragment(log, number), offset: 0, file: None }
    }

    /// Reads the next entry, which is known to have been written in full. If it cannot be parsed, the log is damaged.
    fn known_entry(&mut self) -> Result<Entry> {
        let entry = self.peek().map_err(|error| self.failure(error))?.map_err(|fault| self.damage(&fault))?;
        Ok(self.pass(entry))
    }

    /// Reads the next entry, which was never reported to the catalog and so may be a write torn by a crash. A torn
    /// write is moved aside. Returns `None` at the end of the log.
    fn unreported_entry(&mut self) -> Result<Option<Entry>> {
        let fault = match self.peek().map_err(|error| self.failure(error))? {
            Ok(entry) if self.has_intact_blocks(&entry).map_err(|error| self.failure(error))? => {
                return Ok(Some(self.pass(entry)));
            }
            Ok(_) => Fault::Checksum,
            Err(fault) => fault,
        };
        let rest = self.bytes(self.offset..u64::MAX).map_err(|error| self.failure(error))?;
        let is_torn = matches!(fault, Fault::CutShort | Fault::Checksum);
        if !is_torn || self.is_followed(&rest).map_err(|error| self.failure(error))? {
            return Err(self.damage(&fault));
        }
        self.set_aside(&rest).map(|()| None).map_err(|error| self.failure(error))
    }

    fn pass(&mut self, entry: Entry) -> Entry {
        (self.number, self.offset) = (self.number + 1, entry.end());
        entry
    }

    /// Parses the next entry's header without advancing past it. At the end of a file, moves on to the next fragment's
    /// file.
    fn peek(&mut self) -> io::Result<Result<Entry, Fault>> {
        let mut head = self.bytes(self.offset..self.offset + PREFIX_BYTES as u64)?;
        if head.is_empty() && self.offset > 0 {
            *self = Self::new(&self.directory, self.log, self.number);
            head = self.bytes(0..PREFIX_BYTES as u64)?;
        }
        let head = self.bytes(self.offset..self.offset + head_bytes(&head) as u64)?;
        let length = self.file.as_ref().map_or(0, |(_, length)| *length);
        let entry = Entry::parse(&head, self.log, self.number, self.path.clone(), self.offset);
        Ok(entry.and_then(|entry| if entry.end() <= length { Ok(entry) } else { Err(Fault::CutShort) }))
    }

    /// Reads `range`, truncated at the end of the file. A missing file reads as empty.
    fn bytes(&mut self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let (file, length) = match &self.file {
            Some(open) => open,
            None => match File::open(self.directory.path(&self.path)) {
                Ok(file) => {
                    let length = file.metadata()?.len();
                    self.file.insert((file, length))
                }
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                Err(error) => return Err(error),
            },
        };
        let mut bytes = vec![0; range.end.min(*length).saturating_sub(range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    }

    fn has_intact_blocks(&mut self, entry: &Entry) -> io::Result<bool> {
        let mut offset = entry.body_offset;
        for info in &entry.header.blocks {
            if !block::is_intact(&self.bytes(offset..offset + info.stored_bytes)?, info) {
                return Ok(false);
            }
            offset += info.stored_bytes;
        }
        Ok(true)
    }

    /// Whether the log has an entry after the unreadable one at the cursor. Looks in `rest`, which is this file's bytes
    /// from the cursor on, and for the file of a later fragment. An entry is written only after the previous one is
    /// complete. So a later entry proves that the unreadable one was damaged afterwards, and not cut short by a crash.
    fn is_followed(&self, rest: &[u8]) -> io::Result<bool> {
        let is_later = |header: Header| header.streamlet == self.log.streamlet && header.number > self.number;
        let mut starts = (1..rest.len()).filter(|start| rest[*start..].starts_with(MAGIC));
        if starts.any(|start| Header::decode(&rest[start..]).is_ok_and(is_later)) {
            return Ok(true);
        }
        let prefix = paths::fragment_prefix(self.log);
        for file in fs::read_dir(self.directory.path(paths::WOS))? {
            let name = file?.file_name();
            let first = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.strip_suffix(".log")?.parse().ok());
            if first > Some(self.number) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Saves `torn` to a `.torn` file, and truncates the log at the cursor.
    fn set_aside(&self, torn: &[u8]) -> io::Result<()> {
        if self.file.is_none() {
            return Ok(());
        }
        let path = self.directory.path(&self.path);
        if !torn.is_empty() {
            let aside = path.with_added_extension(TORN);
            let mut file = File::create(&aside)?;
            file.write_all(torn).and_then(|()| file.sync_all())?;
            tracing::warn!(file = %aside.display(), bytes = torn.len(), "set aside a torn write at the end of a log");
        }
        match self.offset {
            0 => fs::remove_file(&path)?,
            length => File::options().write(true).open(&path)?.set_len(length)?,
        }
        sync_parent(&path)
    }

    fn failure(&self, error: io::Error) -> Error {
        Directory::failure(&self.directory.path(&self.path), error)
    }

    fn damage(&self, fault: &Fault) -> Error {
        fault.error(self.directory.path(&self.path).display(), self.number)
    }
}
