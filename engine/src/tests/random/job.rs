//! The ranks' program, and what must hold of all that it sees.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::scenario::{Injection, Scenario};
use crate::tests::simulator::{DEAD_AFTER, Rng, Simulator};
use crate::tests::{broadcast, expected, start, sum, tiny};
use crate::{BusyKey, Call, GroupKey, OperationId, Origin};

const CALLS: u64 = 5;
const MAX_SHRINKS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(100);
/// No wait may outlast this: the deadline, plus all the declared work that can suspend it.
const HANG: Duration = Duration::from_secs(1500);
/// No call may fail if the ranks are apart for up to this long in all. The rest of the limit is for a connection
/// that fell silent just before, and had not been replaced yet.
const LONGEST_OUTAGE: Duration = DEAD_AFTER.saturating_sub(Duration::from_secs(3));

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub results: u64,
    pub errors: u64,
    pub shrinks: u64,
    pub refused_shrinks: u64,
    pub repairs: u64,
    /// Ranks that made all their calls in the end.
    pub finished: u64,
}

impl Totals {
    pub fn add(&mut self, other: Self) {
        self.results += other.results;
        self.errors += other.errors;
        self.shrinks += other.shrinks;
        self.refused_shrinks += other.refused_shrinks;
        self.repairs += other.repairs;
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
    /// Between calls. The rank shrinks the group next if its last call `failed`.
    Computing {
        until: Instant,
        failed: bool,
        work: Option<BusyKey>,
    },
    Calling(OperationId),
    Shrinking(OperationId),
    Over,
}

enum Timer {
    Injection(Injection),
    Rank(u32),
}

pub struct Job<'a> {
    seed: u64,
    scenario: &'a Scenario,
    sim: Simulator,
    programs: Vec<Program>,
    timers: BTreeMap<Instant, Vec<Timer>>,
    /// By generation: who went on, and how many calls each had completed.
    decisions: Vec<Vec<(u32, u64)>>,
    results: BTreeMap<(usize, u64), Vec<u8>>,
    /// Ranks that may rightly be named, and whether a network failure has been injected.
    faulty: BTreeSet<u32>,
    network_faulty: bool,
    severed: Vec<[u32; 2]>,
    /// Whether lost gateways or severed paths have partitioned a cluster that has relays.
    disconnected: bool,
    /// Ranks that have been killed or stopped for good.
    halted: BTreeSet<u32>,
    shrinking: bool,
    /// For how long in all the ranks have not been joined, and since when they have not been again.
    apart: (Duration, Option<Instant>),
    /// The ranks that have not ended, been killed or been stopped for good.
    active: BTreeSet<u32>,
    totals: Totals,
}

impl<'a> Job<'a> {
    pub fn run(seed: u64, scenario: &'a Scenario) -> Totals {
        let mut sim = Simulator::on(
            seed,
            scenario.cluster.clone(),
            tiny(scenario.algorithm),
            scenario.capacity,
        );
        sim.latency = scenario.latency;
        sim.cut_new_links(scenario.cuts.0, scenario.cuts.1);
        let (began, members) = (sim.now, Rc::<[u32]>::from_iter(0..scenario.cluster.size()));
        let program = |group| {
            let state = State::Computing { until: began, failed: false, work: None };
            Program { group, members: Rc::clone(&members), generation: 0, done: 0, state }
        };
        let mut job = Self {
            seed,
            scenario,
            programs: sim.world().into_iter().map(program).collect(),
            sim,
            timers: BTreeMap::new(),
            decisions: Vec::new(),
            results: BTreeMap::new(),
            faulty: BTreeSet::new(),
            network_faulty: false,
            severed: Vec::new(),
            disconnected: false,
            halted: BTreeSet::new(),
            shrinking: false,
            apart: (Duration::ZERO, None),
            active: (0..scenario.cluster.size()).collect(),
            totals: Totals::default(),
        };
        job.inject_later(&scenario.injections);
        let mut progress = (0, began);
        while !job.active.is_empty() {
            let limit = job.timers.keys().next().copied().unwrap_or(job.sim.now + HANG);
            job.sim.advance(limit).into_iter().for_each(|rank| job.proceed(rank));
            let due = job.timers.first_entry().filter(|next| *next.key() <= job.sim.now);
            for timer in due.map(|due| due.remove()).unwrap_or_default() {
                match timer {
                    Timer::Injection(injection) => job.inject(injection),
                    Timer::Rank(rank) => job.proceed(rank),
                }
            }
            let seen = job.totals.results + job.totals.errors + job.totals.shrinks;
            progress = if seen == progress.0 { progress } else { (seen, job.sim.now) };
            assert!(job.sim.now - progress.1 < HANG, "these ranks hang: {:?}", job.active);
        }
        let links = job.sim.ranks.iter().flatten().flat_map(|rank| rank.engine.traffic());
        Totals { repairs: links.map(|(_, link)| link.repairs).sum(), ..job.totals }
    }

    fn inject_later(&mut self, injections: &[(Duration, Injection)]) {
        injections.iter().for_each(|(after, injection)| {
            self.set_timer(*after, Timer::Injection(injection.clone()))
        });
    }

    fn set_timer(&mut self, after: Duration, timer: Timer) {
        self.timers.entry(self.sim.now + after).or_default().push(timer);
    }

    fn inject(&mut self, injection: Injection) {
        let mut healing = None;
        match injection {
            Injection::Kill(rank) | Injection::Stop(rank) => {
                if matches!(injection, Injection::Kill(_)) {
                    self.sim.kill(rank)
                } else {
                    self.sim.stop(rank)
                }
                self.active.remove(&rank);
                self.faulty.insert(rank);
                self.halted.insert(rank);
            }
            Injection::Pause(rank, length) => {
                self.sim.stop(rank);
                self.set_timer(length, Timer::Injection(Injection::Resume(rank)));
                // A short pause must go unnoticed, unless a broken path made it look like a death.
                self.faulty.extend((length > DEAD_AFTER / 3).then_some(rank));
            }
            Injection::Resume(rank) if !self.halted.contains(&rank) => self.sim.resume(rank),
            Injection::Resume(_) => {}
            Injection::Partition(partition, length) => {
                self.sim.partition(partition);
                (self.network_faulty, healing) = (true, length);
            }
            Injection::Sever(a, b, length) => {
                self.sim.sever(a, b);
                self.severed.extend([[a, b], [b, a]]);
                (self.network_faulty, healing) = (true, length);
            }
            Injection::Cut(a, b, cut) => self.sim.cut(a, b, cut),
            Injection::Renew(a, b) => self.sim.renew(a, b),
            Injection::Heal => self.sim.heal(),
        }
        self.disconnected |= self.scenario.cluster.has_relays() && self.is_disconnected();
        self.network_faulty |= self.disconnected;
        self.apart = (self.time_apart(), (!self.is_joined()).then_some(self.sim.now));
        healing
            .into_iter()
            .for_each(|length| self.set_timer(length, Timer::Injection(Injection::Heal)));
    }

    /// Whether two ranks that have not halted are joined by no chain of sound ranks and paths.
    fn is_disconnected(&self) -> bool {
        let cluster = &self.scenario.cluster;
        let mut unseen =
            Vec::from_iter((0..cluster.size()).filter(|rank| !self.halted.contains(rank)));
        let is_sound = |rank: &u32| !self.faulty.contains(rank);
        let mut relays = Vec::from_iter(unseen.iter().copied().find(is_sound));
        while let Some(a) = relays.pop() {
            let joined =
                |&mut b: &mut u32| cluster.is_direct(a, b) && !self.severed.contains(&[a, b]);
            relays.extend(unseen.extract_if(.., joined).filter(is_sound));
        }
        !unseen.is_empty()
    }

    /// Whether all ranks are running, and chains of working paths join them.
    fn is_joined(&self) -> bool {
        let (mut unseen, mut reached) = (Vec::from_iter(1..self.scenario.cluster.size()), vec![0]);
        while let Some(rank) = reached.pop() {
            reached.extend(unseen.extract_if(.., |other| self.sim.joins(rank, *other)));
        }
        unseen.is_empty() && (0..self.scenario.cluster.size()).all(|rank| self.sim.runs(rank))
    }

    fn time_apart(&self) -> Duration {
        self.apart.0 + self.apart.1.map_or(Duration::ZERO, |since| self.sim.now - since)
    }

    /// The call that all ranks make at one point of the job.
    fn call(&self, Program { members, generation, done, .. }: &Program) -> Call {
        let mut rng = Rng(self.seed ^ ((*generation as u64 * CALLS + done + 1) << 40));
        let count = rng.below(self.scenario.count + 1);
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
        let (length, work) = match self.sim.rng.below(6 * self.scenario.cluster.size() as usize) {
            0 if self.scenario.stragglers => {
                (TIMEOUT * 3 / 2, Some(self.sim.rank(me).engine.begin_busy("long work")))
            }
            1 if self.scenario.stragglers => (self.sim.rng.delay(TIMEOUT / 5), None),
            _ => (self.sim.rng.delay(4 * self.scenario.latency), None),
        };
        self.set_timer(length, Timer::Rank(me));
        State::Computing { until: self.sim.now + length, failed, work }
    }

    fn begin_call(&mut self, me: u32) -> State {
        let program = &self.programs[me as usize];
        let mut call = self.call(program);
        if program.generation == 0 && self.scenario.mismatch == Some((me, program.done)) {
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
                self.totals.errors += 1;
                return if place.0 < MAX_SHRINKS { self.compute(me, true) } else { State::Over };
            }
        };
        let right = self
            .results
            .entry(place)
            .or_insert_with(|| expected(&call, &program.members, place.1 as u32));
        let is_mismatched_root =
            place.0 == 0 && self.scenario.mismatch == Some((me, place.1)) && call.root == Some(me);
        assert!(
            output == *right || is_mismatched_root,
            "rank {me} has a wrong result of call {place:?}"
        );
        self.totals.results += 1;
        self.programs[me as usize].done += 1;
        self.totals.finished += u64::from(place.1 + 1 == CALLS);
        if place.1 + 1 == CALLS { State::Over } else { self.compute(me, false) }
    }

    fn begin_shrink(&mut self, me: u32) -> State {
        if !std::mem::replace(&mut self.shrinking, true) {
            self.inject_later(&self.scenario.shrink_injections);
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
            let is_sound = |rank: &u32| self.active.contains(rank) && !self.faulty.contains(rank);
            let sound: Vec<u32> = members.iter().copied().filter(is_sound).collect();
            let rightly = self.network_faulty || !is_sound(&me) || !is_quorum(&sound);
            assert!(rightly, "rank {me} could have gone on with {sound:?}: {fault}");
            self.totals.refused_shrinks += 1;
            return State::Over;
        }
        let survivors = self.sim.survivors(me, group).into_iter();
        let survivors: Vec<_> =
            survivors.map(|(old, completed)| (members[old as usize], completed)).collect();
        let ranks: Vec<u32> = survivors.iter().map(|(rank, _)| *rank).collect();
        let is_dead = |rank: &u32| self.sim.ranks[*rank as usize].is_none();
        let others_are_dead = members.iter().all(|rank| ranks.contains(rank) || is_dead(rank));
        assert!(is_quorum(&ranks) || others_are_dead, "{ranks:?} of {members:?} went on");
        assert!(survivors.contains(&(me, done)), "rank {me} had completed {done}: {survivors:?}");
        match self.decisions.get(generation) {
            Some(first) => assert_eq!(*first, survivors, "two groups came of one"),
            None => self.decisions.push(survivors),
        }
        self.totals.shrinks += 1;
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
        // Loopback cannot fail, so the ranks of one host never replace a silent control connection.
        let hosts = &self.scenario.cluster.hosts;
        let is_within_a_host = |&[a, b]: &[u32; 2]| hosts[a as usize] == hosts[b as usize];
        let longest_outage =
            if self.severed.iter().any(is_within_a_host) { DEAD_AFTER / 3 } else { LONGEST_OUTAGE };
        let may_fail = !self.halted.is_empty()
            || self.scenario.mismatch.is_some()
            || self.time_apart() > longest_outage;
        assert!(may_fail, "a call failed although the ranks stayed joined: {fault}");
        let blames = |is_right: &dyn Fn(u32) -> bool| fault.rank.is_some_and(is_right);
        let plain_paths =
            self.scenario.injections.iter().chain(&self.scenario.shrink_injections).all(
                |(_, injection)| {
                    matches!(
                        injection,
                        Injection::Sever(..) | Injection::Cut(..) | Injection::Renew(..)
                    )
                },
            );
        let right = match fault.kind {
            // With two paths gone, or only two ranks, a rank may be out of all reach.
            FaultKind::RankLost
                if plain_paths && !self.disconnected && self.scenario.cluster.size() > 4 =>
            {
                false
            }
            // A rank whose every neighbour is silent cannot tell that from being cut off.
            FaultKind::RankLost if fault.text.contains("been cut off") && self.faulty.len() > 1 => {
                true
            }
            FaultKind::RankLost => {
                self.network_faulty || blames(&|rank| self.faulty.contains(&rank))
            }
            FaultKind::RankLeft => blames(&|rank| !self.active.contains(&rank)),
            // A relay that is paused reports a death behind it late, and others may find the rank unreachable first.
            FaultKind::Network => {
                self.network_faulty
                    || (self.faulty.len() > 1 && blames(&|rank| self.halted.contains(&rank)))
            }
            FaultKind::Mismatch => self
                .scenario
                .mismatch
                .is_some_and(|(differing, _)| fault.rank.is_none_or(|rank| rank == differing)),
            // The news of the real cause can be cut off, or still be held back by a mismatch check.
            FaultKind::Aborted | FaultKind::Timeout => self.network_faulty,
            _ => false,
        };
        assert!(right && fault.text.contains("rank "), "a wrong {:?}: {fault}", fault.kind);
    }
}
