//! Tests the budget under the real allocator.

use std::hint::black_box;
use std::sync::Arc;

use eddyline_api::ErrorCode;

use crate::allocator::COUNTERS;
use crate::{Allocator, Budget, Limits, Tracker, carry_blocking, claim};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

const MIB: u64 = 1 << 20;

/// A budget in which queries may hold 100 MiB together.
fn budget() -> Arc<Budget> {
    Budget::new(Limits { total: 400 * MIB, appends: 300 * MIB, queries: 100 * MIB, caches: 16 * MIB })
}

fn hold(tracker: &Arc<Tracker>, mebibytes: u64) -> Vec<u8> {
    tracker.enter(|| black_box(Vec::with_capacity((mebibytes * MIB) as usize)))
}

fn held(tracker: &Tracker) -> u64 {
    (tracker.bytes() + MIB / 2) / MIB
}

#[test]
fn memory_is_refunded_to_its_owner_wherever_it_is_freed() {
    let budget = budget();
    let [owner, other] = [(); 2].map(|()| budget.track_query().unwrap());
    let small_ones = || Vec::from_iter((0..8 * 1_024).map(|_| black_box(vec![1_u8; 1_000])));
    let mut values = owner.enter(|| std::thread::spawn(carry_blocking(small_ones))).join().unwrap();
    values.push(hold(&owner, 20));
    assert_eq!((held(&owner), held(&other)), (28, 0));

    other.enter(|| drop(values));
    assert_eq!((held(&owner), held(&other), owner.peak() / MIB), (0, 0, 28));
}

#[test]
fn growing_and_shrinking_keep_the_content_and_the_count() {
    let tracker = budget().track_query().unwrap();
    let mut numbers = tracker.enter(|| (0..1 << 20).filter(|_| black_box(true)).collect::<Vec<u64>>());
    assert_eq!(held(&tracker), 8);
    numbers.truncate(1 << 18);
    tracker.enter(|| numbers.shrink_to_fit());
    assert_eq!(held(&tracker), 2);
    assert!(numbers.into_iter().eq(0..1 << 18));
}

#[test]
fn what_outlives_a_query_is_not_refunded_to_a_later_one() {
    let budget = budget();
    let cached = hold(&budget.track_query().unwrap(), 10);
    let mut later = Vec::new();
    for _ in 0..2 * COUNTERS {
        let tracker = budget.track_query().unwrap();
        later.push((hold(&tracker, 1), tracker));
        later.drain(..later.len().saturating_sub(COUNTERS / 64));
    }
    drop(cached);
    assert!(later.iter().all(|(_, tracker)| held(tracker) == 1));
}

#[test]
fn the_largest_query_gives_way_whoever_crosses_the_line() {
    let budget = budget();
    let [large, small] = [(); 2].map(|()| budget.track_query().unwrap());
    let _held = (hold(&large, 90), hold(&small, 5));
    assert_eq!((large.check(), small.check()), (Ok(()), Ok(())));

    let _more = hold(&small, 10);
    assert_eq!(small.check(), Ok(()));
    assert_eq!(large.check().unwrap_err().code, ErrorCode::QueryLimitExceeded);
}

#[test]
fn a_claim_takes_room_until_it_is_dropped() {
    let budget = budget();
    let [first, second] = [(); 2].map(|()| budget.track_query().unwrap());
    assert!(first.enter(|| claim(101 * MIB)).is_err());
    let claimed = first.claim(80 * MIB).unwrap();
    assert!(second.claim(80 * MIB).is_err());
    drop(claimed);
    assert!(second.claim(80 * MIB).is_ok());
}

#[test]
fn appends_take_room_from_queries_and_jobs_from_appends() {
    let budget = budget();
    let (query, job) = (budget.track_query().unwrap(), budget.track_job().unwrap());
    let [mut first, mut second] = [(); 2].map(|()| budget.admit_append().unwrap());
    first.resize(180 * MIB).unwrap();
    assert_eq!(query.available() / MIB, 59);

    second.resize(60 * MIB).unwrap();
    second.resize(MIB).unwrap();
    let _held = hold(&job, 40);
    assert_eq!(second.resize(60 * MIB).unwrap_err().code, ErrorCode::Overloaded);
    assert_eq!(second.resize(301 * MIB).unwrap_err().code, ErrorCode::TooLarge);
}
