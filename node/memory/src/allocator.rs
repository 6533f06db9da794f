//! The global allocator: mimalloc, plus a count of the live bytes of each query and job.
//!
//! The last bytes of every allocation are a *tag*, which names the [`Counter`] that the allocation was added to.
//! Freeing the allocation subtracts it from that same counter, whichever thread frees it.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ffi::c_long;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicIsize, AtomicU32, Ordering::Relaxed};

use libmimalloc_sys::{mi_collect, mi_option_get, mi_option_set, mi_option_t};
use mimalloc::MiMalloc;

/// The most counters that can be in use at once.
pub const COUNTERS: usize = 4_096;
/// A thread keeps a local total of the bytes that it has allocated minus those it has freed. It adds that total to the
/// shared `Count` only once it reaches plus or minus this many bytes, so that threads seldom contend for the `Count`.
const UNPUBLISHED_BYTES: usize = 64 << 10;

/// Identifies a [`Counter`], whose slot in `COUNTS` is `tag % COUNTERS`. Each new counter gets a new tag, even if it
/// reuses a slot. This matters when an allocation, such as a cache entry, outlives its counter: the tags differ, so
/// freeing the allocation does not lower the count of the slot's next counter.
type Tag = u32;
const UNTAGGED: Tag = 0;

/// The state of one [`Counter`]. Aligned, so that each `Count` has a cache line of its own.
#[repr(align(64))]
struct Count {
    tag: AtomicU32,
    bytes: AtomicIsize,
    peak: AtomicIsize,
}

static COUNTS: [Count; COUNTERS] =
    [const { Count { tag: AtomicU32::new(UNTAGGED), bytes: AtomicIsize::new(0), peak: AtomicIsize::new(0) } };
        COUNTERS];
static NEXT_TAG: AtomicU32 = AtomicU32::new(1);

thread_local! {
    /// The tag for this thread's allocations, and the bytes that the thread has not yet added to that tag's `Count`.
    static CURRENT: Cell<(Tag, isize)> = const { Cell::new((UNTAGGED, 0)) };
}

fn count_of(tag: Tag) -> &'static Count {
    &COUNTS[tag as usize % COUNTERS]
}

fn publish(tag: Tag, bytes: isize) {
    let count = count_of(tag);
    if bytes != 0 && count.tag.load(Relaxed) == tag {
        count.peak.fetch_max(count.bytes.fetch_add(bytes, Relaxed).wrapping_add(bytes), Relaxed);
    }
}

fn record(tag: Tag, bytes: isize) {
    match CURRENT.get() {
        _ if tag == UNTAGGED => {}
        (current, _) if current != tag => publish(tag, bytes),
        (_, unpublished) => {
            let sum = unpublished.wrapping_add(bytes);
            let is_due = sum.unsigned_abs() >= UNPUBLISHED_BYTES;
            CURRENT.set((tag, if is_due { 0 } else { sum }));
            publish(tag, if is_due { sum } else { 0 });
        }
    }
}

fn with_current<T>(tag: Tag, work: impl FnOnce() -> T) -> T {
    struct Restore((Tag, isize));
    impl Drop for Restore {
        fn drop(&mut self) {
            let (tag, unpublished) = CURRENT.replace(self.0);
            publish(tag, unpublished);
        }
    }
    let _restore = Restore(CURRENT.replace((tag, 0)));
    work()
}

/// Runs `work` without charging its allocations to the current query or job. Use this to build a cache entry, which
/// the cache's own share of memory pays for.
pub fn for_cache<T>(work: impl FnOnce() -> T) -> T {
    with_current(UNTAGGED, work)
}

/// Counts the live bytes that were allocated inside [`Counter::charge`].
#[derive(Debug)]
pub struct Counter(Tag);

impl Counter {
    /// `None` if all `COUNTERS` are in use.
    pub fn new() -> Option<Self> {
        let is_free = |tag: &Tag| count_of(*tag).tag.compare_exchange(UNTAGGED, *tag, Relaxed, Relaxed).is_ok();
        let tag = (0..COUNTERS).map(|_| NEXT_TAG.fetch_add(1, Relaxed)).filter(|tag| *tag != UNTAGGED).find(is_free)?;
        count_of(tag).bytes.store(0, Relaxed);
        count_of(tag).peak.store(0, Relaxed);
        Some(Self(tag))
    }

    /// Runs `work`, and adds to this counter whatever this thread allocates meanwhile.
    pub fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        with_current(self.0, work)
    }

    pub fn bytes(&self) -> u64 {
        count_of(self.0).bytes.load(Relaxed).max(0) as u64
    }

    pub fn peak(&self) -> u64 {
        count_of(self.0).peak.load(Relaxed).max(0) as u64
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        count_of(self.0).tag.store(UNTAGGED, Relaxed);
    }
}

/// Install this as the `#[global_allocator]`. Under any other allocator, all counts stay 0.
pub struct Allocator;

/// The layout for `size` bytes and a tag. `None` if that overflows.
fn with_tag(size: usize, align: usize) -> Option<Layout> {
    Some(Layout::from_size_align(size.checked_add(size_of::<Tag>())?, align).ok()?.pad_to_align())
}

/// Writes this thread's tag at the end of a new block, and adds `size` to that tag's count. Does nothing if `block` is
/// null.
///
/// # Safety
/// `block` must be null, or be valid for writes of `size` bytes and a tag.
unsafe fn charged(block: *mut u8, size: usize) -> *mut u8 {
    if !block.is_null() {
        let (tag, _) = CURRENT.get();
        // SAFETY: the block has room for a tag after `size` bytes.
        unsafe { block.add(size).cast::<Tag>().write_unaligned(tag) };
        record(tag, size.cast_signed());
    }
    block
}

/// Returns a block's tag, and the layout that mimalloc allocated it with.
///
/// # Safety
/// `block` must be a live allocation of [`Allocator`] with this `layout`.
unsafe fn tag_of(block: *mut u8, layout: Layout) -> (Tag, Layout) {
    // SAFETY: when the block was allocated, `with_tag` succeeded for this layout, and `charged` wrote the tag.
    unsafe {
        let tag = block.add(layout.size()).cast::<Tag>().read_unaligned();
        (tag, with_tag(layout.size(), layout.align()).unwrap_unchecked())
    }
}

// SAFETY: each call goes to mimalloc, with the same alignment and room for the tag after the caller's bytes. Counting
// neither allocates nor panics.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = with_tag(layout.size(), layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: `whole` is not empty, and has room for the tag.
        unsafe { charged(MiMalloc.alloc(whole), layout.size()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = with_tag(layout.size(), layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: `whole` is not empty, and has room for the tag.
        unsafe { charged(MiMalloc.alloc_zeroed(whole), layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live allocation with its layout.
        unsafe {
            let (tag, whole) = tag_of(block, layout);
            record(tag, -layout.size().cast_signed());
            MiMalloc.dealloc(block, whole);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let Some(new) = with_tag(new_size, layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: the caller passes a live allocation with its layout, and `new` has room for the tag.
        unsafe {
            let (tag, whole) = tag_of(block, layout);
            let moved = MiMalloc.realloc(block, whole, new.size());
            if !moved.is_null() {
                record(tag, -layout.size().cast_signed());
            }
            charged(moved, new_size)
        }
    }
}

/// Returns free memory to the kernel now. This covers the calling thread's heap and the memory that no thread owns, but
/// not the heaps of other threads.
pub fn release_free_memory() {
    // SAFETY: `mi_collect` has no precondition, and frees no live block.
    unsafe { mi_collect(true) }
}

/// Turns frugal mode on or off. In that mode the allocator returns each free page to the kernel at once, and uses no
/// huge pages. This is slower, but keeps each idle thread from holding tens of MiB that no other thread can use.
pub fn set_frugal(is_frugal: bool) {
    /// `mi_option_purge_delay`, which the bindings leave out.
    const PURGE_DELAY: mi_option_t = 15;
    // SAFETY: mimalloc's options are plain integers, which it reads anew at each use.
    static USUAL_DELAY: LazyLock<c_long> = LazyLock::new(|| unsafe { mi_option_get(PURGE_DELAY) });
    let usual_delay = *USUAL_DELAY;
    // Release the pages that are already free first. Once the delay is 0, mimalloc no longer returns the pages whose
    // release it had postponed.
    release_free_memory();
    // SAFETY: this only sets an integer option, which mimalloc reads anew at each use.
    unsafe { mi_option_set(PURGE_DELAY, if is_frugal { 0 } else { usual_delay }) };
    #[cfg(target_os = "linux")]
    {
        // SAFETY: these requests take only integers, and affect only the size of pages that are yet to be mapped.
        static WERE_DISABLED: LazyLock<bool> =
            LazyLock::new(|| unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0_u64, 0_u64, 0_u64, 0_u64) } > 0);
        let are_disabled = u64::from(*WERE_DISABLED || is_frugal);
        // SAFETY: this request takes only integers, and affects only the size of pages that are yet to be mapped.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, are_disabled, 0_u64, 0_u64, 0_u64) };
    }
}
