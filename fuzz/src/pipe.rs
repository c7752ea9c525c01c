//! Connections in memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex, MutexGuard};

use ringway_transport::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};
use ringway_transport::rails::Rail;
use ringway_transport::sys::Delivery;

/// One direction of a connection. Its clones share its bytes.
#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<VecDeque<u8>>>);

impl Pipe {
    pub fn bytes(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap()
    }
}

/// A connection that moves at most `step_bytes` at a time.
pub struct PipeConnection {
    pub incoming: Pipe,
    pub outgoing: Pipe,
    pub step_bytes: usize,
    pub medium: Medium,
    /// How many of the bytes that it has taken it gets through at each write. It claims to be reading the rest
    /// still, as an RDMA adapter may.
    pub pace_bytes: usize,
    borrowed: usize,
}

impl PipeConnection {
    /// A connection that behaves as TCP does.
    pub fn new(incoming: &Pipe, outgoing: &Pipe, step_bytes: usize) -> Self {
        let (incoming, outgoing, medium) = (incoming.clone(), outgoing.clone(), Medium::Tcp);
        Self { incoming, outgoing, step_bytes, medium, pace_bytes: usize::MAX, borrowed: 0 }
    }
}

impl ByteStream for PipeConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut bytes, mut taken) = (self.outgoing.bytes(), 0);
        for part in parts {
            let part = &part[..part.len().min(self.step_bytes - taken)];
            bytes.extend(part);
            taken += part.len();
        }
        self.borrowed = (self.borrowed + taken).saturating_sub(self.pace_bytes);
        Ok(taken)
    }

    fn borrowed(&self) -> usize {
        self.borrowed
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut bytes = self.incoming.bytes();
        let len = bytes.len().min(direct.len() + spare.len()).min(self.step_bytes);
        let placed = len.min(direct.len());
        io::Read::read_exact(&mut *bytes, &mut direct[..placed])?;
        io::Read::read_exact(&mut *bytes, &mut spare[..len - placed])?;
        Ok((placed, &spare[..len - placed]))
    }
}

impl Batching for PipeConnection {}

impl Readiness for PipeConnection {}

impl PathInfo for PipeConnection {
    fn medium(&self) -> Medium {
        self.medium
    }

    fn path(&self) -> &str {
        "a pipe"
    }
}

impl Rail for PipeConnection {
    fn delivery(&self) -> Delivery {
        Delivery::default()
    }
}
