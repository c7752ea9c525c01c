//! One stream on each rail, as one `Connection`.
//!
//! The bytes are dealt to the rails in turn, in stripes of a fixed length, so each end knows a byte's rail from its
//! offset alone. That needs no header, which would come between a registered buffer and the adapter. It suits rails
//! of one speed, and a link has no others.
//!
//! The TCP socket over which the streams were set up stays open, and carries nothing. An adapter does not tell a rank
//! that only receives that its peer has died, but the peer's kernel closes that socket.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::adapter::Adapter;
use super::budget::Claim;
use super::credits::Input;
use super::route::Route;
use super::stream::{Request, Stream};
use super::sysfs::Carrier;
use crate::connection::{
    Batching, ByteStream, Medium, PathInfo, RailTraffic, Readiness, Registry, RemoteKeys,
    RemoteMemory,
};
use crate::ring::{Gather, PeerSocket, place};
use crate::sys::Interest;

/// It fits in the smallest staging buffer, so the writer goes on to the next rail without waiting for this one.
const STRIPE_BYTES: u64 = 128 << 10;
/// The token of the socket. That of a completion queue is its rail's number.
const SOCKET: u8 = u8::MAX;

pub struct VerbsConnection {
    rails: Vec<Rail>,
    traffic: Vec<RailTraffic>,
    socket: PeerSocket,
    path: String,
    /// The offsets of the next byte to write, and of the next to read.
    sent: u64,
    received: u64,
    /// How many bytes the last read returned.
    lent: usize,
    _link: Claim,
}

struct Rail {
    stream: Stream,
    port: u8,
    carrier: Option<Carrier>,
}

/// The adapter of each rail.
struct RailAdapters(Vec<Arc<Adapter>>);

impl VerbsConnection {
    /// Both ends must list the rails in the same order.
    pub(super) fn new(rails: Vec<(Stream, Route)>, socket: PeerSocket, _link: Claim) -> Self {
        let paths = Vec::from_iter(rails.iter().map(|(_, route)| route.to_string()));
        let rail = |(stream, Route { near, .. })| Rail {
            stream,
            port: near.port,
            carrier: Carrier::under(&near),
        };
        Self {
            rails: rails.into_iter().map(rail).collect(),
            path: paths.join(" and "),
            traffic: paths.into_iter().map(|path| RailTraffic::idle(path, Medium::Verbs)).collect(),
            socket,
            sent: 0,
            received: 0,
            lent: 0,
            _link,
        }
    }

    /// The rail of the byte at `offset`, and how many bytes in a row that rail has from there on.
    fn stripe(&self, offset: u64) -> (usize, usize) {
        match self.rails.len() as u64 {
            1 => (0, u32::MAX as usize / 2),
            rails => (
                (offset / STRIPE_BYTES % rails) as usize,
                (STRIPE_BYTES - offset % STRIPE_BYTES) as usize,
            ),
        }
    }

    /// # Safety
    ///
    /// If `may_borrow`, as for [`ByteStream::write_zero_copy`].
    unsafe fn write_parts(
        &mut self,
        parts: &[IoSlice<'_>],
        may_borrow: bool,
        to: Option<RemoteMemory>,
    ) -> io::Result<usize> {
        for Rail { stream, .. } in &mut self.rails {
            if stream.borrowed_from().is_some() {
                stream.poll();
            }
        }
        let mut rest = Gather::new(parts);
        while !rest.is_empty() {
            let (rail, limit) = self.stripe(self.sent);
            let direct = to.map(|to| (to.address.wrapping_add(rest.taken() as u64), to.keys[rail]));
            let request = Request { limit, borrow_from: may_borrow.then_some(self.sent), direct };
            // SAFETY: the caller has promised the same.
            let len = unsafe { self.rails[rail].stream.write(&mut rest, request) } as u64;
            if len == 0 {
                break;
            }
            self.sent += len;
            self.traffic[rail].sent += len;
        }
        self.rails.iter_mut().for_each(|rail| rail.stream.progressed = false);
        // If some bytes were posted before a failure, the next write or read reports that.
        if rest.taken() > 0 { Ok(rest.taken()) } else { self.check().map(|()| 0) }
    }

    fn check(&self) -> io::Result<()> {
        self.rails.iter().try_for_each(|rail| rail.stream.check())
    }
}

impl ByteStream for VerbsConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: all is copied.
        unsafe { self.write_parts(parts, false, None) }
    }

    unsafe fn write_zero_copy(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: the caller has promised the same.
        unsafe { self.write_parts(parts, true, None) }
    }

    unsafe fn write_direct(&mut self, bytes: &[u8], to: RemoteMemory) -> io::Result<usize> {
        // SAFETY: the caller has promised the same.
        unsafe { self.write_parts(&[IoSlice::new(bytes)], true, Some(to)) }
    }

    fn registry(&self) -> Option<Box<dyn Registry>> {
        let adapters = self.rails.iter().map(|rail| Arc::clone(&rail.stream.adapter));
        Some(Box::new(RailAdapters(adapters.collect())))
    }

    fn revoke(&mut self) {
        for Rail { stream, .. } in &mut self.rails {
            stream.poll();
            stream.fail("it was stopped, so that it cannot write to a failed call's buffer".into());
        }
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let (rail, limit) = self.stripe(self.received);
        let Some(input) = self.rails[rail].stream.input() else {
            // A stream also fails when the peer has gone, so report a closed socket first: it is the real cause.
            if self.check().is_err() {
                self.socket.drain();
            }
            return self.socket.check().and(self.check()).map(|()| (0, &[][..]));
        };
        let stream = &self.rails[rail].stream;
        let (placed, rest) = match input {
            Input::Ring(_) => place(stream.lend(limit), direct),
            // The reader no longer wants these bytes, so any others may stand for them.
            Input::Direct(len) if direct.is_empty() => {
                (0, &spare[..len.min(limit).min(spare.len())])
            }
            Input::Direct(len) => {
                let len = len.min(limit).min(direct.len());
                if stream
                    .adapter
                    .registered(&direct[..len])
                    .is_none_or(|part| part.range != (0..len))
                {
                    return Err(io::Error::other(
                        "the peer wrote to a buffer that it was not offered",
                    ));
                }
                (len, &[][..])
            }
        };
        self.lent = placed + rest.len();
        Ok((placed, rest))
    }

    fn recycle(&mut self) {
        let (rail, len) = (self.stripe(self.received).0, std::mem::take(&mut self.lent));
        self.rails[rail].stream.consume(len);
        self.received += len as u64;
        self.traffic[rail].received += len as u64;
    }

    fn abort(&mut self) {
        self.socket.stream.reset_on_close();
    }

    fn borrowed(&self) -> usize {
        let oldest = self.rails.iter().filter_map(|rail| rail.stream.borrowed_from()).min();
        oldest.map_or(0, |offset| (self.sent - offset) as usize)
    }
}

impl Registry for RailAdapters {
    fn is_empty(&self) -> bool {
        self.0.iter().any(|adapter| adapter.buffers.read().is_empty())
    }

    fn find(&self, bytes: &[u8]) -> Option<(Range<usize>, RemoteKeys)> {
        let (range, mut keys) = (self.0[0].registered(bytes)?.range, RemoteKeys::default());
        for (adapter, key) in self.0.iter().zip(&mut keys) {
            *key = adapter.registered(bytes).filter(|part| part.range == range)?.remote_key;
        }
        Some((range, keys))
    }
}

impl Batching for VerbsConnection {}

impl Readiness for VerbsConnection {
    fn watch(&self, _: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        for (token, rail) in (0..).zip(&self.rails) {
            add(token, rail.stream.slot.queue.completions.as_fd(), Interest::READ);
        }
        add(SOCKET, self.socket.stream.as_fd(), Interest::READ);
    }

    fn arm(&mut self, has_output: bool) -> bool {
        self.rails.iter_mut().for_each(|rail| rail.stream.arm());
        let next = self.stripe(self.received).0;
        self.rails[next].stream.input().is_some()
            || self.check().is_err()
            || (has_output && self.rails.iter().any(|rail| rail.stream.progressed))
    }

    fn woken(&mut self, token: u8) {
        match self.rails.get(usize::from(token)) {
            Some(rail) => rail.stream.slot.woken(),
            None => self.socket.drain(),
        }
    }
}

impl PathInfo for VerbsConnection {
    fn is_port_down(&self) -> bool {
        self.rails.iter().any(|Rail { stream, port, carrier }| {
            carrier.as_ref().is_some_and(Carrier::is_lost) || !stream.is_active(*port)
        })
    }

    fn medium(&self) -> Medium {
        Medium::Verbs
    }

    fn path(&self) -> &str {
        &self.path
    }

    fn rails(&self) -> &[RailTraffic] {
        &self.traffic
    }
}
