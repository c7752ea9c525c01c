//! The byte stream under a link.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use ringway_transport::connection::{
    Batching, ByteStream, Medium, PathHealth, PathInfo, Readiness,
};

use super::Rng;

/// One direction of a connection.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    pub closed: bool,
    /// Whether it has ended with a reset, and not in good order.
    pub reset: bool,
    /// How it is cut once so many more bytes have been read.
    pub cut: Option<(usize, Cut)>,
    /// Nothing gets through, not even the end of the stream.
    pub blocked: bool,
    /// An adapter sends from the writer's memory, and is done with the bytes once they have been read.
    pub zero_copy: bool,
    /// Nagle's algorithm at its worst: nothing is acknowledged unless the reader says so.
    batching: bool,
    unacknowledged: bool,
    /// How many of the last bytes wait for an acknowledgement.
    withheld: usize,
}

/// How a connection is lost while new ones can still be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    Reset,
    /// It falls silent, and so does a probe of its path.
    Rail,
    /// It falls silent, but a probe of its path is answered.
    Connection,
}

impl Pipe {
    pub fn is_silent(&self) -> bool {
        self.blocked || matches!(self.cut, Some((0, Cut::Rail | Cut::Connection)))
    }

    pub fn reset(&mut self) {
        self.bytes.clear();
        (self.closed, self.reset) = (true, true);
    }
}

/// One end of a connection. Each read or write moves a random number of bytes.
pub struct SimConnection {
    pub incoming: Arc<Mutex<Pipe>>,
    pub outgoing: Arc<Mutex<Pipe>>,
    pub capacity: usize,
    pub rng: Rng,
    /// The rank at the other end.
    pub peer: Waker,
}

impl ByteStream for SimConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut pipe = self.outgoing.lock().unwrap();
        if pipe.closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let before = pipe.bytes.len();
        let room = (self.capacity - before).min(1 + self.rng.below(2 * self.capacity));
        pipe.bytes.extend(parts.iter().flat_map(|part| part.iter()).take(room));
        let written = pipe.bytes.len() - before;
        pipe.withheld += if pipe.batching && pipe.unacknowledged { written } else { 0 };
        pipe.unacknowledged |= written > 0;
        if room > 0 {
            self.peer.wake_by_ref();
        }
        Ok(written)
    }

    fn borrowed(&self) -> usize {
        let pipe = self.outgoing.lock().unwrap();
        if pipe.zero_copy { pipe.bytes.len() } else { 0 }
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut pipe = self.incoming.lock().unwrap();
        if pipe.is_silent() {
            return Ok((0, &[]));
        }
        if pipe.cut == Some((0, Cut::Reset)) {
            pipe.reset();
        }
        if pipe.bytes.is_empty() && pipe.closed {
            let kind = if pipe.reset {
                io::ErrorKind::ConnectionReset
            } else {
                io::ErrorKind::UnexpectedEof
            };
            return Err(kind.into());
        }
        let most = 1 + self.rng.below(2 * self.capacity);
        let sent = pipe.bytes.len().saturating_sub(if pipe.closed { 0 } else { pipe.withheld });
        let len = sent.min(direct.len() + spare.len()).min(most);
        let len = pipe.cut.map_or(len, |(left, _)| left.min(len));
        pipe.cut.iter_mut().for_each(|(left, _)| *left -= len);
        for (to, from) in direct.iter_mut().chain(&mut *spare).zip(pipe.bytes.drain(..len)) {
            *to = from;
        }
        if len > 0 {
            self.peer.wake_by_ref();
        }
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }

    fn abort(&mut self) {
        self.outgoing.lock().unwrap().reset();
    }
}

impl Batching for SimConnection {
    fn batch(&mut self, on: bool) {
        let mut pipe = self.outgoing.lock().unwrap();
        (pipe.batching, pipe.withheld) = (on, 0);
        self.peer.wake_by_ref();
    }

    fn acknowledge(&mut self) {
        let mut pipe = self.incoming.lock().unwrap();
        pipe.unacknowledged = std::mem::take(&mut pipe.withheld) > 0;
    }
}

impl Readiness for SimConnection {}

impl PathInfo for SimConnection {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn health(&self) -> PathHealth {
        let is_waiting =
            [&self.incoming, &self.outgoing].iter().any(|pipe| pipe.lock().unwrap().is_silent());
        PathHealth { is_waiting, ..PathHealth::default() }
    }

    fn path(&self) -> &str {
        "a simulated link"
    }
}

impl Drop for SimConnection {
    fn drop(&mut self) {
        self.incoming.lock().unwrap().closed = true;
        self.outgoing.lock().unwrap().closed = true;
        self.peer.wake_by_ref();
    }
}
