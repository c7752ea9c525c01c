//! Completion queues and their channels.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::wire::{RETRIES_EXCEEDED, WRONG_LOCAL_KEY, WRONG_REMOTE_KEY};
use crate::{Object, abi};

pub(crate) type Cq = Object<abi::Cq, Arc<Queue>>;
type Channel = Object<abi::CompChannel, ()>;

pub(crate) struct Queue {
    capacity: usize,
    /// The channel's eventfd.
    channel: c_int,
    /// The completions, and whether the next raises an event.
    state: Mutex<(VecDeque<abi::Wc>, bool)>,
}

impl Queue {
    pub(crate) fn push(&self, completion: abi::Wc) {
        let (entries, is_armed) = &mut *self.state.lock();
        if entries.len() == self.capacity {
            eprintln!("a completion queue has overflowed");
            std::process::abort();
        }
        entries.push_back(completion);
        if std::mem::take(is_armed) {
            // SAFETY: a channel outlives the queue pairs that report to it.
            unsafe { libc::eventfd_write(self.channel, 1) };
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(_: *mut abi::Context) -> *mut abi::CompChannel {
    let raw = Channel::create(());
    // SAFETY: it has just been made, and the call takes no pointer.
    unsafe { (*raw).fd = libc::eventfd(0, libc::EFD_SEMAPHORE | libc::EFD_CLOEXEC) };
    raw
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut abi::CompChannel) -> c_int {
    // SAFETY: it is alive, and owns its descriptor.
    unsafe {
        libc::close((*channel).fd);
        Channel::destroy(channel);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    _: *mut abi::Context,
    entries: c_int,
    _: *mut c_void,
    channel: &abi::CompChannel,
    _: c_int,
) -> *mut abi::Cq {
    let raw = Cq::create(Arc::new(Queue {
        capacity: entries as usize,
        channel: channel.fd,
        state: Mutex::default(),
    }));
    // SAFETY: it has just been made.
    unsafe { (*raw).cqe = entries };
    raw
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(queue: *mut abi::Cq) -> c_int {
    // SAFETY: it is alive.
    let queue = unsafe { Cq::destroy(queue) };
    assert_eq!(Arc::strong_count(&queue), 1, "a queue pair outlives its queue");
    0
}

pub(crate) unsafe extern "C" fn poll_cq(
    queue: *mut abi::Cq,
    room: c_int,
    to: *mut abi::Wc,
) -> c_int {
    // SAFETY: the queue is alive, and there is room for that many completions.
    let (queue, to) =
        unsafe { (Cq::state(queue), std::slice::from_raw_parts_mut(to, room as usize)) };
    let entries = &mut queue.state.lock().0;
    to.iter_mut().map_while(|slot| entries.pop_front().map(|entry| *slot = entry)).count() as c_int
}

pub(crate) unsafe extern "C" fn req_notify_cq(queue: *mut abi::Cq, _: c_int) -> c_int {
    // SAFETY: it is alive.
    unsafe { Cq::state(queue) }.state.lock().1 = true;
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &abi::CompChannel,
    _: *mut *mut abi::Cq,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: it writes one value.
    unsafe { libc::eventfd_read(channel.fd, &mut 0) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(_: *mut abi::Cq, _: c_uint) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    let words = match status {
        WRONG_LOCAL_KEY => c"local protection error",
        WRONG_REMOTE_KEY => c"remote access error",
        RETRIES_EXCEEDED => c"transport retry counter exceeded",
        _ => c"unknown",
    };
    words.as_ptr()
}
