//! The host memory that windows pass through.
//!
//! One pool serves the process, and is never released, since the driver synchronises the whole device to release
//! pinned memory. It is our own allocation, which the driver only pins, so it stays valid whatever becomes of the
//! contexts.
//!
//! No call waits for the pinning. CUDA does not promise that pinning returns while kernels run, and one of those may
//! be NCCL's, waiting for a peer that first needs our call to end. So a thread of its own pins the pool, once. Until
//! then the driver copies to and from the same memory more slowly.

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{LazyLock, Once};
use std::thread;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use offset_allocator::{Allocation, Allocator};
use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind};

use crate::api;
use crate::driver::Context;

const POOL_BYTES: usize = 64 << 20;
/// The longest buffer.
pub(crate) const MAX_BUFFER_BYTES: usize = 2 << 20;
const UNIT_BYTES: usize = 256;
const MAX_BUFFERS: u32 = 32 << 10;
/// The largest base page of any platform.
const PAGE_BYTES: usize = 64 << 10;

/// The pool's free space and address, unless there was no memory for it.
static POOL: LazyLock<Option<(Mutex<Allocator>, usize)>> = LazyLock::new(|| {
    // Only an allocation with no special alignment gets its zeroes without touching its pages.
    // SAFETY: the size is not zero.
    let start = NonNull::new(unsafe {
        alloc::alloc_zeroed(Layout::new::<[u8; POOL_BYTES + PAGE_BYTES]>())
    })?;
    let space = Allocator::with_max_allocs((POOL_BYTES / UNIT_BYTES) as u32, MAX_BUFFERS);
    Some((Mutex::new(space), (start.as_ptr() as usize).next_multiple_of(PAGE_BYTES)))
});

/// Initialised bytes that nothing else refers to.
pub(crate) struct Buffer {
    bytes: NonNull<[u8]>,
    /// Its place in the pool. A buffer without one is a `Box`.
    allocation: Option<Allocation>,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Buffer {}

/// Starts pinning the pool for all contexts, unless that has been tried. If it fails, the copies are only slower.
pub(crate) fn pin(context: Context) {
    static STARTED: Once = Once::new();
    // The program may destroy any other context before the thread has finished with it.
    if STARTED.is_completed() || !context.is_primary() {
        return;
    }
    let register = move || {
        if let (Some((_, start)), Ok(_current)) = (&*POOL, context.enter()) {
            // SAFETY: the pool is that long, and is never freed.
            let _ = unsafe {
                api::cuMemHostRegister_v2(*start as *mut _, POOL_BYTES, CU_MEMHOSTREGISTER_PORTABLE)
            };
        }
    };
    STARTED.call_once(|| drop(thread::Builder::new().name("ringway-pin".into()).spawn(register)));
}

impl Buffer {
    /// A buffer from the pool, unless that is used up.
    pub(crate) fn pooled(len: usize) -> Option<Self> {
        assert!((1..=MAX_BUFFER_BYTES).contains(&len));
        let (space, pool) = POOL.as_ref()?;
        let allocation = space.lock().allocate(len.div_ceil(UNIT_BYTES) as u32)?;
        let start = NonNull::new((pool + allocation.offset as usize * UNIT_BYTES) as *mut u8)?;
        Some(Self {
            bytes: NonNull::slice_from_raw_parts(start, len),
            allocation: Some(allocation),
        })
    }

    /// A buffer from the heap. The driver copies to and from it more slowly.
    pub(crate) fn pageable(len: usize) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        let refused = |_| Fault::new(FaultKind::System, format!("cannot allocate {len} bytes"));
        bytes.try_reserve_exact(len).map_err(refused)?;
        bytes.resize(len, 0);
        Ok(Self { bytes: Box::leak(bytes.into_boxed_slice()).into(), allocation: None })
    }

    /// The buffer's address for the driver, which reads and writes it without a reference.
    pub(crate) fn start(&self) -> *mut u8 {
        self.bytes.as_ptr().cast()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours. A copier holds the buffer while a copy runs.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match self.allocation.take() {
            Some(allocation) => POOL.iter().for_each(|(space, _)| space.lock().free(allocation)),
            // SAFETY: it was leaked from a `Box`, and is not used again.
            None => drop(unsafe { Box::from_raw(self.bytes.as_ptr()) }),
        }
    }
}
