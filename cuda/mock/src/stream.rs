//! Streams: each is a thread that does its work in order.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use crate::capture;
use crate::context::{self, Context};
use crate::handles::{Handle, Table};
use crate::probes::Counter;
use crate::status::{Error, Out, Result, Status, call, put, require};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

static STREAMS: Table<Stream> = Table::new();

pub struct Stream {
    pub context: Arc<Context>,
    kind: Kind,
    queue: Sender<Task>,
    /// The end of the work that is queued so far.
    end: Mutex<Mark>,
    capturing: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It waits for the blocking streams of its context, and they wait for it.
    Legacy,
    Blocking,
    NonBlocking,
}

type Task = Box<dyn FnOnce() + Send>;

/// The streams of one context.
#[derive(Default)]
pub struct Streams {
    all: Vec<Weak<Stream>>,
    /// The legacy stream, under no thread, and each thread's own.
    defaults: HashMap<Option<ThreadId>, Arc<Stream>>,
}

impl Streams {
    pub fn ends(&self) -> Vec<Mark> {
        self.streams().map(|stream| stream.end.lock().clone()).collect()
    }

    fn streams(&self) -> impl Iterator<Item = Arc<Stream>> {
        self.all.iter().filter_map(Weak::upgrade)
    }
}

/// A position in a stream.
#[derive(Clone, Default)]
pub struct Mark(Arc<OnceLock<()>>);

impl Mark {
    pub fn passed() -> Self {
        Self(Arc::new(().into()))
    }

    pub fn is_passed(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) {
        self.0.wait();
    }

    /// Waits where the real driver would keep a core busy.
    pub fn spin(&self) {
        Counter::SpinningWaits.add((!self.is_passed()).into());
        self.wait();
    }
}

impl Stream {
    fn new(context: &Arc<Context>, kind: Kind) -> Self {
        let (queue, tasks) = mpsc::channel::<Task>();
        thread::spawn(move || tasks.into_iter().for_each(|task| task()));
        let end = Mutex::new(Mark::passed());
        Self { context: context.clone(), kind, queue, end, capturing: false.into() }
    }

    /// Queues `work`. An error from it fails the context, and in a failed context it is skipped.
    pub fn submit(&self, work: impl FnOnce() -> Result + Send + 'static) -> Result<Mark> {
        self.context.check()?;
        require(!self.capturing.load(Ordering::Relaxed), Error::Capturing)?;
        // Held to the end, so that no two streams can come to wait for each other.
        let family = self.context.streams.lock();
        let comes_first = |other: &Arc<Self>| {
            let kinds = (self.kind, other.kind);
            matches!(kinds, (Kind::Legacy, Kind::Blocking) | (Kind::Blocking, Kind::Legacy))
        };
        let others = family.streams().filter(comes_first);
        let earlier: Vec<_> = others.map(|other| other.end.lock().clone()).collect();
        let (context, mark) = (self.context.clone(), Mark::default());
        let end = mark.clone();
        let task = move || {
            earlier.iter().for_each(Mark::wait);
            if let Err(error) = context.check().and_then(|()| work()) {
                context.fail(error);
            }
            let _ = end.0.set(());
        };
        self.queue.send(Box::new(task)).map_err(|_| Error::Unknown)?;
        *self.end.lock() = mark.clone();
        Ok(mark)
    }

    pub fn synchronize(&self) -> Result {
        require(!self.capturing.load(Ordering::Relaxed), Error::Capturing)?;
        let end = self.end.lock().clone();
        end.spin();
        self.context.check()
    }
}

/// The default streams are those of the current context.
pub fn find(handle: Handle) -> Result<Arc<Stream>> {
    let (owner, kind) = match handle {
        0 | LEGACY => (None, Kind::Legacy),
        PER_THREAD => (Some(thread::current().id()), Kind::Blocking),
        _ => return STREAMS.get(handle).ok_or(Error::InvalidHandle),
    };
    let context = context::current_even_if_failed()?;
    let Streams { all, defaults } = &mut *context.streams.lock();
    let create = || {
        let stream = Arc::new(Stream::new(&context, kind));
        all.push(Arc::downgrade(&stream));
        stream
    };
    Ok(defaults.entry(owner).or_insert_with(create).clone())
}

/// A stream to put work on, which must be of the current context.
pub fn find_current(handle: Handle) -> Result<Arc<Stream>> {
    let (context, stream) = (context::current()?, find(handle)?);
    require(Arc::ptr_eq(&context, &stream.context), Error::InvalidHandle).map(|()| stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<Handle>, flags: u32) -> Status {
    call(|| {
        let context = context::current()?;
        let kinds = [Kind::Blocking, Kind::NonBlocking];
        let kind = *kinds.get(flags as usize).ok_or(Error::InvalidValue)?;
        let handle = STREAMS.add(|_| Stream::new(&context, kind));
        let stream = Arc::downgrade(&find(handle)?);
        let all = &mut context.streams.lock().all;
        all.retain(|stream| stream.strong_count() > 0);
        all.push(stream);
        put(out, handle)
    })
}

/// What is queued still runs.
#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(handle: Handle) -> Status {
    call(|| STREAMS.remove(handle).ok_or(Error::InvalidHandle)?.context.check())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(handle: Handle, out: Out<Handle>) -> Status {
    call(|| put(out, find(handle)?.context.handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(handle: Handle) -> Status {
    call(|| find(handle)?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(handle: Handle, out: Out<u32>) -> Status {
    call(|| put(out, find(handle)?.capturing.load(Ordering::Relaxed).into()))
}

/// Nothing can be captured: the stream refuses all work until the capture ends.
#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(handle: Handle, _mode: u32) -> Status {
    call(|| {
        let stream = find(handle)?;
        require(stream.kind != Kind::Legacy, Error::Capturing)?;
        require(!stream.capturing.swap(true, Ordering::Relaxed), Error::IllegalState)?;
        capture::begin();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(handle: Handle, graph: Out<Handle>) -> Status {
    call(|| {
        require(find(handle)?.capturing.swap(false, Ordering::Relaxed), Error::IllegalState)?;
        capture::end();
        put(graph, 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchHostFunc(
    handle: Handle,
    function: Option<unsafe extern "C" fn(*mut c_void)>,
    data: *mut c_void,
) -> Status {
    call(|| {
        let (function, data) = (function.ok_or(Error::InvalidValue)?, data as usize);
        let work = move || {
            // SAFETY: the caller asks for this call, on a thread of the driver's.
            unsafe { function(data as *mut c_void) };
            Ok(())
        };
        find_current(handle)?.submit(work).map(drop)
    })
}

/// Counted and refused. In the C calling convention, a function may ignore its arguments.
#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel() -> Status {
    Counter::KernelLaunches.add(1);
    Error::NotSupported as Status
}

#[unsafe(no_mangle)]
extern "C" fn cuMockFailStream(handle: Handle) -> Status {
    call(|| find(handle)?.submit(|| Err(Error::IllegalAddress)).map(drop))
}
