//! Submitting operations to the engine, and keeping their buffers valid while the engine uses them.
//!
//! The engine outlives every call and may be driven by any thread, so it cannot hold a borrow. It holds
//! [`RawBuffers`] instead. These leave their [`Part`] only in this file, and in two ways:
//!
//! - [`Driver::run`] and [`Driver::run_plain`] do not return until the engine has given the buffers back, or has been halted.
//! - [`Driver::submit`] takes the buffers from an owner on the heap. Only an [`InFlight`] can free or return
//!   that owner, and it too waits until the engine has given the buffers back or has been halted. Forgetting an
//!   `InFlight` leaks the owner.
//!
//! In both cases the operation's fences are dropped before its memory is released. They are dropped outside the
//! engine lock, since they may have to wait for a GPU.

#![allow(unsafe_code)]

mod raw_buffers;

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

pub(crate) use raw_buffers::RawBuffers;
use ringway_base::{Fault, FaultKind};
use ringway_collectives::ByteFormat;
use ringway_collectives::kernel::Scalar;
use ringway_engine::{Call, GroupKey, Message, Operation, OperationId};

use super::handover::Guard;
use super::trace::{self, Trace};
use super::tracker::{Callback, OperationIds, Tracked};
use super::{Driver, Ended, Engine, GroupSlot};
use crate::buffers::sealed::{Fence, Pieces};
use crate::{Plain, element};

/// One part of an operation: a collective, a send or a receive, with the memory that it borrows.
pub(crate) struct Part<'a> {
    operation: Operation,
    buffers: RawBuffers,
    fences: Vec<Fence>,
    borrow: PhantomData<&'a mut [u8]>,
}

/// The parts of one operation. `send_recv` and the calls of variable length have two, which are submitted
/// together and end together.
pub(crate) type Parts<'a> = (Part<'a>, Option<Part<'a>>);

/// Makes the deferred second part of an operation, from what the first part has written into their owner.
pub(crate) type Continuation<B> =
    Box<dyn for<'a> FnOnce(&'a mut B) -> Result<Part<'a>, Fault> + Send>;

/// A [`Continuation`] that has been given its owner. Call it only while the engine holds no buffers of that
/// owner.
type Bound = Box<dyn FnOnce() -> Result<Part<'static>, Fault> + Send>;

/// A started operation, and the owner of its memory.
pub(crate) struct InFlight {
    owner: Owner,
    fences: Vec<Fence>,
    group: GroupKey,
    /// The operation's ids, or why it never reached the engine.
    op_ids: Result<OperationIds, Fault>,
    /// Whether the operation is a collective, and so takes a number in its group even if it is refused.
    numbered: bool,
    /// Whether the operation is a message whose deadline has yet to be started.
    lazy: AtomicBool,
}

/// How an operation is started.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    /// Whether the caller means to drive the operation, so that the progress thread need not be woken.
    pub(crate) attended: bool,
    pub(crate) lazy_deadline: bool,
    pub(crate) takes_shorter: bool,
    pub(crate) format: Option<ByteFormat>,
}

/// A `Box` that nothing may touch while the engine holds buffers that point into it.
struct Owner(NonNull<dyn Any + Send>);

// SAFETY: it stands for a `Box` of something that is `Send`.
unsafe impl Send for Owner {}
// SAFETY: nothing can be reached through a shared reference to it.
unsafe impl Sync for Owner {}

impl<'a> Part<'a> {
    /// `operation` on these buffers. If it has a reduction, that reduction must be for `T`.
    pub(crate) fn new<T: Plain>(
        mut operation: Operation,
        input: Pieces<&'a [T]>,
        output: Pieces<&'a mut [T]>,
    ) -> Result<Self, Fault> {
        // The check keeps invalid values out of the output. The engine writes whole elements, which come from
        // the input, from a peer after passing the check, or from a reduction of valid values.
        match &mut operation {
            Operation::Collective(call) => call.check = element::check::<T>(),
            Operation::Receive(message) => message.check = element::check::<T>(),
            Operation::Send(_) | Operation::Refused(_) => {}
        }
        let mut fences = Vec::new();
        let buffers = RawBuffers::new(input, output, &mut fences)?;
        Ok(Self { operation, buffers, fences, borrow: PhantomData })
    }

    /// A receive that replaces `values` with a message of any length.
    pub(crate) fn unsized_receive<T: Plain + bytemuck::Zeroable>(
        message: Message,
        values: &'a mut Vec<T>,
    ) -> Self {
        let operation = Operation::Receive(Message { check: element::check::<T>(), ..message });
        Self {
            operation,
            buffers: RawBuffers::unsized_output(values),
            fences: Vec::new(),
            borrow: PhantomData,
        }
    }

    fn apply(&mut self, options: Options) {
        let (content, lazy_deadline) = match &mut self.operation {
            Operation::Collective(call) => (&mut call.content, &mut call.lazy_deadline),
            Operation::Send(message) | Operation::Receive(message) => {
                message.takes_shorter = options.takes_shorter;
                (&mut message.content, &mut message.lazy_deadline)
            }
            Operation::Refused(_) => return,
        };
        content.format = options.format.filter(|_| content.scalar == Some(Scalar::U8));
        *lazy_deadline = options.lazy_deadline;
    }

    fn is_numbered(&self) -> bool {
        matches!(self.operation, Operation::Collective(_) | Operation::Refused(_))
    }

    /// Stands for a collective whose arguments were refused. It has no memory.
    pub(crate) fn refused(fault: Fault) -> Self {
        let operation = Operation::Refused(fault);
        Self { operation, buffers: RawBuffers::default(), fences: Vec::new(), borrow: PhantomData }
    }
}

impl Driver {
    /// Runs an operation to its end. An `Err` means that the operation never reached the engine.
    pub(crate) fn run(&self, slot: &GroupSlot, mut parts: Parts<'_>) -> Result<Ended, Fault> {
        let _fences = take_fences(&mut parts);
        let ended = match trace::span(&parts.0.operation, self.me) {
            Some(span) => self.run_traced(slot, parts, span),
            None => self.lock.with(|guard| {
                let op_ids = submit_to_engine(guard, slot, parts)?;
                guard.finish(op_ids)
            }),
        };
        ended.inspect(|(_, result)| self.flush_failure(result))
    }

    /// As [`run`](Self::run), for a call that is [plain](ringway_engine::PlainCall) and not traced. It returns `None` if
    /// the call has succeeded by the short cut.
    #[inline]
    pub(crate) fn run_plain<T: Plain>(
        &self,
        slot: &GroupSlot,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Option<Result<Ended, Fault>> {
        assert!(element::check::<T>().is_none());
        // SAFETY: `T` has no padding, and any bytes are a value of it.
        let output = unsafe {
            std::slice::from_raw_parts_mut(output.as_mut_ptr().cast(), size_of_val(output))
        };
        self.run_bytes(
            slot,
            (call, if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(input) }, output),
        )
    }

    fn run_bytes(
        &self,
        slot: &GroupSlot,
        job: (Call, &[u8], &mut [u8]),
    ) -> Option<Result<Ended, Fault>> {
        let ended = self.lock.run_plain(slot, job, |guard, (call, input, output)| {
            let part =
                Part::new(Operation::Collective(call), Pieces::One(input), Pieces::One(output))?;
            let op_ids = submit_to_engine(guard, slot, (part, None))?;
            guard.finish(op_ids)
        })?;
        Some(ended.inspect(|(_, result)| self.flush_failure(result)))
    }

    #[cold]
    fn run_traced(
        &self,
        slot: &GroupSlot,
        parts: Parts<'_>,
        span: tracing::Span,
    ) -> Result<Ended, Fault> {
        let (_entered, numbered) = (span.enter(), parts.0.is_numbered());
        let (began, ended, clocks) = self.lock.with(|guard| {
            let began = guard.begin_trace();
            let ended =
                submit_to_engine(guard, slot, parts).and_then(|op_ids| guard.finish(op_ids));
            Ok((began, ended, guard.end_trace()))
        })?;
        let number = ended.as_ref().ok().map(|(number, _)| *number).filter(|_| numbered);
        let error = ended.as_ref().and_then(|(_, result)| result.as_ref()).err();
        Trace { span: span.clone(), began }.end(clocks, number, error.map(Fault::cause));
        ended
    }

    /// Moves `owner` to the heap, and starts the operation that `make` prepares on its memory.
    pub(crate) fn submit<B: Send + 'static>(
        &self,
        slot: &GroupSlot,
        owner: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Result<Parts<'a>, Fault>,
        continuation: Option<Continuation<B>>,
        options: Options,
    ) -> InFlight {
        let mut pointer = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is new, and this is the only reference until the engine has given the buffers back.
        let parts = make(unsafe { pointer.as_mut() });
        let continuation = continuation.map(|continuation| {
            let owner = Owner(pointer);
            Box::new(move || {
                let owner = owner;
                // SAFETY: this runs after the first part has ended, and before the second, which has no memory
                // yet, has ended. So the engine holds no buffers, and the `InFlight` has not released the
                // owner.
                continuation(unsafe { owner.0.cast::<B>().as_mut() })
            }) as Bound
        });
        self.submit_erased(slot, Owner(pointer), parts, continuation, options)
    }

    /// The rest of [`submit`](Self::submit), which need not be compiled for every type of owner.
    fn submit_erased(
        &self,
        slot: &GroupSlot,
        owner: Owner,
        parts: Result<Parts<'_>, Fault>,
        continuation: Option<Bound>,
        options: Options,
    ) -> InFlight {
        let mut parts = self.check_process().and_then(|()| self.start_progress_thread()).and(parts);
        if let Ok((first, second)) = &mut parts {
            std::iter::once(first).chain(second).for_each(|part| part.apply(options));
        }
        let fences = parts.as_mut().map(take_fences).unwrap_or_default();
        let first = parts.as_ref().ok().map(|(first, _)| first);
        let numbered = first.is_some_and(Part::is_numbered);
        let mut span = first.and_then(|first| trace::span(&first.operation, self.me));
        let op_ids = self.lock.with(|guard| {
            let (key, parts) = (slot.key()?, parts?);
            let began = span.as_ref().map(|_| guard.begin_trace());
            let op_ids = submit_to_engine(guard, slot, parts);
            if op_ids.is_err() && began.is_some() {
                guard.end_trace();
            }
            let op_ids = op_ids?;
            let trace =
                span.take().zip(began).map(|(span, began)| (Trace { span, began }, numbered));
            let resume = continuation.zip(op_ids.1).map(|(continuation, second)| {
                Box::new(move |engine: &mut Engine| resume(engine, key, second, continuation)) as _
            });
            let tracked =
                Tracked { resume, trace, attended: options.attended, ..Tracked::default() };
            let (tracker, engine) = guard.tracker();
            tracker.add(key, op_ids, tracked, engine);
            Ok(op_ids)
        });
        let lazy = AtomicBool::new(options.lazy_deadline && !numbered);
        InFlight { owner, fences, group: slot.key, op_ids, numbered, lazy }
    }

    /// Starts the lazy deadline of a message. Only the first call has an effect.
    pub(crate) fn start_deadline(&self, slot: &GroupSlot, op: &InFlight) {
        if let (Ok(op_ids), true) = (&op.op_ids, op.lazy.swap(false, Relaxed)) {
            self.with_group(slot, |engine, _, now| {
                op_ids.iter().for_each(|op_id| engine.start_deadline(op_id, now));
            });
        }
    }

    /// Whether a started operation has ended. If not, `waker` is woken when it has.
    pub(crate) fn has_ended(&self, op: &InFlight, waker: Option<&Waker>, waiting: bool) -> bool {
        let Ok(op_ids) = op.op_ids else { return true };
        self.lock.has_ended(op_ids, waker, waiting)
    }

    /// Waits up to `limit` for a started operation, and returns whether it has ended.
    pub(crate) fn wait_for(&self, op: &InFlight, limit: Duration) -> bool {
        let Ok(op_ids) = op.op_ids else { return true };
        let ended = self.lock.with(|guard| {
            guard.wait_for(op_ids, guard.now().checked_add(limit))?;
            Ok(op_ids.have_ended(guard.engine()))
        });
        ended.unwrap_or(true)
    }

    /// Waits for a started operation, and returns its owner.
    pub(crate) fn complete(&self, op: InFlight) -> (Box<dyn Any + Send>, Result<Ended, Fault>) {
        let ended = op.op_ids.and_then(|op_ids| self.lock.with(|guard| guard.finish(op_ids)));
        drop(op.fences);
        ended.iter().for_each(|(_, result)| self.flush_failure(result));
        // SAFETY: `finish` has returned, or the engine has been halted or belongs to another process. So the
        // engine no longer uses the buffers.
        (unsafe { Box::from_raw(op.owner.0.as_ptr()) }, ended)
    }

    /// Lets a started operation go on without a handle, and frees its owner when it has ended. With
    /// `withdrawn`, a receive is withdrawn first.
    pub(crate) fn abandon(&self, slot: &GroupSlot, op: InFlight, withdrawn: bool) {
        let op_ids = match op.op_ids.clone() {
            Ok(op_ids) => op_ids,
            Err(why) => {
                // The program will never see this refusal, and the peer would take the next message for the
                // refused one.
                if op.refusal().is_some() {
                    let me = self.me;
                    let text = format!(
                        "rank {me} dropped the handle of a message that was refused: {why}"
                    );
                    self.abort(slot, Fault::new(FaultKind::Aborted, text).blaming(me));
                }
                return drop(self.complete(op));
            }
        };
        let (owner, fences) = (op.owner, op.fences);
        let free = Box::new(move || {
            let owner = owner;
            drop(fences);
            // SAFETY: this is called only once both parts have ended, or the engine can no longer run.
            drop(unsafe { Box::from_raw(owner.0.as_ptr()) });
        });
        let mut free = Some(free as Callback);
        let _ = self.lock.with(|guard| {
            let (tracker, engine) = guard.tracker();
            if let Some(key) = slot.key().ok().filter(|_| withdrawn) {
                op_ids.iter().for_each(|op_id| engine.withdraw(key, op_id));
            }
            if let Some(free) = free.take() {
                tracker.abandon(op.group, op_ids, free, engine);
            }
            Ok(())
        });
        // If the tracker did not take `free`, the engine has been halted or belongs to another process.
        free.into_iter().for_each(|free| free());
    }
}

impl InFlight {
    /// The error, if the operation is a message that was refused for its arguments.
    pub(crate) fn refusal(&self) -> Option<&Fault> {
        let refused = |why: &&Fault| matches!(why.kind, FaultKind::Argument | FaultKind::Device);
        self.op_ids.as_ref().err().filter(refused).filter(|_| !self.numbered)
    }
}

/// Gives the deferred second part of an operation its memory, or fails the group.
fn resume(engine: &mut Engine, key: GroupKey, second: OperationId, continuation: Bound) {
    let fault = match continuation() {
        Ok(Part { operation: Operation::Collective(call), buffers, .. }) => {
            return engine.resume(key, second, call, buffers);
        }
        Ok(Part { operation: Operation::Refused(fault), .. }) | Err(fault) => fault,
        Ok(_) => Fault::new(FaultKind::Argument, "a continuation must be a collective"),
    };
    engine.abort(key, fault);
}

#[inline]
fn take_fences((first, second): &mut Parts<'_>) -> Vec<Fence> {
    if let Some(second) = second {
        first.fences.append(&mut second.fences);
    }
    std::mem::take(&mut first.fences)
}

// The parts are some hundreds of bytes, and each call that is not inlined copies them.
#[inline(always)]
fn submit_to_engine(
    guard: &mut Guard<'_>,
    slot: &GroupSlot,
    (first, second): Parts<'_>,
) -> Result<OperationIds, Fault> {
    let key = slot.key()?;
    let first = guard.submit(key, first.operation, first.buffers);
    Ok(OperationIds(first, second.map(|part| guard.submit(key, part.operation, part.buffers))))
}
