//! A stream as a wire.
//!
//! The TCP connection that it was set up over stays open, and carries nothing. An adapter tells a rank that
//! only receives nothing of its peer's end, but the kernel closes that connection.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ringway_base::clock;

use super::route::{End, Route};
use super::stream::Stream;
use super::survey::Carrier;
use crate::connection::{
    Medium, {Batching, ByteStream, PathInfo, Readiness},
};
use crate::ring::{Lifeline, place};
use crate::sys::{Interest, PollSet};

/// How long the adapter has to finish with a failed call's buffer, before it is stopped and the link lost.
const RECALL_PATIENCE: Duration = Duration::from_secs(2);
const COMPLETIONS: u8 = 0;
const LIFELINE: u8 = 1;

pub struct VerbsConnection {
    stream: Stream,
    lifeline: Lifeline,
    route: Route,
    path: String,
    carrier: Option<Carrier>,
}

impl VerbsConnection {
    pub(super) fn new(stream: Stream, lifeline: Lifeline, route: Route) -> Self {
        let carrier = Carrier::under(&route.near);
        Self { stream, lifeline, path: route.to_string(), route, carrier }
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
        // Writes fail when the peer has gone, and then that is the cause.
        if self.stream.check().is_err() {
            self.lifeline.drain();
        }
        self.lifeline.check().and(self.stream.check()).map(|()| (0, &[][..]))
    }

    fn recycle(&mut self) {
        self.stream.recycle();
    }

    fn borrowed(&self) -> usize {
        self.stream.borrowed()
    }

    fn recall(&mut self) {
        let (deadline, mut poll_set) = (clock::now() + RECALL_PATIENCE, PollSet::default());
        self.watch(false, &mut |token, descriptor, interest| {
            poll_set.add(token, descriptor, interest)
        });
        loop {
            let armed = self.stream.seat.arm();
            if self.stream.poll_settled().is_err() || self.stream.borrowed() == 0 {
                return;
            }
            let left = clock::until(deadline);
            if left.is_zero() || armed.is_err() || self.lifeline.check().is_err() {
                return self
                    .stream
                    .fail("the adapter could not finish sending a failed call's data".into());
            }
            poll_set.wait(Some(left));
            poll_set.ready().for_each(|token| self.woken(token));
        }
    }
}

impl Batching for VerbsConnection {}

impl Readiness for VerbsConnection {
    fn watch(&self, _: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        add(COMPLETIONS, self.stream.seat.as_fd(), Interest::READ);
        add(LIFELINE, self.lifeline.as_fd(), Interest::READ);
    }

    fn arm(&mut self, has_output: bool) -> bool {
        self.stream.arm(has_output)
    }

    fn woken(&mut self, token: u8) {
        match token {
            COMPLETIONS => self.stream.seat.woken(),
            _ => self.lifeline.drain(),
        }
    }
}

impl PathInfo for VerbsConnection {
    fn outage(&self) -> Option<String> {
        let End { device, port, .. } = &self.route.near;
        let down =
            self.carrier.as_ref().is_some_and(Carrier::is_lost) || !self.stream.is_active(*port);
        down.then(|| format!("port {device}:{port} is down"))
    }

    fn medium(&self) -> Medium {
        Medium::Verbs
    }

    fn path(&self) -> &str {
        &self.path
    }
}
