//! Telling a dead rank from a broken path to it.
//!
//! Neighbours exchange heartbeats. When a connection ends or misses two of them, every path and then the relays are
//! dialled, and that alone suspects nobody. A rank is declared dead on one of three grounds, and the verdict is flooded:
//!
//! - Its own host says that its process has exited.
//! - A connection to it has ended in good order with no goodbye, its port turns new ones away, and it does not refute
//!   the suspicion that is then flooded. A firewall resets connections, and does not end them in good order. A rank
//!   behind NAT has no port to try, so it is asked to dial instead.
//! - No sign of life has arrived by any route for `dead_after`. A suspicion is flooded half-way. A rank that finds
//!   itself cut off from the others declares itself dead instead.
//!
//! As in SWIM, a rank refutes a suspicion by flooding a higher incarnation number.
//!
//! When a job falls apart, a dead rank's neighbours may exit before they reach a verdict. Every rank that hears of a
//! closed port therefore keeps the suspicion, and takes it over if no verdict or refutation follows. Of many
//! suspicions at one time it keeps only the first few, and a link to any other such rank raises its own.
//!
//! Only a rank's neighbours hear of a failure that it may exit on. Any other rank that sees it go therefore prefers a
//! neighbour's verdict. If none comes, the neighbours have gone too, and it blames the failure that others went on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};

use super::gossip::Replies;
use super::message::{Body, Grounds, Item, News};
use super::{FailureDetector, LONG_PAUSE, Neighbour, Output, Suspicion, Verdict};
use crate::event::Event;

/// How long a rank whose connection has ended has to refute the suspicion, beyond two round trips. The wait also lets
/// a dying rank's last data arrive, and any earlier cause, since a rank that exits on an error is not to blame for it.
const ANSWER_WITHIN: Duration = Duration::from_millis(400);
/// How long another rank's suspicion may go without a verdict before this one takes it over.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(600);

impl FailureDetector {
    /// When [`tick`](Self::tick) should next be called.
    pub fn next_tick(&self) -> Instant {
        let held = self.replies.values().filter_map(Replies::due).chain(self.outgoing.due());
        held.fold(self.next_tick, Instant::min)
    }

    /// Sends heartbeats and held batches, and acts on suspicions and silences that have lasted too long.
    pub fn tick(&mut self, now: Instant) {
        self.flush(false, now);
        let Some(overslept) = now.checked_duration_since(self.next_tick) else { return };
        if overslept >= LONG_PAUSE {
            self.woke = Some(now);
        }
        // While this process was not running, it could not have heard anyone.
        let last_heard = self
            .neighbours
            .values_mut()
            .flat_map(|one| [&mut one.last_heard, &mut one.last_received]);
        for since in
            last_heard.chain(self.suspicions.values_mut().map(|suspicion| &mut suspicion.since))
        {
            *since = (*since + overslept).min(now);
        }
        if self.next_beat <= now {
            self.next_beat = now + self.roster.heartbeat;
            self.flooded_unicasts = 0;
            self.replies.retain(|_, replies| !replies.is_over(now));
            self.end_series(now);
            let mut next = self.neighbours.keys().next().copied();
            while let Some(peer) = next {
                self.send_heartbeat(peer);
                next = self.neighbours.range(peer + 1..).next().map(|(&peer, _)| peer);
            }
            // Repair the ring here and not on each goodbye. Otherwise, at the end of a job, all ranks would dial ranks
            // that are about to leave.
            self.repair_ring();
            self.reach_out();
        }
        self.next_tick = self.next_beat;
        self.expire_suspicions(now);
        self.check_silences(now);
    }

    /// Watches a rank whose link cannot be repaired as if it were a neighbour, until it is [linked](Self::linked).
    pub fn monitor(&mut self, peer: u32, relayed: bool, now: Instant) {
        if !self.is_gone(peer) && !self.is_gone(self.me) && !self.neighbours.contains_key(&peer) {
            let new = Neighbour::new("their link".into(), relayed, now);
            // No firewall stands between the ranks of one host.
            self.neighbours.insert(
                peer,
                Neighbour { monitored: true, stale: true, closed: self.is_local(peer), ..new },
            );
        }
    }

    /// The link to `peer` has a new connection, which shows that it is alive.
    pub fn linked(&mut self, peer: u32, now: Instant) {
        self.mark_alive(peer, now);
        self.stop_monitoring(peer);
    }

    pub(super) fn stop_monitoring(&mut self, peer: u32) {
        if self.neighbours.get(&peer).is_some_and(|neighbour| neighbour.monitored) {
            self.neighbours.remove(&peer);
        }
    }

    /// Some other direct connection to `peer` has ended as one does when its process exits.
    pub fn closed(&mut self, peer: u32, path: String, now: Instant) {
        self.monitor(peer, false, now);
        let is_local = self.is_local(peer);
        // On one host a control connection ends too, and only its end shows that no goodbye is still unread.
        if let Some(neighbour) =
            self.neighbours.get_mut(&peer).filter(|one| one.monitored || !is_local)
        {
            (neighbour.closed, neighbour.path) = (true, path);
            self.outputs.extend((!neighbour.monitored).then_some(Output::Connect(peer)));
        }
    }

    /// The port of `peer` has turned a link's connection away.
    pub fn link_refused(&mut self, peer: u32, now: Instant) {
        if self.neighbours.get(&peer).is_some_and(|neighbour| neighbour.monitored) {
            self.refused(peer, now);
        }
    }

    /// The port of `peer` has turned a control connection away.
    pub fn refused(&mut self, peer: u32, now: Instant) {
        let suspected = self.suspicions.get(&peer).is_some_and(|suspicion| !suspicion.indirect);
        match self.neighbours.get(&peer) {
            Some(neighbour) if neighbour.closed && !suspected && !self.is_gone(self.me) => {
                self.suspect_exit(peer, now)
            }
            Some(_) => {}
            None => self.unreachable(peer, false),
        }
    }

    /// The process of `peer` has exited, and its control connection held no goodbye.
    pub fn exited(&mut self, peer: u32, now: Instant) {
        match self.neighbours.get(&peer) {
            Some(neighbour) if neighbour.has_spoken => {
                self.declare_dead(peer, self.exit_fault(peer, &neighbour.path, now))
            }
            // A rank that was leaving may never have taken the connection up, and said its goodbye on the others.
            _ => self.suspect_exit(peer, now),
        }
    }

    fn suspect_exit(&mut self, peer: u32, now: Instant) {
        let Some(neighbour) = self.neighbours.get(&peer) else { return };
        let own = self.exit_fault(peer, &neighbour.path, now);
        let verdict = match self.suspicions.get(&peer) {
            _ if neighbour.has_spoken => Verdict::Informed(own),
            Some(known) => known.verdict.clone(),
            None => Verdict::Uninformed(own),
        };
        self.begin_suspicion(peer, Grounds::Ended, verdict, now);
    }

    fn exit_fault(&self, peer: u32, path: &str, now: Instant) -> Fault {
        let them = self.roster.name(peer);
        match self.recent_cause(peer, now) {
            Some(cause) => self.exit_after(cause, peer),
            None => Fault::new(
                FaultKind::RankLost,
                format!("{them} died, or exited without closing"),
            )
            .blaming(peer)
            .note(format_args!("its connection to rank {} ended, over {path}", self.me))
            .note("see that rank's own output; if it has none, look for the OOM killer in dmesg"),
        }
    }

    fn exit_after(&self, cause: Fault, peer: u32) -> Fault {
        let them = self.roster.name(peer);
        cause.note(format_args!("after that failure, {them} exited or was killed"))
    }

    /// The fault to announce for `peer`, whose suspicion has not been refuted.
    fn judge(&self, peer: u32, verdict: Verdict, now: Instant) -> Fault {
        match verdict {
            Verdict::Informed(fault) => fault,
            Verdict::Uninformed(fault) => {
                let is_going = |&&rank: &&u32| {
                    rank == peer || self.is_gone(rank) || self.suspicions.contains_key(&rank)
                };
                let recent = self.causes.keys().filter(is_going).filter_map(|&rank| {
                    Some((
                        self.recent_cause(rank, now)?,
                        (rank != peer, self.causes[&rank].1, rank),
                    ))
                });
                match recent.min_by_key(|(_, order)| *order) {
                    Some((cause, _)) if cause.rank != Some(peer) => self.exit_after(cause, peer),
                    _ => fault,
                }
            }
        }
    }

    /// Records another rank's suspicion of `rank` at incarnation `seen`, unless a later incarnation is known.
    pub(super) fn on_suspicion(&mut self, rank: u32, seen: u64, verdict: Fault, now: Instant) {
        if !self.is_gone(rank) && self.incarnation_of(rank) <= seen {
            let verdict = Verdict::Informed(verdict.sanitized());
            let new = || Suspicion { since: now, verdict: verdict.clone(), indirect: true };
            let known = self.suspicions.entry(rank).or_insert_with(new);
            if let Verdict::Uninformed(_) = known.verdict {
                known.verdict = verdict;
            }
            self.next_tick = self.next_tick.min(now + TAKE_OVER_AFTER);
        }
    }

    /// Refutes a suspicion of this rank at incarnation `seen`.
    pub(super) fn refute(&mut self, seen: u64) {
        let incarnation = self.incarnation_of(self.me).max(seen).saturating_add(1);
        self.incarnations.insert(self.me, incarnation);
        self.announce(News::Alive { incarnation });
    }

    pub(super) fn note_incarnation(&mut self, rank: u32, incarnation: u64) {
        if incarnation > self.incarnation_of(rank) {
            self.incarnations.insert(rank, incarnation);
        }
    }

    /// `rank` has shown that it is alive, over its own connection or by another route.
    pub(super) fn mark_alive(&mut self, rank: u32, now: Instant) {
        self.suspicions.remove(&rank);
        self.suspected.remove(rank);
        if let Some(neighbour) = self.neighbours.get_mut(&rank) {
            (neighbour.last_heard, neighbour.suspected) = (now, false);
        }
    }

    /// Records the verdict that `rank` is dead.
    pub(super) fn mark_dead(&mut self, rank: u32, fault: Fault) {
        if !self.is_gone(rank) {
            let fault = fault.within(self.roster.size());
            self.gone.insert(rank);
            self.lost.insert(rank);
            self.verdicts.insert(rank, fault.clone());
            self.drop_dead_neighbour(rank);
            self.emit(Event::Lost { peer: rank, fault });
            self.repair_ring();
        }
    }

    /// Tells `peer` that `rank` has been declared dead, if it has.
    pub(super) fn send_verdict(&mut self, peer: u32, rank: u32) {
        let together =
            || {
                Some(self.roster.lost_with(
                    rank,
                    self.last_cause.as_ref().filter(|_| self.lost.contains(rank))?,
                ))
            };
        if let Some(fault) = self.verdicts.get(&rank).cloned().or_else(together) {
            let news = News::Lost { rank, fault: Box::new(fault) };
            self.send_last(peer, Body::News([Item { from: self.me, news }].into()));
        }
    }

    /// A rank that has only been silent may yet read its verdict.
    pub(super) fn drop_dead_neighbour(&mut self, peer: u32) {
        if self.neighbours.get(&peer).is_some_and(|neighbour| !neighbour.monitored) {
            self.send_verdict(peer, peer);
        }
        self.drop_neighbour(peer);
    }

    fn begin_suspicion(&mut self, rank: u32, grounds: Grounds, verdict: Verdict, now: Instant) {
        match &verdict {
            Verdict::Informed(fault) => self.flood_suspicion(rank, grounds, Some(fault.clone())),
            // Its grounds differ, so that it does not keep a neighbour's suspicion from spreading.
            Verdict::Uninformed(_) => self.flood_suspicion(rank, Grounds::Unexplained, None),
        }
        self.suspicions.insert(rank, Suspicion { since: now, verdict, indirect: false });
        self.next_tick = self.next_tick.min(now + ANSWER_WITHIN);
    }

    fn expire_suspicions(&mut self, now: Instant) {
        let mut ended = Vec::new();
        for (&peer, suspicion) in &self.suspicions {
            let round_trip =
                self.neighbours.get(&peer).map_or(Duration::ZERO, |one| one.round_trip);
            let patience = if suspicion.indirect { TAKE_OVER_AFTER } else { ANSWER_WITHIN };
            match suspicion.since + patience + 2 * round_trip {
                due if due <= now => ended.push(peer),
                due => self.next_tick = self.next_tick.min(due),
            }
        }
        for peer in ended {
            match self.suspicions.remove(&peer) {
                Some(Suspicion { verdict, indirect: true, .. }) => {
                    self.begin_suspicion(peer, Grounds::Unjudged, verdict, now)
                }
                Some(Suspicion { verdict, .. }) => {
                    self.declare_dead(peer, self.judge(peer, verdict, now))
                }
                None => {}
            }
        }
    }

    fn check_silences(&mut self, now: Instant) {
        let (mut suspects, mut silent) = (Vec::new(), Vec::new());
        let heartbeat = self.roster.heartbeat;
        for (&peer, neighbour) in &mut self.neighbours {
            // The last heartbeat may have come a whole interval before an outage began.
            let silence = (now - neighbour.last_heard).saturating_sub(heartbeat);
            let is_silent = now - neighbour.last_received >= 2 * heartbeat;
            if is_silent
                && !std::mem::replace(&mut neighbour.stale, true)
                && !self.roster.are_local(self.me, peer)
            {
                self.outputs.push_back(Output::Connect(peer));
            }
            let Some(limit) = self.dead_after else { continue };
            // The silence may be the relay's. Wait longer, so that the relay's own neighbours report it first.
            let limit = if neighbour.relayed { limit.saturating_mul(2) } else { limit };
            if silence >= limit / 2 && !std::mem::replace(&mut neighbour.suspected, true) {
                suspects.push(peer);
            }
            let next = if neighbour.suspected { limit } else { limit / 2 };
            match next.checked_sub(silence).filter(|left| !left.is_zero()) {
                Some(left) => self.next_tick = now + left.min(self.next_tick - now),
                None => silent.push((peer, limit, neighbour.path.clone())),
            }
        }
        let isolated = !silent.is_empty() && self.is_isolated();
        suspects.into_iter().for_each(|peer| self.flood_suspicion(peer, Grounds::Silent, None));
        for (peer, limit, path) in silent {
            let (me, them) = (self.roster.name(self.me), self.roster.name(peer));
            let limit = text::duration(limit);
            if isolated {
                // If this rank declared the others dead, they would believe it when the network came back.
                let text = format!("{me} has been cut off from the other ranks for {limit}");
                let fault = Fault::new(FaultKind::RankLost, text)
                    .note(format_args!("the first to fall silent was {them}, over {path}"))
                    .note("look at the network of its host, unless all the ranks that it watches are stopped");
                self.declare_dead(self.me, fault.blaming(self.me));
                self.flush_news(true, now);
            } else {
                let fault =
                    Fault::new(FaultKind::RankLost, format!("{them} has been silent for {limit}"))
                        .note(format_args!("last heard by rank {} over {path}", self.me))
                        .note("if it is paused in a debugger, set RINGWAY_DEAD_AFTER=none");
                self.declare_dead(peer, fault.blaming(peer));
            }
            self.drop_neighbour(peer);
        }
    }

    /// Dials one more rank on another host while this one seems to be cut off. Its neighbours may all be stopped, or behind a
    /// gateway that is, while other ranks are within reach.
    fn reach_out(&mut self) {
        let size = self.roster.size();
        let has_suspect = self.neighbours.values().any(|neighbour| neighbour.suspected);
        if !has_suspect || !self.is_isolated() {
            self.reached_out_to = self.me;
            return;
        }
        let mut ranks = (1..size).map(|distance| (self.reached_out_to + distance) % size);
        let is_new = |rank: &u32| {
            !self.is_local(*rank) && !self.is_gone(*rank) && !self.neighbours.contains_key(rank)
        };
        if let Some(rank) = ranks.find(is_new) {
            self.reached_out_to = rank;
            self.outputs.push_back(Output::Connect(rank));
        }
    }

    /// Whether this rank is probably the one that is cut off. That is so if it has several neighbours and all are
    /// silent. It is also so if its remote neighbours are all silent, they are on several hosts, and most ranks are
    /// remote.
    fn is_isolated(&self) -> bool {
        let stack = |rank| self.roster.host(rank).stack;
        let is_remote = |rank| stack(rank) != stack(self.me);
        let remote = || self.neighbours.iter().filter(|(peer, _)| is_remote(**peer));
        let hosts: BTreeSet<u64> = remote().map(|(&peer, _)| stack(peer)).collect();
        let elsewhere = (0..self.roster.size()).filter(|&rank| is_remote(rank)).count() as u32;
        let is_silent = |(_, neighbour): (_, &Neighbour)| {
            neighbour.suspected || (neighbour.relayed && neighbour.stale)
        };
        (self.neighbours.len() > 1 && self.neighbours.iter().all(is_silent))
            || (hosts.len() > 1 && 2 * elsewhere > self.roster.size() && remote().all(is_silent))
    }

    /// All of a rank's neighbours suspect it at about the same time. They announce the same news, so it spreads once.
    fn flood_suspicion(&mut self, rank: u32, grounds: Grounds, verdict: Option<Fault>) {
        let seen = self.incarnation_of(rank);
        self.suspected.insert(rank);
        self.announce(News::Suspicion { rank, seen, grounds, verdict: verdict.map(Box::new) });
    }

    pub(super) fn declare_dead(&mut self, rank: u32, fault: Fault) {
        // A rank that has itself been declared dead may not declare others dead.
        if !self.is_gone(rank) && !self.is_gone(self.me) {
            self.on_verdict(self.me, rank, fault, self.me);
        }
    }

    pub(super) fn incarnation_of(&self, rank: u32) -> u64 {
        self.incarnations.get(&rank).copied().unwrap_or(0)
    }
}
