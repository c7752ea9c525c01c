//! Pages that something beside this process's threads may write: a card, or another process.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::ptr::NonNull;

use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use nix::unistd::{SysconfVar, sysconf};

/// Readable, writable and initialised. A forked child does not get it.
#[derive(Debug)]
pub(crate) struct Mapping(NonNull<[u8]>);

// SAFETY: it owns the pages, and its methods that reach them are unsafe.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Zeroes.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        let size = NonZero::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { mman::mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) }?;
        let mapping = Self(NonNull::slice_from_raw_parts(start.cast(), len));
        // SAFETY: it changes nothing in this process, and a child never uses its parent's links.
        unsafe { mman::madvise(start, len, MmapAdvise::MADV_DONTFORK) }?;
        Ok(mapping)
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.0.cast::<u8>().as_ptr() as usize;
        start..start + self.0.len()
    }

    /// # Safety
    ///
    /// Nothing writes these bytes while they are borrowed.
    pub(crate) unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: they are mapped, and the caller vouches for the rest.
        unsafe { self.part(range).as_ref() }
    }

    /// # Safety
    ///
    /// Nothing else reads or writes these bytes while they are borrowed.
    pub(crate) unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.part(range).as_mut() }
    }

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
