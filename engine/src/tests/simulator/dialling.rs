//! A model of the control plane's dialling: generations, relays, probes, and what it reports when nothing works.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::plane::Event;

use super::network::{Packet, relays};
use super::{DEAD_AFTER, Simulator, Step};

/// When a dial that has not got through tries relays, reports that it is failing, and reports that it is overdue.
const RELAY_AFTER: Duration = Duration::from_secs(1);
const FAILING_AFTER: Duration = Duration::from_secs(3);
const OVERDUE_AFTER: Duration = DEAD_AFTER.saturating_add(Duration::from_secs(6));
const OVERDUE_AGAIN: Duration = Duration::from_secs(5);
/// How long a probe waits for an answer.
const PROBE_TIME: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Control,
    Link,
}

/// The rank that dials, the rank that it dials, and what for.
pub type DialKey = (u32, u32, Purpose);

#[derive(Default)]
pub struct Dials {
    running: BTreeMap<DialKey, Dial>,
    /// For each pair, lower rank first, the generation after its latest connection.
    made: BTreeMap<DialKey, u32>,
}

struct Dial {
    generation: u32,
    since: Instant,
    /// When it is next tried, unless the network changes first.
    due: Instant,
    is_failing: bool,
}

impl Simulator {
    /// Makes the next connection of the link between two ranks, as the return of a rail does.
    pub fn renew(&mut self, a: u32, b: u32) {
        if let Some(&next) = self.dials.made.get(&(a.min(b), a.max(b), Purpose::Link)) {
            self.dial((a, b, Purpose::Link), next);
        }
    }

    pub(super) fn dial(&mut self, key @ (from, to, purpose): DialKey, generation: u32) {
        if self
            .dials
            .made
            .get(&(from.min(to), from.max(to), purpose))
            .is_none_or(|&made| made <= generation)
        {
            let new = Dial { generation, since: self.now, due: self.now, is_failing: false };
            match self.dials.running.get(&key) {
                Some(dial) if dial.generation >= generation => {}
                _ => drop(self.dials.running.insert(key, new)),
            }
            self.try_soon(key);
        }
    }

    pub(super) fn cancel_dial(&mut self, key: DialKey) {
        self.dials.running.remove(&key);
    }

    /// Keeps the time for which a rank was stopped off its dials, as the product's clock does.
    pub(super) fn postpone_dials(&mut self, rank: u32, pause: Duration) {
        let dials = self.dials.running.iter_mut().filter(|((from, ..), _)| *from == rank);
        dials.for_each(|(_, dial)| dial.since = self.now.min(dial.since + pause));
    }

    /// Tries the dials of one rank again, or those of all ranks.
    pub(super) fn retry_dials(&mut self, rank: Option<u32>) {
        let (first, last) = rank.map_or((0, u32::MAX), |rank| (rank, rank));
        let dials = self
            .dials
            .running
            .range((first, 0, Purpose::Control)..=(last, u32::MAX, Purpose::Link));
        Vec::from_iter(dials.map(|(key, _)| *key)).into_iter().for_each(|key| self.try_soon(key));
    }

    pub(super) fn probe_later(&mut self, from: u32, to: u32, generation: u32) {
        self.enqueue(self.now + PROBE_TIME, Step::Probe(from, to, generation));
    }

    pub(super) fn probe(&mut self, from: u32, to: u32, generation: u32) {
        if self.fails_probe(from, to, generation) {
            self.dial((from, to, Purpose::Link), generation + 1);
        }
    }

    pub(super) fn try_dial(&mut self, key @ (from, to, purpose): DialKey, when: Instant) {
        let Some(&Dial { generation, since, .. }) =
            self.dials.running.get(&key).filter(|one| one.due == when)
        else {
            return;
        };
        let dialler = self.ranks[from as usize].as_ref();
        let Some(dialler) =
            dialler.filter(|rank| !rank.detector.is_gone(to) && !rank.detector.is_gone(from))
        else {
            return self.cancel_dial(key);
        };
        if !self.runs(from) {
            return;
        }
        // As in the product, a rank avoids only those relays that it knows to be gone.
        let usable = |relay| !dialler.detector.is_gone(relay);
        let Some(usual) = self.cluster.route(from, to, usable) else {
            return self.report_no_route(key, generation);
        };
        let is_open = self.works(&usual);
        let may_search = self.runs(to) && self.now >= since + RELAY_AFTER;
        let route = if is_open {
            Some(usual)
        } else {
            may_search.then(|| self.search(from, to, usable)).flatten()
        };
        match route {
            Some(route) if self.runs(to) => {
                self.dials.made.insert((from.min(to), from.max(to), purpose), generation + 1);
                for key in [key, (to, from, purpose)] {
                    if self
                        .dials
                        .running
                        .get(&key)
                        .is_some_and(|dial| dial.generation <= generation)
                    {
                        self.cancel_dial(key);
                    }
                }
                match purpose {
                    Purpose::Control => self.connect(generation, &route),
                    Purpose::Link => self.link(generation, &route),
                }
            }
            route => {
                let is_refused = self.ranks[to as usize].is_none()
                    && route.is_some_and(|route| route.len() == 2);
                self.report_setbacks(key, is_refused);
            }
        }
    }

    fn report_setbacks(&mut self, key @ (from, to, purpose): DialKey, is_refused: bool) {
        let (now, is_relayed) = (self.now, !self.cluster.is_direct(from, to));
        let dial = self.dials.running.get_mut(&key).unwrap();
        let (age, generation) = (now - dial.since, dial.generation);
        let begins_to_fail =
            (is_refused || age >= FAILING_AFTER) && !std::mem::replace(&mut dial.is_failing, true);
        let next =
            [RELAY_AFTER, FAILING_AFTER, OVERDUE_AFTER].into_iter().find(|&after| after > age);
        dial.due = next.map_or(now + OVERDUE_AGAIN, |after| dial.since + after);
        let due = dial.due;
        self.enqueue(due, Step::Dial(key));
        let rank = self.rank(from);
        if begins_to_fail {
            rank.detector.inquire_once(to, now);
        }
        if purpose == Purpose::Link && begins_to_fail {
            rank.detector.monitor(to, is_relayed, now);
        }
        if purpose == Purpose::Link && is_refused {
            rank.detector.link_refused(to, now);
        }
        match purpose {
            Purpose::Control if is_refused => rank.inbox.push_back((to, 0, Packet::Refused)),
            Purpose::Control if age >= OVERDUE_AFTER => rank.detector.unreachable(to, false),
            Purpose::Link if age >= OVERDUE_AFTER => rank.events.push_back(Event::Unreachable {
                peer: to,
                generation,
                fault: no_path(to),
            }),
            _ => {}
        }
    }

    fn report_no_route(&mut self, key @ (from, to, purpose): DialKey, generation: u32) {
        self.cancel_dial(key);
        let usual = self.cluster.route(from, to, |_| true).unwrap();
        let rank = self.rank(from);
        let death = relays(&usual).iter().find_map(|relay| rank.deaths.get(relay));
        let fault =
            death.map_or(no_path(to), |death| death.clone().note("it was relaying between ranks"));
        match purpose {
            Purpose::Control => rank.detector.unreachable(to, true),
            Purpose::Link => {
                rank.events.push_back(Event::Unreachable { peer: to, generation, fault })
            }
        }
    }

    /// The shortest route whose every hop works now.
    fn search(&self, from: u32, to: u32, usable: impl Fn(u32) -> bool) -> Option<Vec<u32>> {
        if !self.is_on_same_side(from, to) {
            return None;
        }
        let others = (0..self.cluster.size()).filter(|&rank| rank != from && rank != to);
        let mut unseen = Vec::from_iter(others.filter(|&rank| usable(rank) && self.runs(rank)));
        let mut queue = VecDeque::from([vec![from]]);
        while let Some(route) = queue.pop_front() {
            for relay in unseen.extract_if(.., |relay| self.joins(route[route.len() - 1], *relay)) {
                if self.joins(relay, to) {
                    return Some([&route[..], &[relay, to]].concat());
                }
                queue.push_back([&route[..], &[relay]].concat());
            }
        }
        None
    }

    fn try_soon(&mut self, key: DialKey) {
        let due = self.now + self.rng.delay(self.latency);
        self.dials.running.get_mut(&key).into_iter().for_each(|dial| dial.due = due);
        self.enqueue(due, Step::Dial(key));
    }
}

fn no_path(to: u32) -> Fault {
    Fault::new(FaultKind::Network, format!("there is no path to rank {to}")).blaming(to)
}
