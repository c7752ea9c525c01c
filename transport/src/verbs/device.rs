//! libibverbs' objects for one adapter: its context, memory regions and completion queues.
//!
//! Each object keeps alive what it depends on, and is released on drop. libibverbs' calls may be made
//! from any thread.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::Zeroable;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use ringway_base::os::fork::CloseInChild;

use super::abi;
use super::library::Library;

/// An adapter in the library's list. It need not be open.
pub(super) struct Listing {
    pub(super) name: String,
    /// False for iWARP, EFA and others that have no reliable connections of InfiniBand's kind.
    pub(super) is_ib_transport: bool,
}

/// A context and its protection domain.
pub(super) struct Device {
    pub(super) library: &'static Library,
    pub(super) ops: abi::Ops,
    context: NonNull<abi::Context>,
    /// Null only while it is being made.
    pub(super) domain: *mut abi::Pd,
    marks: Vec<CloseInChild>,
}

/// A memory region that is registered with an adapter.
pub(super) struct Region {
    device: Arc<Device>,
    raw: NonNull<abi::Mr>,
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
}

/// A completion queue, and the channel on which a thread can sleep for it.
pub(super) struct CompletionQueue {
    pub(super) device: Arc<Device>,
    channel: NonNull<abi::CompChannel>,
    /// Null only while it is being made.
    pub(super) raw: *mut abi::Cq,
    mark: Option<CloseInChild>,
}

macro_rules! thread_safe {
    ($($type:ty),*) => {$(
        // SAFETY: libibverbs' objects belong to no thread.
        unsafe impl Send for $type {}
        // SAFETY: libibverbs locks whatever its calls share.
        unsafe impl Sync for $type {}
    )*};
}
thread_safe!(Device, Region, CompletionQueue);

/// The adapters that the library has a driver for. The list is empty if the kernel has no RDMA support.
pub(super) fn list(library: &Library) -> Vec<Listing> {
    with_list(library, |devices| devices.iter().map(|&device| describe(device)).collect())
}

fn describe(device: *mut abi::Device) -> Listing {
    // SAFETY: it is from a list that has not been freed, and its name ends in a zero.
    unsafe {
        let name = CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy().into();
        Listing { name, is_ib_transport: (*device).transport_type == abi::TRANSPORT_IB }
    }
}

fn with_list<T>(library: &Library, read: impl FnOnce(&[*mut abi::Device]) -> T) -> T {
    let mut count = 0;
    // SAFETY: it writes the count, and returns null or that many devices, which last until they are
    // freed here. One that has been opened lasts longer.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return read(&[]);
        }
        let outcome = read(std::slice::from_raw_parts(list, count as usize));
        (library.ibv_free_device_list)(list);
        outcome
    }
}

impl Device {
    pub(super) fn open(library: &'static Library, name: &str) -> io::Result<Arc<Self>> {
        let context = with_list(library, |devices| {
            let device = devices.iter().find(|&&device| describe(device).name == name);
            let device = device.ok_or(io::ErrorKind::NotFound)?;
            // SAFETY: it is from the list.
            made(unsafe { (library.ibv_open_device)(*device) })
        })?;
        // SAFETY: the context is open, and so are its descriptors. These fields never change.
        let (ops, marks) = unsafe {
            let abi::Context { ops, cmd_fd, async_fd, .. } = *context.as_ptr();
            let open = [cmd_fd, async_fd].into_iter().filter(|&fd| fd >= 0);
            (ops, open.map(|fd| CloseInChild::mark(&BorrowedFd::borrow_raw(fd))).collect())
        };
        let mut device = Self { library, ops, context, domain: ptr::null_mut(), marks };
        // SAFETY: the context is open.
        device.domain = made(unsafe { (library.ibv_alloc_pd)(context.as_ptr()) })?.as_ptr();
        Ok(Arc::new(device))
    }

    /// Queries a port. Ports are numbered from 1, with no gaps.
    pub(super) fn port(&self, number: u8) -> Option<abi::PortAttr> {
        let mut port = abi::PortAttr::zeroed();
        // SAFETY: the context is open, and the structure is longer than any release's.
        let code =
            unsafe { (self.library.ibv_query_port)(self.context.as_ptr(), number, &mut port) };
        (code == 0).then_some(port)
    }

    /// Queries a GID. It returns `None` for an unused entry of the table.
    pub(super) fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let (mut gid, query) = (abi::Gid::zeroed(), self.library.ibv_query_gid);
        // SAFETY: the context is open, and it writes one GID.
        let code = unsafe { query(self.context.as_ptr(), port, index.into(), &mut gid) };
        // On InfiniBand, an unused entry still has the subnet's prefix.
        let unused = gid.0 == [0; 16] || (gid.0[..2] == [0xfe, 0x80] && gid.0[8..] == [0; 8]);
        (code == 0 && !unused).then_some(gid.0)
    }

    /// Queries a partition key. It returns `None` for an unused entry of the table.
    pub(super) fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let (mut key, query) = (0, self.library.ibv_query_pkey);
        // SAFETY: the context is open, and it writes one key.
        let code = unsafe { query(self.context.as_ptr(), port, index.into(), &mut key) };
        Some(u16::from_be(key)).filter(|key| code == 0 && key << 1 != 0)
    }

    /// The library's description of a completion's status.
    pub(super) fn explain(&self, status: u32) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { CStr::from_ptr((self.library.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }

    /// Registers the pages at these addresses. The adapter keeps using those physical pages even if the mapping
    /// changes.
    ///
    /// # Safety
    ///
    /// A peer that is told the region's remote key may write the memory until its queue pair or the region is
    /// dropped.
    pub(super) unsafe fn register(self: &Arc<Self>, bytes: Range<usize>) -> io::Result<Region> {
        let access = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE;
        let register = |access| {
            // SAFETY: the domain is alive, and the kernel checks the addresses.
            made(unsafe {
                (self.library.ibv_reg_mr)(self.domain, bytes.start as _, bytes.len(), access)
            })
        };
        // Data is only read after its completion, so the bus may reorder it. Old libraries refuse that.
        let raw = match register(access | abi::ACCESS_RELAXED_ORDERING) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => register(access),
            outcome => outcome,
        }?;
        // SAFETY: it has just been made.
        let abi::Mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Region { device: Arc::clone(self), raw, local_key: lkey, remote_key: rkey })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.marks.clear();
        // SAFETY: every object created from this context held a reference to it, so all of them are gone.
        unsafe {
            if !self.domain.is_null() {
                (self.library.ibv_dealloc_pd)(self.domain);
            }
            (self.library.ibv_close_device)(self.context.as_ptr());
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered, and is not used again.
        unsafe { (self.device.library.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

impl CompletionQueue {
    pub(super) fn new(device: &Arc<Device>, entries: usize) -> io::Result<Self> {
        let (library, context) = (device.library, device.context.as_ptr());
        // SAFETY: the context is open.
        let channel = made(unsafe { (library.ibv_create_comp_channel)(context) })?;
        let mut new =
            Self { device: Arc::clone(device), channel, raw: ptr::null_mut(), mark: None };
        new.mark = Some(CloseInChild::mark(&new));
        fcntl(&new, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let create = library.ibv_create_cq;
        // SAFETY: the context is open, and the channel is one of its own.
        let raw =
            unsafe { create(context, entries as c_int, ptr::null_mut(), channel.as_ptr(), 0) };
        new.raw = made(raw)?.as_ptr();
        // SAFETY: it has just been made.
        require("completions", entries as u32, unsafe { (*new.raw).cqe }.max(0) as u32)?;
        Ok(new)
    }

    /// Takes as many completions as there are and `room` holds.
    pub(super) fn poll<'a>(&self, room: &'a mut [abi::Wc]) -> io::Result<&'a [abi::Wc]> {
        // SAFETY: the queue is alive, and it writes at most that many.
        let count =
            unsafe { (self.device.ops.poll_cq)(self.raw, room.len() as c_int, room.as_mut_ptr()) };
        let failed = |_| io::Error::other("the adapter's completion queue has failed");
        Ok(&room[..usize::try_from(count).map_err(failed)?])
    }

    /// Arms the queue, so that the next completion makes the channel readable.
    pub(super) fn notify(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        done(unsafe { (self.device.ops.req_notify_cq)(self.raw, 0) })
    }

    /// Takes the channel's event, and returns whether there was one.
    pub(super) fn take_event(&self) -> bool {
        let (library, mut queue, mut note) =
            (self.device.library, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and its one queue is the one that is acknowledged.
        unsafe {
            let taken =
                (library.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut note) == 0;
            if taken {
                (library.ibv_ack_cq_events)(queue, 1);
            }
            taken
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel and its descriptor last until we are dropped.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.mark = None;
        // SAFETY: its queue pairs held it alive and so are gone, and every event has been acknowledged.
        unsafe {
            if !self.raw.is_null() {
                (self.device.library.ibv_destroy_cq)(self.raw);
            }
            (self.device.library.ibv_destroy_comp_channel)(self.channel.as_ptr());
        }
    }
}

/// The outcome of a call that returns null and sets `errno`.
pub(super) fn made<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// The outcome of a call that returns an error's number. A few drivers return -1 and set `errno`.
pub(super) fn done(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Checks a capability that a driver has reported back. Some grant less than they were asked for, and still succeed.
pub(super) fn require(what: &str, needed: u32, granted: u32) -> io::Result<()> {
    match granted >= needed {
        true => Ok(()),
        false => {
            Err(io::Error::other(format!("it grants {granted} {what}, and {needed} are needed")))
        }
    }
}
