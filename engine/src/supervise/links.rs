//! Supervising links: their connections' coming and going, and their closing.
//!
//! A connection that ends fails nothing. Its link keeps both streams, and the control plane is asked for another.
//! Operations fail only when the control plane reports that the peer is gone, or has long been out of reach.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::plane::Request;
use ringway_transport::connection::Connection;
use ringway_transport::link::ReadError;

use super::context::{Context, GRACE};
use super::notice::Notice;
use super::peers::Gone;
use crate::exec::Executor;
use crate::memory::Memory;

/// How long operations wait for a deeper cause, once their peer is known to be out of reach.
const UNREACHABLE_GRACE: Duration = Duration::from_millis(50);
/// A rank that has exited is known to be dead within this time.
const EXIT_KNOWN_WITHIN: Duration = Duration::from_secs(2);
/// How long an adapter has to finish with a failed operation's buffer, before its connection is replaced.
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);
/// How long the link of a rank that has left stays open while nothing arrives.
const LAST_BYTES: Duration = Duration::from_secs(5);
/// The same once its goodbye has come or it has died, since the operations that need it must fail soon.
const LAST_BYTES_OF_THE_GONE: Duration = Duration::from_secs(1);
/// How far the news of a death may have outrun the dead rank's last bytes.
const IN_FLIGHT: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct LinkMonitor {
    by_peer: BTreeMap<u32, History>,
    /// When this rank said goodbye, and why the first peer that has not acknowledged its data never will.
    leaving: Option<Instant>,
    unacknowledged: Option<Fault>,
    /// The peers that had yet to acknowledge some data then.
    undelivered: BTreeSet<u32>,
}

#[derive(Default)]
struct History {
    /// The ranks that the connection runs through.
    relays: Vec<u32>,
    /// Whether the peer may have exited with nothing left to read: its connection ended in good order, or before this
    /// rank's goodbye.
    may_be_done: bool,
    /// The offset of the cancelled frames that an adapter is still reading, and when a tick first saw that.
    cancelled: Option<(u64, Instant)>,
}

impl LinkMonitor {
    /// Says goodbye on every link, with `cause` as its payload.
    pub fn leave(&mut self, cause: &[u8], exec: &mut Executor<impl Memory>, cx: &mut Context) {
        if self.is_leaving() {
            return;
        }
        self.leaving = Some(cx.now);
        for peer in Vec::from_iter(exec.links().open()) {
            let is_delivered = exec.links().get(peer).is_some_and(|link| link.is_delivered());
            self.undelivered.extend((!is_delivered).then_some(peer));
            self.by_peer.entry(peer).or_default().may_be_done = !exec.links().is_connected(peer);
            exec.links_mut().send_goodbye(peer, cause.to_vec());
            if let Some((why @ Gone::Unreachable(_), _)) = cx.gone(peer) {
                self.close(peer, why, Duration::ZERO, exec, cx);
            }
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    /// Why some of what this rank sent before its goodbye may not have arrived.
    pub fn unacknowledged(&self) -> Option<&Fault> {
        self.unacknowledged.as_ref()
    }

    pub fn is_relayed(&self, peer: u32) -> bool {
        self.by_peer.get(&peer).is_some_and(|history| !history.relays.is_empty())
    }

    /// The ranks that any link's connection runs through.
    pub fn relays(&self) -> impl Iterator<Item = u32> {
        self.by_peer.values().flat_map(|history| history.relays.iter().copied())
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
        let attached = exec.attach(peer, connection, generation, !relays.is_empty());
        if attached {
            cx.peers.set_reachable(peer);
            self.by_peer.insert(peer, History { relays, ..History::default() });
        } else {
            tell_if_closed(peer, exec, cx);
        }
        attached
    }

    /// Takes the control plane's word that it has been unable to make a connection. It goes on trying.
    pub fn unreachable(
        &mut self,
        (peer, generation): (u32, u32),
        fault: Fault,
        is_long_silent: bool,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let Some(link) = exec.links().get(peer).filter(|link| !link.is_closed()) else { return };
        if generation < link.offsets().generation || (link.is_connected() && !is_long_silent) {
            return;
        }
        if self.is_leaving() && link.has_been_connected() {
            return self.close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
        }
        exec.disconnect(peer);
        cx.peers.set_gone(peer, Gone::Unreachable(fault), cx.now + UNREACHABLE_GRACE);
        cx.note_trouble();
    }

    /// Acts on a connection that can be read no further.
    pub fn failed(
        &mut self,
        peer: u32,
        error: ReadError,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let Some(link) = exec.links().get(peer) else { return };
        let path = link.path().unwrap_or_default().to_owned();
        let error = match error {
            ReadError::Io(error) => error,
            ReadError::Violation(what) => {
                let text = format!("{} sent {what}", cx.roster.name(peer));
                let fault = Fault::new(FaultKind::Protocol, text).blaming(peer);
                let fault = fault.note(format_args!("the link ran over {path}"));
                self.close(peer, Gone::Unreachable(fault), Duration::ZERO, exec, cx);
                return tell_if_closed(peer, exec, cx);
            }
        };
        let history = self.by_peer.entry(peer).or_default();
        let has_ended = cx.peers.ended_at(peer).is_some();
        let is_orderly =
            error.kind() == ErrorKind::UnexpectedEof && (has_ended || !link.has_failed_to_write());
        history.may_be_done = is_orderly && link.is_flushed();
        if has_ended {
            return self.close(peer, Gone::Left, GRACE, exec, cx);
        }
        // A relay ends a connection in good order whatever has happened beyond it.
        let is_local = cx.roster.host(peer).stack == cx.roster.host(cx.me).stack;
        if (is_orderly || is_local) && history.relays.is_empty() {
            cx.request(Request::Suspect { peer, path });
        }
        replace_connection(peer, exec, cx);
    }

    /// Takes a peer's goodbye. The link stays open until the peer has had its acknowledgement, and closes its end.
    pub fn on_goodbye(&mut self, peer: u32, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        exec.links_mut().drain(peer);
        cx.peers.set_gone(peer, Gone::Left, cx.now + GRACE);
        cx.peers.set_ended_at(peer, cx.now);
        cx.note_trouble();
    }

    /// Takes a peer's word that it has closed its end: for `fault`, or else on reading this rank's goodbye.
    pub fn on_closed(
        &mut self,
        peer: u32,
        fault: Option<Fault>,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if fault.is_some() || self.is_leaving() {
            self.close(peer, fault.map_or(Gone::Left, Gone::Unreachable), Duration::ZERO, exec, cx);
        }
    }

    /// Replaces the connections that run through a rank that has died.
    pub fn avoid_relay(&mut self, relay: u32, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        for (&peer, history) in &self.by_peer {
            if history.relays.contains(&relay) && exec.links().is_connected(peer) {
                replace_connection(peer, exec, cx);
            }
        }
    }

    /// Closes the links of ranks that have ended, once nothing more arrives. Replaces the connections whose
    /// adapters do not let go of a failed operation's buffer.
    pub fn check_overdue(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let peers = exec.links().iter().filter(|(_, link)| !link.is_closed()).map(|(peer, _)| peer);
        for peer in Vec::from_iter(peers) {
            let Some(link) = exec.links().get(peer) else { continue };
            let last_bytes =
                cx.peers.ended_at(peer).map(|ended| match (cx.gone(peer), link.last_read()) {
                    _ if !link.is_connected() => ended,
                    (None, last) => last.map_or(ended, |last| last.max(ended)) + LAST_BYTES,
                    (Some(_), last) => (ended + IN_FLIGHT)
                        .max(last.map_or(ended, |last| last + LAST_BYTES_OF_THE_GONE)),
                });
            let cancelled = &mut self.by_peer.entry(peer).or_default().cancelled;
            *cancelled = link.reads_cancelled().map(|offset| {
                cancelled.filter(|seen| seen.0 == offset).unwrap_or((offset, cx.now))
            });
            if last_bytes.is_some_and(|due| cx.is_due(due)) {
                self.close(peer, Gone::Left, Duration::ZERO, exec, cx);
            } else if cancelled.is_some_and(|(_, since)| cx.is_due(since + CANCEL_PATIENCE)) {
                replace_connection(peer, exec, cx);
            }
        }
    }

    /// Closes the link to `peer` for good. The operations that need that peer fail after `grace`.
    pub fn close(
        &mut self,
        peer: u32,
        why: Gone,
        grace: Duration,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        cx.peers.set_gone(peer, why, cx.now + grace);
        cx.note_trouble();
        let was_open = exec.links().get(peer).is_some_and(|link| !link.is_closed());
        let is_soon = self.leaving.is_some_and(|since| cx.now < since + EXIT_KNOWN_WITHIN);
        let is_done = is_soon && self.by_peer.get(&peer).is_some_and(|history| history.may_be_done);
        let fault = match cx.gone(peer).filter(|_| self.undelivered.remove(&peer)) {
            Some((Gone::Dead(_), _)) if is_done => None,
            Some((Gone::Dead(fault) | Gone::Unreachable(fault), _)) => Some(fault),
            Some((Gone::Left, _)) | None => None,
        };
        self.unacknowledged = self.unacknowledged.take().or(fault);
        exec.close_link(peer, cx.peers.has_ended(peer));
        if was_open {
            cx.request(Request::Unlink(peer));
        }
    }
}

/// Drops a link's connection, and asks for the next.
pub fn replace_connection(peer: u32, exec: &mut Executor<impl Memory>, cx: &mut Context) {
    exec.disconnect(peer);
    cx.request(Request::Link { peer, generation: exec.links().generation(peer) });
    // The link of a rank that has left is closed at the next tick.
    if cx.is_troubled() {
        cx.tick_soon();
    }
}

/// Tells a peer that would go on repairing its link, if this end is closed.
pub fn tell_if_closed(peer: u32, exec: &Executor<impl Memory>, cx: &mut Context) {
    if exec.links().get(peer).is_some_and(|link| link.is_closed()) {
        let fault = match cx.gone(peer) {
            Some((Gone::Unreachable(fault), _)) => Some(fault),
            _ => None,
        };
        cx.tell(peer, &Notice::LinkClosed(fault));
        cx.request(Request::Unlink(peer));
    }
}
