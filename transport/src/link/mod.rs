//! Frames over a stream of bytes.
//!
//! A [`Wire`] is the one stream between two ranks, on however many rails. A [`Writer`] and a [`Reader`] put
//! frames on it and take them off, with no socket, clock or buffer of their own.

mod frame;
mod reader;
mod ring;
mod tcp;
mod writer;

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

pub use frame::{GroupId, HEADER_BYTES, Header, Kind, MAX_PAYLOAD_BYTES, Position};
pub use reader::{ReadError, Reader, Sink};
pub(crate) use ring::{Gather, Lifeline, place};
pub use tcp::TcpWire;
pub use writer::Writer;

use crate::sys::Interest;

/// What a wire is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Memory that two ranks of one host share.
    Shm,
    /// An RDMA connection.
    Verbs,
    /// Sockets. Only these take a system call to look at.
    Tcp,
}

/// One of the several rails of a wire, and the bytes of frames that it has carried.
#[derive(Clone, Debug)]
pub struct Strand {
    /// As [`Wire::path`].
    pub path: String,
    /// To the peer.
    pub sent: u64,
    /// From the peer.
    pub received: u64,
}

/// An ordered, reliable, non-blocking stream of bytes to one rank.
///
/// It is shaped for a socket, a relayed socket, and a ring in shared or registered memory alike: a
/// socket copies into the buffers that it is given, while a ring can lend its own bytes.
pub trait Wire: Send {
    /// Takes a prefix of `parts`, and returns its length: 0 when the wire is full. It keeps no pointer.
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// As [`write`](Self::write), but an adapter may go on reading registered bytes where they lie.
    ///
    /// # Safety
    ///
    /// Bytes that are taken and lie in a [`Registration`](crate::verbs::Registration) must stay there
    /// unchanged until [`borrowed`](Self::borrowed) no longer covers them, [`recall`](Self::recall) has
    /// returned, or the wire has been dropped.
    #[allow(unsafe_code)]
    unsafe fn write_zero_copy(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write(parts)
    }

    /// Returns what has arrived, in two pieces: the number of bytes put at the start of `direct`,
    /// then the bytes that follow those, which lie in `spare` or in the wire's own memory. Both are
    /// empty when nothing has arrived. The end of the stream is `UnexpectedEof`.
    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])>;

    /// The bytes that the last read returned are no longer needed.
    fn recycle(&mut self) {}

    /// A card may send bytes from where they lie, after they have been taken. This is the distance from the
    /// first that it has yet to read to the last that was taken, as of the last write, which may be empty.
    fn borrowed(&self) -> usize {
        0
    }

    /// Blocks until the wire will read no more of what it has borrowed, breaking it if that takes long.
    fn recall(&mut self) {}

    /// Lets small writes wait for each other until the peer has [acknowledged](Self::acknowledge) the
    /// last, or stops that and sends what waits. A wire on which a write is cheap need not.
    fn batch(&mut self, _on: bool) {}

    /// Tells the peer at once that all it wrote has been read.
    fn acknowledge(&mut self) {}

    /// Gives `add` what to sleep on until it can be read, or written if it `has_output`, each with a cue
    /// for [`woken`](Self::woken). A simulated wire has nothing.
    fn watch(&self, _has_output: bool, _add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {}

    /// Must be called before that sleep. Returns true if there is something to do instead.
    fn arm(&mut self, _has_output: bool) -> bool {
        false
    }

    /// The descriptor with this cue is ready.
    fn woken(&mut self, _cue: u8) {}

    /// What is wrong with this end's own hardware, if anything is known to be.
    fn outage(&self) -> Option<String> {
        None
    }

    /// Its rails, if it has several.
    fn strands(&self) -> &[Strand] {
        &[]
    }

    /// What it is made of.
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    /// Its card and addresses, for messages: `ib0, 10.13.0.1 -> 10.13.0.247:40002`.
    fn path(&self) -> &str;
}

#[cfg(test)]
mod tests;
