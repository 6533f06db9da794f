//! A log in a bucket: one create-only object per entry.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use eddyline_api::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::store::paths::{self, LogId};
use crate::store::retry::hedged;
use crate::store::{Bucket, Created, Store};
use crate::wos::entry::{Entry, Fault, encode_seal, head_bytes};

/// How many bytes of an entry to fetch first. Nearly every header fits, so one request is usually enough.
const FIRST_READ_BYTES: u64 = 16 << 10;
const CONCURRENT_WHOLE_READS: usize = 32;
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// `seal` gives up after losing this many races with the log's writer for the next entry number. The writer cannot keep
/// winning for long: it stops once the catalog refuses its next report.
pub const MAX_LOST_RACES: usize = 1_000;

/// Reads the header of one entry. `None` if its object does not exist. The entry may be a seal (`header.seal`), the
/// empty entry that a takeover writes to end a log.
pub async fn find(bucket: &Bucket, log: LogId, number: u64) -> Result<Option<Entry>> {
    let path = paths::entry(log, number);
    let Some(mut head) = bucket.get(&path, Some(0..FIRST_READ_BYTES)).await? else { return Ok(None) };
    if head_bytes(&head) > head.len() && head.len() as u64 == FIRST_READ_BYTES {
        head = bucket.get(&path, Some(0..head_bytes(&head) as u64)).await?.unwrap_or_default();
    }
    Entry::parse(&head, log, number, path.clone(), 0).map(Some).map_err(|fault| fault.error(bucket.name(&path), number))
}

pub async fn read(store: &Store, bucket: &Bucket, log: LogId, numbers: Range<u64>) -> Result<Vec<Entry>> {
    let read = |number| async move {
        let path = paths::entry(log, number);
        match find(bucket, log, number).await?.filter(|entry| !entry.header.seal) {
            Some(entry) => Ok(entry),
            None => Err(store.missing(&path, Fault::CutShort.error(bucket.name(&path), number)).await),
        }
    };
    stream::iter(numbers).map(read).buffered(16).try_collect().await
}

pub async fn read_whole(
    store: &Store,
    bucket: &Bucket,
    log: LogId,
    numbers: Range<u64>,
) -> Result<Vec<(Entry, Bytes)>> {
    let read = |number| async move {
        let path = paths::entry(log, number);
        let damage = |fault: Fault| fault.error(bucket.name(&path), number);
        let object = bucket.get(&path, None).await?;
        let entry = object.as_ref().map(|object| Entry::parse(object, log, number, path.clone(), 0));
        match entry.transpose().map_err(damage)?.filter(|entry| !entry.header.seal).zip(object) {
            Some(whole) => Ok(whole),
            None => Err(store.missing(&path, damage(Fault::CutShort)).await),
        }
    };
    stream::iter(numbers).map(read).buffered(CONCURRENT_WHOLE_READS).try_collect().await
}

/// Creates an entry's object, and retries for up to `RETRY_FOR` while the outcome is unknown. `Exists` means that a
/// takeover ended the log by taking this entry number, and that `bytes` were never stored.
pub async fn append(bucket: &Bucket, path: &str, bytes: Bytes) -> Result<Created> {
    let started = Instant::now();
    let mut doubt = None;
    loop {
        let (created, attempts) = hedged(bytes.len() as u64, || bucket.create(path, bytes.clone())).await;
        if attempts > 1 {
            doubt = Some(Error::unavailable(format!("the store left a write of {} unanswered", bucket.name(path))));
        }
        let stored = match created {
            Ok(Created::Stored) => return Ok(Created::Stored),
            Ok(Created::Exists) => bucket.get(path, None).await,
            Err(error) => Err(error),
        };
        match stored {
            Ok(Some(stored)) if stored == bytes => return Ok(Created::Stored),
            // The object is not our entry, so it is a takeover's seal. `Exists` promises that our entry was never
            // stored, so return `doubt` instead if an earlier attempt had an unknown outcome. That attempt may have
            // stored the entry, which was then converted and deleted before the seal took its number.
            Ok(Some(_)) => return doubt.map_or(Ok(Created::Exists), Err),
            Ok(None) => {}
            Err(error) => doubt = Some(error),
        }
        if started.elapsed() > RETRY_FOR {
            return Err(doubt.unwrap_or_else(|| Error::unavailable(format!("the store keeps refusing {path}"))));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Ends the log by writing a seal, an empty entry, at the first free entry number at or after `from`. Returns the
/// entries from `from` up to the seal.
pub async fn seal(bucket: &Bucket, log: LogId, from: u64) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut lost_races = 0;
    while lost_races < MAX_LOST_RACES {
        let number = from + entries.len() as u64;
        match find(bucket, log, number).await? {
            Some(entry) if entry.header.seal => return Ok(entries),
            Some(entry) => entries.push(entry),
            None if bucket.create(&paths::entry(log, number), encode_seal(log.streamlet, number)?).await?
                == Created::Stored =>
            {
                return Ok(entries);
            }
            None => lost_races += 1,
        }
    }
    Err(Error::unavailable(format!("streamlet {} is still being written; retry", log.streamlet)))
}
