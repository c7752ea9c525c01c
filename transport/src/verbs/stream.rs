//! A stream of bytes over one queue pair, with flow control by [`Credits`].
//!
//! A small write is sent inline, a large one from registered memory is sent without a copy, and any other is copied
//! to a staging buffer first. The reader borrows the ring's own bytes, unless they were written straight to their place.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bincode::{Decode, Encode};

use super::abi;
use super::adapter::{Adapter, RegisteredPart};
use super::budget::{Claim, Sizes};
use super::credits::{Credits, Destination, Input, RECEIVE_DEPTH, RING_BYTES, Source};
use super::device::Region;
use super::filter::Tuning;
use super::queue_pair::{MAX_INLINE_BYTES, QueuePair, QueuePairId, Write};
use super::route::{End, Route};
use super::shared_queue::{Report, Slot};
use crate::ring::Gather;
use crate::sys::Mapping;

/// Copying fewer bytes than this is quicker than waiting for a completion.
const LEAST_BORROWED_BYTES: usize = 16 << 10;

/// The fields are dropped in this order: the adapter lets go of the memory before it is unmapped.
pub(super) struct Stream {
    /// `None` after a failure.
    pair: Option<QueuePair>,
    pub(super) slot: Slot,
    region: Region,
    /// The ring, and then the staging buffer.
    memory: Mapping,
    pub(super) adapter: Arc<Adapter>,
    sizes: Sizes,
    peer: Option<Address>,
    credits: Credits,
    report: Report,
    /// Whether any completion has arrived since the connection's last write.
    pub(super) progressed: bool,
    failure: Option<String>,
    _locked: Claim,
}

/// How to write some bytes.
#[derive(Clone, Copy)]
pub(super) struct Request {
    /// The most bytes to take.
    pub(super) limit: usize,
    /// If the adapter may read registered bytes where they lie, the offset of the first in the connection's stream.
    pub(super) borrow_from: Option<u64>,
    /// The address and the key of their place in the peer's memory, unless that is its ring.
    pub(super) direct: Option<(u64, u32)>,
}

/// What the other end must know of a stream.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct Address {
    pair: QueuePairId,
    ring: u64,
    ring_bytes: u32,
    key: u32,
}

impl Address {
    /// The length of its ring, unless no ring may have that length.
    pub(super) fn ring_bytes(&self) -> io::Result<usize> {
        let bytes = self.ring_bytes as usize;
        let refusal = || io::Error::other(format!("the peer's ring has {bytes} bytes"));
        RING_BYTES.contains(&bytes).then_some(bytes).ok_or_else(refusal)
    }
}

impl Stream {
    pub(super) fn new(
        adapter: Arc<Adapter>,
        end: &End,
        sizes: Sizes,
        _locked: Claim,
    ) -> io::Result<(Self, Address)> {
        let memory = Mapping::private(sizes.ring + sizes.staging)?;
        // SAFETY: the mapping outlives the region, and is read only where the credits say that the peer has
        // finished.
        let region = unsafe { adapter.device.register(memory.addresses()) }?;
        let slot = adapter.slot()?;
        let pair = QueuePair::new(&slot.queue.completions, end)?;
        (0..RECEIVE_DEPTH).try_for_each(|_| pair.post_receive(slot.id))?;
        let (ring, ring_bytes) = (memory.addresses().start as u64, sizes.ring as u32);
        let address = Address { pair: pair.id, ring, ring_bytes, key: region.remote_key };
        let stream = Self {
            pair: Some(pair),
            slot,
            region,
            memory,
            adapter,
            sizes,
            peer: None,
            credits: Credits::new(sizes.ring, sizes.ring, sizes.staging),
            report: Report::new(),
            progressed: false,
            failure: None,
            _locked,
        };
        Ok((stream, address))
    }

    /// Connects the stream to `peer`. It may block for seconds.
    pub(super) fn connect(
        &mut self,
        route: &Route,
        tuning: Tuning,
        peer: Address,
    ) -> io::Result<()> {
        self.credits = Credits::new(self.sizes.ring, peer.ring_bytes()?, self.sizes.staging);
        self.peer = Some(peer);
        self.pair.as_ref().map_or(Ok(()), |pair| pair.connect(route, tuning, peer.pair))
    }

    /// Posts one write of a prefix of `rest`, and returns its length: 0 if there is no room, or the stream has failed.
    ///
    /// # Safety
    ///
    /// If the request lets the adapter borrow, the registered bytes that are taken must stay unchanged until
    /// [`borrowed_from`](Self::borrowed_from) has passed them, or the stream has failed or been dropped.
    pub(super) unsafe fn write(&mut self, rest: &mut Gather<'_>, request: Request) -> usize {
        let (mut copied, mut borrowed) = (0, None);
        for piece in rest.pieces() {
            let found = (request.borrow_from.is_some() && piece.len() >= LEAST_BORROWED_BYTES)
                .then(|| self.adapter.registered(piece));
            match found.flatten().filter(|part| part.range.len() >= LEAST_BORROWED_BYTES) {
                Some(RegisteredPart { range, local_key, .. }) => {
                    (copied, borrowed) = (copied + range.start, Some((&piece[range], local_key)));
                    break;
                }
                None => copied += piece.len(),
            }
        }
        let (source, wanted) = match borrowed.zip(request.borrow_from) {
            Some(((run, _), offset)) if copied == 0 => (Source::Caller(offset), run.len()),
            _ if copied <= self.inline_bytes() => (Source::Inline, copied),
            _ => (Source::Staging, copied),
        };
        let to = request.direct.map_or(Destination::Ring, |_| Destination::Direct);
        let wanted = wanted.min(request.limit);
        // Poll for completions only if the write may need them, so that a small message is not delayed.
        if self.credits.room(source, to) < wanted {
            self.poll();
        }
        let (len, mut small) = (wanted.min(self.credits.room(source, to)), [0; MAX_INLINE_BYTES]);
        let (from, key) = match (source, borrowed) {
            _ if len == 0 || self.failure.is_some() => return 0,
            (Source::Caller(_), Some((run, key))) => {
                rest.skip(len);
                (run.as_ptr(), Some(key))
            }
            (Source::Inline, _) => {
                rest.copy_to(&mut small[..len]);
                (small.as_ptr(), None)
            }
            _ => {
                let start = self.sizes.ring + self.credits.staging_offset();
                // SAFETY: the range is within the staging buffer, and the adapter has finished with it.
                let staged = unsafe { self.memory.bytes_mut(start..start + len) };
                rest.copy_to(staged);
                (staged.as_ptr(), Some(self.region.local_key))
            }
        };
        // SAFETY: inline bytes are in `small`, and the caller vouches for its own.
        unsafe { self.post((source, from, key), len, request.direct, false) };
        len
    }

    /// Posts an empty write. With `signal`, the stream is [settled](Self::poll_settled) only once all that it has
    /// written has arrived.
    pub(super) fn write_empty(&mut self, signal: bool) {
        // SAFETY: it has no bytes.
        unsafe { self.post((Source::Inline, std::ptr::null(), None), 0, None, signal) };
    }

    /// The longest write that is sent inline.
    pub(super) fn inline_bytes(&self) -> usize {
        self.pair.as_ref().map_or(0, |pair| pair.inline_bytes)
    }

    /// What there is to read. Call [`consume`](Self::consume) once some of it has been.
    pub(super) fn input(&mut self) -> Option<Input> {
        self.credits.input().or_else(|| {
            self.poll();
            self.credits.input()
        })
    }

    /// Lends up to `limit` bytes of the input, if that lies in the ring.
    pub(super) fn lend(&self, limit: usize) -> &[u8] {
        let Some(Input::Ring(Range { start, end })) = self.credits.input() else { return &[] };
        // SAFETY: the range is within the ring. Its completion has been seen, and the peer has no credit
        // to write there again until `consume`, which ends the borrow.
        unsafe { self.memory.bytes(start..end.min(start.saturating_add(limit))) }
    }

    /// Passes over `len` bytes of the input, so that the peer can reuse their room.
    pub(super) fn consume(&mut self, len: usize) {
        self.credits.consume(len);
        self.refund();
    }

    /// Gets ready to sleep, and then polls once more.
    pub(super) fn arm(&mut self) {
        let armed = self.slot.arm();
        self.fail_on(armed);
        self.poll();
    }

    pub(super) fn is_active(&self, port: u8) -> bool {
        self.adapter.device.port(port).is_some_and(|port| port.state >= abi::PORT_ACTIVE)
    }

    /// See [`Credits::borrowed_from`].
    pub(super) fn borrowed_from(&self) -> Option<u64> {
        self.credits.borrowed_from()
    }

    /// Polls, and returns whether every signalled write has completed.
    pub(super) fn poll_settled(&mut self) -> io::Result<bool> {
        self.poll();
        self.check().map(|()| self.credits.is_settled())
    }

    pub(super) fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |why| Err(io::Error::other(why.clone())))
    }

    /// Destroys the queue pair, which stops the adapter. What has arrived can still be read.
    pub(super) fn fail(&mut self, why: String) {
        self.pair = None;
        self.failure.get_or_insert(why);
    }

    /// Polls the completion queue, and applies what it reports for this stream.
    pub(super) fn poll(&mut self) {
        match self.slot.poll(&mut self.report) {
            Ok(false) => return,
            Ok(true) => self.progressed = true,
            Err(error) => return self.fail(error.to_string()),
        }
        // No write is read after one that has been refused.
        let arrivals = &self.report.arrivals
            [..if self.pair.is_some() { self.report.arrivals.len() } else { 0 }];
        if let Err(rule) = arrivals.iter().try_for_each(|&arrival| self.credits.arrive(arrival)) {
            self.fail(rule.into());
        }
        self.credits.complete(self.report.completions);
        if let Some(status) = self.report.failure {
            let words = self.adapter.device.explain(status);
            self.fail(format!("the adapter reports \"{words}\" (status {status})"));
        }
        let repost = |pair: &QueuePair| {
            self.report.arrivals.iter().try_for_each(|_| pair.post_receive(self.slot.id))
        };
        let posted = self.pair.as_ref().map_or(Ok(()), repost);
        self.fail_on(posted);
        self.refund();
    }

    /// # Safety
    ///
    /// As for [`QueuePair::write`].
    unsafe fn post(
        &mut self,
        (source, from, local_key): (Source, *const u8, Option<u32>),
        len: usize,
        direct: Option<(u64, u32)>,
        signal: bool,
    ) {
        let (Some(pair), Some(peer)) = (&self.pair, &self.peer) else { return };
        let destination = direct.map_or(Destination::Ring, |_| Destination::Direct);
        let entry = self.credits.post(source, destination, len, signal);
        let (to, remote_key) =
            direct.unwrap_or((peer.ring.wrapping_add(entry.ring_offset as u64), peer.key));
        let write = Write {
            id: self.slot.id,
            from,
            len,
            local_key,
            to,
            remote_key,
            immediate: entry.immediate,
            signalled: entry.signalled,
        };
        // SAFETY: the caller vouches for the bytes.
        let posted = unsafe { pair.write(write) };
        self.fail_on(posted);
    }

    fn refund(&mut self) {
        if self.credits.should_refund() {
            self.write_empty(false);
        }
    }

    fn fail_on(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.fail(format!("the adapter refused a request: {error}"));
        }
    }
}
