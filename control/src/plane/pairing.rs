//! Getting exactly one connection between two ranks for one purpose, by whatever way works.
//!
//! - Either rank may dial, and both may at once. A rank whose dials are slow or fail asks the other, over the control
//!   plane, to dial too.
//! - The lower rank chooses the first connection that is proven, sends one byte on it, and closes the others. The
//!   higher rank waits for that byte.
//! - A pair for which probing found no path uses relays at once. Any other pair tries a relay when both ends have
//!   failed.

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
use super::task::{Context, DialEvent, HopReply, TaskEvent, Tried};
use crate::acceptor::Accepted;
use crate::dial::{DialLimits, Dialler, Hello, Proven, Purpose};
use crate::path::DialError;
use crate::reactor::Task;
use crate::topology::Topology;

/// How long an address may take to accept a connection: long enough for three lost packets.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long our own dials have before the other end is asked to try.
const DIAL_BACK_AFTER: Duration = Duration::from_millis(300);
/// How long the other end may keep dialling after all our dials have failed.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(12);
/// The most connections that may be waiting for their proof, or for the lower rank's choice.
const MAX_UNDECIDED: usize = 4096;
/// The most connections that may run through one rank.
const MAX_CIRCUITS: usize = 4096;
/// How many of a rank's failed tries an error lists.
const MAX_FAILURES: usize = 8;
const KEEP: u8 = 1;

pub(super) struct Pairing {
    context: Context,
    pairs: FxHashMap<(u32, Purpose), Pair>,
    /// The tasks that are waiting for the hops that this rank is dialling.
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
    /// The failed dials of each end, once all of that end's dials have failed.
    ours: Option<Vec<String>>,
    theirs: Option<Vec<String>>,
    /// The failure of the direct attempt, if this attempt is a detour through a relay.
    earlier: Option<Fault>,
    /// Whether to give up at a refused connection, without waiting for the peer to dial back.
    fail_on_refusal: bool,
}

/// How a pairing ended: the peer, the purpose, and the connection or the reason why there is none.
pub(super) type Paired = (u32, Purpose, Result<Proven, Fault>);

impl Pairing {
    pub(super) fn new(
        dialler: Arc<Dialler>,
        dead_after: Option<Duration>,
        events: mpsc::Sender<TaskEvent>,
    ) -> Self {
        // A rank that accepts but does not answer is paused, and only the failure detector may declare it dead.
        let handshake =
            dead_after.map_or(Duration::MAX, |limit| limit.saturating_add(CONNECT_TIMEOUT));
        let limits = DialLimits::new(CONNECT_TIMEOUT, handshake);
        Self {
            context: Context { dialler, limits, events },
            pairs: FxHashMap::default(),
            hops: FxHashMap::default(),
            gone: FxHashSet::default(),
            undecided: JoinSet::new(),
            relaying: JoinSet::new(),
            circuits: 0,
        }
    }

    /// How long a rank that is alive may take to answer.
    pub(super) fn handshake_timeout(&self) -> Duration {
        self.context.limits.handshake
    }

    /// How many connections run through this rank.
    pub(super) fn circuits(&self) -> usize {
        self.circuits
    }

    /// Starts dialling after `delay`, unless this pair is already being made or has been.
    pub(super) fn start(&mut self, peer: u32, purpose: Purpose, delay: Duration) {
        if !self.pairs.contains_key(&(peer, purpose)) {
            let Dialler { me, roster, topology, .. } = &*self.context.dialler;
            let topology = topology.get().filter(|_| !matches!(purpose, Purpose::Hop(_)));
            // If no chain of living relays is left, try a dead one, so that the error names the missing relay.
            let chain = |usable: &dyn Fn(u32) -> bool| {
                topology.map(|t| t.relays(*me, peer, roster, usable))
            };
            let living =
                chain(&|rank| !self.gone.contains(&rank)).filter(|ranks| !ranks.is_empty());
            let relays = living.or_else(|| chain(&|_| true));
            self.attempt(peer, purpose, delay, relays.unwrap_or_default(), None);
        }
    }

    /// Starts a connection to a rank that may have left, and so gives up as soon as its port refuses.
    pub(super) fn reconnect(&mut self, peer: u32, purpose: Purpose) {
        self.start(peer, purpose, Duration::ZERO);
        if let Some(Pair::Dialling(attempt)) = self.pairs.get_mut(&(peer, purpose)) {
            attempt.fail_on_refusal = true;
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
        let dialler = Arc::clone(&self.context.dialler);
        self.spawn_handshake(async move { dialler.answer(arrival).await.map(DialEvent::Proven) });
    }

    pub(super) fn on_unicast(
        &mut self,
        from: u32,
        unicast: Unicast,
        detector: &mut FailureDetector,
    ) -> Option<Paired> {
        match unicast {
            Unicast::DialBack(purpose) => {
                self.start(from, purpose, Duration::ZERO);
                let failures = self.dialling(from, purpose)?.ours.clone()?;
                detector.unicast(from, Unicast::DialFailed(purpose, failures));
                None
            }
            Unicast::DialFailed(purpose, failures) => {
                let attempt =
                    self.dialling(from, purpose).filter(|attempt| attempt.earlier.is_none())?;
                let failures =
                    failures.iter().take(MAX_FAILURES).map(|failure| text::printable(failure, 512));
                attempt.theirs = Some(failures.collect());
                attempt.ours.is_some().then(|| self.give_up(from, purpose))?
            }
            Unicast::Notice(_) => None,
        }
    }

    pub(super) fn on_event(
        &mut self,
        event: DialEvent,
        detector: &mut FailureDetector,
    ) -> Option<Paired> {
        match event {
            DialEvent::Proven(proven) => self.decide(proven),
            DialEvent::Chosen(proven) => {
                self.pairs.insert((proven.peer, proven.purpose), Pair::Decided);
                return self.deliver(proven.peer, proven.purpose, Ok(proven));
            }
            DialEvent::Slow(peer, purpose) => detector.unicast(peer, Unicast::DialBack(purpose)),
            DialEvent::Failed(peer, purpose, Tried { failures, refused }) => {
                let attempt = self.dialling(peer, purpose)?;
                attempt.ours = Some(failures.clone());
                if attempt.earlier.is_some() || (attempt.fail_on_refusal && refused) {
                    return self.give_up(peer, purpose);
                }
                detector.inquire(peer);
                detector.unicast(peer, Unicast::DialBack(purpose));
                detector.unicast(peer, Unicast::DialFailed(purpose, failures));
                return attempt.theirs.is_some().then(|| self.give_up(peer, purpose))?;
            }
            DialEvent::Expired(peer, purpose) => return self.give_up(peer, purpose),
            DialEvent::Exhausted(peer, purpose, fault) => {
                self.dialling(peer, purpose)?;
                self.pairs.insert((peer, purpose), Pair::Decided);
                return self.deliver(peer, purpose, Err(fault));
            }
            DialEvent::NeedHop(peer, purpose, reply) if !self.gone.contains(&peer) => {
                self.hops.insert((peer, purpose), reply);
                self.start(peer, purpose, Duration::ZERO);
            }
            DialEvent::NeedHop(..) => {}
            DialEvent::HopServed => self.circuits -= 1,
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
        let attempt =
            Attempt { _task: task, ours: None, theirs: None, earlier, fail_on_refusal: false };
        self.pairs.insert((peer, purpose), Pair::Dialling(attempt));
    }

    fn decide(&mut self, mut proven: Proven) {
        let key = (proven.peer, proven.purpose);
        match proven.purpose {
            Purpose::Probe => return,
            Purpose::Rail(nonce, _) => {
                return self.context.dialler.pending_rails.deliver(nonce, proven);
            }
            _ => {}
        }
        if self.context.dialler.me > proven.peer {
            self.spawn_handshake(async move {
                let kept = proven.connection.read_u8().await.ok()? == KEEP;
                kept.then_some(DialEvent::Chosen(proven))
            });
        } else if !matches!(self.pairs.insert(key, Pair::Decided), Some(Pair::Decided)) {
            self.spawn_handshake(async move {
                // If this fails, the connection's user finds it broken.
                let _ = proven.connection.write_u8(KEEP).await;
                Some(DialEvent::Chosen(proven))
            });
        }
    }

    fn spawn_handshake(&mut self, work: impl Future<Output = Option<DialEvent>> + Send + 'static) {
        while self.undecided.try_join_next().is_some() {}
        let context = self.context.clone();
        if self.undecided.len() < MAX_UNDECIDED {
            self.undecided.spawn(async move {
                if let Ok(Some(event)) = timeout(context.limits.handshake, work).await {
                    context.report(event).await;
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
                    context.report(DialEvent::HopServed).await;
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
        let Dialler { me, roster, topology, log, .. } = &*self.context.dialler;
        let text = format!("there is no path from {} to {}", roster.name(*me), roster.name(peer));
        let is_detour = attempt.earlier.is_some();
        let mut fault =
            attempt.earlier.unwrap_or(Fault::new(FaultKind::Network, text).blaming(peer));
        for (rank, failures) in [(*me, &attempt.ours), (peer, &attempt.theirs)] {
            for failure in failures.iter().flatten() {
                fault = fault.note(format_args!("rank {rank} tried {failure}"));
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
        let advice = match self.context.dialler.is_local(peer) {
            true => "check that the rank is running, and that loopback is up: `ip link set lo up`",
            false => {
                "check that the rank is running; if a firewall is in the way, set RINGWAY_PORTS"
            }
        };
        self.deliver(peer, purpose, Err(fault.note(advice)))
    }
}

impl Context {
    /// This end's attempt to connect. The task is cancelled when a connection has been chosen.
    async fn dial(self, peer: u32, purpose: Purpose, delay: Duration, relays: Vec<u32>) {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        if let Err(fault) = os::reserve_descriptors(4) {
            let Dialler { me, roster, .. } = &*self.dialler;
            let text = format!("{} cannot connect to rank {peer}: {fault}", roster.name(*me));
            let fault = Fault::new(fault.kind, text).blaming(*me);
            return self.report(DialEvent::Exhausted(peer, purpose, fault)).await;
        }
        let outcome = if relays.is_empty() {
            self.race(peer, purpose).await
        } else {
            let tried = |failure| Tried { failures: vec![failure], refused: false };
            relay::dial(&self, peer, purpose, &relays).await.map_err(tried)
        };
        let (event, wait) = match outcome {
            Ok(proven) => (DialEvent::Proven(proven), self.limits.handshake),
            Err(tried) => (DialEvent::Failed(peer, purpose, tried), DIAL_BACK_TIMEOUT),
        };
        self.report(event).await;
        sleep(wait).await;
        self.report(DialEvent::Expired(peer, purpose)).await;
    }

    /// Races the direct paths, and reports `Slow` if none is proven soon.
    async fn race(&self, peer: u32, purpose: Purpose) -> Result<Proven, Tried> {
        let mut race = std::pin::pin!(self.dialler.race(peer, purpose, self.limits));
        let outcome = match timeout(DIAL_BACK_AFTER, &mut race).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.report(DialEvent::Slow(peer, purpose)).await;
                race.await
            }
        };
        outcome.map_err(|failures| {
            let endpoints = self.dialler.endpoints();
            let lines = failures
                .iter()
                .map(|(way, failure)| format!("{}: {failure}", way.describe(endpoints)));
            let refused = failures.iter().any(|(_, failure)| *failure == DialError::Refused);
            Tried { failures: lines.take(MAX_FAILURES).collect(), refused }
        })
    }
}
