//! Supervising links: their connections' coming and going, and their closing.
//!
//! A connection that ends fails nothing. Its link keeps both streams, and the control plane is asked for another.
//! Operations fail only when the control plane reports that the peer is gone, or has long been out of reach.

use std::collections::BTreeMap;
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
/// A connection that has delivered bytes within this time is kept, even if no other can be made.
const RECENTLY: Duration = Duration::from_secs(3);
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
    /// Whether this rank has said goodbye, and why the first peer that has not acknowledged that never will.
    leaving: bool,
    unacknowledged: Option<Fault>,
}

#[derive(Default)]
struct History {
    /// The ranks that the connection runs through.
    relays: Vec<u32>,
    /// Whether the last connection ended as it does when the peer exits after reading everything.
    ended_cleanly: bool,
    /// The offset of the cancelled frames that an adapter is still reading, and when a tick first saw that.
    cancelled: Option<(u64, Instant)>,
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

    pub fn is_relayed(&self, peer: u32) -> bool {
        self.by_peer.get(&peer).is_some_and(|history| !history.relays.is_empty())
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
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let Some(link) = exec.links().get(peer).filter(|link| !link.is_closed()) else { return };
        let is_recent = |last: Instant| cx.now < last + RECENTLY;
        let works = !link.awaits_answer() || link.last_read().is_some_and(is_recent);
        if generation < link.offsets().generation || (link.is_connected() && works) {
            return;
        }
        if self.leaving && link.has_been_connected() {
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
        let is_orderly = error.kind() == ErrorKind::UnexpectedEof && !link.has_failed_to_write();
        history.ended_cleanly = is_orderly && link.is_flushed();
        if cx.peers.ended_at(peer).is_some() {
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
        if fault.is_some() || self.leaving {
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
            let last_bytes = cx.peers.ended_at(peer).map(|ended| {
                match (cx.peers.gone(peer), link.last_read()) {
                    _ if !link.is_connected() => ended,
                    (None, last) => last.map_or(ended, |last| last.max(ended)) + LAST_BYTES,
                    (Some(_), last) => (ended + IN_FLIGHT)
                        .max(last.map_or(ended, |last| last + LAST_BYTES_OF_THE_GONE)),
                }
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
        let is_owed = exec.links().awaits_goodbye_ack(peer)
            && self.by_peer.get(&peer).is_some_and(|history| !history.ended_cleanly);
        match cx.peers.gone(peer) {
            Some((Gone::Dead(fault) | Gone::Unreachable(fault), _)) if is_owed => {
                self.unacknowledged.get_or_insert_with(|| fault.clone());
            }
            _ => {}
        }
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
        let fault = match cx.peers.gone(peer) {
            Some((Gone::Unreachable(fault), _)) => Some(fault.clone()),
            _ => None,
        };
        cx.tell(peer, &Notice::LinkClosed(fault));
        cx.request(Request::Unlink(peer));
    }
}
