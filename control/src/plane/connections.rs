//! A rank's control connections, and the tasks that watch its neighbours' processes.

use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::death;
use super::detector::message::{MAX_QUEUED, Message};
use super::neighbour;
use super::pairing::Pairing;
use super::task::Context;
use crate::dial::{Proven, Purpose, Rail};
use crate::reactor::Task;

pub(super) struct Connections {
    context: Context,
    by_peer: FxHashMap<u32, Connection>,
    /// For each rank that has had a connection, the generation of the latest.
    generations: FxHashMap<u32, u32>,
    /// The sentinel that this rank dials, and those that other ranks have dialled.
    sentinel: Option<(u32, Task)>,
    their_sentinels: FxHashMap<u32, Task>,
    /// The neighbours on this host whose connections have ended.
    exits: FxHashMap<u32, Task>,
}

struct Connection {
    /// `None` once this end has been closed for writing.
    outbox: Option<mpsc::Sender<Message>>,
    rail: Rail,
    is_relayed: bool,
    _task: Task,
}

impl Connections {
    pub(super) fn new(context: Context) -> Self {
        let (by_peer, generations, sentinel, their_sentinels, exits) = Default::default();
        Self { context, by_peer, generations, sentinel, their_sentinels, exits }
    }

    pub(super) fn has(&self, peer: u32) -> bool {
        self.by_peer.contains_key(&peer)
    }

    /// Whether every connection has ended, apart from those of dead ranks, for which nobody waits.
    pub(super) fn have_ended(&self) -> bool {
        let gone = self.context.gone.lock();
        self.by_peer.keys().all(|peer| matches!(gone.get(peer), Some(Some(_))))
    }

    /// Whether a report from this generation concerns the connection that is in use.
    pub(super) fn is_current(&self, peer: u32, generation: u32) -> bool {
        self.generations.get(&peer) == Some(&generation)
    }

    /// The socket of the connection to `peer`, and whether it leads to a relay.
    pub(super) fn rail(&self, peer: u32) -> Option<(&Rail, bool)> {
        self.by_peer.get(&peer).map(|one| (&one.rail, one.is_relayed))
    }

    /// The same for every connection, after its peer.
    pub(super) fn rails(&self) -> impl Iterator<Item = (u32, &Rail, bool)> {
        self.by_peer.iter().map(|(&peer, one)| (peer, &one.rail, one.is_relayed))
    }

    /// Starts making the next connection to `peer`. Any present one is used until then.
    pub(super) fn renew(&self, peer: u32, delay: Duration, pairing: &mut Pairing) {
        let next = self.generations.get(&peer).map_or(0, |latest| latest.saturating_add(1));
        pairing.start(peer, Purpose::Control(next), delay, None);
    }

    /// Takes a connection in place of any earlier one.
    pub(super) fn insert(&mut self, generation: u32, proven: Proven) {
        let Proven { peer, connection, rail, relays, .. } = proven;
        let (outbox, queued) = mpsc::channel(MAX_QUEUED);
        let events = self.context.events.clone();
        let _task = Task::spawn(neighbour::serve((peer, generation), connection, queued, events));
        let is_relayed = !relays.is_empty();
        self.by_peer.insert(peer, Connection { outbox: Some(outbox), rail, is_relayed, _task });
        self.generations.insert(peer, generation);
        self.exits.remove(&peer);
        // Whatever broke the last connection to this peer may have broken the sentinel silently.
        self.sentinel.take_if(|(other, _)| *other == peer);
        self.ensure_sentinel();
    }

    pub(super) fn insert_sentinel(&mut self, proven: Proven) {
        let (peer, watch) = (proven.peer, death::watch_sentinel(self.context.clone(), proven));
        self.their_sentinels.insert(peer, Task::spawn(watch));
    }

    /// Forgets a connection that has ended. All that the peer sent on it has been read, so if its process has
    /// exited, it did so with no goodbye.
    pub(super) fn remove(&mut self, peer: u32) {
        self.by_peer.remove(&peer);
        if death::can_prove(&self.context.dialler, peer) && !self.context.is_gone(peer) {
            self.exits.insert(peer, Task::spawn(death::await_exit(self.context.clone(), peer)));
        }
    }

    /// Stops watching a rank that has died or left.
    pub(super) fn forget(&mut self, peer: u32) {
        self.exits.remove(&peer);
        self.their_sentinels.remove(&peer);
        self.sentinel.take_if(|(other, _)| *other == peer);
        self.ensure_sentinel();
    }

    pub(super) fn send(&self, peer: u32, message: Message) {
        let outbox = self.by_peer.get(&peer).and_then(|one| one.outbox.as_ref());
        let _ = outbox
            .filter(|outbox| message.fits(outbox.capacity()))
            .map(|outbox| outbox.try_send(message));
    }

    /// Closes this end, once what was sent has been written.
    pub(super) fn close(&mut self, peer: u32) {
        self.by_peer.entry(peer).and_modify(|one| one.outbox = None);
    }

    /// Starts this rank's sentinel, if it has none and can reach a neighbour on another host.
    pub(super) fn ensure_sentinel(&mut self) {
        if self.sentinel.is_none() {
            let Context { dialler, .. } = &self.context;
            let suits = |&peer: &u32| {
                let can_dial = || !dialler.proven_candidates(peer).is_empty();
                !dialler.is_local(peer) && !self.context.is_gone(peer) && can_dial()
            };
            let peer = self
                .rails()
                .filter(|(.., is_relayed)| !is_relayed)
                .map(|(peer, ..)| peer)
                .find(suits);
            self.sentinel = peer
                .map(|peer| (peer, Task::spawn(death::keep_sentinel(self.context.clone(), peer))));
        }
    }
}
