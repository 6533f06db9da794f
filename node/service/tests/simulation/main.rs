//! A fault-injection simulation: real services on one thread, in simulated time, over a faulty bucket, catalog and
//! network.
//!
//! Each run has a *storm*, during which `faults` are injected while `clients` write and read. The `checker` compares
//! every read with what the writers were told. After the storm, all background work must finish, and all garbage must
//! be deleted. A [`Sabotage`] disables one safeguard, to prove that the simulation would notice its absence.
//!
//! A seed chooses the faults and the clients' requests. SQLite runs on its own threads, so two runs of one seed may
//! order simultaneous events differently.

#![allow(clippy::unwrap_used)]

mod bucket;
mod checker;
mod clients;
mod cluster;
mod compactor;
mod faults;
mod node;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cluster::Cluster;
use eddyline_service::Service;
use faults::Fault;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

const STORM: Duration = Duration::from_secs(15);
/// The time limit for each of two phases after the faults stop. First the clients must finish. Then the compaction
/// backlog and the garbage must clear.
const RECOVERY: Duration = Duration::from_secs(120);
/// The simulation must notice each sabotage within this many seeds.
const SEEDS_PER_SABOTAGE: u64 = 500;
/// A run goes on for up to this many more seeds until every kind of fault and event has occurred.
const EXTRA_SEEDS: u64 = 200;

/// A deliberate bug that the simulation must detect.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Sabotage {
    /// A create-only PUT overwrites an existing object instead of failing, so a takeover cannot fence a log.
    NoFencing,
    /// The entry that fences a log is garbage-collected along with the next object.
    SealsCollected,
    /// A conversion retires its fragments a moment after it publishes its files.
    SwapInTwoSteps,
    /// Garbage collection ignores running readers.
    IgnoresPins,
    /// Parquet files are stored with their bytes reversed.
    GarbledFiles,
    /// A catalog that was rolled back passes for one that has the journal's last entry.
    RollbackUnnoticed,
}

#[derive(Debug, Default)]
struct Tally {
    faults: BTreeMap<Fault, u64>,
    events: BTreeMap<&'static str, u64>,
}

impl Tally {
    /// The kinds of fault and event that have not occurred.
    fn missing(&self) -> Vec<String> {
        let writes = ["acknowledged", "refused", "unknown, stored", "unknown, not stored", "expiring", "seals"];
        let events = writes.into_iter().chain(["reads", "deleted", "updated", "upserted", "undone", "optimized"]);
        let events = events.filter(|event| self.events.get(event).is_none_or(|count| *count == 0));
        let faults = Fault::ALL.into_iter().filter(|fault| !self.faults.contains_key(fault));
        events.map(str::to_owned).chain(faults.map(|fault| format!("{fault:?}"))).collect()
    }
}

async fn storm(cluster: &Arc<Cluster>) {
    let started = Instant::now();
    while started.elapsed() < STORM {
        cluster.injector.sleep_millis(200..1_500).await;
        cluster.disturb().await;
    }
    cluster.injector.end_storm();
    cluster.replace_lost_nodes();
}

/// Runs one simulation, and returns the first violated guarantee as an error.
async fn simulate(cluster: &Arc<Cluster>) -> Result<(), String> {
    cluster.injector.begin_storm();
    let clients = clients::start(cluster);
    storm(cluster).await;
    let finished = timeout(RECOVERY, join_all(clients)).await;
    cluster.checker.verdict()?;
    finished.map_err(|_| "the clients cannot finish")?.into_iter().for_each(Result::unwrap);

    // Requests that their clients gave up on may still be queued in a paused node. Wait until every pause is over.
    sleep(faults::LONGEST_PAUSE.saturating_sub(cluster.injector.since_last_pause())).await;
    let deadline = Instant::now() + RECOVERY;
    while let Err(left) = check_settled(cluster).await {
        cluster.checker.verdict()?;
        if Instant::now() > deadline {
            return Err(left);
        }
        sleep(Duration::from_secs(1)).await;
    }
    // Check that no pinned file was deleted. Skip the check if the catalog's clock jumped, because a jump can
    // legitimately end pins early. The queries' results are checked either way, since a query that loses its pin
    // retries.
    if !cluster.injector.fired().contains(&Fault::ClockJump) {
        cluster.bucket.check_pins_held(&cluster.records.lapsed_servers().await)?;
    }
    cluster.check_with_new_node().await
}

async fn check_settled(cluster: &Cluster) -> Result<(), String> {
    if cluster.recoveries.load(Relaxed) > 0 {
        return Err("the catalog is not recovered".into());
    }
    if let Some(left) = cluster.records.unfinished().await {
        return Err(format!("the catalog still has {left}"));
    }
    if cluster.features.has_retention {
        let expired = cluster.call(|node| async move { node.read("at IS NOT NULL").await }).await;
        if !expired.as_ref().is_ok_and(Vec::is_empty) {
            return Err(format!("rows should have expired: {expired:?}"));
        }
    }
    cluster.bucket.check_only_holds(&cluster.records.files().await).await
}

fn run(seed: u64, sabotage: Option<Sabotage>, tally: &mut Tally) -> Result<(), String> {
    let thread = std::thread::Builder::new().stack_size(Service::QUERY_STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, || run_here(seed, sabotage, tally)).unwrap().join().unwrap())
}

fn run_here(seed: u64, sabotage: Option<Sabotage>, tally: &mut Tally) -> Result<(), String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let cluster = Cluster::start(seed, sabotage).await;
        let outcome = simulate(&cluster).await;
        let outcome = outcome.map_err(|fault| format!("{fault}\n  last refusals: {:?}", cluster.last_refusals.lock()));
        cluster.injector.fired().into_iter().for_each(|fault| *tally.faults.entry(fault).or_default() += 1);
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
    let (mut failures, mut next) = (Vec::new(), first);
    while next < first + seeds || (next < first + seeds + EXTRA_SEEDS && !tally.missing().is_empty()) {
        let failure = run(next, None, &mut tally).err().map(|failure| format!("seed {next}: {failure}"));
        failures.extend(failure.inspect(|failure| println!("{failure}")));
        next += 1;
    }
    assert_eq!(failures, Vec::<String>::new());
    println!("{} seeds passed: {tally:?}", next - first);
    assert_eq!(tally.missing(), Vec::<String>::new(), "no seed had any of these");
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

#[test]
fn it_catches_collection_that_ignores_pins() {
    assert_caught(Sabotage::IgnoresPins, bucket::COLLECTED);
}

#[test]
fn it_catches_a_rollback_that_is_not_mended() {
    assert_caught(Sabotage::RollbackUnnoticed, checker::LOST);
}

#[test]
fn it_catches_a_job_that_fails() {
    assert_caught(Sabotage::GarbledFiles, node::FAILED);
}
