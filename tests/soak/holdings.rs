//! What this process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::common::process;

#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    pub resident_kib: usize,
    /// Allocated and not freed. It shows a leak long before the resident size does.
    pub heap_kib: usize,
    pub descriptors: usize,
    pub threads: usize,
}

impl Holdings {
    pub fn now() -> Self {
        let pid = std::process::id();
        Self {
            heap_kib: HEAP.load(Relaxed) >> 10,
            resident_kib: process::status(pid, "RssAnon"),
            descriptors: process::descriptors(pid).len(),
            threads: process::status(pid, "Threads"),
        }
    }
}

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
