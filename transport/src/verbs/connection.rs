//! A verbs stream as a `Connection`.
//!
//! The TCP socket over which the stream was set up stays open, and carries nothing. An adapter does not tell a rank
//! that only receives that its peer has died, but the peer's kernel closes that socket.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

use super::route::Route;
use super::stream::Stream;
use super::survey::Carrier;
use crate::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};
use crate::ring::{PeerSocket, place};
use crate::sys::Interest;

const COMPLETIONS: u8 = 0;
const SOCKET: u8 = 1;

pub struct VerbsConnection {
    stream: Stream,
    socket: PeerSocket,
    port: u8,
    path: String,
    carrier: Option<Carrier>,
}

impl VerbsConnection {
    pub(super) fn new(stream: Stream, socket: PeerSocket, route: Route) -> Self {
        let carrier = Carrier::under(&route.near);
        Self { stream, socket, path: route.to_string(), port: route.near.port, carrier }
    }
}

impl ByteStream for VerbsConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.stream.write(parts)
    }

    #[allow(unsafe_code)]
    unsafe fn write_zero_copy(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: the caller has promised the same.
        unsafe { self.stream.write_from(parts, true) }
    }

    fn read<'a>(&'a mut self, direct: &mut [u8], _: &'a mut [u8]) -> io::Result<(usize, &'a [u8])> {
        if self.stream.has_input() {
            return Ok(place(self.stream.read(), direct));
        }
        // The stream also fails when the peer has gone, so report a closed socket first: it is the real cause.
        if self.stream.check().is_err() {
            self.socket.drain();
        }
        self.socket.check().and(self.stream.check()).map(|()| (0, &[][..]))
    }

    fn recycle(&mut self) {
        self.stream.recycle();
    }

    fn abort(&mut self) {
        self.socket.stream.reset_on_close();
    }

    fn borrowed(&self) -> usize {
        self.stream.borrowed()
    }
}

impl Batching for VerbsConnection {}

impl Readiness for VerbsConnection {
    fn watch(&self, _: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        add(COMPLETIONS, self.stream.slot.queue.completions.as_fd(), Interest::READ);
        add(SOCKET, self.socket.stream.as_fd(), Interest::READ);
    }

    fn arm(&mut self, has_output: bool) -> bool {
        self.stream.arm(has_output)
    }

    fn woken(&mut self, token: u8) {
        match token {
            COMPLETIONS => self.stream.slot.woken(),
            _ => self.socket.drain(),
        }
    }
}

impl PathInfo for VerbsConnection {
    fn is_port_down(&self) -> bool {
        self.carrier.as_ref().is_some_and(Carrier::is_lost) || !self.stream.is_active(self.port)
    }

    fn medium(&self) -> Medium {
        Medium::Verbs
    }

    fn path(&self) -> &str {
        &self.path
    }
}
