//! Reading and writing the wires, and their coming and going.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::Roster;
use ringway_transport::connection::{Connection, Medium, RailTraffic};
use ringway_transport::link::{Kind, ReadError, Reader, Writer};

use super::group::Route;
use super::groups::{Cursor, Inbox};
use super::links::{CAUSE_TEXT, Gone, Link, Payload};
use super::{Engine, GRACE};
use crate::Memory;

pub(super) const CACHE_LINE_BYTES: usize = 64;

pub(super) struct Rail {
    peer: u32,
    wire: Box<dyn Connection>,
    medium: Medium,
    reader: Reader<Cursor>,
    /// After a failed write the wire is still read to its end, which may hold a goodbye.
    pub(super) writable: bool,
    /// Whether the peer is streaming, and whether the wire is gathering our own stream.
    streamed_to: bool,
    batching: bool,
}

impl Rail {
    /// What is known to be wrong at this end, which is that of `me`.
    pub(super) fn outage(&self, roster: &Roster, me: u32) -> Option<String> {
        self.wire.outage().map(|what| format!("on {}, {what}", roster.host(me).name))
    }
}

/// Identifies a wire to [`Engine::pump`]. A stale one is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkKey(pub(super) usize);

impl<M: Memory> Engine<M> {
    /// Every wire's key, and what it is made of.
    pub fn rails(&self) -> impl ExactSizeIterator<Item = (LinkKey, Medium)> {
        self.rails.iter().map(|(key, rail)| (LinkKey(key), rail.medium))
    }

    /// For sleeping on a wire: it, and whether frames wait for it.
    pub fn wire(&mut self, LinkKey(key): LinkKey) -> Option<(&mut dyn Connection, bool)> {
        let rail = self.rails.get_mut(key)?;
        let waiting = !self.shared.links.by_peer[&rail.peer].writer.is_empty();
        Some((&mut *rail.wire, rail.writable && waiting))
    }

    /// Waits until no adapter is reading the memory of a call that has failed.
    pub(super) fn recall(&mut self) {
        while let Some(peer) = self.shared.links.recalls.pop() {
            if let Some(key) = self.shared.links.by_peer[&peer].rail {
                self.rails[key].wire.recall();
            }
        }
    }

    /// Drops every wire, so that no adapter touches a task's memory and the peers see the links end. It
    /// relies on no other state, and so may follow a panic. The engine must not be used afterwards. Returns
    /// what the peers should be told.
    pub fn halt(&mut self) -> Fault {
        self.rails.clear();
        let text = format!(
            "{} has stopped after a panic within ringway",
            self.shared.roster.name(self.shared.me)
        );
        Fault::new(FaultKind::RankLost, text)
            .blaming(self.shared.me)
            .note("see that rank's own output, and please report it")
    }

    /// Reads one wire once, then writes what there is to write. Returns whether any byte moved.
    pub fn pump(&mut self, LinkKey(key): LinkKey, now: Instant) -> bool {
        self.shared.now = now;
        let Some(rail) = self.rails.get_mut(key) else { return false };
        let peer = rail.peer;
        let mut inbox = Inbox {
            peer,
            groups: &mut self.groups,
            shared: &mut self.shared,
            goodbye: false,
            streaming: rail.streamed_to,
        };
        let aligned = self.spare.as_ptr().align_offset(CACHE_LINE_BYTES).min(CACHE_LINE_BYTES);
        // Its length must not depend on its address, or a simulated job could not be replayed.
        let end = self.spare.len() - CACHE_LINE_BYTES + aligned;
        let outcome = rail.reader.read(&mut *rail.wire, &mut self.spare[aligned..end], &mut inbox);
        let moved = !matches!(outcome, Ok(0));
        rail.streamed_to = inbox.streaming;
        if moved && rail.streamed_to {
            rail.wire.acknowledge();
        }
        if let Ok(len @ 1..) = outcome
            && let Some(link) = inbox.shared.links.by_peer.get_mut(&peer)
        {
            link.heard = Some(now);
            link.traffic.iter_mut().for_each(|traffic| traffic.received += len as u64);
        }
        match outcome {
            _ if inbox.goodbye => self.cut(peer, Gone::Left, GRACE),
            Ok(_) => self.shared.links.mark_dirty(peer),
            Err(error) => {
                let ended =
                    matches!(&error, ReadError::Io(e) if e.kind() == ErrorKind::UnexpectedEof);
                let fault = self.broken(key, error);
                if self.leaving && !(ended && self.shared.links.by_peer[&peer].writer.is_empty()) {
                    self.unconfirmed.get_or_insert_with(|| fault.clone());
                }
                match fault.kind {
                    FaultKind::Protocol => self.cut(peer, Gone::Cut(fault), Duration::ZERO),
                    _ => self.wire_ended(peer, fault),
                }
            }
        }
        self.flush() || moved
    }

    /// Writes to every link that has new frames, until it is empty or full.
    pub(super) fn flush(&mut self) -> bool {
        let mut moved = false;
        while let Some(peer) = self.shared.links.pop_dirty() {
            moved |= self.write(peer);
        }
        moved
    }

    pub(super) fn attach(
        &mut self,
        peer: u32,
        attempt: u32,
        wire: Box<dyn Connection>,
        relays: Vec<u32>,
    ) {
        let link = self.shared.links.by_peer.entry(peer).or_default();
        // The other end has given up an attempt that this end has not.
        if attempt > link.attempt && link.rail.is_none() && link.gone.is_none() {
            link.attempt = attempt;
        } else if attempt > link.attempt {
            if let Some(key) = link.rail {
                let fault = self.broken(key, ReadError::Io(ErrorKind::ConnectionAborted.into()));
                self.cut(peer, Gone::Cut(fault), Duration::ZERO);
            }
            self.renew(peer, attempt);
        }
        let link = self.shared.links.by_peer.entry(peer).or_default();
        if attempt != link.attempt || link.rail.is_some() || link.gone.is_some() {
            return;
        }
        let (sent, received) = link.traffic.as_ref().map_or((0, 0), |t| (t.sent, t.received));
        (link.earlier, link.run) = ((sent, received), (0, 0));
        let medium = wire.medium();
        link.traffic = Some(RailTraffic { path: wire.path().into(), medium, sent, received });
        let rail = Rail {
            peer,
            wire,
            medium,
            reader: Reader::default(),
            writable: true,
            streamed_to: false,
            batching: false,
        };
        (link.rail, link.known) = (Some(self.rails.insert(rail)), true);
        link.relays = relays;
        if self.leaving {
            self.say_goodbye(peer);
        }
        self.shared.links.mark_dirty(peer);
    }

    /// Closes the link to `peer`. Calls that need it fail after `grace`.
    pub(super) fn cut(&mut self, peer: u32, why: Gone, grace: Duration) {
        let link = self.shared.links.by_peer.entry(peer).or_default();
        if matches!(
            (&link.gone, &why),
            (None, _) | (_, Gone::Lost(_)) | (Some((Gone::Cut(_), _)), Gone::Left)
        ) {
            link.gone = Some((why, self.shared.now + grace));
        }
        (link.known, link.writer) = (true, Writer::default());
        link.cause_texts.clear();
        if let Some(key) = link.rail.take()
            && let Some((_, Route::Hold(room))) = self.rails.remove(key).reader.abandon()
        {
            self.shared.arena.release(room);
        }
        self.shared.troubled = true;
        self.shared.look_soon();
    }

    /// What each link's rails have carried, in order of peer.
    pub fn traffic(&self) -> Vec<(u32, Vec<RailTraffic>)> {
        let rails = |link: &Link| {
            let whole = link.traffic.clone()?;
            let strands = link.rail.map_or(&[][..], |key| self.rails[key].wire.rails());
            let mut rails = strands.to_vec();
            let Some(first) = rails.first_mut() else { return Some(vec![whole]) };
            (first.sent, first.received) =
                (first.sent + link.earlier.0, first.received + link.earlier.1);
            Some(rails)
        };
        let links = self.shared.links.by_peer.iter();
        let mut all: Vec<_> =
            links.filter_map(|(&peer, link)| Some((peer, rails(link)?))).collect();
        all.sort_by_key(|(peer, _)| *peer);
        all
    }

    /// The peers to which a wire is open, in order.
    pub fn linked(&self) -> Vec<u32> {
        let mut peers: Vec<_> = self.rails.iter().map(|(_, rail)| rail.peer).collect();
        peers.sort_unstable();
        peers
    }

    fn write(&mut self, peer: u32) -> bool {
        let Self { groups, shared, rails, .. } = self;
        let Some(link) = shared.links.by_peer.get_mut(&peer) else { return false };
        let rail = link.rail.map(|key| &mut rails[key]);
        let Some(rail) = rail.filter(|rail| rail.writable && !link.writer.is_empty()) else {
            return false;
        };
        if rail.batching && !link.batching {
            rail.batching = false;
            rail.wire.batch(false);
        }
        let source = |payload: &Payload, offset| match payload.group {
            CAUSE_TEXT => &link.cause_texts[payload.step as usize][offset..],
            group => groups.by_key[group].source(payload, offset),
        };
        // SAFETY: only a task's memory can be registered, and `Memory` keeps its bytes in place. A step that
        // overwrites them waits until their frame has been popped. If the task fails instead, its frames
        // are cancelled, and its outcome is handed out only after `recall`. `cut` and `halt` drop the wire.
        #[allow(unsafe_code)]
        let written = unsafe { link.writer.write(&mut *rail.wire, source) };
        let Ok((taken, had_room)) = written else {
            rail.writable = false;
            return true;
        };
        link.traffic.iter_mut().for_each(|traffic| traffic.sent += taken as u64);
        // All are taken off the queue before any is acted on, since acting may change the queue.
        let mut asked = false;
        while let Some((header, payload)) = link.writer.pop_written() {
            asked = header.streaming != 0;
            if let Some(Kind::Granted | Kind::Eager | Kind::EagerMessage | Kind::MessageData) =
                header.kind()
            {
                self.written.push((payload, header.len));
            } else if payload.group == CAUSE_TEXT {
                link.cause_texts.remove(payload.step as usize);
            }
        }
        // Only behind a frame that asks to be acknowledged may others wait. The last one that was
        // queued may have been cancelled.
        if asked && link.is_streaming() && !rail.batching && link.writer.is_empty() {
            (link.batching, rail.batching) = (true, true);
            rail.wire.batch(true);
        }
        if had_room {
            shared.links.mark_dirty(peer);
        }
        let moved = taken > 0 || !self.written.is_empty();
        for (payload, len) in self.written.drain(..) {
            if groups.by_key[payload.group].failure.is_none() {
                groups.with(payload.group, shared, |group, shared| {
                    match payload.position {
                        Some(position) => {
                            group.moved(position, payload.step, len as usize, shared)?
                        }
                        None => group.transferred(payload.step as usize, len as usize, shared)?,
                    }
                    group.advance(shared)
                });
            }
        }
        moved
    }

    fn broken(&self, key: usize, error: ReadError) -> Fault {
        let Rail { peer, wire, .. } = &self.rails[key];
        let (me, them) = (self.shared.roster.name(self.shared.me), self.shared.roster.name(*peer));
        let path = format!("it ran over {}", wire.path());
        match error {
            ReadError::Violation(what) => {
                Fault::new(FaultKind::Protocol, format!("{them} sent {what}"))
                    .blaming(*peer)
                    .note(path)
            }
            ReadError::Io(error) => Fault::new(
                FaultKind::Network,
                format!("the link between {me} and {them} broke: {error}"),
            )
            .note(path)
            .note(
                self.rails[key].outage(&self.shared.roster, self.shared.me).as_deref().unwrap_or(
                    "neither rank is known to be dead, so look at the network between them",
                ),
            ),
        }
    }
}
