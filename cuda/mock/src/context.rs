//! Contexts, and each thread's stack of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::handles::{Handle, Table};
use crate::probes::Counter;
use crate::status::{Error, Out, Result, Status, call, put, require};
use crate::{device, memory, stream};

static CONTEXTS: Table<Context> = Table::new();
/// For each device whose primary context is active, its handle and how often it is retained.
static PRIMARY: Mutex<BTreeMap<c_int, (Handle, usize)>> = Mutex::new(BTreeMap::new());

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub struct Context {
    pub handle: Handle,
    pub device: c_int,
    pub streams: Mutex<stream::Streams>,
    sticky_error: OnceLock<Error>,
}

impl Context {
    pub fn check(&self) -> Result {
        self.sticky_error.get().map_or(Ok(()), |&error| Err(error))
    }

    /// Sets the context's sticky error. From now on queued work is skipped, and calls fail with the first such
    /// error.
    pub fn fail(&self, error: Error) {
        let _ = self.sticky_error.set(error);
    }

    pub fn synchronize(&self) -> Result {
        Counter::ContextSynchronizations.add(1);
        let ends = self.streams.lock().ends();
        ends.iter().for_each(|end| end.wait());
        self.check()
    }
}

/// The calling thread's context, if it can still be used.
pub fn current() -> Result<Arc<Context>> {
    let context = current_even_if_failed()?;
    context.check().map(|()| context)
}

pub fn current_even_if_failed() -> Result<Arc<Context>> {
    CONTEXTS.get(top().ok_or(Error::InvalidContext)?).ok_or(Error::ContextDestroyed)
}

fn top() -> Option<Handle> {
    STACK.with_borrow(|stack| stack.last().copied())
}

fn create(device: c_int) -> Handle {
    Counter::Contexts.add(1);
    CONTEXTS.add(|handle| Context {
        handle,
        device,
        streams: Mutex::default(),
        sticky_error: OnceLock::new(),
    })
}

fn destroy(handle: Handle) -> Result {
    let context = CONTEXTS.remove(handle).ok_or(Error::InvalidContext)?;
    context.fail(Error::ContextDestroyed);
    memory::forget(handle);
    *context.streams.lock() = Default::default();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: c_int) -> Status {
    call(|| {
        device::physical_index(device)?;
        let mut primary = PRIMARY.lock();
        let (handle, holders) = primary.entry(device).or_insert_with(|| (create(device), 0));
        *holders += 1;
        put(out, *handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    call(|| {
        let mut primary = PRIMARY.lock();
        match primary.remove(&device).ok_or(Error::InvalidContext)? {
            (handle, 1) => destroy(handle)?,
            (handle, holders) => drop(primary.insert(device, (handle, holders - 1))),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: Out<u32>,
    active: Out<c_int>,
) -> Status {
    call(|| {
        device::physical_index(device)?;
        put(flags, 0)?;
        put(active, PRIMARY.lock().contains_key(&device).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    out: Out<Handle>,
    _affinities: *mut c_void,
    _count: c_int,
    _flags: u32,
    device: c_int,
) -> Status {
    call(|| {
        let handle = device::physical_index(device).map(|_| create(device))?;
        STACK.with_borrow_mut(|stack| stack.push(handle));
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(handle: Handle) -> Status {
    call(|| {
        let is_primary = PRIMARY.lock().values().any(|&(primary, _)| primary == handle);
        require(!is_primary, Error::InvalidContext)?;
        STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == handle));
        destroy(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<Handle>) -> Status {
    call(|| put(out, top().unwrap_or(0)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: Handle) -> Status {
    call(|| {
        require(handle == 0 || CONTEXTS.get(handle).is_some(), Error::InvalidContext)?;
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((handle != 0).then_some(handle));
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: Handle) -> Status {
    call(|| {
        CONTEXTS.get(handle).ok_or(Error::InvalidContext)?;
        STACK.with_borrow_mut(|stack| stack.push(handle));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Out<Handle>) -> Status {
    call(|| {
        let handle = STACK.with_borrow_mut(Vec::pop).ok_or(Error::InvalidContext)?;
        if out.is_some() { put(out, handle) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<c_int>) -> Status {
    call(|| put(out, current_even_if_failed()?.device))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    call(|| current()?.synchronize())
}
