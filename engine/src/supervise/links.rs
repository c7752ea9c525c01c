//! Supervising links: their connections' coming and going, and links that break while both ranks live.
//!
//! A reset shows at once, but a death looks the same. So a reset counts only once the peer has said over the
//! control plane that it sees the break too. A link that swallows bytes shows in the offsets that a waiting
//! rank sends over the control plane: one end has written what the other has not read, and nothing changes.
//! Either way frames are lost, so every group that has used the link fails. The link may then be made again,
//! as its next generation, for the other groups.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};
use ringway_control::plane::Request;
use ringway_transport::connection::Connection;
use ringway_transport::link::{Offsets, ReadError};

use super::context::{Context, GRACE, INQUIRY_AFTER};
use super::notice::Notice;
use super::peers::Gone;
use crate::exec::{Executor, Links};
use crate::memory::Memory;

/// How long a broken link waits for the control plane to name a deeper cause.
const BREAK_GRACE: Duration = Duration::from_secs(1);
/// The grace of a break that the peer has yet to confirm, which never runs out. That wait is bounded instead by
/// the number of times that
/// the peer is asked, so that time for which this rank was paused does not count.
const UNCONFIRMED_GRACE: Duration = Duration::from_secs(365 * 86_400);
/// How many times the peer is asked if `RINGWAY_DEAD_AFTER` is `none`.
const DEFAULT_ASKS: u64 = 30;
/// How long a link may let nothing through while its port is down. An adapter gives up about then, but
/// Soft-RoCE does not.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(7);
/// How long an adapter has to finish with a failed operation's buffer, before its link is closed.
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);
/// How long the link of a rank that has left stays open while nothing arrives.
const LAST_BYTES: Duration = Duration::from_secs(5);
/// The same for a rank that has died, since the operations that need it must fail soon.
const LAST_BYTES_OF_THE_DEAD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LinkMonitor {
    by_peer: BTreeMap<u32, History>,
    /// The links that have lost frames, and why. The groups that have used them must fail.
    lossy: Vec<(u32, Fault)>,
    /// Whether this rank has said goodbye, and the first link to break before it acknowledged that.
    leaving: bool,
    unacknowledged: Option<Fault>,
}

#[derive(Default)]
struct History {
    /// The ranks that the connection runs through.
    relays: Vec<u32>,
    /// How the previous generation ended.
    last_break: Option<Fault>,
    /// When next to ask the peer whether it has seen this generation break too, and how many more times.
    ask_at: Option<(Instant, u64)>,
    /// The offset of the cancelled frames that an adapter is still reading, and when a tick first saw that.
    cancelled: Option<(u64, Instant)>,
    /// To the peer, and from it.
    stalls: [Option<Stall>; 2],
}

/// One direction of a link, while bytes are on their way in it.
#[derive(Clone, Copy, Debug)]
struct Stall {
    arrived: u64,
    checked: Instant,
    length: Duration,
}

impl LinkMonitor {
    pub fn begin_leaving(&mut self) {
        self.leaving = true;
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving
    }

    /// Why some of what this rank sent before its goodbye may not have arrived.
    pub fn unacknowledged(&self) -> Option<&Fault> {
        self.unacknowledged.as_ref()
    }

    #[inline]
    pub fn has_lossy(&self) -> bool {
        !self.lossy.is_empty()
    }

    /// The next link that has lost frames.
    pub fn next_lossy(&mut self) -> Option<(u32, Fault)> {
        self.lossy.pop()
    }

    /// Gives a link a connection that the control plane has made, and returns whether the link took it.
    pub fn connected(
        &mut self,
        (peer, generation): (u32, u32),
        connection: Box<dyn Connection>,
        relays: Vec<u32>,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) -> bool {
        // The other end may have given up a generation that this end has not.
        if generation > exec.links().generation(peer) {
            if exec.links().is_connected(peer) {
                let fault = broken(peer, &ErrorKind::ConnectionAborted.into(), exec.links(), cx);
                close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
            } else if cx.peers.gone(peer).is_none() {
                exec.links_mut().reopen(peer, generation);
            }
            self.renew(peer, generation, exec, cx);
        }
        let attached = generation == exec.links().generation(peer)
            && exec.links_mut().attach(peer, connection, !relays.is_empty());
        if attached {
            self.by_peer.entry(peer).or_default().relays = relays;
        }
        attached
    }

    /// Takes the control plane's word that it could make no connection.
    pub fn unreachable(
        &mut self,
        (peer, generation): (u32, u32),
        fault: Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if !exec.links().is_connected(peer) && generation >= exec.links().generation(peer) {
            close(peer, Gone::Unreachable(fault), BREAK_GRACE, exec, cx);
        }
    }

    /// Closes a link that can be read no further, and asks the peer whether it sees that too.
    pub fn failed(
        &mut self,
        peer: u32,
        error: ReadError,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let link = exec.links().get(peer);
        let is_clean = matches!(&error, ReadError::Io(error) if error.kind() == ErrorKind::UnexpectedEof)
            && link.is_some_and(|link| link.is_flushed());
        let fault = match error {
            ReadError::Io(error) => broken(peer, &error, exec.links(), cx),
            ReadError::Violation(what) => {
                Fault::new(FaultKind::Protocol, format!("{} sent {what}", cx.roster.name(peer)))
                    .blaming(peer)
                    .note(ran_over(peer, exec.links()))
            }
        };
        if self.leaving && !is_clean {
            self.unacknowledged.get_or_insert_with(|| fault.clone());
        }
        if fault.kind == FaultKind::Protocol {
            close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
        } else if cx.peers.ended_at(peer).is_some() {
            close(peer, Gone::Left, GRACE, exec, cx);
        } else {
            close(peer, Gone::Unreachable(fault), UNCONFIRMED_GRACE, exec, cx);
            self.by_peer.entry(peer).or_default().ask_at = Some((cx.now, asks(cx)));
        }
    }

    /// Takes the peer's word that it has given a generation up.
    pub fn on_broken(
        &mut self,
        (peer, generation): (u32, u32),
        fault: Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if exec.links().get(peer).is_some_and(|link| link.offsets().generation == generation) {
            self.by_peer.entry(peer).or_default().ask_at = None;
            cx.peers.hasten(peer, cx.now + BREAK_GRACE);
            close(peer, Gone::Unreachable(fault), BREAK_GRACE, exec, cx);
        }
    }

    /// Compares the peer's offsets with ours, and closes a link that has let nothing through for too long.
    pub fn on_offsets(
        &mut self,
        peer: u32,
        theirs: Offsets,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let Some((link, history)) = exec.links().get(peer).zip(self.by_peer.get_mut(&peer)) else {
            return;
        };
        let (ours, generation) = (link.offsets(), theirs.generation);
        if let Some(fault) = history.last_break.clone().filter(|_| generation < ours.generation) {
            return cx.tell(peer, &Notice::Broken { generation, fault, echo: true });
        } else if !link.is_connected() || generation != ours.generation {
            return;
        }
        let directions = [(ours.sent, theirs.received), (theirs.sent, ours.received)];
        for (stall, (sent, arrived)) in history.stalls.iter_mut().zip(directions) {
            // A long gap between two notices means that a rank was paused, which is not the link's fault.
            let lasted =
                |stall: Stall| stall.length + (cx.now - stall.checked).min(2 * INQUIRY_AFTER);
            let length =
                stall.filter(|stall| stall.arrived == arrived).map_or(Duration::ZERO, lasted);
            *stall = (sent > arrived).then_some(Stall { arrived, checked: cx.now, length });
        }
        let longest = history.stalls.iter().flatten().map(|stall| stall.length).max();
        let Some(longest) = longest.filter(|&longest| longest >= 3 * INQUIRY_AFTER) else { return };
        let outage = outage(peer, exec.links(), cx);
        let limit = cx.dead_after.into_iter().chain(outage.as_ref().map(|_| OUTAGE_PATIENCE)).min();
        let Some(limit) = limit.filter(|&limit| longest >= limit).map(text::duration) else {
            return;
        };
        let (me, them) = (cx.my_name(), cx.roster.name(peer));
        let text = format!("the link between {me} and {them} has let nothing through for {limit}");
        let advice = outage
            .as_deref()
            .unwrap_or("both ranks are alive, so look at the network between them");
        let fault =
            Fault::new(FaultKind::Network, text).note(ran_over(peer, exec.links())).note(advice);
        cx.tell(peer, &Notice::Broken { generation, fault: fault.clone(), echo: true });
        close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
    }

    /// Closes the links that ran through a rank that has died, with its death as their cause.
    pub fn close_relayed_by(
        &mut self,
        relay: u32,
        death: &Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        for (&peer, history) in
            self.by_peer.iter_mut().filter(|(_, one)| one.relays.contains(&relay))
        {
            history.relays.clear();
            cx.peers.take_unreachable(peer);
            let fault = death
                .clone()
                .note(format_args!("it was relaying between ranks {} and {peer}", cx.me));
            close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
        }
    }

    /// Renews the broken links to `survivors` at once, so that their new group starts clean. A break
    /// that the peer has not confirmed may yet prove to be a death, and is left.
    pub fn renew_confirmed(
        &mut self,
        survivors: &[u32],
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        for &peer in survivors {
            if self.by_peer.get(&peer).is_none_or(|history| history.ask_at.is_none()) {
                self.renew(peer, exec.links().generation(peer).saturating_add(1), exec, cx);
            }
        }
    }

    /// Closes the links whose time is up: those of ranks that have ended, once nothing more arrives, and
    /// those whose adapters do not let go of a failed operation's buffer.
    pub fn close_overdue(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        for (peer, _) in exec.links().connected().to_vec() {
            let Some(link) = exec.links().get(peer) else { continue };
            let last_bytes = cx.peers.ended_at(peer).map(|ended| {
                match (cx.peers.gone(peer), link.last_read()) {
                    (None, last) => last.map_or(ended, |last| last.max(ended)) + LAST_BYTES,
                    (Some(_), last) => last.map_or(ended, |last| last + LAST_BYTES_OF_THE_DEAD),
                }
            });
            let cancelled = &mut self.by_peer.entry(peer).or_default().cancelled;
            *cancelled = link.reads_cancelled().map(|offset| {
                cancelled.filter(|seen| seen.0 == offset).unwrap_or((offset, cx.now))
            });
            if last_bytes.is_some_and(|due| cx.is_due(due)) {
                close(peer, Gone::Left, Duration::ZERO, exec, cx);
            } else if cancelled.is_some_and(|(_, since)| cx.is_due(since + CANCEL_PATIENCE)) {
                let why = "the adapter could not finish sending a failed call's data";
                self.failed(peer, ReadError::Io(io::Error::other(why)), exec, cx);
            }
        }
    }

    /// Asks peers to confirm breaks, and renews the broken links for which no deeper cause has come in time.
    pub fn renew_overdue(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let unreachable =
            exec.links().iter().filter_map(|(peer, link)| match cx.peers.gone(peer)? {
                (Gone::Unreachable(fault), due) if !self.leaving => {
                    Some((peer, link.offsets().generation, fault.clone(), *due))
                }
                _ => None,
            });
        for (peer, generation, fault, due) in Vec::from_iter(unreachable) {
            let ask_at = &mut self.by_peer.entry(peer).or_default().ask_at;
            if cx.is_due(due) {
                self.renew(peer, generation.saturating_add(1), exec, cx);
            } else if let Some((_, left)) = ask_at.filter(|(when, _)| cx.is_due(*when)) {
                *ask_at = Some((cx.now + INQUIRY_AFTER, left.saturating_sub(1)));
                cx.tick_at(cx.now + INQUIRY_AFTER);
                cx.tell(peer, &Notice::Broken { generation, fault: fault.clone(), echo: false });
                let path = exec.links().get(peer).and_then(|link| link.path());
                if let Some(path) = path.filter(|_| left < asks(cx)) {
                    cx.request(Request::Suspect { peer, path: path.into() });
                }
                if left == 0 {
                    self.on_broken((peer, generation), fault, exec, cx);
                }
            }
        }
    }

    /// Lets a broken link take a connection of `generation`.
    fn renew(
        &mut self,
        peer: u32,
        generation: u32,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if let Some(fault) = cx.peers.take_unreachable(peer) {
            exec.links_mut().reopen(peer, generation);
            self.by_peer
                .insert(peer, History { last_break: Some(fault.clone()), ..History::default() });
            self.lossy.push((peer, fault));
        }
    }
}

/// Closes the link to `peer`. The operations that need that peer fail after `grace`.
pub fn close(
    peer: u32,
    why: Gone,
    grace: Duration,
    exec: &mut Executor<impl Memory>,
    cx: &mut Context,
) {
    cx.peers.set_gone(peer, why, cx.now + grace);
    cx.note_trouble();
    exec.close_link(peer);
}

/// How many times a peer is asked about a link that has ended.
fn asks(cx: &Context) -> u64 {
    cx.dead_after.map_or(DEFAULT_ASKS, |limit| limit.as_secs().saturating_add(2))
}

fn broken(peer: u32, error: &io::Error, links: &Links, cx: &Context) -> Fault {
    let text =
        format!("the link between {} and {} broke: {error}", cx.my_name(), cx.roster.name(peer));
    let advice = "neither rank is known to be dead, so look at the network between them";
    let fault = Fault::new(FaultKind::Network, text).note(ran_over(peer, links));
    fault.note(outage(peer, links, cx).as_deref().unwrap_or(advice))
}

fn ran_over(peer: u32, links: &Links) -> String {
    format!("it ran over {}", links.get(peer).and_then(|link| link.path()).unwrap_or_default())
}

/// What is known to be wrong with this end's hardware.
fn outage(peer: u32, links: &Links, cx: &Context) -> Option<String> {
    Some(format!("on {}, {}", cx.roster.host(cx.me).name, links.get(peer)?.outage()?))
}
