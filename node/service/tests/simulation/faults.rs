//! Fault injection: the kinds of fault, and when they fire. Faults fire only during the phase of a simulation that is
//! called the *storm*.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::link::{InFlight, Link, LinkFuture};
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep, sleep_until};

/// Long enough for a takeover, a conversion, and garbage collection of the converted log.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(16);
const FIRST_MILLISECOND: i64 = 1_800_000_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Store,
    Catalog,
    Peer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    FailsBefore(Target),
    FailsAfter(Target),
    Stall(Target),
    /// A file read is so slow that a merge can replace the file, and garbage collection delete it, in the meantime.
    SlowRead,
    /// A PUT reports failure but takes effect later, after subsequent requests.
    LateWrite,
    /// A create-only PUT is told that the object exists, though it does not.
    FalseConflict,
    Crash,
    Pause,
    /// A server hands its streams over and leaves.
    Departure,
    ClockJump,
    /// The catalog is replaced by an earlier copy, as in a failover to a replica that is behind.
    Rollback,
    /// The catalog is replaced by an empty one, and rebuilt by `recover`.
    CatalogLost,
}

impl Fault {
    pub const ALL: [Self; 18] = [
        Self::FailsBefore(Target::Store),
        Self::FailsBefore(Target::Catalog),
        Self::FailsBefore(Target::Peer),
        Self::FailsAfter(Target::Store),
        Self::FailsAfter(Target::Catalog),
        Self::FailsAfter(Target::Peer),
        Self::Stall(Target::Store),
        Self::Stall(Target::Catalog),
        Self::Stall(Target::Peer),
        Self::SlowRead,
        Self::LateWrite,
        Self::FalseConflict,
        Self::Crash,
        Self::Pause,
        Self::Departure,
        Self::ClockJump,
        Self::Rollback,
        Self::CatalogLost,
    ];
}

/// The random number generator, fault rates and clock that all nodes share.
pub struct FaultInjector {
    state: Mutex<State>,
    started: Instant,
    /// How often the catalog's database has been replaced.
    incarnation: AtomicU64,
    /// Held for reading by each request to the catalog.
    catalog_in_use: Arc<RwLock<()>>,
}

struct State {
    rng: Rng,
    /// A multiplier on each fault's probability. Empty before `begin_storm` and after `end_storm`, so that no fault
    /// fires then.
    harshness: BTreeMap<Fault, f64>,
    fired: Vec<Fault>,
    last_pause: Instant,
    skew_millis: i64,
    hold: Weak<mpsc::Sender<()>>,
}

impl FaultInjector {
    pub fn new(seed: u64) -> Arc<Self> {
        let started = Instant::now();
        let state = State {
            rng: Rng::with_seed(seed),
            harshness: BTreeMap::new(),
            fired: Vec::new(),
            last_pause: started,
            skew_millis: 0,
            hold: Weak::new(),
        };
        Arc::new(Self { state: Mutex::new(state), started, incarnation: 0.into(), catalog_in_use: Arc::default() })
    }

    /// Starts injecting faults. Each seed picks its own rate for each kind of fault, because frequent faults of one
    /// kind can hide bugs that another kind would expose.
    pub fn begin_storm(&self) {
        let harshness = Fault::ALL.map(|fault| (fault, [0.0, 0.5, 1.0, 4.0][self.pick(0..4) as usize]));
        self.state.lock().harshness = harshness.into();
    }

    pub fn end_storm(&self) {
        self.state.lock().harshness.clear();
    }

    pub fn is_stormy(&self) -> bool {
        !self.state.lock().harshness.is_empty()
    }

    pub fn pick(&self, range: Range<u64>) -> u64 {
        self.state.lock().rng.u64(range)
    }

    pub async fn sleep_millis(&self, range: Range<u64>) {
        sleep(Duration::from_millis(self.pick(range))).await;
    }

    pub fn strikes(&self, fault: Fault, chance: f64) -> bool {
        let mut state = self.state.lock();
        let strikes = state.rng.f64() < chance * state.harshness.get(&fault).unwrap_or(&0.0);
        state.fired.extend(strikes.then_some(fault));
        strikes
    }

    pub fn fired(&self) -> Vec<Fault> {
        self.state.lock().fired.clone()
    }

    pub fn since_last_pause(&self) -> Duration {
        self.state.lock().last_pause.elapsed()
    }

    /// Sets the catalog's clock back or forward by seconds, or forward beyond the term of every lease.
    pub fn jump_clock(&self) {
        let millis = if self.pick(0..4) == 0 { 700_000 } else { self.pick(0..16_000).cast_signed() - 8_000 };
        self.state.lock().skew_millis += millis;
    }

    /// Runs `replace` between two requests to the catalog, and gives the database a new incarnation.
    pub async fn replace_catalog(&self, replace: impl Future<Output = ()>) {
        let _exclusive = self.catalog_in_use.write().await;
        replace.await;
        self.incarnation.fetch_add(1, SeqCst);
    }

    /// Freezes simulated time until the returned guard is dropped, so that no timeout fires while SQLite works on its
    /// own thread. The guard keeps a blocking task alive, and Tokio does not advance a paused clock while such a task
    /// runs.
    pub fn hold_time(&self) -> InFlight {
        let mut state = self.state.lock();
        let hold = state.hold.upgrade().unwrap_or_else(|| {
            let (sender, dropped) = mpsc::channel();
            tokio::task::spawn_blocking(move || dropped.recv());
            Arc::new(sender)
        });
        state.hold = Arc::downgrade(&hold);
        Box::new(hold)
    }
}

/// A node's only connection to the store, the catalog and its peers, also called its *line*. Holding up all traffic on
/// it simulates a pause of the node, and cutting it simulates a crash.
pub struct NodeLink {
    pub injector: Arc<FaultInjector>,
    /// The node's server id, set once it has joined.
    pub server: OnceLock<u64>,
    /// When the latest pause ends or ended. `None` after a crash.
    held_until: Mutex<Option<Instant>>,
}

impl NodeLink {
    pub fn new(injector: &Arc<FaultInjector>) -> Arc<Self> {
        Arc::new(Self {
            injector: injector.clone(),
            server: OnceLock::new(),
            held_until: Mutex::new(Some(Instant::now())),
        })
    }

    pub fn cut(&self) {
        *self.held_until.lock() = None;
    }

    pub fn is_cut(&self) -> bool {
        self.held_until.lock().is_none()
    }

    /// Waits until the node is not paused. Never returns after a crash.
    pub async fn running(&self) {
        loop {
            let held_until = *self.held_until.lock();
            match held_until {
                Some(until) if until <= Instant::now() => return,
                Some(until) => sleep_until(until).await,
                None => std::future::pending().await,
            }
        }
    }

    pub async fn request(&self, place: Target) -> Result<()> {
        self.travel(place, Fault::FailsBefore(place)).await
    }

    pub async fn reply(&self, place: Target) -> Result<()> {
        self.travel(place, Fault::FailsAfter(place)).await
    }

    /// May pause or crash the node. Called just before and after requests, where stopping does the most harm. `chance`
    /// is the base probability of a pause, and is highest for writes to the store.
    pub async fn maybe_stop(&self, chance: f64) {
        self.running().await;
        if self.injector.strikes(Fault::Crash, chance / 2.0) {
            self.cut();
        } else if self.injector.strikes(Fault::Pause, chance) {
            let pause = Duration::from_millis(self.injector.pick(500..LONGEST_PAUSE.as_millis() as u64));
            self.injector.state.lock().last_pause = Instant::now();
            *self.held_until.lock() = Some(Instant::now() + pause);
        }
        self.running().await;
    }

    async fn travel(&self, place: Target, failure: Fault) -> Result<()> {
        let stalls = self.injector.strikes(Fault::Stall(place), 0.003);
        self.injector.sleep_millis(if stalls { 100..4_000 } else { 1..8 }).await;
        self.maybe_stop(0.0002).await;
        if self.injector.strikes(failure, 0.015) { Err(Error::unavailable(format!("{failure:?}"))) } else { Ok(()) }
    }
}

impl Link for NodeLink {
    fn send(&self) -> LinkFuture<'_, InFlight> {
        Box::pin(async {
            self.request(Target::Catalog).await?;
            let in_use = self.injector.catalog_in_use.clone().read_owned().await;
            Ok(Box::new((in_use, self.injector.hold_time())) as InFlight)
        })
    }

    fn receive(&self) -> LinkFuture<'_, ()> {
        Box::pin(self.reply(Target::Catalog))
    }

    fn incarnation(&self) -> u64 {
        self.injector.incarnation.load(SeqCst)
    }

    fn now(&self) -> u64 {
        let elapsed = self.injector.started.elapsed().as_millis() as i64;
        (FIRST_MILLISECOND + elapsed + self.injector.state.lock().skew_millis).cast_unsigned()
    }
}
