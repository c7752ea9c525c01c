//! Pages that an RDMA adapter or another process may write.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use nix::unistd::{SysconfVar, sysconf};

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Readable, writable and initialised. A forked child does not get it.
#[derive(Debug)]
pub(crate) struct Mapping(NonNull<[u8]>);

// SAFETY: it owns the pages, and its methods that reach them are unsafe.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps `len` bytes of zeroes.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing uses.
        Self::new(len, |size| unsafe {
            mman::mmap_anonymous(None, size, ACCESS, MapFlags::MAP_PRIVATE)
        })
    }

    /// Maps the start of `file`, which must be sealed so that it cannot shrink.
    pub(crate) fn shared(file: &impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: as above.
        Self::new(len, |size| unsafe {
            mman::mmap(None, size, ACCESS, MapFlags::MAP_SHARED, file, 0)
        })
    }

    fn new(
        len: usize,
        map: impl FnOnce(NonZero<usize>) -> nix::Result<NonNull<c_void>>,
    ) -> io::Result<Self> {
        let start = map(NonZero::new(len).ok_or(io::ErrorKind::InvalidInput)?)?;
        let mapping = Self(NonNull::slice_from_raw_parts(start.cast(), len));
        // SAFETY: it changes nothing in this process, and a child never uses its parent's links.
        unsafe { mman::madvise(start, len, MmapAdvise::MADV_DONTFORK) }?;
        Ok(mapping)
    }

    /// The word at `offset`, which is a multiple of its size.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset.is_multiple_of(8));
        assert!(offset / 8 < self.0.len() / 8);
        // SAFETY: it is mapped and aligned, and any bits are a value. Whoever borrows bytes sees to it that
        // nothing stores into them meanwhile.
        unsafe { self.0.cast::<AtomicU64>().add(offset / 8).as_ref() }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.0.cast::<u8>().as_ptr() as usize;
        start..start + self.0.len()
    }

    /// # Safety
    ///
    /// Nothing writes these bytes while they are borrowed.
    #[inline]
    pub(crate) unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: they are mapped, and the caller vouches for the rest.
        unsafe { self.part(range).as_ref() }
    }

    /// # Safety
    ///
    /// Nothing else reads or writes these bytes while they are borrowed.
    #[inline]
    pub(crate) unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.part(range).as_mut() }
    }

    #[inline]
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: the start is within the mapping, or at its end.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast().add(range.start) }, range.len())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours, and no borrow of it is left.
        let _ = unsafe { mman::munmap(self.0.cast(), self.0.len()) };
    }
}

/// The size of a page.
pub(crate) fn page_bytes() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(64 << 10, |bytes| bytes as usize)
}
