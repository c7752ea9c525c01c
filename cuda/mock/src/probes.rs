//! What a test can count, and what it can make fail.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

static COUNTS: [AtomicUsize; Counter::UnfinishedCopies as usize + 1] =
    [const { AtomicUsize::new(0) }; _];
/// How many more calls until the one that fails, counting that one. Zero if none is to.
static COUNTDOWNS: [AtomicUsize; Failure::Pinning as usize + 1] =
    [const { AtomicUsize::new(0) }; _];

/// Something that the mock driver counts, over the whole process.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Counter {
    /// Calls of `cuInit`.
    Inits,
    /// Contexts made, primary or not.
    Contexts,
    /// The most host memory that was pinned at one time.
    PeakPinnedBytes,
    /// Waits for all the streams of a context, which `cuMemFree` makes too.
    ContextSynchronizations,
    /// Calls of `cuLaunchKernel`.
    KernelLaunches,
    /// Waits for unfinished work during which the real driver would keep a core busy.
    SpinningWaits,
    /// Calls of `cuEventQuery`.
    Queries,
    /// Copies between host and device.
    Copies,
    /// Those of them whose host memory was not pinned.
    PageableCopies,
    /// Those of them that may yet touch memory.
    UnfinishedCopies,
}

/// Something that the mock driver can make fail.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Failure {
    /// A copy to the host is refused with `CUDA_ERROR_UNKNOWN`. Earlier copies go on.
    IssueToHost,
    /// The same, to the device.
    IssueToDevice,
    /// A copy to the host is accepted, and then fails its context with `CUDA_ERROR_ECC_UNCORRECTABLE`.
    CopyToHost,
    /// The same, to the device.
    CopyToDevice,
    /// Pinning is refused with `CUDA_ERROR_OUT_OF_MEMORY`.
    Pinning,
}

impl Counter {
    pub(crate) fn add(self, change: isize) {
        COUNTS[self as usize].fetch_add(change as usize, SeqCst);
    }

    pub(crate) fn raise(self, level: usize) {
        COUNTS[self as usize].fetch_max(level, SeqCst);
    }
}

impl Failure {
    /// Counts a call, and says whether it is the one to fail.
    pub(crate) fn is_due(self) -> bool {
        COUNTDOWNS[self as usize].fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) == Ok(1)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMockCount(counter: Counter) -> usize {
    COUNTS[counter as usize].load(SeqCst)
}

#[unsafe(no_mangle)]
extern "C" fn cuMockInject(failure: Failure, successes: usize) {
    COUNTDOWNS[failure as usize].store(successes + 1, SeqCst);
}
