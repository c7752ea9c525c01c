//! Getting exactly one connection between two ranks for one purpose.
//!
//! - Either rank may dial, and both may at once. A rank whose dials are slow asks the other, over the control plane,
//!   to dial too.
//! - The lower rank chooses the first connection that is proven, sends one byte on it, and closes the others. The
//!   higher rank waits for that byte.
//! - A pair's connections for its link, and those for the control plane, have ascending generations. Either rank may
//!   begin a later generation at any time, and both then drop the earlier one. So the two ends agree in the end,
//!   whichever of their messages are lost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ringway_base::timer::timeout;
use ringway_base::{Fault, FaultKind, clock, text};
use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use super::attempt::Attempt;
use super::detector::FailureDetector;
use super::detector::message::Unicast;
use super::relay;
use super::task::{Context, DialEvent, Hop, HopReply, Setback};
use crate::acceptor::Accepted;
use crate::dial::{Hello, Proven, Purpose};
use crate::reactor::Task;

/// How long a connection may wait for its proof, or for the lower rank's choice.
const UNDECIDED_TIMEOUT: Duration = Duration::from_secs(60);
/// The most connections that may be waiting in that way.
const MAX_UNDECIDED: usize = 4096;
/// The most connections that may run through one rank. As many hops are remembered after their choice.
const MAX_CIRCUITS: usize = 4096;
/// Generations that follow each other within this time are spaced out, up to this far apart. A path that resets
/// every connection would otherwise keep both ranks busy.
const LONGEST_PACE: Duration = Duration::from_millis(500);
const FIRST_PACE: Duration = Duration::from_millis(5);
/// How many of a rank's failed tries an error lists.
const MAX_FAILURES: usize = 11;
const KEEP: u8 = 1;

pub(super) struct Pairing {
    context: Context,
    /// By peer and purpose, with the generation left out.
    pairs: FxHashMap<(u32, Purpose), Pair>,
    /// The hops among them, oldest first.
    hops: VecDeque<(u32, Purpose)>,
    undecided: JoinSet<()>,
    /// Hops that other ranks have asked for, and whether any more are served.
    relaying: JoinSet<()>,
    circuits: usize,
    is_closing: bool,
}

struct Pair {
    /// The latest generation.
    purpose: Purpose,
    state: State,
    since: Instant,
    pace: Duration,
    was_refused: bool,
    /// The task that is waiting for this hop.
    reply: Option<HopReply>,
}

enum State {
    Idle,
    /// This holds the other end's failed dials, once it has told them.
    Dialling(#[allow(dead_code, reason = "dropping it cancels the attempt")] Task, Vec<String>),
    Decided,
}

/// News of a pair's link or control connection.
#[expect(clippy::large_enum_variant, reason = "it is handled at once, and never stored")]
pub(super) enum Paired {
    Connected(Proven),
    /// Every direct path has failed at least once.
    Failing(u32, Purpose),
    /// The peer's port turns connections away.
    Refused(u32, Purpose),
    /// No connection has been possible for too long. The attempt goes on until it is cancelled.
    Overdue(u32, Purpose, Fault),
    /// Waiting is unlikely to help: the pair's relays are gone, or this host has no descriptor to spare.
    Hopeless(u32, Purpose, Fault),
}

impl Pairing {
    pub(super) fn new(context: Context) -> Self {
        let (pairs, hops, undecided, relaying) = Default::default();
        Self { context, pairs, hops, undecided, relaying, circuits: 0, is_closing: false }
    }

    /// How many connections run through this rank.
    pub(super) fn circuits(&self) -> usize {
        self.circuits
    }

    /// Relays no new connections, since this rank is about to leave.
    pub(super) fn stop_relaying(&mut self) {
        self.is_closing = true;
    }

    /// Starts dialling after `delay`, unless this generation or a later one is being made or has been.
    pub(super) fn start(
        &mut self,
        peer: u32,
        purpose: Purpose,
        delay: Duration,
        failed_hop: Option<Hop>,
    ) {
        let context = self.context.clone();
        if context.is_gone(peer) || context.is_gone(context.dialler.me) {
            return;
        }
        if let Some(pair) =
            self.advance(peer, purpose).filter(|pair| matches!(pair.state, State::Idle))
        {
            let attempt = Attempt { context, peer, purpose, failed_hop };
            pair.state =
                State::Dialling(Task::spawn(attempt.run(delay.max(pair.pace))), Vec::new());
        }
    }

    /// Stops dialling for a purpose, in whatever generation.
    pub(super) fn cancel(&mut self, peer: u32, purpose: Purpose) {
        let pair = self.pairs.get_mut(&(peer, purpose.without_generation()));
        if let Some(pair) = pair.filter(|pair| matches!(pair.state, State::Dialling(..))) {
            pair.state = State::Idle;
        }
    }

    /// Stops dialling a rank that has died or left. If that is this rank, all dialling stops.
    pub(super) fn forget(&mut self, rank: u32, death: Option<Fault>) {
        self.context.gone.lock().insert(rank, death);
        let me = self.context.dialler.me;
        for (_, pair) in self.pairs.iter_mut().filter(|((peer, _), _)| [*peer, me].contains(&rank))
        {
            (pair.state, pair.reply) = (State::Decided, None);
        }
    }

    /// Answers a rank that has dialled us.
    pub(super) fn answer(&mut self, arrival: Accepted<Hello>) {
        let dialler = self.context.dialler.clone();
        self.spawn_handshake(async move { dialler.answer(arrival).await.map(DialEvent::Proven) });
    }

    pub(super) fn on_unicast(&mut self, from: u32, unicast: Unicast) {
        match unicast {
            Unicast::DialBack(purpose) if purpose.is_paired() => {
                self.start(from, purpose, Duration::ZERO, None)
            }
            Unicast::DialFailed(purpose, failures) => {
                let safe =
                    failures.iter().take(MAX_FAILURES).map(|line| text::printable(line, 512));
                self.their_failures(from, purpose)
                    .into_iter()
                    .for_each(|theirs| *theirs = safe.clone().collect());
            }
            Unicast::DialBack(_) | Unicast::Notice(_) | Unicast::Ping(_) | Unicast::Pong(_) => {}
        }
    }

    pub(super) fn on_event(
        &mut self,
        event: DialEvent,
        detector: &mut FailureDetector,
    ) -> Option<Paired> {
        match event {
            DialEvent::Proven(proven) if proven.purpose.is_paired() => self.decide(proven),
            DialEvent::Proven(proven) => return Some(Paired::Connected(proven)),
            DialEvent::Chosen(proven) => {
                self.advance(proven.peer, proven.purpose)?.state = State::Decided;
                return self.deliver(proven);
            }
            DialEvent::Setback(peer, purpose, setback) => {
                return self.on_setback(peer, purpose, setback, detector);
            }
            DialEvent::NeedHop(peer, purpose, reply) if !self.context.is_gone(peer) => {
                self.advance(peer, purpose)?.reply = Some(reply);
                self.start(peer, purpose, Duration::ZERO, None);
            }
            DialEvent::NeedHop(..) => {}
            DialEvent::HopServed => self.circuits -= 1,
        }
        None
    }

    fn on_setback(
        &mut self,
        peer: u32,
        purpose: Purpose,
        setback: Setback,
        detector: &mut FailureDetector,
    ) -> Option<Paired> {
        let theirs = self.their_failures(peer, purpose)?.clone();
        let paired = match setback {
            Setback::Slow => {
                let pair = self.pairs.get_mut(&(peer, purpose.without_generation()))?;
                match &pair.reply {
                    Some(reply) if reply.is_closed() => pair.state = State::Decided,
                    // Only the rank that needs a hop knows whether it still does.
                    None if matches!(purpose, Purpose::Hop(_)) => {}
                    _ => detector.unicast(peer, Unicast::DialBack(purpose)),
                }
                return None;
            }
            Setback::Refused => {
                let pair = self.pairs.get_mut(&(peer, purpose.without_generation()))?;
                // A rank that has left refuses too, and only its neighbours know that it has.
                if !std::mem::replace(&mut pair.was_refused, true)
                    && !matches!(purpose, Purpose::Control(_))
                {
                    detector.inquire(peer, Instant::now());
                }
                Paired::Refused(peer, purpose)
            }
            Setback::Failed(ours) => {
                detector.inquire_once(peer, Instant::now());
                detector.unicast(peer, Unicast::DialFailed(purpose, ours));
                Paired::Failing(peer, purpose)
            }
            Setback::Overdue(ours) => {
                Paired::Overdue(peer, purpose, self.no_path(peer, &ours, &theirs))
            }
            Setback::NoRoute(fault) | Setback::Exhausted(fault) => {
                Paired::Hopeless(peer, purpose, fault)
            }
        };
        match (purpose, paired) {
            (Purpose::Hop(_), Paired::Overdue(.., fault) | Paired::Hopeless(.., fault)) => {
                let pair = self.pairs.get_mut(&(peer, purpose))?;
                pair.state = State::Decided;
                let _ = pair.reply.take()?.send(Err(fault));
                None
            }
            (Purpose::Hop(_), _) => None,
            (_, paired) => Some(paired),
        }
    }

    /// The pair's record at the generation of `purpose`, unless it has gone past that.
    fn advance(&mut self, peer: u32, purpose: Purpose) -> Option<&mut Pair> {
        let (key, now) = ((peer, purpose.without_generation()), clock::now());
        if matches!(purpose, Purpose::Hop(_)) && !self.pairs.contains_key(&key) {
            self.hops.push_back(key);
            if self.hops.len() > MAX_CIRCUITS {
                self.hops.pop_front().map(|oldest| self.pairs.remove(&oldest));
            }
        }
        let new = |pace| Pair {
            purpose,
            state: State::Idle,
            since: now,
            pace,
            was_refused: false,
            reply: None,
        };
        let pair = self.pairs.entry(key).or_insert_with(|| new(Duration::ZERO));
        if purpose.generation() > pair.purpose.generation() {
            let is_soon = now < pair.since + pair.pace + LONGEST_PACE;
            *pair = new(if is_soon {
                (2 * pair.pace).clamp(FIRST_PACE, LONGEST_PACE)
            } else {
                Duration::ZERO
            });
        }
        (pair.purpose == purpose).then_some(pair)
    }

    /// The other end's failed dials, if this end is dialling for `purpose`.
    fn their_failures(&mut self, peer: u32, purpose: Purpose) -> Option<&mut Vec<String>> {
        match self.pairs.get_mut(&(peer, purpose.without_generation()))? {
            Pair { purpose: latest, state: State::Dialling(_, theirs), .. }
                if *latest == purpose =>
            {
                Some(theirs)
            }
            _ => None,
        }
    }

    fn decide(&mut self, mut proven: Proven) {
        if self.context.dialler.me > proven.peer {
            return self.spawn_handshake(async move {
                let kept = proven.connection.read_u8().await.ok()? == KEEP;
                kept.then_some(DialEvent::Chosen(proven))
            });
        }
        let Some(pair) = self.advance(proven.peer, proven.purpose) else { return };
        if !matches!(std::mem::replace(&mut pair.state, State::Decided), State::Decided) {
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
                if let Ok(Some(event)) = timeout(UNDECIDED_TIMEOUT, work).await {
                    context.report(event).await;
                }
            });
        }
    }

    fn deliver(&mut self, proven: Proven) -> Option<Paired> {
        if !matches!(proven.purpose, Purpose::Hop(_)) {
            return Some(Paired::Connected(proven));
        }
        if let Some(reply) = self.pairs.get_mut(&(proven.peer, proven.purpose))?.reply.take() {
            drop(reply.send(Ok(proven)));
        } else if self.circuits < MAX_CIRCUITS {
            while self.relaying.try_join_next().is_some() {}
            self.circuits += 1;
            let (context, may_relay) = (self.context.clone(), !self.is_closing);
            self.relaying.spawn(async move {
                relay::serve(&context, proven, may_relay).await;
                context.report(DialEvent::HopServed).await;
            });
        }
        None
    }

    fn no_path(&self, peer: u32, ours: &[String], theirs: &[String]) -> Fault {
        let mut fault = Fault::new(FaultKind::Network, self.context.no_path(peer)).blaming(peer);
        for (rank, failures) in [(self.context.dialler.me, ours), (peer, theirs)] {
            for failure in failures {
                fault = fault.note(format_args!("rank {rank} tried {failure}"));
            }
        }
        fault.note(match self.context.dialler.is_local(peer) {
            true => "check that the rank is running, and that loopback is up: `ip link set lo up`",
            false => {
                "check that the rank is running; if a firewall is in the way, set RINGWAY_PORTS"
            }
        })
    }
}
