//! A cache on local disk for the Parquet files of a bucket, and their indexes.
//!
//! A file is cached in *segments* of `SEGMENT_BYTES`, exactly as stored, so an encrypted file stays encrypted. Each
//! segment occupies a *slot* in one temporary file. That file has no name, and so vanishes with the process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use eddyline_api::Result;
use eddyline_catalog::FileId;
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::store::read_cached;
use crate::{Meter, Store};

const SEGMENT_BYTES: u64 = 64 << 10;
/// The memory that the cache's index takes for one segment.
const INDEX_BYTES: u64 = 128;

/// Where to cache a bucket's files, and the most disk space to use.
#[derive(Debug, Clone)]
pub struct DiskCacheConfig {
    pub directory: PathBuf,
    pub max_bytes: u64,
}

/// A Parquet file, or its index.
pub struct Object {
    pub file: FileId,
    pub is_index: bool,
    pub path: String,
    /// Nothing past this is read.
    pub length: u64,
}

/// `(file, is its index, segment number)`.
type SegmentId = (FileId, bool, u32);

impl Object {
    fn key(&self, segment: u64) -> SegmentId {
        (self.file, self.is_index, segment as u32)
    }
}

pub struct DiskCache {
    slots: Arc<Slots>,
    segments: Cache<SegmentId, Arc<Slot>>,
}

struct Slots {
    file: File,
    free: Mutex<Vec<u32>>,
}

/// A slot that is in use. It is freed when the cache and all readers have dropped it, so it is never overwritten while
/// it is being read.
struct Slot {
    slots: Arc<Slots>,
    number: u32,
    /// Whether the segment was read or written since the last [`DiskCache::erase_unused`].
    is_used: AtomicBool,
}

impl Slot {
    fn offset(&self) -> u64 {
        u64::from(self.number) * SEGMENT_BYTES
    }

    fn at(&self, piece: &Piece) -> u64 {
        self.offset() + piece.offset as u64
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.free.lock().push(self.number);
    }
}

/// Consecutive wanted bytes within one segment.
struct Piece {
    segment: u64,
    /// Where the bytes start in the segment.
    offset: usize,
    /// Their place among all the wanted bytes.
    target: Range<usize>,
}

/// Joins the ranges that touch, and cuts them where segments end.
fn pieces(ranges: &[Range<u64>]) -> Vec<Piece> {
    let (mut pieces, mut filled) = (Vec::new(), 0);
    for touching in ranges.chunk_by(|range, next| range.end == next.start) {
        let (mut start, end) = (touching[0].start, touching[touching.len() - 1].end);
        while start < end {
            let (segment, offset) = (start / SEGMENT_BYTES, start % SEGMENT_BYTES);
            let length = (end - start).min(SEGMENT_BYTES - offset);
            pieces.push(Piece { segment, offset: offset as usize, target: filled..filled + length as usize });
            (start, filled) = (start + length, filled + length as usize);
        }
    }
    pieces
}

impl DiskCache {
    /// The cache takes at most a quarter of the disk's free space, and its index at most `memory_bytes` of memory. If
    /// the directory is itself in memory, the cache is small enough to fit in `memory_bytes` too.
    pub fn new(config: &DiskCacheConfig, memory_bytes: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(&config.directory)?;
        let volume = rustix::fs::fstatvfs(&file)?;
        let bytes = config.max_bytes.min(volume.f_bavail * volume.f_frsize / 4);
        let memory_per_segment = INDEX_BYTES + if is_in_memory(&file)? { SEGMENT_BYTES } else { 0 };
        let count = (bytes / SEGMENT_BYTES).min(memory_bytes / memory_per_segment) as u32;
        let slots = Arc::new(Slots { file, free: Mutex::new((0..count).rev().collect()) });
        // A new segment is written before it evicts an old one, so some slots must stay free.
        Ok(Self { slots, segments: Cache::new((count - count / 8) as usize) })
    }

    /// Like [`Store::read`], through the cache. The ranges must ascend.
    pub async fn read(
        &self,
        store: &Store,
        object: &Object,
        ranges: &[Range<u64>],
        meter: &Meter,
    ) -> Result<Vec<Bytes>> {
        // The wanted bytes, one range after another.
        let mut buffer = vec![0; ranges.iter().map(|range| (range.end - range.start) as usize).sum()];
        let (mut cold, mut missing) = (Vec::new(), Vec::new());
        for piece in pieces(ranges) {
            match self.segments.get(&object.key(piece.segment)).inspect(|slot| slot.is_used.store(true, Relaxed)) {
                Some(slot) if read_cached(&self.slots.file, &mut buffer[piece.target.clone()], slot.at(&piece)) => {}
                Some(slot) => cold.push((piece, slot)),
                None => missing.push(piece),
            }
        }
        let by_segment = Vec::from_iter(missing.chunk_by(|piece, next| piece.segment == next.segment));
        let range_of = |segment: u64| segment * SEGMENT_BYTES..object.length.min((segment + 1) * SEGMENT_BYTES);
        let wanted = Vec::from_iter(by_segment.iter().map(|pieces| range_of(pieces[0].segment)));
        let mut new = Vec::new();
        for (pieces, bytes) in by_segment.into_iter().zip(store.read(&object.path, &wanted, meter).await?) {
            for Piece { offset, target, .. } in pieces {
                // A range past the object's end stays zeros, and then fails its checksum.
                if let Some(own) = bytes.get(*offset..offset + target.len()) {
                    buffer[target.clone()].copy_from_slice(own);
                }
            }
            new.push((object.key(pieces[0].segment), bytes));
        }
        if !(cold.is_empty() && new.is_empty()) {
            let slots = self.slots.clone();
            let (filled, written) = tokio::task::spawn_blocking(move || transfer(&slots, buffer, cold, new)).await?;
            buffer = filled;
            written.into_iter().for_each(|(key, slot)| self.segments.insert(key, Arc::new(slot)));
        }
        let mut buffer = Bytes::from(buffer);
        Ok(ranges.iter().map(|range| buffer.split_to((range.end - range.start) as usize)).collect())
    }

    /// Evicts the segments that were not used since the previous call, and erases all evicted ones from the disk. No
    /// query reads a file that has left the store, so this is what makes its rows leave the cache. It may block.
    pub fn erase_unused(&self) -> io::Result<()> {
        self.segments.retain(|_, slot| slot.is_used.swap(false, Relaxed));
        let mut free = std::mem::take(&mut *self.slots.free.lock());
        free.sort_unstable_by(|left, right| right.cmp(left));
        let erased = free.chunk_by(|number, next| *number == next + 1).try_for_each(|run| {
            erase(&self.slots.file, u64::from(run[run.len() - 1]) * SEGMENT_BYTES, run.len() as u64 * SEGMENT_BYTES)
        });
        self.slots.free.lock().extend(free);
        erased
    }

    pub fn forget(&self, object: &Object, ranges: &[Range<u64>]) {
        for piece in pieces(ranges) {
            self.segments.remove(&object.key(piece.segment));
        }
    }
}

#[cfg(target_os = "linux")]
fn is_in_memory(file: &File) -> io::Result<bool> {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    Ok(rustix::fs::fstatfs(file)?.f_type == TMPFS_MAGIC)
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &File) -> io::Result<bool> {
    Ok(false)
}

/// Frees the disk space of a range, which then reads as zeros.
#[cfg(target_os = "linux")]
fn erase(file: &File, offset: u64, length: u64) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length)?)
}

#[cfg(not(target_os = "linux"))]
fn erase(_: &File, _: u64, _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Does the disk I/O that may block. Reads the `cold` pieces into `buffer`, and writes the `new` segments to free
/// slots. Returns the buffer, and the slots that were written.
///
/// A disk error fails no query. A segment that cannot be written is not cached. One that cannot be read fails its
/// checksums, and the reader then fetches it from the bucket.
fn transfer(
    slots: &Arc<Slots>,
    mut buffer: Vec<u8>,
    cold: Vec<(Piece, Arc<Slot>)>,
    new: Vec<(SegmentId, Bytes)>,
) -> (Vec<u8>, Vec<(SegmentId, Slot)>) {
    for (piece, slot) in cold {
        _ = slots.file.read_exact_at(&mut buffer[piece.target.clone()], slot.at(&piece));
    }
    let write = |(key, bytes): (SegmentId, Bytes)| {
        let number = slots.free.lock().pop()?;
        let slot = Slot { slots: slots.clone(), number, is_used: true.into() };
        slots.file.write_all_at(&bytes, slot.offset()).ok().map(|()| (key, slot))
    };
    (buffer, new.into_iter().map_while(write).collect())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn any_ranges_are_read_rightly_from_a_cache_that_is_smaller_than_the_file() {
        let store = Store::of_objects(Arc::new(object_store::memory::InMemory::new()), "memory://bucket");
        let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let object = Bytes::from_iter((0..40 * SEGMENT_BYTES + 7).map(|_| random.u8(..)));
        store.put("a", object.clone()).await.unwrap();
        let config = DiskCacheConfig { directory: directory.path().into(), max_bytes: 16 * SEGMENT_BYTES };
        let (cache, length, mut hits) = (DiskCache::new(&config, 1 << 30).unwrap(), object.len() as u64, 0);
        let stored = Object { file: FileId(1), is_index: false, path: "a".into(), length };
        for _ in 0..300 {
            let (start, meter) = (random.u64(..length - 2), Meter::default());
            let ranges = [
                start..start + 1,
                start + random.u64(1..3)..random.u64(start + 3..=start + 3 * SEGMENT_BYTES).min(length),
            ];
            let read = cache.read(&store, &stored, &ranges, &meter).await.unwrap();
            assert_eq!(read, ranges.map(|range| object.slice(range.start as usize..range.end as usize)));
            hits += usize::from(meter.requests() == 0);
        }
        assert!(hits > 0);
        assert!(cache.slots.file.metadata().unwrap().len() <= config.max_bytes);
    }

    #[tokio::test]
    async fn a_file_that_nobody_reads_leaves_the_disk() {
        let store = Store::of_objects(Arc::new(object_store::memory::InMemory::new()), "memory://bucket");
        let directory = tempfile::tempdir().unwrap();
        let config = DiskCacheConfig { directory: directory.path().into(), max_bytes: 64 * SEGMENT_BYTES };
        let cache = DiskCache::new(&config, 1 << 30).unwrap();
        let requests = async |file: u8| {
            let (meter, path) = (Meter::default(), file.to_string());
            store.put(&path, vec![file; 100].into()).await.unwrap();
            let object = Object { file: FileId(file.into()), is_index: false, path, length: 100 };
            assert_eq!(cache.read(&store, &object, &[0..1, 5..6], &meter).await.unwrap(), [[file].as_slice(); 2]);
            meter.requests()
        };
        assert_eq!([requests(1).await, requests(2).await], [1, 1]);
        for _ in 0..2 {
            cache.erase_unused().unwrap();
            assert_eq!(requests(2).await, 0);
        }
        let on_disk = BTreeSet::from_iter(io::BufReader::new(&cache.slots.file).bytes().map(Result::unwrap));
        assert_eq!(on_disk, BTreeSet::from([0, 2]));
    }
}
