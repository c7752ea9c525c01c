//! Device memory, and the host memory that is pinned.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::context;
use crate::handles::Handle;
use crate::probes::{Counter, Failure};
use crate::status::{Error, Out, Result, Status, call, put, require};
use crate::{device, stream};

const JUNK: u8 = 0xa5;

static ALLOCATIONS: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
static PINNED: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

/// Its addresses are reserved with no access, and its bytes lie elsewhere.
struct Allocation {
    addresses: Range<usize>,
    device: c_int,
    /// Null for memory from a stream's pool, which belongs to the device.
    context: Handle,
    /// Gone once it is freed.
    bytes: Mutex<Option<Vec<u8>>>,
}

struct Pinned {
    addresses: Range<usize>,
    context: Handle,
}

/// A range of device memory that was valid when work on it was queued.
pub struct Span(Arc<Allocation>, Range<usize>);

impl Span {
    pub fn new(address: usize, bytes: usize) -> Result<Self> {
        let allocation = find(address).ok_or(Error::InvalidValue)?;
        require(bytes <= allocation.addresses.end - address, Error::InvalidValue)?;
        let start = address - allocation.addresses.start;
        Ok(Self(allocation, start..start + bytes))
    }

    pub fn touch<R>(&self, work: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let mut bytes = self.0.bytes.lock();
        Ok(work(&mut bytes.as_mut().ok_or(Error::IllegalAddress)?[self.1.clone()]))
    }
}

/// Whether a range of host memory is pinned. The driver refuses one that is so only in part.
pub fn is_pinned(address: usize, bytes: usize) -> Result<bool> {
    match PINNED.lock().iter().find(|pinned| pinned.addresses.contains(&address)) {
        Some(pinned) if bytes > pinned.addresses.end - address => Err(Error::InvalidValue),
        found => Ok(found.is_some()),
    }
}

/// Frees and unpins what belonged to a context.
pub fn forget(context: Handle) {
    ALLOCATIONS.lock().retain(|_, allocation| allocation.context != context);
    PINNED.lock().retain(|pinned| pinned.context != context);
}

fn find(address: usize) -> Option<Arc<Allocation>> {
    let allocations = ALLOCATIONS.lock();
    let (_, allocation) = allocations.range(..=address).next_back()?;
    allocation.addresses.contains(&address).then(|| allocation.clone())
}

/// The reservation is never given back, so no later allocation can make a stale address valid.
fn allocate(bytes: usize, device: c_int, context: Handle) -> Result<usize> {
    require(bytes <= device::MEMORY_BYTES, Error::OutOfMemory)?;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes + 1, libc::PROT_NONE, flags, -1, 0) };
    require(start != libc::MAP_FAILED, Error::OutOfMemory)?;
    let start = start as usize;
    let (addresses, bytes) = (start..start + bytes, Mutex::new(Some(vec![JUNK; bytes])));
    ALLOCATIONS.lock().insert(start, Arc::new(Allocation { addresses, device, context, bytes }));
    Ok(start)
}

fn free(address: usize) -> Result {
    let allocation = ALLOCATIONS.lock().remove(&address).ok_or(Error::InvalidValue)?;
    *allocation.bytes.lock() = None;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<usize>, bytes: usize) -> Status {
    call(|| {
        let context = context::current()?;
        require(bytes > 0, Error::InvalidValue)?;
        put(out, allocate(bytes, context.device, context.handle)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> Status {
    call(|| context::current()?.synchronize().and_then(|()| free(address)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<usize>, bytes: usize, stream: Handle) -> Status {
    call(|| {
        let context = &stream::find(stream)?.context;
        context.check()?;
        put(out, if bytes == 0 { 0 } else { allocate(bytes, context.device, 0)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: usize, stream: Handle) -> Status {
    call(|| match address {
        0 => Ok(()),
        _ => stream::find(stream)?.submit(move || free(address)).map(drop),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: usize, bytes: usize, _flags: u32) -> Status {
    call(|| {
        let (context, end) = (context::current()?.handle, start + bytes);
        require(start != 0 && bytes > 0, Error::InvalidValue)?;
        require(!Failure::Pinning.is_due(), Error::OutOfMemory)?;
        let ends = context::current()?.streams.lock().ends();
        ends.iter().for_each(stream::Mark::wait);
        let mut pinned = PINNED.lock();
        let overlaps = |old: &Pinned| old.addresses.start < end && start < old.addresses.end;
        require(!pinned.iter().any(overlaps), Error::AlreadyRegistered)?;
        pinned.push(Pinned { addresses: start..end, context });
        Counter::PeakPinnedBytes.raise(pinned.iter().map(|pinned| pinned.addresses.len()).sum());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: usize) -> Status {
    call(|| {
        context::current()?;
        let mut pinned = PINNED.lock();
        let index = pinned.iter().position(|pinned| pinned.addresses.start == start);
        pinned.swap_remove(index.ok_or(Error::NotRegistered)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(out: *mut c_void, name: u32, address: usize) -> Status {
    const CONTEXT: u32 = 1;
    const MEMORY_TYPE: u32 = 2;
    const DEVICE_ORDINAL: u32 = 9;
    const RANGE_START: u32 = 11;
    const RANGE_SIZE: u32 = 12;
    const ON_HOST: c_int = 1;
    const ON_DEVICE: c_int = 2;
    // SAFETY: the caller gives room for the attribute's type, which is an `int` for these.
    let int = |value: c_int| put(unsafe { out.cast::<MaybeUninit<_>>().as_mut() }, value);
    // SAFETY: likewise, and as wide as a pointer for these.
    let wide = |value: usize| put(unsafe { out.cast::<MaybeUninit<_>>().as_mut() }, value);
    call(|| match (find(address), name) {
        (Some(allocation), CONTEXT) => wide(allocation.context),
        (Some(_), MEMORY_TYPE) => int(ON_DEVICE),
        (Some(allocation), DEVICE_ORDINAL) => int(allocation.device),
        (Some(allocation), RANGE_START) => wide(allocation.addresses.start),
        (Some(allocation), RANGE_SIZE) => wide(allocation.addresses.len()),
        (None, _) if !is_pinned(address, 1)? => Err(Error::InvalidValue),
        (None, MEMORY_TYPE) => int(ON_HOST),
        _ => Err(Error::NotSupported),
    })
}
