//! A log in a bucket: one create-only object per entry.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::entry::{Fault, encode_seal, head_bytes};
use super::{Entry, LogId};
use crate::paths;
use crate::store::Bucket;

/// Enough for nearly every header, so that one request reads it.
const FIRST_READ_BYTES: u64 = 16 << 10;
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A writer that keeps winning the next number stops at its next report, which the catalog refuses.
pub const MAX_LOST_RACES: usize = 1_000;

pub async fn find(bucket: &Bucket, log: LogId, number: u64) -> Result<Option<Entry>> {
    let path = paths::entry(log, number);
    let Some(mut head) = bucket.get(&path, Some(0..FIRST_READ_BYTES)).await? else { return Ok(None) };
    if head_bytes(&head) > head.len() && head.len() as u64 == FIRST_READ_BYTES {
        head = bucket.get(&path, Some(0..head_bytes(&head) as u64)).await?.unwrap_or_default();
    }
    Entry::parse(&head, log, number, path.clone(), 0).map(Some).map_err(|fault| fault.error(bucket.name(&path), number))
}

pub async fn read(bucket: &Bucket, log: LogId, numbers: Range<u64>) -> Result<Vec<Entry>> {
    let read = |number| async move {
        let entry = find(bucket, log, number).await?.filter(|entry| !entry.header.seal);
        entry.ok_or_else(|| Fault::CutShort.error(bucket.name(&paths::entry(log, number)), number))
    };
    stream::iter(numbers).map(read).buffered(16).try_collect().await
}

/// Returns true once `bytes` are stored, and false if another writer has the number and they never were.
/// After an error they may or may not be.
pub async fn append(bucket: &Bucket, path: &str, bytes: Bytes) -> Result<bool> {
    let started = Instant::now();
    let mut doubt = None;
    loop {
        let stored = match bucket.create(path, bytes.clone()).await {
            Ok(true) => return Ok(true),
            Ok(false) => bucket.get(path, None).await,
            Err(error) => Err(error),
        };
        match stored {
            Ok(Some(stored)) if stored == bytes => return Ok(true),
            // An attempt in doubt may have landed, been converted and been collected before the seal came.
            Ok(Some(_)) => return doubt.map_or(Ok(false), Err),
            Ok(None) => {}
            Err(error) => doubt = Some(error),
        }
        if started.elapsed() > RETRY_FOR {
            return Err(doubt.unwrap_or_else(|| Error::unavailable(format!("the store keeps refusing {path}"))));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Puts a seal into the first free number from `from` on, and returns the entries before it.
pub async fn seal(bucket: &Bucket, log: LogId, from: u64) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut lost_races = 0;
    while lost_races < MAX_LOST_RACES {
        let number = from + entries.len() as u64;
        match find(bucket, log, number).await? {
            Some(entry) if entry.header.seal => return Ok(entries),
            Some(entry) => entries.push(entry),
            None if bucket.create(&paths::entry(log, number), encode_seal(log.streamlet, number)?).await? => {
                return Ok(entries);
            }
            None => lost_races += 1,
        }
    }
    Err(Error::unavailable(format!("streamlet {} is still being written; retry", log.streamlet)))
}
