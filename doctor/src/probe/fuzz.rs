//! Both ends of a timing, against a peer whose bytes come from a fuzz target.

use std::io::{self, IoSlice, Read};
use std::time::Duration;

use ringway_base::{clock, codec};
use ringway_transport::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};

use super::{LONGEST, Request, Test, timing};
use crate::evidence::Timing;

/// The timing that a sender gets, if the receiver writes `bytes`.
pub fn send(bytes: &[u8]) -> io::Result<Timing> {
    timing::run_sender(&mut Script(bytes), clock::now() + LONGEST)
}

/// Serves `request` for a sender that then writes `bytes`.
pub fn receive(request: &[u8], bytes: &[u8]) -> io::Result<()> {
    let Request { test: Test::Timing { millis }, .. } = codec::decode(request)? else {
        return Ok(());
    };
    timing::run_receiver(&mut Script(bytes), Duration::from_millis(millis.into()))
}

/// A connection that takes every write, delivers these bytes one by one, and then ends.
struct Script<'a>(&'a [u8]);

impl ByteStream for Script<'_> {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn read<'a>(&'a mut self, direct: &mut [u8], _: &'a mut [u8]) -> io::Result<(usize, &'a [u8])> {
        self.0.read_exact(&mut direct[..1]).map(|()| (1, &[][..]))
    }
}

impl Batching for Script<'_> {}

impl Readiness for Script<'_> {}

impl PathInfo for Script<'_> {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn path(&self) -> &str {
        "a script"
    }
}
