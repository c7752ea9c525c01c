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
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::relay;
use super::service::Happening;
use super::watch::{Contents, FailureDetector};
use crate::acceptor::Accepted;
use crate::dial::{Hello, Identity, Miss, Patience, Proven, Purpose};
use crate::reactor::Task;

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

/// What the tasks of [`Pairing`] share.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) identity: Arc<Identity>,
    pub(super) patience: Patience,
    happenings: mpsc::Sender<Happening>,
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

type HopReply = oneshot::Sender<Result<Proven, Fault>>;

/// What those tasks report.
pub(super) enum Step {
    Proven(Proven),
    Kept(Proven),
    Slow(u32, Purpose),
    Missed {
        peer: u32,
        purpose: Purpose,
        misses: Vec<String>,
        refused: bool,
    },
    Expired(u32, Purpose),
    /// This host has no room for another connection.
    Exhausted(u32, Purpose, Fault),
    WantHop(u32, Purpose, HopReply),
    HopServed,
}

/// How a pairing ended: with which rank, and which attempt it was.
pub(super) enum Paired {
    Control(u32, u32, Result<Proven, Fault>),
    Link(u32, u32, Result<Proven, Fault>),
}

impl Pairing {
    pub(super) fn new(
        identity: Arc<Identity>,
        dead_after: Option<Duration>,
        happenings: mpsc::Sender<Happening>,
    ) -> Self {
        // A rank that accepts but does not answer is paused, and it is for the watch to give it up.
        let handshake =
            dead_after.map_or(Duration::MAX, |limit| limit.saturating_add(CONNECT_PATIENCE));
        let patience = Patience { connect: CONNECT_PATIENCE, handshake };
        Self {
            context: Context { identity, patience, happenings },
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
        self.context.patience.handshake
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
            let relays = topology.map(|topology| {
                let living = topology.relays(*me, peer, roster, |rank| !self.gone.contains(&rank));
                if living.is_empty() {
                    topology.relays(*me, peer, roster, |_| true)
                } else {
                    living
                }
            });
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
        contents: Contents,
        watch: &mut FailureDetector,
    ) -> Option<Paired> {
        match contents {
            Contents::CallMe(purpose) => {
                self.start(from, purpose, Duration::ZERO);
                let misses = self.dialling(from, purpose)?.ours.clone()?;
                watch.write(from, Contents::CannotCall(purpose, misses));
                None
            }
            Contents::CannotCall(purpose, misses) => {
                let attempt =
                    self.dialling(from, purpose).filter(|attempt| attempt.earlier.is_none())?;
                let misses = misses.iter().take(MAX_MISSES).map(|miss| text::printable(miss, 512));
                attempt.theirs = Some(misses.collect());
                attempt.ours.is_some().then(|| self.give_up(from, purpose))?
            }
            Contents::Notice(_) => None,
        }
    }

    pub(super) fn step(&mut self, step: Step, watch: &mut FailureDetector) -> Option<Paired> {
        match step {
            Step::Proven(proven) => self.decide(proven),
            Step::Kept(proven) => {
                self.pairs.insert((proven.peer, proven.purpose), Pair::Decided);
                return self.deliver(proven.peer, proven.purpose, Ok(proven));
            }
            Step::Slow(peer, purpose) => watch.write(peer, Contents::CallMe(purpose)),
            Step::Missed { peer, purpose, misses, refused } => {
                let attempt = self.dialling(peer, purpose)?;
                attempt.ours = Some(misses.clone());
                if attempt.earlier.is_some() || (attempt.hasty && refused) {
                    return self.give_up(peer, purpose);
                }
                watch.inquire(peer);
                watch.write(peer, Contents::CallMe(purpose));
                watch.write(peer, Contents::CannotCall(purpose, misses));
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
                if let Ok(Some(step)) = timeout(context.patience.handshake, work).await {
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
            (Purpose::Control(attempt), _, outcome) => {
                return Some(Paired::Control(peer, attempt, outcome));
            }
            (Purpose::Link(attempt), _, outcome) => {
                return Some(Paired::Link(peer, attempt, outcome));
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
        if let Some(relay) = topology
            .get()
            .filter(|_| may_detour)
            .and_then(|t| t.detour(*me, peer, roster, |rank| !self.gone.contains(&rank)))
        {
            log.warn(format_args!("{fault}\n  going through {} instead", roster.name(relay)));
            self.attempt(peer, purpose, Duration::ZERO, vec![relay], Some(fault));
            return None;
        }
        let advice = match roster.host(*me).stack == roster.host(peer).stack {
            true => "check that the rank is running, and that loopback is up: `ip link set lo up`",
            false => {
                "check that the rank is running; if a firewall is in the way, set RINGWAY_PORTS"
            }
        };
        self.deliver(peer, purpose, Err(fault.note(advice)))
    }
}

impl Context {
    pub(super) async fn report(&self, step: Step) {
        let _ = self.happenings.send(Happening::Pairing(step)).await;
    }

    /// One end's attempt. It is dropped when the pair is decided.
    async fn dial(self, peer: u32, purpose: Purpose, delay: Duration, relays: Vec<u32>) {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        if let Err(fault) = os::reserve_descriptors(4) {
            let Identity { me, roster, .. } = &*self.identity;
            let text = format!("{} cannot connect to rank {peer}: {fault}", roster.name(*me));
            return self
                .report(Step::Exhausted(peer, purpose, Fault::new(fault.kind, text).blaming(*me)))
                .await;
        }
        let outcome = if relays.is_empty() {
            self.race(peer, purpose).await
        } else {
            relay::dial(&self, peer, purpose, &relays).await.map_err(|miss| (vec![miss], false))
        };
        let (step, wait) = match outcome {
            Ok(proven) => (Step::Proven(proven), self.patience.handshake),
            Err((misses, refused)) => {
                (Step::Missed { peer, purpose, misses, refused }, CALL_BACK_PATIENCE)
            }
        };
        self.report(step).await;
        sleep(wait).await;
        self.report(Step::Expired(peer, purpose)).await;
    }

    /// On failure, returns what was tried and whether any port was closed.
    async fn race(&self, peer: u32, purpose: Purpose) -> Result<Proven, (Vec<String>, bool)> {
        let mut race = std::pin::pin!(self.identity.race(peer, purpose, self.patience));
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
            (
                lines.take(MAX_MISSES).collect(),
                misses.iter().any(|(_, miss)| *miss == Miss::Refused),
            )
        })
    }
}
