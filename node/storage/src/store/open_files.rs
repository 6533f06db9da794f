//! A cache of open files. It exists because opening a file takes longer than reading one page of it.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use quick_cache::sync::Cache;

const MAX_FILES: u64 = 256;
/// The cache uses at most `1 / DESCRIPTORS_PER_FILE` of the process's file descriptor limit.
const DESCRIPTORS_PER_FILE: u64 = 4;

/// A file's link count and ctime (seconds, nanoseconds). The stamp changes when the file is renamed, replaced or
/// removed.
type Stamp = (u64, i64, i64);

pub struct OpenFiles(Cache<OsString, (Arc<File>, Stamp)>);

fn stamp(metadata: &Metadata) -> Stamp {
    (metadata.nlink(), metadata.ctime(), metadata.ctime_nsec())
}

impl OpenFiles {
    pub fn new() -> Self {
        let descriptors = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
        Self(Cache::new(MAX_FILES.min(descriptors / DESCRIPTORS_PER_FILE) as usize))
    }

    /// Returns the file at `path` and its length. Reopens the file if it was replaced, so that restoring it from a
    /// backup takes effect at once.
    pub fn open(&self, path: &Path) -> io::Result<(Arc<File>, u64)> {
        if let Some((file, known)) = self.0.get(path.as_os_str())
            && let Ok(metadata) = file.metadata()
            && stamp(&metadata) == known
        {
            return Ok((file, metadata.len()));
        }
        self.close(path);
        let file = Arc::new(File::open(path)?);
        let metadata = file.metadata()?;
        self.0.insert(path.into(), (file.clone(), stamp(&metadata)));
        Ok((file, metadata.len()))
    }

    /// Call this after deleting a file, since its disk space is not freed while it is open.
    pub fn close(&self, path: &Path) {
        self.0.remove(path.as_os_str());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_file_stays_open_only_while_it_has_its_name() {
        let (root, files) = (tempfile::tempdir().unwrap(), OpenFiles::new());
        let (path, aside) = (root.path().join("file"), root.path().join("aside"));
        fs::write(&path, "damaged").unwrap();
        assert!(Arc::ptr_eq(&files.open(&path).unwrap().0, &files.open(&path).unwrap().0));

        // Wait, so that the rename changes the file's ctime: file timestamps may advance only once per kernel tick.
        std::thread::sleep(Duration::from_millis(20));
        fs::rename(&path, &aside).unwrap();
        fs::write(&path, "restored").unwrap();
        let (restored, length) = files.open(&path).unwrap();
        assert_eq!((io::read_to_string(&*restored).unwrap().as_str(), length), ("restored", 8));

        fs::remove_file(&path).unwrap();
        assert_eq!(files.open(&path).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(Arc::strong_count(&restored), 1);
    }
}
