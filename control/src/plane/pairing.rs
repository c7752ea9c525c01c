//! Getting exactly one connection between two ranks for one purpose, by whatever way works.
//!
//! Either rank may dial, and both may. The lower rank keeps the first connection that is proven,
//! says so with one byte, and closes the others; the higher waits for that byte. A rank whose own
//! dials are slow or fail asks the other, over the control plane, to dial too. A pair that the
//! survey found no path for goes through relays at once, and any other does when both have failed.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, FaultKind, os, text};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::detector::FailureDetector;
use super::detector::message::Unicast;
use super::relay;
use super::task::{Context, Happening, HopReply, Step, Tried};
use crate::acceptor::Accepted;
use crate::dial::{Hello, Identity, Limits, Proven, Purpose};
use crate::path::Miss;
use crate::reactor::Task;
use crate::topology::Topology;

/// How long an address may take to accept a connection: long enough for three lost packets.
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// How long our own dials have before the other end is asked to try.
const CALL_ME_AFTER: Duration = Duration::from_millis(300);
/// How long after they have all failed the other end still has.
const CALL_BACK_PATIENCE: Duration = Duration::from_secs(12);
/// The most proven connections that may be waiting for their proof or to be kept.
const MAX_UNDECIDED: usize = 4096;
/// The most connections that may run through one rank.
const MAX_CIRCUITS: usize = 4096;
/// How many of a rank's failed tries an error lists.
const MAX_MISSES: usize = 8;
const KEEP: u8 = 1;

pub(super) struct Pairing {
    context: Context,
    pairs: FxHashMap<(u32, Purpose), Pair>,
    /// Who wants the hops that this rank has asked for.
    hops: FxHashMap<(u32, Purpose), HopReply>,
    /// Ranks that have died or left.
    gone: FxHashSet<u32>,
    undecided: JoinSet<()>,
    /// Hops that other ranks have asked for.
    relaying: JoinSet<()>,
    circuits: usize,
}

enum Pair {
    Dialling(Attempt),
    Decided,
}

struct Attempt {
    _task: Task,
    /// What failed from each end, once everything has.
    ours: Option<Vec<String>>,
    theirs: Option<Vec<String>>,
    /// What failed before this attempt, which is then the detour.
    earlier: Option<Fault>,
    /// Whether a closed port is enough to give up on.
    hasty: bool,
}

/// How a pairing ended: the peer, the purpose, and the connection or the reason why there is none.
pub(super) type Paired = (u32, Purpose, Result<Proven, Fault>);

impl Pairing {
    pub(super) fn new(
        identity: Arc<Identity>,
        dead_after: Option<Duration>,
        happenings: mpsc::Sender<Happening>,
    ) -> Self {
        // A rank that accepts but does not answer is paused, and it is for the watch to give it up.
        let handshake =
            dead_after.map_or(Duration::MAX, |limit| limit.saturating_add(CONNECT_PATIENCE));
        let limits = Limits::new(CONNECT_PATIENCE, handshake);
        Self {
            context: Context { identity, limits, happenings },
            pairs: FxHashMap::default(),
            hops: FxHashMap::default(),
            gone: FxHashSet::default(),
            undecided: JoinSet::new(),
            relaying: JoinSet::new(),
            circuits: 0,
        }
    }

    /// How long a rank that is alive may take to answer.
    pub(super) fn patience(&self) -> Duration {
        self.context.limits.handshake
    }

    /// How many connections run through this rank.
    pub(super) fn circuits(&self) -> usize {
        self.circuits
    }

    /// Starts dialling after `delay`, unless this pair is already being made or has been.
    pub(super) fn start(&mut self, peer: u32, purpose: Purpose, delay: Duration) {
        if !self.pairs.contains_key(&(peer, purpose)) {
            let Identity { me, roster, topology, .. } = &*self.context.identity;
            let topology = topology.get().filter(|_| !matches!(purpose, Purpose::Hop(_)));
            // With no living chain left, the dead one at least names the rank that is missed.
            let chain = |usable: &dyn Fn(u32) -> bool| {
                topology.map(|t| t.relays(*me, peer, roster, usable))
            };
            let living =
                chain(&|rank| !self.gone.contains(&rank)).filter(|ranks| !ranks.is_empty());
            let relays = living.or_else(|| chain(&|_| true));
            self.attempt(peer, purpose, delay, relays.unwrap_or_default(), None);
        }
    }

    /// Starts a connection to a rank that may well have left.
    pub(super) fn mend(&mut self, peer: u32, purpose: Purpose) {
        self.start(peer, purpose, Duration::ZERO);
        if let Some(Pair::Dialling(attempt)) = self.pairs.get_mut(&(peer, purpose)) {
            attempt.hasty = true;
        }
    }

    /// Stops dialling a rank that is gone.
    pub(super) fn forget(&mut self, peer: u32) {
        for (_, pair) in self.pairs.iter_mut().filter(|((rank, _), _)| *rank == peer) {
            *pair = Pair::Decided;
        }
        self.gone.insert(peer);
        self.hops.retain(|(rank, _), _| *rank != peer);
    }

    /// Answers a rank that has dialled us.
    pub(super) fn answer(&mut self, arrival: Accepted<Hello>) {
        let identity = Arc::clone(&self.context.identity);
        self.await_step(async move { identity.answer(arrival).await.map(Step::Proven) });
    }

    pub(super) fn letter(
        &mut self,
        from: u32,
        letter: Unicast,
        watch: &mut FailureDetector,
    ) -> Option<Paired> {
        match letter {
            Unicast::CallMe(purpose) => {
                self.start(from, purpose, Duration::ZERO);
                let misses = self.dialling(from, purpose)?.ours.clone()?;
                watch.unicast(from, Unicast::CannotCall(purpose, misses));
                None
            }
            Unicast::CannotCall(purpose, misses) => {
                let attempt =
                    self.dialling(from, purpose).filter(|attempt| attempt.earlier.is_none())?;
                let misses = misses.iter().take(MAX_MISSES).map(|miss| text::printable(miss, 512));
                attempt.theirs = Some(misses.collect());
                attempt.ours.is_some().then(|| self.give_up(from, purpose))?
            }
            Unicast::Notice(_) => None,
        }
    }

    pub(super) fn step(&mut self, step: Step, watch: &mut FailureDetector) -> Option<Paired> {
        match step {
            Step::Proven(proven) => self.decide(proven),
            Step::Kept(proven) => {
                self.pairs.insert((proven.peer, proven.purpose), Pair::Decided);
                return self.deliver(proven.peer, proven.purpose, Ok(proven));
            }
            Step::Slow(peer, purpose) => watch.unicast(peer, Unicast::CallMe(purpose)),
            Step::Missed(peer, purpose, Tried { misses, refused }) => {
                let attempt = self.dialling(peer, purpose)?;
                attempt.ours = Some(misses.clone());
                if attempt.earlier.is_some() || (attempt.hasty && refused) {
                    return self.give_up(peer, purpose);
                }
                watch.inquire(peer);
                watch.unicast(peer, Unicast::CallMe(purpose));
                watch.unicast(peer, Unicast::CannotCall(purpose, misses));
                return attempt.theirs.is_some().then(|| self.give_up(peer, purpose))?;
            }
            Step::Expired(peer, purpose) => return self.give_up(peer, purpose),
            Step::Exhausted(peer, purpose, fault) => {
                self.dialling(peer, purpose)?;
                self.pairs.insert((peer, purpose), Pair::Decided);
                return self.deliver(peer, purpose, Err(fault));
            }
            Step::WantHop(peer, purpose, reply) if !self.gone.contains(&peer) => {
                self.hops.insert((peer, purpose), reply);
                self.start(peer, purpose, Duration::ZERO);
            }
            Step::WantHop(..) => {}
            Step::HopServed => self.circuits -= 1,
        }
        None
    }

    fn dialling(&mut self, peer: u32, purpose: Purpose) -> Option<&mut Attempt> {
        match self.pairs.get_mut(&(peer, purpose))? {
            Pair::Dialling(attempt) => Some(attempt),
            Pair::Decided => None,
        }
    }

    fn attempt(
        &mut self,
        peer: u32,
        purpose: Purpose,
        delay: Duration,
        relays: Vec<u32>,
        earlier: Option<Fault>,
    ) {
        let task = Task::spawn(self.context.clone().dial(peer, purpose, delay, relays));
        let attempt = Attempt { _task: task, ours: None, theirs: None, earlier, hasty: false };
        self.pairs.insert((peer, purpose), Pair::Dialling(attempt));
    }

    fn decide(&mut self, mut proven: Proven) {
        let key = (proven.peer, proven.purpose);
        match proven.purpose {
            Purpose::Probe => return,
            Purpose::Rail(ticket, _) => {
                return self.context.identity.junction.deliver(ticket, proven);
            }
            _ => {}
        }
        if self.context.identity.me > proven.peer {
            self.await_step(async move {
                let kept = proven.connection.read_u8().await.ok()? == KEEP;
                kept.then_some(Step::Kept(proven))
            });
        } else if !matches!(self.pairs.insert(key, Pair::Decided), Some(Pair::Decided)) {
            self.await_step(async move {
                // If this fails, the connection's user finds it broken.
                let _ = proven.connection.write_u8(KEEP).await;
                Some(Step::Kept(proven))
            });
        }
    }

    fn await_step(&mut self, work: impl Future<Output = Option<Step>> + Send + 'static) {
        while self.undecided.try_join_next().is_some() {}
        let context = self.context.clone();
        if self.undecided.len() < MAX_UNDECIDED {
            self.undecided.spawn(async move {
                if let Ok(Some(step)) = timeout(context.limits.handshake, work).await {
                    context.report(step).await;
                }
            });
        }
    }

    fn deliver(
        &mut self,
        peer: u32,
        purpose: Purpose,
        outcome: Result<Proven, Fault>,
    ) -> Option<Paired> {
        match (purpose, self.hops.remove(&(peer, purpose)), outcome) {
            (Purpose::Control(_) | Purpose::Link(_), _, outcome) => {
                return Some((peer, purpose, outcome));
            }
            (_, Some(reply), outcome) => drop(reply.send(outcome)),
            (Purpose::Hop(_), None, Ok(hop)) if self.circuits < MAX_CIRCUITS => {
                while self.relaying.try_join_next().is_some() {}
                self.circuits += 1;
                let context = self.context.clone();
                self.relaying.spawn(async move {
                    relay::serve(&context, hop).await;
                    context.report(Step::HopServed).await;
                });
            }
            _ => {}
        }
        None
    }

    fn give_up(&mut self, peer: u32, purpose: Purpose) -> Option<Paired> {
        let Pair::Dialling(attempt) = self.pairs.insert((peer, purpose), Pair::Decided)? else {
            return None;
        };
        let Identity { me, roster, topology, log, .. } = &*self.context.identity;
        let text = format!("there is no path from {} to {}", roster.name(*me), roster.name(peer));
        let is_detour = attempt.earlier.is_some();
        let mut fault =
            attempt.earlier.unwrap_or(Fault::new(FaultKind::Network, text).blaming(peer));
        for (rank, misses) in [(*me, &attempt.ours), (peer, &attempt.theirs)] {
            for miss in misses.iter().flatten() {
                fault = fault.note(format_args!("rank {rank} tried {miss}"));
            }
        }
        // A peer that has answered is alive, so another rank may be able to reach it.
        let may_detour =
            attempt.theirs.is_some() && !is_detour && !matches!(purpose, Purpose::Hop(_));
        let detour = |t: &Topology| t.detour(*me, peer, roster, |rank| !self.gone.contains(&rank));
        if let Some(relay) = topology.get().filter(|_| may_detour).and_then(detour) {
            log.warn(format_args!("{fault}\n  going through {} instead", roster.name(relay)));
            self.attempt(peer, purpose, Duration::ZERO, vec![relay], Some(fault));
            return None;
        }
        let advice = match self.context.identity.is_local(peer) {
            true => "check that the rank is running, and that loopback is up: `ip link set lo up`",
            false => {
                "check that the rank is running; if a firewall is in the way, set RINGWAY_PORTS"
            }
        };
        self.deliver(peer, purpose, Err(fault.note(advice)))
    }
}

impl Context {
    /// One end's attempt. It is dropped when the pair is decided.
    async fn dial(self, peer: u32, purpose: Purpose, delay: Duration, relays: Vec<u32>) {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        if let Err(fault) = os::reserve_descriptors(4) {
            let Identity { me, roster, .. } = &*self.identity;
            let text = format!("{} cannot connect to rank {peer}: {fault}", roster.name(*me));
            let fault = Fault::new(fault.kind, text).blaming(*me);
            return self.report(Step::Exhausted(peer, purpose, fault)).await;
        }
        let outcome = if relays.is_empty() {
            self.race(peer, purpose).await
        } else {
            let tried = |miss| Tried { misses: vec![miss], refused: false };
            relay::dial(&self, peer, purpose, &relays).await.map_err(tried)
        };
        let (step, wait) = match outcome {
            Ok(proven) => (Step::Proven(proven), self.limits.handshake),
            Err(tried) => (Step::Missed(peer, purpose, tried), CALL_BACK_PATIENCE),
        };
        self.report(step).await;
        sleep(wait).await;
        self.report(Step::Expired(peer, purpose)).await;
    }

    /// Races the direct paths, and reports `Slow` if none is proven soon.
    async fn race(&self, peer: u32, purpose: Purpose) -> Result<Proven, Tried> {
        let mut race = std::pin::pin!(self.identity.race(peer, purpose, self.limits));
        let outcome = match timeout(CALL_ME_AFTER, &mut race).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.report(Step::Slow(peer, purpose)).await;
                race.await
            }
        };
        outcome.map_err(|misses| {
            let endpoints = self.identity.endpoints();
            let lines =
                misses.iter().map(|(way, miss)| format!("{}: {miss}", way.describe(endpoints)));
            let refused = misses.iter().any(|(_, miss)| *miss == Miss::Refused);
            Tried { misses: lines.take(MAX_MISSES).collect(), refused }
        })
    }
}
