//! Lending buffers to the engine.
//!
//! The engine outlives every call and may be driven by any thread, so it cannot hold a borrow. It
//! holds a [`Loan`] instead. A loan leaves its [`Job`] only in this file, and in two ways:
//!
//! - [`Driver::run`] does not return until the engine has given it back, or can never run again.
//! - [`Driver::launch`] takes it from an owner on the heap. Only a [`Flight`] can free or return that
//!   owner, and does so only after the same point; a flight that is forgotten leaks it.
//!
//! Either way the job's fences are dropped before that, and away from the engine's lock, since they
//! may have to wait for a GPU.

#![allow(unsafe_code)]

mod memory;

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

pub(crate) use memory::Loan;
use ringway_collectives::engine::{GroupKey, Task, Ticket};
use ringway_transport::{Fault, FaultKind};

use super::handover::Guard;
use super::trace::{self, Trace};
use super::watchers::{Tickets, Watcher};
use super::{Driver, Ended, Seat};
use crate::buffers::sealed::{Fence, Pieces};
use crate::{Plain, element};

/// A task, and the memory that it borrows.
pub(crate) struct Job<'a> {
    task: Task,
    loan: Loan,
    fences: Vec<Fence>,
    borrow: PhantomData<&'a mut [u8]>,
}

/// One operation: a job, or two that are started together and end together.
pub(crate) type Jobs<'a> = (Job<'a>, Option<Job<'a>>);

/// What a deferred second job becomes, given what the first has left in their owner.
pub(crate) type Sequel<B> = Box<dyn for<'a> FnOnce(&'a mut B) -> Result<Job<'a>, Fault> + Send>;

/// A [`Sequel`] that has been given its owner. It may be called only while no loan from that is out.
type Bound = Box<dyn FnOnce() -> Result<Job<'static>, Fault> + Send>;

/// A started operation, and the owner of its memory.
pub(crate) struct Flight {
    owner: Owner,
    fences: Vec<Fence>,
    group: GroupKey,
    /// Or why it never reached the engine.
    tickets: Result<Tickets, Fault>,
    /// Whether it is a collective, which the other ranks miss if it does not take place.
    numbered: bool,
}

/// A `Box` that nothing may touch while loans from it are out.
struct Owner(NonNull<dyn Any + Send>);

// SAFETY: it stands for a `Box` of something that is `Send`.
unsafe impl Send for Owner {}
// SAFETY: nothing can be reached through a shared reference to it.
unsafe impl Sync for Owner {}

impl<'a> Job<'a> {
    /// `task` on these buffers. A reduction in it must be one for `T`.
    pub(crate) fn new<T: Plain>(
        mut task: Task,
        input: Pieces<&'a [T]>,
        output: Pieces<&'a mut [T]>,
    ) -> Result<Self, Fault> {
        // With this, the output gets only valid values: the engine writes whole elements, which come
        // from the input, from a peer after passing the check, or from a reduction of valid values.
        match &mut task {
            Task::Collective(call) => call.check = element::check::<T>(),
            Task::Receive(message) => message.check = element::check::<T>(),
            Task::Send(_) | Task::Refused(_) => {}
        }
        let mut fences = Vec::new();
        Ok(Self { task, loan: Loan::new(input, output, &mut fences)?, fences, borrow: PhantomData })
    }

    fn is_numbered(&self) -> bool {
        matches!(self.task, Task::Collective(_) | Task::Refused(_))
    }

    /// A task with no memory.
    pub(crate) fn bare(task: Task) -> Self {
        Self { task, loan: Loan::default(), fences: Vec::new(), borrow: PhantomData }
    }
}

impl Driver {
    /// Runs an operation to its end. An `Err` means that it never reached the engine.
    pub(crate) fn run(&self, seat: &Seat, mut jobs: Jobs<'_>) -> Result<Ended, Fault> {
        let _fences = take_fences(&mut jobs);
        if let Some(span) = trace::span(&jobs.0.task, self.me) {
            return self.run_traced(seat, jobs, span);
        }
        self.lock.with(|guard| {
            let tickets = submit(guard, seat, jobs)?;
            guard.finish(tickets)
        })
    }

    #[cold]
    fn run_traced(&self, seat: &Seat, jobs: Jobs<'_>, span: tracing::Span) -> Result<Ended, Fault> {
        let (_entered, numbered) = (span.enter(), jobs.0.is_numbered());
        let (began, ended, clocks) = self.lock.with(|guard| {
            let began = guard.begin_trace();
            let ended = submit(guard, seat, jobs).and_then(|tickets| guard.finish(tickets));
            Ok((began, ended, guard.end_trace()))
        })?;
        let number = ended.as_ref().ok().map(|(number, _)| *number).filter(|_| numbered);
        let error = ended.as_ref().and_then(|(_, result)| result.as_ref()).err();
        Trace::new(span.clone(), began).end(clocks, number, error.map(Fault::cause));
        ended
    }

    /// Starts the operation that `make` makes of `owner`. One that is `attended` does not summon the
    /// progress thread.
    pub(crate) fn launch<B: Send + 'static>(
        &self,
        seat: &Seat,
        owner: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Result<Jobs<'a>, Fault>,
        sequel: Option<Sequel<B>>,
        attended: bool,
    ) -> Flight {
        let mut pointer = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is new, and this is the only reference until its loans have come back.
        let jobs = make(unsafe { pointer.as_mut() });
        let sequel = sequel.map(|sequel| {
            let owner = Owner(pointer);
            Box::new(move || {
                let owner = owner;
                // SAFETY: this runs after the first job has ended and while the second, which has no
                // memory yet, has not. So no loan is out, and the flight has not let go.
                sequel(unsafe { owner.0.cast::<B>().as_mut() })
            }) as Bound
        });
        self.lift(seat, Owner(pointer), jobs, sequel, attended)
    }

    /// The rest of [`launch`](Self::launch), which need not be compiled for every type of owner.
    fn lift(
        &self,
        seat: &Seat,
        owner: Owner,
        jobs: Result<Jobs<'_>, Fault>,
        sequel: Option<Bound>,
        attended: bool,
    ) -> Flight {
        let mut jobs = self.check_process().and_then(|()| self.start_progress_thread()).and(jobs);
        let fences = jobs.as_mut().map(take_fences).unwrap_or_default();
        let first = jobs.as_ref().ok().map(|(first, _)| first);
        let numbered = first.is_some_and(Job::is_numbered);
        let mut span = first.and_then(|first| trace::span(&first.task, self.me));
        let tickets = self.lock.with(|guard| {
            let (key, jobs) = (seat.key()?, jobs?);
            let began = span.as_ref().map(|_| guard.begin_trace());
            let tickets = submit(guard, seat, jobs);
            if tickets.is_err() && began.is_some() {
                guard.end_trace();
            }
            let tickets = tickets?;
            let trace =
                span.take().zip(began).map(|(span, began)| (Trace::new(span, began), numbered));
            let resume = sequel.zip(tickets.1).map(|(sequel, second): (_, Ticket)| {
                Box::new(move |engine: &mut super::Engine<Loan>| match sequel() {
                    Ok(Job { task: Task::Collective(call), loan, .. }) => {
                        engine.resume(key, second, call, loan)
                    }
                    Ok(Job { task: Task::Refused(fault), .. }) | Err(fault) => {
                        engine.abort(key, fault)
                    }
                    Ok(_) => engine.abort(
                        key,
                        Fault::new(FaultKind::Argument, "a sequel must be a collective"),
                    ),
                }) as _
            });
            guard.watchers().add(
                key,
                tickets,
                Watcher { resume, trace, attended, ..Watcher::default() },
            );
            Ok(tickets)
        });
        Flight { owner, fences, group: seat.key, tickets, numbered }
    }

    /// Whether a started operation has ended. If not, `waker` is woken when it has.
    pub(crate) fn has_landed(&self, flight: &Flight, waker: Option<&Waker>) -> bool {
        let Ok(tickets) = flight.tickets else { return true };
        self.lock.has_ended(tickets, waker)
    }

    /// Waits up to `limit` for a started operation, and returns whether landing it would not block.
    pub(crate) fn escort(&self, flight: &Flight, limit: Duration) -> bool {
        let Ok(tickets) = flight.tickets else { return true };
        let ended = self.lock.with(|guard| {
            guard.wait(|engine, _| tickets.have_ended(engine), guard.now().checked_add(limit))?;
            Ok(tickets.have_ended(guard.engine()))
        });
        ended.unwrap_or(true)
    }

    /// Waits for a started operation, and returns its owner.
    pub(crate) fn land(&self, flight: Flight) -> (Box<dyn Any + Send>, Result<Ended, Fault>) {
        let ended =
            flight.tickets.and_then(|tickets| self.lock.with(|guard| guard.finish(tickets)));
        drop(flight.fences);
        // SAFETY: `finish` has returned or the engine will never run in this process again, so no loan
        // is in use.
        (unsafe { Box::from_raw(flight.owner.0.as_ptr()) }, ended)
    }

    /// Lets a started operation go on unwatched. Its owner is freed when it has ended.
    pub(crate) fn abandon(&self, seat: &Seat, flight: Flight) {
        let (Ok(tickets), false) = (flight.tickets.clone(), self.has_landed(&flight, None)) else {
            let numbered = flight.numbered;
            // Nobody will hear of this refusal, and the next message would be taken for this one.
            if let (_, Err(why) | Ok((_, Err(why)))) = self.land(flight)
                && matches!(why.kind, FaultKind::Argument | FaultKind::Device)
                && !numbered
            {
                let text = format!(
                    "rank {} dropped the handle of a message that was refused: {why}",
                    self.me
                );
                self.abort(seat, Fault::new(FaultKind::Aborted, text).blaming(self.me));
            }
            return;
        };
        let (owner, fences) = (flight.owner, flight.fences);
        let free = Box::new(move || {
            let owner = owner;
            drop(fences);
            // SAFETY: the watchers call this only once both jobs have ended.
            drop(unsafe { Box::from_raw(owner.0.as_ptr()) });
        });
        let _ = self.lock.with(|guard| {
            guard.watchers().abandon(flight.group, tickets, free);
            Ok(())
        });
    }
}

#[inline]
fn take_fences((first, second): &mut Jobs<'_>) -> Vec<Fence> {
    if let Some(second) = second {
        first.fences.append(&mut second.fences);
    }
    std::mem::take(&mut first.fences)
}

fn submit(
    guard: &mut Guard<'_>,
    seat: &Seat,
    (mut first, mut second): Jobs<'_>,
) -> Result<Tickets, Fault> {
    let (key, now) = (seat.key()?, guard.now());
    // Two jobs take place together or not at all.
    if let Some(second) = &mut second
        && let Err(fault) = guard.engine().check_room(key, 2)
    {
        if !first.is_numbered() {
            return Err(fault);
        }
        (first.task, second.task) = (Task::Refused(fault.clone()), Task::Refused(fault));
    }
    let submit = |guard: &mut Guard<'_>| {
        let mut submit = |job: Job<'_>| guard.engine().submit(key, job.task, job.loan, now);
        Tickets(submit(first), second.map(submit))
    };
    Ok(guard.timed(submit, |_| true))
}
