//! A cache on local disk for the Parquet files of a bucket.
//!
//! A file is cached in *segments* of `SEGMENT_BYTES`, exactly as stored, so an encrypted file stays encrypted. Each
//! segment occupies a *slot* in one temporary file. That file has no name, and so vanishes with the process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use eddyline_api::Result;
use eddyline_catalog::FileId;
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::store::read_cached;
use crate::{Meter, Store};

const SEGMENT_BYTES: u64 = 32 << 10;
/// The memory that the cache's index takes for one segment.
const INDEX_BYTES: u64 = 128;

/// Where to cache a bucket's files, and the most disk space to use.
#[derive(Debug, Clone)]
pub struct DiskCacheConfig {
    pub directory: PathBuf,
    pub max_bytes: u64,
}

pub struct DiskCache {
    slots: Arc<Slots>,
    /// Keyed by file and segment number.
    segments: Cache<(FileId, u64), Arc<Slot>>,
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
}

impl Slot {
    fn offset(&self) -> u64 {
        u64::from(self.number) * SEGMENT_BYTES
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.free.lock().push(self.number);
    }
}

fn segments_of(range: &Range<u64>) -> Range<u64> {
    range.start / SEGMENT_BYTES..range.end.div_ceil(SEGMENT_BYTES)
}

impl DiskCache {
    /// The cache takes at most a quarter of the disk's free space, and its index at most `memory_bytes` of memory.
    pub fn new(config: &DiskCacheConfig, memory_bytes: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(&config.directory)?;
        let volume = rustix::fs::fstatvfs(&file)?;
        let bytes = config.max_bytes.min(volume.f_bavail * volume.f_frsize / 4);
        let count = (bytes / SEGMENT_BYTES).min(memory_bytes / INDEX_BYTES) as u32;
        let slots = Arc::new(Slots { file, free: Mutex::new((0..count).rev().collect()) });
        // A new segment is written before it evicts an old one, so some slots must stay free.
        Ok(Self { slots, segments: Cache::new((count - count / 8) as usize) })
    }

    /// Like [`Store::read`], through the cache. `object` is the file's id, its path and its length.
    pub async fn read(
        &self,
        store: &Store,
        (file, path, length): (FileId, &str, u64),
        ranges: &[Range<u64>],
        meter: &Meter,
    ) -> Result<Vec<Bytes>> {
        let mut numbers = Vec::from_iter(ranges.iter().flat_map(segments_of));
        numbers.sort_unstable();
        numbers.dedup();
        let range_of = |number: u64| number * SEGMENT_BYTES..length.min((number + 1) * SEGMENT_BYTES);
        // The needed segments, one after another.
        let mut buffer = vec![0; numbers.len() * SEGMENT_BYTES as usize];
        let (mut cold, mut missing) = (Vec::new(), Vec::new());
        for (position, bytes) in buffer.chunks_mut(SEGMENT_BYTES as usize).enumerate() {
            match self.segments.get(&(file, numbers[position])) {
                Some(slot) if read_cached(&self.slots.file, bytes, slot.offset()) => {}
                Some(slot) => cold.push((position, slot)),
                None => missing.push(position),
            }
        }
        let missing_ranges = Vec::from_iter(missing.iter().map(|position| range_of(numbers[*position])));
        for (position, bytes) in missing.iter().zip(store.read(path, &missing_ranges, meter).await?) {
            buffer[position * SEGMENT_BYTES as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        if !(cold.is_empty() && missing.is_empty()) {
            let slots = self.slots.clone();
            let (filled, written) =
                tokio::task::spawn_blocking(move || transfer(&slots, buffer, cold, missing)).await?;
            buffer = filled;
            for (position, slot) in written {
                self.segments.insert((file, numbers[position]), Arc::new(slot));
            }
        }
        let buffer = Bytes::from(buffer);
        let cut = |range: &Range<u64>| {
            let position = numbers.partition_point(|number| *number < range.start / SEGMENT_BYTES) as u64;
            let start = position * SEGMENT_BYTES + range.start % SEGMENT_BYTES;
            buffer.slice(start as usize..(start + range.end - range.start) as usize)
        };
        Ok(ranges.iter().map(cut).collect())
    }

    pub fn forget(&self, file: FileId, ranges: &[Range<u64>]) {
        for number in ranges.iter().flat_map(segments_of) {
            self.segments.remove(&(file, number));
        }
    }
}

/// Does the disk I/O that may block. Reads the `cold` segments into `buffer`, and writes its `new` segments to free
/// slots. Segments are given by their positions in `buffer`. Returns the buffer, and the slots that were written.
///
/// A disk error fails no query. A segment that cannot be written is not cached. One that cannot be read fails its
/// pages' checksums, and the reader then fetches those pages from the bucket.
fn transfer(
    slots: &Arc<Slots>,
    mut buffer: Vec<u8>,
    cold: Vec<(usize, Arc<Slot>)>,
    new: Vec<usize>,
) -> (Vec<u8>, Vec<(usize, Slot)>) {
    let bytes_at = |position: usize| position * SEGMENT_BYTES as usize..(position + 1) * SEGMENT_BYTES as usize;
    for (position, slot) in cold {
        _ = slots.file.read_exact_at(&mut buffer[bytes_at(position)], slot.offset());
    }
    let write = |position: usize| {
        let number = slots.free.lock().pop()?;
        let slot = Slot { slots: slots.clone(), number };
        slots.file.write_all_at(&buffer[bytes_at(position)], slot.offset()).ok().map(|()| (position, slot))
    };
    let written = new.into_iter().map_while(write).collect();
    (buffer, written)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn any_ranges_are_read_rightly_from_a_cache_that_is_smaller_than_the_file() {
        let store = Store::of_objects(Arc::new(object_store::memory::InMemory::new()), "memory://bucket");
        let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let object = Bytes::from_iter((0..40 * SEGMENT_BYTES + 7).map(|_| random.u8(..)));
        store.put("a", object.clone()).await.unwrap();
        let config = DiskCacheConfig { directory: directory.path().into(), max_bytes: 16 * SEGMENT_BYTES };
        let (cache, length, mut hits) = (DiskCache::new(&config, 1 << 20).unwrap(), object.len() as u64, 0);
        for _ in 0..300 {
            let (start, meter) = (random.u64(..length - 2), Meter::default());
            let ranges = [start..start + 1, start + 1..random.u64(start + 2..=start + 3 * SEGMENT_BYTES).min(length)];
            let read = cache.read(&store, (FileId(1), "a", length), &ranges, &meter).await.unwrap();
            assert_eq!(read, ranges.map(|range| object.slice(range.start as usize..range.end as usize)));
            hits += usize::from(meter.requests() == 0);
        }
        assert!(hits > 0);
        assert!(cache.slots.file.metadata().unwrap().len() <= config.max_bytes);
    }
}
