//! A link that breaks while both of its ranks live.
//!
//! One that is reset shows at once, but a death looks the same, so it counts only once the peer has
//! said over the control plane that it sees the break too. One that only swallows bytes shows in the tallies that a waiting
//! rank sends over the control plane: what one end has written, the other has not read, and nothing
//! changes. Either way frames are lost, so every group that has used the link fails. The link may
//! then be made again, as the next attempt, for groups that have not.

use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use ringway_base::{Fault, FaultKind, text};
use ringway_control::plane::Request;

use super::links::{Gone, Link};
use super::notice::Notice;
use super::{Engine, GRACE, INQUIRY_AFTER, LinkKey};
use crate::Memory;

/// How long a broken link waits for the control plane to name a deeper cause.
pub(super) const CUT_GRACE: Duration = Duration::from_secs(1);
/// The grace of one whose peer has yet to be heard. That wait is bounded by the number of times that
/// the peer is asked, so that time for which this rank was paused does not count.
const UNCONFIRMED_GRACE: Duration = Duration::from_secs(365 * 86_400);
/// That number where silence never means death.
const DEFAULT_ASKS: u64 = 30;
/// How long a link may let nothing through while its port is down. An adapter gives up about then, but
/// Soft-RoCE does not.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(7);
/// How long the link of a rank that has left stays open while nothing arrives.
const LAST_BYTES: Duration = Duration::from_secs(5);
/// The same for a rank that has died, since calls that need it must fail soon.
const LAST_BYTES_OF_THE_DEAD: Duration = Duration::from_secs(1);

/// The bytes that one end of a link has written and read.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct Tally {
    attempt: u32,
    sent: u64,
    received: u64,
}

/// One direction of a link, while bytes are on their way in it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall {
    arrived: u64,
    checked: Instant,
    length: Duration,
}

impl Link {
    /// `None` while it has no rail.
    pub(super) fn tally(&self) -> Option<Tally> {
        let (traffic, (sent, received)) = (self.rail.and(self.traffic.as_ref())?, self.earlier);
        Some(Tally {
            attempt: self.attempt,
            sent: traffic.sent - sent,
            received: traffic.received - received,
        })
    }
}

impl<M: Memory> Engine<M> {
    /// Compares a peer's tally with ours.
    pub(super) fn check_tally(&mut self, peer: u32, theirs: Tally) {
        let (now, shared) = (self.shared.now, &mut self.shared);
        let Some(link) = shared.links.by_peer.get_mut(&peer) else { return };
        if let Some(fault) = link.last_break.clone().filter(|_| theirs.attempt < link.attempt) {
            return shared
                .links
                .tell(peer, &Notice::Broken { attempt: theirs.attempt, fault, echo: true });
        }
        let Some(ours) = link.tally().filter(|ours| ours.attempt == theirs.attempt) else { return };
        let directions = [(ours.sent, theirs.received), (theirs.sent, ours.received)];
        for (stall, (sent, arrived)) in link.stalls.iter_mut().zip(directions) {
            // A long gap between tallies means that a rank was paused, which is not the link's fault.
            let length =
                stall.filter(|stall| stall.arrived == arrived).map_or(Duration::ZERO, |stall| {
                    stall.length + (now - stall.checked).min(2 * INQUIRY_AFTER)
                });
            *stall = (sent > arrived).then_some(Stall { arrived, checked: now, length });
        }
        let longest = link.stalls.iter().flatten().map(|stall| stall.length).max();
        let rail = link.rail.filter(|_| longest >= Some(3 * INQUIRY_AFTER));
        let outage = rail.and_then(|key| self.rails[key].outage(&shared.roster, shared.me));
        let limits = [shared.dead_after, outage.as_ref().map(|_| OUTAGE_PATIENCE)];
        let Some(limit) = limits
            .into_iter()
            .flatten()
            .min()
            .filter(|&limit| rail.is_some() && longest >= Some(limit))
        else {
            return;
        };
        let (me, them) = (shared.roster.name(shared.me), shared.roster.name(peer));
        let text = format!(
            "the link between {me} and {them} has let nothing through for {}",
            text::duration(limit)
        );
        let path = link.traffic.as_ref().map_or("", |traffic| &traffic.path);
        let fault =
            Fault::new(FaultKind::Network, text).note(format_args!("it ran over {path}")).note(
                outage
                    .as_deref()
                    .unwrap_or("both ranks are alive, so look at the network between them"),
            );
        shared.links.tell(
            peer,
            &Notice::Broken { attempt: ours.attempt, fault: fault.clone(), echo: true },
        );
        self.cut(peer, Gone::Cut(fault), Duration::ZERO);
    }

    /// Closes a link whose wire has ended, and asks the peer whether it sees that too.
    pub(super) fn wire_ended(&mut self, peer: u32, fault: Fault) {
        if self.shared.links.need(peer).forsaken.is_some() {
            return self.cut(peer, Gone::Left, GRACE);
        }
        self.cut(peer, Gone::Cut(fault), UNCONFIRMED_GRACE);
        self.shared.links.need(peer).ask_at = Some((self.shared.now, self.asks()));
    }

    /// How many times a peer is asked about a link that has ended.
    fn asks(&self) -> u64 {
        self.shared.dead_after.map_or(DEFAULT_ASKS, |limit| limit.as_secs().saturating_add(2))
    }

    /// The peer has given an attempt at the link up. An `echo` needs no answer.
    pub(super) fn hear_broken(&mut self, peer: u32, attempt: u32, fault: Fault, echo: bool) {
        if !echo && !self.leaving {
            self.shared
                .links
                .tell(peer, &Notice::Broken { attempt, fault: fault.clone(), echo: true });
        }
        let soon = self.shared.now + CUT_GRACE;
        let Some(link) =
            self.shared.links.by_peer.get_mut(&peer).filter(|link| link.attempt == attempt)
        else {
            return;
        };
        link.ask_at = None;
        link.gone.iter_mut().for_each(|(_, due)| *due = soon.min(*due));
        self.cut(peer, Gone::Cut(fault), CUT_GRACE);
    }

    /// A rank has left, but its link may still hold data and a goodbye of its own.
    pub(super) fn await_goodbye(&mut self, peer: u32) {
        self.shared.links.need(peer).forsaken = Some(self.shared.now);
        self.shared.troubled = true;
        self.shared.look_soon();
    }

    /// A rank has died. Nothing more is sent to it, but what it sent is read for as long as that arrives.
    pub(super) fn drain(&mut self, peer: u32, death: Fault) {
        let now = self.shared.now;
        let rail = |engine: &Self| engine.shared.links.by_peer.get(&peer)?.rail;
        // The last bytes may have come while this rank was not looking.
        rail(self).map(|key| self.pump(LinkKey(key), now));
        let Some(key) = rail(self) else {
            return self.cut(peer, Gone::Lost(death), Duration::ZERO);
        };
        self.rails[key].writable = false;
        self.shared.links.need(peer).gone = Some((Gone::Lost(death), now));
        self.await_goodbye(peer);
    }

    /// Closes such links once nothing more arrives.
    pub(super) fn close_forsaken_links(&mut self) {
        let open = self.shared.links.by_peer.iter().filter(|(_, link)| link.rail.is_some());
        let due = |(&peer, link): (&u32, &Link)| {
            let since = link.forsaken?;
            Some(match (&link.gone, link.heard) {
                (None, heard) => (peer, heard.map_or(since, |heard| heard.max(since)) + LAST_BYTES),
                (Some(_), heard) => {
                    (peer, heard.map_or(since, |heard| heard + LAST_BYTES_OF_THE_DEAD))
                }
            })
        };
        for (peer, due) in Vec::from_iter(open.filter_map(due)) {
            if self.shared.is_due(due) {
                self.cut(peer, Gone::Left, Duration::ZERO);
            }
        }
    }

    /// Renews the broken links to `survivors` at once, so that their new group starts clean. A break
    /// that the peer has not confirmed may yet prove to be a death.
    pub(super) fn renew_links_to(&mut self, survivors: &[u32]) {
        for &peer in survivors {
            if let Some(link) =
                self.shared.links.by_peer.get(&peer).filter(|link| link.ask_at.is_none())
            {
                self.renew(peer, link.attempt.saturating_add(1));
            }
        }
    }

    /// Renews the broken links for which no deeper cause has come in time.
    pub(super) fn renew_links(&mut self) {
        let links = self.shared.links.by_peer.iter();
        let mut broken: Vec<_> = links
            .filter_map(|(&peer, link)| match &link.gone {
                Some((Gone::Cut(fault), due)) if !self.leaving => {
                    Some((peer, fault.clone(), *due, link.attempt, link.ask_at))
                }
                _ => None,
            })
            .collect();
        broken.sort_unstable_by_key(|(peer, ..)| *peer);
        for (peer, fault, due, attempt, ask_at) in broken {
            if self.shared.is_due(due) {
                self.renew(peer, attempt.saturating_add(1));
            } else if let Some((_, asks)) = ask_at.filter(|(when, _)| self.shared.is_due(*when)) {
                let again = self.shared.now + INQUIRY_AFTER;
                self.shared.look_at(again);
                self.shared
                    .links
                    .tell(peer, &Notice::Broken { attempt, fault: fault.clone(), echo: false });
                let asked_before = asks < self.asks();
                let link = self.shared.links.need(peer);
                link.ask_at = Some((again, asks.saturating_sub(1)));
                if let Some(path) =
                    link.traffic.as_ref().filter(|_| asked_before).map(|one| one.path.clone())
                {
                    self.shared.links.requests.push_back(Request::Suspect { peer, path });
                }
                if asks == 0 {
                    self.hear_broken(peer, attempt, fault, true);
                }
            }
        }
    }

    /// Fails the groups that have used a broken link, and makes `attempt` its next.
    pub(super) fn renew(&mut self, peer: u32, attempt: u32) {
        let Some(link) = self.shared.links.by_peer.get_mut(&peer) else { return };
        let Some((Gone::Cut(fault), _)) = link.gone.take_if(|(why, _)| matches!(why, Gone::Cut(_)))
        else {
            return;
        };
        (link.attempt, link.known, link.stalls, link.ask_at) = (attempt, false, [None; 2], None);
        link.last_break = Some(fault.clone());
        link.relays.clear();
        self.groups.with_each(&mut self.shared, |group, _| match group.has_used(peer) {
            true => Err(fault.clone()),
            false => Ok(()),
        });
    }

    /// Closes the links that ran through a rank that has died, with its death as their cause.
    pub(super) fn cut_behind(&mut self, relay: u32, death: &Fault) {
        let links = self.shared.links.by_peer.iter_mut();
        let mut peers = Vec::new();
        for (&peer, link) in links.filter(|(_, link)| link.relays.contains(&relay)) {
            link.relays.clear();
            link.gone.take_if(|(why, _)| matches!(why, Gone::Cut(_)));
            peers.push(peer);
        }
        for peer in peers {
            let note = format_args!("it was relaying between ranks {} and {peer}", self.shared.me);
            self.cut(peer, Gone::Cut(death.clone().note(note)), Duration::ZERO);
        }
    }
}
