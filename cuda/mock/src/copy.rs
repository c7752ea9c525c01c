//! Copies and fills. Only a copy of pinned memory is asynchronous.

use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use parking_lot::Mutex;

use crate::device;
use crate::handles::Handle;
use crate::memory::{self, Span};
use crate::probes::{Counter, Failure};
use crate::status::{Error, Result, Status, call, require};
use crate::stream::{self, Mark, Stream};

/// How much lateness of its own thread a copy may make up for. Without this, oversleeping and moving
/// the bytes would leave copies that are queued back to back slower than was asked for.
const SLACK: Duration = Duration::from_millis(2);

/// A copy engine. There is one for each direction, so that more streams give no more bandwidth.
struct Engine {
    /// When its last copy was due to end. Locked during a copy.
    due: Mutex<Option<Instant>>,
    issue_failure: Failure,
    execution_failure: Failure,
}

static TO_HOST: Engine = Engine::new(Failure::IssueToHost, Failure::CopyToHost);
static TO_DEVICE: Engine = Engine::new(Failure::IssueToDevice, Failure::CopyToDevice);

impl Engine {
    const fn new(issue_failure: Failure, execution_failure: Failure) -> Self {
        Self { due: Mutex::new(None), issue_failure, execution_failure }
    }

    fn submit(
        &'static self,
        stream: &Stream,
        bytes: usize,
        copy: impl FnOnce() -> Result + Send + 'static,
    ) -> Result<Mark> {
        require(!self.issue_failure.is_due(), Error::Unknown)?;
        let (time, breaks) =
            (device::machine()?.time_to_copy(bytes), self.execution_failure.is_due());
        let (unfinished, issued) = (Unfinished::new(), Instant::now());
        stream.submit(move || {
            let (_unfinished, mut due) = (unfinished, self.due.lock());
            let start = due.unwrap_or(issued).max(issued).max(Instant::now() - SLACK);
            thread::sleep(due.insert(start + time).saturating_duration_since(Instant::now()));
            require(!breaks, Error::Uncorrectable).and_then(|()| copy())
        })
    }
}

/// Counts a copy until it has run or was skipped.
struct Unfinished;

impl Unfinished {
    fn new() -> Self {
        Counter::Copies.add(1);
        Counter::UnfinishedCopies.add(1);
        Self
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        Counter::UnfinishedCopies.add(-1);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: usize,
    bytes: usize,
    stream: Handle,
) -> Status {
    on_stream(stream, bytes, |stream| {
        let (from, to) = (Span::new(from, bytes)?, to as usize);
        let pinned = memory::is_pinned(to, bytes)?;
        // SAFETY: the caller leaves `bytes` bytes at `to` to this copy until it has ended.
        let copy = move |from: &mut [u8]| unsafe { ptr::copy(from.as_ptr(), to as *mut u8, bytes) };
        let end = TO_HOST.submit(stream, bytes, move || from.touch(copy))?;
        if pinned {
            return Ok(());
        }
        Counter::PageableCopies.add(1);
        end.wait();
        stream.context.check()
    })
}

/// Pageable memory is read before this returns, but may reach the device later.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: usize,
    from: *const u8,
    bytes: usize,
    stream: Handle,
) -> Status {
    on_stream(stream, bytes, |stream| {
        let (to, from) = (Span::new(to, bytes)?, from as usize);
        // SAFETY: the caller leaves `bytes` bytes at `from` alone until this returns, and if they are
        // pinned until the copy has ended.
        let source = move || unsafe { slice::from_raw_parts(from as *const u8, bytes) };
        let mut staged = None;
        if !memory::is_pinned(from, bytes)? {
            Counter::PageableCopies.add(1);
            stream.submit(|| Ok(()))?.wait();
            staged = Some(source().to_vec());
        }
        let copy = move |to: &mut [u8]| match staged {
            Some(staged) => to.copy_from_slice(&staged),
            None => to.copy_from_slice(source()),
        };
        TO_DEVICE.submit(stream, bytes, move || to.touch(copy)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) -> Status {
    on_stream(stream, bytes, |stream| {
        let (to, from) = (Span::new(to, bytes)?, Span::new(from, bytes)?);
        let copy = move || {
            let bytes = from.touch(|from| from.to_vec())?;
            to.touch(|to| to.copy_from_slice(&bytes))
        };
        stream.submit(copy).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: usize, value: u8, bytes: usize, stream: Handle) -> Status {
    on_stream(stream, bytes, |stream| {
        let to = Span::new(to, bytes)?;
        stream.submit(move || to.touch(|to| to.fill(value))).map(drop)
    })
}

/// Work on no bytes succeeds, whatever its addresses.
fn on_stream(stream: Handle, bytes: usize, issue: impl FnOnce(&Stream) -> Result) -> Status {
    call(|| {
        let stream = stream::find_current(stream)?;
        if bytes == 0 { Ok(()) } else { issue(&stream) }
    })
}
