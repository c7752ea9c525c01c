//! The rendezvous's keys, and typed access to them. Every value is checked for length before it is decoded.

use std::time::Duration;
use std::{io, thread};

use bincode::Decode;
use ringway_base::{Fault, codec};
use ringway_control::claim::JobName;
use ringway_control::handshake::VERSION;

use super::context::Context;
use super::faults;
use super::message::{
    Attempt, AttemptId, Batch, Body, Identity, Message, Reply, StoredPassed, hex,
};
use crate::deadline::{Backoff, Deadline};
use crate::limits::{MAX_BATCH_BYTES, MAX_RESULT_BYTES};
use crate::location::Location;
use crate::store::Store;
use crate::store::agent::Agent;
use crate::store::folder::Folder;
use crate::store::tcp::{Client, INBOX, Nonce, Server};

const MAX_ATTEMPT_BYTES: usize = codec::SHORT_BYTES;
const MAX_REPLY_BYTES: usize = 2 * Fault::MAX_TEXT_BYTES;

/// A store, as one rank of one job sees it.
pub struct TypedStore<'a> {
    pub backend: Backend<'a>,
    /// The attempt that every key but the announcement belongs to.
    pub id: AttemptId,
    prefix: String,
    me: Identity,
    nonce: Nonce,
    job: JobName,
}

/// The names of the keys.
#[derive(Clone, Copy)]
pub enum Key {
    Attempt,
    AttemptOf(u64),
    /// Where the rank 0 of the latest job that has started listens.
    Started,
    Count,
    /// How many participants have taken a place in the start-up tree, and where the parent at a place listens.
    Places,
    Parent(u32),
    /// What the names of the slots begin with.
    Inbox,
    Slot(i64),
    Result(u32),
    Reply(Nonce, u32),
}

/// The store itself, by the way that this rank reaches it.
pub enum Backend<'a> {
    Custom(&'a dyn Store),
    Agent(Agent<'a>),
    Folder(Folder),
    Served(Server),
    Dialled(Client<'a>),
}

impl<'a> TypedStore<'a> {
    pub fn new(backend: Backend<'a>, context: &Context<'_>) -> Self {
        let Context { prefix, me, nonce, credentials, .. } = context.clone();
        Self { backend, id: AttemptId::default(), prefix, me, nonce, job: credentials.claim.job }
    }

    pub fn set(&self, key: Key, value: &[u8]) -> io::Result<()> {
        self.backend.store().set(&self.name(key), value)
    }

    /// Removes a key. That only saves space, so a failure is ignored.
    pub fn remove(&self, key: Key) {
        let _ = self.backend.store().remove(&self.name(key));
    }

    pub fn announce(&self) -> io::Result<()> {
        let attempt = Attempt { id: self.id, coordinator: self.me.clone(), job: self.job.clone() };
        let value = codec::encode(&(VERSION, attempt));
        self.announcements().try_for_each(|key| self.set(key, &value))
    }

    /// Withdraws the announcement. A key is blanked first, because some stores cannot remove keys.
    pub fn withdraw(&self) -> io::Result<()> {
        self.announcements().try_for_each(|key| self.set(key, &[0]).map(|()| self.remove(key)))
    }

    /// The attempt that is announced for this job. An announcement that this version cannot decode, or that is another
    /// job's, counts as none, and then this may return before `wait` is over.
    pub fn attempt(&self, wait: Duration) -> io::Result<Option<Attempt>> {
        let mut keys = self.announcements().peekable();
        while let Some(key) = keys.next() {
            let found =
                self.announced(key, if keys.peek().is_some() { Duration::ZERO } else { wait })?;
            if let Some(attempt) = found.filter(|attempt| self.is_ours(attempt)) {
                return Ok(Some(attempt));
            }
        }
        Ok(None)
    }

    /// The attempt of any job that `key` holds.
    pub fn announced(&self, key: Key, wait: Duration) -> io::Result<Option<Attempt>> {
        let bytes = self.get(key, wait)?.filter(|bytes| bytes.len() <= MAX_ATTEMPT_BYTES);
        let attempt = bytes.and_then(|bytes| codec::decode::<(u16, Attempt)>(&bytes).ok());
        Ok(attempt.and_then(|(version, attempt)| (version == VERSION).then_some(attempt)))
    }

    pub fn is_ours(&self, attempt: &Attempt) -> bool {
        self.job.difference(&attempt.job).is_none()
    }

    /// Jobs that differ only in their schedulers' ids share the common key, which ranks with no id need. So each has a
    /// key of its own too.
    pub fn announcements(&self) -> impl Iterator<Item = Key> + use<> {
        let own = self.job.digest_of_ids().filter(|_| self.backend.is_shared());
        own.map(Key::AttemptOf).into_iter().chain([Key::Attempt])
    }

    /// Sends messages to the coordinator, and returns the key of their slot.
    pub fn send_batch(&self, batch: &Batch) -> io::Result<Key> {
        if let Backend::Dialled(client) = &self.backend {
            return client
                .append(self.name(Key::Count), &self.name(Key::Inbox), codec::encode(batch))
                .map(Key::Slot);
        }
        let slot = Key::Slot(self.backend.store().add(&self.name(Key::Count), 1)?);
        self.set(slot, &codec::encode(batch))?;
        Ok(slot)
    }

    /// The same for one message of this rank's own.
    pub fn send(&self, body: Body) -> io::Result<Key> {
        let messages = vec![Message { from: self.nonce, body }];
        self.send_batch(&Batch { sender: self.nonce, messages })
    }

    /// Takes the next place in the start-up tree. Rank 0 has place 0.
    pub fn take_place(&self) -> io::Result<u32> {
        let place = self.backend.store().add(&self.name(Key::Places), 1)?;
        Ok(place.try_into().unwrap_or(u32::MAX))
    }

    /// Where the parent at `place` listens, if it has a port and says so within `wait`.
    pub fn parent(&self, place: u32, wait: Duration) -> io::Result<Option<Location>> {
        let bytes =
            self.get(Key::Parent(place), wait)?.filter(|bytes| bytes.len() <= codec::SHORT_BYTES);
        let location = bytes.and_then(|bytes| codec::decode::<Option<Location>>(&bytes).ok()?);
        Ok(location.filter(Location::is_within_limits))
    }

    /// Tells the coordinator of `other` that this process is rank 0 too, and returns the fault that both report.
    pub fn report_duplicate(&mut self, other: &Attempt) -> Fault {
        let ours = std::mem::replace(&mut self.id, other.id);
        let _ = self.send(Body::DuplicateRankZero(self.me.clone()));
        self.id = ours;
        faults::duplicate(&other.coordinator, &self.me)
    }

    /// How many slots have been taken. They are numbered from 1.
    pub fn count(&self) -> io::Result<i64> {
        self.backend.store().add(&self.name(Key::Count), 0)
    }

    /// Reads and removes the batch in `slot`. The inner error means that it is malformed.
    pub fn take_batch(&self, slot: i64, wait: Duration) -> io::Result<Option<io::Result<Batch>>> {
        self.take(Key::Slot(slot), wait, MAX_BATCH_BYTES)
    }

    /// Reads and removes this rank's reply number `index`.
    pub fn take_reply(
        &self,
        index: u32,
        wait: Duration,
    ) -> io::Result<Option<Reply<StoredPassed>>> {
        self.take(Key::Reply(self.nonce, index), wait, MAX_REPLY_BYTES)?.transpose()
    }

    pub fn result(&self, round: u32, wait: Duration) -> io::Result<Vec<u8>> {
        let result = self.get(Key::Result(round), wait)?;
        let result = result.ok_or_else(|| codec::invalid("a reply with no result"))?;
        codec::check_len("a message", result.len(), MAX_RESULT_BYTES).map(|()| result)
    }

    fn take<T: Decode<()>>(
        &self,
        key: Key,
        wait: Duration,
        max_bytes: usize,
    ) -> io::Result<Option<io::Result<T>>> {
        let bytes = match &self.backend {
            Backend::Dialled(client) => client.take(&self.name(key), wait)?,
            _ => self.get(key, wait)?.inspect(|_| self.remove(key)),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        let checked = codec::check_len("a message", bytes.len(), max_bytes);
        Ok(Some(checked.and_then(|()| codec::decode(&bytes))))
    }

    /// Waits all of `wait` for a value, even on a store that returns early.
    pub fn get(&self, key: Key, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let (key, deadline) = (self.name(key), Deadline::after(wait));
        let mut pause = Backoff::millis(1, 250);
        loop {
            let value = self.backend.store().get(&key, deadline.left())?;
            if value.is_some() || deadline.has_passed() {
                return Ok(value);
            }
            thread::sleep(pause.step().min(deadline.left()));
        }
    }

    pub fn name(&self, key: Key) -> String {
        let rest = match key {
            Key::Attempt => return format!("{}/call", self.prefix),
            Key::AttemptOf(ids) => return format!("{}/call-{ids:x}", self.prefix),
            Key::Started => return format!("{}/started", self.prefix),
            Key::Count => "count".into(),
            Key::Places => "places".into(),
            Key::Parent(place) => format!("parent/{place}"),
            Key::Inbox => INBOX.into(),
            Key::Slot(slot) => format!("{INBOX}/{slot}"),
            Key::Result(round) => format!("result/{round}"),
            Key::Reply(nonce, index) => format!("{}/{index}", hex(&nonce)),
        };
        format!("{}/{}/{rest}", self.prefix, hex(&self.id))
    }
}

impl Backend<'_> {
    pub fn store(&self) -> &dyn Store {
        match self {
            Self::Custom(store) => *store,
            Self::Agent(agent) => agent,
            Self::Folder(folder) => folder,
            Self::Served(server) => server.store(),
            Self::Dialled(client) => client,
        }
    }

    /// Whether the store outlives attempts, so that its announcement may be stale or another coordinator's.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Custom(_) | Self::Agent(_) | Self::Folder(_))
    }

    /// Whether nobody but a participant and the coordinator can read what they tell each other. Rank 0's own server
    /// encrypts, and shows no client another's messages, in which the nonces that name the replies are.
    pub fn is_confidential(&self) -> bool {
        matches!(self, Self::Served(_) | Self::Dialled(_))
    }

    /// The participants that have disconnected since the last call, where that can be known.
    pub fn take_departed(&self) -> Vec<Nonce> {
        match self {
            Self::Served(server) => server.take_departed(),
            _ => Vec::new(),
        }
    }

    /// Sets the missing ranks that `ringway status` shows. Only a store that rank 0 serves can answer that command.
    pub fn set_missing(&self, ranks: Option<String>) {
        if let Self::Served(server) = self {
            server.set_missing(ranks);
        }
    }

    /// Lets requests wait for a slow server until `deadline`. It does nothing for a store with no connection of
    /// ours.
    pub fn set_deadline(&mut self, deadline: Deadline) {
        match self {
            Self::Dialled(client) => client.deadline = deadline,
            Self::Agent(agent) => agent.0.deadline = deadline,
            _ => {}
        }
    }
}
