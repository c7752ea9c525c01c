//! A stream of bytes over one queue pair, by the rules of the [`Ledger`].
//!
//! A small write goes inline, a large one from registered memory goes from where it lies, and the rest
//! is gathered in a staging buffer first. The reader is lent the ring itself.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::sync::Arc;

use bincode::{Decode, Encode};

use super::abi;
use super::adapters::{Adapter, Sizes};
use super::device::Region;
use super::filter::Priority;
use super::ledger::{Ledger, RECEIVE_DEPTH, RING_BYTES, Source};
use super::pair::{MAX_INLINE_BYTES, Name, Pair, Write};
use super::queue::{Report, Seat};
use super::route::Route;
use crate::ring::Gather;
use crate::sys::Mapping;

/// Less than this is copied sooner than a completion comes back.
const LEAST_BORROWED_BYTES: usize = 16 << 10;

/// The fields are dropped in this order: the adapter lets go of the memory before it is unmapped.
pub(super) struct Stream {
    /// `None` after a failure.
    pair: Option<Pair>,
    pub(super) seat: Seat,
    region: Region,
    /// The ring, and then the staging buffer.
    memory: Mapping,
    adapter: Arc<Adapter>,
    sizes: Sizes,
    peer: Option<Address>,
    ledger: Ledger,
    /// How much of the ring the reader has been lent.
    lent: usize,
    /// Whether anything has happened since the last write.
    stirred: bool,
    failure: Option<String>,
    /// Counts it among its rank's links.
    _count: Arc<()>,
}

/// What the other end must know of a stream.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct Address {
    pair: Name,
    ring: u64,
    ring_bytes: u32,
    key: u32,
}

impl Stream {
    pub(super) fn new(
        adapter: Arc<Adapter>,
        port: u8,
        sizes: Sizes,
        _count: Arc<()>,
    ) -> io::Result<(Self, Address)> {
        let memory = Mapping::private(sizes.ring + sizes.staging)?;
        // SAFETY: the mapping outlives the region, and is only read where the ledger says that the
        // peer has finished.
        let region = unsafe { adapter.device.register(memory.addresses(), true) }?;
        let seat = adapter.seat(sizes.queue)?;
        let pair = Pair::new(&seat.queue.completions, port)?;
        (0..RECEIVE_DEPTH).try_for_each(|_| pair.expect(seat.id))?;
        let (ring, ring_bytes) = (memory.addresses().start as u64, sizes.ring as u32);
        let address = Address { pair: pair.name, ring, ring_bytes, key: region.remote_key };
        let stream = Self {
            pair: Some(pair),
            seat,
            region,
            memory,
            adapter,
            sizes,
            peer: None,
            ledger: Ledger::new(sizes.ring, sizes.ring, sizes.staging),
            lent: 0,
            stirred: false,
            failure: None,
            _count,
        };
        Ok((stream, address))
    }

    /// It may block for seconds.
    pub(super) fn connect(
        &mut self,
        route: &Route,
        priority: Priority,
        peer: Address,
    ) -> io::Result<()> {
        if !RING_BYTES.contains(&(peer.ring_bytes as usize)) {
            return Err(io::Error::other(format!("the peer's ring has {} bytes", peer.ring_bytes)));
        }
        self.ledger = Ledger::new(self.sizes.ring, peer.ring_bytes as usize, self.sizes.staging);
        self.peer = Some(peer);
        self.pair.as_ref().map_or(Ok(()), |pair| pair.connect(route, priority, peer.pair))
    }

    /// Copies a prefix of `parts`, and returns its length.
    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: all is copied.
        unsafe { self.write_from(parts, false) }
    }

    /// The same; but with `zero_copy`, long registered parts are sent from where they lie.
    ///
    /// # Safety
    ///
    /// Those must stay unchanged until [`borrowed`](Self::borrowed) no longer covers them, or the stream
    /// has failed or been dropped.
    pub(super) unsafe fn write_from(
        &mut self,
        parts: &[IoSlice<'_>],
        zero_copy: bool,
    ) -> io::Result<usize> {
        // A small message is not kept waiting for news that it does not need.
        if self.ledger.room(Source::Staging) < LEAST_BORROWED_BYTES || self.ledger.borrowed() > 0 {
            self.listen();
        }
        let mut rest = Gather::new(parts);
        while self.failure.is_none() && !rest.is_empty() && self.write_once(&mut rest, zero_copy) {}
        self.stirred = false;
        self.check().map(|()| rest.taken())
    }

    /// Lends the next bytes that have arrived. [`recycle`](Self::recycle) must follow.
    pub(super) fn read(&mut self) -> &[u8] {
        if self.ledger.unread().is_empty() {
            self.listen();
        }
        let unread = self.ledger.unread();
        self.lent = unread.len();
        // SAFETY: the range is within the ring. Its completion has been seen, and the peer has no credit
        // to write there again until `recycle`, which ends the borrow.
        unsafe { self.memory.bytes(unread) }
    }

    /// Gives the peer the room of what was lent.
    pub(super) fn recycle(&mut self) {
        self.ledger.consume(std::mem::take(&mut self.lent));
        self.refund();
    }

    /// Gets ready to sleep, and returns whether there is something to do instead.
    pub(super) fn arm(&mut self, has_output: bool) -> bool {
        let armed = self.seat.arm();
        self.fail_on(armed);
        self.has_input() || self.failure.is_some() || (has_output && self.stirred)
    }

    pub(super) fn has_input(&mut self) -> bool {
        if self.ledger.unread().is_empty() {
            self.listen();
        }
        !self.ledger.unread().is_empty()
    }

    pub(super) fn is_active(&self, port: u8) -> bool {
        self.adapter.device.port(port).is_some_and(|port| port.state >= abi::PORT_ACTIVE)
    }

    /// See [`Ledger::borrowed`].
    pub(super) fn borrowed(&self) -> usize {
        self.ledger.borrowed()
    }

    /// Whether the adapter has finished with every write that it was to report.
    pub(super) fn poll_settled(&mut self) -> io::Result<bool> {
        self.listen();
        self.check().map(|()| self.ledger.is_settled())
    }

    pub(super) fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |why| Err(io::Error::other(why.clone())))
    }

    /// Stops the adapter. What has arrived can still be read.
    pub(super) fn fail(&mut self, why: String) {
        self.pair = None;
        self.failure.get_or_insert(why);
    }

    /// Posts one write if there is room, and returns whether there was.
    fn write_once(&mut self, rest: &mut Gather<'_>, zero_copy: bool) -> bool {
        let (mut copied, mut borrowed) = (0, None);
        for piece in rest.pieces() {
            let found = (zero_copy && piece.len() >= LEAST_BORROWED_BYTES)
                .then(|| self.adapter.registered(piece));
            match found.flatten().filter(|(run, _)| run.len() >= LEAST_BORROWED_BYTES) {
                Some((run, key)) => {
                    (copied, borrowed) = (copied + run.start, Some((&piece[run], key)));
                    break;
                }
                None => copied += piece.len(),
            }
        }
        let inline_bytes = self.pair.as_ref().map_or(0, |pair| pair.inline_bytes);
        let (source, wanted) = match borrowed {
            Some((run, _)) if copied == 0 => (Source::Caller, run.len()),
            _ if copied <= inline_bytes => (Source::Inline, copied),
            _ => (Source::Staging, copied),
        };
        let (len, mut small) = (wanted.min(self.ledger.room(source)), [0; MAX_INLINE_BYTES]);
        let (from, key) = match (source, borrowed) {
            _ if len == 0 => return false,
            (Source::Caller, Some((run, key))) => {
                rest.skip(len);
                (run.as_ptr(), Some(key))
            }
            (Source::Inline, _) => {
                rest.copy_to(&mut small[..len]);
                (small.as_ptr(), None)
            }
            _ => {
                let start = self.sizes.ring + self.ledger.staging_offset();
                // SAFETY: the range is within the staging buffer, and the adapter has finished with it.
                let staged = unsafe { self.memory.bytes_mut(start..start + len) };
                rest.copy_to(staged);
                (staged.as_ptr(), Some(self.region.local_key))
            }
        };
        // SAFETY: inline bytes are in `small`, and the caller of `write_from` vouches for its own.
        unsafe { self.post(source, from, len, key) };
        true
    }

    /// # Safety
    ///
    /// As for [`Pair::write`].
    unsafe fn post(&mut self, source: Source, from: *const u8, len: usize, local_key: Option<u32>) {
        let (Some(pair), Some(peer)) = (&self.pair, &self.peer) else { return };
        let entry = self.ledger.post(source, len);
        let write = Write {
            id: self.seat.id,
            from,
            len,
            local_key,
            to: peer.ring.wrapping_add(entry.ring_offset as u64),
            remote_key: peer.key,
            immediate: entry.immediate,
            signalled: entry.signalled,
        };
        // SAFETY: the caller vouches for the bytes.
        let posted = unsafe { pair.write(write) };
        self.fail_on(posted);
    }

    fn refund(&mut self) {
        if self.ledger.should_refund() {
            // SAFETY: it has no bytes.
            unsafe { self.post(Source::Inline, std::ptr::null(), 0, None) };
        }
    }

    /// Takes the news from the completion queue.
    fn listen(&mut self) {
        let Report { news, failure } = match self.seat.poll() {
            Ok(report) if report == Report::default() => return,
            Ok(report) => report,
            Err(error) => return self.fail(error.to_string()),
        };
        self.stirred = true;
        if let Err(rule) = self.ledger.hear(news) {
            self.fail(rule.into());
        }
        if let Some(status) = failure {
            let words = self.adapter.device.explain(status);
            self.fail(format!("the adapter reports \"{words}\" (status {status})"));
        }
        let expect = |pair: &Pair| (0..news.writes).try_for_each(|_| pair.expect(self.seat.id));
        let posted = self.pair.as_ref().map_or(Ok(()), expect);
        self.fail_on(posted);
        self.refund();
    }

    fn fail_on(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.fail(format!("the adapter refused a request: {error}"));
        }
    }
}
