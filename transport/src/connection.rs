//! What a link needs of a connection. TCP, several TCP rails, shared memory and verbs each provide it.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use bincode::{Decode, Encode};

use crate::sys::Interest;
pub use crate::sys::PathHealth;

/// The most rails of a verbs connection.
pub const MAX_VERBS_RAILS: usize = 8;

/// An ordered, reliable, non-blocking connection to one rank.
pub trait Connection: ByteStream + Batching + Readiness + PathInfo + Send {}

impl<T: ByteStream + Batching + Readiness + PathInfo + Send> Connection for T {}

/// Moving bytes. A socket copies into the buffers that it is given, while a ring lends its own bytes.
pub trait ByteStream {
    /// Takes a prefix of `parts`, and returns its length: 0 when the stream is full. It keeps no pointer.
    /// After an error, no byte of `parts` has gone: the link must know of every byte that the peer may read.
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// As [`write`](Self::write), but an adapter may go on reading registered bytes where they lie.
    ///
    /// # Safety
    ///
    /// Bytes that are taken and lie in registered memory must stay there unchanged until
    /// [`borrowed`](Self::borrowed) no longer covers them, or the stream has been dropped.
    #[allow(unsafe_code)]
    unsafe fn write_zero_copy(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write(parts)
    }

    /// As [`write_zero_copy`](Self::write_zero_copy), but an adapter may put the bytes straight into the peer's
    /// memory. The peer's [`read`](Self::read) then finds them in `direct` already.
    ///
    /// # Safety
    ///
    /// As for [`write_zero_copy`](Self::write_zero_copy).
    #[allow(unsafe_code)]
    unsafe fn write_direct(&mut self, bytes: &[u8], _to: RemoteMemory) -> io::Result<usize> {
        self.write(&[IoSlice::new(bytes)])
    }

    /// The memory that the peer could write directly, if the stream has such writes.
    fn registry(&self) -> Option<Box<dyn Registry>> {
        None
    }

    /// Stops the peer's direct writes at once. The stream then fails, after what has arrived has been read.
    fn revoke(&mut self) {}

    /// The distance from the first byte that an adapter has yet to read to the last byte that was taken.
    /// Every write brings this up to date, even an empty one.
    fn borrowed(&self) -> usize {
        0
    }

    /// Whether bytes that it has taken are still in this process, and wait for [`flush`](Self::flush). Only TLS holds any.
    fn holds_output(&self) -> bool {
        false
    }

    /// Passes on as many of those bytes as there is room for.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Returns what has arrived, in two pieces: the number of bytes put at the start of `direct`,
    /// then the bytes that follow those, which lie in `spare` or in the stream's own memory. Both are
    /// empty when nothing has arrived. The end of the stream is `UnexpectedEof`.
    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])>;

    /// Gives back the bytes that the last read returned.
    fn recycle(&mut self) {}

    /// Makes dropping the stream reset it. The peer would take an orderly end for a sign that this rank has exited.
    fn abort(&mut self) {}
}

/// The buffers that are registered with all of a connection's adapters.
pub trait Registry: Send {
    /// Whether there is none.
    fn is_empty(&self) -> bool;

    /// The first range of `bytes` that lies in one, and the keys with which the peer can write there.
    fn find(&self, bytes: &[u8]) -> Option<(Range<usize>, RemoteKeys)>;
}

/// A buffer's key on each rail.
pub type RemoteKeys = [u32; MAX_VERBS_RAILS];

/// A place in a registered buffer of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    /// Its address in the peer's process.
    pub address: u64,
    /// The keys of its buffer.
    pub keys: RemoteKeys,
}

/// Gathering small writes into fewer packets. A connection on which a write is cheap need not.
pub trait Batching {
    /// Lets small writes wait until the peer has [acknowledged](Self::acknowledge) the last one. Turning
    /// this off sends the writes that are waiting.
    fn batch(&mut self, _on: bool) {}

    /// Tells the peer at once that all it wrote has been read.
    fn acknowledge(&mut self) {}
}

/// Sleeping until a connection can be read or written.
pub trait Readiness {
    /// Gives `add` the descriptors to poll, each with a token for [`woken`](Self::woken).
    fn watch(&self, _has_output: bool, _add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {}

    /// Must be called before sleeping. Returns true if there is work to do instead. On sockets it changes nothing, so
    /// it also serves to ask for input that `poll` cannot see.
    fn arm(&mut self, _has_output: bool) -> bool {
        false
    }

    /// Notes that the descriptor with this token is ready.
    fn woken(&mut self, _token: u8) {}
}

/// Facts about a connection, for error messages and counters.
pub trait PathInfo {
    /// Its interface and addresses: `ib0, 10.13.0.1 -> 10.13.0.247:40002`.
    fn path(&self) -> &str;

    /// What it is made of.
    fn medium(&self) -> Medium;

    /// Whether this end's RDMA port is down. The control plane watches the other interfaces.
    fn is_port_down(&self) -> bool {
        false
    }

    /// What the kernel knows of the path.
    fn health(&self) -> PathHealth {
        PathHealth::default()
    }

    /// What the kernel has counted, if it is one TCP socket.
    fn sending(&self) -> Option<crate::sys::Sending> {
        None
    }

    /// Its rails, if it has several.
    fn rails(&self) -> &[RailTraffic] {
        &[]
    }
}

/// What a connection is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Medium {
    /// Memory that two ranks of one host share.
    Shm,
    /// RDMA queue pairs.
    Verbs,
    /// Sockets. Only these take a system call to look at.
    Tcp,
}

/// The bytes that have crossed one rail, frame headers included.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RailTraffic {
    /// As [`PathInfo::path`].
    pub path: String,
    /// What the rail is made of.
    pub medium: Medium,
    /// To the peer.
    pub sent: u64,
    /// From the peer.
    pub received: u64,
    /// Whether the link is using it.
    pub is_up: bool,
    /// Whether it leads to a relay, and not straight to the peer.
    pub is_relayed: bool,
}

impl RailTraffic {
    /// A rail that leads straight to the peer, and has carried nothing yet.
    pub(crate) fn idle(path: String, medium: Medium) -> Self {
        Self { path, medium, sent: 0, received: 0, is_up: true, is_relayed: false }
    }

    /// The name of this end's interface or RDMA port, with which its path begins; or `relay`.
    pub fn name(&self) -> &str {
        if self.is_relayed {
            return "relay";
        }
        let end = if self.medium == Medium::Verbs { ' ' } else { ',' };
        self.path.split(end).next().unwrap_or_default()
    }
}
