//! The ranks' program, and what must hold of all that it sees.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::plot::{Harm, Plot};
use crate::tests::simulator::{DEAD_AFTER, Rng, Simulator};
use crate::tests::{broadcast, expected, start, sum, tiny};
use crate::{BusyKey, Call, GroupKey, OperationId, Origin};

const CALLS: u64 = 5;
const MAX_SHRINKS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(100);
/// No wait may outlast this: the deadline, after every chance of being excused.
const HANG: Duration = Duration::from_secs(1500);

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub results: u64,
    pub errors: u64,
    pub shrinks: u64,
    pub refused_shrinks: u64,
    /// Ranks that made all their calls in the end.
    pub finished: u64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.results += other.results;
        self.errors += other.errors;
        self.shrinks += other.shrinks;
        self.refused_shrinks += other.refused_shrinks;
        self.finished += other.finished;
    }
}

struct Program {
    group: GroupKey,
    members: Rc<[u32]>,
    /// How many shrinks the group has come from, and how many of its calls have succeeded.
    generation: usize,
    done: u64,
    state: State,
}

enum State {
    /// Before its next call, or if it has failed before shrinking.
    Computing {
        until: Instant,
        failed: bool,
        work: Option<BusyKey>,
    },
    Calling(OperationId),
    Shrinking(OperationId),
    Over,
}

enum Cue {
    Harm(Harm),
    Rank(u32),
}

pub struct Job<'a> {
    seed: u64,
    plot: &'a Plot,
    sim: Simulator,
    programs: Vec<Program>,
    cues: BTreeMap<Instant, Vec<Cue>>,
    /// By generation: who went on, and how many calls each had completed.
    decisions: Vec<Vec<(u32, u64)>>,
    results: BTreeMap<(usize, u64), Vec<u8>>,
    /// Ranks that may rightly be named, and whether the network has been harmed.
    harmed: BTreeSet<u32>,
    network_harmed: bool,
    /// Those that have been killed or stopped for good.
    halted: BTreeSet<u32>,
    shrinking: bool,
    /// The ranks that have not ended, been killed or been stopped for good.
    active: BTreeSet<u32>,
    tally: Tally,
}

impl<'a> Job<'a> {
    pub fn run(seed: u64, plot: &'a Plot) -> Tally {
        let mut sim = Simulator::new(seed, plot.size, tiny(plot.algorithm), plot.capacity);
        sim.latency = plot.latency;
        let (began, members) = (sim.now, Rc::<[u32]>::from_iter(0..plot.size));
        let program = |group| {
            let state = State::Computing { until: began, failed: false, work: None };
            Program { group, members: Rc::clone(&members), generation: 0, done: 0, state }
        };
        let mut job = Self {
            seed,
            plot,
            programs: sim.world().into_iter().map(program).collect(),
            sim,
            cues: BTreeMap::new(),
            decisions: Vec::new(),
            results: BTreeMap::new(),
            harmed: BTreeSet::new(),
            network_harmed: false,
            halted: BTreeSet::new(),
            shrinking: false,
            active: (0..plot.size).collect(),
            tally: Tally::default(),
        };
        job.cue_all(&plot.harms);
        let mut progress = (0, began);
        while !job.active.is_empty() {
            let limit = job.cues.keys().next().copied().unwrap_or(job.sim.now + HANG);
            job.sim.advance(limit).into_iter().for_each(|rank| job.proceed(rank));
            let due = job.cues.first_entry().filter(|next| *next.key() <= job.sim.now);
            for cue in due.map(|due| due.remove()).unwrap_or_default() {
                match cue {
                    Cue::Harm(harm) => job.harm(harm),
                    Cue::Rank(rank) => job.proceed(rank),
                }
            }
            let seen = job.tally.results + job.tally.errors + job.tally.shrinks;
            progress = if seen == progress.0 { progress } else { (seen, job.sim.now) };
            assert!(job.sim.now - progress.1 < HANG, "these ranks hang: {:?}", job.active);
        }
        job.tally
    }

    fn cue_all(&mut self, harms: &[(Duration, Harm)]) {
        harms.iter().for_each(|(after, harm)| self.cue(*after, Cue::Harm(harm.clone())));
    }

    fn cue(&mut self, after: Duration, cue: Cue) {
        self.cues.entry(self.sim.now + after).or_default().push(cue);
    }

    fn harm(&mut self, harm: Harm) {
        let mut healing = None;
        match harm {
            Harm::Kill(rank) | Harm::Stop(rank) => {
                if matches!(harm, Harm::Kill(_)) {
                    self.sim.kill(rank)
                } else {
                    self.sim.stop(rank)
                }
                self.active.remove(&rank);
                self.harmed.insert(rank);
                self.halted.insert(rank);
            }
            Harm::Pause(rank, length) => {
                self.sim.stop(rank);
                self.cue(length, Cue::Harm(Harm::Resume(rank)));
                // A short pause must go unnoticed, unless a broken path made it look like a death.
                self.harmed.extend((length > DEAD_AFTER / 3).then_some(rank));
            }
            Harm::Resume(rank) if !self.halted.contains(&rank) => self.sim.resume(rank),
            Harm::Resume(_) => {}
            Harm::Partition(island, length) => {
                self.sim.partition(island);
                (self.network_harmed, healing) = (true, length);
            }
            Harm::Sever(a, b, length) => {
                self.sim.sever(a, b);
                (self.network_harmed, healing) = (true, length);
            }
            Harm::Reset(a, b) => {
                self.sim.reset(a, b);
                self.network_harmed = true;
            }
            Harm::Heal => self.sim.heal(),
        }
        healing.into_iter().for_each(|length| self.cue(length, Cue::Harm(Harm::Heal)));
    }

    /// The call that all ranks make at one point of the job.
    fn call(&self, Program { members, generation, done, .. }: &Program) -> Call {
        let mut rng = Rng(self.seed ^ ((*generation as u64 * CALLS + done + 1) << 40));
        let count = rng.below(self.plot.count + 1);
        let rooted = *done + 1 < CALLS && rng.below(4) == 0;
        let call =
            if rooted { broadcast(count, rng.below(members.len()) as u32) } else { sum(count) };
        Call { timeout: Some(TIMEOUT), in_place: rng.below(2) == 0, ..call }
    }

    /// Lets a rank's program run until it waits.
    fn proceed(&mut self, me: u32) {
        while self.sim.runs(me) {
            let (now, program) = (self.sim.now, &mut self.programs[me as usize]);
            let next = match &mut program.state {
                State::Computing { until, failed, work } if *until <= now => {
                    let failed = *failed;
                    work.take()
                        .into_iter()
                        .for_each(|work| self.sim.rank(me).engine.end_busy(work, now));
                    if failed { self.begin_shrink(me) } else { self.begin_call(me) }
                }
                &mut State::Calling(op_id) => {
                    let Some(outcome) = self.sim.outcome(me, op_id) else { return };
                    self.end_call(me, outcome.result.map(|()| outcome.memory.output))
                }
                &mut State::Shrinking(op_id) => {
                    let Some(outcome) = self.sim.outcome(me, op_id) else { return };
                    self.end_shrink(me, outcome.result)
                }
                State::Computing { .. } | State::Over => return,
            };
            if matches!(next, State::Over) {
                self.active.remove(&me);
                self.sim.rank(me).engine.close(self.programs[me as usize].group);
            }
            self.programs[me as usize].state = next;
        }
    }

    fn compute(&mut self, me: u32, failed: bool) -> State {
        let (length, work) = match self.sim.rng.below(6 * self.plot.size as usize) {
            0 if self.plot.dawdling => {
                (TIMEOUT * 3 / 2, Some(self.sim.rank(me).engine.begin_busy("long work")))
            }
            1 if self.plot.dawdling => (self.sim.rng.delay(TIMEOUT / 5), None),
            _ => (self.sim.rng.delay(4 * self.plot.latency), None),
        };
        self.cue(length, Cue::Rank(me));
        State::Computing { until: self.sim.now + length, failed, work }
    }

    fn begin_call(&mut self, me: u32) -> State {
        let program = &self.programs[me as usize];
        let mut call = self.call(program);
        if program.generation == 0 && self.plot.odd == Some((me, program.done)) {
            call.content.count += 1;
        }
        State::Calling(start(&mut self.sim, me, program.group, call, program.done as u32))
    }

    fn end_call(&mut self, me: u32, result: Result<Vec<u8>, Fault>) -> State {
        let program = &self.programs[me as usize];
        let (call, place) = (self.call(program), (program.generation, program.done));
        let output = match result {
            Ok(output) => output,
            Err(fault) => {
                self.check_blame(&fault);
                self.tally.errors += 1;
                return if place.0 < MAX_SHRINKS { self.compute(me, true) } else { State::Over };
            }
        };
        let right = self
            .results
            .entry(place)
            .or_insert_with(|| expected(&call, &program.members, place.1 as u32));
        let is_odd_root =
            place.0 == 0 && self.plot.odd == Some((me, place.1)) && call.root == Some(me);
        assert!(output == *right || is_odd_root, "rank {me} has a wrong result of call {place:?}");
        self.tally.results += 1;
        self.programs[me as usize].done += 1;
        self.tally.finished += u64::from(place.1 + 1 == CALLS);
        if place.1 + 1 == CALLS { State::Over } else { self.compute(me, false) }
    }

    fn begin_shrink(&mut self, me: u32) -> State {
        if !std::mem::replace(&mut self.shrinking, true) {
            self.cue_all(&self.plot.second_harms);
        }
        State::Shrinking(self.sim.shrink(me, self.programs[me as usize].group, Some(TIMEOUT)))
    }

    fn end_shrink(&mut self, me: u32, result: Result<(), Fault>) -> State {
        let Program { group, ref members, generation, done, .. } = self.programs[me as usize];
        let is_quorum = |ranks: &[u32]| {
            2 * ranks.len() > members.len()
                || (2 * ranks.len() == members.len() && ranks[0] == members[0])
        };
        if let Err(fault) = result {
            assert!(matches!(fault.kind, FaultKind::Excluded | FaultKind::Timeout), "{fault}");
            let is_sound = |rank: &u32| self.active.contains(rank) && !self.harmed.contains(rank);
            let sound: Vec<u32> = members.iter().copied().filter(is_sound).collect();
            let rightly = self.network_harmed || !is_sound(&me) || !is_quorum(&sound);
            assert!(rightly, "rank {me} could have gone on with {sound:?}: {fault}");
            self.tally.refused_shrinks += 1;
            return State::Over;
        }
        let survivors = self.sim.rank(me).engine.survivors(group).into_iter();
        let survivors: Vec<_> =
            survivors.map(|(old, completed)| (members[old as usize], completed)).collect();
        let ranks: Vec<u32> = survivors.iter().map(|(rank, _)| *rank).collect();
        assert!(is_quorum(&ranks), "{ranks:?} of {members:?} went on");
        assert!(survivors.contains(&(me, done)), "rank {me} had completed {done}: {survivors:?}");
        match self.decisions.get(generation) {
            Some(first) => assert_eq!(*first, survivors, "two groups came of one"),
            None => self.decisions.push(survivors),
        }
        self.tally.shrinks += 1;
        let successor = self.sim.open_from(Origin::After(group), me, &ranks);
        self.sim.rank(me).engine.close(group);
        self.programs[me as usize] = Program {
            group: successor,
            members: ranks.into(),
            generation: generation + 1,
            done: 0,
            state: State::Over,
        };
        self.compute(me, false)
    }

    /// An error must have a real cause, and name the right rank if it names any.
    fn check_blame(&self, fault: &Fault) {
        let blames = |is_right: &dyn Fn(u32) -> bool| fault.rank.is_some_and(is_right);
        let plain_paths = self
            .plot
            .harms
            .iter()
            .chain(&self.plot.second_harms)
            .all(|(_, harm)| matches!(harm, Harm::Sever(..) | Harm::Reset(..)));
        let right = match fault.kind {
            // With two paths gone, or only two ranks, a rank may be out of all reach.
            FaultKind::RankLost if plain_paths && self.plot.size > 4 => false,
            // A rank whose every neighbour is silent cannot tell that from being cut off.
            FaultKind::RankLost if fault.text.contains("been cut off") && self.harmed.len() > 1 => {
                true
            }
            FaultKind::RankLost => {
                self.network_harmed || blames(&|rank| self.harmed.contains(&rank))
            }
            FaultKind::RankLeft => blames(&|rank| !self.active.contains(&rank)),
            FaultKind::Network => self.network_harmed,
            FaultKind::Mismatch => {
                self.plot.odd.is_some_and(|(odd, _)| fault.rank.is_none_or(|rank| rank == odd))
            }
            // The news of the real cause can be cut off, or still be held back by an inquest.
            FaultKind::Aborted | FaultKind::Timeout => self.network_harmed,
            _ => false,
        };
        assert!(right && fault.text.contains("rank "), "a wrong {:?}: {fault}", fault.kind);
    }
}
