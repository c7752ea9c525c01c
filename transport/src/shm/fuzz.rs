//! What the fuzz targets need of shared memory.

use std::io;
use std::sync::atomic::Ordering;

use socket2::{Domain, Socket, Type};

use super::connect::create;
use super::connection::ShmConnection;
use super::file::{Secret, address};
use super::queue::LINE_BYTES;
use crate::connection::Connection;
use crate::negotiation::{Negotiation, SetupError};
use crate::ring::PeerSocket;
use crate::socket::Detached;
use crate::sys::Mapping;

/// Both ends of a connection, and a third view of their memory.
pub struct Pair {
    ends: [ShmConnection; 2],
    memory: Mapping,
}

impl Pair {
    /// A connection with rings of `ring` bytes, which is a power of two.
    pub fn new(ring: usize) -> io::Result<Self> {
        let (file, memory) = create(ring)?;
        let (first, second) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let end = |socket, is_first| -> io::Result<_> {
            let mapping = Mapping::shared(&file, ShmConnection::bytes(ring))?;
            Ok(ShmConnection::new(mapping, ring, is_first, PeerSocket::new(Detached::new(socket))))
        };
        Ok(Self { ends: [end(first, true)?, end(second, false)?], memory })
    }

    /// The end with this index, which is 0 or 1.
    pub fn end(&mut self, index: usize) -> &mut dyn Connection {
        &mut self.ends[index]
    }

    /// Sets the first word of a cache line, which is where the control words and the records' lengths lie.
    pub fn overwrite(&mut self, line: usize, value: u64) {
        let offset = line * LINE_BYTES % self.memory.addresses().len();
        self.memory.word(offset).store(value, Ordering::Relaxed);
    }
}

/// Exchanges the messages of [`connect`](super::connect()). It does not connect to the name that the peer gives.
pub async fn negotiate(negotiation: &mut Negotiation<'_>) -> Result<(), SetupError> {
    negotiation.swap(&true).await?;
    let ((), (name, _)) = negotiation.offer(Ok(((), <(Secret, Secret)>::default()))).await?;
    assert!(
        address(name)?.as_abstract_namespace().is_some_and(|name| name.starts_with(b"ringway-"))
    );
    negotiation.offer(Ok(((), ()))).await?;
    negotiation.offer(Ok(((), ()))).await.map(drop)
}
