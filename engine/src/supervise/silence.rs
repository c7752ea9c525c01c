//! Noticing a connection that has stopped carrying bytes without ending.
//!
//! A link is *silent* while the peer owes it an acknowledgement and nothing arrives. A running peer answers within
//! a round trip, since its progress thread reads even while its program computes. Silence has two remedies:
//!
//! - If the kernel's packets are unanswered too, the control plane soon probes the link's paths. It replaces the
//!   connection only if a probe fails, so lost packets and a peer that is paused set off no repair. Through a relay,
//!   though, a paused peer looks like a dead path. A rail that passes probes but carries no data fails after some seconds.
//! - The peer is told once a second. If the link has not moved at either end after a few such notices, then both
//!   ranks are running and the connection is at fault. That finds what a probe cannot, such as a firewall that has
//!   forgotten one connection, or a dead RDMA fabric.
//!
//! Silence is counted in ticks, so time for which this rank was paused does not count.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringway_control::plane::Request;
use ringway_transport::connection::{Medium, PathInfo};
use ringway_transport::link::Offsets;

use super::context::Context;
use super::links::{self, LinkMonitor};
use super::notice::Notice;
use crate::exec::Executor;
use crate::memory::Memory;

const TICK: Duration = Duration::from_millis(200);
/// After how many silent ticks the paths are probed, beyond two round trips.
const PROBE_AFTER_TICKS: u32 = 3;
/// How many ticks lie between two probes, and between two notices.
const REPEAT_TICKS: u32 = 5;
/// After how many silent ticks a rail fails if TCP gets nothing through on it, even if a probe would pass.
const STALLED_TICKS: u32 = 23;
/// How many notices of one stall it takes to replace the connection, beyond one for each tenth of a second of the
/// round trip. TCP has then sent a lost packet again at least five times.
const NOTICES: u32 = 6;
/// A connection that has been silent for less than this is kept, even if no other can be made.
const LONG_SILENCE_TICKS: u32 = 15;

#[derive(Default)]
pub struct SilenceMonitor {
    by_peer: BTreeMap<u32, Watch>,
    next_tick: Option<Instant>,
}

#[derive(Default)]
struct Watch {
    /// The link's offsets at the last tick.
    offsets: Offsets,
    silent_ticks: u32,
    stall: Option<Stall>,
}

/// The peer's notices, while neither end's offsets change.
#[derive(Clone, Copy)]
struct Stall {
    offsets: [Offsets; 2],
    notices: u32,
    counted_at: Instant,
}

impl SilenceMonitor {
    #[inline]
    pub fn next_tick(&self) -> Option<Instant> {
        self.next_tick
    }

    /// Notes that a link is in use. The ticks stop again once every link is idle.
    #[inline]
    pub fn note_traffic(&mut self, now: Instant) {
        if self.next_tick.is_none() {
            self.next_tick = Some(now + TICK);
        }
    }

    pub fn connected(&mut self, peer: u32, now: Instant) {
        self.by_peer.insert(peer, Watch::default());
        self.note_traffic(now);
    }

    pub fn tick(
        &mut self,
        monitor: &LinkMonitor,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if self.next_tick.take_if(|due| *due <= cx.now).is_none() {
            return;
        }
        for (&peer, watch) in &mut self.by_peer {
            if watch.tick(peer, monitor.is_relayed(peer), exec, cx) {
                self.next_tick = Some(cx.now + TICK);
            }
        }
    }

    pub fn is_long_silent(&self, peer: u32) -> bool {
        self.by_peer.get(&peer).is_some_and(|watch| watch.silent_ticks >= LONG_SILENCE_TICKS)
    }

    /// Takes a peer's word that its end of the link is silent.
    pub fn on_stalled(
        &mut self,
        peer: u32,
        theirs: Offsets,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let link = exec.links().get(peer);
        if link.is_some_and(|link| link.is_closed()) {
            return links::tell_if_closed(peer, exec, cx);
        }
        let path = link.and_then(|link| link.path_info());
        if path.is_some_and(|path| path.medium() == Medium::Shm) {
            return;
        } else if path.is_some_and(PathInfo::is_port_down) {
            return links::replace_connection(peer, exec, cx);
        }
        let ours = link.map(|link| link.offsets()).unwrap_or_default();
        let first = Stall { offsets: [ours, theirs], notices: 1, counted_at: cx.now };
        let slot = &mut self.by_peer.entry(peer).or_default().stall;
        // Notices that come in a burst, or after a long gap, mean that a rank was paused.
        let interval = TICK * REPEAT_TICKS;
        let goes_on = |stall: &Stall| {
            stall.offsets == first.offsets && cx.now < stall.counted_at + 3 * interval
        };
        let stall = slot.insert(slot.filter(goes_on).unwrap_or(first));
        if cx.now >= stall.counted_at + interval / 2 {
            (stall.notices, stall.counted_at) = (stall.notices + 1, cx.now);
        }
        let round_trip = path.map(|path| path.health().round_trip).unwrap_or_default();
        if stall.notices >= NOTICES + round_trip.as_millis() as u32 / 100 {
            *slot = None;
            cx.request(Request::Link { peer, generation: ours.generation.max(theirs.generation) });
        }
    }
}

impl Watch {
    /// Returns whether the link needs another tick.
    fn tick(
        &mut self,
        peer: u32,
        is_relayed: bool,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) -> bool {
        let Some(link) = exec.links().get(peer) else { return false };
        let Some(path) = link.path_info().filter(|path| path.medium() != Medium::Shm) else {
            return false;
        };
        let (offsets, awaits_answer) = (link.offsets(), link.awaits_answer());
        let arrived = offsets.received - std::mem::replace(&mut self.offsets, offsets).received;
        if arrived > 0 || !awaits_answer || cx.peers.has_ended(peer) {
            self.silent_ticks = 0;
            // On a slow path a frame takes long, and its sender must not take that for silence. Any other sender
            // may have exited, and an answer would make its kernel discard what it has yet to send.
            if arrived > 0 && link.is_in_awaited_frame() {
                exec.links_mut().acknowledge(peer);
            }
            return arrived > 0;
        }
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        if self.silent_ticks == 1 {
            exec.links_mut().request_acknowledgement(peer);
            return true;
        } else if path.is_port_down() {
            links::replace_connection(peer, exec, cx);
            return false;
        }
        let health = path.health();
        let patience = PROBE_AFTER_TICKS + (2 * health.round_trip).div_duration_f32(TICK) as u32;
        let beyond = self.silent_ticks.checked_sub(patience);
        // The kernel sees only as far as the first relay.
        if (health.is_waiting || is_relayed)
            && beyond.is_some_and(|t| t.is_multiple_of(REPEAT_TICKS))
        {
            let (generation, round_trip) = (offsets.generation - 1, health.round_trip);
            let stalled_rails =
                if self.silent_ticks >= STALLED_TICKS { health.stalled_rails } else { 0 };
            cx.request(Request::ProbeLink { peer, generation, round_trip, stalled_rails });
        }
        if self.silent_ticks.is_multiple_of(REPEAT_TICKS) {
            cx.tell(peer, &Notice::Stalled(offsets));
        }
        true
    }
}
