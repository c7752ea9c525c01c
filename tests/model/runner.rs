//! Runs a program with ranks as threads, and compares each result with the reference's.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::thread;

use parking_lot::{Condvar, Mutex};
use ringway::Group;

use crate::calls::{self, Handle};
use crate::common::threads::{config, each};
use crate::program::{Action, GroupId, Operation, Outcome, Program, StepId, Thread};
use crate::reference::Expected;

type Checked = Result<(), Box<dyn Error>>;

/// Returns the first failure. `expected` has an entry for each of the program's threads.
pub fn run(program: &Program, expected: &[Expected]) -> Result<(), String> {
    let worlds = config().algorithm(program.algorithm).build_local(program.size);
    let worlds = worlds.map_err(|error| error.to_string())?;
    let (shared, mut workers) = (Shared::default(), Vec::new());
    for (rank, world) in worlds.iter().enumerate() {
        for (index, thread) in program.threads.iter().enumerate() {
            let first = match index {
                0 => world.clone(),
                _ => world.subgroup(&thread.groups[0]).map_err(|error| error.to_string())?,
            };
            shared.groups.lock().insert((rank, index, 0), first);
            workers.push((rank, index));
        }
    }
    each(workers, |(rank, index)| {
        let (thread, expected) = (&program.threads[index], &expected[index]);
        let (handles, heard) = Default::default();
        Worker { rank, index, thread, expected, shared: &shared, handles, heard }.run();
    });
    // A rank's last group waits for its peers as it closes, so the ranks close theirs at once.
    let closed = each(worlds, |world| {
        let rank = world.rank();
        let left: Vec<_> = shared.groups.lock().extract_if(|key, _| key.0 == rank).collect();
        drop(left);
        world.close().map_err(|error| format!("rank {rank}, after its last step: {error}"))
    });
    shared.failure.into_inner().map_or_else(|| closed.into_iter().collect(), Err)
}

#[derive(Default)]
struct Shared {
    /// The open groups by rank and thread, kept here so that any thread can abort them all.
    groups: Mutex<HashMap<(usize, usize, GroupId), Group>>,
    /// How many signals wait, by thread, sender and receiver.
    signals: Mutex<HashMap<(usize, usize, usize), usize>>,
    signalled: Condvar,
    failure: OnceLock<String>,
}

impl Shared {
    /// Keeps the first failure, and wakes every thread that waits.
    fn fail(&self, failure: String) {
        let _ = self.failure.set(failure);
        self.groups.lock().values().for_each(|group| group.abort("the test has failed"));
        let _signals = self.signals.lock();
        self.signalled.notify_all();
    }

    fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }
}

/// One thread of one rank.
struct Worker<'a> {
    rank: usize,
    index: usize,
    thread: &'a Thread,
    expected: &'a Expected,
    shared: &'a Shared,
    handles: HashMap<StepId, Box<dyn Handle>>,
    /// The group, tag and sender of each message that was one of several that a `recv_any` could take.
    heard: HashSet<(GroupId, u64, Option<usize>)>,
}

impl Worker<'_> {
    fn run(mut self) {
        for (id, step) in self.thread.steps.iter().enumerate() {
            if step.rank != self.rank {
                continue;
            }
            if self.shared.has_failed() {
                // This thread may have made a group since the others were aborted.
                return self.shared.fail(String::new());
            }
            let taken = catch_unwind(AssertUnwindSafe(|| self.take(id, &step.action)));
            if let Err(why) = taken.unwrap_or_else(|_| Err("it panicked".into())) {
                return self.shared.fail(format!("{}: {why}", self.describe(id)));
            }
        }
    }

    fn take(&mut self, id: StepId, action: &Action) -> Checked {
        match *action {
            Action::Subgroup { parent, ref ranks, child } => {
                self.keep(child, self.group(parent).subgroup(ranks)?)?;
            }
            Action::Split { parent, color, key, child } => {
                self.keep(child, self.group(parent).split(color, key)?)?;
            }
            Action::DropGroup(group) => drop(self.remove(group)),
            Action::Close(group) => self.remove(group).close()?,
            Action::Call(ref call) => {
                self.compare(id, &calls::block(&self.group(call.group), call)?)?;
            }
            Action::Start(ref call) => {
                self.handles.insert(id, calls::start(&self.group(call.group), call));
            }
            Action::Wait(handle, how) => {
                let outcome = self.handles.remove(&handle).unwrap().wait(how)?;
                self.compare(handle, &outcome)?;
            }
            Action::WaitFor(handle, limit) => _ = self.handles[&handle].wait_for(limit),
            Action::PollUntilFinished(handle) => {
                while !self.handles[&handle].is_finished() && !self.shared.has_failed() {
                    thread::yield_now();
                }
            }
            Action::AssertFinished(handle) => {
                if !self.handles[&handle].is_finished() {
                    return Err("it is still in progress after a later barrier".into());
                }
            }
            Action::DropHandle(handle) => drop(self.handles.remove(&handle).unwrap()),
            Action::Signal { to } => {
                *self.shared.signals.lock().entry((self.index, self.rank, to)).or_default() += 1;
                self.shared.signalled.notify_all();
            }
            Action::AwaitSignal { from } => self.await_signal(from),
        }
        Ok(())
    }

    fn await_signal(&self, from: usize) {
        let mut signals = self.shared.signals.lock();
        while !self.shared.has_failed() {
            match signals.entry((self.index, from, self.rank)).or_default() {
                0 => self.shared.signalled.wait(&mut signals),
                waiting => return *waiting -= 1,
            }
        }
    }

    fn group(&self, id: GroupId) -> Group {
        self.shared.groups.lock()[&(self.rank, self.index, id)].clone()
    }

    fn remove(&self, id: GroupId) -> Group {
        self.shared.groups.lock().remove(&(self.rank, self.index, id)).unwrap()
    }

    fn keep(&self, id: GroupId, group: Group) -> Checked {
        let world_rank = |rank| group.member(rank).unwrap().world_rank();
        let members: Vec<_> = (0..group.size()).map(world_rank).collect();
        self.shared.groups.lock().insert((self.rank, self.index, id), group);
        match &self.thread.groups[id] {
            expected if members == *expected => Ok(()),
            expected => Err(format!("the members are {members:?}, not {expected:?}").into()),
        }
    }

    fn compare(&mut self, step: StepId, found: &Outcome) -> Checked {
        let (call, outcomes) = (self.thread.call(step), &self.expected[&step]);
        let Some(expected) = outcomes.iter().find(|outcome| outcome.sender == found.sender) else {
            return Err(
                format!("it names the sender {:?}, which sent nothing", found.sender).into()
            );
        };
        if let Operation::RecvAny { tag } = call.operation
            && outcomes.len() > 1
            && !self.heard.insert((call.group, tag, found.sender))
        {
            return Err(format!("the message from {:?} came twice", found.sender).into());
        }
        if found == expected {
            return Ok(());
        }
        let scalar = call.shape.scalar;
        let lengths = |outcome: &Outcome| Vec::from_iter(outcome.buffers.iter().map(Vec::len));
        if lengths(found) != lengths(expected) {
            let (found, expected) = (lengths(found), lengths(expected));
            return Err(format!("the buffers have {found:?} bytes, not {expected:?}").into());
        }
        let mut pairs = found.buffers.iter().zip(&expected.buffers).enumerate();
        let (buffer, (found, expected)) = pairs.find(|(_, (a, b))| a != b).unwrap();
        let index = found.iter().zip(expected).position(|(a, b)| a != b).unwrap() / scalar.bytes();
        let values = (scalar.read(found, index), scalar.read(expected, index));
        Err(format!("element {index} of buffer {buffer} is {}, not {}", values.0, values.1).into())
    }

    fn describe(&self, id: StepId) -> String {
        let action = &self.thread.steps[id].action;
        let step = format!("rank {}, thread {}, step {id}, {action:?}", self.rank, self.index);
        match *action {
            Action::Wait(handle, _) | Action::AssertFinished(handle) => {
                format!("{step} on {:?}", self.thread.call(handle))
            }
            _ => step,
        }
    }
}
