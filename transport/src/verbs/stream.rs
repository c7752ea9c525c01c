//! A stream of bytes over one queue pair, with flow control by [`Credits`].
//!
//! A small write is sent inline, a large one from registered memory is sent without a copy, and any other is copied
//! to a staging buffer first. The reader borrows the ring's own bytes.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::sync::Arc;

use bincode::{Decode, Encode};

use super::abi;
use super::adapter::{Adapter, Sizes};
use super::credits::{Credits, RECEIVE_DEPTH, RING_BYTES, Source};
use super::device::Region;
use super::filter::Priority;
use super::queue_pair::{MAX_INLINE_BYTES, QueuePair, QueuePairId, Write};
use super::route::Route;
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
    adapter: Arc<Adapter>,
    sizes: Sizes,
    peer: Option<Address>,
    credits: Credits,
    /// How much of the ring the reader has been lent.
    lent: usize,
    /// Whether any completion has arrived since the last write.
    progressed: bool,
    failure: Option<String>,
    /// Counts this stream among its rank's links.
    _count: Arc<()>,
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
        port: u8,
        sizes: Sizes,
        _count: Arc<()>,
    ) -> io::Result<(Self, Address)> {
        let memory = Mapping::private(sizes.ring + sizes.staging)?;
        // SAFETY: the mapping outlives the region, and is read only where the credits say that the peer has
        // finished.
        let region = unsafe { adapter.device.register(memory.addresses(), true) }?;
        let slot = adapter.slot(sizes.queue)?;
        let pair = QueuePair::new(&slot.queue.completions, port)?;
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
            lent: 0,
            progressed: false,
            failure: None,
            _count,
        };
        Ok((stream, address))
    }

    /// Connects the stream to `peer`. It may block for seconds.
    pub(super) fn connect(
        &mut self,
        route: &Route,
        priority: Priority,
        peer: Address,
    ) -> io::Result<()> {
        self.credits = Credits::new(self.sizes.ring, peer.ring_bytes()?, self.sizes.staging);
        self.peer = Some(peer);
        self.pair.as_ref().map_or(Ok(()), |pair| pair.connect(route, priority, peer.pair))
    }

    /// Copies a prefix of `parts`, and returns its length.
    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: all is copied.
        unsafe { self.write_from(parts, false) }
    }

    /// Like [`write`](Self::write), but with `zero_copy` the adapter reads long registered parts in place.
    ///
    /// # Safety
    ///
    /// Those parts must stay unchanged until [`borrowed`](Self::borrowed) no longer covers them, or the stream has
    /// failed or been dropped.
    pub(super) unsafe fn write_from(
        &mut self,
        parts: &[IoSlice<'_>],
        zero_copy: bool,
    ) -> io::Result<usize> {
        // Poll for completions only if the write may need them, so that a small message is not delayed.
        if self.credits.room(Source::Staging) < LEAST_BORROWED_BYTES || self.credits.borrowed() > 0
        {
            self.poll();
        }
        let mut rest = Gather::new(parts);
        while self.failure.is_none() && !rest.is_empty() && self.write_once(&mut rest, zero_copy) {}
        self.progressed = false;
        // If some bytes were posted before a failure, the next write or read reports that.
        if rest.taken() > 0 { Ok(rest.taken()) } else { self.check().map(|()| 0) }
    }

    /// Lends the bytes that [`has_input`](Self::has_input) found. Call [`recycle`](Self::recycle) next.
    pub(super) fn read(&mut self) -> &[u8] {
        let unread = self.credits.unread();
        self.lent = unread.len();
        // SAFETY: the range is within the ring. Its completion has been seen, and the peer has no credit
        // to write there again until `recycle`, which ends the borrow.
        unsafe { self.memory.bytes(unread) }
    }

    /// Releases the bytes that were lent, so that the peer can reuse their room.
    pub(super) fn recycle(&mut self) {
        self.credits.consume(std::mem::take(&mut self.lent));
        self.refund();
    }

    /// Gets ready to sleep, and returns whether there is something to do instead.
    pub(super) fn arm(&mut self, has_output: bool) -> bool {
        let armed = self.slot.arm();
        self.fail_on(armed);
        self.has_input() || self.failure.is_some() || (has_output && self.progressed)
    }

    pub(super) fn has_input(&mut self) -> bool {
        if self.credits.unread().is_empty() {
            self.poll();
        }
        !self.credits.unread().is_empty()
    }

    pub(super) fn is_active(&self, port: u8) -> bool {
        self.adapter.device.port(port).is_some_and(|port| port.state >= abi::PORT_ACTIVE)
    }

    /// See [`Credits::borrowed`].
    pub(super) fn borrowed(&self) -> usize {
        self.credits.borrowed()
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
    fn fail(&mut self, why: String) {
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
        let (len, mut small) = (wanted.min(self.credits.room(source)), [0; MAX_INLINE_BYTES]);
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
                let start = self.sizes.ring + self.credits.staging_offset();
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
    /// As for [`QueuePair::write`].
    unsafe fn post(&mut self, source: Source, from: *const u8, len: usize, local_key: Option<u32>) {
        let (Some(pair), Some(peer)) = (&self.pair, &self.peer) else { return };
        let entry = self.credits.post(source, len);
        let write = Write {
            id: self.slot.id,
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
        if self.credits.should_refund() {
            // SAFETY: it has no bytes.
            unsafe { self.post(Source::Inline, std::ptr::null(), 0, None) };
        }
    }

    /// Polls the completion queue, and applies what it reports for this stream.
    fn poll(&mut self) {
        let Report { progress, failure } = match self.slot.poll() {
            Ok(report) if report == Report::default() => return,
            Ok(report) => report,
            Err(error) => return self.fail(error.to_string()),
        };
        self.progressed = true;
        if let Err(rule) = self.credits.update(progress) {
            self.fail(rule.into());
        }
        if let Some(status) = failure {
            let words = self.adapter.device.explain(status);
            self.fail(format!("the adapter reports \"{words}\" (status {status})"));
        }
        let repost = |pair: &QueuePair| {
            (0..progress.writes).try_for_each(|_| pair.post_receive(self.slot.id))
        };
        let posted = self.pair.as_ref().map_or(Ok(()), repost);
        self.fail_on(posted);
        self.refund();
    }

    fn fail_on(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.fail(format!("the adapter refused a request: {error}"));
        }
    }
}
