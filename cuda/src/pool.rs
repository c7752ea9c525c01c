//! The host memory that windows pass through.
//!
//! One pool serves the process. It grows by slabs and never shrinks, since the driver synchronises
//! the whole device to release pinned memory. The slabs are our own allocations, which the driver only
//! pins, so they stay valid whatever becomes of its contexts.

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use offset_allocator::{Allocation, Allocator};
use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind};

pub(crate) const SLAB_BYTES: usize = 16 << 20;
pub(crate) const MAX_SLABS: usize = 4;
/// The longest buffer.
pub(crate) const MAX_BUFFER_BYTES: usize = 2 << 20;
const UNIT_BYTES: usize = 256;
const MAX_BUFFERS_PER_SLAB: u32 = 8192;
/// The largest base page of any platform.
const PAGE_BYTES: usize = 64 << 10;

/// Each slab's free space and address.
static SLABS: Mutex<Vec<(Allocator, usize)>> = Mutex::new(Vec::new());

/// Initialised bytes that nothing else refers to.
pub(crate) struct Buffer {
    bytes: NonNull<[u8]>,
    /// Its slab's index and address, and its allocation within the slab. A buffer without these is a `Box`.
    in_slab: Option<(usize, usize, Allocation)>,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Buffer {}

impl Buffer {
    /// A buffer from the pool, unless that is used up.
    pub(crate) fn pinned(len: usize) -> Option<Self> {
        assert!((1..=MAX_BUFFER_BYTES).contains(&len));
        let mut slabs = SLABS.lock();
        for index in 0..MAX_SLABS {
            if index == slabs.len() {
                let layout = Layout::from_size_align(SLAB_BYTES, PAGE_BYTES).ok()?;
                // SAFETY: the size is not zero.
                let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
                let units = (SLAB_BYTES / UNIT_BYTES) as u32;
                let space = Allocator::with_max_allocs(units, MAX_BUFFERS_PER_SLAB);
                slabs.push((space, start.as_ptr() as usize));
            }
            let (space, slab) = &mut slabs[index];
            if let Some(allocation) = space.allocate(len.div_ceil(UNIT_BYTES) as u32) {
                let start =
                    NonNull::new((*slab + allocation.offset as usize * UNIT_BYTES) as *mut u8)?;
                let bytes = NonNull::slice_from_raw_parts(start, len);
                return Some(Self { bytes, in_slab: Some((index, *slab, allocation)) });
            }
        }
        None
    }

    /// A buffer from the heap. The driver copies to and from it more slowly.
    pub(crate) fn pageable(len: usize) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        let refused = |_| Fault::new(FaultKind::System, format!("cannot allocate {len} bytes"));
        bytes.try_reserve_exact(len).map_err(refused)?;
        bytes.resize(len, 0);
        Ok(Self { bytes: Box::leak(bytes.into_boxed_slice()).into(), in_slab: None })
    }

    /// The index and the address of its slab.
    pub(crate) fn slab(&self) -> Option<(usize, usize)> {
        self.in_slab.as_ref().map(|(index, address, _)| (*index, *address))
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
        match self.in_slab.take() {
            Some((index, _, allocation)) => SLABS.lock()[index].0.free(allocation),
            // SAFETY: it was leaked from a `Box`, and is not used again.
            None => drop(unsafe { Box::from_raw(self.bytes.as_ptr()) }),
        }
    }
}
