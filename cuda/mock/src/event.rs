//! Events: a place in a stream that can be asked about and waited for.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::capture;
use crate::context::{self, Context};
use crate::handles::{Handle, Table};
use crate::probes::Counter;
use crate::status::{Error, Out, Result, Status, call, put, require};
use crate::stream::{self, Mark};

const BLOCKING_SYNC: u32 = 1;

static EVENTS: Table<Event> = Table::new();

struct Event {
    context: Arc<Context>,
    sleeps: bool,
    /// An event that was never recorded counts as passed.
    mark: Mutex<Mark>,
}

fn find(handle: Handle) -> Result<(Arc<Event>, Mark)> {
    let event = EVENTS.get(handle).ok_or(Error::InvalidHandle)?;
    let mark = event.mark.lock().clone();
    Ok((event, mark))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, flags: u32) -> Status {
    call(|| {
        let (context, sleeps) = (context::current()?, flags & BLOCKING_SYNC != 0);
        put(out, EVENTS.add(|_| Event { context, sleeps, mark: Mutex::new(Mark::passed()) }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(handle: Handle) -> Status {
    call(|| EVENTS.remove(handle).ok_or(Error::InvalidHandle)?.context.check())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(handle: Handle, stream: Handle) -> Status {
    call(|| {
        let ((event, _), stream) = (find(handle)?, stream::find(stream)?);
        require(Arc::ptr_eq(&event.context, &stream.context), Error::InvalidHandle)?;
        *event.mark.lock() = stream.submit(|| Ok(()))?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(handle: Handle) -> Status {
    Counter::Queries.add(1);
    call(|| {
        capture::check()?;
        let (event, mark) = find(handle)?;
        let passed = mark.is_passed();
        event.context.check().and(require(passed, Error::NotReady))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(handle: Handle) -> Status {
    call(|| {
        capture::check()?;
        let (event, mark) = find(handle)?;
        if event.sleeps {
            mark.wait();
        } else {
            mark.spin();
        }
        event.context.check()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    call(|| {
        let (_, mark) = find(event)?;
        let work = move || {
            mark.wait();
            Ok(())
        };
        stream::find(stream)?.submit(work).map(drop)
    })
}
