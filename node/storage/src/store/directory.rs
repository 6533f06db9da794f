//! The directory back end: objects as local files. It replaces object_store's local back end, which does not fsync.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use tokio::sync::Semaphore;

use super::open_files::OpenFiles;
use super::{Created, count_requests};
use crate::store::paths::FOLDERS;

/// A read of more than this many bytes yields to other tasks before it starts.
const YIELD_ABOVE_BYTES: u64 = 256 << 10;
/// How many blocking threads may wait for reads that `read_ahead` has started. The kernel runs those reads in parallel
/// anyway, and starting a thread for each would take longer than the read itself.
const WAITERS: usize = 2;

pub struct Directory {
    root: PathBuf,
    open_files: OpenFiles,
    waiters: Arc<Semaphore>,
    /// Held during a create-only write.
    creating: Arc<parking_lot::Mutex<()>>,
}

/// Fsyncs the parent directory, which makes the file's creation, renaming or removal durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Like `fs::create_dir_all`, but durable on return.
pub fn create_directories(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        path.parent().map_or(Ok(()), create_directories)?;
        fs::create_dir_all(path)?;
    }
    // Sync the parent even if the directory already existed, since whoever created it may not have synced yet. If this
    // process may not read the parent, skip the sync: someone else set that parent up.
    sync_parent(path).or_else(|error| if error.kind() == ErrorKind::PermissionDenied { Ok(()) } else { Err(error) })
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Fills `bytes` from the page cache without blocking, and returns whether that worked. This is faster than handing the
/// read to another thread.
#[cfg(target_os = "linux")]
pub fn read_cached(file: &File, bytes: &mut [u8], offset: u64) -> bool {
    use rustix::io::{ReadWriteFlags, preadv2};
    const MAX_BYTES: usize = 8 << 20;
    let length = bytes.len();
    length <= MAX_BYTES
        && preadv2(file, &mut [io::IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT) == Ok(length)
}

#[cfg(not(target_os = "linux"))]
pub fn read_cached(_: &File, _: &mut [u8], _: u64) -> bool {
    false
}

/// Asks the kernel to start reading the range in the background, and returns whether it accepted. Ranges requested this
/// way are read in parallel.
#[cfg(target_os = "linux")]
fn read_ahead(file: &File, offset: u64, length: usize) -> bool {
    use rustix::fs::{Advice, fadvise};
    // Make no request for a range longer than this, since the kernel might silently read only the part that fits the
    // disk's read-ahead limit.
    const MAX_BYTES: u64 = 64 << 10;
    let length = std::num::NonZero::new(length as u64).filter(|length| length.get() <= MAX_BYTES);
    length.is_some() && fadvise(file, offset, length, Advice::WillNeed).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn read_ahead(_: &File, _: u64, _: usize) -> bool {
    false
}

/// The extension of a file that is still being written.
const PARTIAL: &str = "partial";

fn partial(path: &Path) -> PathBuf {
    path.with_added_extension(PARTIAL)
}

fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), create_directories)?;
    let mut file = File::create(partial(path))?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(partial(path), path)?;
    sync_parent(path)
}

impl Directory {
    pub fn create(root: &Path) -> Result<Self> {
        let directory = Self::open(root)?;
        let created = FOLDERS.iter().try_for_each(|folder| create_directories(&directory.path(folder)));
        created.map(|()| directory).map_err(|error| Self::failure(root, error))
    }

    /// Creates nothing until the first write.
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|error| Self::failure(root, error))?;
        Ok(Self {
            root,
            open_files: OpenFiles::new(),
            waiters: Arc::new(Semaphore::new(WAITERS)),
            creating: Arc::default(),
        })
    }

    pub fn failure(path: &Path, error: io::Error) -> Error {
        Error::unavailable(format!("cannot use {}: {error}", path.display()))
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    /// Runs `work` on the file's full path, off the async threads.
    pub async fn with<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.path(path);
        tokio::task::spawn_blocking(move || work(&path).map_err(|error| Self::failure(&path, error))).await?
    }

    /// Like `with`, but at most `WAITERS` calls run at once.
    async fn with_waiter<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (path, waiters) = (self.path(path), self.waiters.clone());
        // Hold the `waiters` permit in a spawned task, which finishes even if nobody polls this future. A scan that
        // prefetches may leave this future unpolled for a long time. If the future itself held the permit, other reads
        // would be blocked meanwhile.
        let waiting = tokio::spawn(async move {
            let _permit = waiters.acquire().await;
            tokio::task::spawn_blocking(move || work(&path).map_err(|error| Self::failure(&path, error))).await?
        });
        waiting.await?
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        count_requests("get", path, 1);
        self.with(path, |path| if_found(fs::read(path).map(Bytes::from))).await
    }

    /// `None` if the file does not exist. A range that extends past the end of the file is truncated.
    pub async fn read(&self, path: &str, ranges: Vec<Range<u64>>) -> Result<Option<Vec<Bytes>>> {
        count_requests("get", path, ranges.len());
        // Reads from the page cache never yield, so a loop of large ones would starve the thread's other tasks. Yield
        // before reading, not after, so that the caller gets the bytes while they are still in the CPU cache.
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > YIELD_ABOVE_BYTES {
            tokio::task::yield_now().await;
        }
        let opened = if_found(self.open_files.open(&self.path(path)));
        let Some((file, length)) = opened.map_err(|error| Self::failure(&self.path(path), error))? else {
            return Ok(None);
        };
        // Allocate all buffers here, not on a blocking thread. A freed buffer goes back to the thread that allocated
        // it, and its memory is reclaimed only when that thread allocates again. Blocking threads allocate so seldom
        // that a hundred freed buffers would pile up on them.
        let (mut parts, mut missing, mut all_started) = (Vec::new(), Vec::new(), true);
        for range in ranges {
            let mut bytes = vec![0; range.end.min(length).saturating_sub(range.start) as usize];
            if !read_cached(&file, &mut bytes, range.start) {
                all_started &= read_ahead(&file, range.start, bytes.len());
                missing.push((parts.len(), range.start));
            }
            parts.push(bytes);
        }
        if !missing.is_empty() {
            let read = move |_: &Path| {
                missing.into_iter().try_for_each(|(part, offset)| file.read_exact_at(&mut parts[part], offset))?;
                Ok(parts)
            };
            parts = if all_started { self.with_waiter(path, read).await? } else { self.with(path, read).await? };
        }
        Ok(Some(parts.into_iter().map(Bytes::from).collect()))
    }

    pub async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        count_requests("put", path, 1);
        self.with(path, move |path| write_whole(path, &bytes)).await
    }

    /// Writes the file unless it exists.
    pub async fn ensure(&self, path: &str, bytes: Bytes) -> Result<Created> {
        count_requests("put", path, 1);
        let creating = self.creating.clone();
        self.with(path, move |path| {
            let _creating = creating.lock();
            match path.try_exists()? {
                true => sync_parent(path).map(|()| Created::Exists),
                false => write_whole(path, &bytes).map(|()| Created::Stored),
            }
        })
        .await
    }

    /// The path and the size of every file under `folder`.
    pub async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        count_requests("list", folder, 1);
        let (root, mut pending) = (self.root.clone(), vec![folder.to_owned()]);
        self.with(folder, move |_| {
            let mut files = Vec::new();
            while let Some(folder) = pending.pop() {
                for entry in if_found(fs::read_dir(root.join(&folder)))?.into_iter().flatten() {
                    let entry = entry?;
                    let path = format!("{folder}/{}", entry.file_name().display());
                    match if_found(entry.metadata())? {
                        Some(metadata) if metadata.is_dir() => pending.push(path),
                        metadata => files.extend(metadata.map(|metadata| (path, metadata.len()))),
                    }
                }
            }
            Ok(files)
        })
        .await
    }

    pub async fn delete(&self, paths: Vec<String>) -> Result<()> {
        for path in paths {
            count_requests("delete", &path, 1);
            self.with(&path, |path| {
                if_found(fs::remove_file(partial(path)))?;
                if_found(fs::remove_file(path))?;
                if_found(sync_parent(path))
            })
            .await?;
            self.open_files.close(&self.path(&path));
        }
        Ok(())
    }

    pub fn has_data(&self) -> Result<bool> {
        // A crash during the first start can leave a part of the journal's first entry.
        let is_whole = |entry: io::Result<fs::DirEntry>| {
            !entry.is_ok_and(|entry| entry.path().extension().is_some_and(|extension| extension == PARTIAL))
        };
        let has_entries = |folder| fs::read_dir(self.path(folder)).map(|mut entries| entries.any(is_whole));
        let found = FOLDERS.into_iter().try_fold(false, |found, folder| Ok(found || has_entries(folder)?));
        found.map_err(|error| Self::failure(&self.root, error))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn reads_that_nobody_polls_hold_up_no_other() {
        let root = tempfile::tempdir().unwrap();
        let directory = Directory::create(root.path()).unwrap();
        let mut parked = Vec::from_iter((0..2 * WAITERS).map(|_| Box::pin(directory.with_waiter("a", |_| Ok(0)))));
        assert!(parked.iter_mut().all(|read| read.now_or_never().is_none()));

        let other = tokio::time::timeout(Duration::from_secs(60), directory.with_waiter("b", |_| Ok(1)));
        assert_eq!(other.await.unwrap().unwrap(), 1);
    }
}
