//! The sending side of a rank's links, and what has become of each peer.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_base::{Fault, codec};
use ringway_control::plane::Request;
use ringway_transport::connection::RailTraffic;
use ringway_transport::link::{Header, Position, Writer};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::breaks::Stall;

/// So many small frames for one peer, with nothing heard from any rank in between, make a stream. A
/// rank that streams is not waiting for answers, so its frames are worth gathering into fewer packets.
const STREAM_FRAMES: u32 = 4;
const SMALL_FRAME_BYTES: u32 = 16 << 10;

/// Stands for a group in the payload of a frame that carries one of its link's `cause_texts`.
pub(super) const CAUSE_TEXT: usize = usize::MAX;

/// Where a queued frame's payload lies. Frames without one carry the default.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Payload {
    pub(super) group: usize,
    /// Its window; or none for a message between two ranks, whose key is then `step`.
    pub(super) position: Option<Position>,
    pub(super) step: u32,
    pub(super) offset: usize,
}

#[derive(Default)]
pub(super) struct Link {
    pub(super) writer: Writer<Payload>,
    /// What it has carried, from when it first had a rail.
    pub(super) traffic: Option<RailTraffic>,
    /// Its rail, while it has one.
    pub(super) rail: Option<usize>,
    /// The ranks that its rail runs through.
    pub(super) relays: Vec<u32>,
    /// How many attempts at it have broken or failed, and how the last of them did.
    pub(super) attempt: u32,
    pub(super) last_break: Option<Fault>,
    /// When next to ask the peer whether it too has seen this attempt break, and how many more times.
    pub(super) ask_at: Option<(Instant, u64)>,
    /// When the peer left or died, if the link was still open.
    pub(super) forsaken: Option<Instant>,
    /// When a byte last arrived.
    pub(super) heard: Option<Instant>,
    /// The failure after which the peer has left.
    pub(super) cause: Option<Fault>,
    /// This rank's own such failure, encoded, for each queued frame that carries it.
    pub(super) cause_texts: Slab<Vec<u8>>,
    /// The bytes that the earlier attempts sent and received.
    pub(super) earlier: (u64, u64),
    /// To the peer, and from it.
    pub(super) stalls: [Option<Stall>; 2],
    /// Whether this attempt has been asked for or has arrived.
    pub(super) known: bool,
    /// How many small frames it has been given since [`Links::heard`] reached this value.
    pub(super) run: (u32, u64),
    /// Whether a frame of its stream has been written, and all that were queued since belong to it too.
    pub(super) batching: bool,
    /// Whether it is listed in [`Links::dirty`].
    dirty: bool,
    /// Why nothing more will come from the peer, and when the calls that need it should fail.
    pub(super) gone: Option<(Gone, Instant)>,
}

#[derive(Clone, Debug)]
pub(super) enum Gone {
    /// It said goodbye.
    Left,
    /// It has been declared dead.
    Lost(Fault),
    /// The link broke, or could not be made. It can be made again once its grace is over.
    Cut(Fault),
}

#[derive(Default)]
pub(super) struct Links {
    pub(super) by_peer: FxHashMap<u32, Link>,
    /// Peers for which frames have been queued since the last write.
    dirty: VecDeque<u32>,
    /// How many frames have arrived from all peers, apart from mere updates.
    pub(super) heard: u64,
    /// Peers whose wires may still be reading the memory of a call that has failed.
    pub(super) recalls: Vec<u32>,
    /// For the control plane.
    pub(super) requests: VecDeque<Request>,
}

impl Link {
    /// A relay would not pass the peer's prompt acknowledgements on.
    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        self.run.0 >= STREAM_FRAMES && self.rail.is_some() && self.relays.is_empty()
    }
}

impl Links {
    /// Whether `rank` is known to have died or left.
    pub(super) fn has_ended(&self, rank: u32) -> bool {
        self.by_peer.get(&rank).is_some_and(|link| {
            link.forsaken.is_some() || matches!(link.gone, Some((Gone::Left | Gone::Lost(_), _)))
        })
    }

    /// Why `rank`, which may be this one, has been declared dead.
    pub(super) fn death(&self, rank: u32) -> Option<&Fault> {
        match &self.by_peer.get(&rank)?.gone {
            Some((Gone::Lost(fault), _)) => Some(fault),
            _ => None,
        }
    }

    /// When a byte last arrived on any of them.
    pub(super) fn last_heard(&self) -> Option<Instant> {
        self.by_peer.values().filter_map(|link| link.heard).max()
    }

    /// Queues the frame that says that this rank has closed a group or is leaving, and after which failure.
    pub(super) fn send_with_cause(&mut self, peer: u32, mut header: Header, cause: Option<&Fault>) {
        let (link, mut payload) = (self.need(peer), Payload::default());
        if let Some(cause) = cause.filter(|_| link.gone.is_none()) {
            let bytes = codec::encode(&cause.clone().sanitized());
            header.len = bytes.len() as u32;
            (payload.group, payload.step) = (CAUSE_TEXT, link.cause_texts.insert(bytes) as u32);
        }
        self.send(peer, header, payload);
    }

    /// The link to `peer`, which is asked for if this is its first use.
    #[inline]
    pub(super) fn need(&mut self, peer: u32) -> &mut Link {
        let link = self.by_peer.entry(peer).or_default();
        if !std::mem::replace(&mut link.known, true) {
            self.requests.push_back(Request::Link { peer, attempt: link.attempt });
        }
        link
    }

    /// Queues a frame. One for a peer that is gone is dropped: its call then never finishes, and is
    /// failed for needing that peer.
    #[inline]
    pub(super) fn send(&mut self, peer: u32, mut header: Header, payload: Payload) {
        let heard = self.heard;
        let link = self.need(peer);
        if link.gone.is_none() {
            let goes_on = link.run.1 == heard && header.len <= SMALL_FRAME_BYTES;
            link.run = (if goes_on { link.run.0.saturating_add(1) } else { 1 }, heard);
            header.streaming = link.is_streaming().into();
            link.batching &= header.streaming != 0;
            link.writer.push(header, payload);
            if !std::mem::replace(&mut link.dirty, true) {
                self.dirty.push_back(peer);
            }
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, peer: u32) {
        if let Some(link) = self.by_peer.get_mut(&peer)
            && !link.writer.is_empty()
            && !std::mem::replace(&mut link.dirty, true)
        {
            self.dirty.push_back(peer);
        }
    }

    #[inline]
    pub(super) fn pop_dirty(&mut self) -> Option<u32> {
        let peer = self.dirty.pop_front()?;
        self.by_peer.get_mut(&peer)?.dirty = false;
        Some(peer)
    }
}
