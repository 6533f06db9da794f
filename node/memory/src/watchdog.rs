//! Watches the process's resident memory, and cancels the largest query before the kernel would kill the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::allocator::{release_free_memory, set_frugal};
use crate::metrics::METRICS;
use crate::{Budget, Limits};

const BUSY_PAUSE: Duration = Duration::from_millis(5);
const IDLE_PAUSE: Duration = Duration::from_millis(50);
/// A node with less memory than this never lets the allocator keep free memory. Huge pages and freed blocks add up to
/// about 100 MiB, which such a node cannot spare.
const SMALL_NODE_BYTES: u64 = 1 << 30;
/// The allocator stops keeping free memory when resident memory exceeds the caches' share by this percentage of the
/// node's limit.
const FRUGAL_ABOVE: u64 = 20;
/// When resident memory is above this percentage of the node's limit, idle threads return free memory to the kernel.
const RELEASE_ABOVE: u64 = 60;
/// When resident memory is above this percentage of the node's limit, queries are cancelled one at a time.
const CANCEL_ABOVE: u64 = 85;
/// When resident memory is above this percentage of the node's limit, the watchdog cancels another query without
/// waiting for the queries that it cancelled before to free their memory.
const HURRY_ABOVE: u64 = 92;

static IS_FRUGAL: AtomicBool = AtomicBool::new(false);
static SHOULD_RELEASE: AtomicBool = AtomicBool::new(false);

/// The memory that this process may use: the lowest limit of its cgroups, or else the machine's memory.
pub fn memory_limit() -> Result<u64, sysinfo::Error> {
    let mut system = System::new()?;
    system.refresh_memory();
    let pid = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(sysinfo::Process::cgroup_limits);
    Ok(limits.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}

/// The process's resident memory, without the pages that the kernel can reclaim, such as those of the executable.
#[cfg(target_os = "linux")]
fn resident_bytes() -> Option<u64> {
    let pages = procfs::process::Process::myself().ok()?.statm().ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

#[cfg(not(target_os = "linux"))]
fn resident_bytes() -> Option<u64> {
    None
}

/// Starts the watchdog on a thread of its own, where busy runtimes cannot delay it. It ends when `budget` is dropped.
pub fn start(budget: &Arc<Budget>) -> std::io::Result<()> {
    let budget = Arc::downgrade(budget);
    let watch = move || {
        while let Some(pause) = budget.upgrade().map(|budget| look(&budget)) {
            std::thread::sleep(pause);
        }
    };
    std::thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
}

/// Call this when a thread runs out of work. Only the thread itself can give back the free memory of its heap.
pub fn on_idle() {
    if SHOULD_RELEASE.load(Relaxed) {
        release_free_memory();
    }
}

/// Checks the memory once, and releases free memory or cancels a query if needed. Returns the time until the next
/// check.
fn look(budget: &Budget) -> Duration {
    let percent = || resident_bytes().unwrap_or(0) * 100 / budget.limits.total.max(1);
    let used = percent();
    let Limits { total, caches, .. } = budget.limits;
    let is_frugal = used > RELEASE_ABOVE.min(FRUGAL_ABOVE + caches * 100 / total.max(1)) || total < SMALL_NODE_BYTES;
    if IS_FRUGAL.swap(is_frugal, Relaxed) != is_frugal {
        set_frugal(is_frugal);
    }
    SHOULD_RELEASE.store(used > RELEASE_ABOVE, Relaxed);
    on_idle();
    let (usage, percent) = (budget.enforce(), percent());
    METRICS.query_bytes.set((usage.running + usage.leaving).cast_signed());
    METRICS.job_bytes.set(usage.jobs.cast_signed());
    let is_strained = percent > CANCEL_ABOVE;
    if budget.is_strained.swap(is_strained, Relaxed) != is_strained {
        tracing::debug!(percent, usage.running, usage.leaving, usage.jobs, "resident memory crossed the guard's line");
    }
    // If all running queries together hold at most `small` bytes, none is cancelled, since that would free next to
    // nothing.
    let small = budget.limits.total / 32;
    if percent > HURRY_ABOVE || (is_strained && usage.leaving < small) {
        budget.cancel_largest(small, &format!("the node has used {percent}% of its memory"));
    }
    if usage.queries == 0 { IDLE_PAUSE } else { BUSY_PAUSE }
}
