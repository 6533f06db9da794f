//! Real stream servers and workers on one thread, in simulated time, over a bucket and a catalog that misbehave.
//!
//! A seed chooses the faults and the clients' requests. SQLite runs on threads of its own, so two runs of one seed
//! may order simultaneous events differently.

#![allow(clippy::unwrap_used)]

mod bucket;
mod checker;
mod clients;
mod cluster;
mod faults;
mod idle;
mod node;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cluster::{Cluster, TABLE};
use eddyline_api::ErrorCode;
use faults::{Fault, Line};
use futures::future::join_all;
use node::{Node, Role};
use tokio::time::{Instant, sleep, timeout};

const STORM: Duration = Duration::from_secs(15);
/// Once the faults have stopped, for the clients to finish, and again for the backlog and the garbage to go.
const RECOVERY: Duration = Duration::from_secs(120);
/// The simulation must notice each sabotage within this many seeds.
const SEEDS_PER_SABOTAGE: u64 = 500;

/// A safeguard taken away.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Sabotage {
    /// A create-only PUT overwrites.
    NoFencing,
    /// A takeover's seal is deleted with the entry before it.
    SealsCollected,
    /// A conversion retires its fragments a moment after it publishes its files.
    SwapInTwoSteps,
}

#[derive(Debug, Default)]
struct Tally {
    faults: BTreeMap<Fault, u64>,
    events: BTreeMap<&'static str, u64>,
}

async fn storm(cluster: &Arc<Cluster>) {
    let started = Instant::now();
    while started.elapsed() < STORM {
        cluster.weather.sleep_millis(200..1_500).await;
        cluster.disturb();
    }
    cluster.weather.end_storm();
    cluster.replace_lost_nodes();
}

/// Ends with the first broken promise.
async fn simulate(cluster: &Arc<Cluster>) -> Result<(), String> {
    cluster.weather.begin_storm();
    let clients = clients::start(cluster);
    storm(cluster).await;
    let finished = timeout(RECOVERY, join_all(clients)).await;
    cluster.checker.verdict()?;
    finished.map_err(|_| "the clients cannot finish")?.into_iter().for_each(Result::unwrap);

    // Requests that their clients gave up on may still be waiting in a paused node.
    sleep(faults::LONGEST_PAUSE.saturating_sub(cluster.weather.since_last_pause())).await;
    let deadline = Instant::now() + RECOVERY;
    while let Err(left) = check_settled(cluster).await {
        if Instant::now() > deadline {
            return Err(left);
        }
        sleep(Duration::from_secs(1)).await;
    }
    cluster.check_with_new_node().await
}

async fn check_settled(cluster: &Cluster) -> Result<(), String> {
    match cluster.records.unfinished().await {
        Some(left) => Err(format!("the catalog still has {left}")),
        None => cluster.bucket.check_only_holds(&cluster.records.files().await).await,
    }
}

fn run(seed: u64, sabotage: Option<Sabotage>, tally: &mut Tally) -> Result<(), String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let cluster = Cluster::start(seed, sabotage).await;
        let outcome = simulate(&cluster).await;
        cluster.weather.fired().into_iter().for_each(|fault| *tally.faults.entry(fault).or_default() += 1);
        for (event, count) in cluster.checker.events().into_iter().chain([("seals", cluster.bucket.seals())]) {
            *tally.events.entry(event).or_default() += count;
        }
        outcome
    })
}

fn from_environment(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn no_fault_loses_or_doubles_a_row_and_everything_settles_afterwards() {
    let (first, seeds) =
        (from_environment("EDDYLINE_SIMULATION_SEED", 0), from_environment("EDDYLINE_SIMULATION_SEEDS", 20));
    let mut tally = Tally::default();
    let failures = (first..first + seeds)
        .filter_map(|seed| Some(format!("seed {seed}: {}", run(seed, None, &mut tally).err()?)))
        .inspect(|failure| println!("{failure}"));
    assert_eq!(failures.collect::<Vec<_>>(), Vec::<String>::new());
    println!("{seeds} seeds passed: {tally:?}");
    assert_eq!(Vec::from_iter(tally.faults.into_keys()), Fault::ALL, "not every kind of fault fired");
    for event in ["acknowledged", "refused", "unknown, stored", "unknown, not stored", "reads", "edits", "seals"] {
        assert!(tally.events.get(event).is_some_and(|count| *count > 0), "no seed had any {event}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_finds_no_rows_succeeds_only_if_it_kept_its_turn() {
    let cluster = Cluster::start(0, None).await;
    let node = Node::join(&cluster, Role::Worker, Line::new(&cluster.weather)).await.unwrap();
    let table = node.streams.table(TABLE).await.unwrap();
    node.optimizer.begin_change(&table).await.unwrap().commit().await.unwrap();

    let change = node.optimizer.begin_change(&table).await.unwrap();
    node.catalog.revoke_stale_leases(Duration::ZERO).await.unwrap();
    assert_eq!(change.commit().await.unwrap_err().code, ErrorCode::Unavailable);
}

fn assert_caught(sabotage: Sabotage, symptom: &str) {
    let findings = (0..SEEDS_PER_SABOTAGE).filter_map(|seed| run(seed, Some(sabotage), &mut Tally::default()).err());
    let mut findings = findings.inspect(|finding| println!("{finding}"));
    assert!(findings.any(|finding| finding.contains(symptom)));
}

#[test]
fn it_catches_a_store_without_fencing() {
    assert_caught(Sabotage::NoFencing, checker::LOST);
}

#[test]
fn it_catches_a_collected_seal() {
    assert_caught(Sabotage::SealsCollected, checker::LOST);
}

#[test]
fn it_catches_a_swap_that_is_not_atomic() {
    assert_caught(Sabotage::SwapInTwoSteps, checker::DOUBLED);
}
