//! Ranks that work until something fails, and then shrink when the test tells them to.

use ringway::{Error, ErrorKind, Group, Op, Result};

use super::job::{Exit, Ranks, pause};
use super::{assert_mentions, check_all_reduce};

/// Enough that every rank sends to several others.
const COUNT: usize = 50_000;

/// A body: [`work_until_failure`], then [`go_on`].
pub fn survive(world: Group) -> Result<()> {
    work_until_failure(&world);
    go_on(&world)
}

/// Says `ready` after one call. When a call has failed, it reports that and pauses.
pub fn work_until_failure(group: &Group) {
    check_all_reduce(group, COUNT, 0).unwrap();
    println!("ready");
    let mut values = vec![0u32; COUNT];
    loop {
        if let Err(error) = group.all_reduce(&mut values, Op::Sum) {
            return report(&error);
        }
    }
}

/// Prints a failure for [`Exit::assert_met`], says `paused`, and pauses.
pub fn report(error: &Error) {
    println!("met {:?} of {:?}: {error}\npaused", error.kind(), error.rank());
    pause();
}

/// Shrinks, and checks that the new group works.
pub fn go_on(group: &Group) -> Result<()> {
    let shrunk = group.shrink()?;
    let old: Vec<_> = shrunk.survivors.iter().map(|survivor| survivor.old_rank).collect();
    let lost: Vec<_> = (0..group.size()).filter(|rank| !old.contains(rank)).collect();
    assert_eq!(shrunk.lost, lost);
    assert_eq!(old[shrunk.group.rank()], group.rank());
    check_all_reduce(&shrunk.group, COUNT, 1)?;
    println!("went on with {:?}", members(&shrunk.group));
    shrunk.group.close()
}

/// A group's ranks, as the job numbers them.
pub fn members(group: &Group) -> Vec<usize> {
    (0..group.size()).map(|rank| group.member(rank).unwrap().world_rank()).collect()
}

impl Ranks {
    /// Waits until each of `ranks` has printed `text`.
    #[track_caller]
    pub fn all_say(&mut self, ranks: impl IntoIterator<Item = usize>, text: &str) {
        for rank in ranks {
            self.wait_for(rank, text);
        }
    }

    /// Waits until all of `ranks` have met a failure, and then lets them go on.
    #[track_caller]
    pub fn release(&mut self, ranks: &[usize]) {
        self.all_say(ranks.iter().copied(), "paused");
        ranks.iter().for_each(|&rank| self.resume(rank));
    }

    /// Asserts that exactly `ranks` form the new group, in this order, and end well.
    #[track_caller]
    pub fn went_on(&mut self, ranks: &[usize]) -> Vec<Exit> {
        let exits: Vec<_> = ranks.iter().map(|&rank| self.wait(rank)).collect();
        for exit in &exits {
            assert!(exit.status.success(), "rank {} ended with {}", exit.rank, exit.status);
            assert_mentions(&exit.stdout, &[&format!("went on with {ranks:?}")]);
        }
        exits
    }
}

impl Exit {
    /// Asserts what the rank gave to [`report`].
    #[track_caller]
    pub fn assert_met(&self, kind: ErrorKind, culprit: Option<usize>, parts: &[&str]) {
        assert_mentions(&self.stdout, &[&format!("met {kind:?} of {culprit:?}: ")]);
        assert_mentions(&self.stdout, parts);
    }
}
