//! Ranks that make checked calls in rounds, while a test breaks their network and watches their reports.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Group, Op, Result};

use super::report::Report;
use crate::common::job::{Body, Exit, Job, Ranks, pause};
use crate::common::{DEADLINE, check_all_reduce};
use crate::lab::processes::has_ended;

/// A prime, and enough that every rail carries a part of each block.
const COUNT: usize = 150_001;
/// How long a rank sleeps between rounds, and a test between looks at the reports.
const REST: Duration = Duration::from_millis(10);

/// A body: checked allreduces until the test ends them.
pub fn sums(group: Group) -> Result<()> {
    repeat(group, |group, round| check_all_reduce(group, COUNT, round))
}

/// In a rank: runs numbered rounds and reports after each, until the test ends them. Then it closes the group.
pub fn repeat(group: Group, mut run: impl FnMut(&Group, usize) -> Result<()>) -> Result<()> {
    let told_to_stop = thread::spawn(pause);
    for round in 0.. {
        run(&group, round)?;
        let mut stop = [u8::from(told_to_stop.is_finished())];
        group.all_reduce(&mut stop, Op::Max)?;
        if stop == [1] {
            break;
        }
        Report::publish(round + 1, &group.counters()?);
        thread::sleep(REST);
    }
    group.close()
}

/// A job in which some ranks are in [`repeat`]. Every wait fails as soon as one of those has ended.
pub struct Stream {
    pub ranks: Ranks,
    members: Range<usize>,
}

impl Stream {
    /// Returns when each of `members` has finished two rounds.
    pub fn start(job: Job, members: Range<usize>, body: Body) -> Self {
        let stream = Self { ranks: job.start(body), members };
        stream.wait_for_all("two rounds have finished", |report| report.rounds >= 2);
        stream
    }

    #[track_caller]
    pub fn report(&self, rank: usize) -> Report {
        Report::of(self.ranks.pid(rank)).unwrap_or_else(|| panic!("rank {rank} has ended"))
    }

    /// The repairs that all members have counted, together.
    pub fn repairs(&self) -> u64 {
        self.members.clone().map(|rank| self.report(rank).repairs).sum()
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let deadline = Instant::now() + DEADLINE;
        while !holds() {
            let ended = self.members.clone().find(|&rank| has_ended(self.ranks.pid(rank)));
            assert_eq!(ended, None, "a rank ended while the test waited until {what}");
            assert!(
                Instant::now() < deadline,
                "the deadline passed until {what}: {:#?}",
                self.reports()
            );
            thread::sleep(REST);
        }
    }

    /// Waits until the report of `rank` meets a condition.
    #[track_caller]
    pub fn wait_for(&self, rank: usize, what: &str, holds: impl Fn(&Report) -> bool) {
        self.wait_until(what, || Report::of(self.ranks.pid(rank)).as_ref().is_some_and(&holds));
    }

    /// The same for every member.
    #[track_caller]
    pub fn wait_for_all(&self, what: &str, holds: impl Fn(&Report) -> bool) {
        for rank in self.members.clone() {
            self.wait_for(rank, what, &holds);
        }
    }

    /// Waits until every member has finished a round that it had not yet begun.
    #[track_caller]
    pub fn goes_on(&self) {
        let latest = self.members.clone().map(|rank| self.report(rank).rounds).max().unwrap();
        self.wait_for_all("another round has finished", |report| report.rounds >= latest + 2);
    }

    /// Lets `time` pass, whether or not calls finish. A fault that must last a while uses this.
    #[track_caller]
    pub fn endures(&self, time: Duration) {
        let began = Instant::now();
        self.wait_until("the time has passed", || began.elapsed() >= time);
    }

    /// Asserts that calls still finish, ends them, and asserts that every member closes without an error.
    #[track_caller]
    pub fn finish(mut self) -> Vec<Exit> {
        self.goes_on();
        self.ranks.resume(self.members.start);
        let exits: Vec<_> = self.members.map(|rank| self.ranks.wait(rank)).collect();
        for Exit { rank, status, .. } in &exits {
            assert!(status.success(), "rank {rank} ended with {status}");
        }
        exits
    }

    fn reports(&self) -> Vec<Option<Report>> {
        self.members.clone().map(|rank| Report::of(self.ranks.pid(rank))).collect()
    }
}
