//! Ranks that make one allreduce after another, and print when each finished.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{process, thread};

use nix::sys::signal::{Signal, raise};
use ringway::{ErrorKind, Group, Op, Result};

use crate::common::job::{Exit, Job, Ranks, in_a_rank, parameter, pause};
use crate::common::{MIB, assert_same, sum_of_words, words};
use crate::lab::Lab;
use crate::samples::{report, reported};

pub const BYTES: usize = 16 * MIB;
/// These calls open the links, and teach them the speeds of their rails.
const WARM_UP_CALLS: usize = 3;

/// The roles in a job.
pub struct Plan {
    /// The ranks that make calls. Any lower ranks only relay, and must be mortal.
    pub members: Range<usize>,
    /// The ranks that [`Stream::kill`] may be given.
    pub mortal: Range<usize>,
    /// How many calls are timed after the ranks have got over the event.
    pub last_calls: usize,
}

pub struct Stream {
    ranks: Ranks,
    plan: Plan,
}

/// When one rank's calls finished.
pub struct Timeline {
    finished: Vec<Duration>,
    last_calls: usize,
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

impl Stream {
    /// Returns when the ranks have warmed up. `job` has a rank on each of `hosts`.
    pub fn start(lab: &Lab, job: Job, hosts: &[&str], plan: Plan) -> Self {
        let mut job = job.quiet().env("FIRST_MEMBER", plan.members.start).env("MORTAL", 0);
        for rank in plan.mortal.clone().filter(|_| !in_a_rank()) {
            // The shell hides the signal, for which the job would print the rank's output into the table.
            let shell = ["sh", "-c", "\"$@\"; [ $? = 137 ]", "sh"];
            let host = lab.prefix(hosts[rank]);
            let prefix: Vec<_> = shell.into_iter().chain(host.iter().map(String::as_str)).collect();
            job = job.wrap(rank, &prefix).rank_env(rank, "MORTAL", 1);
        }
        let mut ranks = job.env("LAST_CALLS", plan.last_calls).start(body);
        ranks.all_say(plan.members.clone(), "warm");
        Self { ranks, plan }
    }

    /// Makes a rank send itself SIGKILL, and returns when it did so.
    pub fn kill(&mut self, rank: usize) -> Duration {
        self.ranks.resume(rank);
        reported(&self.ranks.wait(rank), "killed")[0]
    }

    /// Lets the members make their last calls, and ends the job. `gone` is a rank that was killed already.
    pub fn finish(self, gone: Option<usize>) -> Vec<Timeline> {
        self.stop(gone);
        let last_calls = self.plan.last_calls;
        let timeline = |exit: &Exit| {
            assert_eq!(
                reported(exit, "failed"),
                [],
                "a call failed:\n{}{}",
                exit.stdout,
                exit.stderr
            );
            Timeline { finished: reported(exit, "finished"), last_calls }
        };
        self.end(gone).iter().map(timeline).collect()
    }

    /// Waits for the calls to fail after `gone` was killed, and returns when the last one did.
    pub fn last_error(self, gone: usize) -> Duration {
        self.stop(Some(gone));
        self.end(Some(gone)).iter().map(|exit| reported(exit, "failed")[0]).max().unwrap()
    }

    fn stop(&self, gone: Option<usize>) {
        let members = self.plan.members.clone();
        members.filter(|&rank| Some(rank) != gone).for_each(|rank| self.ranks.resume(rank));
    }

    /// No rank exits before all are done, since an exit is an event too.
    fn end(mut self, gone: Option<usize>) -> Vec<Exit> {
        let Range { start, end } = self.plan.members;
        let living: Vec<_> = (0..end).filter(|&rank| Some(rank) != gone).collect();
        self.ranks.all_say(living.iter().copied().filter(|&rank| rank >= start), "done");
        living.iter().for_each(|&rank| self.ranks.resume(rank));
        self.ranks.finish().into_iter().filter(|exit| exit.rank >= start).collect()
    }
}

impl Timeline {
    /// The longest gap between finished calls that ends after `event`, less one call's time.
    pub fn pause_around(&self, event: Duration) -> Duration {
        let before = self.finished.iter().copied().rfind(|&time| time <= event);
        self.pause_from(before.unwrap())
    }

    /// The same, but the first gap begins at `start`.
    pub fn pause_from(&self, start: Duration) -> Duration {
        let later = self.finished.iter().copied().filter(|&time| time > start);
        let longest = gaps(&[start].into_iter().chain(later).collect::<Vec<_>>()).max().unwrap();
        let mut calls: Vec<_> = self.last_gaps().collect();
        calls.sort();
        longest.saturating_sub(calls[calls.len() / 2])
    }

    /// The mean time of the last calls.
    pub fn mean_call(&self) -> Duration {
        self.last_gaps().sum::<Duration>() / self.last_calls as u32
    }

    fn last_gaps(&self) -> impl Iterator<Item = Duration> {
        gaps(&self.finished[self.finished.len() - self.last_calls - 1..])
    }
}

fn gaps(times: &[Duration]) -> impl Iterator<Item = Duration> {
    times.windows(2).map(|pair| pair[1] - pair[0])
}

/// A first line on its input makes a mortal rank die, and any other stop its calls. A second makes it exit.
fn body(world: Group) -> Result<()> {
    let first = parameter("FIRST_MEMBER");
    let is_mortal = parameter("MORTAL") == 1;
    let stop = thread::spawn(move || {
        pause();
        if is_mortal {
            report("killed", now());
            raise(Signal::SIGKILL).unwrap();
        }
    });
    if world.rank() >= first {
        let members: Vec<_> = (first..world.size()).collect();
        let group = if first == 0 { world.clone() } else { world.subgroup(&members)? };
        if let Err(error) = make_calls(&group, || stop.is_finished()) {
            report("failed", now());
            println!("{error}");
            if error.kind() != ErrorKind::RankLost {
                return Err(error);
            }
        }
        println!("done");
    }
    stop.join().unwrap();
    pause();
    // Closing is not measured, and would wait for a gateway that is cut off.
    process::exit(0)
}

/// The first word of each call tells all ranks whether to stop, so that no other call interrupts the stream.
fn make_calls(group: &Group, told_to_stop: impl Fn() -> bool) -> Result<()> {
    let count = BYTES / size_of::<u32>();
    let (input, expected) = (words(group.rank(), count, 0), sum_of_words(group.size(), count, 0));
    let mut values = input.clone();
    let mut call = || -> Result<bool> {
        values[0] = told_to_stop().into();
        group.all_reduce(&mut values, Op::Sum)?;
        report("finished", now());
        let stop = values[0] > 0;
        // Comparing whole slices is much the faster, and this time counts as part of every call.
        if values[1..] != expected[1..] {
            assert_same(&values[1..], &expected[1..], "the sums");
        }
        values.copy_from_slice(&input);
        Ok(stop)
    };
    (0..WARM_UP_CALLS).try_for_each(|_| call().map(drop))?;
    println!("warm");
    while !call()? {}
    (0..parameter("LAST_CALLS")).try_for_each(|_| call().map(drop))
}
